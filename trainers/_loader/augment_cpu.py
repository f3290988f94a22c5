"""Augments images with OpenCV. CPU ranks and eager execution use it, and it is the reference for the GPU's kernel."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from trainers._darknet.architecture import Shape
from trainers._datasets.images import Image, with_channel_axis
from trainers._loader.augment import Draws, Integers, Transforms
from trainers._loader.image_cache import DecodedImage, ImageCache

Compose = Callable[[Draws, Integers], Any]
"""Turns draws and their tiles' sizes into the examples' augmentation, whose field `truths` has each one's labels."""
Augment = Callable[[Image, Sequence[DecodedImage | None], Any, int], None]
"""Writes one example's pixels, given its tiles' images, the result of `Compose` and the example's place in that."""
Pending = Callable[[], tuple[Tensor, Sequence[np.ndarray]]]
"""A call that waits for submitted examples, and returns their images on the device and each one's labels."""

_EXAMPLES_PER_PART = 8


class CpuAugmenter:
    def __init__(self, cache: ImageCache, augment: Augment, device: torch.device, pool: Executor | None) -> None:
        """With a `pool`, the work starts in `submit`. Without one, it is done when the result is asked for."""
        self._cache, self._augment, self._device, self._pool = cache, augment, device, pool

    def submit(self, draws: Draws, shape: Shape, compose: Compose) -> Pending:
        count, device = len(draws.sources), self._device
        size = (count, shape.height, shape.width, shape.channels)
        images = torch.empty(size, dtype=torch.uint8, pin_memory=device.type == "cuda")
        rows = [slice(start, start + _EXAMPLES_PER_PART) for start in range(0, count, _EXAMPLES_PER_PART)]
        jobs = [partial(self._augment_part, draws.part(part), compose, images.numpy()[part]) for part in rows]
        parts = [self._pool.submit(job).result if self._pool else job for job in jobs]

        def collect() -> tuple[Tensor, Sequence[np.ndarray]]:
            truths = [labels for part in parts for labels in part()]
            return images.to(device, non_blocking=True), truths

        return collect

    def _augment_part(self, draws: Draws, compose: Compose, canvases: Image) -> Sequence[np.ndarray]:
        shown = [
            [self._cache.read(source) if source >= 0 else None for source in row] for row in draws.sources.tolist()
        ]
        sizes = np.array([[image.pixels.shape[1::-1] if image else (1, 1) for image in row] for row in shown])
        transforms = compose(draws, sizes)
        for example, (canvas, row) in enumerate(zip(canvases, shown, strict=True)):
            self._augment(canvas, row, transforms, example)
        return transforms.truths


def augment(canvas: Image, tiles: Sequence[DecodedImage | None], transforms: Transforms, example: int) -> None:
    """The `Augment` of a cfg."""
    for tile, image in enumerate(tiles):
        if image:
            _augment_tile(canvas, image, transforms, example, tile)


def distort_colour(image: Image, hue: float, saturation: float, exposure: float) -> Image:
    """Distorts an image in HSV. `hue` is a shift as a fraction of a turn, and the other two are factors."""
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


def _augment_tile(canvas: Image, image: DecodedImage, transforms: Transforms, example: int, tile: int) -> None:
    height, width = canvas.shape[:2]
    view = cv2.resize(_cropped(image, transforms.crops[example, tile].tolist()), (width, height))
    view = with_channel_axis(cv2.flip(view, 1) if transforms.flips[example, tile] else view)
    (cut_x, cut_y), (dx, dy) = transforms.cuts[example].tolist(), transforms.shifts[example, tile].tolist()
    x0, x1 = (cut_x, width) if tile % 2 else (0, cut_x)
    y0, y1 = (cut_y, height) if tile // 2 else (0, cut_y)
    if x0 < x1 and y0 < y1:
        part = view[y0 - dy : y1 - dy, x0 - dx : x1 - dx]
        canvas[y0:y1, x0:x1] = distort_colour(part, *transforms.colours[example, tile].tolist())


def _cropped(image: DecodedImage, crop: list[int]) -> np.ndarray:
    """Crops an image, and pads it with its mean colour where the crop reaches beyond its edges."""
    height, width = image.pixels.shape[:2]
    left, right, top, bottom = (max(0, move) for move in crop)
    inside = image.pixels[top : height - bottom, left : width - right]
    if min(crop) >= 0:
        return inside
    left, right, top, bottom = (max(0, -move) for move in crop)
    return cv2.copyMakeBorder(inside, top, bottom, left, right, cv2.BORDER_CONSTANT, value=image.mean)
