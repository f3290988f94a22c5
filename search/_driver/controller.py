"""Starts trials, records their reports and decides whether each goes on. It does not depend on Ray."""

import shutil
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from search._core.errors import SweepError
from search._core.hardware import count_ranks
from search._core.trial import ALL_REDUCE_FAILED, UNSETTLED, Lost, Status, Trial
from search._driver.queue import TrialQueue
from search._driver.steering import collect_additions
from search._driver.trial_changes import changes_by, last_changes
from search._plan.compatibility import refuse_other_conditions
from search._plan.plan import Plan
from search._policy.pruner import reason_to_prune
from search._report.result_files import Results
from search._report.terminal import warn
from search._store import metrics
from search._store.checkpoints import Checkpoints, images_of
from search._store.database import Point, SweepDatabase
from search._store.folder import trial_folder
from search._store.remote.backup import Backup
from search._store.requests import requested_stops
from trainers._api.messages import (
    Checkpoint,
    Diverged,
    Evaluated,
    Files,
    Finished,
    Progress,
    Report,
    Started,
    TrialSpec,
)

_SAVE_ELAPSED_EVERY_S = 10
_STOPPED = "ended by `yolosweep stop`"


@dataclass
class _Attempt:
    """One start of a trial, until it ends or its workers are lost."""

    checkpoint: Path | None
    began: float = field(default_factory=time.monotonic)
    waiting_since: float | None = field(default_factory=time.monotonic)
    """When the attempt began to wait for its devices, or None once it has them."""
    held: list[Progress | Evaluated] = field(default_factory=list)
    """The reports of the final update. They are recorded only with the weights, so that score and file match."""


class TrialController:
    def __init__(
        self,
        plan: Plan,
        database: SweepDatabase,
        results: Results,
        notify: Callable[[Trial], None],
        backup: Backup | None = None,
    ) -> None:
        """`notify` is called with a trial whenever that starts, resumes, is evaluated or ends."""
        self._plan, self._database, self._results, self._notify, self._backup = plan, database, results, notify, backup
        self._checkpoints = Checkpoints(results.folder)
        self._running: dict[str, _Attempt] = {}
        self._reported_fallbacks: set[str] = set()
        self._retries_used: Counter[str] = Counter()
        self._first_environment = next((trial.environment for trial in database.trials if trial.environment), None)
        mark_interrupted(database)
        self._checkpoints.drop_settled(database.trials)
        self._queue = TrialQueue(plan, database)
        self._follow_requests()

    @property
    def exhausted(self) -> bool:
        """True if no trial is running, and none will be started or retried."""
        return not self._running and self._queue.empty

    @property
    def elapsed_s(self) -> float:
        return self._queue.elapsed_s

    def start_next(self) -> Trial | None:
        """Records the next trial as running and returns it, or returns None if none can start now."""
        trial = self._queue.take([self._database.trial(trial_id) for trial_id in self._running])
        if trial is None:
            return None
        checkpoint = self._checkpoints.newest(trial.id, warn) if trial.restarts else None
        trial = replace(trial, images_seen=images_of(checkpoint) if checkpoint else 0)
        self._results.set_log_aside(trial)
        if not (trial.restarts or self._plan.trainer.capabilities.has_model):
            # A sweep.db from a backup may reuse the id of a lost trial, whose checkpoint the program must not find.
            shutil.rmtree(trial_folder(self._results.folder, trial.id), ignore_errors=True)
        self._database.add(trial)
        self._running[trial.id] = _Attempt(checkpoint)
        self._publish(trial)
        return trial

    def spec_of(self, trial: Trial) -> TrialSpec:
        """Returns what a trial's workers are to run.

        All trials run as the first one that started, even if that was a fallback, so that their timings can be
        compared.
        """
        spec = replace(self._plan.spec(trial), folder=trial_folder(self._results.folder.absolute(), trial.id))
        trained = [each for each in self._database.trials if each.status != "profiled"]
        first = next((each for each in trained if "execution" in each.environment), None)
        if first is None or len(trained) == 1:
            return spec
        used: Any = first.conditions
        return replace(
            spec,
            execution=used["execution"],
            fused_layers=used["layers"] == "fused",
            gpu_decoding=spec.gpu_decoding and (used["decoding"] == "cuda" or first.cached_share == 1),
        )

    def checkpoint_of(self, trial_id: str) -> str | None:
        """Returns the path of the checkpoint from which a trial that has just started resumes, if any."""
        return str(path) if (path := self._running[trial_id].checkpoint) else None

    def receive(self, trial_id: str, report: Report | Lost) -> bool:
        """Records a trial's report, and returns whether its workers should go on training."""
        if (attempt := self._running.get(trial_id)) is None:
            return False
        attempt.waiting_since = None
        match report:
            case Started():
                self._started(trial_id, report)
            case Progress() | Evaluated() if report.images_seen >= self._total_images(trial_id):
                attempt.held.append(report)
            case Progress() | Evaluated():
                # A trial that has resumed from a checkpoint may already have been judged at this rung.
                judged = self._database.trial(trial_id).evaluation_at(report.images_seen) is not None
                self._measured(trial_id, report)
                if isinstance(report, Evaluated) and not judged:
                    self._prune_if_hopeless(trial_id, report.images_seen)
            case Files():
                self._results.keep_files(trial_id, report.contents)
            case Checkpoint():
                self._checkpoints.keep(trial_id, report.images_seen, report.content)
                del self._retries_used[trial_id]
                if self._backup:
                    self._backup.save_soon(trial_id)
            case Finished():
                self._results.keep_weights(trial_id, report.weights)
                self._end(trial_id, "finished", None, **last_changes(report))
            case Diverged():
                self._end(trial_id, "diverged", report.reason)
            case Lost():
                self._lost(trial_id, report)
        return trial_id in self._running

    def see_capacity(self, ranks: int) -> None:
        """Takes note of how many ranks the cluster can run now, so that nodes that join are used.

        The capacity never falls below the plan's. Trials wait for nodes that left, which makes an autoscaler add some.
        """
        self._queue.resize(max(self._plan.capacity, ranks))

    def tick(self) -> None:
        """Does the periodic work, so call it often. Raises if the storage was taken over or devices are overdue."""
        if self._backup:
            self._backup.check()
        self._follow_requests()
        self._results.follow(changed=False)
        if self._queue.elapsed_s - self._database.state.get("elapsed_s", 0) > _SAVE_ELAPSED_EVERY_S:
            self._database.update_state(elapsed_s=self._queue.elapsed_s)
        now, limit = time.monotonic(), self._plan.sweep.recovery.patience_for_devices_s
        waiting = {name: each for name, each in self._running.items() if each.waiting_since is not None}
        for trial_id, attempt in waiting.items():
            if len(waiting) < len(self._running):  # It may be waiting for devices that our own trials hold.
                attempt.waiting_since = now
            elif now - (attempt.waiting_since or now) > limit:
                wanted = count_ranks(self._database.trial(trial_id).gpus, self._plan.hardware.device)
                raise SweepError(
                    f"{trial_id} waited {limit:g} s for {wanted} (recovery.wait_for_devices). "
                    "See with `ray status` whether a node has left or another job holds them, "
                    "and run the same command again."
                )

    def check_outcome(self) -> None:
        """Records how the search ended, and raises if trials crashed and none finished."""
        self._database.update_state(cut_short=self._queue.cut_short)
        if self._database.state["status"] != "finished":  # A run that had nothing to do adds nothing to the cost.
            self._database.update_state(elapsed_s=self._queue.elapsed_s)
        trials = self._database.trials
        failed = [trial for trial in trials if trial.status == "failed"]
        if failed and not any(trial.status == "finished" for trial in trials):
            raise SweepError(f"no trial finished. {failed[0].id} failed with:\n{failed[0].reason}")

    def interrupt(self) -> None:
        """Marks the running trials as interrupted. It prints nothing, since the terminal may be gone."""
        self._database.update_state(elapsed_s=self._queue.elapsed_s)
        for trial_id in mark_interrupted(self._database):
            if self._backup:
                self._backup.save_soon(trial_id)

    def before_end(self, status: Status, reason: str | None) -> tuple[Status, str | None]:
        """Returns the status and reason to record for a trial that is ending. A subclass may change them."""
        return status, reason

    def _follow_requests(self) -> None:
        """Carries out what `yolosweep add` and `yolosweep stop` have asked for."""
        if collect_additions(self._results.folder, self._database):
            self._queue.wake()
        for path, trial_id in requested_stops(self._results.folder).items():
            if trial_id in self._running:
                self._running[trial_id].held.clear()
                self._end(trial_id, "stopped", _STOPPED)
            elif any(each.id == trial_id and each.status in UNSETTLED for each in self._database.trials):
                self._queue.drop(trial_id)
                self._database.update(trial_id, status="stopped", reason=_STOPPED, ended_at=time.time())
                self._checkpoints.drop_settled([self._database.trial(trial_id)])
            path.unlink()

    def _total_images(self, trial_id: str) -> int:
        return self._plan.images_of(self._database.trial(trial_id))

    def _started(self, trial_id: str, report: Started) -> None:
        setup = {"device_name": report.device_name, "precision": report.precision, "backend": report.backend}
        code_path = {"execution": report.execution, "augmentation": report.augmentation, "decoding": report.decoding}
        environment = setup | code_path | ({"layers": "fused"} if report.fused_layers else {}) | report.versions
        if not self._plan.trainer.capabilities.has_model:  # Nothing is known of how such a program computes.
            environment = {key: environment[key] for key in ("device_name", "nvidia_driver") if key in environment}
        refuse_other_conditions(
            self._plan.hardware.device, self._first_environment or environment, environment, trial_id
        )
        self._first_environment = self._first_environment or environment
        for fallback in report.fallbacks:
            if (what := fallback.partition(" (")[0]) not in self._reported_fallbacks:
                self._reported_fallbacks.add(what)
                warn(f"{trial_id} goes on by a slower way: {fallback}")
        self._database.update(
            trial_id,
            environment=environment,
            fallbacks=list(report.fallbacks),
            arguments=report.arguments,
            start_up_s=time.monotonic() - self._running[trial_id].began,
            cached_share=report.cached_share,
            card_cache_mib=report.card_cache_mib,
            card_memory_mib=report.card_memory_mib,
            updates=report.images_seen // self._database.trial(trial_id).global_batch,
            train_s=report.train_s or None,
        )

    def _measured(self, trial_id: str, report: Progress | Evaluated) -> None:
        self._database.update(
            trial_id, metrics.points(trial_id, report), **changes_by(self._database.trial(trial_id), report)
        )

    def _prune_if_hopeless(self, trial_id: str, images_seen: int) -> None:
        trial, plan = self._database.trial(trial_id), self._plan
        self._notify(trial)
        points = plan.rungs_of(trial.layout, trial.settings)
        reached = [r for r in points if (each := trial.evaluation_for(r)) and each["images_seen"] == images_seen]
        trainer = plan.trainer_for(trial.params)
        settled = trainer.scored_passes(trial.layout, images_seen, trial.length_factor) >= trainer.settling_passes
        goal = plan.sweep.goal
        drop = goal.max_map_drop if goal.score.is_map else goal.max_drop or 0
        comparable = [other for other in self._database.trials if not plan.is_outdated(other)]
        if (
            reached
            and not plan.is_outdated(trial)
            and (
                reason := reason_to_prune(
                    trial, comparable, reached[-1], drop, settled=settled, metric=goal.score.in_training
                )
            )
        ):
            self._end(trial_id, "pruned", reason)

    def _lost(self, trial_id: str, lost: Lost) -> None:
        """Queues a trial whose workers were lost for a retry, or ends it if a retry is useless or none is left."""
        attempt, retries = self._running[trial_id], self._plan.sweep.recovery.retries
        attempt.held.clear()
        # A trial with a checkpoint has fitted in memory before, so another process may hold that memory for now.
        final = lost.status != "failed" and not attempt.checkpoint
        likely_to_repeat = lost.raised or lost.reason.startswith(ALL_REDUCE_FAILED)
        if final or self._retries_used[trial_id] >= (min(1, retries) if likely_to_repeat else retries):
            self._end(trial_id, lost.status, lost.reason)
            return
        warn(f"{trial_id} will be tried again: {lost.summary}")
        self._retries_used[trial_id] += 1
        del self._running[trial_id]
        self._queue.retry(trial_id)

    def _end(self, trial_id: str, status: Status, reason: str | None, **changes: Any) -> None:
        status, reason = self.before_end(status, reason)
        trial = self._database.trial(trial_id)
        points: list[Point] = []
        for report in self._running.pop(trial_id).held:
            trial = replace(trial, **changes_by(trial, report))
            points += metrics.points(trial_id, report)
        trial = replace(trial, status=status, reason=reason, ended_at=time.time(), **changes)
        self._database.add(trial, points)
        self._checkpoints.drop_settled([trial])
        self._queue.note_end(status)
        self._publish(trial)

    def _publish(self, trial: Trial) -> None:
        if self._backup:
            self._backup.save_now(trial.id)
        self._results.follow(changed=True)
        self._notify(trial)


def mark_interrupted(database: SweepDatabase) -> list[str]:
    """Marks every running trial as interrupted, and returns their ids."""
    running = [trial.id for trial in database.trials if trial.status == "running"]
    for trial_id in running:
        database.update(trial_id, status="interrupted", ended_at=time.time())
    return running
