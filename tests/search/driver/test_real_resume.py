"""One real sweep is killed in mid-trial, moved, resumed and extended."""

import json
import signal
import sqlite3
import time
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest
from mlflow import MlflowClient

from search._cli.main import main
from tests.search.commands import result_of, started, wait_for, yolosweep
from tests.search.folders import checkpointed, recorded, weights_of, write_demo_sweep

pytestmark = pytest.mark.slow
RECOVERY = "recovery: {checkpoint_interval: 1s}"


@pytest.fixture(scope="module")
def story(tmp_path_factory):
    work = tmp_path_factory.mktemp("resume")
    first, folder = work / "first", work / "moved"
    write_demo_sweep(work, trials=2, more=RECOVERY)
    with started(yolosweep("run", "sweep.yaml", "--out", first), work) as command:
        wait_for(lambda: checkpointed(first, "t001") > 2000, 600)
        with started(yolosweep("status", first, "--json"), work) as status:
            # A driver that was stopped in the middle of a write would lock the readers out.
            with closing(sqlite3.connect(first / "sweep.db", 60)) as database:
                database.execute("BEGIN IMMEDIATE")
                command.process.send_signal(signal.SIGSTOP)
                wait_for(lambda: psutil.Process(command.process.pid).status() == psutil.STATUS_STOPPED, 30)
            running = json.loads(status.finish())
        command.process.kill()
        # Ray's agent holds nothing, and takes a minute to give up on the rest.
        wait_for(lambda: all("Agent" in " ".join(each.info["cmdline"]) for each in command.processes()), 30)
    killed_at, killed, saved = time.time(), recorded(first), checkpointed(first, "t001")
    first.rename(folder)
    with started(yolosweep("status", folder), work) as status:
        dead = status.finish()
    write_demo_sweep(work, trials=3, more=RECOVERY)
    with started(yolosweep("run", "sweep.yaml", "--out", folder), work) as command:
        output = command.finish()
    result = result_of(folder)
    return SimpleNamespace(**locals())


def test_the_trial_goes_on_and_ends_with_the_undisturbed_weights(story, demo):
    assert f"t001 linear   goes on from {story.saved:,} images" in story.output
    assert weights_of(story.folder, "t001") == weights_of(demo.folder, "t001")
    scores = [[each["map50"] for each in result["trials"][1]["evaluations"]] for result in (story.result, demo.result)]
    assert scores[0] == scores[1]


def test_a_finished_trial_is_not_repeated_and_the_budget_is_extended(story):
    assert recorded(story.folder)[0] == story.killed[0]
    assert [(trial["id"], trial["restarts"]) for trial in story.result["trials"]] == [
        *(("t000", 0), ("t001", 1), ("t002", 0))
    ]


def test_down_time_is_not_training_time(story):
    before, after = story.killed[1], recorded(story.folder)[1]
    client = MlflowClient(story.result["mlflow"]["tracking_uri"])
    later = [m.timestamp / 1000 for m in client.get_metric_history(after.mlflow_run_id, "loss")]
    later = [moment for moment in later if moment > story.killed_at]
    down_s = min(later) - story.killed_at
    assert after.train_s - before.train_s < max(later) - min(later) + down_s / 2


def test_mlflow_has_one_run_per_trial_and_no_step_twice(story):
    client = MlflowClient(story.result["mlflow"]["tracking_uri"])
    runs = client.search_runs([story.result["mlflow"]["experiment_id"]], run_view_type=3)
    assert sorted(run.data.tags.get("trial_id", "") for run in runs) == ["", "t000", "t001", "t002"]
    assert "RUNNING" not in {run.info.status for run in runs}
    assert story.result["trials"][1]["mlflow_run_id"] == story.killed[1].mlflow_run_id
    for run in runs:
        for key in run.data.metrics:
            steps = [metric.step for metric in client.get_metric_history(run.info.run_id, key)]
            assert len(steps) == len(set(steps)), key
    assert len(client.get_metric_history(story.killed[1].mlflow_run_id, "map50")) == 4


def test_status_tells_a_running_sweep_from_a_dead_and_a_finished_one(story, capsys):
    assert (story.running["status"], story.running["best_so_far"]) == ("running", "t000")
    assert [trial["status"] for trial in story.running["trials"]] == ["finished", "running"]
    assert story.dead.startswith("Sweep demo: interrupted\n1 of 2 trials ended")
    assert main(["status", str(story.folder)]) == 0
    assert capsys.readouterr().out.endswith(f"{story.result['reason']}\n")


def test_a_finished_sweep_runs_again_without_ray_or_any_change(story):
    with started(yolosweep("run", "sweep.yaml", "--out", story.folder), story.work) as command:
        programs = set()
        while command.process.poll() is None:
            programs |= {(process.info["cmdline"] or [""])[0] for process in command.processes()}
            time.sleep(0.5)
        command.finish()
    assert not any("raylet" in program for program in programs)
    assert result_of(story.folder) == story.result
