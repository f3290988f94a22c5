"""Concatenates, splits and adds feature maps. PyTorch handles a slice of channels one element at a time."""

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from trainers._kernels.maps import empty_map, in_rows, kernel, offset, places, programs_for, step_of, vector_of

_BLOCK = 512


class Concatenate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parts: Tensor) -> Tensor:
        ctx.widths = [part.shape[1] for part in parts]
        return _joined(parts, ctx.widths)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient.split(ctx.widths, dim=1)


class Chunk(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, count: int) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        parts = x.chunk(count, dim=1)
        ctx.widths = [part.shape[1] for part in parts]
        return parts

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor, None]:
        return _joined(gradients, ctx.widths), None


class Add(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, first: Tensor, second: Tensor) -> Tensor:
        return _write_sum(empty_map(first), first, second)

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient


class Dense(torch.autograd.Function):
    """Copies a slice of channels for cuDNN, which would otherwise copy it in both passes."""

    @staticmethod
    def forward(_: Any, x: Tensor) -> Tensor:
        return _write_sum(empty_map(x), x)

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:
        return gradient


def _joined(parts: Sequence[Tensor | None], widths: list[int]) -> Tensor:
    """Concatenates along the channels. A part that is None gives zeros."""
    like = next(part for part in parts if part is not None)
    whole = empty_map(like, len(like), sum(widths), *like.shape[2:])
    for target, part in zip(whole.split(widths, dim=1), parts, strict=True):
        _write_sum(target, *([] if part is None else [part]))
    return whole


def _write_sum(target: Tensor, *terms: Tensor) -> Tensor:
    maps = [target, *map(in_rows, terms), target, target][:3]
    vector, (images, channels, height, width) = vector_of(*maps), target.shape
    steps = (step_of(x) // vector for x in maps)
    _sum[programs_for(target, vector, _BLOCK)](
        *maps, *steps, len(terms), images * height * width, channels // vector, vector, _BLOCK
    )
    return target


@kernel
def _sum(
    target: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    target_step: int,
    first_step: int,
    second_step: int,
    terms: int,
    pixels: int,
    vectors: int,
    vector: tl.constexpr,
    block: tl.constexpr,
) -> None:
    pixel, channel, exists = places(pixels, vectors, vector, block)
    one = tl.load(first + offset(pixel, channel, first_step, vector), exists & (terms > 0), 0)
    other = tl.load(second + offset(pixel, channel, second_step, vector), exists & (terms > 1), 0)
    tl.store(target + offset(pixel, channel, target_step, vector), one.to(tl.float32) + other.to(tl.float32), exists)
