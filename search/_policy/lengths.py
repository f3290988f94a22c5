"""Chooses the training lengths to try for one optimizer, once its search at the usual length is done."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product

from search._core.config import Length
from search._core.trial import Trial
from search._policy.quality import Point, QualityModel, worth
from search._policy.ranking import Ranking
from search._policy.shortlist import Cost
from search._policy.space import is_harder
from trainers._api.messages import Layout

FAR_BELOW = 0.75
"""A trial that reaches less than this share of the needed score is far off."""
# A trial must be expected to lower the winner's cost by about this share. Twice that would never shorten a recipe
# whose trials pass only by `max_map_drop`, although it may have converged long before its end.
_LEAST_IMPROVEMENT = 0.05
_LEAST_STEP = 1.1
# Such a trial says nothing about its length, so that gets another try.
_UNJUDGED, _MOST_TRIES = ("diverged", "failed"), 2


def length_factors(searched: Length) -> tuple[float, ...]:
    """Returns the `length_factor`s of a range, the longest first: its ends, and the powers of √2 between them."""
    low, high = searched.low, searched.high
    powers = range(math.floor(2 * math.log2(low)), math.ceil(2 * math.log2(high)) + 1)
    steps = (float(f"{2 ** (power / 2):.2g}") for power in powers)
    inside = (step for step in steps if _LEAST_STEP * low < step < high / _LEAST_STEP or low <= step == 1 <= high)
    return tuple(sorted({low, high, *inside}, reverse=True))


@dataclass(frozen=True, kw_only=True)
class LengthSearch:
    lengths: Sequence[float]
    layouts: Sequence[Layout]
    trials: Sequence[Trial]
    """The optimizer's trials so far."""
    passed: Sequence[Trial]
    """The trials that a new one must beat. They met the mAP condition, and may have another optimizer."""
    ranking: Ranking
    cost: Cost
    baseline: Layout

    def to_try(self) -> list[tuple[Layout, float]]:
        """Returns the layouts and lengths that are expected to improve on the best trial, the most promising first.

        Where the shortest length passed only narrowly, that may be a longer one, which costs fewer reruns to confirm.
        """
        if not (scores := self._scores()):
            return []
        model, scaled = QualityModel(scores), self.ranking.scaled
        best = max([0, *map(self._worth, self.passed)])
        expected = {
            (layout, length): model.improvement(
                self._point(layout, length), self._gain(layout, length), scaled(self.ranking.needed(length)), best
            )
            for layout, length in product(self.layouts, self.lengths)
            if self._is_open(layout, length)
        }
        hopeful = (each for each, improvement in expected.items() if improvement >= _LEAST_IMPROVEMENT)
        return sorted(hopeful, key=expected.__getitem__, reverse=True)

    def _scores(self) -> dict[Point, float]:
        """Returns the best score of each batch and length, unless it is too low for the model's form to hold."""
        ranking, scores = self.ranking, dict[Point, float]()
        for trial in self.trials:
            if trial.status in ("finished", "profiled"):
                point = self._point(trial.layout, trial.length_factor)
                scores[point] = max(scores.get(point, 0), ranking.scaled_score(trial))
        near = {point: score for point, score in scores.items() if score >= FAR_BELOW * ranking.scaled(ranking.level)}
        return near or scores

    def _is_open(self, layout: Layout, length: float) -> bool:
        """False if it was tried, or if a trial fell short that was at least as long and had at most this batch."""
        same = [trial for trial in self.trials if (trial.layout, trial.length_factor) == (layout, length)]
        if len(same) >= _MOST_TRIES or any(trial.status not in _UNJUDGED for trial in same):
            return False
        for trial in self.trials:
            is_easier = trial.length_factor >= length and (trial.layout == layout or is_harder(layout, trial.layout))
            if is_easier and trial.role == "search" and trial.status not in _UNJUDGED and not self._has_passed(trial):
                return False
        return True

    def _has_passed(self, trial: Trial) -> bool:
        """True if this trial did, or another with its layout and length."""
        return any(x.speed_key == trial.speed_key and x.length_factor == trial.length_factor for x in self.passed)

    def _point(self, layout: Layout, length: float) -> Point:
        return layout.global_batch / self.baseline.global_batch, length

    def _gain(self, layout: Layout, length: float) -> float:
        return self._to_undercut / (self.cost(layout) * length)

    @cached_property
    def _to_undercut(self) -> float:
        """The baseline's cost. If it failed or takes too long, any trial that passes is a gain."""
        reference = self.ranking.reference
        if reference and reference.role == "baseline" and not self.ranking.is_late(reference):
            return self.cost(self.baseline)
        return 2 * max(map(self.cost, [self.baseline, *self.layouts])) * self.lengths[0]

    def _worth(self, trial: Trial) -> float:
        return worth(self._gain(trial.layout, trial.length_factor), -self.ranking.shortfall(trial) / self.ranking.unit)
