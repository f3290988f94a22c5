"""Stores an imported Darknet log as a run."""

import time
from contextlib import suppress

from mlflow.entities import Metric, Param

from search._core.errors import SweepError
from search._mlflow.experiment import open_experiment
from search._mlflow.location import Store
from search._store.metrics import metric_of
from trainers._darknet.log_import.curves import PastRun

_PARAMS = ("device", "gpus", "global_batch", "subdivisions", "micro_batch", "learning_rate")
_RUN_STATUS = {"interrupted": "KILLED", "diverged": "FAILED", "oom": "FAILED"}


def store_past_run(store: Store, experiment: str, name: str, run: PastRun) -> tuple[str, str]:
    """Logs `run`, and returns the ids of its experiment and MLflow run. After a failure, the run is deleted."""
    client, experiment_id = open_experiment(store, experiment)
    # A log has no timestamps. The run ends now and lasts as long as it trained, so that relative times are right.
    end = round(time.time() * 1000)
    start = now = max(0, end - round((run.latest("train_s") or 0) * 1000))
    metrics = []
    for moment in run.moments:
        now = min(end, max(now, start + round(moment.values.get("train_s", 0) * 1000)))
        metrics += [Metric(metric_of(key), value, now, moment.images_seen) for key, value in moment.values.items()]
    params = [Param(key, str(value)) for key in _PARAMS if (value := getattr(run, key)) is not None]
    tags = {"role": "imported", "trainer": "darknet", "fork": run.fork, "status": run.status or "unknown"}
    run_id = None
    try:
        run_id = client.create_run(experiment_id, start, tags, name).info.run_id
        client.log_batch(run_id, metrics, params)
        client.set_terminated(run_id, _RUN_STATUS.get(run.status or "", "FINISHED"), end)
    except BaseException as error:  # Each kind of store has errors of its own.
        if run_id:
            with suppress(Exception):
                client.delete_run(run_id)
        if isinstance(error, Exception):
            raise SweepError(f"MLflow did not take the run: {store.without_secrets(error)}") from None
        raise
    return experiment_id, run_id
