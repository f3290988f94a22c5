"""The copy of a sweep in a real MLflow store, through outages, lost answers and restarts."""

import html
import math
import re
from contextlib import closing
from dataclasses import replace
from urllib.parse import unquote

import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import PERMISSION_DENIED

from search._core.trial import Lost
from search._driver.tracking import close_runs
from search._mlflow.experiment import open_experiment
from search._mlflow.location import Store
from search._mlflow.sync import MlflowSync
from search._report.result_files import Results
from search._store.database import Point, SweepDatabase
from tests.search.builders import plan_of
from tests.search.emulated import SPACE, muon_sweep
from tests.search.reports import ONE_BATCH, finish, progress
from trainers._api.messages import GpuSample

pytestmark = pytest.mark.slow
NOTE = "mlflow.note.content"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return Store.named(f"sqlite:///{tmp_path_factory.mktemp('store')}/a b/mlflow.db")


@pytest.fixture
def tracked(sweep_of, store, request):
    """A sweep with its baseline started, in an experiment of its own."""
    name = f"<b>=1+1 'x' {request.node.name}"[:100]
    sweep = sweep_of(f'{ONE_BATCH}\nname: "{name}"', mlflow={"tracking_uri": store.public_uri})
    sweep.client, sweep.experiment = open_experiment(store, name)
    sweep.warnings = []
    sweep.mlflow_sync = MlflowSync(store, sweep.database, sweep.warnings.append)
    sweep.trial = sweep.controller.start_next()
    return sweep


def runs_of(sweep):
    return {run.info.run_id: run for run in sweep.client.search_runs([sweep.experiment])}


def curve(sweep, key):
    history = sweep.client.get_metric_history(sweep.database.trial("t000").mlflow_run_id, key)
    return sorted((metric.step, metric.value) for metric in history)


def conclude(sweep):
    sweep.results.conclude()
    assert sweep.mlflow_sync.conclude(sweep.results.predictions(), None, 0)
    assert sweep.mlflow_sync.close(sweep.results.files(), 0)


def test_settings_and_the_files_for_darknet_are_sent_and_stale_ones_removed(tmp_path, store):
    folder, client = muon_sweep(tmp_path), open_experiment(store, "sweep")[0]
    with closing(SweepDatabase(folder)) as database:
        results = Results(plan_of(tmp_path, SPACE), database, folder)

        def publish():
            results.conclude()
            assert MlflowSync(store, database, pytest.fail).close(results.files(), 0)
            parent = database.state["mlflow"]["run_id"]
            names = {each.path for each in client.list_artifacts(parent)}
            return client.get_run(parent).data.tags["portable"], "start.weights" in names

        def params(name):
            return client.get_run(database.trial(name).mlflow_run_id).data.params

        del database.state["recipe_optimizer"]  # As in a sweep of 0.1.0 that has not been run since.
        assert publish() == ("t002", True)
        assert "optimizer" not in params("t000")
        database.update_state(recipe_optimizer="sgd")
        database.update(database.trials[-1].id, status="diverged")
        assert publish() == ("t000", False)
        expected = {"optimizer": "muon", "length_factor": "0.5", "warmup_updates": "4", "head_prior": "True"}
        assert (params("t000")["optimizer"], params("t005") | expected) == ("sgd", params("t005"))


@pytest.mark.parametrize("call", ["create_run", "log_batch", "log_inputs"])
def test_a_call_whose_answer_is_lost_repeats_nothing(tracked, store, monkeypatch, call):
    samples = tuple(GpuSample(0, 100.0 + n, images, 90, 1, None, 5) for n, images in enumerate((8, 16, 16)))
    tracked.controller.receive("t000", progress(16, loss=math.nan, samples=samples))
    real = getattr(MlflowClient, call)

    def unanswered(*arguments):
        real(*arguments)
        raise ConnectionError("gone")

    with monkeypatch.context() as outage:
        outage.setattr(MlflowClient, call, unanswered)
        assert not tracked.mlflow_sync.catch_up()
        assert not tracked.mlflow_sync.catch_up()
    assert tracked.warnings == ["MLflow is behind sweep.db: gone"]
    finish(tracked.controller, tracked.trial, 0.8)
    conclude(tracked)

    runs = runs_of(tracked)
    assert [run.info.status for run in runs.values()] == ["FINISHED"] * 2
    assert [(step, math.isnan(value)) for step, value in curve(tracked, "loss")] == [(16, True), (12800, False)]
    assert curve(tracked, "system/gpu_0_utilization_percentage") == [(8, 90), (16, 90)]
    metrics = runs[tracked.database.trial("t000").mlflow_run_id].data.metrics
    assert metrics["system/gpu_0_memory_usage_megabytes"] == 1.048576
    assert "system/gpu_0_power_usage_watts" not in metrics
    assert (
        len(list((store.database.parent / "artifacts" / tracked.database.state["mlflow"]["run_id"]).rglob("best.*")))
        == 2
    )


def test_a_killed_sweep_that_is_set_aside_leaves_no_run_running(tracked, store, tmp_path):
    assert tracked.mlflow_sync.catch_up()
    close_runs(store, tmp_path)
    assert [run.info.status for run in runs_of(tracked).values()] == ["KILLED"] * 2


def test_a_database_that_is_behind_mlflow_repeats_no_step_and_leaves_no_stray_run(tracked, store, tmp_path):
    state, baseline = tracked.database.state, tracked.database.trial("t000")
    tracked.controller.start_next()
    tracked.controller.receive("t000", progress(16, loss=1))
    assert tracked.mlflow_sync.catch_up()
    first = tracked.database.trial("t000").mlflow_run_id
    again = [point._replace(value=2.0, unix_time=point.unix_time + 9) for point in tracked.database.points("t000")]
    again += [point._replace(images_seen=32) for point in again]
    (tmp_path / "fetched").mkdir()
    with closing(SweepDatabase.create(tmp_path / "fetched", state, [(baseline, again)])) as database:
        assert MlflowSync(store, database, pytest.fail).catch_up()
        assert database.trial("t000").mlflow_run_id == first
    assert curve(tracked, "loss") == [(16, 1), (32, 2)]
    assert len(runs_of(tracked)) == 2


def test_an_extended_sweep_moves_the_winners_mark_and_revises_predictions(tracked):
    finish(tracked.controller, tracked.trial, 0.8, speed=100)
    conclude(tracked)
    tracked.results.reopen()
    second = tracked.controller.start_next()
    assert tracked.mlflow_sync.catch_up()
    assert runs_of(tracked)[tracked.database.state["mlflow"]["run_id"]].info.status == "RUNNING"
    finish(tracked.controller, second, 0.9, speed=300)
    tracked.database.add(replace(tracked.database.trial("t001"), subdivisions=2))
    faster = tracked.controller.start_next()
    tracked.database.add(replace(faster, subdivisions=1))
    finish(tracked.controller, faster, 0.9, speed=900)
    conclude(tracked)
    runs = runs_of(tracked)
    tags = [runs[trial.mlflow_run_id].data.tags for trial in tracked.database.trials]
    assert [(each["outcome"], each.get("best")) for each in tags] == [("finished", None)] * 2 + [("winner", "true")]
    assert curve(tracked, "predicted_time_s") == [(12800, 128 + 6), (12801, 64 + 6)]
    ordered = tracked.client.search_runs([tracked.experiment], "tags.role != 'sweep'", order_by=["tags.`order`"])
    assert [run.info.run_name for run in ordered] == ["t002 winner", "t000 baseline", "t001 batch 16"]
    files = [sorted(each.path for each in tracked.client.list_artifacts(run.info.run_id)) for run in ordered]
    assert files == [["best.cfg", "best.weights"], [], []]
    assert [tracked.database.state["reason"] in html.unescape(run.data.tags[NOTE]) for run in ordered] == [1, 0, 0]


@pytest.mark.parametrize(
    ("key", "text"), [(NOTE, "My note"), ("mlflow.runName", "mine"), ("mlflow.runColor", "#123456")]
)
def test_what_a_user_has_written_on_a_trial_stays(tracked, key, text):
    finish(tracked.controller, tracked.trial, 0.8, speed=100)
    second = tracked.controller.start_next()
    assert tracked.mlflow_sync.catch_up()
    run_id = tracked.database.trial(second.id).mlflow_run_id
    tracked.client.set_tag(run_id, key, text)
    finish(tracked.controller, second, 0.9, speed=300)
    conclude(tracked)
    tags = tracked.client.get_run(run_id).data.tags
    assert tags[key] == text
    assert (tags["mlflow.runName"] == "t001 winner") == (key != "mlflow.runName")


def test_the_rate_is_a_param_without_an_exponent_and_its_curve_has_another_name(tracked):
    tracked.database.update("t000", [Point("t000", "learning_rate", 16, 1e-7, 1.0)], learning_rate=1.25e-5)
    assert tracked.mlflow_sync.catch_up()
    assert runs_of(tracked)[tracked.database.trial("t000").mlflow_run_id].data.params["learning_rate"] == "0.0000125"
    assert (curve(tracked, "scheduled_lr"), curve(tracked, "learning_rate")) == ([(16, 1e-7)], [])


@pytest.mark.parametrize(("source", "score"), [("t000", 0.8), ("t001", 0.7)])
def test_the_model_has_the_scores_of_the_trial_that_made_its_weights(tracked, monkeypatch, source, score):
    finish(tracked.controller, tracked.trial, 0.8)
    finish(tracked.controller, tracked.controller.start_next(), 0.7)
    tracked.results.conclude()
    tracked.database.update_state(best="t000", best_weights_of=source)
    model = tracked.client.create_logged_model(tracked.experiment)
    monkeypatch.setattr("search._mlflow.model.log_winner", lambda *_: model.model_uri)
    for _ in range(2):
        assert tracked.mlflow_sync.conclude(tracked.results.predictions(), tracked.results.model(), 0)
    model = tracked.client.get_logged_model(model.model_id)
    assert [(each.value, each.dataset_name) for each in model.metrics if each.key == "map50"] == [(score, "demo")]
    assert f"trial {source} after 12,800 images" in model.tags[NOTE]
    assert curve(tracked, "map50") == [(12800, 0.8)]


def test_a_server_that_refuses_the_view_still_gets_the_runs(tracked, monkeypatch):
    def refuse(*_):
        raise MlflowException("no", PERMISSION_DENIED)

    monkeypatch.setattr(MlflowClient, "set_experiment_tag", refuse)
    assert tracked.mlflow_sync.catch_up()
    assert len(runs_of(tracked)) == 2


def test_a_deleted_run_is_made_again_from_the_database(tracked):
    tracked.controller.receive("t000", progress(16))
    tracked.mlflow_sync.catch_up()
    tracked.client.delete_run(tracked.database.trial("t000").mlflow_run_id)
    finish(tracked.controller, tracked.trial, 0.8)
    conclude(tracked)
    assert [step for step, _ in curve(tracked, "loss")] == [16, 12800]


def test_the_description_holds_no_markup(tracked):
    tracked.controller.receive("t000", Lost("oom", "no room"))
    tracked.database.update_state(status="interrupted", reason="<img src=x> [a](b) **c**.jpg: cannot be decoded")
    assert tracked.mlflow_sync.close([], 0)
    note = runs_of(tracked)[tracked.database.state["mlflow"]["run_id"]].data.tags["mlflow.note.content"]
    links, note = note.split("\n\n")
    assert f"(#{tracked.database.state['mlflow']['compare_url'].partition('#')[2]})" in links
    assert not set("<>[]*") & set(note)
    assert html.unescape(note) == tracked.database.state["reason"]


@pytest.mark.parametrize(
    "uri",
    [
        "https://me:hunter2@127.0.0.1/mlflow",
        "postgresql://me:hunter2/x@127.0.0.1/db",
        "postgresql://me:hunter2%21@127.0.0.1/db",
        "postgresql://127.0.0.1/db?user=me&password=hunter2",
        "postgresql://127.0.0.1/db?user=me&password=hunter2@hunter3",
        "postgresql://me:hunter2 hunter3@127.0.0.1/db",
        "postgresql://me:hunter2?a=b@127.0.0.1/db",
        "postgresql://me:hunter2@hunter3@127.0.0.1/db",
    ],
)
def test_a_password_is_in_no_address_or_message(uri):
    store = Store(uri)
    assert store.public_uri.endswith(("://127.0.0.1/mlflow", "://127.0.0.1/db"))
    password = unquote(re.search("hunter2.*?(?=@127|$)", uri)[0])
    assert "hunter" not in store.without_secrets(OSError(f"{uri} refused; bad port '{password}'"))
