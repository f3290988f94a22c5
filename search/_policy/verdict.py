"""Decides from the reruns whether a finalist wins, and how surely."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, Literal, get_args

from search._core.config import Goal
from search._core.trial import Trial
from search._policy.intervals import Difference
from search._policy.seeds import CONFIDENCE

MOST_SEEDS = 100
USUAL_DEVIATION = 0.01
"""The deviation of mAP between seeds that is assumed where too few runs have measured it, in `Ranking.unit`s."""
DEVIATION_OF_DIFFERENCE = math.sqrt(2) * USUAL_DEVIATION
LEAST_GAIN_OVER_PROFILE = 1.05
"""A baseline that was only profiled was timed for seconds, so a smaller gain over it does not count."""
_ROUNDING = 1e-9

Outcome = Literal["confirmed", "inconclusive", "refuted"]


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """Compares one finalist's reruns with the reference, which is normally the baseline.

    Each `Difference` is positive if the finalist is better, and is None if either side has no run that measured it.
    """

    reference: Trial
    fallback: Trial | None
    """What wins if no finalist does."""
    gain_of_fallback: float
    """The reference's cost over the fallback's. The finalist must gain more."""
    finalist: Trial
    goal: Goal
    allowed_drop: float
    unit: float
    floor: float
    """These three are the `Ranking`'s."""
    seeds: int
    risk: float
    """The chance that an unconfirmed finalist is recommended if its true score lies exactly at the limit."""
    is_same_training: bool
    """True if the finalist computes the reference's very updates, so that only evidence against it counts."""
    broken: tuple[Trial, ...]
    """The reruns of either side, or of a stand-in, that diverged, ran out of memory or learned nothing."""
    seemed_cheaper: bool
    """True if the finalist was cheaper than the reference in the search, before the reruns."""
    score: float | None
    """The mean of the goal's metric over the finalist's reruns."""
    searched_score: float | None
    """If set, the finalist's score in the search, which must then meet the goal by as wide a margin as `score`."""
    reference_score: float
    """What `score` is compared with. A run of the reference that diverged counts as `floor` in it."""
    reference_cost: float | None
    """The geometric mean of the cost of the reference's reruns, in the measure that the goal optimizes."""
    log_speedup: Difference | None
    log_gain: Difference | None
    """The logarithm of the reference's cost over the finalist's, in the measure that the goal optimizes."""
    log_spare_time: Difference | None
    """The logarithm of `goal.max_train_time` over the finalist's time."""
    is_reference_late: bool
    """True if the reference takes longer than `goal.max_train_time`. It then cannot win, and need not be beaten."""
    metric_delta: Difference | None
    map50_delta: Difference | None
    test_map50_delta: Difference | None

    @property
    def outcome(self) -> Outcome:
        return self._outcome_with(None)

    @property
    def is_likely(self) -> bool:
        """True if the finalist may be recommended: it is confirmed, or it meets the goal by more than luck explains."""
        if (outcome := self.outcome) != "inconclusive" or self.score is None:
            return outcome == "confirmed"
        if self.is_same_training:
            return not self._is_hopeless
        doubt = 0 if self.searched_score is None else max(0, self.score - self.searched_score)
        return self._is_affordable and self._lead - doubt > self._margin

    @property
    def is_narrow(self) -> bool:
        """True if the finalist's means meet the goal, but by too little to recommend it."""
        return self.outcome == "inconclusive" and self._is_affordable and self._lead > 0 and not self.is_likely

    @property
    def is_settled(self) -> bool:
        """True if the outcome is decided, or if further seeds would hardly make the finalist the winner."""
        if self.reference.status == "profiled" and not self.log_gain:  # No rerun can make up for its lack of a timing.
            return bool(self.metric_delta and self.metric_delta.side_of(self._least_delta)) or self._is_hopeless
        return self.outcome != "inconclusive" or self._is_hopeless

    @property
    def _is_hopeless(self) -> bool:
        return not self._is_affordable or self._lead + self._margin < 0

    @property
    def is_unreliable(self) -> bool:
        """True if one of the finalist's own reruns diverged, ran out of memory or learned nothing."""
        return any(trial.rerun_of == self.finalist.id for trial in self.broken)

    @property
    def seeds_to_settle(self) -> int | None:
        """The number of seeds that would decide an inconclusive outcome, if the means and variances stayed the same.

        It is None if the outcome is already decided, or if `MOST_SEEDS` would not be enough.
        """
        counts = range(self.seeds + 1, MOST_SEEDS + 1) if self.outcome == "inconclusive" else ()
        return next((count for count in counts if self._outcome_with(count) != "inconclusive"), None)

    def figures(self) -> dict[str, Any]:
        """Returns this comparison as it is written to result.json."""
        figures: dict[str, Any] = {"finalist": self.finalist.id, "status": self.outcome, "seeds": self.seeds}
        for name in ("log_speedup", "log_gain", "metric_delta", "map50_delta", "test_map50_delta"):
            difference, convert = getattr(self, name), math.exp if name.startswith("log_") else float
            sign = self.goal.score.sign if name == "metric_delta" else 1  # It is the change in the reported value.
            name, interval = name.removeprefix("log_"), difference and difference.interval()
            figures[name] = difference and convert(sign * difference.value)
            figures[f"{name}_interval"] = interval and sorted(convert(sign * end) for end in interval)
        figures["least_gain"] = self._least_gain if self._must_gain else None
        figures |= {"likely": self.is_likely, "seeds_to_settle": self.seeds_to_settle}
        return figures | {"broken": [trial.id for trial in self.broken]}

    @property
    def _least_delta(self) -> float:
        if self.goal.optimize == "map":
            return (-1 if self.goal.score.is_map else -math.inf) if self.is_reference_late else 0
        return -self.allowed_drop - _ROUNDING * self.unit

    @property
    def _must_gain(self) -> bool:
        return self.goal.optimize != "map" and self.fallback is not None

    @property
    def _least_gain(self) -> float:
        return max(LEAST_GAIN_OVER_PROFILE, self.gain_of_fallback) if self.reference.status == "profiled" else 1.0

    @property
    def _least_log_gain(self) -> float:
        return math.log(self._least_gain)

    @property
    def _lead(self) -> float:
        """How far the finalist's mean score lies above the least that the goal accepts."""
        return (self.floor if self.score is None else self.score) - self.reference_score - self._least_delta

    @property
    def _margin(self) -> float:
        if self.metric_delta and (margin := self.metric_delta.margin(self.risk)) is not None:
            return margin
        counts = self.metric_delta.counts if self.metric_delta else (self.seeds,)
        return NormalDist().inv_cdf(1 - self.risk) * USUAL_DEVIATION * self.unit * math.sqrt(sum(1 / n for n in counts))

    @property
    def _is_affordable(self) -> bool:
        """True if the finalist's mean cost and time meet the goal."""
        if self.log_spare_time and self.log_spare_time.value < 0:
            return False
        if not self._must_gain:
            return True
        if self.log_gain:
            return self.log_gain.value > self._least_log_gain
        return self.seemed_cheaper and self.reference_cost is None

    def _outcome_with(self, count: int | None) -> Outcome:
        conditions = [(self.metric_delta, self._least_delta)]
        if self._must_gain:
            conditions.append((self.log_gain, self._least_log_gain))
        if self.goal.max_train_time:
            conditions.append((self.log_spare_time, 0))
        sides = [each.side_of(limit, count) if each else 0 for each, limit in conditions]
        if self.is_unreliable or min(sides) < 0:
            return "refuted"
        return "confirmed" if min(sides) > 0 else "inconclusive"


@dataclass(frozen=True)
class Verdict:
    """The result of all the reruns."""

    comparisons: tuple[Comparison, ...]
    """There is one comparison per finalist, starting with the cheapest."""

    @property
    def deciding(self) -> Comparison:
        """The comparison of the winning finalist, or of the best challenger if the reference wins.

        A portable finalist that costs more than a likely one with another optimizer was rerun only for the user's own
        program, and does not compete.
        """
        order, rivals = get_args(Outcome), list[Comparison]()
        for each in self.comparisons:
            if not (each.finalist.is_portable and any(x.is_likely and not x.finalist.is_portable for x in rivals)):
                rivals.append(each)
        return min(rivals, key=lambda each: (not each.is_likely, order.index(each.outcome)))

    @property
    def winner(self) -> Trial | None:
        """None if the finalists have failed, and the reference takes longer than `goal.max_train_time`."""
        return self.deciding.finalist if self.deciding.is_likely else self.deciding.fallback

    def figures(self) -> dict[str, Any]:
        about = {
            "winner": self.winner and self.winner.id,
            "baseline": self.deciding.reference.id,
            "confidence": CONFIDENCE,
        }
        about["metric"] = self.deciding.goal.metric
        return about | self.deciding.figures() | {"finalists": [each.figures() for each in self.comparisons]}
