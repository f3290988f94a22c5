"""Sets the length of a sweep's trials from its profiles, so that they fit `budget.time` and `budget.trainings`."""

from collections.abc import Iterator
from dataclasses import replace

from search._core.errors import SweepError
from search._core.state import SweepState
from search._plan.build import make_plan
from search._plan.plan import Plan
from search._policy.duration import CLOSING_S

# A budget never shortens a trial to fewer than this many updates at the baseline's batch size.
_FEWEST_UPDATES = 200
# Trials keep the recipe's length if `budget.trainings` has room for this many, and for the first look at the reruns.
_FEWEST_WHOLE_TRIALS = 3
# Otherwise they are made short enough for this many, and for the second look, since short trials are noisier.
_SHORTENED_TRIALS = 4
# Both counts grow by this for each param.
_TRIALS_PER_PARAM = 2
# Against `goal.target`, the usual length leaves room for this many trials and reruns of the cheapest layout.
_RUNS_AGAINST_TARGET = 4


def require_a_profile(plan: Plan, consequence: str = "") -> None:
    """Raises if every profile has failed. `consequence` continues the first sentence of the message."""
    if not plan.perf_model.measured:
        reason = plan.perf_model.profiles[0].reason
        raise SweepError(f"no layout could be profiled{consequence}. The first profile failed with:\n{reason}")


def fitted(plan: Plan, spent_s: float) -> Plan:
    """Returns the plan with trials of a length that fits the budget, if that length has yet to be set."""
    plan = plan.with_lengths_in_time()
    if not plan.is_provisional:
        return plan
    require_a_profile(
        plan,
        f", so the trials cannot be fitted into {plan.limiting_key}. Run the same command again, "
        "or set budget.images and add --fresh",
    )
    has_target = plan.sweep.goal.target is not None
    settled: SweepState = {
        "provisional": True,  # Keeps `make_plan` from reading a stored trial length, which this state lacks.
        "fitted_images": plan.workload.images if has_target else min(_trial_images(plan, spent_s)),
        "fitted_length": _length_against_target(plan, spent_s) if has_target else None,
        "sweep": {"cpus_per_gpu": plan.cpus_per_gpu, "execution": plan.execution, "warm_start": plan.sweep.warm_start},
        "hints": list(map(vars, plan.hints)),
        "recipe_params": plan.recipe_params,
        "rescoring": vars(plan.rescoring) if plan.rescoring else None,
        "recipe_only": plan.recipe_only,
        "controls": {role: vars(candidate.layout) for role, candidate in plan.controls},
    }
    return replace(make_plan(plan.inputs, plan.hardware, settled), perf_model=plan.perf_model).with_lengths_in_time()


def _trial_images(plan: Plan, spent_s: float) -> Iterator[int]:
    """Yields the most images per trial that each limit allows."""
    whole, batch, agenda, pace = plan.workload.images, plan.baseline.layout.global_batch, plan.agenda(), plan.pace()
    fewest = min(whole, max(_FEWEST_UPDATES * batch, *(layout.global_batch for layout in plan.layouts)))
    step = plan.trainer.epoch or batch

    def rounded(images: int) -> int:
        return whole if images == whole else max(fewest, images // step * step)

    yield whole
    if (limit := plan.sweep.budget.time) is not None:
        yield rounded(agenda.images_within(limit - spent_s - CLOSING_S, pace, fewest, whole))
    if (left := plan.gpu_s_left(())) is not None and whole_trials_gpu_s(plan) > left:
        count, finalists = (
            min(agenda.search_trials, _SHORTENED_TRIALS + _for_params(plan)),
            2 if plan.sure_gain(()) else 1,
        )
        fuller = replace(plan.agenda(look=1), search_trials=count, finalists=finalists)
        yield rounded(fuller.images_within(left, pace, fewest, whole, per_gpu=True))


def whole_trials_gpu_s(plan: Plan) -> float:
    """Returns the least GPU time, beside the profiles, with which trials keep the recipe's length."""
    agenda = replace(plan.agenda(), finalists=1)
    agenda = replace(agenda, search_trials=min(agenda.search_trials, _FEWEST_WHOLE_TRIALS + _for_params(plan)))
    return agenda.total_s(plan.pace(), plan.workload.images, per_gpu=True)


def _for_params(plan: Plan) -> int:
    return _TRIALS_PER_PARAM * len(plan.inputs.params)


def _length_against_target(plan: Plan, spent_s: float) -> float:
    """Returns the `length_factor` at which layouts are searched.

    A target comes from a whole training, so no shortened trial can stand for one. Instead the search starts from a
    shorter training, which wins if it reaches the target.
    """
    pace, limit, left = plan.pace(), plan.sweep.budget.time, plan.gpu_s_left(())
    layout = next(iter(plan.shortlist()), plan.baseline.layout)
    if sure := plan.sure_gain(()):  # It runs first, at the recipe's length.
        sure_s = pace.trial_s(sure.layout, plan.workload.images)
        if left is not None and left >= sure.layout.gpus * sure_s:
            left -= sure.layout.gpus * sure_s
        spent_s += sure_s

    def fits(length: float) -> bool:
        seconds = _RUNS_AGAINST_TARGET * pace.trial_s(layout, round(length * plan.workload.images))
        return (limit is None or spent_s + seconds <= limit) and (left is None or layout.gpus * seconds <= left)

    return next(filter(fits, plan.space.lengths), plan.space.lengths[-1])
