"""Decodes images."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from trainers._errors import bad_input
from trainers._files import read_bytes

Image = NDArray[np.uint8]
"""Height × width × channels, in RGB order."""

_REMEDY = "Replace the image, or take it out of the dataset"


def read_image(path: str, channels: int) -> Image:
    raw = np.frombuffer(read_bytes(Path(path)), np.uint8)
    mode = cv2.IMREAD_COLOR_RGB if channels == 3 else cv2.IMREAD_GRAYSCALE
    image = cv2.imdecode(raw, mode) if raw.size else None
    if image is None:
        raise bad_input(path, None, "cannot be decoded as an image", _REMEDY)
    return with_channel_axis(image)


def with_channel_axis(image: np.ndarray) -> Image:
    """OpenCV drops the last axis of a grey image."""
    return image if image.ndim == 3 else image[:, :, None]


def check_signatures(paths: Iterable[str]) -> None:
    """Finds files that are not images at all, from their first bytes."""
    unique = list(dict.fromkeys(paths))
    with ThreadPoolExecutor(8) as pool:
        for path, known in zip(unique, pool.map(cv2.haveImageReader, map(_native, unique)), strict=True):
            if not known:
                raise bad_input(path, None, "is not an image that can be read", _REMEDY)


def _native(path: str) -> str:
    try:
        path.encode()
    except UnicodeEncodeError:
        # OpenCV crashes on such a name.
        raise bad_input(ascii(path), None, "has a name that is not UTF-8", "Rename the file") from None
    return path
