"""One Triton kernel that does all the pixel work of warp_cpu.py in a single pass. It never builds the canvas."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from trainers._darknet.architecture import Shape
from trainers._loader.augment import Integers
from trainers._loader.buffers import to_device
from trainers._loader.colour_kernel import level, to_hsv, to_rgb
from trainers._loader.warp import GREY, LAYERS, TILES, Warps

_BLOCK = 512
_GREY = tl.constexpr(GREY)
# A layer's row of integers has its canvas, its cut, and each tile's offset, width and height.
_INTEGERS = tl.constexpr(4 + 3 * TILES)
# An example's row of floats has each layer's matrix, then the blend, the three colour changes and the swap.
_MATRICES = tl.constexpr(9 * LAYERS)
_FLOATS = tl.constexpr(9 * LAYERS + 5)


def augment(pixels: Tensor, index: Integers, warps: Warps, shape: Shape) -> Tensor:
    """Returns the augmented examples. `index` has an `index_row` for each tile, which locates its image in `pixels`."""
    count, side, device = len(index), shape.width, pixels.device
    integers = np.concatenate([warps.canvases, warps.cuts, index[..., :3].reshape(count, LAYERS, -1)], axis=-1)
    floats = np.column_stack([warps.inverses.reshape(count, -1), warps.blends, warps.colours, warps.swaps])
    images = torch.empty((count, side, side, 3), dtype=torch.uint8, device=device)
    tables = to_device(integers, device), to_device(floats.astype(np.float32), device)
    coloured = bool((warps.colours != (0, 1, 1)).any())
    _augment[(count * triton.cdiv(side * side, _BLOCK),)](
        images, pixels, *tables, side, coloured=coloured, block=_BLOCK
    )
    return images


@triton.jit(do_not_specialize=["side"])
def _augment(
    images: tl.tensor,
    pixels: tl.tensor,
    integers: tl.tensor,
    floats: tl.tensor,
    side: tl.tensor,
    coloured: tl.constexpr,
    block: tl.constexpr,
) -> None:
    # All blocks lie on the grid's first axis, because the others are limited to 65,535.
    blocks = (side * side + block - 1) // block
    example = (tl.program_id(0) // blocks).to(tl.int64)
    place = tl.program_id(0) % blocks * block + tl.arange(0, block)
    wanted = place < side * side
    x, y = (place % side).to(tl.float32), (place // side).to(tl.float32)
    layer, matrix = integers + example * 2 * _INTEGERS, floats + example * _FLOATS
    own = matrix + _MATRICES

    red, green, blue = _sample(pixels, layer, matrix, x, y)
    blend = tl.load(own)
    if blend > 0:
        other_red, other_green, other_blue = _sample(pixels, layer + _INTEGERS, matrix + 9, x, y)
        red = level(red + (other_red - red) * blend)
        green = level(green + (other_green - green) * blend)
        blue = level(blue + (other_blue - blue) * blend)
    if coloured:
        hue, saturation, value = to_hsv(red, green, blue)
        red, green, blue = to_rgb(
            tl.floor(hue + 180 * tl.load(own + 1)),
            tl.minimum(tl.floor(saturation * tl.load(own + 2)), 255.0),
            tl.minimum(tl.floor(value * tl.load(own + 3)), 255.0),
        )
    target, swap = images + (example * side * side + place) * 3, 2 * tl.load(own + 4).to(tl.int32)
    tl.store(target + swap, red.to(tl.uint8), mask=wanted)
    tl.store(target + 1, green.to(tl.uint8), mask=wanted)
    tl.store(target + 2 - swap, blue.to(tl.uint8), mask=wanted)


@triton.jit
def _sample(pixels: tl.tensor, layer: tl.tensor, matrix: tl.tensor, x: tl.tensor, y: tl.tensor) -> tuple:
    """Returns the layer's colour at the input's pixels, interpolated between four pixels of its canvas."""
    depth = _product(matrix + 6, x, y)
    # Clamping keeps a place far outside the canvas within the range of an integer.
    u = tl.minimum(tl.maximum(_product(matrix, x, y) / depth, -2.0), 1e6)
    v = tl.minimum(tl.maximum(_product(matrix + 3, x, y) / depth, -2.0), 1e6)
    left, top = tl.floor(u), tl.floor(v)
    red, green, blue = tl.zeros_like(u), tl.zeros_like(u), tl.zeros_like(u)
    for corner in tl.static_range(4):
        column, row = left + corner % 2, top + corner // 2
        share = (1 - tl.abs(u - column)) * (1 - tl.abs(v - row))
        source, inside = _locate(pixels, layer, column.to(tl.int32), row.to(tl.int32))
        red += share * tl.load(source, mask=inside, other=_GREY).to(tl.float32)
        green += share * tl.load(source + 1, mask=inside, other=_GREY).to(tl.float32)
        blue += share * tl.load(source + 2, mask=inside, other=_GREY).to(tl.float32)
    return level(red), level(green), level(blue)


@triton.jit
def _product(row: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.load(row) * x + tl.load(row + 1) * y + tl.load(row + 2)


@triton.jit
def _locate(pixels: tl.tensor, layer: tl.tensor, x: tl.tensor, y: tl.tensor) -> tuple:
    """Returns the address of a pixel of the canvas, and whether an image covers it."""
    inside = (x >= 0) & (y >= 0) & (x < tl.load(layer).to(tl.int32)) & (y < tl.load(layer + 1).to(tl.int32))
    x, y = x - tl.load(layer + 2).to(tl.int32), y - tl.load(layer + 3).to(tl.int32)
    tile = layer + 4 + 3 * ((x >= 0).to(tl.int32) + 2 * (y >= 0).to(tl.int32))
    width, height = tl.load(tile + 1).to(tl.int32), tl.load(tile + 2).to(tl.int32)
    x, y = tl.where(x < 0, x + width, x), tl.where(y < 0, y + height, y)
    inside = inside & (x >= 0) & (y >= 0) & (x < width) & (y < height)
    return pixels + tl.load(tile) + (y * width + x) * 3, inside
