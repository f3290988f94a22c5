"""Sets the length of a sweep's trials from its profiles, so that they fit `budget.time` and `budget.trainings`."""

from collections.abc import Iterator
from dataclasses import replace

from search._core.errors import SweepError
from search._core.state import SweepState
from search._plan.build import make_plan
from search._plan.plan import Plan
from search._plan.sure_gain import priced_sure_gain
from search._policy.duration import CLOSING_S
from trainers._api.messages import Layout

# A budget never shortens a trial to fewer than this many updates at the baseline's batch size.
_FEWEST_UPDATES = 200
# Trials keep the recipe's length if `budget.trainings` has room for this many, and for the first look at the reruns.
_FEWEST_WHOLE_TRIALS = 3
# Otherwise they are made short enough for this many, and for the second look, since short trials are noisier.
_SHORTENED_TRIALS = 4
# Both counts grow by this for each param.
_TRIALS_PER_PARAM = 2
# Without a trained baseline, the usual length leaves room for this many trials and reruns of the cheapest layout.
_RUNS_AT_USUAL_LENGTH = 4
# A stand-in for the baseline must leave room for a trial and one rerun.
_RUNS_AFTER_STAND_IN = 2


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
    has_stand_in = _affords_only_a_stand_in(plan)
    is_whole = has_stand_in or plan.sweep.goal.target is not None
    settled: SweepState = {
        "provisional": True,  # Keeps `make_plan` from reading a stored trial length, which this state lacks.
        "fitted_images": plan.workload.images if is_whole else min(_trial_images(plan, spent_s)),
        "fitted_length": _usual_length(plan, spent_s) if is_whole else None,
        "allows_kernels": plan.allows_kernels,
        "has_stand_in": has_stand_in,
        "sweep": {"cpus_per_gpu": plan.cpus_per_gpu, "execution": plan.execution, "warm_start": plan.sweep.warm_start},
        "hints": list(map(vars, plan.hints)),
        "recipe_params": plan.recipe_params,
        "rescoring": vars(plan.rescoring) if plan.rescoring else None,
        "recipe_only": plan.recipe_only,
        "controls": {role: vars(candidate.layout) for role, candidate in plan.controls[: 1 if has_stand_in else 2]},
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


def _affords_only_a_stand_in(plan: Plan) -> bool:
    """True if whole trials of the baseline do not fit the budget, but one of the sure gain does, with others after it.

    That gives a reference of the recipe's length, against which other optimizers and shorter trainings can be judged.
    With the recipe's optimizer alone a shorter training seldom wins, so the others must then fit at the whole length.
    """
    budget, left = plan.sweep.budget, plan.gpu_s_left(())
    if budget.time is not None or budget.is_thorough or plan.seeds.is_fixed or plan.inputs.params:
        return False
    if left is None or not plan.trains_baseline or whole_trials_gpu_s(plan) <= left:
        return False
    sure, profile = priced_sure_gain(plan), plan.perf_model.measured.get(plan.baseline.layout)
    if not (sure and profile) or profile.busy_neighbour:  # That profile would be the baseline's only timing.
        return False
    if sure.candidate.layout.micro_batch < plan.baseline.layout.micro_batch:
        return False  # Batch norm might lower the reference.
    if sure.gpu_s >= _gpu_s(plan, plan.baseline.layout, 1):
        return False
    length = plan.space.lengths[-1] if plan.space.optimizers != ("recipe",) else 1
    return sure.gpu_s + _RUNS_AFTER_STAND_IN * _gpu_s(plan, plan.shortlist()[0], length) <= left


def _usual_length(plan: Plan, spent_s: float) -> float:
    """Returns the `length_factor` at which layouts are searched if the baseline is not trained.

    The reference then comes from a whole training, so no shortened trial can be compared with it. Instead the search
    starts from a shorter training, which wins if it reaches the reference.
    """
    limit, left = plan.sweep.budget.time, plan.gpu_s_left(())
    layout = next(iter(plan.shortlist()), plan.baseline.layout)
    if sure := priced_sure_gain(plan):  # It runs first, at the recipe's length.
        if left is not None and sure.fits:
            left -= sure.gpu_s
        spent_s += sure.seconds

    def fits(length: float) -> bool:
        gpu_s = _RUNS_AT_USUAL_LENGTH * _gpu_s(plan, layout, length)
        return (limit is None or spent_s + gpu_s / layout.gpus <= limit) and (left is None or gpu_s <= left)

    return next(filter(fits, plan.space.lengths), plan.space.lengths[-1])


def _gpu_s(plan: Plan, layout: Layout, length: float) -> float:
    return layout.gpus * plan.pace().trial_s(layout, round(length * plan.workload.images))
