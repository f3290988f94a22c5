"""Welch's interval for a difference of means. It does not assume that both sides vary alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, variance

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Difference:
    """Of the means of two samples."""

    value: float
    variances: tuple[float, float] | None
    """None unless both have two members."""
    counts: tuple[int, int]

    @classmethod
    def of(cls, first: Sequence[float], second: Sequence[float]) -> "Difference":
        counts = len(first), len(second)
        variances = (variance(first), variance(second)) if min(counts) > 1 else None
        return cls(fmean(first) - fmean(second), variances, counts)

    def interval(self, count: int | None = None) -> tuple[float, float] | None:
        """With `count`, the one that as many members on each side would give if means and spreads stayed."""
        from scipy.special import stdtrit  # It takes a quarter of a second to import.

        if self.variances is None:
            return None
        counts = (count, count) if count else self.counts
        parts = [each / n for each, n in zip(self.variances, counts, strict=True)]
        if not (total := sum(parts)):
            return self.value, self.value
        freedom = 1 / sum((part / total) ** 2 / (n - 1) for part, n in zip(parts, counts, strict=True))
        reach = float(stdtrit(freedom, (1 + CONFIDENCE) / 2)) * math.sqrt(total)
        return self.value - reach, self.value + reach

    def side_of(self, limit: float, count: int | None = None) -> int:
        """1 if the interval lies above `limit`, -1 if below, else 0."""
        low, high = self.interval(count) or (-math.inf, math.inf)
        return (low > limit) - (high < limit)
