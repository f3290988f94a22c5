"""Writes a sweep's result files: result.json, the winner's recipe and weights, and each trial's files."""

import json
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from search._core.formatting import counted
from search._core.published import published
from search._core.trial import Trial
from search._plan.plan import Plan
from search._policy.ranking import Projection, Ranking, prediction_for
from search._report.caveats import caveats, minor_caveats
from search._report.handover import Handover
from search._report.stored_result import RESULT
from search._report.study import STUDY, importance_of, write_study
from search._report.summary import SweepSummary
from search._report.summary_text import cost_line, explain, remarks
from search._report.timings import Timings
from search._report.user_edits import digest, remove_unless_edited, replace_keeping_edits
from search._store.database import SweepDatabase
from search._store.folder import trial_folder, weights_path
from search._store.requests import waiting_additions
from trainers._api.trainer import TrainCommand, Trainer, WinnerConfig
from trainers._io.files import is_file, read_bytes, write_atomically

_FORMAT = 1
# Writing result.json takes time in proportion to the trials. So each trial beyond the first 100 lengthens the pause
# between two writes, which keeps their share of the driver's time level.
_PROMPT_TRIALS, _DELAY_S_PER_TRIAL = 100, 0.006


class Results:
    def __init__(self, plan: Plan, database: SweepDatabase, folder: Path) -> None:
        self._plan, self._database, self.folder = plan, database, folder
        self._capabilities = capabilities = plan.trainer.capabilities
        self._best = folder / capabilities.recipe_file, folder / capabilities.weights_file
        self._is_behind, self._next_write = False, 0.0

    def summary(self) -> SweepSummary:
        return SweepSummary.of(self._plan, self._database.trials, self._database.state.get("elapsed_s", 0))

    def ranking(self) -> Ranking:
        return self.summary().ranking

    def predictions(self) -> dict[str, dict[str, float | None]]:
        """Returns each trial's predicted costs for a full training, by trial id."""
        trials = self._database.trials
        projections = Timings(trials, self._plan.rescoring).projections(self._plan.workload, self._plan.sweep.goal)
        return {trial.id: self._predicted(trial, projections) for trial in trials}

    def model(self) -> tuple[Path, Path] | None:
        """Returns the paths of the winner's recipe and weights, or None if there is no winner or no such weights."""
        return self._best if self._database.state.get("best") and is_file(self._best[1]) else None

    def files(self) -> list[Path]:
        """Returns the paths of result.json and of those of the winner's files that exist."""
        state = self._database.state
        start = [self.folder / name] if (name := state.get("start_weights")) else []
        return [self.folder / RESULT, *(filter(is_file, [*self._best, *start]) if state.get("best") else ())]

    def keep_weights(self, trial_id: str, weights: bytes) -> None:
        if not self._capabilities.has_model:
            return
        path = self._weights_of(trial_id)
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, weights)

    def keep_files(self, trial_id: str, contents: Mapping[str, bytes]) -> None:
        (folder := trial_folder(self.folder, trial_id)).mkdir(parents=True, exist_ok=True)
        for name, content in contents.items():
            write_atomically(folder / name, content)

    def set_log_aside(self, trial: Trial) -> None:
        """Renames a trial's log before the trial restarts, since that log may say why the last attempt ended."""
        if (log := trial_folder(self.folder, trial.id) / "log.txt").exists():
            log.replace(log.with_name(f"log.{trial.restarts}.txt"))

    def reopen(self) -> None:
        """Marks the sweep as running and clears its verdict. The winner's files stay until there is a new one."""
        self._database.update_state(
            status="running",
            best=None,
            portable=None,
            portable_verdict=None,
            best_weights_of=self._best_weights_of(),
            reason=None,
            cut_short=None,
            caveats=[],
            verdict=None,
            cost=None,
            importance=None,
        )
        self.write()

    def conclude(self) -> None:
        """Names the winner of a sweep that ran to its end, and writes its files."""
        summary = self.summary()
        best, portable = summary.ranking.best, summary.portable
        portable_verdict = summary.portable_verdict.figures() if summary.portable_verdict else None
        handover = Handover(best, portable, portable_verdict) if best else None
        if self._capabilities.has_model:
            self._write_weights(best)
        self._write_recipe(handover)
        self._write_start_weights(handover)
        self._database.update_state(
            status="finished",
            best=best.id if best else None,
            portable=portable.id if portable else None,
            portable_verdict=portable_verdict,
            reason=explain(summary),
            remarks=remarks(summary),
            caveats=(notes := self._caveats(summary)),
            minor_caveats=minor_caveats(summary, notes),
            verdict=summary.verdict_figures,
            unsettled=summary.unsettled,
            cost=cost_line(summary),
            importance=importance_of(self._database),
        )
        self._write(summary)

    def write_study(self) -> Path:
        write_study(self.folder, self._database)
        return self.folder / STUDY

    def _write_weights(self, best: Trial | None) -> None:
        """Writes the winner's weights. If its own were deleted, those of a rerun are used."""
        weights = self._best[1]
        finished = [trial for trial in self._database.trials if trial.status == "finished"]
        kept = {trial.id: path for trial in finished if is_file(path := self._weights_of(trial.id))}
        available = kept | ({name: kept.get(name, weights)} if (name := self._best_weights_of()) else {})
        candidates = (trial.id for trial in finished if best and best.id in (trial.id, trial.rerun_of))
        source = next((name for name in candidates if name in available), None)
        if source != self._best_weights_of():
            # If the driver is killed before the next update, the state must not name the wrong trial.
            self._database.update_state(best_weights_of=None)
        replace_keeping_edits(
            weights, read_bytes(available[source]) if source else None, map(read_bytes, kept.values())
        )
        self._database.update_state(best_weights_of=source)

    def _write_recipe(self, handover: Handover | None) -> None:
        # 0.1.0 stored no digests, so its recipe is recognised by writing each trial's again.
        finished = (trial for trial in self._database.trials if trial.status == "finished" and not trial.rerun_of)
        recipes = (self._recipe_of(Handover(trial, trial)) for trial in finished if trial.is_portable)
        self._replace(self._best[0], self._recipe_of(handover) if handover else None, recipes)
        if handover:
            self._trainer_of(handover).write_extra_files(self.folder)

    def _write_start_weights(self, handover: Handover | None) -> None:
        """Writes the weights that the command starts from, if it needs its own, and removes any that are stale."""
        trainer, written = self._trainer_of(handover), self._database.state.get("written", {})
        content = trainer.start_weights(handover.config(self._plan)) if handover else None
        path = trainer.start_weights_path(self.folder) if content else None
        if path:
            self._replace(path, content)
        stale = [name for name in written if self.folder / name not in (self._best[0], path)]
        for name in stale:
            remove_unless_edited(self.folder / name, written[name])
        self._database.update_state(start_weights=path.name if path else None, stale_files=stale)

    def _replace(self, path: Path, content: bytes | None, replaceable: Iterable[bytes] = ()) -> None:
        """Stores the content's digest before the file, so that a killed driver never takes its file for the user's."""
        written = self._database.state.get("written", {})
        digests = written.get(path.name, [])
        if content and digest(content) not in digests:
            self._database.update_state(written=written | {path.name: [*digests, digest(content)]})
        replace_keeping_edits(path, content, replaceable, digests)

    def _best_weights_of(self) -> str | None:
        """Returns the id of the trial whose weights are in best.weights, or None if the file is missing."""
        state = self._database.state
        return state.get("best_weights_of", state.get("best")) if is_file(self._best[1]) else None

    def _caveats(self, summary: SweepSummary) -> list[str]:
        notes, best = caveats(summary, self._database.state.get("cut_short")), summary.ranking.best
        if waiting := waiting_additions(self._database.state, summary.trials):
            lacking = "a reference" if self._plan.has_stand_in and not summary.ranking.stand_in else "devices"
            notes.append(f"For lack of {lacking}, {counted(len(waiting), 'added trial')} must wait for a later run.")
        if not self._capabilities.has_model:
            return notes
        if best and best.status == "profiled":
            notes.append(f"The baseline was not trained, so there is no {self._capabilities.weights_file}.")
        elif best and (source := self._best_weights_of()) != best.id:
            name = self._capabilities.weights_file
            instead = f"{name} holds those of its rerun {source}" if source else f"there is no {name}"
            notes.append(
                f"The weights of {best.id} have been deleted, so {instead}. Training the winner makes new ones."
            )
        return notes

    def train_command(self) -> TrainCommand | None:
        """Returns the command for the user's own program. If that cannot repeat the winner, a first caveat says so."""
        if not (handover := Handover.stored(self._database)):
            return None
        config = self._config_of(handover)
        own = self._trainer_of(handover).train_command(config, self.folder, self._plan.sweep.devices)
        return TrainCommand(own.command, [*handover.caveats(self._capabilities), *own.caveats])

    def follow(self, *, changed: bool) -> None:
        """Rewrites result.json if it is stale and a write is due. Call after each change, and often in between."""
        self._is_behind |= changed
        if self._is_behind and time.monotonic() >= self._next_write:
            self.write()

    def write(self) -> None:
        self._write(self.summary())

    def _write(self, summary: SweepSummary) -> None:
        plan, state, trials = self._plan, self._database.state, summary.trials
        self._is_behind = False
        self._next_write = time.monotonic() + _DELAY_S_PER_TRIAL * (len(trials) - _PROMPT_TRIALS)
        roles = {trial.role: trial.id for trial in trials}
        train_command, program = self.train_command(), self._capabilities.program_key
        finished, projections = state["status"] == "finished", summary.retimed.projections
        handover = Handover.stored(self._database)
        document = {
            "format": _FORMAT,
            "name": plan.sweep.name,
            "trainer": plan.sweep.trainer,
            "status": state["status"],
            "baseline": roles.get("baseline"),
            "linear": roles.get("linear"),
            "best": state.get("best"),
            "portable": handover and handover.portable and handover.portable.id,
            "reason": state.get("reason"),
            **summary.figures(finished=finished),
            "importance": state.get("importance"),
            "caveats": self._caveats(summary) if finished else [],
            "warnings": plan.warnings,
            "darknet_command": None,
            "darknet_caveats": [],
            f"{program}_command": train_command and train_command.command,
            f"{program}_caveats": train_command.caveats if train_command else [],
            "start_weights": state.get("start_weights") if handover else None,
            "goal": plan.sweep.goal.published(),
            "trial_images": plan.schedule.images,
            "recipe_images": plan.workload.images,
            "largest_micro_batch": plan.perf_model.largest_micro_batch,
            "profiles": [vars(each) | {"micro_batch": each.layout.micro_batch} for each in plan.perf_model.every],
            "mlflow": state["mlflow"],
            "trials": [published(trial, state) | self._predicted(trial, projections) for trial in trials],
        }
        write_atomically(self.folder / RESULT, f"{json.dumps(document, indent=2, allow_nan=False)}\n".encode())

    def _predicted(self, trial: Trial, projections: Mapping[str, Projection]) -> dict[str, float | None]:
        """Returns the `predicted_` fields of a trial in result.json. CPU ranks use no GPU-hours."""
        known = prediction_for(trial, projections, self._plan.workload, self._plan.sweep.goal)
        return {
            "predicted_time_s": known.time if known else None,
            "predicted_gpu_hours": known.gpu_hours if known and self._plan.hardware.device == "cuda" else None,
            "predicted_energy_j": known.energy if known else None,
            "predicted_cost": known.cost if known else None,
        }

    def _weights_of(self, trial_id: str) -> Path:
        return weights_path(self.folder, trial_id, self._capabilities.weights_suffix)

    def _recipe_of(self, handover: Handover) -> bytes:
        return self._trainer_of(handover).recipe_of(self._config_of(handover)).encode()

    def _config_of(self, handover: Handover) -> WinnerConfig:
        """Each winner has its own folder, so that a program never resumes from the checkpoint of an earlier winner."""
        return replace(handover.config(self._plan), output=self.folder.absolute() / "winners" / handover.best.id)

    def _trainer_of(self, handover: Handover | None) -> Trainer:
        return self._plan.trainer_for(handover.config(self._plan).settings.params if handover else {})
