"""Max pooling and nearest upsampling. Each one's backward pass has the form of the other's forward pass.

Pooling remembers a maximum's place in its window in one byte, where PyTorch takes eight.
"""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from trainers._kernels.maps import empty_map, in_rows, kernel, offset, places, programs_for, step_of, vector_of

LARGEST_WINDOW = 16
_BLOCK = 256


class Window(NamedTuple):
    size: int
    stride: int
    padding: int
    """The padding at the left and at the top."""


class MaxPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, window: Window, height: int, width: int) -> Tensor:
        pooled = empty_map(x, *x.shape[:2], height, width)
        ctx.window, ctx.shape, winners = window, x.shape, empty_map(pooled, dtype=torch.uint8)
        ctx.save_for_backward(winners)
        return _launch(_pool, pooled, x, winners, window)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        [winners] = ctx.saved_tensors
        return _launch(_spread, empty_map(gradient, *ctx.shape), gradient, winners, ctx.window), None, None, None


class Upsample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: int) -> Tensor:
        ctx.window, ctx.shape = Window(factor, factor, 0), x.shape
        larger = empty_map(x, *x.shape[:2], x.shape[2] * factor, x.shape[3] * factor)
        return _launch(_spread, larger, x, None, ctx.window)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _launch(_pool, empty_map(gradient, *ctx.shape), gradient, None, ctx.window), None


def _launch(work: Any, target: Tensor, source: Tensor, winners: Tensor | None, window: Window) -> Tensor:
    source = in_rows(source)
    vector, (images, channels, height, width) = vector_of(source), target.shape
    sizes = images * height * width, channels // vector, height, width, *source.shape[2:], step_of(source) // vector
    work[programs_for(target, vector, _BLOCK)](target, source, winners, *sizes, *window, vector, _BLOCK)
    return target


@kernel
def _pool(
    target: tl.tensor,
    source: tl.tensor,
    winners: tl.tensor,
    pixels: int,
    vectors: int,
    height: int,
    width: int,
    source_height: int,
    source_width: int,
    source_step: int,
    size: tl.constexpr,
    stride: tl.constexpr,
    padding: tl.constexpr,
    vector: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Writes each window's first maximum and its place, or without `winners` its sum."""
    pixel, channel, exists = places(pixels, vectors, vector, block)
    image, top, left = pixel // width // height, pixel // width % height * stride, pixel % width * stride
    nothing: tl.constexpr = 0.0 if winners is None else float("-inf")
    result, winner = tl.full((block, vector), nothing, tl.float32), tl.zeros((block, vector), tl.int32)
    for down in range(size):
        for across in tl.static_range(size):
            y, x = top + down - padding, left + across - padding
            inside = exists & (y >= 0) & (y < source_height) & (x >= 0) & (x < source_width)
            at = offset((image * source_height + y) * source_width + x, channel, source_step, vector)
            value = tl.load(source + at, inside, nothing).to(tl.float32)
            if winners is None:
                result += value
            else:
                wins = (value > result) | (value != value)  # A NaN must reach the loss.
                result, winner = tl.where(wins, value, result), tl.where(wins, down * size + across, winner)
    at = offset(pixel, channel, vectors, vector)
    tl.store(target + at, result, exists)
    if winners is not None:
        tl.store(winners + at, winner.to(tl.uint8), exists)


@kernel
def _spread(
    target: tl.tensor,
    source: tl.tensor,
    winners: tl.tensor,
    pixels: int,
    vectors: int,
    height: int,
    width: int,
    source_height: int,
    source_width: int,
    source_step: int,
    size: tl.constexpr,
    stride: tl.constexpr,
    padding: tl.constexpr,
    vector: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Gives each pixel the sum over the windows that it won, or without `winners` over all that cover it."""
    pixel, channel, exists = places(pixels, vectors, vector, block)
    image, y, x = pixel // width // height, pixel // width % height + padding, pixel % width + padding
    result = tl.zeros((block, vector), tl.float32)
    for up in range((size + stride - 1) // stride):
        for back in tl.static_range((size + stride - 1) // stride):
            row, column = y // stride - up, x // stride - back
            down, across = y - row * stride, x - column * stride
            covers = exists & (down < size) & (across < size)
            covers = covers & (row >= 0) & (row < source_height) & (column >= 0) & (column < source_width)
            window = (image * source_height + row) * source_width + column
            value = tl.load(source + offset(window, channel, source_step, vector), covers, 0).to(tl.float32)
            if winners is not None:
                winner = tl.load(winners + offset(window, channel, vectors, vector), covers, 0).to(tl.int32)
                value = tl.where(winner == down * size + across, value, 0.0)
            result += value
    tl.store(target + offset(pixel, channel, vectors, vector), result, exists)
