"""Writes what a sweep leaves in its folder, from the record."""

import json
import os
import time
from pathlib import Path
from textwrap import indent

from search._caveats import caveats
from search._conclusion import Conclusion
from search._folder import weights_path
from search._forks import fatal_keys
from search._handover import darknet_caveats, darknet_command
from search._hardware import count_ranks
from search._plan import Plan
from search._policy.ranking import Projection, Ranking
from search._record import Record
from search._scaling import scaled_cfg, scaling_note
from search._trial import Trial
from search._verdict import cost_line, explain
from trainers._files import read_bytes, write_atomically

RESULT = "result.json"
_BEST_CFG, _BEST_WEIGHTS = "best.cfg", "best.weights"
_FORMAT = 1
# A long sweep rewrites its result less often, so that the share of the time that this takes stays level.
_PROMPT_TRIALS, _DELAY_S_PER_TRIAL = 100, 0.002


class Results:
    def __init__(self, plan: Plan, record: Record, folder: Path) -> None:
        self._plan, self._record, self.folder = plan, record, folder
        self._texts: dict[str, tuple[Trial, str]] = {}
        self._is_behind, self._next_write = False, 0.0

    def conclusion(self) -> Conclusion:
        return Conclusion.of(self._plan, self._record.trials, self._record.facts.get("elapsed_s", 0))

    def ranking(self) -> Ranking:
        return self.conclusion().ranking

    def predictions(self) -> dict[str, dict[str, float | None]]:
        """By trial. Only a finished one stands for a whole training."""
        projections = self.ranking().projections
        return {
            trial.id: self._predicted(projections.get(trial.layout) if trial.status == "finished" else None)
            for trial in self._record.trials
        }

    def caveats(self) -> list[str]:
        return caveats(self.conclusion(), self._record.facts.get("cut_short"))

    def model(self) -> tuple[Path, Path] | None:
        """The winner's cfg and weights."""
        return (self.folder / _BEST_CFG, self.folder / _BEST_WEIGHTS) if self._record.facts.get("best") else None

    def files(self) -> list[Path]:
        return [self.folder / RESULT, *(self.model() or ())]

    def keep_weights(self, trial_id: str, weights: bytes) -> None:
        path = weights_path(self.folder, trial_id)
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, weights)

    def reopen(self) -> None:
        """An earlier verdict no longer holds. Its files stay until there is a new one."""
        self._record.set_facts(
            status="running", best=None, reason=None, cut_short=None, caveats=[], verdict=None, cost=None
        )
        self.write()

    def conclude(self) -> None:
        """Names the winner of a sweep that ran to its end, and writes its files."""
        conclusion = self.conclusion()
        if best := conclusion.ranking.best:
            write_atomically(self.folder / _BEST_WEIGHTS, read_bytes(weights_path(self.folder, best.id)))
            write_atomically(self.folder / _BEST_CFG, self._cfg_of(best).encode())
        else:
            for name in (_BEST_CFG, _BEST_WEIGHTS):
                (self.folder / name).unlink(missing_ok=True)
        self._record.set_facts(
            status="finished",
            best=best and best.id,
            reason=explain(conclusion),
            caveats=self.caveats(),
            verdict=conclusion.verdict and conclusion.verdict.figures(),
            cost=cost_line(conclusion),
        )
        self.write()

    def handover(self) -> tuple[str, list[str]] | None:
        """The command that trains the winner in Darknet, and where Darknet departs from what was measured."""
        if not (best := self._record.facts.get("best")):
            return None
        inputs, sweep, layout = self._plan.inputs, self._plan.sweep, self._record.trial(best).layout
        project, fork, cfg = inputs.project, sweep.recipe.fork, str(self.folder / _BEST_CFG)
        weights = os.path.normpath(inputs.weights_path) if inputs.weights_path else None
        departures = []
        if weights and project.weights and project.weights.other_classes:
            departures.append(
                f"The command leaves out {weights}, which Darknet would misread because of its class count. "
                "Cut it with `yolosweep partial`, name the result after the cfg and add -clear."
            )
            weights = None
        command = darknet_command(os.path.normpath(inputs.data_path), cfg, weights, layout.gpus, fork, sweep.devices)
        departures += fatal_keys(inputs.cfg, fork)
        gaps = project.dataset.darknet_gaps
        return command, departures + darknet_caveats(project.recipe, layout, fork, gaps=gaps, weights=weights)

    def follow(self, *, changed: bool) -> None:
        """Call after each change, and often in between."""
        self._is_behind |= changed
        if self._is_behind and time.monotonic() >= self._next_write:
            self.write()

    def write(self) -> None:
        plan, facts, trials = self._plan, self._record.facts, self._record.trials
        self._is_behind = False
        self._next_write = time.monotonic() + _DELAY_S_PER_TRIAL * (len(trials) - _PROMPT_TRIALS)
        roles = {trial.role: trial.id for trial in trials}
        command, departures = self.handover() or (None, [])
        conclusion = self.conclusion()
        figures = conclusion.figures()
        document = {
            "format": _FORMAT,
            "name": plan.sweep.name,
            "status": facts["status"],
            "baseline": roles.get("baseline"),
            "linear": roles.get("linear"),
            "best": facts.get("best"),
            "reason": facts.get("reason"),
            **(figures if facts["status"] == "finished" else figures | {"verdict": None}),
            "caveats": caveats(conclusion, facts.get("cut_short")) if facts["status"] == "finished" else [],
            "warnings": plan.warnings,
            "darknet_command": command,
            "darknet_caveats": departures,
            "goal": plan.sweep.goal.model_dump(),
            "trial_images": plan.schedule.images,
            "recipe_images": plan.workload.images,
            "largest_micro_batch": plan.models.largest_micro_batch,
            "profiles": [vars(each) | {"micro_batch": each.layout.micro_batch} for each in plan.models.profiles],
            "mlflow": facts["mlflow"],
        }
        # This runs often, so the text of each trial and of each layout's predictions is made once.
        projections = conclusion.ranking.projections
        predicted = {layout: _members(self._predicted(each)) for layout, each in projections.items()}
        unknown = _members(self._predicted(None))
        entries = (
            f"\n    {{\n{self._text_of(trial)},\n"
            f"{predicted.get(trial.layout, unknown) if trial.status == 'finished' else unknown}\n    }}"
            for trial in trials
        )
        text = f'{{\n{_members(document, "")},\n  "trials": [{",".join(entries)}\n  ]\n}}\n'
        write_atomically(self.folder / RESULT, text.encode())

    def _predicted(self, known: Projection | None) -> dict[str, float | None]:
        """CPU ranks use no GPU-hours."""
        return {
            "predicted_time_s": known.time if known else None,
            "predicted_gpu_hours": known.gpu_hours if known and self._plan.hardware.device == "cuda" else None,
            "predicted_energy_j": known.energy if known else None,
            "predicted_cost": known.cost if known else None,
        }

    def _text_of(self, trial: Trial) -> str:
        if trial.id not in self._texts or self._texts[trial.id][0] is not trial:
            self._texts[trial.id] = trial, _members(vars(trial) | {"micro_batch": trial.layout.micro_batch})
        return self._texts[trial.id][1]

    def _cfg_of(self, trial: Trial) -> str:
        inputs, fork = self._plan.inputs, self._plan.sweep.recipe.fork
        origin = f"as in trial {trial.id} on {count_ranks(trial.gpus, trial.device)}"
        note = scaling_note(trial.layout, trial.learning_rate, fork, origin)
        recipe = inputs.project.recipe
        return scaled_cfg(inputs.cfg, recipe, trial.layout, trial.learning_rate, fork, note, trial.warmup_factor)


def _members(values: object, margin: str = "    ") -> str:
    """A JSON object without its braces."""
    return indent(json.dumps(values, indent=2, allow_nan=False)[2:-2], margin)
