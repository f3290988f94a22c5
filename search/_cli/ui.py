"""`yolosweep ui` serves the MLflow UI for a sweep's store, or prints the address of its tracking server."""

import ipaddress
import os
import secrets
import socket
import sqlite3
import sys
import tempfile
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from search._core.signals import raise_on_signals
from search._core.state import MlflowIds
from search._driver.relocation import find_store, try_to_follow_folder
from search._mlflow import links, view
from search._mlflow.database import is_unmade, relocate_artifacts
from search._mlflow.location import Store
from search._mlflow.login import USER
from search._mlflow.ui import serve
from search._report.stored_result import stored_result
from search._store.database import SweepDatabase
from trainers._io.errors import InputError, bad_input
from trainers._io.files import cache_folder

_PASSWORD, _SHORTEST_PASSWORD = "YOLOSWEEP_UI_PASSWORD", 12


def main(folder: Path | None, port: int, host: str | None) -> None:
    store, page, layouts = Store.named(None), links.experiments_page(), dict[str, dict[str, Any]]()
    if folder:
        try_to_follow_folder(folder)
        store, ids = _store_of(folder)
        page, layouts = _view_of(folder, ids)
    if store.is_server:
        if host is not None:
            cause = f"has no effect, since the runs are on the tracking server {store.public_uri}"
            raise bad_input("--host", None, cause, "Leave it out, and share the address that is printed")
        print(f"Open {store.public_uri.rstrip('/')}/{page}")
        return
    if store.database and is_unmade(store.database):
        remedy = "Run a sweep first, or give the folder of one: yolosweep ui DIR"
        raise bad_input(store.database, None, "there is no MLflow store here", remedy)
    if store.database:
        with suppress(sqlite3.Error):  # A read-only store can still show its runs.
            relocate_artifacts(store.database)
    address = links.LOOPBACK if host is None else host
    with ExitStack() as stack, suppress(KeyboardInterrupt):
        password, login = (None, "") if host is None else _login(stack)
        listener = stack.enter_context(_listen(address, port))
        text = f"Open http://{public_name(address)}:{listener.getsockname()[1]}/{page}\n{login}Ctrl-C stops the server."
        raise_on_signals()  # So that a scheduler's SIGTERM removes the password's file too.
        serve(store, listener, password, layouts, lambda: print(text, flush=True))


def public_name(host: str) -> str:
    """Returns the part of a URL by which others reach a server that listens on `host`."""
    with suppress(ValueError):
        if ipaddress.ip_address(host).is_unspecified:
            return socket.gethostname()
    return f"[{host}]" if ":" in host else host


def _store_of(folder: Path) -> tuple[Store, MlflowIds]:
    with stored_result(folder) as result:
        ids = result["mlflow"]
        uri, _ = ids["tracking_uri"], ids["experiment_id"]
    # If the folder has moved and is read-only, result.json still has the store's old path.
    if (database := Store(uri).database) and not database.exists():
        uri = find_store(folder, ids).uri
    # MLFLOW_TRACKING_URI is preferred if it names the same store, since it may hold a password.
    named = Store.named(None)
    return named if named.public_uri == uri else Store(uri), ids


def _view_of(folder: Path, ids: MlflowIds) -> tuple[str, dict[str, dict[str, Any]]]:
    """Returns the page to open, and the layout of the experiment's runs by its id."""
    experiment, layouts, is_training = ids["experiment_id"], {}, False
    with suppress(InputError), closing(SweepDatabase(folder)) as database:
        layouts[experiment] = view.layout(database.state, database.trials)
        is_training = "winner" in database.state
        ids = database.state["mlflow"]  # result.json has the runs' ids only from its next write.
    if "run_id" not in ids:
        return links.runs_page(experiment), layouts
    if is_training:
        return links.run_page(experiment, ids["run_id"]), layouts
    if "compare_url" not in ids:  # No view has been saved.
        return links.runs_page(experiment, **view.selection(ids["run_id"])), layouts
    return links.table_page(experiment, ids["run_id"]), layouts


def _login(stack: ExitStack) -> tuple[str, str]:
    """Returns the team's password, and the lines that say how to log in. Only a terminal is shown the password."""
    chosen = os.environ.get(_PASSWORD)
    if chosen is not None and len(chosen) < _SHORTEST_PASSWORD:
        remedy = "Choose a longer one, or unset it to have one made"
        raise bad_input(_PASSWORD, None, f"has fewer than {_SHORTEST_PASSWORD} characters", remedy)
    password = chosen or secrets.token_urlsafe(16)
    shown = f"in {_PASSWORD}" if chosen else password if sys.stdout.isatty() else f"in {_saved(password, stack)}"
    return password, (
        f"Log in as {USER} with the password {shown}\n"
        "The team can read every run in this store, and change none. The connection is not encrypted.\n"
    )


def _saved(password: str, stack: ExitStack) -> str:
    """Returns the path of a new file with the password, which only its owner can read. It ends with `stack`."""
    folder = cache_folder("ui")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor, path = tempfile.mkstemp(prefix="password-", dir=folder)
        stack.callback(Path(path).unlink, missing_ok=True)
        with os.fdopen(descriptor, "w", encoding="ascii") as file:
            print(password, file=file)
    except OSError as error:
        cause = f"the password cannot be saved here: {error.strerror}"
        raise bad_input(folder, None, cause, f"Choose one in {_PASSWORD}") from error
    return path


def _listen(host: str, port: int) -> socket.socket:
    remedy = "Give an address of this machine, or 0.0.0.0 for all of them"
    if not host.strip():  # To the socket this means all addresses, and in a script it is an unset variable.
        raise bad_input("--host", None, "is empty", remedy)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, 0), family=family).close()
    except (OSError, TypeError) as error:  # The latter is for a name that cannot be encoded.
        raise bad_input(f"--host {host}", None, f"cannot be used: {error}", remedy) from error
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise bad_input(f"port {port}", None, f"cannot be used: {error}", "Choose another with --port") from error
