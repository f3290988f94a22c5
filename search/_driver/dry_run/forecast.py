"""Predicts the speed of a profiled plan's layouts and the cost of its sweep, as `plan --json` prints them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Self

from search._core.trial import Trial
from search._driver.dry_run.evaluation_time import evaluation_s
from search._driver.dry_run.rehearsal import rehearsals
from search._plan.plan import Plan
from search._plan.sure_gain import SureGain, priced_sure_gain
from search._plan.untrained import reason_to_train_nothing
from search._policy.cost import spent_gpu_s
from search._policy.duration import CLOSING_S, Agenda
from search._policy.shortlist import predicted
from search._report.caveats import dropped_counts, profile_caveats
from trainers._api.messages import Layout


@dataclass(frozen=True, kw_only=True)
class _Work:
    """What a sweep trains after its profiles."""

    trials: int
    reruns: int
    search_s: float
    reruns_s: float
    gpu_s: float
    images: int
    """The mean images of the trials and reruns that it trains."""

    @classmethod
    def of(cls, trials: Sequence[Trial]) -> Self:
        searched, reruns = ([t for t in trials if (t.role == "confirm") == flag] for flag in (False, True))
        return cls(
            trials=len(searched),
            reruns=len(reruns),
            search_s=sum(trial.busy_s for trial in searched),
            reruns_s=sum(trial.busy_s for trial in reruns),
            gpu_s=spent_gpu_s(trials, ()),
            images=round(fmean([trial.images_seen for trial in trials if trial.images_seen] or [0])),
        )


def forecast(plan: Plan, profiling_s: float) -> dict[str, Any]:
    futile = reason_to_train_nothing(plan, ())
    outcomes = [] if futile else sorted(map(_Work.of, rehearsals(plan)), key=lambda each: (each.trials, each.gpu_s))
    work = outcomes[len(outcomes) // 2] if outcomes else _by_agenda(plan, is_futile=bool(futile))
    perf_model, shortlist, allowance = plan.perf_model, plan.shortlist(), plan.allowance()
    on_gpus = plan.hardware.device == "cuda"
    controls = {candidate.layout: role for role, candidate in plan.controls}

    def fate(layout: Layout) -> str:
        if not perf_model.fits(layout):
            return "too_large"
        if layout.gpus in perf_model.failed_counts:
            return "failed"
        return controls.get(layout) or ("shortlisted" if layout in shortlist else "cannot_win")

    profiles_gpu_s = spent_gpu_s((), perf_model.every)
    gpu_s, price, training_s = profiles_gpu_s + work.gpu_s, plan.sweep.goal.price_per_gpu_hour, plan.training_s()
    training_gpu_s = training_s and training_s * plan.baseline.layout.gpus
    time_s, limit = profiling_s + work.search_s + work.reruns_s + CLOSING_S, plan.sweep.budget.time
    notes = [*filter(None, [futile]), *dropped_counts(plan), *profile_caveats(plan)]
    if not (futile or plan.trains_baseline):
        shorter = f" The search trials and reruns are taken to average {work.images:,} images."
        is_shorter = 0 < work.images < plan.schedule.images
        notes.append("The baseline counts as a trial, but is only profiled." + shorter * is_shorter)
    if outcomes and training_gpu_s:
        counts = _between([each.trials for each in outcomes], "{}")
        costs = _between([(profiles_gpu_s + each.gpu_s) / training_gpu_s for each in outcomes], "{:.1f}")
        notes.append(f"With assumed scores from good to bad, it runs {counts} trials and costs {costs} trainings.")
    if limit is not None and time_s > 1.01 * limit:
        notes.append("budget.time has no room for all of this, so the sweep would leave out trials, and then reruns.")
    if plan.workload.evaluations and not plan.pace().eval_s:
        notes.append("No profile lasted until an evaluation, so these times leave evaluations out.")
    return {
        "device": plan.hardware.device,
        "trial_images": plan.schedule.images,
        "recipe_images": plan.workload.images,
        "largest_micro_batch": perf_model.largest_micro_batch,
        "layouts": [row_of(plan, layout) | {"fate": fate(layout)} for layout in sorted(plan.layouts)],
        "sweep": {
            "trials": work.trials,
            "reruns": work.reruns,
            "predicted_trainings": training_gpu_s and gpu_s / training_gpu_s,
            "predicted_time_s": time_s,
            "predicted_rerun_time_s": work.reruns_s,
            "predicted_gpu_hours": gpu_s / 3600 if on_gpus else None,
            "predicted_cost": price and price * gpu_s / 3600,
            "most_trials": plan.sweep.budget.trials,
            "most_trainings": allowance and allowance.trainings,
        },
        "caveats": notes,
        "what_if": None,
    }


def _between(values: Sequence[float], form: str) -> str:
    return " to ".join(dict.fromkeys(map(form.format, (min(values), max(values)))))


def _by_agenda(plan: Plan, *, is_futile: bool) -> _Work:
    """Returns the work of a sweep whose search trials and reruns each cost the mean of the shortlist."""
    first = None if is_futile else _sure_gain_first(plan)
    (agenda, images), pace = _within_budget(plan, first, is_futile=is_futile), plan.pace()
    only_profiled = not (is_futile or plan.trains_baseline)
    return _Work(
        trials=only_profiled + len(agenda.controls) + bool(first) + agenda.search_trials,
        reruns=agenda.baseline_seeds + agenda.finalists * agenda.seeds,
        search_s=agenda.search_s(pace, images) + (first.seconds if first else 0),
        reruns_s=agenda.reruns_s(pace, images),
        gpu_s=agenda.total_s(pace, images, per_gpu=True) + (first.gpu_s if first else 0),
        images=images,
    )


def _usual_images(plan: Plan) -> int:
    return round(plan.schedule.images * (1 if plan.trains_baseline else plan.space.usual_length(plan.sweep.goal)))


def _crowded_images(plan: Plan) -> int:
    """Returns the mean images of a search trial, if `budget.trainings` has no room for all at the usual length.

    Without a trained baseline, the search then spends the rest on shorter trainings, mostly with other optimizers.
    """
    if plan.trains_baseline or plan.space.optimizers == ("recipe",) or plan.sweep.goal.optimize == "map":
        return _usual_images(plan)
    usual = plan.space.usual_length(plan.sweep.goal)
    return round(plan.schedule.images * fmean({usual, *(each for each in plan.space.lengths if each < usual)}))


def _sure_gain_first(plan: Plan) -> SureGain | None:
    """Returns the sure gain, where it is the first trial and has the whole length."""
    sure = None if plan.trains_baseline or plan.sweep.budget.is_thorough else priced_sure_gain(plan)
    return sure if sure and sure.fits else None


def _within_budget(plan: Plan, first: SureGain | None, *, is_futile: bool) -> tuple[Agenda, int]:
    """Returns the expected trials for which `budget.trainings` has room after `first`, and their mean images."""
    agenda, left, pace, images = plan.agenda(), plan.gpu_s_left(()), plan.pace(), _usual_images(plan)
    if is_futile:
        return replace(agenda, controls=[], search_trials=0, seeds=0, baseline_seeds=0), images
    if first:  # It counts against `budget.trials`.
        most = max(0, plan.sweep.budget.trials - len(plan.controls) - 1)
        agenda = replace(agenda, search_trials=min(agenda.search_trials, most))
    if left is None:
        return agenda, images
    left -= first.gpu_s if first else 0
    if agenda.total_s(pace, images, per_gpu=True) > left:
        images = _crowded_images(plan)
    smaller = [replace(agenda, finalists=1, search_trials=count) for count in range(agenda.search_trials, 0, -1)]
    last = smaller[-1] if smaller else agenda
    smaller += [replace(last, seeds=count) for count in reversed(range(agenda.seeds))]
    smaller += [replace(last, search_trials=0, seeds=0)] * bool(first)
    options = [agenda, *smaller]
    return next((each for each in options if each.total_s(pace, images, per_gpu=True) <= left), options[-1]), images


def row_of(plan: Plan, layout: Layout) -> dict[str, Any]:
    """Returns a layout's speed and memory, and the predicted cost of training the whole recipe with it."""
    perf_model, eval_s = plan.perf_model, evaluation_s(plan, layout.gpus)
    fits, on_gpus = perf_model.fits(layout), plan.hardware.device == "cuda"
    whole = predicted(perf_model, layout, plan.workload, plan.sweep.goal, eval_s) if fits else None
    return vars(layout) | {
        "micro_batch": layout.micro_batch,
        "source": "measured" if layout in perf_model.measured else "predicted",
        "images_per_s": perf_model.images_per_s(layout) if fits else None,
        "peak_memory_mib": perf_model.peak_memory_mib(layout),
        "predicted_time_s": whole and whole.time,
        "predicted_gpu_hours": whole.gpu_hours if whole and on_gpus else None,
        "predicted_energy_j": whole and whole.energy,
        "predicted_cost": whole and whole.cost,
    }
