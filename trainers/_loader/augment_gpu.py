"""Augments images on the GPU. The source images are cached there if they fit, or else uploaded for each batch."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainers._darknet.architecture import Shape
from trainers._loader.augment import Draws, Integers
from trainers._loader.augment_cpu import Compose, Pending
from trainers._loader.buffers import STEP_BYTES
from trainers._loader.image_cache import ImageCache
from trainers._loader.jpeg_decoder import JpegDecoder
from trainers._loader.uploader import Uploader
from trainers._monitor.cuda import free_bytes
from trainers._monitor.streams import sleep_until_done, stream_for

Kernel = Callable[[Tensor, Integers, Any, Shape], Tensor]
"""Returns examples, given the pixels of images, each tile's `index_row` in those, and the result of `Compose`."""

_MOST_SHARE_OF_GPU = 0.25
# Each feeder is a thread that takes one chunk from its files to its examples. With three, one can read while another
# decodes and the third augments. Only they hold source images on the GPU.
_FEEDERS = 3

_gpu_cache: dict[str, Tensor] = {}
"""The pixels of at most one dataset on the GPU, by `ImageCache.key`. They are kept for the process's next trial."""


def gpu_cache_bytes() -> int:
    return sum(pixels.nbytes for pixels in _gpu_cache.values())


def release_gpu_cache() -> None:
    _gpu_cache.clear()
    torch.cuda.empty_cache()


class GpuAugmenter:
    def __init__(self, cache: ImageCache, augment: Kernel, device: torch.device, pool: Executor) -> None:
        self._cache, self._augment, self._device = cache, augment, device
        streams = [stream_for(f"feeder {number}", device, urgent=True) for number in range(_FEEDERS)]
        self._feeders = ThreadPoolExecutor(_FEEDERS, "feeder", _use_own_stream, (device, streams))
        self._launching = threading.Lock()
        self.uploader = Uploader(cache, device, pool)

    def fill_gpu_cache(self) -> None:
        """Copies the image cache to the GPU, if it holds all images and takes only a small part of the GPU's memory."""
        cache, size = self._cache, self._cache.cached_bytes
        if cache.key in _gpu_cache:
            return
        release_gpu_cache()
        total = torch.cuda.get_device_properties(self._device).total_memory
        if len(cache.index) < len(cache) or size > min(_MOST_SHARE_OF_GPU * total, free_bytes(self._device) / 2):
            return
        pixels = torch.empty(size, dtype=torch.uint8, device=self._device)
        pinned = torch.empty(STEP_BYTES, dtype=torch.uint8, pin_memory=True)
        for start in range(0, size, STEP_BYTES):
            part = pinned[: size - start]
            cache.read_into(part.numpy(), start)
            pixels[start : start + len(part)].copy_(part)
        _gpu_cache[cache.key] = pixels

    def decode_with(self, decoder: JpegDecoder | None) -> None:
        """With a decoder, the calling thread leaves the default stream, and so does the training that it launches.

        A batch in nvJPEG waits for the work that is queued there, so decoding and training would take turns.
        """
        if decoder or self.uploader.decoder:
            stream = stream_for("training", self._device) if decoder else torch.cuda.default_stream(self._device)
            stream.wait_stream(torch.cuda.current_stream(self._device))
            torch.cuda.set_stream(stream)
        self.uploader.decoder = decoder

    def submit(self, draws: Draws, shape: Shape, compose: Compose) -> Pending:
        sources = draws.sources[draws.sources >= 0]

        def augment(pixels: Tensor, rows: Integers) -> tuple[Tensor, Sequence[np.ndarray]]:
            index = np.ones((*draws.sources.shape, 6), np.int64)
            index[draws.sources >= 0] = rows
            transforms = compose(draws, index[..., 1:3])
            with self._launching:  # Triton's first launch of a kernel is not thread-safe.
                return self._augment(pixels, index, transforms, shape), transforms.truths

        if (pixels := _gpu_cache.get(self._cache.key)) is not None:
            return partial(augment, pixels, self._cache.index[sources])

        def prepare() -> tuple[Tensor, Sequence[np.ndarray]]:
            examples = augment(*self.uploader.upload(sources))
            sleep_until_done(self._device)
            return examples

        prepared = self._feeders.submit(prepare)

        def collect() -> tuple[Tensor, Sequence[np.ndarray]]:
            images, truths = prepared.result()
            images.record_stream(torch.cuda.current_stream(self._device))
            return images, truths

        return collect

    def close(self) -> None:
        self._feeders.shutdown(cancel_futures=True)
        self.decode_with(None)


def _use_own_stream(device: torch.device, unused: list[torch.cuda.Stream]) -> None:
    torch.cuda.set_device(device)
    torch.cuda.set_stream(unused.pop())
