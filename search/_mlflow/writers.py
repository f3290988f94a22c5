"""Writes a database to MLflow runs: a parent with a child per trial for a sweep, and a single run for a training."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Run
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from search._core.state import SweepState
from search._core.trial import Trial
from search._mlflow import labels, links, texts
from search._mlflow.location import Store, tracking_id
from search._mlflow.runs import TrackedRun, milliseconds, runs_of_sweep
from search._mlflow.view import saved_view
from search._store.database import SweepDatabase
from search._store.metrics import ACCURACIES, curve_of, metric_of

Summaries = Mapping[str, Mapping[str, float | None]]
"""Final metrics, by trial id and then by name."""

_RUN_STATUS = {
    "running": "RUNNING",
    "finished": "FINISHED",
    "pruned": "FINISHED",
    "profiled": "FINISHED",
    "interrupted": "KILLED",
    "stopped": "KILLED",
}


class RunWriter(ABC):
    """Sends MLflow what it lacks. All that this remembers can be read from MLflow again, as it is after a failure."""

    def __init__(self, store: Store, database: SweepDatabase, connect: Callable[[], tuple[MlflowClient, str]]) -> None:
        """`connect` returns a client and the id of the sweep's experiment."""
        self._store, self._database, self._connect = store, database, connect
        self._changed_trials = database.watch()
        self._runs: dict[str | None, TrackedRun] = {}
        """The runs by trial id, with a sweep's parent run under None. It is empty until they have been read."""

    @abstractmethod
    def copy(self) -> None:
        """Sends what has changed in the database since the last call."""

    @abstractmethod
    def close(self, artifacts: Sequence[Path]) -> None:
        """Sends the last changes, and uploads the `artifacts` to the top-level run."""

    @abstractmethod
    def _scored(self, summaries: Summaries) -> tuple[Trial, int, dict[str, float]]:
        """Returns the trial that made the model's weights, the images that it had seen by then, and their scores."""

    def forget(self) -> None:
        """Makes the next call read the runs from MLflow again."""
        self._runs = {}

    def conclude(self, summaries: Summaries, model: tuple[Path, Path] | None) -> None:
        """Sends the final metrics, and logs the winner's cfg and weights as a `model`."""
        self.forget()  # MLflow may have carried out a call after it timed out here.
        self.copy()
        database = self._database
        for trial in database.trials:
            # The scores are sent again: MLflow may hold those of an attempt that was lost with the head node.
            keys = (*ACCURACIES, "noise_scale", "test_map50", "test_map50_95")
            values = {**summaries[trial.id], **{key: getattr(trial, key) for key in keys}}
            values |= {metric_of(curve_of(name)): value for name, value in trial.metrics.items()}
            self._runs[trial.id].send_summaries(values, trial.images_seen, time.time())
            # With these on the parent run, sweeps can be ranked. A training has no parent run.
            if None in self._runs and trial.id == database.state.get("best"):
                self._runs[None].send_summaries(values | {"images_per_s": trial.images_per_s}, 0, time.time())
        if verdict := database.state.get("verdict"):
            self._runs[None].send_summaries(labels.verdict_metrics(verdict), 0, time.time())
        ids = database.state["mlflow"].copy()
        ids.pop("model_uri", None)
        if model:
            from search._mlflow.model import log_winner  # It takes seconds to import.

            run = self._runs[database.state["best"]].id
            ids["model_uri"] = log_winner(self._client, run, *model, database.state["classes"])
            if ids["model_uri"].startswith("models:/"):  # In MLflow 2, a model is only files.
                self._describe_model(ids["model_uri"].removeprefix("models:/"), *self._scored(summaries))
        database.update_state(mlflow=ids)

    def _describe_model(self, model_id: str, trial: Trial, images_seen: int, scores: Mapping[str, float]) -> None:
        state = self._database.state
        description = texts.model_description(state, trial, images_seen)
        tags = texts.unless_edited({texts.DESCRIPTION_TAG: description}, self._client.get_logged_model(model_id).tags)
        self._client.set_logged_model_tags(model_id, tags | {"trial_id": trial.id, "sweep_id": tracking_id(state)})
        for each in _datasets(state):
            self._runs[trial.id].send_model_scores(model_id, scores, images_seen, each.dataset)

    def _find_runs(self) -> dict[str | None, list[Run]]:
        self._client, self._experiment = self._connect()
        return runs_of_sweep(self._client, self._experiment, tracking_id(self._database.state))

    def _record_ids(self, run: TrackedRun) -> None:
        recorded, uri = self._database.state["mlflow"], self._store.public_uri
        if recorded.get("run_id") != run.id or recorded["tracking_uri"] != uri:
            self._database.update_state(
                mlflow={"tracking_uri": uri, "experiment_id": self._experiment, "run_id": run.id}
            )

    def _keep_one(self, runs: list[Run], started_at: float, recorded_id: str | None) -> TrackedRun | None:
        """Returns the run that began at `started_at`, if there is one, and deletes the other `runs`."""
        kept = None
        for run in sorted(runs, key=lambda run: (run.info.run_id != recorded_id, -len(run.data.metrics))):
            if run.info.start_time == milliseconds(started_at) and kept is None:
                kept = TrackedRun(self._client, run)
                continue
            # This run is a duplicate from a repeated request, or its trial was lost before it reached the storage.
            self._client.set_terminated(run.info.run_id, "KILLED")
            self._client.delete_run(run.info.run_id)
        return kept

    def _create(self, name: str, started_at: float, tags: dict[str, str]) -> TrackedRun:
        return TrackedRun(self._client, self._client.create_run(self._experiment, milliseconds(started_at), tags, name))

    def _create_trial(self, trial: Trial, tags: dict[str, str]) -> TrackedRun:
        named = texts.of_trial(self._database.state, trial, {})
        return self._create(named[texts.NAME_TAG], trial.started_at, tags | named)

    def _copy_trial(self, trial: Trial, tags: dict[str, str]) -> None:
        """Updates a trial's run. Its points are read after `trial` was, so a run never ends with points missing."""
        database = self._database
        if trial.id not in self._runs:
            self._runs[trial.id] = self._create_trial(trial, tags)
        run, status = self._runs[trial.id], _RUN_STATUS.get(trial.status, "FAILED")
        if trial.mlflow_run_id != run.id:
            database.update(trial.id, mlflow_run_id=run.id)
        is_complete = trial.ended_at and run.has_ended(status, trial.ended_at)
        # A run that has the rate's curve under the param's name lacks it under its own.
        points = [] if is_complete and not run.has_metric("learning_rate") else database.points(trial.id)
        points = [point._replace(key=metric_of(point.key)) for point in points]
        tags = tags | texts.of_trial(database.state, trial, run.tags)
        run.send(labels.trial_params(database.state, trial), tags, points)
        run.send_inputs(_datasets(database.state))
        run.set_status(status, trial.ended_at)


class SweepWriter(RunWriter):
    _sent_state: SweepState | None = None
    _sent_view: tuple[str, str] | None = None

    def copy(self) -> None:
        database = self._database
        if not self._runs:
            self._read_runs()
        parent = self._runs[None]
        if self._sent_state is not (state := database.state):
            parent.send(labels.sweep_params(state), labels.sweep_tags(state, database.trial))
            parent.send_inputs(_datasets(state))
            if state["status"] == "running":
                parent.set_status("RUNNING", None)
            self._sent_state = state
        if self._sent_view != (view := saved_view(state, database.trials, parent.id)):
            self._save_view(*view)
            self._sent_view = view
        # Trials that change during the loop wait for the next call, so that it ends however fast they change.
        for trial_id in sorted(self._changed_trials.copy(), key=lambda name: (len(name), name)):
            self._changed_trials.discard(trial_id)
            trial, run = database.trial(trial_id), self._runs.get(trial_id)
            if run and "best" in run.tags and trial_id != database.state.get("best"):
                self._remove_files(run.id, self._winners_files())
            self._copy_trial(trial, labels.trial_tags(database.state, trial) | {"mlflow.parentRunId": parent.id})

    def close(self, artifacts: Sequence[Path]) -> None:
        self.copy()
        parent = self._runs[None]
        try:
            for path in artifacts:
                self._client.log_artifact(parent.id, str(path))
            self._remove_files(parent.id, self._database.state.get("stale_files", []))
            if best := self._database.state.get("best"):
                for path in artifacts:
                    if path.name in self._winners_files():
                        self._client.log_artifact(self._runs[best].id, str(path))
        finally:
            parent.set_status(_RUN_STATUS[self._database.state["status"]], time.time())

    def _scored(self, summaries: Summaries) -> tuple[Trial, int, dict[str, float]]:
        state = self._database.state
        trial = self._database.trial(state.get("best_weights_of") or state["best"] or "")
        return trial, trial.images_seen, {key: x for key in ACCURACIES if (x := getattr(trial, key)) is not None}

    def _save_view(self, key: str, value: str) -> None:
        try:
            self._client.set_experiment_tag(self._experiment, key, value)
        except MlflowException as error:
            # A server may limit who tags an experiment, or a tag's length. The runs must still reach it.
            if error.error_code not in ("PERMISSION_DENIED", "INVALID_PARAMETER_VALUE"):
                raise

    def _winners_files(self) -> tuple[str, str]:
        capabilities = self._database.capabilities
        return capabilities.recipe_file, capabilities.weights_file

    def _remove_files(self, run_id: str, names: Collection[str]) -> None:
        if not names:
            return
        repository = get_artifact_repository(self._client.get_run(run_id).info.artifact_uri, self._store.uri)
        for name in set(names).intersection(each.path for each in self._client.list_artifacts(run_id)):
            # Some stores delete nothing, or let only their administrators. result.json no longer names the file.
            with suppress(MlflowException, NotImplementedError):
                repository.delete_artifacts(name)

    def _read_runs(self) -> None:
        database, state = self._database, self._database.state
        found = self._find_runs()
        parent = self._keep_one(found.pop(None, []), state["started_at"], state["mlflow"].get("run_id"))
        tags = labels.sweep_tags(state, database.trial)
        runs: dict[str | None, TrackedRun] = {
            None: parent or self._create(state["sweep"]["name"], state["started_at"], tags)
        }
        for trial in database.trials:
            if run := self._keep_one(found.pop(trial.id, []), trial.started_at, trial.mlflow_run_id):
                runs[trial.id] = run
            self._changed_trials.add(trial.id)
        for orphans in found.values():
            self._keep_one(orphans, 0, None)
        self._record_ids(runs[None])
        ids, url = database.state["mlflow"], links.compare_url(self._store, self._experiment, runs[None].id)
        if ids.get("compare_url") != url:
            database.update_state(mlflow=ids | {"compare_url": url})
        self._runs, self._sent_state, self._sent_view = runs, None, None


class TrainingWriter(RunWriter):
    """Logs to the sweep's experiment under the training's own `sweep_id`, so that `SweepWriter` ignores the run."""

    def copy(self) -> None:
        database = self._database
        if database.trials and not self._runs:
            self._read_run()
        if self._runs and self._changed_trials:
            trial = database.trial(self._changed_trials.pop())
            self._copy_trial(trial, labels.training_tags(database.state, trial))

    def close(self, artifacts: Sequence[Path]) -> None:
        self.copy()
        for run in self._runs.values():
            for path in artifacts:
                self._client.log_artifact(run.id, str(path))

    def _scored(self, summaries: Summaries) -> tuple[Trial, int, dict[str, float]]:
        [trial] = self._database.trials
        images_seen = summaries[trial.id]["best_images_seen"]
        best = next(each for each in trial.evaluations if each["images_seen"] == images_seen)
        return trial, int(best["images_seen"]), {key: best[key] for key in ACCURACIES if key in best}

    def _read_run(self) -> None:
        [trial] = self._database.trials
        run = self._keep_one(self._find_runs()[trial.id], trial.started_at, trial.mlflow_run_id)
        tags = labels.training_tags(self._database.state, trial)
        run = run or self._create_trial(trial, tags)
        self._record_ids(run)
        self._changed_trials.add(trial.id)
        self._runs = {trial.id: run}


def _datasets(state: SweepState) -> list[DatasetInput]:
    if not state["dataset"]:
        return []
    name, digest = Path(state["sweep"]["data"]).name, state["fingerprints"]["dataset_sha256"][:32]
    source, profile = json.dumps({"uri": state["sweep"]["data"]}), json.dumps(state["dataset"])
    dataset = Dataset(name, digest, "local", source, profile=profile)
    return [DatasetInput(dataset, [InputTag("mlflow.data.context", "train")])]
