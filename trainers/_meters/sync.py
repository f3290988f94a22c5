"""The time that a rank spends in the all-reduce, which includes waiting for slower ranks."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class SyncTimer:
    """On a GPU the host runs ahead of the card, so events in the card's own queue take the time."""

    def __init__(self, device: torch.device, ranks: int) -> None:
        self._by_events = device.type == "cuda" and ranks > 1
        self._seconds = 0.0
        self._events: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    @contextmanager
    def timing(self) -> Iterator[None]:
        if self._by_events:
            before, after = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            before.record()
            yield
            after.record()
            self._events.append((before, after))
        else:
            began = time.perf_counter()
            yield
            self._seconds += time.perf_counter() - began

    def take_s(self) -> float:
        """Since the last call. The caller waits for the device first."""
        seconds = self._seconds + sum(before.elapsed_time(after) for before, after in self._events) / 1000
        self._seconds, self._events = 0.0, []
        return seconds
