"""Matches labels to anchors as `assigner.match_all_pairs` does, but visits only the anchors inside each box.

A pair is ranked by one integer, with the bits of a positive float above and a tie-breaker below. So atomic maxima give
the same result in any order.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from trainers._kernels.maps import kernel

_BLOCK, _MOST_PICKS = tl.constexpr(128), tl.constexpr(16)
_LAST = tl.constexpr(2**31 - 1)
_EPSILON, _ASPECT_FACTOR = tl.constexpr(1e-7), tl.constexpr(4 / math.pi**2)


@torch.library.custom_op("yolosweep::match_inside_boxes", mutates_args=())
def match_inside_boxes(
    labels: Tensor, predictions: Tensor, logits: Tensor, levels: Tensor, least_side: float, picks: int
) -> tuple[Tensor, Tensor]:
    """Returns each anchor's label and its overlap with it. Both are 0 for the background.

    A row of `labels` has the image, the class, the corners and the angle of the diagonal. `predictions` is images × the
    corners and that angle × anchors. A row of `levels` has the stride, the columns, the rows and the first anchor.
    """
    images, classes, anchors = logits.shape
    pickers, picked, closest = tables = logits.new_zeros((3, images, anchors), dtype=torch.int64)
    given = (each.contiguous() for each in (labels, predictions, logits, levels))
    sizes = len(levels), classes, anchors, images * anchors, picks
    _match[(len(labels),)](*given, tables, least_side, *sizes, num_warps=2)
    keys = torch.where(pickers > 1, closest, picked)
    return torch.where(pickers > 0, ~keys & _LAST.value, 0), (keys >> 32).int().view(torch.float32)


@match_inside_boxes.register_fake
def _(labels: Tensor, predictions: Tensor, logits: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    shape = len(logits), logits.shape[2]
    return logits.new_empty(shape, dtype=torch.int64), logits.new_empty(shape)


@triton.jit
def _key(value: tl.tensor, number: tl.tensor) -> tl.tensor:
    """Ranks by `value`, and among equal ones puts the lowest number first."""
    return value.to(tl.int32, bitcast=True).to(tl.int64) << 32 | (number ^ _LAST).to(tl.int64)


@triton.jit
def _overlap(label: tl.tensor, predicted: tl.tensor, anchors: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Returns `assigner.complete_iou`."""
    left, top, right, bottom = tl.load(label + 2), tl.load(label + 3), tl.load(label + 4), tl.load(label + 5)
    west, north = tl.load(predicted, wanted, 0), tl.load(predicted + anchors, wanted, 0)
    east, south = tl.load(predicted + 2 * anchors, wanted, 0), tl.load(predicted + 3 * anchors, wanted, 0)
    turn = tl.load(predicted + 4 * anchors, wanted, 0) - tl.load(label + 6)
    shared = tl.maximum(tl.minimum(right, east) - tl.maximum(left, west), 0.0)
    shared *= tl.maximum(tl.minimum(bottom, south) - tl.maximum(top, north), 0.0)
    areas = (right - left) * (bottom - top + _EPSILON) + (east - west) * (south - north + _EPSILON)
    iou = shared / (areas - shared + _EPSILON)
    wide, high = tl.maximum(right, east) - tl.minimum(left, west), tl.maximum(bottom, south) - tl.minimum(top, north)
    across, down = west + east - left - right, north + south - top - bottom
    apart = (across * across + down * down) / 4 / (wide * wide + high * high + _EPSILON)
    aspect = turn * turn * _ASPECT_FACTOR
    return iou - apart - aspect * (aspect / (1 - iou + aspect + _EPSILON))


@triton.jit
def _span(low: tl.tensor, high: tl.tensor, stride: tl.tensor, cells: tl.tensor) -> tuple:
    """Returns the first of the cells that a box touches along one axis, and their number."""
    first = tl.maximum(low / stride, 0.0).to(tl.int32)
    return first, tl.maximum(tl.minimum((high / stride).to(tl.int32) + 1, cells) - first, 0)


@kernel
def _match(
    labels: tl.tensor,
    predictions: tl.tensor,
    logits: tl.tensor,
    levels: tl.tensor,
    tables: tl.tensor,
    least_side: float,
    level_count: int,
    classes: int,
    anchors: int,
    table: int,
    picks: int,
) -> None:
    """Enters one label in three tables: each anchor's pickers, the key of one of those, and its closest label's key."""
    slot = tl.program_id(0)
    label = labels + slot * 7
    image, kind = tl.load(label).to(tl.int64), tl.load(label + 1).to(tl.int64)
    left, top, right, bottom = tl.load(label + 2), tl.load(label + 3), tl.load(label + 4), tl.load(label + 5)
    if (right > left) & (bottom > top):
        middle_x, half_x = (left + right) / 2, tl.maximum(right - left, least_side) / 2
        middle_y, half_y = (top + bottom) / 2, tl.maximum(bottom - top, least_side) / 2
        predicted, scores = predictions + image * 5 * anchors, logits + (image * classes + kind) * anchors
        mine, lane = tables + image * anchors, tl.arange(0, _MOST_PICKS)
        # The lanes that hold picks start with distinct keys below any real one. The others are never the lowest.
        best = tl.where(lane < picks, -1 - lane.to(tl.int64), 2**62 + (2**62 - 1))
        for number in range(level_count):
            level = levels + number * 4
            stride, columns = tl.load(level).to(tl.float32), tl.load(level + 1)
            first_column, wide = _span(middle_x - half_x, middle_x + half_x, stride, columns)
            first_row, high = _span(middle_y - half_y, middle_y + half_y, stride, tl.load(level + 2))
            for start in range(0, wide * high, _BLOCK):
                cell = start + tl.arange(0, _BLOCK)
                row, column = first_row + cell // wide, first_column + cell % wide
                x, y, anchor = (
                    (column + 0.5) * stride,
                    (row + 0.5) * stride,
                    tl.load(level + 3) + row * columns + column,
                )
                inside = (cell < wide * high) & (x > middle_x - half_x) & (x < middle_x + half_x)
                inside = inside & (y > middle_y - half_y) & (y < middle_y + half_y)
                overlap = _overlap(label, predicted + anchor, anchors, inside)
                inside = inside & (overlap > 0)
                tl.atomic_max(mine + 2 * table + anchor, _key(overlap, slot), inside, sem="relaxed")
                cube = overlap * overlap * overlap
                alignment = tl.sqrt(tl.sigmoid(tl.load(scores + anchor, inside, 0))) * (cube * cube)
                keys = tl.where(inside & (alignment > 0), _key(alignment, anchor), -1 - _MOST_PICKS)
                highest, lowest = tl.max(keys), tl.min(best)
                while highest > lowest:
                    best = tl.where(best == lowest, highest, best)
                    keys = tl.where(keys == highest, -1 - _MOST_PICKS, keys)
                    highest, lowest = tl.max(keys), tl.min(best)
        is_pick, chosen = (lane < picks) & (best > 0), (best & _LAST) ^ _LAST
        tl.atomic_add(mine + chosen, 1, is_pick, sem="relaxed")
        own = tl.maximum(_overlap(label, predicted + chosen, anchors, is_pick), 0.0)
        tl.atomic_max(mine + table + chosen, _key(own, slot), is_pick, sem="relaxed")
