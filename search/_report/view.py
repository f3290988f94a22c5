"""Reads what a report shows from a sweep's folder."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from search._policy.ranking import LEAST_MAP50, shortfall
from search._record import Record
from search._sweep_file import Goal
from search._trial import Trial
from trainers._contract import Device
from trainers._errors import bad_input
from trainers._files import read_text

PREDICTIONS = {
    "time": "predicted_time_s",
    "gpu_hours": "predicted_gpu_hours",
    "energy": "predicted_energy_j",
    "cost": "predicted_cost",
}


@dataclass(frozen=True, kw_only=True)
class View:
    folder: Path
    record: Record
    trials: list[Trial]
    goal: Goal
    predictions: dict[str, dict[str, float | None]]
    """By trial, and then by goal."""
    caveats: list[str]
    warnings: list[str]
    darknet_command: str | None
    trial_images: int
    recipe_images: int

    @property
    def facts(self) -> dict[str, Any]:
        return self.record.facts

    @property
    def name(self) -> str:
        return str(self.facts["sweep"]["name"])

    @property
    def finished(self) -> bool:
        return bool(self.facts["status"] == "finished")

    @property
    def device(self) -> Device:
        return self.trials[0].device if self.trials else "cpu"

    @property
    def ranks(self) -> str:
        return "GPUs" if self.device == "cuda" else "CPU ranks"

    def predicted(self, trial: Trial, goal: str = "time") -> float | None:
        value = self.predictions.get(trial.id, {}).get(goal)
        if goal == "gpu_hours" and value is None and (time := self.predicted(trial)):
            return trial.gpus * time / 3600  # result.json has none for CPU ranks.
        return value

    @cached_property
    def baseline(self) -> Trial | None:
        return next((trial for trial in self.trials if trial.role == "baseline"), None)

    @cached_property
    def standard(self) -> Trial | None:
        """As in the ranking."""
        learned = (t for t in self.trials if t.status == "finished" and shortfall(t, None, self.goal) <= 0)
        return max(learned, key=lambda trial: (trial.role == "baseline", trial.map50), default=None)

    @property
    def needed_map50(self) -> float:
        return max(LEAST_MAP50, (self.standard.map50 or 0) - self.goal.max_map_drop if self.standard else 0)

    def qualifies(self, trial: Trial) -> bool:
        return trial.status == "finished" and shortfall(trial, self.standard, self.goal) <= 0

    @cached_property
    def best(self) -> Trial | None:
        """The winner, or before the end the trial that would win now."""
        if self.finished:
            return next((trial for trial in self.trials if trial.id == self.facts.get("best")), None)
        optimize, places = self.goal.optimize, []
        for trial in filter(self.qualifies, self.trials):
            accuracy = trial.map50 or 0
            if (cost := -accuracy if optimize == "map" else self.predicted(trial, optimize)) is not None:
                places.append(((cost, trial.role != "baseline", -accuracy, self.predicted(trial) or 0), trial))
        return min(places, key=lambda place: place[0])[1] if places else None

    @cached_property
    def featured(self) -> list[Trial]:
        """The controls and the best."""
        return [trial for trial in self.trials if trial.role in ("baseline", "linear") or trial is self.best]

    def part(self, trial: Trial) -> str:
        """`best`, or the trial's role."""
        return "best" if trial is self.best else trial.role

    def label(self, trial: Trial) -> str:
        words: list[str] = [] if trial.role == "search" else [trial.role]
        if trial is self.best:
            words.append("winner" if self.finished else "best so far")
        return f"{trial.id} {', '.join(words)}".strip()


def read_view(folder: Path, record: Record) -> View:
    path = folder / "result.json"
    try:
        result = json.loads(read_text(path))
        return View(
            folder=folder,
            record=record,
            trials=record.trials,
            goal=Goal.model_validate(result["goal"]),
            predictions={
                trial["id"]: {goal: trial[key] and float(trial[key]) for goal, key in PREDICTIONS.items()}
                for trial in result["trials"]
            },
            caveats=list(result["caveats"]),
            warnings=list(result["warnings"]),
            darknet_command=result.get("darknet_command"),
            trial_images=int(result["trial_images"]),
            recipe_images=int(result["recipe_images"]),
        )
    except (ValueError, KeyError, TypeError) as error:
        line = error.lineno if isinstance(error, json.JSONDecodeError) else None
        remedy = "Restore it from MLflow or a backup, or run the sweep again to rewrite it"
        raise bad_input(path, line, "is not the result of a sweep", remedy) from error
