"""Predicts the speed, memory and power of any layout from the profiles of a few."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean

import numpy as np

from search._core.trial import MEMORY_SHARE, Status
from trainers._api.buckets import buckets_of
from trainers._api.messages import Layout
from trainers._api.params import Value

# This ridge penalty fixes the weights that the profiles leave undetermined, and hardly moves the others.
_RIDGE = 0.003


@dataclass(frozen=True, kw_only=True)
class Profile:
    """The measurements from profiling one layout. The field names are those of result.json."""

    gpus: int
    global_batch: int
    subdivisions: int
    status: Status = "finished"
    reason: str | None = None
    images_per_s: float | None = None
    peak_memory_mib: float | None = None
    card_memory_mib: float | None = None
    power_w: float | None = None
    predicted_eval_s: float | None = None
    start_up_s: float = 0
    wall_s: float = 0
    busy_neighbour: bool = False
    """True if another process was using the GPU or the cores during the profile."""
    takes: int = 1
    """How often the layout was profiled. A profile is repeated if another process disturbed it."""
    params: dict[str, Value] = field(default_factory=dict)
    """The one param in which the profile differs from the recipe, if any."""

    @property
    def layout(self) -> Layout:
        return Layout(self.gpus, self.global_batch, self.subdivisions)


class PerfModel:
    """Returns the measurements of a profiled layout, and predicts any other. Without profiles it predicts None."""

    def __init__(self, profiles: Sequence[Profile] = ()) -> None:
        self.every = tuple(profiles)
        self.profiles = profiles = tuple(each for each in profiles if not each.params)
        """The profiles of the recipe's own params, which alone the model fits."""
        self.measured = {each.layout: each for each in profiles if each.images_per_s}
        self.card_memory_mib = min((each.card_memory_mib for each in profiles if each.card_memory_mib), default=None)
        self._speeds: dict[Layout, float] = {layout: each.images_per_s or 0 for layout, each in self.measured.items()}
        self._counts = sorted({layout.gpus for layout in self.measured})
        peaks: dict[int, float] = defaultdict(float)
        for layout, each in self.measured.items():
            if each.peak_memory_mib:
                peaks[layout.micro_batch] = max(peaks[layout.micro_batch], each.peak_memory_mib)
        self._peaks = sorted(peaks.items())

    def images_per_s(self, layout: Layout) -> float | None:
        """Predicts the speed from the time of an update, which is fitted as a sum of parts.

        The parts are a constant, a time per pass, a time per image, and a synchronisation time for each GPU count.

        The fit's residual is interpolated between the profiled micro-batches. A GPU count that has not been profiled is
        assumed to synchronise as fast as the next smaller one. If all of a count's profiles failed, its speed is None.
        """
        if layout.gpus in self.failed_counts:
            return None
        if self.measured and layout not in self._speeds:
            count = max((count for count in self._counts if count <= layout.gpus), default=self._counts[0])
            sizes, errors = self._errors[count]
            seconds = self._terms(layout) @ self._weights * np.interp(math.log(layout.micro_batch), sizes, errors)
            self._speeds[layout] = layout.global_batch / float(seconds)
        return self._speeds.get(layout)

    def peak_memory_mib(self, layout: Layout) -> float | None:
        """Interpolates the peak memory linearly between the profiled micro-batches.

        If only one size was profiled, the result for a larger one is an upper bound.
        """
        if (known := self.measured.get(layout)) and known.peak_memory_mib:
            return known.peak_memory_mib
        size, peaks = layout.micro_batch, self._peaks
        if len(peaks) < 2:
            return peaks[0][1] * max(1, size / peaks[0][0]) if peaks else None
        after = min(max(1, sum(known < size for known, _ in peaks)), len(peaks) - 1)
        (left, low), (right, high) = peaks[after - 1 : after + 1]
        return max(low + max(0, high - low) * (size - left) / (right - left), low * min(1, size / left))

    def power_w(self, layout: Layout) -> float | None:
        """Predicts the total power, assuming that each GPU draws as in the profile of the nearest speed per GPU."""
        metered = [each for each in self.measured.values() if each.power_w]
        if not metered:
            return None
        mine = (self.images_per_s(layout) or 0) / layout.gpus
        nearest = min(metered, key=lambda each: abs((each.images_per_s or 0) / each.gpus - mine))
        return (nearest.power_w or 0) / nearest.gpus * layout.gpus

    def fits(self, layout: Layout) -> bool:
        """False if the layout is predicted not to fit in GPU memory.

        It is also False if a profile of this or a smaller micro-batch ran out of memory or exceeded `MEMORY_SHARE`.
        """
        if layout.micro_batch >= self._too_large:
            return False
        return len(self._peaks) < 2 or self.share_of_gpu(layout) <= 1

    def share_of_gpu(self, layout: Layout) -> float:
        """Returns the layout's peak memory as a fraction of the GPU's, or 0 on CPUs."""
        return (self.peak_memory_mib(layout) or 0) / (self.card_memory_mib or math.inf)

    @cached_property
    def failed_counts(self) -> dict[int, Profile]:
        """The last profile of each GPU count on which no profile finished. It is empty if none finished anywhere."""
        return {each.gpus: each for each in self.profiles if self.measured and each.gpus not in self._counts}

    @cached_property
    def undisturbed(self) -> "PerfModel":
        """This model without the profiles that another process disturbed."""
        undisturbed = [each for each in self.profiles if not each.busy_neighbour]
        return self if len(undisturbed) == len(self.profiles) else PerfModel(undisturbed)

    def with_profile(self, new: Profile) -> "PerfModel":
        """Returns a model that includes the profile `new`.

        A layout's second profile replaces its first, unless it failed or another process slowed it even more.
        If the first one finished, the layout itself cannot be why the second ran out of memory.
        """
        old = next((each for each in self.every if (each.layout, each.params) == (new.layout, new.params)), None)
        if old is None:
            return PerfModel([*self.every, new])
        is_slower = (new.images_per_s or 0) < (old.images_per_s or 0)
        is_worse = new.status == "failed" or (is_slower and (new.busy_neighbour or new.status == "oom"))
        kept = replace(old if is_worse else new, takes=old.takes + 1, wall_s=old.wall_s + new.wall_s)
        return PerfModel([kept if each is old else each for each in self.every])

    @cached_property
    def largest_micro_batch(self) -> int | None:
        """The largest micro-batch that was measured and fits in memory."""
        return max((layout.micro_batch for layout in self.measured if self.fits(layout)), default=None)

    @cached_property
    def _too_large(self) -> float:
        """The smallest micro-batch that needed too much memory, or infinity if none did."""
        within_limit = {layout for layout in self.measured if self.share_of_gpu(layout) <= MEMORY_SHARE}
        # If another profile fitted with as large a micro-batch, then another process caused the lack of memory.
        fitted = max((layout.micro_batch for layout in within_limit), default=0)
        full = (each.layout for each in self.profiles if each.status != "failed" and each.layout not in within_limit)
        return min((layout.micro_batch for layout in full if layout.micro_batch > fitted), default=math.inf)

    def _terms(self, layout: Layout) -> np.ndarray:
        synchronising = (layout.gpus >= count for count in self._counts[1:])
        return np.array([1, layout.subdivisions, layout.subdivisions * layout.micro_batch, *synchronising], float)

    @cached_property
    def _weights(self) -> np.ndarray:
        from scipy.optimize import nnls  # Imported late, because that takes half a second.

        rows = np.array([self._terms(x) * self._speeds[x] / x.global_batch for x in self.measured])
        scale = rows.max(axis=0)
        system = np.vstack([rows / scale, _RIDGE * np.eye(len(scale))])
        return np.asarray(nnls(system, np.r_[np.ones(len(rows)), np.zeros(len(scale))])[0] / scale)

    @cached_property
    def _errors(self) -> dict[int, tuple[list[float], list[float]]]:
        """Maps each GPU count to its log micro-batches and, for each of those, the measured time over the fitted."""
        ratios: dict[int, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
        for layout in sorted(self.measured, key=lambda layout: layout.micro_batch):
            fitted = float(self._terms(layout) @ self._weights)
            ratios[layout.gpus][math.log(layout.micro_batch)].append(
                layout.global_batch / self._speeds[layout] / fitted
            )
        return {count: (list(by_size), list(map(fmean, by_size.values()))) for count, by_size in ratios.items()}


class Extended(PerfModel):
    """Also predicts the native trainer on GPU counts that the machine lacks.

    An update takes one GPU's time for its share, and the part of a ring all-reduce that the last pass does not hide.
    """

    _HOP_S = 10e-6
    # The backward pass is about two thirds of a pass. In Darknet's YOLOv3, v4 and v7, about three quarters of it are
    # left when the first bucket is complete.
    _HIDING_SHARE = 1 / 2
    _EVEN_LAYERS = 32

    def __init__(self, profiles: Sequence[Profile], gradient_bytes: int, bytes_per_s: float) -> None:
        super().__init__(profiles)
        self._gradient_s = gradient_bytes / bytes_per_s
        buckets = buckets_of([gradient_bytes // self._EVEN_LAYERS] * self._EVEN_LAYERS, range(self._EVEN_LAYERS))
        self._buckets, self._last_share = len(buckets), len(buckets[-1]) / self._EVEN_LAYERS

    def images_per_s(self, layout: Layout) -> float | None:
        if not self._counts or layout.gpus <= self._counts[-1]:
            return super().images_per_s(layout)
        fewest = self._counts[0]
        share = Layout(fewest, layout.global_batch // layout.gpus * fewest, layout.subdivisions)
        own_s = share.global_batch / (super().images_per_s(share) or math.inf)
        return layout.global_batch / (own_s + self.exposed_s(layout.gpus, own_s / layout.subdivisions))

    def exposed_s(self, gpus: int, pass_s: float) -> float:
        """Predicts how long an update waits for the all-reduce after its last pass, which takes `pass_s`."""
        if self._buckets == 1:
            return self.all_reduce_s(gpus)
        # A cfg's SGD and Muon keep the biases and norms apart from the kernels, which makes one more bucket at the end.
        everything, last = self.all_reduce_s(gpus, 1, self._buckets + 1), self.all_reduce_s(gpus, self._last_share, 2)
        return max(last, everything - self._HIDING_SHARE * pass_s)

    def all_reduce_s(self, gpus: int, share: float = 1, buckets: int = 1) -> float:
        """Predicts the time of a ring all-reduce of a `share` of the gradients, in so many `buckets`."""
        return 2 * (gpus - 1) * (share * self._gradient_s / gpus + buckets * self._HOP_S)
