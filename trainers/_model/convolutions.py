"""Runs cuDNN's convolutions so that the backward pass does not wait for the gradients of their weights.

Only the gradient of a layer's input is needed to go on. That of its weight is computed on a second CUDA stream, beside
the kernels that only move memory. Weights are cast in groups, which takes one kernel where autocast takes one each.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

# A group's gradients appear together. Smaller groups wait more often, and larger ones delay the all-reduce.
_GROUP = 8
_NARROW = 64


class Geometry(NamedTuple):
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int


class _Branch(NamedTuple):
    """Where a group's gradients are computed, and the tensors that those kernels still read."""

    stream: torch.cuda.Stream | None
    in_use: list[Tensor]


class Convolutions:
    """The convolutions of one forward pass."""

    def __init__(self, parameters: Iterable[Tensor], second_stream: torch.cuda.Stream | None) -> None:
        """`parameters` should be in about the order of their use. Without `second_stream`, nothing overlaps."""
        self._second_stream = second_stream
        weights = [each for each in parameters if each.ndim == 4 and each.requires_grad]
        groups = (weights[start : start + _GROUP] for start in range(0, len(weights), _GROUP))
        self._groups = {weight: group for group in groups for weight in group}
        self._cast: dict[Tensor, tuple[Tensor, _Branch]] = {}

    def convolve(self, x: Tensor, weight: Tensor, geometry: Geometry) -> Tensor:
        """Convolves in the dtype of `x`."""
        if (group := self._groups.pop(weight, None)) is None:  # It is frozen, or this is not its first use.
            return torch.conv2d(x, weight.to(x.dtype), None, *geometry)
        if weight not in self._cast:
            branch = _Branch(self._second_stream, [])
            cast = _Cast.apply(branch, x.dtype, *group)
            self._cast |= {each: (result, branch) for each, result in zip(group, cast, strict=True)}
        return _Convolve.apply(x, *self._cast[weight], geometry)


class _Cast(torch.autograd.Function):
    """Casts a group's weights. Its backward pass waits for their gradients, and then frees what those were made of."""

    @staticmethod
    def forward(ctx: Any, branch: _Branch, dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.branch, ctx.dtype = branch, weights[0].dtype
        return tuple(_converted(weights, dtype))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        stream, in_use = ctx.branch
        if in_use:
            torch.cuda.current_stream(stream.device).wait_stream(stream)
            in_use.clear()
        found = iter(_converted([each for each in gradients if each is not None], ctx.dtype))
        return None, None, *(None if each is None else next(found) for each in gradients)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, branch: _Branch, geometry: Geometry) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.branch, ctx.geometry = branch, geometry
        with _benchmark_if_narrow(weight):
            return torch.conv2d(x, weight, None, *geometry)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, None, None]:
        (x, weight), (stride, padding, dilation, groups) = ctx.saved_tensors, ctx.geometry
        gradient = gradient.contiguous(memory_format=torch.channels_last)

        def gradient_of(position: int) -> Tensor:
            wanted = [position == 0, position == 1, False]
            given = gradient, x, weight, None, stride, padding, dilation, False, [0, 0], groups, wanted
            with _benchmark_if_narrow(weight):
                return torch.ops.aten.convolution_backward(*given)[position]

        stream, in_use = ctx.branch
        if stream is None:
            of_weight = gradient_of(1)
        else:
            # Their memory must not be reused while the second stream reads it. They are detached, since after an error
            # their history would form a cycle that the garbage collector cannot see.
            in_use += [gradient, x.detach(), weight.detach()]
            stream.wait_stream(torch.cuda.current_stream(x.device))
            with torch.cuda.stream(stream):
                of_weight = gradient_of(1)
        return gradient_of(0) if ctx.needs_input_grad[0] else None, of_weight, None, None


@contextmanager
def _benchmark_if_narrow(weight: Tensor) -> Iterator[None]:
    """Keeps cuDNN from benchmarking a wide convolution. That takes half a second, and its first choice is as fast."""
    before = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = before and min(weight.shape[:2]) < _NARROW
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


def _converted(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    results = [torch.empty_like(each, dtype=dtype) for each in tensors]
    if results:
        torch._foreach_copy_(results, list(tensors))
    return results
