"""Projects and sweep folders that are copied or moved, with real MLflow stores and a real storage path."""

import shutil
import socket
import sqlite3
import subprocess
from contextlib import closing

import mlflow
import pytest

from search._cli import ui
from search._mlflow.experiment import open_experiment
from search._mlflow.location import Store
from tests.search.commands import result_of
from tests.search.instant import Instant, active_runs, load_model, run_ids, tracking

pytestmark = pytest.mark.slow
SWEEP = "sweeps/sweep"
both_releases = pytest.mark.parametrize("first_release", [False, True], ids=["current database", "database of 0.1.0"])


@pytest.fixture
def instant(monkeypatch, tmp_path_factory):
    return Instant(monkeypatch, tmp_path_factory)


@pytest.fixture
def a(instant, tmp_path):
    return instant.project(tmp_path / "A ü")


def forget_home(folder):
    """The first release did not record where a sweep's folder is."""
    with closing(sqlite3.connect(folder / "sweep.db")) as database, database:
        database.execute("DELETE FROM facts WHERE key = 'home'")


def copied(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["cp", "-a", source, target], check=True)
    return target


def contents(*folders):
    return {path: path.is_file() and path.read_bytes() for folder in folders for path in folder.rglob("*")}


@both_releases
def test_a_copied_project_keeps_its_runs_and_leaves_the_original_alone(instant, a, tmp_path, first_release):
    storage = "storage: store"
    instant.sweep(a, text=storage)
    if first_release:
        forget_home(a / SWEEP)
    b = copied(a, tmp_path / "B")
    before = contents(a)
    instant.sweep(b, trials=2, text=storage)
    instant.command(b, "train", SWEEP)
    assert contents(a) == before
    assert run_ids(a / SWEEP) < run_ids(b / SWEEP)
    assert set(active_runs(b / SWEEP)) == run_ids(b / SWEEP) | run_ids(b / SWEEP / "train")

    before = contents(b)
    instant.sweep(a, text=storage)
    assert contents(b) == before
    assert (len(result_of(a / SWEEP)["trials"]), set(active_runs(a / SWEEP))) == (1, run_ids(a / SWEEP))


def test_copies_that_share_a_storage_share_trials_and_keep_their_own_stores(instant, a, tmp_path):
    storage = f"storage: {tmp_path}/shared"
    instant.sweep(a, text=storage)
    b, ids = copied(a, tmp_path / "B"), run_ids(a / SWEEP)
    before = contents(a)
    instant.sweep(b, trials=2, text=storage)
    instant.command(b, "train", SWEEP)
    assert contents(a) == before

    before, instant.during = contents(b), pytest.fail
    instant.sweep(a, trials=2, text=storage)
    instant.command(a, "train", SWEEP)
    assert contents(b) == before
    assert ids < run_ids(a / SWEEP)
    assert set(active_runs(a / SWEEP)) == run_ids(a / SWEEP) | run_ids(a / SWEEP / "train")


@both_releases
def test_copies_that_share_a_store_have_runs_of_their_own(instant, a, first_release):
    instant.sweep(a, "--out", "z")
    instant.command(a, "train", "z")
    if first_release:
        forget_home(a / "z")
    copied(a / "z", a / "b")
    runs, artifacts = active_runs(a / "z"), contents(a / "mlruns/artifacts")
    instant.command(a, "train", "b")
    instant.sweep(a, "--out", "b", trials=2)
    assert runs.items() <= active_runs(a / "z").items()
    assert artifacts.items() <= contents(a / "mlruns/artifacts").items()
    instant.sweep(a, "--out", "z")
    ids = [run_ids(a / folder) for folder in ("z", "z/train", "b", "b/train")]
    runs = active_runs(a / "z")
    assert sorted(runs) == sorted(run for each in ids for run in each)
    tags = [runs[min(each)]["data"]["tags"] for each in ids]
    assert tags[0]["sweep_id"] == tags[1]["trained_sweep_id"] != tags[2]["sweep_id"] == tags[3]["trained_sweep_id"]


@both_releases
def test_a_sweep_copied_into_another_project_uses_that_ones_store(instant, a, tmp_path, first_release):
    instant.sweep(a, text="storage: store")
    if first_release:
        forget_home(a / SWEEP)
    b = instant.project(tmp_path / "B")
    copied(a / SWEEP, b / "some/other/place")
    before = contents(a)
    instant.sweep(b, "--out", "some/other/place", text="storage: store")
    assert contents(a) == before
    assert result_of(b / "some/other/place")["mlflow"]["tracking_uri"] == f"sqlite:///{b}/mlruns/mlflow.db"


def test_fresh_in_the_copy_of_a_running_sweep_leaves_the_original_alone(instant, a, tmp_path):
    shared = f"tracking_uri: sqlite:///{a}/mlruns/mlflow.db"
    instant.during = lambda: copied(a / SWEEP, tmp_path / "B" / SWEEP)
    instant.sweep(a, text=shared)
    instant.during = lambda: None
    runs = active_runs(a / SWEEP)
    instant.sweep(tmp_path / "B", "--fresh", text=shared)
    assert runs.items() <= active_runs(a / SWEEP).items()


@both_releases
def test_a_moved_project_works_and_stays_the_same_sweep(instant, a, tmp_path, monkeypatch, first_release):
    storage, instant.with_model = f"storage: {tmp_path}/shared", True
    instant.sweep(a, text=storage)
    instant.command(a, "train", SWEEP)
    place = result_of(a / SWEEP)["mlflow"]
    with tracking(place["tracking_uri"]):
        mlflow.register_model(place["model_uri"], "cells")
    if first_release:
        forget_home(a / SWEEP)
    ids, served = set(active_runs(a / SWEEP)), []
    monkeypatch.setattr(ui, "serve", lambda store, *_: served.append(store.database))
    # Each of these is the first command after a move.
    for number, arguments in enumerate((["status"], ["report"], ["ui", "--port", 0], ["train"])):
        a = a.rename(tmp_path / f"moved {number} 100%")
        instant.command(tmp_path, *arguments, a / SWEEP)
        assert load_model(a / SWEEP).metadata.run_id == result_of(a / SWEEP)["trials"][0]["mlflow_run_id"]
    assert served == [tmp_path / "moved 2 100%/mlruns/mlflow.db"]
    assert load_model(a / SWEEP / "train").metadata.run_id == result_of(a / SWEEP / "train")["mlflow"]["run_id"]
    assert load_model(a / SWEEP, "models:/cells/1").metadata.run_id in ids

    a, instant.with_model = a.rename(tmp_path / "last %41?"), False
    instant.sweep(a, trials=2, text=storage)
    assert set(active_runs(a / SWEEP)) == ids | run_ids(a / SWEEP) and len(active_runs(a / SWEEP)) == len(ids) + 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["last %41?", "shared"]


def test_a_sweep_that_moved_alone_stays_with_its_store(instant, a, tmp_path):
    instant.sweep(a)
    ids, b = run_ids(a / SWEEP), instant.project(tmp_path / "B")
    (a / "sweeps").rename(b / "sweeps")
    instant.sweep(b)
    assert set(active_runs(b / SWEEP)) == run_ids(b / SWEEP) == ids
    assert not (a / "sweeps").exists()


def test_a_copy_whose_original_has_moved_does_not_take_its_runs(instant, a, tmp_path):
    instant.sweep(a)
    a = a.rename(tmp_path / "C")
    ids = run_ids(copied(a / SWEEP, a / "sweeps/second"))
    instant.sweep(a, "--out", "sweeps/second")
    instant.sweep(a)
    assert run_ids(a / SWEEP) == ids
    assert not ids & run_ids(a / "sweeps/second")


@pytest.mark.parametrize("host", [socket.gethostname(), "another"], ids=["backup", "other host"])
def test_a_copy_at_the_same_path_keeps_its_runs_and_is_the_same_sweep_on_the_same_host(
    instant, a, tmp_path, monkeypatch, host
):
    instant.sweep(a)
    runs, is_backup = active_runs(a / SWEEP), host == socket.gethostname()
    shutil.copytree(a / SWEEP, tmp_path / "backup")
    (a / SWEEP).rename(tmp_path / "original")
    (tmp_path / "backup").rename(a / SWEEP)
    monkeypatch.setattr(socket, "gethostname", lambda: host)
    instant.sweep(a)
    now = active_runs(a / SWEEP)
    assert set(now) == set(runs) == run_ids(a / SWEEP)
    assert (now[min(now)]["data"]["tags"]["sweep_id"] == runs[min(now)]["data"]["tags"]["sweep_id"]) == is_backup


def test_a_store_without_a_sweep_takes_its_artifacts_along_and_leaves_the_users_own(instant, a, tmp_path):
    client, _ = open_experiment(Store.named(f"sqlite:///{a}/mlruns/mlflow.db"), "latency")
    chosen = (tmp_path / "artifacts").as_uri()
    client.create_experiment("mine", chosen, {"mlflow.experimentKind": "custom_model_development"})
    for project in (copied(a, tmp_path / "B"), a.rename(tmp_path / "C")):
        client, experiment = open_experiment(Store.named(f"sqlite:///{project}/mlruns/mlflow.db"), "latency")
        client.log_dict(client.create_run(experiment).info.run_id, {}, "latency.json")
        assert len(list(project.rglob("latency.json"))) == 1
        assert client.get_experiment_by_name("mine").artifact_location == chosen
    assert not a.exists()
