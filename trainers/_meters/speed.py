"""Training time, and the steady state within it."""

import time
from collections.abc import Callable, Iterator
from typing import TypeVar

T = TypeVar("T")


class SpeedMeter:
    """Counts only between `resume` and `mark`. The caller waits for the device before either."""

    def __init__(self, energy_j: Callable[[], float | None], clock: Callable[[], float] = time.perf_counter) -> None:
        self.train_s = 0.0
        self._energy_j, self._clock = energy_j, clock
        self._steady_images = 0
        self._steady_s = self._steady_wait_s = self._steady_energy_j = 0.0
        self.resume()

    def resume(self) -> None:
        self._since_j, self._since_s, self._wait_s = self._energy_j(), self._clock(), 0.0

    def waiting_for(self, batches: Iterator[T]) -> Iterator[T]:
        """Passes the batches on, and counts the time until each arrives as data wait."""
        asked = self._clock()
        for batch in batches:
            self._wait_s += self._clock() - asked
            yield batch
            asked = self._clock()

    def mark(self, images: int, steady: bool) -> None:
        """Closes a window in which all ranks together trained on `images`, and opens the next."""
        now_j, now_s = self._energy_j(), self._clock()
        self.train_s += now_s - self._since_s
        if steady:
            self._steady_images += images
            self._steady_s += now_s - self._since_s
            self._steady_wait_s += self._wait_s
            if now_j is not None and self._since_j is not None:
                self._steady_energy_j += now_j - self._since_j
        self._since_j, self._since_s, self._wait_s = now_j, now_s, 0.0

    @property
    def images_per_s(self) -> float | None:
        return self._steady_images / self._steady_s if self._steady_s else None

    @property
    def data_wait_share(self) -> float | None:
        return self._steady_wait_s / self._steady_s if self._steady_s else None

    @property
    def power_w(self) -> float | None:
        return self._steady_energy_j / self._steady_s if self._steady_energy_j else None
