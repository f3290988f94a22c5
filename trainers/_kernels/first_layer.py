"""A network's first convolution. cuDNN has no tensor-core kernel for three channels.

All that a filter sees fits in one row of 32 values, so the layer is a matrix product on rows gathered from the image.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainers._kernels.maps import empty_map, kernel, processors_of

MOST_TAPS, MOST_FILTERS = 32, 128
_TAPS = tl.constexpr(MOST_TAPS)
# Triton keeps several tiles of the gradient in shared memory, of which consumer GPUs have 99 KiB.
_MOST_TILE_BYTES = 2**14
_BLOCK, _PROGRAMS_PER_PROCESSOR = 128, 8


class FirstConvolution(torch.autograd.Function):
    """Convolves images that need no gradient, in their dtype, with square filters and no bias."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
        images, (filters, channels, size, _) = images.contiguous(memory_format=torch.channels_last), weight.shape
        height, width = ((side + 2 * padding - size) // stride + 1 for side in images.shape[2:])
        y = empty_map(images, len(images), filters, height, width)
        columns = max(16, triton.next_power_of_2(filters))
        ctx.sizes = len(images) * height * width, height, width, *images.shape[2:]
        ctx.layer = filters, channels, size, stride, padding, columns
        ctx.save_for_backward(images)
        _convolve[(_programs(images, ctx.sizes[0], _BLOCK),)](
            images, weight.permute(0, 2, 3, 1).contiguous(), y, *ctx.sizes, *ctx.layer, _BLOCK
        )
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None, None]:
        [images], (filters, channels, size, *_) = ctx.saved_tensors, ctx.layer
        block = min(_BLOCK, _MOST_TILE_BYTES // (ctx.layer[-1] * images.element_size()))
        programs = _programs(images, ctx.sizes[0], block)
        parts = images.new_empty((programs, filters, size, size, channels), dtype=torch.float32)
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        _weight_gradient[(programs,)](images, gradient, parts, *ctx.sizes, *ctx.layer, block)
        return None, parts.sum(0).permute(0, 3, 1, 2), None, None


def _programs(images: Tensor, pixels: int, block: int) -> int:
    return min(_PROGRAMS_PER_PROCESSOR * processors_of(images), triton.cdiv(pixels, block))


@triton.jit
def _patches(
    images: tl.tensor,
    pixel: tl.tensor,
    pixels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    image_height: tl.tensor,
    image_width: tl.tensor,
    channels: tl.constexpr,
    size: tl.constexpr,
    stride: tl.constexpr,
    padding: tl.constexpr,
) -> tl.tensor:
    """Returns a row for each pixel of the output, with the values under the filter, and then zeros."""
    tap = tl.arange(0, _TAPS)[None, :]
    down, along = tap // (size * channels), tap % (size * channels)
    top, left = pixel // width % height * stride - padding, pixel % width * stride - padding
    y, x = top + down, left + along // channels
    inside = (pixel < pixels) & (down < size) & (y >= 0) & (y < image_height) & (x >= 0) & (x < image_width)
    corner = ((pixel // width // height * image_height + top) * image_width + left) * channels
    return tl.load(images + (corner + (down * image_width * channels + along)), inside, 0)


@kernel
def _convolve(
    images: tl.tensor,
    weight: tl.tensor,
    target: tl.tensor,
    pixels: int,
    height: int,
    width: int,
    image_height: int,
    image_width: int,
    filters: tl.constexpr,
    channels: tl.constexpr,
    size: tl.constexpr,
    stride: tl.constexpr,
    padding: tl.constexpr,
    columns: tl.constexpr,
    block: tl.constexpr,
) -> None:
    tap, column = tl.arange(0, _TAPS)[:, None], tl.arange(0, columns)[None, :]
    taps: tl.constexpr = size * size * channels
    matrix = tl.load(weight + column * taps + tap, (tap < taps) & (column < filters), 0).to(images.dtype.element_ty)
    for start in range(tl.program_id(0) * block, pixels, tl.num_programs(0) * block):
        pixel = start + tl.arange(0, block)[:, None]
        rows = _patches(
            images, pixel, pixels, height, width, image_height, image_width, channels, size, stride, padding
        )
        result = tl.dot(rows, matrix, input_precision="ieee")
        tl.store(target + pixel.to(tl.int64) * filters + column, result, (pixel < pixels) & (column < filters))


@kernel
def _weight_gradient(
    images: tl.tensor,
    gradient: tl.tensor,
    parts: tl.tensor,
    pixels: int,
    height: int,
    width: int,
    image_height: int,
    image_width: int,
    filters: tl.constexpr,
    channels: tl.constexpr,
    size: tl.constexpr,
    stride: tl.constexpr,
    padding: tl.constexpr,
    columns: tl.constexpr,
    block: tl.constexpr,
) -> None:
    tap, column = tl.arange(0, _TAPS)[:, None], tl.arange(0, columns)[None, :]
    taps: tl.constexpr = size * size * channels
    total = tl.zeros((_TAPS, columns), tl.float32)
    for start in range(tl.program_id(0) * block, pixels, tl.num_programs(0) * block):
        pixel = start + tl.arange(0, block)[:, None]
        rows = _patches(
            images, pixel, pixels, height, width, image_height, image_width, channels, size, stride, padding
        )
        outer = tl.load(gradient + pixel.to(tl.int64) * filters + column, (pixel < pixels) & (column < filters), 0)
        total = tl.dot(tl.trans(rows), outer, total, input_precision="ieee")
    tl.store(parts + (tl.program_id(0) * filters + column) * taps + tap, total, (tap < taps) & (column < filters))
