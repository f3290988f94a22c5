"""Opens an MLflow experiment, and creates it or its SQLite store if need be."""

import glob
import os
import uuid
from pathlib import Path
from typing import Any

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from sqlalchemy import Engine, event

from search._mlflow.database import EXPERIMENT_TAG, is_unmade, relocate_artifacts
from search._mlflow.location import Store
from trainers._io.errors import bad_input


def open_experiment(store: Store, name: str) -> tuple[MlflowClient, str]:
    """Returns a client and the id of the experiment called `name`. Creates a missing store or experiment."""
    if not name.strip():
        raise bad_input("--experiment", None, "is empty", "Give a name")
    remedy = "Set tracking_uri or MLFLOW_TRACKING_URI to sqlite:///PATH or to a running MLflow server"
    try:
        if store.database:
            if is_unmade(store.database):
                _create_database(store.database.resolve())
            relocate_artifacts(store.database)
            _disconnect(store)
        client = MlflowClient(store.uri)
        if (experiment := client.get_experiment_by_name(name)) is None:
            try:
                return client, client.create_experiment(name, store.artifacts, dict([EXPERIMENT_TAG]))
            except MlflowException:
                if (experiment := client.get_experiment_by_name(name)) is None:  # Another process may have created it.
                    raise
    except Exception as error:  # Each kind of store has errors of its own.
        cause = f"the MLflow store cannot be opened: {store.without_secrets(error)}"
        raise bad_input(store.public_uri, None, cause, remedy) from None
    if experiment.lifecycle_stage != "active":
        restore = store.mlflow_command("experiments", "restore", "-x", experiment.experiment_id)
        cause = f"the experiment '{name}' was deleted"
        raise bad_input(store.public_uri, None, cause, f"Choose another name, or run {restore}")
    return client, experiment.experiment_id


def _create_database(database: Path) -> None:
    """Creates MLflow's SQLite file atomically.

    MLflow builds its schema in many transactions, and cannot finish one that was interrupted or is built twice at
    once. So one process at a time builds it under another name, and renames it when it is complete.
    """
    database.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(database.with_name(f".{database.name}.lock")):
        if not is_unmade(database):
            return
        for leftover in database.parent.glob(f".{glob.escape(database.name)}.*.partial*"):
            leftover.unlink()
        # MLflow remembers the addresses that it has opened, so each attempt needs a new one.
        partial = database.with_name(f".{database.name}.{uuid.uuid4().hex}.partial")
        event.listen(Engine, "connect", _skip_syncs)
        try:
            MlflowClient(Store.at(partial).uri).search_experiments()
            _disconnect(Store.at(partial))
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            for suffix in ("-journal", "-wal", "-shm"):  # SQLite would apply an old file's journal to the new file.
                Path(f"{database}{suffix}").unlink(missing_ok=True)
            partial.replace(database)
        finally:
            event.remove(Engine, "connect", _skip_syncs)
            partial.unlink(missing_ok=True)


def _skip_syncs(connection: Any, _: object) -> None:
    """Stops SQLite from waiting for the disk after each of the schema's hundreds of transactions."""
    connection.execute("PRAGMA synchronous = OFF")


def _disconnect(store: Store) -> None:
    """Closes the connections that MLflow keeps open, which would go on using a file that has been removed."""
    if engine := SqlAlchemyStore._engine_map.get(store.uri):
        engine.dispose()
