"""Computes confidence intervals for a difference of means. Between two samples they are Welch's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean, variance
from typing import Self

from search._policy.seeds import CONFIDENCE


@dataclass(frozen=True)
class Difference:
    """The first sample's mean minus the second's, with what is needed for its confidence interval."""

    value: float
    variances: tuple[float, float] | None
    """The variances of the two samples, or None if either has fewer than two values."""
    counts: tuple[float, float]
    """The sizes of the two samples. An exact number counts as an infinite sample."""
    confidence: float = CONFIDENCE
    bounds: tuple[float, float] = (-math.inf, math.inf)
    """The least and the most that the difference can be. No interval reaches beyond them."""

    @classmethod
    def of(cls, first: Sequence[float], second: Sequence[float] | float) -> Self:
        """`second` is a sample, or an exact number."""
        if not isinstance(second, Sequence):
            return cls(fmean(first) - second, (variance(first), 0) if len(first) > 1 else None, (len(first), math.inf))
        counts = len(first), len(second)
        variances = (variance(first), variance(second)) if min(counts) > 1 else None
        return cls(fmean(first) - fmean(second), variances, counts)

    def margin(self, risk: float, count: int | None = None) -> float | None:
        """Returns how far `value` lies above the truth with probability `risk`, or None without variances.

        With `count`, it predicts that for so many values in each sample, at the same variances.
        """
        from scipy.special import stdtrit  # Imported late, because that takes a quarter of a second.

        if self.variances is None:
            return None
        counts = (count, count) if count else self.counts
        parts = [each / n for each, n in zip(self.variances, counts, strict=True)]
        if not (total := sum(parts)):
            return 0
        freedom = 1 / sum((part / total) ** 2 / (n - 1) for part, n in zip(parts, counts, strict=True))
        return float(stdtrit(freedom, 1 - risk)) * math.sqrt(total)

    def interval(self, count: int | None = None) -> tuple[float, float] | None:
        """Returns the confidence interval, or None if a sample is too small to have one. `count` is as in `margin`."""
        if (margin := self.margin((1 - self.confidence) / 2, count)) is None:
            return None
        return max(self.value - margin, self.bounds[0]), min(self.value + margin, self.bounds[1])

    def side_of(self, limit: float, count: int | None = None) -> int:
        """Returns 1 if the interval lies above `limit`, -1 if it lies below, and otherwise 0."""
        low, high = self.interval(count) or (-math.inf, math.inf)
        return (low > limit) - (high < limit)


@dataclass(frozen=True)
class DifferenceFromOneRun(Difference):
    """A sample's mean minus one run, which is taken to vary between seeds as much as the sample does.

    A few runs may agree by chance, and say little about that other run's luck. So its deviation counts as at least
    `least_deviation`.
    """

    least_deviation: float = 0

    @classmethod
    def between(cls, sample: Sequence[float], run: float, least_deviation: float) -> Self:
        variances = (variance(sample),) * 2 if len(sample) > 1 else None
        return cls(fmean(sample) - run, variances, (len(sample), 1), least_deviation=least_deviation)

    def margin(self, risk: float, count: int | None = None) -> float | None:
        from scipy.special import stdtrit

        if self.variances is None or count:  # With further seeds, that one run is repeated too.
            return super().margin(risk, count)
        n = self.counts[0]
        measured = float(stdtrit(n - 1, 1 - risk)) * math.sqrt(self.variances[0])
        of_run = max(measured, NormalDist().inv_cdf(1 - risk) * self.least_deviation)
        return math.hypot(of_run, measured / math.sqrt(n))
