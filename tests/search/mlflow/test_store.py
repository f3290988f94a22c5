"""MLflow stores that are half made, made twice at once, removed, or behind an old server."""

import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
from contextlib import ExitStack, closing

import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from werkzeug.serving import make_server
from werkzeug.wrappers import Response

from search._mlflow.experiment import open_experiment
from search._mlflow.location import Store
from search._mlflow.sync import MlflowSync
from tests.search.commands import result_of, started, wait_for
from tests.search.instant import Instant, active_runs, empty_store, load_model, run_ids, tracking
from trainers._io.errors import InputError

pytestmark = pytest.mark.slow
SWEEP = "sweeps/sweep"

OPEN = """
import os, pathlib, signal, sys, time
from sqlalchemy import Engine, event
from search._mlflow.experiment import open_experiment
from search._mlflow.location import Store

@event.listens_for(Engine, "after_cursor_execute")
def cut_off(connection, cursor, statement, *_):
    if int(sys.argv[1]) and "CREATE TABLE spans" in statement:
        signal.raise_signal(int(sys.argv[1]))

print("ready", flush=True)
while not pathlib.Path("go").exists():
    time.sleep(0.01)
client, experiment = open_experiment(Store.named(None), "cells")
client.create_run(experiment)
"""


@pytest.fixture
def instant(monkeypatch, tmp_path_factory):
    return Instant(monkeypatch, tmp_path_factory)


@pytest.fixture
def project(instant, tmp_path):
    return instant.project(tmp_path / "a project")


def test_commands_that_make_a_store_at_once_or_are_killed_leave_one_that_works(tmp_path):
    with ExitStack() as stack:
        commands = []
        for name, number in (("killed", signal.SIGKILL), ("first", 0), ("second", 0)):
            (tmp_path / name).mkdir()
            store = {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlruns/mlflow.db"}
            commands.append(
                stack.enter_context(started([sys.executable, "-c", OPEN, f"{number:d}"], tmp_path / name, store))
            )
        (tmp_path / "killed/go").touch()
        commands[0].finish(-signal.SIGKILL)
        wait_for(lambda: all("ready" in command.output for command in commands))
        for name in ("first", "second"):
            (tmp_path / name / "go").touch()
        assert [command.finish() for command in commands[1:]] == ["ready\n"] * 2
    client, experiment = open_experiment(Store.named(store["MLFLOW_TRACKING_URI"]), "cells")
    assert len(client.search_runs([experiment])) == 2
    assert not list(tmp_path.glob("mlruns/*partial*"))


def test_a_store_that_ctrl_c_broke_is_made_again(instant, tmp_path):
    from sqlalchemy import Engine, event

    def interrupt(connection, cursor, statement, *_):
        if "CREATE TABLE spans" in statement:
            raise KeyboardInterrupt

    (tmp_path / "mlruns").mkdir()
    event.listen(Engine, "after_cursor_execute", interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):  # The first release let MLflow make the file in place.
            MlflowClient(f"sqlite:///{tmp_path}/mlruns/./mlflow.db").search_experiments()
    finally:
        event.remove(Engine, "after_cursor_execute", interrupt)
    instant.sweep(tmp_path)
    assert set(active_runs(tmp_path / SWEEP)) == run_ids(tmp_path / SWEEP)


@pytest.mark.parametrize(
    "script",
    [
        "INSERT INTO runs (run_uuid, experiment_id) VALUES ('mine', 0); UPDATE alembic_version SET version_num = 'x'",
        "DROP TABLE experiments; CREATE TABLE notes (text); INSERT INTO notes VALUES ('mine')",
    ],
    ids=["of another version", "of another program"],
)
def test_a_store_with_data_is_never_replaced(project, script):
    database = project / "mlruns/mlflow.db"
    with closing(sqlite3.connect(database)) as connection:
        connection.executescript(script)
    with pytest.raises(InputError, match="cannot be opened"):
        open_experiment(Store.named(f"sqlite:///{database}"), "cells")
    assert b"mine" in database.read_bytes()


@pytest.mark.parametrize("moment", ["in a trial", "at the very end"])
def test_a_store_that_is_removed_in_a_run_is_filled_again_with_one_warning(
    instant, project, monkeypatch, capfd, caplog, moment
):
    removed, close, instant.with_model = [], MlflowSync.close, True

    def remove():
        if not removed:
            wait_for(lambda: active_runs(project / SWEEP))
            removed.append((project / "mlruns").rename(project / "trash"))
            shutil.rmtree(removed[0], ignore_errors=True)

    if moment == "in a trial":
        instant.during = remove
    else:
        monkeypatch.setattr(MlflowSync, "close", lambda *arguments: remove() or close(*arguments))
    instant.sweep(project, trials=2)
    [warning] = [line for line in capfd.readouterr().err.splitlines() if " INFO " not in line]
    assert "mlflow.db was removed" in warning
    assert not [entry for entry in caplog.records if entry.exc_info]
    assert set(active_runs(project / SWEEP)) == run_ids(project / SWEEP)
    assert load_model(project / SWEEP).metadata.run_id in run_ids(project / SWEEP)
    assert len(list(project.glob("mlruns/artifacts/*/artifacts/best.weights"))) == 2  # The parent's and the winner's.


def test_the_printed_remedy_restores_a_deleted_experiment(instant, project, tmp_path, capsys):
    client, experiment = open_experiment(Store.named(f"sqlite:///{project}/mlruns/mlflow.db"), "sweep")
    client.delete_experiment(experiment)
    instant.sweep(project, status=2)
    subprocess.run(re.search("`(.*)`", capsys.readouterr().err)[1], shell=True, cwd=tmp_path, check=True)
    assert client.get_experiment(experiment).lifecycle_stage == "active"


@pytest.mark.parametrize("variable", [False, True])
def test_the_remedy_shows_no_password(monkeypatch, variable):
    uri = "https://me:hunter2@127.0.0.1/mlflow"
    if variable:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    remedy = Store(uri).mlflow_command("experiments", "restore")
    assert "hunter2" not in remedy
    assert ("MLFLOW_TRACKING_URI=https://127.0.0.1/mlflow" in remedy) != variable


@pytest.fixture
def old_server(tmp_path, tmp_path_factory, monkeypatch):
    """MLflow's own server, without the endpoints that came with version 3."""
    from mlflow import server
    from mlflow.server import handlers

    database = shutil.copy(empty_store(tmp_path_factory.getbasetemp()), tmp_path / "served.db")
    monkeypatch.setenv(server.BACKEND_STORE_URI_ENV_VAR, f"sqlite:///{database}")
    monkeypatch.setenv(server.ARTIFACT_ROOT_ENV_VAR, (tmp_path / "served").as_uri())
    monkeypatch.setattr(handlers, "_tracking_store", None)

    def application(environ, start_response):
        is_new = re.search("/logged-models|/runs/outputs|/api/3.0/", environ["PATH_INFO"])
        return (Response("<title>404 Not Found</title>", 404) if is_new else server.app)(environ, start_response)

    listener = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=listener.serve_forever, daemon=True).start()
    with tracking(None):  # The server sets the tracking address of its whole process.
        yield f"http://127.0.0.1:{listener.port}"
    listener.shutdown()


def test_a_server_of_mlflow_2_gets_the_sweep_the_training_and_their_models(instant, project, old_server):
    instant.with_model = True
    with pytest.raises(MlflowException, match="404"):
        MlflowClient(old_server).search_logged_models(["0"])
    for _ in range(2):
        instant.sweep(project, text=f"tracking_uri: {old_server}")
    instant.command(project, "train", SWEEP)
    [trial], runs = result_of(project / SWEEP)["trials"], active_runs(project / SWEEP)
    assert [run["info"]["status"] for run in runs.values()] == ["FINISHED"] * 3
    assert runs[trial["mlflow_run_id"]]["data"]["tags"]["mlflow.log-model.history"].count("artifact_path") == 1
    assert load_model(project / SWEEP).metadata.run_id == trial["mlflow_run_id"]
    assert load_model(project / SWEEP / "train").metadata.run_id in run_ids(project / SWEEP / "train")
