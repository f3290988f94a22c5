"""Decides when nothing is worth training, and builds the record of a baseline that is only profiled."""

import math
from collections.abc import Sequence
from dataclasses import replace

from search._core.errors import SweepError
from search._core.trial import Trial, score_fields
from search._plan.fitting import whole_trials_gpu_s
from search._plan.plan import Plan
from trainers._api.messages import Score


def reason_to_train_nothing(plan: Plan, trials: Sequence[Trial]) -> str | None:
    """Returns the verdict of a sweep whose profiles show that `budget.trainings` would be spent in vain, or None."""
    if any(trial.status != "profiled" for trial in trials):
        return None
    if not (allowance := plan.allowance()) or plan.baseline.layout not in plan.perf_model.measured:
        return None
    left, sweep = plan.gpu_s_left(()) or 0, plan.sweep

    def raise_for(gpu_s: float) -> str:
        needed = math.ceil(10 * allowance.trainings * (1 + (gpu_s - left) / allowance.gpu_s)) / 10
        return f"raise budget.trainings to {needed:g} or more"

    if not sweep.budget.is_thorough and plan.has_no_contender():
        is_late = not plan.is_in_time(plan.baseline.layout, 1)
        aim = "end within goal.max_train_time" if is_late else "cost less than the baseline"
        may_be_shorter = not sweep.budget.images and (not sweep.search.length or sweep.search.length.low < 1)
        if may_be_shorter and whole_trials_gpu_s(plan) > left and plan.schedule.images < plan.workload.images:
            return (
                f"Nothing can win within this budget, so nothing is trained: no layout is predicted to {aim} at the "
                f"recipe's length. To try shorter trainings, {raise_for(whole_trials_gpu_s(plan))}, "
                "or set goal.target and add --fresh."
            )
        return f"Nothing can win, so nothing is trained: no searched layout is predicted to {aim}."
    pace, agenda, goal = plan.pace(), plan.agenda(), plan.sweep.goal
    images = round(plan.schedule.images * plan.space.usual_length(goal))
    cheapest = min(agenda.rivals or [agenda.baseline], key=lambda layout: layout.gpus * pace.trial_s(layout, images))
    least = replace(agenda, controls=[agenda.baseline] * plan.trains_baseline, rivals=[cheapest], search_trials=1)
    least = replace(least, seeds=least.seeds * plan.trains_baseline, finalists=1)
    if (gpu_s := least.total_s(pace, images, per_gpu=True)) <= left:
        return None
    return f"The budget has no room to judge a trial, so nothing is trained: {raise_for(gpu_s)}."


def profiled_baseline(plan: Plan, score: Score | None = None, earlier: Trial | None = None) -> Trial:
    """Returns the baseline with its profile's measurements, and with the `score` of the target's weights if any.

    With its `earlier` record, only the measurements are renewed. It has a `reason` if the profile was disturbed.
    """
    role, candidate = plan.controls[0]
    if not (profile := plan.perf_model.measured.get(candidate.layout)):
        reason = next(
            each.reason or each.status for each in plan.perf_model.profiles if each.layout == candidate.layout
        )
        raise SweepError(
            f"the baseline could not be profiled, so nothing can be compared with it. It failed with:\n{reason}"
        )
    trial = earlier or plan.trial("t000", role, candidate)
    measured = ("images_per_s", "peak_memory_mib", "card_memory_mib", "power_w", "predicted_eval_s")
    trial = replace(trial, status="profiled", ended_at=trial.started_at, **{k: getattr(profile, k) for k in measured})
    trial = replace(trial, reason="another process was busy during its profile" if profile.busy_neighbour else None)
    return replace(trial, **score_fields(score)) if score else trial
