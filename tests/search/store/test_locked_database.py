"""A database that another process has locked is not mistaken for a damaged one."""

import sqlite3
from contextlib import closing

import pytest

from search._store import database
from trainers._io.errors import InputError


def test_a_locked_database_is_not_called_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "_BUSY_TIMEOUT_S", 0)
    database.SweepDatabase.create(tmp_path, {}).close()
    with closing(sqlite3.connect(tmp_path / "sweep.db")) as writer:
        writer.execute("BEGIN EXCLUSIVE")
        with pytest.raises(InputError, match="locked by another process") as caught:
            database.SweepDatabase(tmp_path)
    assert "--fresh" not in str(caught.value)
