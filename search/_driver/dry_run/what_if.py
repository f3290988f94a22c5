"""Predicts a sweep on more GPUs than there are: speed from a stated bandwidth, and mAP by accumulating on one GPU."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from search._core.hardware import Hardware, Node
from search._core.trial import Trial
from search._driver.dry_run.emulation import emulate, on_one_gpu
from search._driver.dry_run.forecast import row_of
from search._driver.profiling import profile_layouts
from search._plan.build import make_plan
from search._plan.plan import Plan
from search._policy.perf_model import Extended, PerfModel
from search._policy.ranking import Ranking
from search._report.summary import SweepSummary

if TYPE_CHECKING:
    from search._ray.profiling import Profiler


def explore(
    plan: Plan, gpus: int, bytes_per_s: float, profiler: "Profiler", say: Callable[[str], None], emulation: Path | None
) -> dict[str, Any]:
    """Profiles and emulates what a machine with `gpus` GPUs would run. Returns the `what_if` of the JSON.

    `emulation` is the folder that keeps the emulated trials, or None to emulate nothing.
    """
    larger = profiled_for(plan, gpus, bytes_per_s, profiler, say)
    return what_if(larger, bytes_per_s, emulate(larger, profiler, emulation, say) if emulation else None)


def profiled_for(plan: Plan, gpus: int, bytes_per_s: float, profiler: "Profiler", say: Callable[[str], None]) -> Plan:
    """Returns the `imagined` plan, after profiling on one GPU what its predictions need."""
    larger = imagined(plan, gpus, bytes_per_s)
    # Each of its GPUs may run a micro-batch size that the sweep's own layouts do not have.
    local = replace(plan, space=replace(plan.space, layouts=tuple(map(on_one_gpu, larger.layouts))))
    for perf_model in profile_layouts(local, profiler, say, everywhere=True):
        larger = _with_profiles(larger, perf_model, bytes_per_s)
    return larger


def imagined(plan: Plan, gpus: int, bytes_per_s: float) -> Plan:
    """Returns the plan for a machine with `gpus` devices of this kind, linked at `bytes_per_s`."""
    sweep, cpus, on_gpus = plan.sweep, plan.cpus_per_gpu, plan.hardware.device == "cuda"
    search = sweep.search.model_copy(update={"gpus": (gpus,)})
    # `budget.trainings` limits a sweep on this machine, and not the emulation of another.
    images = plan.schedule.images if sweep.budget.images or sweep.budget.time is not None else plan.workload.images
    budget = sweep.budget.model_copy(update={"images": images, "trainings": None})
    goal = sweep.goal.model_copy(update={"target": None})  # An emulation trains its own baseline.
    keys = {"search": search, "goal": goal, "budget": budget, "cpus_per_gpu": cpus, "execution": plan.execution}
    larger = make_plan(
        replace(plan.inputs, sweep=sweep.model_copy(update=keys)), Hardware((Node(gpus * cpus, gpus * on_gpus),))
    )
    return _with_profiles(larger, plan.perf_model, bytes_per_s)


def _with_profiles(larger: Plan, perf_model: PerfModel, bytes_per_s: float) -> Plan:
    assert larger.trainer.gradient_bytes
    return replace(larger, perf_model=Extended(perf_model.every, larger.trainer.gradient_bytes, bytes_per_s))


def what_if(plan: Plan, bytes_per_s: float, trials: list[Trial] | None) -> dict[str, Any]:
    """Returns the predictions for an `imagined` plan, with the results of its emulated `trials` if there are any."""
    baseline, shortlist = plan.baseline.layout, plan.shortlist(trials or ())
    baseline_s = row_of(plan, baseline)["predicted_time_s"]
    rows = []
    for layout in dict.fromkeys([*shortlist, *(trial.layout for trial in trials or ())]):
        row = row_of(plan, layout)
        speedup = baseline_s and row["predicted_time_s"] and baseline_s / row["predicted_time_s"]
        rows.append(row | {"predicted_speedup": speedup, "one_gpu_subdivisions": on_one_gpu(layout).subdivisions})
    summary = SweepSummary.of(plan, trials or ())
    ranking, portable = summary.ranking, summary.portable
    return {
        "gpus": plan.capacity,
        "bandwidth_bytes_per_s": bytes_per_s,
        "layouts": rows,
        "emulated_trials": trials and [_emulated_row(plan, trial, trials[0], ranking) for trial in trials],
        "emulated_best": ranking.best and ranking.best.id,
        "emulated_portable": portable and portable.id,
    }


def _emulated_row(plan: Plan, trial: Trial, baseline: Trial, ranking: Ranking) -> dict[str, Any]:
    finished, optimizer = trial.status == "finished", plan.trainer.recipe_optimizer
    ours, theirs = (ranking.projections.get(each.id) for each in (trial, baseline))
    faster = trial.images_per_s and baseline.images_per_s and trial.images_per_s / baseline.images_per_s
    return {
        **{key: getattr(trial, key) for key in ("id", "role", "status", *vars(trial.layout), "learning_rate")},
        **vars(trial.settings),
        "optimizer": optimizer if trial.optimizer == "recipe" else trial.optimizer,
        "emulated_map50": trial.map50 if finished else None,
        "accurate": ranking.qualifies(trial),
        "predicted_speedup": theirs.time / ours.time if finished and ours and theirs else None,
        "predicted_training_speedup": faster / trial.length_factor if finished and faster else None,
    }
