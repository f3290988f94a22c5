"""Loads micro-batches from an endless sequence of augmented training examples.

Example number k depends only on the seed and on k. So trials see the same images in the same order whatever their
layout, and any rank can load any part of the sequence.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainers._api.messages import Layout
from trainers._darknet.architecture import Shape
from trainers._loader.augment import Draws
from trainers._loader.augment_cpu import Augment, Compose, CpuAugmenter, Pending
from trainers._loader.augment_gpu import GpuAugmenter, Kernel, gpu_cache_bytes
from trainers._loader.buffers import to_device
from trainers._loader.image_cache import ImageCache
from trainers._loader.jpeg_decoder import JpegDecoder, candidates_of, has_hardware_decoder

# Small micro-batches are augmented together in chunks, since the CPU's overhead per chunk hardly depends on its size.
_EXAMPLES_PER_CHUNK = 64
_EXAMPLES_AHEAD = 256
_CHUNKS_QUEUED_ON_GPU = 3
# Each call to nvJPEG waits for the GPU several times. So a chunk for it is larger: about this many bytes of JPEGs.
_JPEG_BYTES_PER_CHUNK, _MOST_EXAMPLES_PER_CHUNK = 24 * 10**6, 256
_DECODED_CHUNKS_AHEAD, _DECODED_CHUNKS_QUEUED_ON_GPU = 3, 2


class Request(NamedTuple):
    """A request for `count` consecutive examples, from number `first` on, at the input size `shape`."""

    first: int
    count: int  # type: ignore[assignment]
    shape: Shape


class MicroBatch(NamedTuple):
    first: int
    """The number of the batch's first example in the sequence."""
    images: Tensor
    """The pixels, as images × height × width × channels in uint8."""
    truths: Tensor
    """The labels, in the form that the loader's subclass describes."""


def requests_of(layout: Layout, rank: int, images_seen: int, shapes: Iterable[Shape]) -> Iterator[Request]:
    """Yields the requests for one rank's micro-batches from `images_seen` on, for one update at each of `shapes`."""
    share = layout.global_batch // layout.gpus
    for update, shape in enumerate(shapes):
        mine = images_seen + update * layout.global_batch + rank * share
        for first in range(mine, mine + share, layout.micro_batch):
            yield Request(first, layout.micro_batch, shape)


class BatchLoader(ABC):
    """Loads micro-batches onto a device. For a GPU, background threads prefetch them."""

    def __init__(self, cache: ImageCache, augment: Augment, device: torch.device, cpus: int) -> None:
        self.cache, self._augment, self._device = cache, augment, device
        self._pool = None
        if device.type == "cuda":  # One core is left free to launch the GPU's work.
            self._pool = ThreadPoolExecutor(max(1, cpus - 1), "loader", torch.cuda.set_device, (device,))
        self._augmenter: CpuAugmenter | GpuAugmenter = CpuAugmenter(cache, augment, device, self._pool)

    @property
    def augments_on_gpu(self) -> bool:
        return isinstance(self._augmenter, GpuAugmenter)

    @property
    def decodes_on_gpu(self) -> bool:
        return isinstance(self._augmenter, GpuAugmenter) and self._augmenter.uploader.decoder is not None

    def augment_on_cpu(self) -> None:
        self._stop_feeders()
        self._augmenter = CpuAugmenter(self.cache, self._augment, self._device, self._pool)

    def augment_on_gpu(self) -> None:
        assert self._pool
        self._stop_feeders()
        self._augmenter = GpuAugmenter(self.cache, self._kernel(), self._device, self._pool)
        self._augmenter.fill_gpu_cache()

    def could_decode_on_gpu(self) -> bool:
        """True if some JPEGs lie beyond the cache, and the GPU has a decoder for them."""
        return bool(self._pool and has_hardware_decoder(self._device) and candidates_of(self.cache).any())

    def decode_on_gpu(self) -> None:
        """Lets the GPU, which must already augment, decode the JPEGs beyond the cache. Raises an error if it cannot.

        The calling thread's CUDA stream is not the default one from now on, until the GPU stops decoding.
        """
        assert isinstance(self._augmenter, GpuAugmenter)
        self._augmenter.decode_with(JpegDecoder(self.cache, self._device))

    def decode_on_cpu(self) -> None:
        if isinstance(self._augmenter, GpuAugmenter):
            self._augmenter.decode_with(None)

    def load(self, requests: Iterable[Request]) -> Iterator[MicroBatch]:
        """Yields a micro-batch for each request.

        Nothing is loaded before this call or beyond `requests`, so timing it covers all of the loading.
        """
        uploading = self._pool and not (self.augments_on_gpu and gpu_cache_bytes())
        queued: deque[torch.cuda.Event] = deque()
        size, ahead, depth = _EXAMPLES_PER_CHUNK, _EXAMPLES_AHEAD if uploading else 0, _CHUNKS_QUEUED_ON_GPU
        if self.decodes_on_gpu:
            size, depth = self._examples_per_decoded_chunk, _DECODED_CHUNKS_QUEUED_ON_GPU
            ahead = max(ahead, _DECODED_CHUNKS_AHEAD * size)
        for chunk, pending in self._prefetched(_chunked(requests, size), ahead):
            # Queued examples hold memory, so the CPU must not run far ahead of the GPU.
            if len(queued) == depth:
                queued.popleft().synchronize()
            pixels, labels = pending()
            packed, images = self._pack(chunk, labels), pixels.split([request.count for request in chunk])
            truths = to_device(np.concatenate(packed), self._device).split([len(part) for part in packed])
            if uploading:
                queued.append(torch.cuda.Event(blocking=True))
                queued[-1].record()
            yield from map(MicroBatch, (request.first for request in chunk), images, truths)

    def first_alike(self, images_seen: int) -> int:
        """Returns the first example that is augmented as those just before `images_seen` are."""
        return 0

    def close(self) -> None:
        try:
            self._stop_feeders()
        finally:  # After a CUDA error, returning to the default stream fails too.
            if self._pool:
                self._pool.shutdown(cancel_futures=True)
            self.cache.close()

    @cached_property
    def _examples_per_decoded_chunk(self) -> int:
        sample = Request(0, _MOST_EXAMPLES_PER_CHUNK, self.cache.largest)
        sources = self._draw([sample], sample.shape)[0].sources
        fitting = _JPEG_BYTES_PER_CHUNK * sample.count // max(1, self.cache.file_bytes[sources[sources >= 0]].sum())
        return min(sample.count, _EXAMPLES_PER_CHUNK * max(1, round(fitting / _EXAMPLES_PER_CHUNK)))

    def _stop_feeders(self) -> None:
        if isinstance(self._augmenter, GpuAugmenter):
            self._augmenter.close()

    def _prefetched(self, chunks: Iterable[list[Request]], ahead: int) -> Iterator[tuple[list[Request], Pending]]:
        """Submits chunks to the augmenter, and yields each one once `ahead` more examples have been submitted."""
        submitted: deque[tuple[list[Request], Pending]] = deque()
        for chunk in chunks:
            submitted.append((chunk, self._submit(chunk)))
            while submitted and sum(_examples(later) for later, _ in submitted) - _examples(submitted[0][0]) >= ahead:
                yield submitted.popleft()
        while submitted:
            yield submitted.popleft()

    def _submit(self, chunk: list[Request]) -> Pending:
        shape = chunk[0].shape
        draws, compose = self._draw(chunk, shape)
        return self._augmenter.submit(draws, shape, compose)

    @abstractmethod
    def _kernel(self) -> Kernel: ...

    @abstractmethod
    def _draw(self, chunk: Sequence[Request], shape: Shape) -> tuple[Draws, Compose]: ...

    @abstractmethod
    def _pack(self, chunk: Sequence[Request], truths: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Returns each request's `MicroBatch.truths`, given each example's labels."""


def _chunked(requests: Iterable[Request], size: int) -> Iterator[list[Request]]:
    """Groups consecutive requests of one shape into chunks of about `size` examples."""
    chunk: list[Request] = []
    for request in requests:
        if chunk and (request.shape != chunk[0].shape or _examples(chunk) >= size):
            yield chunk
            chunk = []
        chunk.append(request)
    if chunk:
        yield chunk


def _examples(chunk: list[Request]) -> int:
    return sum(request.count for request in chunk)
