"""One micro-batch's forward pass, loss and backward pass: eager, as a CUDA graph, or compiled and then graphed.

All three executions run the same Python code.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainers._api.messages import Execution
from trainers._darknet.architecture import Shape
from trainers._engine.cuda_graphs import Graphs
from trainers._engine.gradient_buffer import GradientBuffer
from trainers._engine.loss_scale import LossScale
from trainers._engine.models.base import Loss, Model
from trainers._loader.loader import MicroBatch
from trainers._model.network import network_input
from trainers._monitor.streams import stream_for

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# Each micro-batch size, input size and thaw of a sweep compiles one more version. PyTorch's default limit is 8.
_MOST_COMPILED_VERSIONS = 4096


class ForwardBackward:
    """Accumulates the gradients and the terms of the loss in `buffer`."""

    def __init__(
        self, model: Model, buffer: GradientBuffer, scaler: LossScale, precision: str, global_batch: int
    ) -> None:
        self._model, self._network, self._loss, self._buffer = model, model.network, model.loss, buffer
        self._scaler, self._dtype, self._device = scaler, _DTYPES[precision], buffer.whole.device
        self._share = torch.full((), 1 / global_batch, device=self._device)
        self.choose("eager")

    def choose(self, execution: Execution, cpus: int = 1, *, fused: bool = False, one_stream: bool = False) -> None:
        """Switches to `execution`, and drops all captured graphs.

        With `fused`, the network runs in our Triton kernels. They leave little to gain, so only the loss is compiled.
        PyTorch caches compiled code: in memory for this process's later trials, and on disk for other processes.
        Unless `one_stream`, a fused backward pass branches onto a second CUDA stream.
        """
        self.execution, self.is_fused = execution, fused
        branches = fused and self._device.type == "cuda" and not one_stream
        stream = stream_for("weight gradients", self._device) if branches else None
        self._outputs: Callable[..., list[Tensor]] = partial(_fused_outputs, stream) if fused else _outputs
        self._model.use_kernels(fused)
        self._output_gradients: Callable[..., tuple[list[Tensor], Tensor]] = _output_gradients
        if execution == "compiled":
            config: Any = torch._dynamo.config
            config.recompile_limit = config.accumulated_recompile_limit = _MOST_COMPILED_VERSIONS
            options: Any = {"fullgraph": True, "dynamic": False, "options": {"compile_threads": cpus}}
            self._output_gradients = torch.compile(_output_gradients, **options)
            if not fused:
                self._outputs = torch.compile(_outputs, **options)
        self.graphs = Graphs(self._device) if execution != "eager" and self._device.type == "cuda" else None

    def warm_up(self, batch: MicroBatch, stopped: int) -> None:
        """Compiles and selects kernels for micro-batches of this shape. The caller must zero the gradients after it."""
        with _cudnn_benchmark(self.execution == "compiled"):
            self._pass(stopped, batch.images, batch.truths)

    def capture(self, batch: MicroBatch, stopped: int, *, with_loss: bool = True) -> None:
        """Captures a CUDA graph for micro-batches of this shape, if the execution uses graphs.

        Call `warm_up` for all shapes first, because a warm-up cannot use the memory that graphs hold.
        """
        if self.graphs:
            self.graphs.capture((stopped, with_loss), partial(self._pass, stopped), _inputs(batch, with_loss))

    def run(self, batch: MicroBatch, stopped: int, *, with_loss: bool = True) -> None:
        """Runs the forward and backward pass. Layers up to and including `stopped` get no gradient."""
        if self.graphs:
            self.graphs.replay((stopped, with_loss), _inputs(batch, with_loss))
        else:
            self._pass(stopped, *_inputs(batch, with_loss))

    def observe(self, batch: MicroBatch, stopped: int) -> None:
        """Updates the batch-norm running statistics from `batch`. The caller must zero the gradients after it."""
        if self.graphs:  # Replay the whole graph: a forward-only one would need its own capture.
            self.run(batch, stopped)
        else:
            with torch.no_grad():
                _outputs(self._network, batch.images, stopped, self._dtype)

    def _pass(self, stopped: int, images: Tensor, truths: Tensor | None = None) -> None:
        outputs = self._outputs(self._network, images, stopped, self._dtype)
        values = [output.detach() for output in outputs]
        if truths is None:
            gradients = [value * 1e-6 for value in values]
        else:
            _, height, width, channels = images.shape
            weight = self._scaler.scaled(self._share)
            gradients, logged = self._output_gradients(
                self._loss, values, truths, Shape(channels, height, width), weight
            )
            self._buffer.logged.addcmul_(logged, self._share)
        self._buffer.backward(outputs, gradients)


def _inputs(batch: MicroBatch, with_loss: bool) -> list[Tensor]:
    return [batch.images, batch.truths] if with_loss else [batch.images]


def _outputs(network: nn.Module, images: Tensor, stopped: int, dtype: torch.dtype) -> list[Tensor]:
    with _autocast(images.device, dtype):
        return network(network_input(images, images.device), stopped)


def _fused_outputs(
    stream: torch.cuda.Stream | None, network: nn.Module, images: Tensor, stopped: int, dtype: torch.dtype
) -> list[Tensor]:
    from trainers._model.fused_layers import FusedLayers  # Triton is not installed everywhere.

    # The images are scaled straight into the first layer's dtype, which saves two passes over them.
    scaled = torch.div(images, 255, out=torch.empty_like(images, dtype=dtype)).permute(0, 3, 1, 2)
    with FusedLayers(network, stream), _autocast(images.device, dtype):
        return network(scaled, stopped)


def _autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)


def _output_gradients(
    loss: Loss, outputs: Sequence[Tensor], truths: Tensor, shape: Shape, weight: Tensor
) -> tuple[list[Tensor], Tensor]:
    """Returns the gradient for each output, times `weight`, and the terms to log."""
    gradients, logged = loss(outputs, truths, shape)
    return [gradient * weight for gradient in gradients], logged


@contextmanager
def _cudnn_benchmark(wanted: bool) -> Iterator[None]:
    """If `wanted`, lets cuDNN benchmark its kernels for each new convolution shape and keep the fastest."""
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, wanted
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before
