"""Brings a sweep's folder up to date after it was moved or copied, alone or with its MLflow store.

A moved sweep keeps its MLflow runs. A copy gets a new tracking id, and with it MLflow runs of its own.
"""

import json
import sqlite3
import uuid
from contextlib import closing, suppress
from pathlib import Path

from search._core.state import MlflowIds, SweepState
from search._driver.folder_origin import Displacement, FoundStore, displacement, home_of, store_nearby
from search._mlflow.database import holds_run, relocate_artifacts, retag_sweep
from search._mlflow.location import Store, tracking_id
from search._report.stored_result import RESULT, stored_result
from search._store.database import FILE_NAME, SweepDatabase
from search._store.folder import TRAINING, claimed
from trainers._io.errors import InputError, bad_input
from trainers._io.files import write_atomically


def follow_folder(folder: Path) -> None:
    """Updates the databases, result.json files and MLflow store of a sweep and its training after a move or a copy."""
    with closing(SweepDatabase(folder)) as database:
        state = database.state
    if "winner" in state:  # A training goes wherever its sweep goes.
        if (folder.resolve().parent / FILE_NAME).exists():
            follow_folder(folder.resolve().parent)
    elif displacement(folder, state) or _has_lost_its_store(folder, state):
        try:
            with claimed(folder):
                _update_folder(folder.resolve())
        except (OSError, sqlite3.Error) as error:
            cause = f"was moved or copied, and cannot be updated for its new place: {error}"
            raise bad_input(folder, None, cause, "Check that it and its MLflow store may be written") from error


def try_to_follow_folder(folder: Path) -> None:
    """Calls `follow_folder` and ignores failure, so that a folder that is read-only or in use can still be shown."""
    with suppress(InputError, OSError):
        follow_folder(folder)


def own_store(state: SweepState | None) -> str | None:
    """Returns the URI of the MLflow store last logged to, or None for a copy that must leave that store alone."""
    return None if not state or state.get("store_of_original") else state["mlflow"]["tracking_uri"]


def tracking_state(state: SweepState) -> SweepState:
    """Returns the keys that tie a folder to its MLflow runs. A folder keeps them when it is updated from `storage`."""
    return {
        "mlflow": state["mlflow"],
        "store_of_original": state.get("store_of_original"),
        "copied_from": state.get("copied_from"),
        "tracking_id": tracking_id(state),
    }


def find_store(folder: Path, ids: MlflowIds) -> Store:
    """Returns the MLflow store that the sweep in `folder` recorded in `ids`, at its new path if it has moved."""
    recorded = Store(ids["tracking_uri"])
    if found := store_nearby(folder, ids):
        return recorded if found.database == recorded.database else Store.at(found.database)
    if recorded.database and not recorded.database.exists():
        usual = Store.named(None)
        if usual.database and holds_run(usual.database, ids.get("run_id", "")):
            return usual
    return recorded


def _has_lost_its_store(folder: Path, state: SweepState) -> bool:
    """True if the MLflow store is gone from its recorded path and has been found elsewhere."""
    database = Store(state["mlflow"]["tracking_uri"]).database
    return bool(database and not database.exists() and find_store(folder, state["mlflow"]).database != database)


def _update_folder(folder: Path) -> None:
    """Updates the trainings first and the sweep's database last, so that an interrupted update is done again."""
    with closing(SweepDatabase(folder)) as sweep:
        moved = displacement(folder, sweep.state)  # Another command may have done the update meanwhile.
        copy = moved if moved and moved.is_copy else None
        for path in folder.glob(f"{TRAINING}*/{FILE_NAME}"):
            with (
                suppress(InputError),
                closing(SweepDatabase(path.parent)) as training,
            ):  # `train` reports a database that cannot be read.
                training.update_state(**_update_store(folder, path.parent, training.state, copy))
        sweep.update_state(**_update_store(folder, folder, sweep.state, copy) | {"home": home_of(folder)})


def _update_store(sweep_folder: Path, folder: Path, state: SweepState, copy: Displacement | None) -> SweepState:
    """Updates the MLflow store and the result.json of the sweep or training in `folder`. Returns the state to change.

    If the sweep's folder is a `copy`, the changes include a new tracking id.
    """
    old_id = tracking_id(state)
    # The id is deterministic, since an interrupted update may already have written it to the store.
    new_id = uuid.uuid5(uuid.NAMESPACE_URL, json.dumps([old_id, home_of(folder)])).hex
    changes: SweepState = {"tracking_id": new_id, "copied_from": old_id} if copy else {}
    ids = state["mlflow"]
    if not (recorded := Store(ids["tracking_uri"]).database):
        return changes
    database = find_store(sweep_folder, ids).database or recorded
    if database != recorded:
        relocate_artifacts(database)
        changes["mlflow"] = ids | {"tracking_uri": Store.at(database).uri}
        _update_result(folder, changes["mlflow"]["tracking_uri"])
    if copy and (found := store_nearby(sweep_folder, ids)) and _was_copied_along(found, sweep_folder, copy.former):
        retag_sweep(database, old_id, new_id)
        changes["store_of_original"] = False
    elif copy:
        # The sweeps of one project share its store. A copy that has left the project leaves the store too.
        project = database.parent.parent if database.parent.name == "mlruns" else database.parent
        changes["store_of_original"] = not sweep_folder.is_relative_to(project.resolve())
    return changes


def _was_copied_along(store: FoundStore, folder: Path, former: Path) -> bool:
    """True if the store was copied together with `folder`. The sweep's runs in it then belong to the copy."""
    if store.former(folder) != former or not store.database.resolve().is_relative_to(store.new_root):
        return False
    # With the same paths on another machine, a store on another file system may be one that both machines mount.
    return store.old_root != store.new_root or store.database.stat().st_dev == folder.stat().st_dev


def _update_result(folder: Path, tracking_uri: str) -> None:
    try:
        with stored_result(folder) as result:
            result["mlflow"]["tracking_uri"] = tracking_uri
    except InputError:  # The next run writes it anew.
        return
    write_atomically(folder / RESULT, f"{json.dumps(result, indent=2)}\n".encode())
