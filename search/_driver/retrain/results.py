"""Writes a training's result.json, recipe and weights from its database."""

import json
from pathlib import Path

from search._core.published import published
from search._core.trial import Trial
from search._driver.retrain.claim import judge
from search._driver.retrain.plan import TrainingPlan
from search._driver.retrain.time_left import evaluation_s
from search._driver.retrain.weights import SNAPSHOTS, WeightFiles, best_and_last
from search._report.result_files import Results
from search._report.stored_result import RESULT
from search._store.database import SweepDatabase
from trainers._api.messages import Evaluated
from trainers._io.files import write_atomically

_FORMAT = 1
_COMPARED = ("device_name", "precision", "execution", "layers", "decoding", "augmentation", "trainer", "torch")


def measured_time_s(trial: Trial) -> float | None:
    """Returns the time of updates and evaluations, each counted once. This is what the sweep predicted."""
    return trial.train_s and trial.train_s + sum(each["eval_s"] for each in trial.evaluations)


class TrainingResults(Results):
    _plan: TrainingPlan

    def __init__(self, plan: TrainingPlan, database: SweepDatabase, folder: Path) -> None:
        super().__init__(plan, database, folder)
        self._weights = WeightFiles(folder, self._capabilities.weights_suffix)

    def predictions(self) -> dict[str, dict[str, float | None]]:
        """Returns the final metrics for MLflow: the predicted and the measured time, and the best evaluation."""
        [trial] = self._database.trials
        best = best_and_last(trial.evaluations)["best"]
        times = {"predicted_time_s": self._plan.winner.predicted_time_s, "time_s": measured_time_s(trial)}
        return {trial.id: times | {f"best_{key}": best[key] for key in ("images_seen", "map50", "map50_95")}}

    def caveats(self) -> list[str]:
        plan, [trial] = self._plan, self._database.trials
        notes = ['"best" was picked on the validation set, so its mAP is optimistic. The final one was not picked.']
        if growth := plan.winner.growth:
            notes.append(growth.text)
        then, now = plan.winner.trial.conditions, trial.conditions
        others = [f"{key} {then[key]}" for key in _COMPARED if key in then and then[key] != now.get(key)]
        if (cpus := plan.winner.state["sweep"]["cpus_per_gpu"]) != plan.cpus_per_gpu:
            others.append(f"cpus_per_gpu {cpus}")
        if others:
            notes.append(f"The prediction was for other conditions: {', '.join(others)}.")
        if trial.device == "cpu":
            notes.append("The ranks were CPU processes: their timings say nothing about GPUs.")
        return [*notes, *plan.winner.handover.caveats(self._capabilities)]

    def model(self) -> tuple[Path, Path] | None:
        weights = self._weights.named("best")
        return (self._best[0], weights) if self._database.state.get("best") and weights.exists() else None

    def files(self) -> list[Path]:
        """Returns the files to upload. Weights are among them only at the end, so that they never delay a stop."""
        ended = (self._best[0], *map(self._weights.named, ("best", "last")))
        return [self.folder / RESULT, *(path for path in ended if self._database.state.get("best") and path.exists())]

    def keep_scored(self, report: Evaluated) -> None:
        """Saves an evaluation's weights. This must be called before its score is recorded."""
        self._weights.keep(report.images_seen, report.weights, snapshot=report.images_seen in self._plan.snapshots)

    def keep_weights(self, trial_id: str, weights: bytes) -> None:
        """Does nothing, since the final weights were saved with the last evaluation."""

    def reopen(self) -> None:
        self._write_own_recipe()
        super().reopen()

    def conclude(self) -> None:
        [trial] = self._database.trials
        self._write_own_recipe()
        self._database.update_state(status="finished", best=trial.id, reason=None, caveats=self.caveats())
        self.write()

    def write(self) -> None:
        plan, state, trial = self._plan, self._database.state, next(iter(self._database.trials), None)
        self._is_behind = False
        evaluations = trial.evaluations if trial else []
        self._weights.settle(evaluations)
        kept, picked = self._weights.of(evaluations), best_and_last(evaluations)
        snapshots = [
            {"file": f"{SNAPSHOTS}/{path.name}", **each}
            for each in sorted(evaluations, key=lambda each: each["images_seen"])
            if (path := kept.get(int(each["images_seen"]))) and path.parent.name == SNAPSHOTS
        ]
        document = {
            "format": _FORMAT,
            "name": plan.sweep.name,
            "status": trial.status if trial else state["status"],
            "reason": state.get("reason"),
            "caveats": state.get("caveats", []),
            "images": plan.images,
            "recipe_images": plan.workload.images,
            "dataset_growth": vars(growth) | {"text": growth.text} if (growth := plan.winner.growth) else None,
            "snapshot_every": plan.snapshot_every,
            "evaluate_at": plan.evaluations,
            "predicted_eval_s": evaluation_s(plan.winner.trial),
            "time_s": trial and measured_time_s(trial),
            "predicted_time_s": plan.winner.predicted_time_s,
            "claim": vars(claim) if trial and (claim := judge(plan.winner, trial, measured_time_s(trial))) else None,
            "elapsed_s": state.get("elapsed_s"),
            "best": picked.get("best"),
            "last": picked.get("last"),
            "snapshots": snapshots,
            "mlflow": state["mlflow"],
            "trial": trial and published(trial, state),
        }
        write_atomically(self.folder / RESULT, f"{json.dumps(document, indent=2, allow_nan=False)}\n".encode())

    def _write_own_recipe(self) -> None:
        """Writes the sweep's own recipe file, which is right in the user's program whatever has won."""
        self._replace(self._best[0], self._recipe_of(self._plan.winner.handover))
