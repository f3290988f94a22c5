"""One Triton kernel that turns, resizes and interleaves a batch of decoded JPEGs, and sums each one's colours."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from trainers._loader.augment import Integers
from trainers._loader.buffers import to_device
from trainers._loader.colour_kernel import level
from trainers._monitor.streams import sleep_until_done

_BLOCK = 1024
_COLUMNS = tl.constexpr(9)


def store(pixels: Tensor, places: Integers, addresses: Integers, headers: Integers, channels: int) -> Integers:
    """Writes images into `pixels` as the image cache holds them, waits for that, and returns their mean colours.

    `places` has each image's offset, width and height there. `addresses` has where it lies as decoded, as channels ×
    height × width, and `headers` its `Header`.
    """
    table = np.column_stack([places, headers, addresses])
    areas = places[:, 1] * places[:, 2]
    sums = torch.zeros((len(places), 3), dtype=torch.int64, device=pixels.device)
    _store[(len(places), triton.cdiv(int(areas.max()), _BLOCK))](
        pixels, sums, to_device(table, pixels.device), channels=channels, block=_BLOCK
    )
    sleep_until_done(pixels.device)
    return np.rint(sums.cpu().numpy() / areas[:, None]).astype(np.int64)


@triton.jit
def _store(pixels: tl.tensor, sums: tl.tensor, table: tl.tensor, channels: tl.constexpr, block: tl.constexpr) -> None:
    image = tl.program_id(0)
    row = table + image * _COLUMNS
    width, height = tl.load(row + 1).to(tl.int32), tl.load(row + 2).to(tl.int32)
    if tl.program_id(1) * block < width * height:
        place = tl.program_id(1) * block + tl.arange(0, block)
        wanted = place < width * height
        place = tl.minimum(place, width * height - 1)
        source_width, source_height = tl.load(row + 3).to(tl.int32), tl.load(row + 4).to(tl.int32)
        left, right, x_share = _neighbours(place % width, width, source_width, tl.load(row + 6).to(tl.int32))
        top, bottom, y_share = _neighbours(place // width, height, source_height, tl.load(row + 7).to(tl.int32))
        source = (tl.load(row + 8) + tl.load(row + 5)).to(tl.pointer_type(tl.uint8))
        target = pixels + tl.load(row) + place * channels
        for channel in tl.static_range(channels):
            plane = source + channel * source_width * source_height
            value = tl.load(plane + (top + left)).to(tl.float32)
            if (width != source_width) | (height != source_height):
                value += (tl.load(plane + (top + right)).to(tl.float32) - value) * x_share
                lower = tl.load(plane + (bottom + left)).to(tl.float32)
                lower += (tl.load(plane + (bottom + right)).to(tl.float32) - lower) * x_share
                value = level(value + (lower - value) * y_share)
            tl.store(target + channel, value.to(tl.uint8), mask=wanted)
            total = tl.sum(tl.where(wanted, value.to(tl.int32), 0))
            tl.atomic_add(sums + image * 3 + channel, total.to(tl.int64), sem="relaxed")


@triton.jit
def _neighbours(place: tl.tensor, side: tl.tensor, source_side: tl.tensor, step: tl.tensor) -> tuple:
    """Returns, along one axis, the offsets of the two source pixels around `place`, and the second one's weight."""
    at = tl.maximum((place.to(tl.float32) + 0.5) * (source_side.to(tl.float32) / side.to(tl.float32)) - 0.5, 0.0)
    before = tl.where(side == source_side, place, at.to(tl.int32))
    return before * step, tl.minimum(before + 1, source_side - 1) * step, at - before.to(tl.float32)
