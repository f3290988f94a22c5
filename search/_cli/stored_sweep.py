"""Reads a sweep's folder, for the commands that steer or show it."""

from contextlib import closing
from pathlib import Path

from search._core.state import SweepState
from search._core.trial import Trial
from search._store.database import FILE_NAME, SweepDatabase
from trainers._io.errors import bad_input
from trainers._io.files import is_file


def read_stored_sweep(folder: Path) -> tuple[SweepState, list[Trial]]:
    if not is_file(folder / FILE_NAME):
        raise bad_input(
            folder, None, "holds no sweep", "Give the folder that `yolosweep run` made, such as sweeps/NAME"
        )
    with closing(SweepDatabase(folder)) as database:
        if "winner" in database.state:
            raise bad_input(folder, None, "holds a training, and not a sweep", "Give the sweep's folder, above it")
        return database.state, database.trials
