"""Copies the sweep record to MLflow: a parent run for the sweep, and a child for each trial."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from time import time

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag

from search._mlflow.location import Store
from search._record import Record
from search._trial import Trial
from trainers._errors import bad_input

_INTERVAL_S = 3
_RUN_STATUS = {"finished": "FINISHED", "pruned": "FINISHED", "interrupted": "KILLED"}
_PARAMS = ("device", "gpus", "global_batch", "subdivisions", "learning_rate", "lr_factor", "seed")


def open_experiment(store: Store, name: str) -> tuple[MlflowClient, str]:
    """The client and the id of the experiment called `name`. Creates a missing store or experiment."""
    remedy = "Set tracking_uri or MLFLOW_TRACKING_URI to sqlite:///PATH or to a running MLflow server"
    try:
        artifacts = None
        if store.database:
            store.database.parent.mkdir(parents=True, exist_ok=True)
            # Otherwise MLflow would put them under the working directory, wherever the database is.
            artifacts = (store.database.parent / "artifacts").as_uri()
        client = MlflowClient(store.uri)
        experiment = client.get_experiment_by_name(name)
        if experiment is None:
            return client, client.create_experiment(name, artifacts)
    except Exception as error:  # Each kind of store has errors of its own.
        cause = f"the MLflow store cannot be opened: {store.without_secrets(error)}"
        raise bad_input(store.public_uri, None, cause, remedy) from None
    if experiment.lifecycle_stage != "active":
        remedy = f"Give the sweep another name, or run `mlflow experiments restore -x {experiment.experiment_id}`"
        raise bad_input(store.public_uri, None, f"the experiment '{name}' was deleted", remedy)
    return client, experiment.experiment_id


class Mirror:
    """A failure of MLflow never stops a sweep: what was not copied is tried again."""

    def __init__(self, client: MlflowClient, store: Store, record: Record, warn: Callable[[str], None]) -> None:
        self._client, self._store, self._record, self._warn = client, store, record, warn
        self._experiment = record.facts["mlflow"]["experiment_id"]
        self._copied_params = False
        self._sent: dict[str, int] = defaultdict(int)
        self._copied: dict[str, tuple[str, dict[str, str]]] = {}
        self._warned = False

    @contextmanager
    def following(self) -> Iterator[None]:
        """Copies in the background, so that a slow store stalls no trial."""
        stop = threading.Event()

        def follow() -> None:
            while not stop.wait(_INTERVAL_S):
                self._attempt(self._copy)

        self._attempt(self._copy)
        thread = threading.Thread(target=follow, name="mlflow", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()

    def catch_up(self) -> None:
        self._attempt(self._copy)

    def close(self, summaries: Mapping[str, Mapping[str, float | None]], artifacts: Sequence[Path]) -> bool:
        """Ends the parent run, and says whether MLflow has everything. `summaries` are metrics by trial."""
        self._warned = False
        return self._attempt(lambda: self._close(summaries, artifacts))

    def _attempt(self, action: Callable[[], None]) -> bool:
        try:
            action()
        except Exception as error:
            if not self._warned:
                self._warn(f"MLflow is behind the sweep record: {self._store.without_secrets(error)}")
            self._warned = True
            return False
        return True

    def _copy(self) -> None:
        record = self._record
        parent = self._parent_run()
        # Trials are read before their points, so that no run ends before its curves are whole.
        trials = record.trials
        for trial in record.trials:
            if trial.mlflow_run_id is None:
                self._create_run(trial, parent)
        for trial in trials:
            points = record.points(trial.id)[self._sent[trial.id] :]
            # Recorded times make a repeat of this call harmless: MLflow drops identical rows.
            metrics = [Metric(point.key, point.value, _ms(point.unix_time), point.images_seen) for point in points]
            self._client.log_batch(self._run_of(trial.id), metrics)
            self._sent[trial.id] += len(points)
            if self._copied.get(trial.id) != (trial.status, trial.environment):
                self._describe(trial)
                self._copied[trial.id] = trial.status, trial.environment

    def _parent_run(self) -> str:
        facts = self._record.facts
        if "run_id" not in facts["mlflow"]:
            tags = {
                "role": "sweep",
                "sweep_id": facts["sweep_id"],
                **facts["versions"],
                **facts["fingerprints"],
            }
            run = self._client.create_run(self._experiment, _ms(facts["started_at"]), tags, facts["sweep"]["name"])
            self._record.set_facts(mlflow=facts["mlflow"] | {"run_id": run.info.run_id})
            facts = self._record.facts
        if not self._copied_params:
            self._client.log_batch(facts["mlflow"]["run_id"], params=list(_flattened(facts["sweep"])))
            self._copied_params = True
        return str(facts["mlflow"]["run_id"])

    def _create_run(self, trial: Trial, parent: str) -> None:
        facts = self._record.facts
        tags = {
            "mlflow.parentRunId": parent,
            "sweep_id": facts["sweep_id"],
            "trial_id": trial.id,
            "role": trial.role,
        }
        name = f"{trial.id} {trial.role}"
        run = self._client.create_run(self._experiment, _ms(trial.started_at), tags | facts["versions"], name)
        self._record.update(trial.id, mlflow_run_id=run.info.run_id)

    def _describe(self, trial: Trial) -> None:
        run = self._run_of(trial.id)
        params = {key: getattr(trial, key) for key in _PARAMS} | {"micro_batch": trial.layout.micro_batch}
        tags = {"status": trial.status, **trial.environment}
        if trial.reason:
            tags["reason"] = trial.reason[-5000:]
        self._client.log_batch(run, params=list(_flattened(params)), tags=[RunTag(*tag) for tag in tags.items()])
        if trial.ended_at:
            self._client.set_terminated(run, _RUN_STATUS.get(trial.status, "FAILED"), _ms(trial.ended_at))

    def _close(self, summaries: Mapping[str, Mapping[str, float | None]], artifacts: Sequence[Path]) -> None:
        self._copy()
        record, parent = self._record, self._parent_run()
        facts = record.facts
        for trial in record.trials:
            values = {key: value for key, value in summaries[trial.id].items() if value is not None}
            self._client.log_batch(self._run_of(trial.id), _metrics(values, trial))
        tags = {"status": facts["status"], "mlflow.note.content": facts["reason"]}
        if best := facts.get("best"):
            tags |= {"best": best, **record.trial(best).environment}
            self._client.set_tag(self._run_of(best), "best", "true")
        self._client.log_batch(parent, tags=[RunTag(key, value[:5000]) for key, value in tags.items()])
        try:
            for path in artifacts:
                self._client.log_artifact(parent, str(path))
        finally:
            self._client.set_terminated(parent, _RUN_STATUS[facts["status"]])

    def _run_of(self, trial_id: str) -> str:
        return str(self._record.trial(trial_id).mlflow_run_id)


def _metrics(values: Mapping[str, float], trial: Trial) -> list[Metric]:
    return [Metric(key, value, _ms(trial.ended_at or time()), trial.images_seen) for key, value in values.items()]


def _flattened(values: Mapping[str, object], prefix: str = "") -> Iterator[Param]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value is not None:
            yield Param(prefix + key, str(value))


def _ms(unix_time: float) -> int:
    return round(unix_time * 1000)
