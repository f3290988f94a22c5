"""Predicts the speed of a profiled plan's layouts and the cost of its sweep, as `plan --json` prints them."""

from dataclasses import replace
from statistics import fmean
from typing import Any

from search._driver.dry_run.evaluation_time import evaluation_s
from search._plan.plan import Plan
from search._plan.sure_gain import SureGain, priced_sure_gain
from search._plan.untrained import reason_to_train_nothing
from search._policy.duration import CLOSING_S, Agenda
from search._policy.shortlist import predicted
from search._report.caveats import dropped_counts, profile_caveats
from trainers._api.messages import Layout


def forecast(plan: Plan, profiling_s: float) -> dict[str, Any]:
    futile = reason_to_train_nothing(plan, ())
    first = None if futile else _sure_gain_first(plan)
    agenda, images = _within_budget(plan, first, is_futile=bool(futile))
    perf_model, pace, shortlist = plan.perf_model, plan.pace(), plan.shortlist()
    on_gpus, only_profiled = plan.hardware.device == "cuda", not (futile or plan.trains_baseline)
    controls = {candidate.layout: role for role, candidate in plan.controls}

    def fate(layout: Layout) -> str:
        if not perf_model.fits(layout):
            return "too_large"
        if layout.gpus in perf_model.failed_counts:
            return "failed"
        return controls.get(layout) or ("shortlisted" if layout in shortlist else "cannot_win")

    search_s, reruns_s = agenda.search_s(pace, images), agenda.reruns_s(pace, images)
    gpu_s = agenda.search_s(pace, images, per_gpu=True) + agenda.reruns_s(pace, images, per_gpu=True)
    if first:
        search_s, gpu_s = search_s + first.seconds, gpu_s + first.gpu_s
    gpu_s += sum(each.gpus * each.wall_s for each in perf_model.every)
    price, training_s = plan.sweep.goal.price_per_gpu_hour, plan.training_s()
    time_s, limit = profiling_s + search_s + reruns_s + CLOSING_S, plan.sweep.budget.time
    notes = [*filter(None, [futile]), *dropped_counts(plan), *profile_caveats(plan)]
    if only_profiled:
        shorter = f" The search trials and reruns are taken to average {images:,} images."
        notes.append(
            "The baseline counts as a trial, but is only profiled." + shorter * (images < plan.schedule.images)
        )
    if limit is not None and time_s > 1.01 * limit:
        notes.append("budget.time has no room for all of this, so the sweep would leave out trials, and then reruns.")
    if plan.workload.evaluations and not pace.eval_s:
        notes.append("No profile lasted until an evaluation, so these times leave evaluations out.")
    return {
        "device": plan.hardware.device,
        "trial_images": plan.schedule.images,
        "recipe_images": plan.workload.images,
        "largest_micro_batch": perf_model.largest_micro_batch,
        "layouts": [row_of(plan, layout) | {"fate": fate(layout)} for layout in sorted(plan.layouts)],
        "sweep": {
            "trials": only_profiled + len(agenda.controls) + bool(first) + agenda.search_trials,
            "reruns": agenda.baseline_seeds + agenda.finalists * agenda.seeds,
            "predicted_trainings": training_s and gpu_s / (training_s * plan.baseline.layout.gpus),
            "predicted_time_s": time_s,
            "predicted_rerun_time_s": reruns_s,
            "predicted_gpu_hours": gpu_s / 3600 if on_gpus else None,
            "predicted_cost": price and price * gpu_s / 3600,
        },
        "caveats": notes,
        "what_if": None,
    }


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
