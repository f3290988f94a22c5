"""Captures and replays CUDA graphs of functions that return nothing, and write into tensors that already exist."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from trainers._monitor.streams import stream_for


class Graphs:
    """CUDA graphs, keyed by a name and the shape of their first input, if they have one.

    No tensor that a graph allocates outlives its replay, so all share one memory pool. Capture the largest first.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor]]] = {}

    def capture(self, name: Hashable, work: Callable[..., None], inputs: Sequence[Tensor]) -> None:
        """Captures `work(*inputs)`. It must have run once before, so that its one-time setup is not captured."""
        torch.cuda.synchronize(self._device)
        # cuBLAS keeps a workspace for each stream. Dropping it before and after a capture makes it one of the graph's
        # temporaries, so that no graph uses another pool's memory, and no pool outlives its graphs.
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        graph, fixed = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in inputs]
        with torch.cuda.stream(stream_for("capturing", self._device)):
            try:
                self._record(graph, lambda: work(*fixed))
            except BaseException:
                self._recover()
                raise
            finally:
                torch._C._cuda_clearCublasWorkspaces()
        self._graphs[_key(name, inputs)] = graph, fixed

    def replay(self, name: Hashable, inputs: Sequence[Tensor]) -> None:
        graph, fixed = self._graphs[_key(name, inputs)]
        for target, tensor in zip(fixed, inputs, strict=True):
            target.copy_(tensor)
        graph.replay()

    def _record(self, graph: torch.cuda.CUDAGraph, work: Callable[[], object]) -> None:
        # In the default mode, a CUDA call from NCCL's watchdog thread would invalidate the capture.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            work()
        except BaseException:
            with suppress(RuntimeError):
                graph.capture_end()
            raise
        graph.capture_end()

    def _recover(self) -> None:
        """Resets PyTorch's allocator and random generator, which after a failed capture still act as if capturing."""
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(self._device.index, self._pool)
            torch._C._cuda_releasePool(self._device.index, self._pool)
        self._pool = torch.cuda.graph_pool_handle()
        self._record(torch.cuda.CUDAGraph(), lambda: torch.zeros(1, device=self._device))
        self._pool = torch.cuda.graph_pool_handle()  # A pool is released with its last graph, so it cannot be reused.


def _key(name: Hashable, inputs: Sequence[Tensor]) -> Hashable:
    return name, inputs[0].shape if inputs else None
