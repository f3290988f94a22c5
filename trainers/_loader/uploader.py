"""Brings the source images of some examples to the GPU: as pixels from the CPU, or as JPEGs that are decoded there."""

from concurrent.futures import Executor

import numpy as np
import torch
from torch import Tensor

from trainers._loader.augment import Integers
from trainers._loader.buffers import pixel_buffer
from trainers._loader.image_cache import ImageCache, index_row
from trainers._loader.jpeg_decoder import JpegDecoder

_IMAGES_PER_PART, _FILES_PER_PART = 8, 64


class Uploader:
    def __init__(self, cache: ImageCache, device: torch.device, pool: Executor) -> None:
        self._cache, self._device, self._pool = cache, device, pool
        self.decoder: JpegDecoder | None = None

    def upload(self, sources: Integers) -> tuple[Tensor, Integers]:
        """Returns the images in one buffer that the current stream fills, and each one's `index_row` in it.

        It waits for the pool, so it must not run there.
        """
        cache, decoder, pool = self._cache, self.decoder, self._pool
        on_gpu = decoder.candidates[sources] if decoder else np.zeros(len(sources), bool)
        packing = {pool.submit(self._pack, sources[rows]): rows for rows in _parts(~on_gpu, _IMAGES_PER_PART)}
        jpegs = []
        if decoder:
            parts = pool.map(decoder.read, [sources[rows] for rows in _parts(on_gpu, _FILES_PER_PART)])
            files, refused = [file for part in parts for file in part], np.zeros_like(on_gpu)
            refused[on_gpu] = [file is None for file in files]
            packing |= {pool.submit(self._pack, sources[rows]): rows for rows in _parts(refused, _IMAGES_PER_PART)}
            jpegs, on_gpu = [file for file in files if file], on_gpu & ~refused

        index = np.zeros((len(sources), 6), np.int64)
        sides = [side for jpeg in jpegs for side in cache.kept_size(jpeg.header.width, jpeg.header.height)]
        index[on_gpu, 1:3] = np.reshape(sides, (-1, 2))
        for future, rows in packing.items():
            index[rows] = future.result()[1]
        order = np.concatenate([*packing.values(), np.flatnonzero(on_gpu)])
        sizes = index[order, 1] * index[order, 2] * cache.channels
        index[order, 0] = np.cumsum(sizes) - sizes

        pixels = pixel_buffer(int(sizes.sum()), self._device)
        for future, rows in packing.items():
            packed, start = future.result()[0], int(index[rows[0], 0])
            pixels[start : start + len(packed)].copy_(packed, non_blocking=True)
        if decoder and jpegs:
            index[on_gpu, 3:] = decoder.decode_into(pixels, index[on_gpu, :3], jpegs)
        return pixels, index

    def _pack(self, sources: Integers) -> tuple[Tensor, Integers]:
        """Reads images into one pinned buffer, back to back. Returns it with index rows, whose offsets are not used."""
        cache, numbers = self._cache, sources.tolist()
        decoded = {number: cache.read(number) for number in numbers if number >= len(cache.index)}
        rows = np.array([index_row(0, decoded[each]) if each in decoded else cache.index[each] for each in numbers])
        ends = np.cumsum(rows[:, 1] * rows[:, 2] * cache.channels).tolist()
        packed = torch.empty(ends[-1], dtype=torch.uint8, pin_memory=self._device.type == "cuda")
        for number, offset, target in zip(numbers, rows[:, 0].tolist(), np.split(packed.numpy(), ends), strict=False):
            if number in decoded:
                target[:] = decoded[number].pixels.ravel()
            else:
                cache.read_into(target, offset)
        return packed, rows


def _parts(chosen: np.ndarray, size: int) -> list[Integers]:
    rows = np.flatnonzero(chosen)
    return [rows[start : start + size] for start in range(0, len(rows), size)]
