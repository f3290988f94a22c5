"""Real sweeps of the manual's PyTorch script, on one rank and under torchrun on two, through a kill and a resume."""

import csv
import json
import os
import re
import shutil
import sys
from contextlib import closing
from pathlib import Path

import pytest
from mlflow import MlflowClient

from search._cli.main import main
from search._store.checkpoints import Checkpoints, images_of
from search._store.database import SweepDatabase
from tests.search.commands import result_of, started, wait_for, yolosweep
from tests.search.instant import empty_store
from tests.support import ROOT

pytestmark = pytest.mark.slow
ENVIRONMENT = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}


@pytest.fixture
def home(tmp_path, tmp_path_factory):
    folder = shutil.copytree(ROOT / "configs" / "command", tmp_path / "a b; $(x)")
    (folder / "mlruns").mkdir()
    shutil.copy(empty_store(tmp_path_factory.getbasetemp()), folder / "mlruns")
    return folder


def has_saved_a_speed(folder):
    """The driver saves a checkpoint after each report of a score, so one at or after the first speed holds that."""
    with closing(SweepDatabase(folder)) as database:
        timed = [point.images_seen for point in database.curves("t000", "images_per_s")]
    saved = Checkpoints(folder).newest("t000", print)
    return timed and saved and images_of(saved) >= min(timed)


def killed_and_resumed(home, *settings):
    """Kills the driver once it and the baseline's script have a checkpoint. Returns the output of the next run."""
    settings = ("cpus_per_gpu=1", "max_concurrent=1", "budget.confirm_seeds=0", *settings)
    run = yolosweep("run", "sweep.yaml", "--out", "out", *(f"--set={each}" for each in settings))
    baseline = home / "out" / "trials" / "t000"
    with started(run, home, ENVIRONMENT) as command:
        wait_for(lambda: command.process.poll() is not None or (baseline / "log.txt").exists())
        wait_for(lambda: command.process.poll() is not None or (baseline / "output" / "last.pt").exists())
        wait_for(lambda: command.process.poll() is not None or has_saved_a_speed(home / "out"))
        assert command.process.poll() is None, command.output
        command.process.kill()
        wait_for(lambda: not any("train.py" in each.info["cmdline"] for each in command.processes()), 30)
    with started(run, home, ENVIRONMENT) as command:
        output = command.finish()
    assert re.search(r"Resuming after [1-9]\d* updates", (baseline / "log.txt").read_text())
    return output


def test_a_script_on_one_rank_is_swept_for_its_lowest_loss_and_handed_over(home, capsys):
    output = killed_and_resumed(
        home,
        "command=[python, train.py]",
        "recipe.images=192000",
        "search.global_batch=64",
        "search.lr_factor={low: 1, high: 1}",
        "search.params.dropout={low: 0.09, high: 0.11}",
        # One pass's loss is noisy, and so wide a tolerance keeps that from pruning the trial.
        "goal={metric: loss, optimize: metric, max_drop: 1}",
        "budget.trials=2",
        f"storage={home / 'storage'}",
    )
    out = home / "out"
    result = result_of(out)
    baseline, other = trials = result["trials"]
    assert [(t["status"], t["images_seen"], t["restarts"], t["map50"]) for t in trials] == [
        ("finished", 192000, 1, None),
        ("finished", 192000, 0, None),
    ]
    assert baseline["metrics"]["accuracy"] > 90
    assert baseline["params"] == {"dropout": 0.1} != other["params"]
    assert "Resuming" not in (out / "trials" / other["id"] / "log.txt").read_text()
    assert (
        json.loads((out / "trials" / other["id"] / "trial.json").read_text())["dropout"] == other["params"]["dropout"]
    )

    best = min(trials, key=lambda trial: trial["metrics"]["loss"])
    assert result["best"] == best["id"]
    assert json.loads((out / "best.json").read_text())["dropout"] == best["params"]["dropout"]
    assert result["program_command"] in output
    with (out / "trials.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [float(row["metrics.accuracy"]) for row in rows] == [trial["metrics"]["accuracy"] for trial in trials]
    client = MlflowClient(result["mlflow"]["tracking_uri"])
    assert len(client.get_metric_history(other["mlflow_run_id"], "accuracy")) == 20
    assert client.get_run(result["mlflow"]["run_id"]).data.metrics["loss"] == best["metrics"]["loss"]
    assert not [key for key in client.get_run(best["mlflow_run_id"]).data.metrics if "map" in key]
    assert len(list((home / "storage").rglob("best.json"))) == 1

    assert [main([name, str(out)]) for name in ("status", "report", "train")] == [0, 0, 2]
    printed = capsys.readouterr()
    assert "Run the program_command of its result.json" in printed.err
    page = (out / "report.html").read_text().partition("</script>")[0].partition("</style>")[2]
    assert "The goal is a lower loss." in page
    assert "mAP" not in re.sub(r'base64,[^"]*', "", page) + output + printed.out


def test_a_script_under_torchrun_trains_on_two_ranks(home):
    killed_and_resumed(
        home, "recipe.gpus=2", "recipe.images=38400", "search={gpus: 2, global_batch: 64}", "budget.trials=1"
    )
    [trial] = result_of(home / "out")["trials"]
    assert (trial["status"], trial["gpus"], trial["images_seen"], trial["restarts"]) == ("finished", 2, 38400, 1)
    assert trial["metrics"]["accuracy"] > 80
    assert trial["train_s"] < 38400 / trial["images_per_s"] + trial["start_up_s"]
    assert (home / "out" / "trials" / "t000" / "log.txt").read_text().count("Resuming after") == 2
