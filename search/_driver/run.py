"""Carries out one run of a sweep or training, and leaves its folder, storage and MLflow consistent however it ends."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from search._core.errors import SweepError
from search._core.signals import raise_on_signals
from search._driver.controller import TrialController
from search._mlflow.location import ui_command
from search._mlflow.sync import MlflowSync
from search._plan.plan import Plan
from search._ray.spares import keeping_spares
from search._report import terminal
from search._report.result_files import Results
from search._store.database import SweepDatabase
from search._store.folder import reserve
from search._store.remote.backup import Backup
from trainers._datasets.staging import Manifest
from trainers._io.errors import InputError

# How long a finished run waits for MLflow or the storage to come back. If they do not, the next run updates them.
_PATIENCE_S = 60


class Parts(NamedTuple):
    """A plan and the objects that are built from it. Profiling changes the plan, and so replaces them all."""

    plan: Plan
    controller: TrialController
    results: Results
    display: terminal.ProgressDisplay


@dataclass(kw_only=True)
class Run:
    """The steps that `yolosweep run` and `yolosweep train` share. What differs between them is passed in."""

    parts: Parts
    mlflow_sync: MlflowSync
    database: SweepDatabase
    backup: Backup | None
    noun: str
    """The word for it in messages: "sweep" or "training"."""
    greeting: str | None
    """A line to print first, if an earlier run is resumed."""
    summarize: Callable[[Parts], None]
    """Prints the outcome after a run that finished."""
    profile: Callable[[Parts], Parts] | None = None
    """Profiles layouts before the first trial, and returns the parts for the plan that results."""
    report: Callable[[Parts], list[Path]] | None = None
    """Writes the report of a run that finished, and returns its files."""
    subfolders: tuple[str, ...] = ()
    """Folders to name after the result files in the closing lines."""
    spares: int = 0
    """How many processes a private Ray starts ahead of their use."""

    def go(self, manifest: Manifest, ray: AbstractContextManager[object]) -> None:
        """Trains what is left and publishes the results. Ray is usable inside `ray`, whose exit stops every worker."""
        backup, folder = self.backup, self.parts.results.folder
        with backup.following() if backup else nullcontext():
            try:
                self._train(manifest, ray)
                self.parts.controller.check_outcome()
                self.parts.results.conclude()
                files, tracked = self._publish()
            except BaseException as error:
                self._stop(error)
                raise
        saved = backup.close(files, _PATIENCE_S) if backup else True
        self.summarize(self.parts)
        terminal.say(f"\nIn {folder}: {', '.join([*(path.name for path in files), *self.subfolders])}")
        terminal.say(f"Open MLflow: {ui_command(folder)}")
        if lacking := [name for name, complete in (("MLflow", tracked), ("storage", saved)) if not complete]:
            raise SweepError(
                f"the {self.noun} finished and {folder} is complete, but its copy in {' and '.join(lacking)} is not. "
                "Run the same command again to catch up; nothing will be trained again."
            )

    def _train(self, manifest: Manifest, ray: AbstractContextManager[object]) -> None:
        if self.greeting:
            terminal.say(self.greeting)
        if self.parts.controller.exhausted and not self.profile:
            return
        with ExitStack() as stack:
            stack.enter_context(reserve(self.parts.results.folder))
            self.parts.results.reopen()
            for context in (self.mlflow_sync.following(), keeping_spares(self.spares), ray):
                stack.enter_context(context)
            raise_on_signals()
            # Entering `ray` has set variables that Tune reads on import. The spare processes start up meanwhile.
            from search._ray.tuning import run_trials

            if self.profile:
                self.parts = self.profile(self.parts)
            stack.enter_context(self.parts.display.shown())
            run_trials(self.parts.plan, self.parts.controller, manifest, lambda: self.parts.results.ranking().reference)

    def _publish(self) -> tuple[list[Path], bool]:
        """Writes the result files and logs them to MLflow. Returns them, and whether MLflow received everything."""
        results = self.parts.results
        model = results.model()
        while True:
            tracked = self.mlflow_sync.conclude(results.predictions(), model, _PATIENCE_S)
            ids = self.database.state["mlflow"]
            results.write()  # The ids of all MLflow runs are known now.
            files = [*results.files(), *(self.report(self.parts) if self.report else ())]
            tracked = self.mlflow_sync.close(files, _PATIENCE_S if tracked else 0) and tracked
            # If the ids have changed, the store was deleted meanwhile and refilled without the model, so start over.
            if not tracked or self.database.state["mlflow"] == ids:
                return files, tracked

    def _stop(self, error: BaseException) -> None:
        """Records an interruption or a failure, without waiting for a service that is down."""
        results = self.parts.results
        if self.database.state["status"] != "finished":
            self.database.tolerate_write_errors()
            self.database.update_state(status="interrupted", reason=_stop_reason(error, self.noun))
            self.parts.controller.interrupt()
        # If another driver has taken over the storage, the MLflow runs are that driver's too.
        owns_runs = not (self.backup and self.backup.superseded)
        if owns_runs:
            self.mlflow_sync.catch_up()
        with suppress(OSError):
            results.write()
        if owns_runs:
            self.mlflow_sync.close(results.files(), 0)
        if self.backup:
            self.backup.close([], 0)


def _stop_reason(error: BaseException, noun: str) -> str:
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return f"The {noun} was interrupted."
    return str(error) if isinstance(error, InputError | SweepError) else f"{type(error).__name__}: {error}"
