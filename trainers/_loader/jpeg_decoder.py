"""Decodes batches of JPEGs with the GPU's hardware decoder, and leaves the files that it refuses to the CPU."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from trainers._darknet.architecture import Shape
from trainers._loader import nvjpeg
from trainers._loader.augment import Integers
from trainers._loader.buffers import pixel_buffer
from trainers._loader.image_cache import ImageCache
from trainers._loader.jpeg_header import Header, read_header
from trainers._loader.read_files import read_files

_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif")
# One call decodes at most this many pixels, which bounds the GPU memory that full-size images take.
_PIXELS_PER_CALL = 96 * 10**6
_MOST_FILE_BYTES = 2**24
_MOST_MEAN_ERROR = 4
_ALIGNMENT = 512


class Jpeg(NamedTuple):
    number: int
    raw: NDArray[np.uint8]
    header: Header


def has_hardware_decoder(device: torch.device) -> bool:
    """True for data-centre GPUs from the A100 on. On others, nvJPEG would do most of its work on a single core."""
    major, minor = torch.cuda.get_device_capability(device)
    return (major, minor) == (8, 0) or major in (9, 10)


def candidates_of(cache: ImageCache) -> np.ndarray:
    """Returns for each image whether it lies beyond the cache, and its name and size are those of a JPEG."""
    named = np.array([path.lower().endswith(_SUFFIXES) for path in cache.paths], bool)
    named[: len(cache.index)] = False
    return named & (cache.file_bytes > 0) & (cache.file_bytes <= _MOST_FILE_BYTES)


class JpegDecoder:
    """Gives the images that `ImageCache.read` does, but for the decoders' differences. It is thread-safe.

    Each thread that calls `decode_into` needs a CUDA stream of its own.
    """

    def __init__(self, cache: ImageCache, device: torch.device) -> None:
        """Raises an error unless a test image is decoded correctly."""
        from trainers._loader.jpeg_kernel import store  # Triton is not installed everywhere.

        self._cache, self._device, self._store = cache, device, store
        self.candidates = candidates_of(cache)
        self._paths = [os.fsencode(path) for path in cache.paths]
        read_files([], [], np.empty(0, np.uint8))  # This compiles it, or fails at start-up.
        self._check()

    def read(self, numbers: Integers) -> list[Jpeg | None]:
        """Reads the files of some `candidates`. One that is unreadable, or is not for the GPU, gives None."""
        sizes = self._cache.file_bytes[numbers].tolist()
        # Pinned memory is pooled, so it costs no page faults.
        buffer = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=self._device.type == "cuda").numpy()
        start, listed = 0, numbers.tolist()
        found = read_files([self._paths[number] for number in listed], sizes, buffer)
        jpegs: list[Jpeg | None] = []
        for number, size, whole in zip(listed, sizes, found, strict=True):
            raw, start = buffer[start : start + size], start + size
            header = read_header(raw.data) if whole else None
            jpegs.append(Jpeg(number, raw, header) if header and _pixels_of(header) <= _PIXELS_PER_CALL else None)
        return jpegs

    def decode_into(self, pixels: Tensor, places: Integers, jpegs: Sequence[Jpeg]) -> Integers:
        """Writes images into `pixels`, each at its offset, width and height in `places`. Returns their mean colours."""
        return np.concatenate([self._decode_batch(pixels, places[batch], jpegs[batch]) for batch in _batches(jpegs)])

    def _decode_batch(self, pixels: Tensor, places: Integers, jpegs: Sequence[Jpeg]) -> Integers:
        with suppress(nvjpeg.NvjpegError):
            return self._decode(pixels, places, jpegs)
        # One damaged file fails the whole call. Only that file may go to the CPU, or its neighbours would change.
        if len(jpegs) > 1:
            halves = slice(len(jpegs) // 2), slice(len(jpegs) // 2, None)
            return np.concatenate([self._decode_batch(pixels, places[half], jpegs[half]) for half in halves])
        self._check()  # A decoder that fails on any file must not pass unnoticed.
        image, (start, width, height) = self._cache.read(jpegs[0].number), places[0].tolist()
        pixels[start : start + width * height * self._cache.channels].copy_(torch.from_numpy(image.pixels.ravel()))
        return np.array([image.mean])

    def _decode(self, pixels: Tensor, places: Integers, jpegs: Sequence[Jpeg]) -> Integers:
        channels, headers = self._cache.channels, np.array([jpeg.header for jpeg in jpegs])
        widths, heights, _, across, down = headers.T
        areas, stored_widths = widths * heights, np.maximum(abs(across), abs(down))  # One of the two steps is a row.
        sizes = -(-areas * channels // _ALIGNMENT) * _ALIGNMENT
        starts, planes = np.cumsum(sizes) - sizes, pixel_buffer(int(sizes.sum()), self._device)
        stored = np.column_stack([starts, stored_widths, areas // stored_widths])
        nvjpeg.decode([jpeg.raw for jpeg in jpegs], planes, stored, channels)
        return self._store(pixels, places, planes.data_ptr() + starts, headers, channels)

    def _check(self) -> None:
        shape = Shape(self._cache.channels, 64, 64)
        y, x = np.mgrid[: shape.height, : shape.width]
        ramps = np.dstack([60 + 2 * x, 40 + 2 * y, 220 - x - y])[..., : shape.channels].astype(np.uint8)
        raw = np.frombuffer(cv2.imencode(".jpg", ramps[..., ::-1].copy())[1].tobytes(), np.uint8)
        pixels = torch.empty(ramps.size, dtype=torch.uint8, device=self._device)
        header = Header(shape.width, shape.height, 0, 1, shape.width)
        self._decode(pixels, np.array([[0, shape.width, shape.height]]), [Jpeg(0, raw, header)])
        if (error := np.abs(pixels.cpu().numpy() - ramps.ravel().astype(int)).mean()) > _MOST_MEAN_ERROR:
            raise RuntimeError(f"a test image came out wrong, by {error:.0f} levels on average")


def _pixels_of(header: Header) -> int:
    return header.width * header.height


def _batches(jpegs: Sequence[Jpeg]) -> Iterator[slice]:
    start = total = 0
    for at, jpeg in enumerate(jpegs):
        if (total := total + _pixels_of(jpeg.header)) > _PIXELS_PER_CALL:
            yield slice(start, at)
            start, total = at, _pixels_of(jpeg.header)
    yield slice(start, None)
