"""Lets Ray Tune run the trials that the controller asks for.

Tune's stock searchers and ASHA keep their own state, cannot exempt the controls and never see the result that stops a
trial. The thin searcher and scheduler here pass everything to the controller instead.
"""

import logging
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol

import ray
from ray import tune
from ray.tune.execution import class_cache
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from search._core.signals import deferring
from search._core.trial import Lost, Trial
from search._plan.plan import Plan
from search._ray.nodes import bundle_of, live_hardware
from search._ray.trainable import Job, TrialTrainable
from search._ray.trainer_shipping import Shipper
from search._ray.worker import Worker, ask_for_checkpoints
from search._ray.worker_group import LEAST_START_UP_S, WorkerConfig
from trainers._api.messages import Diverged, Evaluated, Finished, Heartbeat, Paused, Report, Started, TrialSpec
from trainers._datasets.staging import Manifest
from trainers._io.errors import InputError

_HEALTH_CHECK_S = 5
# Slurm and Kubernetes kill a job 30 s after their SIGTERM, and the clean-up needs some of that.
_CHECKPOINT_WAIT_S = 20


class Controller(Protocol):
    """The members of the driver's `TrialController` that this module uses."""

    @property
    def exhausted(self) -> bool: ...
    def start_next(self) -> Trial | None: ...
    def spec_of(self, trial: Trial) -> TrialSpec: ...
    def checkpoint_of(self, trial_id: str) -> str | None: ...
    def receive(self, trial_id: str, report: Report | Lost) -> bool: ...
    def see_capacity(self, ranks: int) -> None: ...
    def tick(self) -> None: ...


def run_trials(
    plan: Plan, controller: Controller, manifest: Manifest | None, reference: Callable[[], Trial | None]
) -> None:
    """Runs trials until the last has ended. After an exception, the workers are left for `ray.shutdown` to end.

    `reference` returns the trial that finalists must beat, and is called only for reruns.
    On Ctrl-C the running trials save a checkpoint before `KeyboardInterrupt` is raised. A second Ctrl-C skips that.
    """
    os.environ |= {
        "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Tune's handler would make an interrupted sweep look finished.
        "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
        "RAY_AIR_NEW_OUTPUT": "0",  # The new output prints a banner even at verbose=0.
        "TUNE_MAX_PENDING_TRIALS_PG": str(2**20),  # The controller starts no more trials than fit.
        "TUNE_GLOBAL_CHECKPOINT_S": str(2**30),  # Each snapshot would rewrite every trial so far.
    }
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    # Tune would set a variable for PyTorch Lightning. To do that, each actor's process would import Ray twice.
    class_cache.DEFAULT_ENV_VARS.clear()
    worker_config = WorkerConfig.of(plan, manifest, Worker)
    bridge = _Bridge(plan, controller, reference)
    # Tune's own folder is temporary, since nothing is ever restored from it.
    with tempfile.TemporaryDirectory(prefix="yolosweep-", ignore_cleanup_errors=True) as scratch:
        tuner = tune.Tuner(
            tune.with_parameters(TrialTrainable, worker_config=worker_config),
            tune_config=tune.TuneConfig(
                search_alg=SweepSearcher(bridge),
                scheduler=SweepScheduler(bridge),
                num_samples=-1,
                reuse_actors=True,
                trial_dirname_creator=lambda trial: str(trial.trial_id),
            ),
            run_config=tune.RunConfig(
                name="sweep",
                storage_path=scratch,
                verbose=0,
                callbacks=[_SweepCallback(bridge)],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        )
        with deferring(bridge.note_interrupt):
            try:
                tuner.fit()
            except _Abort as abort:
                raise abort.args[0] from None


class _Abort(BaseException):
    """Carries an error past Tune, which would wrap it and first wait for every trial's step to end."""


@contextmanager
def _aborting() -> Iterator[None]:
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        raise _Abort(error) from None


class _Bridge:
    """Connects Tune's callbacks to the controller. Each attempt at one of our trials is a separate trial to Tune."""

    def __init__(self, plan: Plan, controller: Controller, reference: Callable[[], Trial | None]) -> None:
        self._plan, self._controller, self._reference = plan, controller, reference
        self._hardware, self._shipper = plan.hardware, Shipper(plan)
        self._checked_at = time.monotonic()
        self.attempts: dict[TuneTrial, float | None] = {}
        """Maps each active attempt to the time from which its silence counts, or to None before its first report."""
        self._training: set[TuneTrial] = set()
        """The attempts that are past their start-up, and so have work to save in a checkpoint."""
        self._stop_by: float | None = None
        self._requests: list[ray.ObjectRef] = []

    def note_interrupt(self) -> bool:
        """Handles a signal, and returns True if the stop should wait for checkpoints. Only the first signal waits."""
        if self._stop_by is not None or not self._training:
            return False
        self._stop_by = time.monotonic() + _CHECKPOINT_WAIT_S
        return True

    def next_config(self) -> Any:
        self.tick()
        if self._stop_by is not None:
            return None
        plan, trial = self._plan, self._controller.start_next()
        if trial is None:
            return Searcher.FINISHED if self._controller.exhausted else None
        one_node = any(each.fits_one_node(trial.gpus, plan.cpus_per_gpu) for each in (plan.hardware, self._hardware))
        bundle = bundle_of(plan.hardware.device, plan.hardware.model, plan.cpus_per_gpu)
        checkpoint = self._controller.checkpoint_of(trial.id)
        spec, reference = self._controller.spec_of(trial), self._reference() if trial.role == "confirm" else None
        reruns_reference = reference is not None and trial.rerun_of == reference.id
        trainer = self._shipper.packed(spec.settings.params)
        uses = {"reruns_reference": reruns_reference, "runs_ahead": trial.role == "train"}
        return {"job": Job(trial.id, spec, trainer, trial.device, bundle, one_node, checkpoint, **uses)}

    def receive(self, attempt: TuneTrial, content: Any) -> bool:
        """Passes an attempt's report to the controller, and returns True if Tune should run another step of it."""
        if isinstance(content, InputError):
            raise content
        if attempt not in self.attempts:
            return False
        if isinstance(content, Started):
            self._training.add(attempt)
        if not isinstance(content, Paused) and self._controller.receive(attempt.config["job"].trial_id, content):
            quiet_s = content.quiet_s if isinstance(content, Heartbeat) else None
            self.attempts[attempt] = time.monotonic() + (quiet_s or 0)
            return True
        del self.attempts[attempt]
        self._training.discard(attempt)
        self._stop_if_due()
        if not isinstance(content, Evaluated | Finished | Diverged | Paused | Lost):
            # The user has stopped the trial, and its workers would train on until their next evaluation.
            if actor := attempt.temporary_state.ray_actor:
                ray.kill(actor)
            return True
        # One more step after a crash raises, which makes Tune release the devices.
        return isinstance(content, Lost) and content.status == "failed"

    def _stop_if_due(self) -> None:
        if self._stop_by is None:
            return
        if not self._training or time.monotonic() > self._stop_by:
            raise KeyboardInterrupt
        if not self._requests:
            self._requests = ask_for_checkpoints()
            with suppress(OSError):  # The terminal may be gone.
                print(
                    f"Saving checkpoints, for up to {_CHECKPOINT_WAIT_S} s. Ctrl-C again stops at once.",
                    file=sys.stderr,
                )

    def tick(self) -> None:
        self._stop_if_due()
        self._controller.tick()
        if (now := time.monotonic()) - self._checked_at < _HEALTH_CHECK_S:
            return
        gap, self._checked_at = now - self._checked_at, now
        plan = self._plan
        self._hardware = live_hardware(plan.hardware.device, plan.hardware.model)
        self._controller.see_capacity(self._hardware.ranks(plan.cpus_per_gpu))
        # A `TrialTrainable` reports its workers' stalls. This check catches one that has itself frozen.
        limit = 2 * max(plan.sweep.recovery.stall_timeout, LEAST_START_UP_S)
        for attempt, silent_since in self.attempts.items():
            # The driver itself was suspended, so the silence is not the trial's fault.
            if silent_since is not None and gap > limit / 2:
                self.attempts[attempt] = max(silent_since, now)
            elif silent_since is not None and now - silent_since > limit and attempt.temporary_state.ray_actor:
                ray.kill(attempt.temporary_state.ray_actor)


class _TuneComponent:
    def __init__(self, bridge: _Bridge) -> None:
        super().__init__()
        self._bridge = bridge

    def __getstate__(self) -> dict[str, Any]:
        """Pickles nothing. Tune saves its components in snapshots, but the controller holds a database and locks."""
        return {}


class SweepSearcher(_TuneComponent, Searcher):
    def suggest(self, trial_id: str) -> Any:
        with _aborting():
            return self._bridge.next_config()

    def on_trial_complete(self, trial_id: str, result: dict | None = None, error: bool = False) -> None:
        """Does nothing, since the controller has already received the trial's last report."""

    def get_state(self) -> dict[str, Any]:
        return {}


class SweepScheduler(_TuneComponent, FIFOScheduler):
    def on_trial_add(self, tune_controller: Any, trial: TuneTrial) -> None:
        self._bridge.attempts[trial] = None

    def choose_trial_to_run(self, tune_controller: Any) -> TuneTrial | None:
        """Returns a pending trial. Tune's own method would scan every trial so far at every step."""
        return next((trial for trial in self._bridge.attempts if trial.status == TuneTrial.PENDING), None)

    def on_trial_result(self, tune_controller: Any, trial: TuneTrial, result: dict[str, Any]) -> str:
        with _aborting():
            return self.CONTINUE if self._bridge.receive(trial, result["envelope"].take()) else self.STOP


class _SweepCallback(_TuneComponent, tune.Callback):
    def on_step_end(self, iteration: int, trials: list[TuneTrial], **info: Any) -> None:
        with _aborting():
            self._bridge.tick()

    def on_trial_error(self, iteration: int, trials: list[TuneTrial], trial: TuneTrial, **info: Any) -> None:
        reason = "the trial's Tune actor died"
        with suppress(OSError):
            reason = Path(trial.error_file or "").read_text()
        with _aborting():
            self._bridge.receive(trial, Lost("failed", reason))
