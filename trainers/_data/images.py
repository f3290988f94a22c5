"""Decodes images."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import NDArray

from trainers._errors import bad_input
from trainers._files import read_bytes

Image = NDArray[np.uint8]
"""Height × width × channels, in RGB order."""

_JPEG_START, _JPEG_END = b"\xff\xd8", b"\xff\xd9"


def read_image(path: str, channels: int) -> Image:
    raw = read_bytes(Path(path))
    if raw.startswith(_JPEG_START) and not raw.endswith(_JPEG_END):
        raw += _JPEG_END  # Darknet reads what there is of a cut-off JPEG, and `imdecode` does so only with this.
    image = None
    with suppress(cv2.error):
        image = cv2.imdecode(
            np.frombuffer(raw, np.uint8), cv2.IMREAD_COLOR_RGB if channels == 3 else cv2.IMREAD_GRAYSCALE
        )
    if image is None:
        raise bad_input(path, None, "cannot be decoded as an image", "Replace it, or take it out of the dataset")
    return with_channel_axis(image)


def with_channel_axis(image: np.ndarray) -> Image:
    """OpenCV drops the last axis of a grey image."""
    return image if image.ndim == 3 else image[:, :, None]


def check_images(paths: Iterable[str]) -> None:
    """Decodes each once, so that a damaged one is found now and not when a trial first draws it."""
    pool = ThreadPoolExecutor()
    try:
        for _ in pool.map(lambda path: read_image(path, 1).shape, dict.fromkeys(paths)):
            pass
    finally:
        pool.shutdown(cancel_futures=True)
