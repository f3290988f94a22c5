"""Decodes images."""

from contextlib import suppress

import cv2
import numpy as np
from numpy.typing import NDArray

from trainers import _limits as limits
from trainers._errors import bad_input
from trainers._files import read_bytes

Image = NDArray[np.uint8]
"""Height × width × channels, in RGB order."""

JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"


def read_image(path: str, channels: int) -> Image:
    """Upright, if the file has an EXIF orientation, and without its alpha channel."""
    image = decode(
        read_bytes(path, limits.IMAGE_BYTES), cv2.IMREAD_COLOR_RGB if channels == 3 else cv2.IMREAD_GRAYSCALE
    )
    if image is None:
        raise bad_input(path, None, "cannot be decoded as an image", "Replace it, or take it out of the dataset")
    return with_channel_axis(image)


def decode(raw: bytes, flags: int) -> np.ndarray | None:
    if raw.startswith(JPEG_START) and not raw.endswith(JPEG_END):
        raw += JPEG_END  # Darknet reads what there is of a cut-off JPEG, and `imdecode` does so only with this.
    with suppress(cv2.error):
        return cv2.imdecode(np.frombuffer(raw, np.uint8), flags)
    return None


def with_channel_axis(image: np.ndarray) -> Image:
    """OpenCV drops the last axis of a grey image."""
    return image if image.ndim == 3 else image[:, :, None]
