"""Splits the winner's gain into the parts that came from the layout, the optimizer and the length."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

from search._core.config import Goal
from search._core.trial import Trial
from search._policy.ranking import Ranking, objective


@dataclass(frozen=True)
class Gain:
    source: Literal["layout", "optimizer", "length"]
    trial: Trial
    """The best trial that changes only this source and those before it."""
    value: float
    """The previous trial's predicted cost over this one's. For the goal `map`, this one's mAP minus the previous."""


def gains(trials: Sequence[Trial], ranking: Ranking, failed: Collection[str], goal: Goal) -> list[Gain] | None:
    """Returns the steps from the baseline to the winner, `ranking.best`, or None if there are none.

    The first step is what a search of layouts and rates alone found. The second adds the winner's optimizer, and the
    third other lengths. So an optimizer gets the credit for a larger batch that only it could train, and for the
    length too if it was never trained at the recipe's. The finalists whose ids are in `failed` did not hold up in their
    reruns, and are no step. A winner with params has no steps, since its search changes all settings at once.
    """
    winner, baseline = ranking.best, ranking.reference
    if winner is None or baseline is None or winner is baseline or winner.params or baseline.role != "baseline":
        return None
    values = {t.id: value for t in trials if (value := objective(t, ranking.projections, goal)) is not None}
    if not (winner.id in values and baseline.id in values and values[winner.id] < values[baseline.id]):
        return None
    sound = [
        trial
        for trial in trials
        if trial.role != "confirm" and trial.status == "finished" and trial.length_factor == 1 and not trial.params
        if trial.id in values and trial.id not in failed and values[trial.id] >= values[winner.id]
        if not trial.exceeds_memory_limit and ranking.qualifies(trial)
    ]

    def best_with(*optimizers: str) -> Trial:
        if winner.length_factor == 1 and winner.optimizer in optimizers:
            return winner
        return min([baseline, *(each for each in sound if each.optimizer in optimizers)], key=lambda t: values[t.id])

    def gain(before: Trial, after: Trial) -> float:
        old, new = values[before.id], values[after.id]
        return old - new if goal.optimize == "map" else old / new

    first, second = best_with("recipe"), best_with("recipe", winner.optimizer)
    if not winner.is_portable and all(t.length_factor != 1 for t in trials if t.optimizer == winner.optimizer):
        second = winner
    return [
        Gain("layout", first, gain(baseline, first)),
        Gain("optimizer", second, gain(first, second)),
        Gain("length", winner, gain(second, winner)),
    ]
