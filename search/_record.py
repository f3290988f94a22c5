"""The sweep record: one SQLite file that is the source of truth for result.json, MLflow and the search."""

import json
import math
import sqlite3
import threading
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from search._trial import Trial

FILE_NAME = "sweep.db"
_FORMAT = 1
_SCHEMA = f"""
BEGIN;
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
PRAGMA user_version = {_FORMAT};
COMMIT;
"""


class Point(NamedTuple):
    """One point of a trial's curve."""

    trial: str
    key: str
    images_seen: int
    value: float
    unix_time: float


class Record:
    """Every change is on disk when its method returns. The driver's threads may share one."""

    def __init__(self, folder: Path, facts: Mapping[str, Any]) -> None:
        """Starts a new record. `facts` describes the sweep as a whole, in values that JSON can hold."""
        self._database = sqlite3.connect(folder / FILE_NAME, check_same_thread=False)
        self._database.executescript(_SCHEMA)
        self._lock = threading.RLock()
        self._trials: dict[str, Trial] = {}
        self.facts: dict[str, Any] = {}
        self.set_facts(**facts)

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def set_facts(self, **facts: Any) -> None:
        with self._lock, self._database:
            rows = [(key, json.dumps(value)) for key, value in facts.items()]
            self._database.executemany("INSERT OR REPLACE INTO facts VALUES (?, ?)", rows)
            self.facts |= facts

    @property
    def trials(self) -> list[Trial]:
        """In the order of their numbers."""
        with self._lock:
            return sorted(self._trials.values(), key=lambda trial: int(trial.id[1:]))

    def trial(self, trial_id: str) -> Trial:
        return self._trials[trial_id]

    def add(self, trial: Trial) -> None:
        self._store(trial, ())

    def update(self, trial_id: str, points: Iterable[Point] = (), **changes: Any) -> Trial:
        """A curve keeps its first point at each step."""
        with self._lock:
            return self._store(replace(self._trials[trial_id], **changes), points)

    def points_after(self, serial: int) -> list[tuple[int, Point]]:
        """In the order in which they were recorded, each with its serial number. Those start at 1."""
        with self._lock:
            rows = self._database.execute("SELECT * FROM points WHERE serial > ? ORDER BY serial", [serial])
            return [
                (number, Point(trial, key, step, math.nan if value is None else value, when))
                for number, trial, key, step, value, when in rows
            ]

    def _store(self, trial: Trial, points: Iterable[Point]) -> Trial:
        with self._lock, self._database:
            row = (trial.id, json.dumps(asdict(trial)))
            self._database.execute(
                "INSERT INTO trials VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET json = excluded.json", row
            )
            self._database.executemany("INSERT OR IGNORE INTO points VALUES (NULL, ?, ?, ?, ?, ?)", points)
            self._trials[trial.id] = trial
        return trial
