"""Draws one training example as Darknet's OpenCV loader does: crop, resize, flip, colour, mosaic."""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from numpy.random import Generator

from trainers._darknet.architecture import Shape
from trainers._darknet.recipe import Augmentation
from trainers._data.dataset import Boxes, Split
from trainers._data.images import Image, read_image, with_channel_axis


class Crop(NamedTuple):
    """How far each side of the source moves inward, in pixels. Negative values pad."""

    left: int
    right: int
    top: int
    bottom: int


@dataclass(frozen=True)
class _View:
    """One source image, augmented to the network's size."""

    image: Image
    edges: Boxes
    """Class, left, top, right and bottom, as fractions."""
    padding: tuple[int, int, int, int]
    """Darknet's estimate of the padded pixels at the left, right, top and bottom."""


def draw_example(split: Split, settings: Augmentation, shape: Shape, rng: Generator) -> tuple[Image, Boxes]:
    if settings.mosaic and rng.random() < 0.5:
        image, edges = _draw_mosaic(split, settings, shape, rng)
    else:
        view = _draw_view(split, settings, shape, rng, None)
        image, edges = view.image, view.edges
    low, high = edges[:, 1:3], edges[:, 3:5]
    return image, np.hstack([edges[:, :1], (low + high) / 2, high - low])[: settings.max_boxes]


def draw_factor(limit: float, rng: Generator) -> float:
    """Uniform between 1 and `limit`, and inverted half of the time."""
    factor = 1 + (limit - 1) * rng.random()
    return factor if rng.random() < 0.5 else 1 / factor


def draw_crop(width: int, height: int, settings: Augmentation, shape: Shape, rng: Generator) -> Crop:
    sides = (width, width, height, height)
    zoom = max(settings.resize, 1 / settings.resize)
    outward, inward = (1 - zoom) / 2, (1 - 1 / zoom) / 2 if settings.resize >= 1 else 0
    # Left and top share one draw for `resize`, and right and bottom share another.
    zooms = [*(outward + (inward - outward) * rng.random(2))] * 2
    jitters = rng.uniform(-settings.jitter, settings.jitter, 4)
    moves = [side * (jitter + z) for side, jitter, z in zip(sides, jitters, zooms, strict=True)]
    if settings.letter_box:
        aspect = shape.width / shape.height
        wider, taller = max(0, height * aspect - width) / 2, max(0, width / aspect - height) / 2
        moves = [move - pad for move, pad in zip(moves, (wider, wider, taller, taller), strict=True)]
    return Crop(*map(int, moves))


def distort_colour(image: Image, hue: float, saturation: float, exposure: float) -> Image:
    """`hue` is a fraction of a turn, and the other two are factors."""
    if (hue, saturation, exposure) == (0, 1, 1):
        return image
    levels = np.arange(256, dtype=np.float32)
    # As in Darknet, the 8-bit hue saturates at 0, and wraps only on the way back to RGB.
    table = np.stack([levels + 179 * hue, levels * saturation, levels * exposure], axis=-1)
    table = np.rint(table).clip(0, 255).astype(np.uint8)
    if image.shape[2] == 1:
        return table[:, 2][image]
    hsv = cv2.LUT(cv2.cvtColor(image, cv2.COLOR_RGB2HSV), table[None])
    return with_channel_axis(cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB))


def _draw_view(
    split: Split, settings: Augmentation, shape: Shape, rng: Generator, tile: tuple[bool, bool] | None
) -> _View:
    """`tile` says whether the view is for a mosaic's right half, and whether for its lower half."""
    index = int(rng.integers(len(split)))
    source = read_image(split.images[index], shape.channels)
    height, width = source.shape[:2]
    crop = draw_crop(width, height, settings, shape, rng)
    flip = settings.flip and rng.random() < 0.5
    if tile and rng.random() < 0.5:
        # Slide the crop into the source's corner that lies opposite the one on show.
        across, down = crop.left + crop.right, crop.top + crop.bottom
        crop = Crop(*((across, 0) if tile[0] != flip else (0, across)), *((down, 0) if tile[1] else (0, down)))
    if not (_overlaps(crop.left, crop.right, width) and _overlaps(crop.top, crop.bottom, height)):
        crop = Crop(0, 0, 0, 0)
    image = _crop_and_resize(source, crop, shape)
    edges = _crop_boxes(rng.permutation(split.boxes_of(index)), crop, width, height)[: settings.max_boxes]
    left, right = crop.left, crop.right
    if flip:
        image = with_channel_axis(cv2.flip(image, 1))
        edges[:, [1, 3]] = 1 - edges[:, [3, 1]]
        left, right = right, left
    hue = rng.uniform(-settings.hue, settings.hue)
    image = distort_colour(image, hue, draw_factor(settings.saturation, rng), draw_factor(settings.exposure, rng))
    padding = (
        max(0, -left) * shape.width // width,
        max(0, -right) * shape.width // width,
        max(0, -crop.top) * shape.height // height,
        max(0, -crop.bottom) * shape.height // height,
    )
    return _View(image, _visible(edges, shape), padding)


def _overlaps(near: int, far: int, side: int) -> bool:
    return max(near + far, near, far) < side


def _crop_and_resize(source: Image, crop: Crop, shape: Shape) -> Image:
    height, width = source.shape[:2]
    left, right, top, bottom = (max(0, move) for move in crop)
    inside: np.ndarray = source[top : height - bottom, left : width - right]
    if min(crop) < 0:
        left, right, top, bottom = (max(0, -move) for move in crop)
        inside = cv2.copyMakeBorder(inside, top, bottom, left, right, cv2.BORDER_CONSTANT, value=cv2.mean(source))
    return with_channel_axis(cv2.resize(inside, (shape.width, shape.height), interpolation=cv2.INTER_LINEAR))


def _crop_boxes(boxes: Boxes, crop: Crop, width: int, height: int) -> Boxes:
    boxes = boxes[boxes[:, 1:3].any(axis=1)]  # Darknet takes a centre at (0, 0) for a missing label.
    origin = np.array([crop.left / width, crop.top / height], np.float32)
    extent = 1 - origin - np.array([crop.right / width, crop.bottom / height], np.float32)
    centre, half = (boxes[:, 1:3] - origin) / extent, boxes[:, 3:5] / extent / 2
    return np.hstack([boxes[:, :1], (centre - half).clip(0, 1), (centre + half).clip(0, 1)])


def _visible(edges: Boxes, shape: Shape) -> Boxes:
    """Without the boxes under one pixel wide or high."""
    return edges[((edges[:, 3:5] - edges[:, 1:3]) * (shape.width, shape.height) >= 1).all(axis=1)]


def _draw_mosaic(split: Split, settings: Augmentation, shape: Shape, rng: Generator) -> tuple[Image, Boxes]:
    channels, height, width = shape
    cut_x, cut_y = (int(rng.integers(int(0.2 * side), int(0.8 * side) + 1)) for side in (width, height))
    canvas = np.empty((height, width, channels), np.uint8)
    scale = np.array([width, height, width, height], np.float32)
    kept = []
    for right, lower in ((False, False), (True, False), (False, True), (True, True)):
        view = _draw_view(split, settings, shape, rng, (right, lower))
        x0, x1, dx = _place_tile(right, cut_x, width, *view.padding[:2])
        y0, y1, dy = _place_tile(lower, cut_y, height, *view.padding[2:])
        canvas[y0:y1, x0:x1] = view.image[y0 - dy : y1 - dy, x0 - dx : x1 - dx]
        low, high = ((x0, y0), (x1, y1)) if settings.mosaic_bound else ((0, 0), (width, height))
        view.edges[:, 1:] = (view.edges[:, 1:] * scale + (dx, dy) * 2).clip(low * 2, high * 2) / scale
        # Darknet also drops a box that spans the whole canvas.
        kept.append(_visible(view.edges[(view.edges[:, 3:5] - view.edges[:, 1:3] < 1).all(axis=1)], shape))
    return canvas, np.concatenate(kept)


def _place_tile(second: bool, cut: int, side: int, near_padding: int, far_padding: int) -> tuple[int, int, int]:
    """Along one axis: where a tile starts and ends, and how far its view moves.

    The first tile shows its view's far end and the second its near end, less the padding there.
    """
    if second:
        return cut, side, cut - min(cut, near_padding)
    return 0, cut, cut - side + min(side - cut, far_padding)
