"""The endless stream of training examples.

Example number k depends only on the seed and on k. So trials see the same images in the same
order whatever their layout, and any rank can draw any part of the stream.
"""

from collections.abc import Iterable, Iterator
from itertools import chain, islice, tee
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from trainers._contract import Project
from trainers._darknet.architecture import Shape
from trainers._darknet.schedule import Schedule
from trainers._data.augment import draw_example, draw_factor
from trainers._errors import InputError

_EXAMPLES, _SIZES = 0, 1  # Keep the two sequences of random numbers apart.
_ROUNDS_PER_SIZE = 10
_SMALLEST_PART = 16  # Images. Below this, passing them between processes costs more than it saves.


class Request(NamedTuple):
    first: int
    count: int  # type: ignore[assignment]
    shape: Shape


class MicroBatch(NamedTuple):
    first: int
    """The number of its first example in the stream."""
    images: Tensor
    """Images × height × width × channels, as bytes."""
    truths: Tensor
    """Images × slots × 5: class, centre x, centre y, width, height. An unused slot is all zeros."""


def input_shape(project: Project, schedule: Schedule, seed: int, images_seen: int) -> Shape:
    """The input of the update that starts at `images_seen`, which varies under `random`."""
    shape, settings = project.architecture.input, project.recipe.augmentation
    if not settings.random:
        return shape
    period = _ROUNDS_PER_SIZE * project.recipe.batch
    draw = images_seen // period
    # Darknet starts and ends at the largest size. So a layout that is too large fails at once.
    if draw == 0 or draw * period > schedule.largest_from:
        factor = settings.random
    else:
        factor = draw_factor(settings.random, np.random.default_rng([seed, _SIZES, draw]))
    width, height = settings.input_size(shape.width, shape.height, factor)
    return Shape(shape.channels, height, width)


class Stream:
    """Loads micro-batches onto a device: ahead of their use in `workers` processes, or on demand if that is 0."""

    def __init__(self, project: Project, seed: int, workers: int, device: torch.device) -> None:
        cv2.setNumThreads(0)
        self._workers, self._device = workers, device
        self._requests = _Requests()
        self._loader = DataLoader(
            _Examples(project, seed),
            batch_size=None,
            sampler=self._requests,
            num_workers=workers,
            persistent_workers=workers > 0,
            multiprocessing_context="fork" if workers else None,
            pin_memory=device.type == "cuda",
        )

    def load(self, requests: Iterable[Request]) -> Iterator[MicroBatch]:
        """Nothing is loaded before this call or beyond `requests`, so timing it times all of the loading."""
        ahead, behind = tee(map(self._divide, requests))
        self._requests.pending = chain.from_iterable(ahead)
        loaded = iter(self._loader)
        for parts in behind:
            images, truths = [], []
            for part in islice(loaded, len(parts)):
                if isinstance(part, InputError):
                    raise part
                images.append(part.images.to(self._device, non_blocking=True))
                truths.append(part.truths.to(self._device, non_blocking=True))
            yield MicroBatch(parts[0].first, *(torch.cat(t) if len(t) > 1 else t[0] for t in (images, truths)))

    def _divide(self, request: Request) -> list[Request]:
        """The workers share a large micro-batch.

        If one built it alone, the wait for the first after each evaluation would grow with its size and count
        against large layouts, and so would the shared memory that the loaded ones take.
        """
        first, count, shape = request
        size = max(_SMALLEST_PART, -(-count // max(1, self._workers)))
        return [Request(first + start, min(size, count - start), shape) for start in range(0, count, size)]

    def close(self) -> None:
        """Ends the workers, which PyTorch does when their loader is dropped."""
        del self._loader


class _Requests:
    pending: Iterable[Request] = ()

    def __iter__(self) -> Iterator[Request]:
        return iter(self.pending)


class _Examples(Dataset[MicroBatch | InputError]):
    def __init__(self, project: Project, seed: int) -> None:
        self._split = project.dataset.train
        self._settings = project.recipe.augmentation
        self._seed = seed
        # The loss has fixed shapes and its cost grows with the slots, so have no more than can be filled.
        most = self._split.most_boxes * (4 if self._settings.mosaic else 1)
        self._slots = min(most, self._settings.max_boxes)

    def __getitem__(self, request: Request) -> MicroBatch | InputError:
        first, count, shape = request
        images = torch.empty((count, shape.height, shape.width, shape.channels), dtype=torch.uint8)
        truths = torch.zeros((count, self._slots, 5))
        for row, (image, slots) in enumerate(zip(images.numpy(), truths.numpy(), strict=True)):
            rng = np.random.default_rng([self._seed, _EXAMPLES, first + row])
            try:
                image[:], boxes = draw_example(self._split, self._settings, shape, rng)
            except InputError as error:
                return error  # If raised in a worker, its message would arrive inside a traceback.
            slots[: len(boxes)] = boxes
        return MicroBatch(first, images, truths)
