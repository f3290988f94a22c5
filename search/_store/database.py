"""A sweep's database: one SQLite file that is the source of truth for result.json, MLflow and the search."""

import json
import math
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Unpack, cast

from search._core.state import SweepState
from search._core.trial import Trial
from trainers._api.trainer import Capabilities
from trainers._io.errors import bad_input
from trainers._io.files import is_file

FILE_NAME = "sweep.db"
FORMAT = 1
_SCHEMA = f"""
CREATE TABLE facts (key TEXT PRIMARY KEY, json TEXT NOT NULL);
CREATE TABLE trials (id TEXT PRIMARY KEY, json TEXT NOT NULL);
CREATE TABLE points (
    serial INTEGER PRIMARY KEY,
    trial TEXT NOT NULL,
    key TEXT NOT NULL,
    images_seen INTEGER NOT NULL,
    value REAL,  -- SQLite stores NaN as NULL
    unix_time REAL NOT NULL,
    UNIQUE (trial, key, images_seen)
);
PRAGMA user_version = {FORMAT};
"""
_BUSY_TIMEOUT_S = 60


class Point(NamedTuple):
    """One point of a trial's curve."""

    trial: str
    key: str
    images_seen: int
    value: float
    unix_time: float


class SweepDatabase:
    """Holds a sweep's state, trials and curves. Every change is on disk when its method returns.

    The driver's threads may share one instance. Other processes may open the file to read it, and then see the state
    and the trials as they were at that moment.
    """

    def __init__(self, folder: Path) -> None:
        path = folder / FILE_NAME
        if not is_file(path):
            raise bad_input(folder, None, f"holds no sweep: {FILE_NAME} is missing", "Give a sweep's folder")
        self._lock = threading.RLock()
        self._watchers: list[set[str]] = []
        self._tolerates_write_errors = False
        try:
            self._database = sqlite3.connect(path, _BUSY_TIMEOUT_S, check_same_thread=False)
            [(version,)] = self._database.execute("PRAGMA user_version")
            if version > FORMAT:
                raise bad_input(path, None, f"has format {version}, from a later version", "Upgrade yolosweep")
            self.state = cast(SweepState, dict(self._decoded("facts")))
            trials = [Trial(**fields) for _, fields in self._decoded("trials")]
        except (sqlite3.DatabaseError, ValueError, TypeError) as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                cause = "is locked by another process, such as a suspended sweep"
                raise bad_input(path, None, cause, "Let that process go on or end it, and try again") from error
            remedy = "Restore it from a backup, or start again with --fresh"
            raise bad_input(path, None, f"cannot be read as a sweep's database: {error}", remedy) from error
        self._trials = {trial.id: trial for trial in sorted(trials, key=_number)}

    @classmethod
    def create(
        cls, folder: Path, state: SweepState, trials: Iterable[tuple[Trial, Iterable[Point]]] = ()
    ) -> "SweepDatabase":
        """Creates the database atomically and opens it. The values of `state` must be JSON-serializable."""
        partial = folder / f".{FILE_NAME}.partial"
        partial.unlink(missing_ok=True)
        database = sqlite3.connect(partial)
        try:
            database.executescript(f"PRAGMA journal_mode = MEMORY; BEGIN; {_SCHEMA}")
            _write_state(database, state)
            for trial, points in trials:
                _write_trial(database, trial, points)
            database.commit()
        finally:
            database.close()
        partial.replace(folder / FILE_NAME)
        return cls(folder)

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def tolerate_write_errors(self) -> None:
        """Keeps later changes in memory if the disk refuses them, so that they can still reach MLflow."""
        self._tolerates_write_errors = True

    def update_state(self, **state: Unpack[SweepState]) -> None:
        """Stores these keys. `self.state` becomes a new object, so a reader can detect a change by identity."""
        with self._lock:
            with self._writing():
                _write_state(self._database, state)
            self.state = self.state | state

    @property
    def capabilities(self) -> Capabilities:
        """The capabilities of the trainer that the sweep uses."""
        return Capabilities(**self.state.get("abilities", {}))

    @property
    def trials(self) -> list[Trial]:
        """All trials, in the order of their numbers."""
        with self._lock:
            return list(self._trials.values())

    def trial(self, trial_id: str) -> Trial:
        return self._trials[trial_id]

    def add(self, trial: Trial, points: Iterable[Point] = ()) -> None:
        """Stores a new trial, or replaces the one with its id."""
        with self._lock:
            last = next(reversed(self._trials.values()), trial)
            self._store(trial, points)
            if _number(trial) < _number(last):
                self._trials = {each.id: each for each in sorted(self._trials.values(), key=_number)}

    def update(self, trial_id: str, points: Iterable[Point] = (), **changes: Any) -> Trial:
        """Changes fields of a trial and adds `points`. A point is ignored if its curve already has that image count."""
        with self._lock:
            return self._store(replace(self._trials[trial_id], **changes), points)

    def watch(self) -> set[str]:
        """Returns a set of all trial ids. Whenever a trial changes, its id is added to the set again."""
        with self._lock:
            self._watchers.append(set(self._trials))
            return self._watchers[-1]

    def points(self, trial_id: str) -> list[Point]:
        """Returns a trial's points in the order in which they were recorded, so a later call only adds to the end."""
        with self._lock:
            rows = self._database.execute("SELECT * FROM points WHERE trial = ? ORDER BY serial", [trial_id])
            return [_point(*row) for row in rows]

    def curves(self, trial_id: str, keys: str) -> list[Point]:
        """Returns a trial's points whose key matches the glob `keys`, sorted by key and then by image count."""
        query = "SELECT * FROM points WHERE trial = ? AND key GLOB ? ORDER BY key, images_seen"
        with self._lock:
            return [_point(*row) for row in self._database.execute(query, [trial_id, keys])]

    def _decoded(self, table: str) -> list[tuple[str, Any]]:
        return [(key, json.loads(text)) for key, text in self._database.execute(f"SELECT * FROM {table}").fetchall()]

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with self._database:
                yield
        except sqlite3.OperationalError:
            if not self._tolerates_write_errors:
                raise

    def _store(self, trial: Trial, points: Iterable[Point]) -> Trial:
        try:
            with self._writing():
                _write_trial(self._database, trial, points)
            self._trials[trial.id] = trial
        except KeyboardInterrupt:  # It may have come after the commit, so read back what the file holds.
            for (text,) in self._database.execute("SELECT json FROM trials WHERE id = ?", [trial.id]):
                self._trials[trial.id] = Trial(**json.loads(text))
            raise
        finally:
            for watcher in self._watchers if trial.id in self._trials else ():
                watcher.add(trial.id)
        return trial


def _number(trial: Trial) -> int:
    return int(trial.id[1:])


def _point(_: int, trial: str, key: str, images_seen: int, value: float | None, unix_time: float) -> Point:
    return Point(trial, key, images_seen, math.nan if value is None else value, unix_time)


def _write_state(database: sqlite3.Connection, state: SweepState) -> None:
    rows = [(key, json.dumps(value)) for key, value in state.items()]
    database.executemany("INSERT OR REPLACE INTO facts VALUES (?, ?)", rows)


def _write_trial(database: sqlite3.Connection, trial: Trial, points: Iterable[Point]) -> None:
    query = "INSERT INTO trials VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET json = excluded.json"
    database.execute(query, (trial.id, json.dumps(vars(trial))))
    database.executemany("INSERT OR IGNORE INTO points VALUES (NULL, ?, ?, ?, ?, ?)", points)
