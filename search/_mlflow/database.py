"""Reads and edits MLflow's SQLite file where MLflow has no API for it. Importing this does not import MLflow."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from urllib.parse import unquote

from trainers._io.files import is_file, is_folder

EXPERIMENT_TAG = ("mlflow.experimentKind", "custom_model_development")
"""Every experiment that we create has this tag. A link to the experiment then opens the pages for training runs."""

_BUSY_TIMEOUT_S = 60
_FILLED_BY_MIGRATIONS = {"alembic_version", "workspaces"}
_ARTIFACT_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def identity_of(database: Path | None) -> int | None:
    """Returns the file's inode number, which changes when the file is replaced, or None if there is no file."""
    with suppress(OSError):
        return database.stat().st_ino if database else None
    return None


def is_unmade(database: Path) -> bool:
    """True if the file is missing, or if its creation was cut off.

    MLflow adds its default experiment as soon as the schema is complete, so a store without any row has lost nothing.
    """
    if not database.exists():
        return True
    with suppress(sqlite3.Error), _connected(database) as connection:
        tables = _tables(connection) - _FILLED_BY_MIGRATIONS
        is_mlflows = not tables or any(name.endswith("experiments") for name in tables)
        quoted = (name.replace('"', '""') for name in tables)
        return is_mlflows and not any(connection.execute(f'SELECT 1 FROM "{name}"').fetchone() for name in quoted)
    return False


def holds_run(database: Path, run_id: str) -> bool:
    if is_file(database):
        with suppress(sqlite3.Error), _connected(database) as connection:
            return connection.execute("SELECT 1 FROM runs WHERE run_uuid = ?", [run_id]).fetchone() is not None
    return False


def retag_sweep(database: Path, old_id: str, new_id: str) -> None:
    """Changes the sweep id in the tags of a sweep's runs, and of the training run that refers to it."""
    with _connected(database) as connection:
        query = "UPDATE tags SET value = ? WHERE key IN ('sweep_id', 'trained_sweep_id') AND value = ?"
        connection.execute(query, [new_id, old_id])


def relocate_artifacts(database: Path) -> None:
    """Points our experiments at the `artifacts` folder beside the store, if the store was moved or copied.

    MLflow keeps the absolute location of every experiment's, run's and model's artifacts.
    """
    here = database.absolute().with_name("artifacts")
    with _connected(database) as connection:
        tables = _tables(connection)
        if not {"experiments", "experiment_tags", "runs"} <= tables:
            return  # MLflow will say what is wrong with this file.
        query = (
            "SELECT DISTINCT artifact_location FROM experiments JOIN experiment_tags USING (experiment_id) "
            "WHERE key = ? AND value = ? AND artifact_location GLOB 'file:///*artifacts'"
        )
        for (location,) in connection.execute(query, EXPERIMENT_TAG).fetchall():
            if _was_beside_the_store(connection, location, database):
                for table, column in _ARTIFACT_COLUMNS:
                    if table in tables:
                        connection.execute(
                            f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                            f"WHERE instr({column} || '/', :old || '/') = 1",
                            {"old": location, "new": here.as_uri()},
                        )


def _was_beside_the_store(connection: sqlite3.Connection, location: str, database: Path) -> bool:
    """True if `location` is where the store used to be. False for a folder that the user chose, or left behind."""
    old, here = Path(unquote(location.removeprefix("file://"))), database.with_name("artifacts")
    if old.name != here.name or old.parent.resolve() == here.parent.resolve():
        return False
    if is_file(old.with_name(database.name)) or not is_folder(old.parent):
        return True
    runs = connection.execute("SELECT run_uuid FROM runs WHERE instr(artifact_uri, ? || '/') = 1", [location])
    return any(is_folder(here / run_id) for (run_id,) in runs.fetchall())


def _tables(connection: sqlite3.Connection) -> set[str]:
    return {name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")}


@contextmanager
def _connected(database: Path) -> Iterator[sqlite3.Connection]:
    """Opens an existing SQLite file, never creating it, and commits when the context ends."""
    address = f"{database.absolute().as_uri()}?mode=rw"
    with closing(sqlite3.connect(address, _BUSY_TIMEOUT_S, uri=True)) as connection, connection:
        yield connection
