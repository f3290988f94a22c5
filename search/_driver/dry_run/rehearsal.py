"""Predicts the trials of a sweep whose baseline is not trained, by running its queue on assumed scores.

Such a sweep mixes lengths, layouts and reruns as its scores and its budget allow, so no mean trial can stand for them.
"""

import math
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from search._core.trial import Trial
from search._driver.queue import TrialQueue
from search._plan.plan import Plan
from search._plan.untrained import profiled_baseline
from search._policy.duration import is_rerun_cold
from search._store.database import SweepDatabase
from trainers._api.messages import Score

# Rehearsing a larger `budget.trials` would take minutes.
_MOST_TRIALS = 50
_LEVEL, _LOSS_PER_HALVING = 0.5, 0.03


@dataclass(frozen=True)
class _Outcome:
    lead: float
    """The mAP that another optimizer gains over the recipe's."""
    batch_loss: float
    """The mAP that each doubling of the recipe's batch loses."""

    def map50(self, trial: Trial, recipe_batch: int) -> float:
        doublings = max(0, math.log2(trial.global_batch / recipe_batch))
        gain = self.lead * (trial.optimizer != "recipe") + _LOSS_PER_HALVING * math.log2(trial.length_factor)
        return _LEVEL + gain - self.batch_loss * doublings


_OUTCOMES = (_Outcome(0.05, 0), _Outcome(0.03, 0), _Outcome(0, 0.02))


def rehearsals(plan: Plan) -> list[list[Trial]]:
    """Returns the trials and reruns for a good, a middling and a bad outcome, or nothing if they are not rehearsed."""
    sweep = plan.sweep
    if plan.trains_baseline or plan.baseline.layout not in plan.perf_model.measured:
        return []
    if sweep.budget.trials > _MOST_TRIALS:
        return []
    # The assumed scores stand for any metric. `budget.time` is left out, since trials that run side by side share it.
    target = _LEVEL if isinstance(sweep.goal.target, float) else sweep.goal.target
    goal = sweep.goal.model_copy(update={"metric": "map50", "direction": None, "target": target}).for_classes(())
    sweep = sweep.model_copy(update={"goal": goal, "budget": sweep.budget.model_copy(update={"time": None})})
    return [_rehearsed(replace(plan, inputs=replace(plan.inputs, sweep=sweep)), outcome) for outcome in _OUTCOMES]


def _rehearsed(plan: Plan, outcome: _Outcome) -> list[Trial]:
    with TemporaryDirectory(prefix="yolosweep-") as folder, closing(SweepDatabase.create(Path(folder), {})) as database:
        database.add(profiled_baseline(plan, Score(_LEVEL, _LEVEL, ()) if plan.sweep.goal.target else None))
        queue = TrialQueue(plan, database)
        while trial := queue.take([]):
            database.add(_finished(plan, trial, outcome.map50(trial, plan.space.recipe_batch)))
        return list(database.trials)


def _finished(plan: Plan, trial: Trial, map50: float) -> Trial:
    """Returns the trial as if it had run as fast as the profiles predict."""
    pace, images, layout = plan.pace(), plan.images_of(trial), trial.layout
    speed = pace.images_per_s(layout) / plan.param_speed.slowdown(trial.params)
    evaluations = math.ceil(images / pace.evaluation_period) if pace.evaluation_period else pace.evaluations
    is_cold = trial.role == "confirm" and is_rerun_cold(layout, plan.baseline.layout)
    return replace(
        trial,
        status="finished",
        map50=map50,
        images_seen=images,
        images_per_s=speed,
        train_s=images / speed,
        start_up_s=pace.cold_start_s if is_cold else pace.warm_start_s,
        power_w=plan.perf_model.power_w(layout),
        evaluations=[{"images_seen": images, "map50": map50, "eval_s": pace.eval_s}] * evaluations,
    )
