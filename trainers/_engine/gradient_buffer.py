"""The buffer in which gradients add up, and its all-reduce, which overlaps with the backward pass in buckets.

A hook adds a bucket's gradients to the buffer as soon as its last one exists. On a GPU it then records an event, for
which that bucket's all-reduce waits. A CUDA graph holds the additions and the events, and never an all-reduce. So one
graph serves every pass, and gloo and NCCL need no code of their own.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed import Work

from trainers._api.buckets import buckets_of
from trainers._api.distributed import Group
from trainers._engine.optim.base import one_buffer
from trainers._monitor.stopwatch import Stopwatch
from trainers._monitor.streams import stream_for


class GradientBuffer:
    """One vector with each parameter's `grad` as a view, in the order of `parameters`, and then the loss's terms."""

    def __init__(self, parameters: Sequence[nn.Parameter], layers: Sequence[int], terms: int, group: Group) -> None:
        self._parameters, self._group = parameters, group
        self.whole, self.views = one_buffer(parameters, group.device, extra=terms)
        self.gradients, self.logged = self.whole[:-terms], self.whole[-terms:]
        for parameter, view in zip(parameters, self.views, strict=True):
            parameter.grad = view
        # All ranks have the same buckets and all-reduce them in this order, whenever their gradients arrive.
        self._buckets = buckets_of([view.nbytes for view in self.views], layers) if group.size > 1 else []
        self._overlaps = len(self._buckets) > 1
        starts = [*(view.storage_offset() for view in self.views), len(self.whole)]
        self._slices = [self.whole[starts[bucket.start] : starts[bucket.stop]] for bucket in self._buckets]
        on_gpu = self._overlaps and group.device.type == "cuda"
        # Each launch of a graph records its external events anew, so a wait after the launch is a wait for that pass.
        self._events = [torch.cuda.Event(external=True) for _ in self._buckets if on_gpu]
        self._stream = stream_for("all-reduce", group.device, urgent=True) if on_gpu else None
        self._started: list[Work] | None = None
        """The all-reduces that have begun. None outside `reducing`."""

    def backward(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """Runs the backward pass from each output's gradient, and adds to the buffer. Add to `logged` before this."""
        if not self._overlaps:
            self._add(dict(enumerate(self._gradients_from(outputs, gradients))))
            return
        arrived: list[dict[int, Tensor | None]] = [{} for _ in self._buckets]
        done = 0

        def complete_next() -> None:
            nonlocal done
            self._add(arrived[done])
            if self._events:
                self._events[done].record()
            done += 1
            self._start(done)

        def on_gradient(number: int, index: int, gradient: Tensor | None) -> None:
            arrived[number][index] = gradient
            while done < len(arrived) and len(arrived[done]) == len(self._buckets[done]):
                complete_next()

        with ExitStack() as hooks:
            for number, bucket in enumerate(self._buckets):
                for index in bucket:
                    hooks.enter_context(self._parameters[index].register_hook(partial(on_gradient, number, index)))
            self._gradients_from(outputs, gradients)
        # A bucket with a parameter that gets no gradient is complete only now.
        while done < len(arrived):
            complete_next()

    @contextmanager
    def reducing(self, waiting: Stopwatch) -> Iterator[None]:
        """Sums the buffer over the ranks, while and after the one pass in this context runs. It is collective.

        `waiting` times the part that the pass does not hide.
        """
        self._started = []
        try:
            yield
            with waiting.timing():
                if self._overlaps:
                    self._start(len(self._buckets))  # The replay of a graph calls no hook.
                    for work in self._started:
                        work.wait()
                else:
                    self._group.all_reduce(self.whole)
        finally:
            self._started = None

    def _start(self, count: int) -> None:
        """Inside `reducing`, begins the all-reduce of those of the first `count` buckets that have none yet."""
        if self._started is None:
            return
        for number in range(len(self._started), count):
            with ExitStack() as stack:
                if self._stream is not None:
                    stack.enter_context(torch.cuda.stream(self._stream))
                    self._events[number].wait(self._stream)
                self._started.append(self._group.start_all_reduce(self._slices[number]))

    def _gradients_from(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor]) -> Sequence[Tensor | None]:
        live = [index for index, output in enumerate(outputs) if output.requires_grad]
        if not live:
            return []
        return torch.autograd.grad(
            [outputs[index] for index in live],
            self._parameters,
            [gradients[index] for index in live],
            allow_unused=True,
        )

    def _add(self, gradients: dict[int, Tensor | None]) -> None:
        """Adds gradients by their index in one kernel, where `Tensor.backward` would launch one for each parameter."""
        if found := {index: gradient for index, gradient in gradients.items() if gradient is not None}:
            torch._foreach_add_([self.views[index] for index in found], list(found.values()))
