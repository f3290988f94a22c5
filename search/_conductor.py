"""Keeps the record of running trials, and decides what each report means. It knows no scheduler."""

import time
from collections.abc import Callable
from typing import Any

from search import _curves
from search._errors import SweepError
from search._hardware import count_ranks
from search._plan import Plan
from search._policy.pruning import reason_to_prune, rungs
from search._queue import TrialQueue
from search._record import Record
from search._results import Results
from search._trial import Lost, Status, Trial
from trainers._contract import Diverged, Evaluated, Finished, Progress, Report, Started

_PLACEMENT_TIMEOUT_S = 600


class Conductor:
    def __init__(self, plan: Plan, record: Record, results: Results, notify: Callable[[Trial], None]) -> None:
        """`notify` hears of a trial when it starts, is evaluated and ends."""
        self._plan, self._record, self._results, self._notify = plan, record, results, notify
        self._queue = TrialQueue(plan, record)
        self._running: dict[str, int] = {}
        self._unplaced: dict[str, float] = {}

    @property
    def exhausted(self) -> bool:
        """No further trial will start."""
        return self._queue.exhausted

    def start_next(self) -> Trial | None:
        trial = self._queue.take([self._record.trial(trial_id) for trial_id in self._running])
        if trial:
            self._record.add(trial)
            self._running[trial.id] = trial.gpus
            self._unplaced[trial.id] = time.monotonic()
            self._results.write()
            self._notify(trial)
        return trial

    def receive(self, trial_id: str, report: Report | Lost) -> bool:
        """Records the report, and says whether the trial goes on."""
        record = self._record
        self._unplaced.pop(trial_id, None)
        if trial_id not in self._running:
            return False
        match report:
            case Started():
                facts = {
                    "device_name": report.device_name,
                    "precision": report.precision,
                    "backend": report.backend,
                }
                record.update(trial_id, environment=facts | report.versions, card_memory_mib=report.card_memory_mib)
            case Progress():
                measures: dict[str, Any] = {key: getattr(report, key) for key in _curves.MEASURES}
                record.update(
                    trial_id, _curves.points(trial_id, report), sync_share_by_rank=report.sync_share_by_rank, **measures
                )
            case Evaluated():
                self._evaluated(trial_id, report)
            case Finished():
                self._results.keep_weights(trial_id, report.weights)
                record.update(trial_id, network_only_images_per_s=report.network_only_images_per_s)
                self._end(trial_id, "finished", None)
            case Diverged():
                self._end(trial_id, "diverged", report.reason)
            case Lost():
                self._end(trial_id, report.status, report.reason)
        return trial_id in self._running

    def check_placement(self) -> None:
        """Raises if a trial's devices never came: a node has left, or another job holds them."""
        if len(self._unplaced) < len(self._running):
            # Our own trials may be what it waits for.
            self._unplaced = dict.fromkeys(self._unplaced, time.monotonic())
        for trial_id, since in self._unplaced.items():
            if time.monotonic() - since > _PLACEMENT_TIMEOUT_S:
                wanted = count_ranks(self._running[trial_id], self._plan.hardware.device)
                raise SweepError(
                    f"{trial_id} waited {_PLACEMENT_TIMEOUT_S // 60} minutes for {wanted}. "
                    "See with `ray status` whether a node has left or another job holds them."
                )

    def check_outcome(self) -> None:
        """Raises if crashes left the sweep with nothing to rank."""
        trials = self._record.trials
        failed = [trial for trial in trials if trial.status == "failed"]
        if failed and not any(trial.status == "finished" for trial in trials):
            raise SweepError(f"no trial finished. {failed[0].id} failed with:\n{failed[0].reason}")

    def interrupt(self) -> None:
        """Records alone: the terminal may be gone."""
        for trial in self._record.trials:
            if trial.status == "running":
                self._record.update(trial.id, status="interrupted", ended_at=time.time())

    def _evaluated(self, trial_id: str, report: Evaluated) -> None:
        record, schedule = self._record, self._plan.schedule
        trial = record.update(
            trial_id,
            _curves.points(trial_id, report),
            map50=report.score.map50,
            map50_95=report.score.map50_95,
            ap_per_class=[ap and list(ap) for ap in report.score.per_class],
            evaluations=[*record.trial(trial_id).evaluations, _curves.evaluation_values(report)],
        )
        if report.images_seen >= schedule.images:
            return
        self._notify(trial)
        reached = [rung for rung in rungs(schedule) if 0 <= report.images_seen - rung < trial.global_batch]
        max_map_drop = self._plan.sweep.goal.max_map_drop
        if reached and (reason := reason_to_prune(trial, record.trials, reached[-1], max_map_drop)):
            self._end(trial_id, "pruned", reason)

    def _end(self, trial_id: str, status: Status, reason: str | None) -> None:
        trial = self._record.update(trial_id, status=status, reason=reason, ended_at=time.time())
        self._running.pop(trial_id, None)
        self._queue.note_end(status)
        self._results.write()
        self._notify(trial)
