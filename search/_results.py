"""Writes what a sweep leaves in its folder, from the record."""

import json
from dataclasses import asdict
from pathlib import Path

from search._hardware import count_ranks
from search._plan import Plan
from search._policy.ranking import Ranking, rank
from search._record import Record
from search._scaling import scaled_cfg
from search._trial import Trial
from search._verdict import caveats, explain
from trainers._files import write_atomically

_RESULT, _BEST_CFG, _BEST_WEIGHTS = "result.json", "best.cfg", "best.weights"
_FORMAT = 1


class Results:
    def __init__(self, plan: Plan, record: Record, folder: Path) -> None:
        self._plan, self._record, self._folder = plan, record, folder

    def ranking(self) -> Ranking:
        return rank(self._record.trials, self._plan.workload, self._plan.sweep.goal)

    def predictions(self) -> dict[str, dict[str, float | None]]:
        """By trial. Only a finished one stands for a whole training, and CPU ranks use no GPU-hours."""
        projections, predictions = self.ranking().projections, {}
        for trial in self._record.trials:
            known = projections.get(trial.layout) if trial.status == "finished" else None
            predictions[trial.id] = {
                "predicted_time_s": known.time if known else None,
                "predicted_gpu_hours": known.gpu_hours if known and trial.device == "cuda" else None,
                "predicted_energy_j": known.energy if known else None,
                "predicted_cost": known.cost if known else None,
            }
        return predictions

    def caveats(self) -> list[str]:
        return caveats(self._plan, self._record.trials, self._record.facts.get("cut_short"))

    def files(self) -> list[Path]:
        names = [_RESULT, *([_BEST_CFG, _BEST_WEIGHTS] if self._record.facts.get("best") else [])]
        return [self._folder / name for name in names]

    def keep_weights(self, trial_id: str, weights: bytes) -> None:
        path = self._weights_of(trial_id)
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, weights)

    def conclude(self) -> None:
        """Names the winner of a sweep that ran to its end, and writes its files."""
        ranking = self.ranking()
        if best := ranking.best:
            write_atomically(self._folder / _BEST_CFG, self._cfg_of(best).encode())
            write_atomically(self._folder / _BEST_WEIGHTS, self._weights_of(best.id).read_bytes())
        reason = explain(self._plan, self._record.trials, ranking)
        self._record.set_facts(status="finished", best=best and best.id, reason=reason)
        self.write()

    def write(self) -> None:
        plan, facts, trials = self._plan, self._record.facts, self._record.trials
        predictions = self.predictions()
        roles = {trial.role: trial.id for trial in trials}
        document = {
            "format": _FORMAT,
            "name": plan.sweep.name,
            "status": facts["status"],
            "baseline": roles.get("baseline"),
            "linear": roles.get("linear"),
            "best": facts.get("best"),
            "reason": facts.get("reason"),
            "caveats": self.caveats(),
            "warnings": plan.warnings,
            "goal": plan.sweep.goal.model_dump(),
            "trial_images": plan.schedule.images,
            "recipe_images": plan.workload.images,
            "mlflow": facts["mlflow"],
            "trials": [
                asdict(trial) | {"micro_batch": trial.layout.micro_batch} | predictions[trial.id] for trial in trials
            ],
        }
        write_atomically(self._folder / _RESULT, json.dumps(document, indent=2, allow_nan=False).encode() + b"\n")

    def _weights_of(self, trial_id: str) -> Path:
        return self._folder / "trials" / f"{trial_id}.weights"

    def _cfg_of(self, trial: Trial) -> str:
        inputs, fork = self._plan.inputs, self._plan.sweep.recipe.fork
        note = (
            f"Scaled by yolosweep for {count_ranks(trial.gpus, 'cuda')} and the {fork} fork of Darknet, "
            "and right for those alone.\n"
            f"It gives a global batch of {trial.global_batch} and an applied rate of {trial.learning_rate:g}, "
            f"as in trial {trial.id} on {count_ranks(trial.gpus, trial.device)}."
        )
        return scaled_cfg(inputs.cfg, inputs.project.recipe, trial.layout, trial.learning_rate, fork, note)
