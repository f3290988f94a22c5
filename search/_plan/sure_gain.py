"""Prices the sure gain where it runs first and at full length, because the baseline is not trained."""

from collections.abc import Sequence
from dataclasses import dataclass

from search._core.trial import Trial
from search._plan.plan import Plan
from search._policy.space import Candidate


@dataclass(frozen=True)
class SureGain:
    candidate: Candidate
    seconds: float
    gpu_s: float
    fits: bool
    """True if what is left of `budget.trainings` has room for it, or if that is no limit."""


def priced_sure_gain(plan: Plan, trials: Sequence[Trial] = ()) -> SureGain | None:
    """Returns the sure gain with the predicted cost of its trial after `trials`, or None if there is none."""
    if not (candidate := plan.sure_gain(trials)):
        return None
    seconds, left = plan.pace(trials).trial_s(candidate.layout, plan.schedule.images), plan.gpu_s_left(trials)
    gpu_s = candidate.layout.gpus * seconds
    return SureGain(candidate, seconds, gpu_s, fits=left is None or gpu_s <= left)
