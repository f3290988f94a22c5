"""Puts together the `Run` of a sweep: its parts, its profiling, its report and its summary."""

from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path

from search._core.state import SweepState
from search._driver.controller import TrialController
from search._driver.profiling import open_profiler, profile_layouts, score_target
from search._driver.resume import ResumePoint, opened
from search._driver.run import Parts, Run
from search._driver.tracking import close_runs, open_store
from search._mlflow.location import command_line
from search._mlflow.sync import MlflowSync
from search._plan.compatibility import refuse_lost_params
from search._plan.fitting import fitted
from search._plan.metadata import describe_plan
from search._plan.plan import Plan
from search._plan.untrained import profiled_baseline, reason_to_train_nothing
from search._report import terminal
from search._report.html import write_report
from search._report.html.samples import write_samples
from search._report.result_files import Results
from search._report.view import read_view
from search._store.database import SweepDatabase
from search._store.folder import reporting_a_full_disk
from search._store.remote.backup import Backup
from search._store.requests import waiting_additions
from trainers._datasets.staging import Manifest
from trainers._io.errors import InputError

# One each for the profiles' worker, the Tune actor, the trials' worker and the worker of the baseline's first reruns.
_MOST_SPARES = 4


def drive_sweep(
    plan: Plan,
    resume_point: ResumePoint,
    described: SweepState,
    manifest: Manifest,
    ray: AbstractContextManager[object],
) -> None:
    """Starts or resumes a sweep and runs it to its end. `described` is the state that follows from this run's input."""
    folder = resume_point.folder
    store, described = open_store(plan, resume_point, described)
    with (
        reporting_a_full_disk(folder),
        opened(resume_point, described, partial(close_runs, store)) as (database, backup),
    ):
        refuse_lost_params(plan, database.trials)
        parts = _parts(plan, database, folder, backup)
        Run(
            parts=parts,
            mlflow_sync=MlflowSync(store, database, terminal.warn),
            database=database,
            backup=backup,
            noun="sweep",
            greeting=_greeting(plan, database, folder),
            summarize=partial(_summarize, database),
            profile=partial(_profile, database, backup, manifest) if _needs_profiles(plan, database) else None,
            report=_report,
            spares=_spares(plan),
        ).go(manifest, ray)


def _parts(plan: Plan, database: SweepDatabase, folder: Path, backup: Backup | None) -> Parts:
    results, display = Results(plan, database, folder), terminal.ProgressDisplay(plan, database)
    return Parts(plan, TrialController(plan, database, results, display.notify, backup), results, display)


def _spares(plan: Plan) -> int:
    """Returns how many processes should import PyTorch while Ray starts.

    They take at most half of the cores, so that all are ready before the first timing. With several GPUs there are
    none, since a worker must choose its GPUs before anything can have started CUDA.
    """
    hardware = plan.hardware
    if plan.trainer.capabilities.outside or len(hardware.gpu_uuids) > 1:
        return 0
    return min(_MOST_SPARES, sum(node.cpus for node in hardware.nodes) // 2)


def _greeting(plan: Plan, database: SweepDatabase, folder: Path) -> str | None:
    if trials := database.trials:
        return f"Resuming {folder}: {terminal.progress_line(trials, plan.sweep.budget.trials, None)}"
    return None


def _needs_profiles(plan: Plan, database: SweepDatabase) -> bool:
    """True if more profiles are needed to choose between layouts, to keep the budget, or in place of the baseline."""
    chooses = len(plan.layouts) > 1 and plan.sweep.budget.trials > len(plan.controls)
    if not database.trials and (plan.counts_trainings or not plan.trains_baseline):
        return True
    is_useful = chooses or plan.counts_trainings or bool(plan.sweep.goal.max_train_time) or not plan.trains_baseline
    if plan.next_params_to_profile(plan.perf_model):
        return True
    return plan.is_provisional or (is_useful and plan.next_to_profile(plan.perf_model) is not None)


def _profile(database: SweepDatabase, backup: Backup | None, manifest: Manifest, parts: Parts) -> Parts:
    plan, controller = parts.plan, parts.controller
    with open_profiler(plan, manifest) as profiler:
        for perf_model in profile_layouts(plan, profiler, terminal.say):
            database.update_state(profiles=list(map(vars, perf_model.every)), elapsed_s=controller.elapsed_s)
            plan = replace(plan, perf_model=perf_model)
            controller.tick()
        score = None if database.trials else score_target(plan, profiler, terminal.say)
    plan = fitted(plan, controller.elapsed_s)
    database.update_state(elapsed_s=controller.elapsed_s)
    is_futile = not waiting_additions(database.state, database.trials) and reason_to_train_nothing(
        plan, database.trials
    )
    if is_futile or not plan.trains_baseline:
        database.add(profiled_baseline(plan, score, next(iter(database.trials), None)))
    if not is_futile:  # Otherwise the length stays open, so that a higher budget can still set it.
        database.update_state(**describe_plan(plan))
        terminal.show_cost(plan)
    return _parts(plan, database, parts.results.folder, backup)


def _report(parts: Parts) -> list[Path]:
    try:
        if (model := parts.results.model()) and (best := parts.results.ranking().best):
            write_samples(parts.results.folder, parts.plan.trainer_for(best.params), model[1])
    except InputError as error:
        terminal.warn(f"the report has no sample detections: {error}")
    return [*write_report(parts.results.folder), parts.results.write_study()]


def _summarize(database: SweepDatabase, parts: Parts) -> None:
    folder = parts.results.folder
    terminal.show_result(read_view(folder, database), command_line("train", folder))
