"""One Triton kernel that does all the pixel work of augment_cpu.py in a single pass."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from trainers._darknet.architecture import Shape
from trainers._loader.augment import Integers, Transforms
from trainers._loader.buffers import to_device
from trainers._loader.colour_kernel import level, to_hsv, to_rgb

_BLOCK = 512
_COLUMNS = tl.constexpr(15)


def augment(pixels: Tensor, index: Integers, transforms: Transforms, shape: Shape) -> Tensor:
    """Returns the augmented examples. `index` has an `index_row` for each tile, which locates its image in `pixels`."""
    count, device = len(index), pixels.device
    cuts = np.broadcast_to(transforms.cuts[:, None], (count, 4, 2))
    table = np.concatenate([index, transforms.crops, transforms.flips[..., None], transforms.shifts, cuts], axis=-1)
    images = torch.empty((count, shape.height, shape.width, shape.channels), dtype=torch.uint8, device=device)
    _augment[(count * triton.cdiv(shape.height * shape.width, _BLOCK),)](
        images,
        pixels,
        to_device(table, device),
        to_device(transforms.colours.astype(np.float32), device),
        shape.width,
        shape.height,
        channels=shape.channels,
        coloured=bool((transforms.colours != (0, 1, 1)).any()),
        block=_BLOCK,
    )
    return images


@triton.jit(do_not_specialize=["width", "height"])
def _augment(
    images: tl.tensor,
    pixels: tl.tensor,
    table: tl.tensor,
    colours: tl.tensor,
    width: tl.tensor,
    height: tl.tensor,
    channels: tl.constexpr,
    coloured: tl.constexpr,
    block: tl.constexpr,
) -> None:
    # All blocks lie on the grid's first axis, because the others are limited to 65,535.
    blocks = (width * height + block - 1) // block
    example = (tl.program_id(0) // blocks).to(tl.int64)
    place = tl.program_id(0) % blocks * block + tl.arange(0, block)
    wanted = place < width * height
    place = tl.minimum(place, width * height - 1)
    x, y = place % width, place // width
    first = table + example * 4 * _COLUMNS
    tile = (x >= _field(first, 13)).to(tl.int32) + 2 * (y >= _field(first, 14)).to(tl.int32)
    row = first + tile * _COLUMNS

    x, y = x - _field(row, 11), y - _field(row, 12)
    x = tl.where(_field(row, 10) != 0, width - 1 - x, x)
    across, down = _field(row, 1), _field(row, 2)
    x0, x1, x_share = _neighbours(x, width, across, _field(row, 6), _field(row, 7))
    y0, y1, y_share = _neighbours(y, height, down, _field(row, 8), _field(row, 9))
    source = pixels + tl.load(row)
    target = images + (example * width * height + place) * channels
    colour = colours + (example * 4 + tile) * 3

    red = _sample(source, _field(row, 3), x0, x1, x_share, y0, y1, y_share, across, down, channels)
    if channels == 1:
        tl.store(target, level(red * tl.load(colour + 2)).to(tl.uint8), mask=wanted)
    else:
        green = _sample(source + 1, _field(row, 4), x0, x1, x_share, y0, y1, y_share, across, down, channels)
        blue = _sample(source + 2, _field(row, 5), x0, x1, x_share, y0, y1, y_share, across, down, channels)
        if coloured:
            hue, saturation, value = to_hsv(red, green, blue)
            red, green, blue = to_rgb(
                level(hue + 179 * tl.load(colour)),
                level(saturation * tl.load(colour + 1)),
                level(value * tl.load(colour + 2)),
            )
        tl.store(target, red.to(tl.uint8), mask=wanted)
        tl.store(target + 1, green.to(tl.uint8), mask=wanted)
        tl.store(target + 2, blue.to(tl.uint8), mask=wanted)


@triton.jit
def _field(row: tl.tensor, column: tl.constexpr) -> tl.tensor:
    return tl.load(row + column).to(tl.int32)


@triton.jit
def _neighbours(place: tl.tensor, side: tl.tensor, source_side: tl.tensor, near: tl.tensor, far: tl.tensor) -> tuple:
    """Returns, along one axis, the two source pixels between which `place` lies, and the second one's weight."""
    crop = source_side - near - far
    at = tl.maximum((place.to(tl.float32) + 0.5) * crop.to(tl.float32) / side.to(tl.float32) - 0.5, 0.0)
    before = at.to(tl.int32)
    return near + before, near + tl.minimum(before + 1, crop - 1), at - before.to(tl.float32)


@triton.jit
def _sample(
    source: tl.tensor,
    mean: tl.tensor,
    x0: tl.tensor,
    x1: tl.tensor,
    x_share: tl.tensor,
    y0: tl.tensor,
    y1: tl.tensor,
    y_share: tl.tensor,
    across: tl.tensor,
    down: tl.tensor,
    channels: tl.constexpr,
) -> tl.tensor:
    upper = _pixel(source, mean, x0, y0, across, down, channels) * (1 - x_share)
    upper += _pixel(source, mean, x1, y0, across, down, channels) * x_share
    lower = _pixel(source, mean, x0, y1, across, down, channels) * (1 - x_share)
    lower += _pixel(source, mean, x1, y1, across, down, channels) * x_share
    return level(upper + (lower - upper) * y_share)


@triton.jit
def _pixel(
    source: tl.tensor,
    mean: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    across: tl.tensor,
    down: tl.tensor,
    channels: tl.constexpr,
) -> tl.tensor:
    inside = (x >= 0) & (x < across) & (y >= 0) & (y < down)
    value = tl.load(source + (y * across + x) * channels, mask=inside, other=0)
    return tl.where(inside, value.to(tl.float32), mean.to(tl.float32))
