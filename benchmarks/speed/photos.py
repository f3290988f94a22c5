"""Generates distinct JPEGs with the size of COCO's photographs: 640×480 and about 95 KB."""

import os
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path

import cv2
import numpy as np

WIDTH, HEIGHT, CLASSES = 640, 480, 3
_VALIDATION_IMAGES, _BOXES = 16, 7
# Each pair is the side of a patch of noise and its strength. Fine noise sets the file's size, and so the decoding time.
_NOISE = ((80, 110), (8, 60), (2, 62))
_QUALITY = 90


def generate(folder: Path, count: int) -> Path:
    """Returns the `data.yaml` of `count` training images in `folder`. An earlier call's images are used again."""
    (folder / "images").mkdir(parents=True, exist_ok=True)
    numbers = range(_VALIDATION_IMAGES + count)
    _texture()  # Forked workers inherit it.
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        paths = list(pool.map(partial(_image, folder.absolute() / "images"), numbers, chunksize=64))
    for name, part in (("val", paths[:_VALIDATION_IMAGES]), ("train", paths[_VALIDATION_IMAGES:])):
        (folder / f"{name}.txt").write_text("".join(f"{path}\n" for path in part))
    (folder / "data.yaml").write_text("train: train.txt\nval: val.txt\nnames: [first, second, third]\n")
    return folder / "data.yaml"


@cache
def _texture() -> np.ndarray:
    """Returns noise of twice an image's sides. Each image is a random part of it, with boxes of its own."""
    rng, (height, width) = np.random.default_rng(0), (2 * HEIGHT, 2 * WIDTH)
    pixels = np.zeros((height, width, 3), np.uint8)
    for side, strength in _NOISE:
        patches = rng.integers(strength, size=(height // side, width // side, 3), dtype=np.uint8)
        pixels += cv2.resize(patches, (width, height))
    return pixels


def _image(folder: Path, number: int) -> Path:
    path, rng = folder / f"{number:06}.jpg", np.random.default_rng(number)
    if path.exists():
        return path
    x, y = rng.integers((WIDTH, HEIGHT))
    pixels, labels = _texture()[y : y + HEIGHT, x : x + WIDTH].copy(), []
    for kind in rng.integers(CLASSES, size=_BOXES):
        width, height = rng.integers(20, 200, 2)
        left, top = rng.integers(WIDTH - width), rng.integers(HEIGHT - height)
        pixels[top : top + height, left : left + width, kind] //= 2
        box = (left + width / 2) / WIDTH, (top + height / 2) / HEIGHT, width / WIDTH, height / HEIGHT
        labels.append(f"{kind} {' '.join(f'{value:.6f}' for value in box)}\n")
    path.with_suffix(".txt").write_text("".join(labels))
    unfinished = path.with_suffix(".partial")
    unfinished.write_bytes(cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, _QUALITY])[1].tobytes())
    return unfinished.replace(path)
