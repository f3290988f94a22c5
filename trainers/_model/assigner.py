"""Task-aligned assignment of labels to anchors (Feng et al., 2021), with fixed shapes and no host synchronisation.

The labels of all images form one list, so the work grows with the batch's labels and not with its most crowded image.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from trainers._model.anchor_grid import AnchorGrid

_EPSILON, _LEAST_ALIGNMENT = 1e-7, 1e-9
_OVERLAP_POWER = 6


class Labels(NamedTuple):
    """A micro-batch's labels. An unused slot has a box without size."""

    images: Tensor
    classes: Tensor
    corners: Tensor
    """Slots × (left, top, right, bottom), in pixels."""


class Targets(NamedTuple):
    """What each anchor is to predict. Each is images × anchors, and `corners` is images × 4 × anchors."""

    classes: Tensor
    corners: Tensor
    scores: Tensor
    """The target for the anchor's class, which also weights its box. It is 0 for the background."""


Match = Callable[[Labels, AnchorGrid, Tensor, Tensor, int], tuple[Tensor, Tensor]]
"""Maps the labels, the anchors, their predicted corners and logits, and a number of picks to each anchor's label and
its overlap with it. Both are 0 for the background.

A label picks among the anchors inside its box. An anchor that several picked goes to the label that it overlaps most.
"""


def complete_iou(first: Tensor, second: Tensor, pixel: Tensor | float = 1) -> Tensor:
    """Returns the CIoU (Zheng et al., 2020) of boxes whose corners lie along axis 1, in units of `pixel`."""
    (left, top, right, bottom), (west, north, east, south) = ((boxes / pixel).unbind(1) for boxes in (first, second))
    width, height, across, down = right - left, bottom - top + _EPSILON, east - west, south - north + _EPSILON
    shared = (right.minimum(east) - left.maximum(west)).clamp(min=0)
    shared = shared * (bottom.minimum(south) - top.maximum(north)).clamp(min=0)
    iou = shared / (width * height + across * down - shared + _EPSILON)
    diagonal = (right.maximum(east) - left.minimum(west)) ** 2 + (bottom.maximum(south) - top.minimum(north)) ** 2
    apart = ((west + east - left - right) ** 2 + (north + south - top - bottom) ** 2) / 4
    aspect = 4 / math.pi**2 * ((across / down).atan() - (width / height).atan()) ** 2
    return iou - apart / (diagonal + _EPSILON) - aspect * (aspect / (1 - iou + aspect + _EPSILON)).detach()


def assign(
    labels: Labels, grid: AnchorGrid, corners: Tensor, logits: Tensor, picks: int, *, single: bool, match: Match
) -> Targets:
    """Gives each label the `picks` anchors whose predictions align best with it, or with `single` the best of those."""
    owners, overlap = match(labels, grid, corners, logits, picks)
    classes, slots = labels.classes[owners], len(labels.classes)
    alignment = _alignment(logits.gather(1, classes[:, None])[:, 0], overlap)
    # Each background anchor is a group of its own. Otherwise a GPU would update one address for all of them.
    places = torch.arange(owners.numel(), device=owners.device).view_as(owners)
    groups = torch.where(overlap > 0, owners, slots + places)

    def highest_of_label(values: Tensor) -> Tensor:
        lowest = values.new_zeros(slots + values.numel())
        return lowest.scatter_reduce(0, groups.flatten(), values.flatten(), "amax")[groups]

    top_alignment = highest_of_label(alignment)
    if single:
        order = torch.where(alignment == top_alignment, places.numel() - places, 0)
        is_best = order == highest_of_label(order)
        alignment, overlap = alignment * is_best, overlap * is_best
    scores = alignment * highest_of_label(overlap) / (top_alignment + _LEAST_ALIGNMENT)
    return Targets(classes, labels.corners[owners].transpose(1, 2), scores)


def match_all_pairs(
    labels: Labels, grid: AnchorGrid, corners: Tensor, logits: Tensor, picks: int
) -> tuple[Tensor, Tensor]:
    """A `Match` in plain PyTorch, which compares every label with every anchor of its image."""
    low, high = labels.corners[:, :2, None], labels.corners[:, 2:, None]
    centre, half = (low + high) / 2, (high - low).clamp(min=grid.least_side) / 2
    inside = ((grid.points > centre - half) & (grid.points < centre + half) & (high > low)).all(dim=1)
    overlaps = complete_iou(labels.corners[..., None], corners[labels.images])
    overlaps = torch.where(inside & (overlaps > 0), overlaps, 0)
    slots, anchors = overlaps.shape

    best, picked = _alignment(logits[labels.images, labels.classes], overlaps).topk(min(picks, anchors), sorted=False)
    places, is_pick = (labels.images[:, None] * anchors + picked).flatten(), (best > 0).long()
    numbers = torch.arange(slots, device=inside.device)[:, None]
    none = torch.zeros(len(logits) * anchors, dtype=torch.long, device=inside.device)
    pickers = none.scatter_add(0, places, is_pick.flatten()).view(-1, anchors)
    only_picker = none.scatter_add(0, places, (is_pick * numbers).flatten()).view(-1, anchors)
    owners = torch.where(pickers > 1, _most_overlapping(overlaps, labels.images, len(logits)), only_picker)
    return owners, torch.where(pickers > 0, overlaps.gather(0, owners), 0)


def match_in_kernel(
    labels: Labels, grid: AnchorGrid, corners: Tensor, logits: Tensor, picks: int
) -> tuple[Tensor, Tensor]:
    """A `Match` in one Triton kernel, which visits only the anchors inside each box."""
    from trainers._kernels.matching import match_inside_boxes  # Triton is not installed everywhere.

    rows = torch.column_stack([labels.images, labels.classes, _with_angle(labels.corners)])
    return match_inside_boxes(rows, _with_angle(corners), logits, grid.levels, grid.least_side, picks)


def _with_angle(corners: Tensor) -> Tensor:
    """Appends the angle of each box's diagonal to the corners along axis 1."""
    left, top, right, bottom = corners.split(1, dim=1)
    return torch.cat([corners, ((right - left) / (bottom - top + _EPSILON)).atan()], dim=1)


def _alignment(logits: Tensor, overlaps: Tensor) -> Tensor:
    return logits.sigmoid().sqrt() * overlaps**_OVERLAP_POWER


def _most_overlapping(overlaps: Tensor, images: Tensor, count: int) -> Tensor:
    """Returns, for each anchor of `count` images, the first of its image's labels with the highest overlap."""
    slots, anchors = overlaps.shape
    rows = images[:, None].expand(slots, anchors)
    highest = overlaps.new_zeros(count, anchors).scatter_reduce(0, rows, overlaps, "amax")
    # Counting down makes the first label the highest. A float holds these numbers exactly.
    countdown = torch.arange(slots - 1, -1, -1, device=overlaps.device, dtype=overlaps.dtype)[:, None]
    marks = torch.where(overlaps == highest[images], countdown, 0)
    return slots - 1 - overlaps.new_zeros(count, anchors).scatter_reduce(0, rows, marks, "amax").long()
