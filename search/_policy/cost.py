"""Computes the trade-off between cost and accuracy, the cost of the sweep itself, and when that is paid back."""

import math
from collections.abc import Mapping, Sequence

from search._core.config import Goal
from search._core.metric import Metric
from search._core.trial import Trial
from search._policy.perf_model import Profile
from search._policy.ranking import Projection, Ranking, has_learned
from search._policy.verdict import Verdict


def front(trials: Sequence[Trial], projections: Mapping[str, Projection], measure: str, score: Metric) -> list[Trial]:
    """Returns the Pareto front of the finished trials in the cost `measure` and in `score`, the cheapest first."""
    costs = [
        (cost, trial)
        for trial in trials
        if trial.role != "confirm" and has_learned(trial)
        if (cost := getattr(projections.get(trial.id), measure, None))
    ]
    kept: list[Trial] = []
    for _, trial in sorted(costs, key=lambda pair: (pair[0], -score(pair[1]))):
        if not kept or score(trial) > score(kept[-1]):
            kept.append(trial)
    return kept


def spent_gpu_s(trials: Sequence[Trial], profiles: Sequence[Profile]) -> float:
    return sum(trial.gpus * trial.busy_s for trial in trials) + sum(each.gpus * each.wall_s for each in profiles)


def spent(trials: Sequence[Trial], profiles: Sequence[Profile], elapsed_s: float, goal: Goal) -> Projection:
    """Returns what the sweep itself cost.

    A device counts only while a profile or a trial held it. A profile's energy is its power times its wall time.
    """
    seconds = spent_gpu_s(trials, profiles)
    joules = sum(trial.energy_j or 0 for trial in trials) + sum((each.power_w or 0) * each.wall_s for each in profiles)
    price = goal.price_per_gpu_hour
    return Projection(elapsed_s, seconds / 3600, joules or None, price and price * seconds / 3600)


def payback(cost: Projection, ranking: Ranking, verdict: Verdict | None, goal: Goal) -> int | None:
    """Returns after how many full trainings the winner has saved what the sweep cost, in the goal's measure.

    The result is None if the winner may save nothing.
    """
    best, reference = ranking.best, ranking.reference
    if goal.optimize == "map" or best is None or reference is None or best is reference:
        return None
    if reference.has_disturbed_profile:
        return None
    ours, theirs = (getattr(ranking.projections.get(trial.id), goal.optimize, None) for trial in (best, reference))
    rerun = verdict.deciding if verdict and verdict.deciding.finalist is best else None
    if rerun and (gain := rerun.log_gain) and (theirs_rerun := rerun.reference_cost):
        if (interval := gain.interval()) and interval[0] <= 0:
            return None
        ours, theirs = theirs_rerun / math.exp(gain.value), theirs_rerun
    total = getattr(cost, goal.optimize)
    return math.ceil(total / (theirs - ours)) if total and ours and theirs and ours < theirs else None
