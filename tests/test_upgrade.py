"""Today's code opens what the first release stored.

Both versions are driven through the command line and documented files alone, so this test outlives any module's name.
"""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
from mlflow import MlflowClient

from tests.search.commands import result_of, started, wait_for, yolosweep
from tests.support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("upgrade")]

RELEASE = "cbf15d4411e0f0d049f20e4774d2d220e4eb42af"
SWEEP = """\
cfg: net.cfg
data: demo
search: {gpus: [1], global_batch: [16, 32], subdivisions: [2]}
budget: {trials: 2, confirm_seeds: 0}
recovery: {checkpoint_interval: 0.2s}
storage: copy
cpus_per_gpu: 1
max_concurrent: 1
"""
PREDICT = """\
import json, pathlib, sys, mlflow, pandas
place = json.loads(pathlib.Path("sweeps/sweep/result.json").read_text())["mlflow"]
mlflow.set_tracking_uri(place["tracking_uri"])
images = pandas.DataFrame({"image": [pathlib.Path(sys.argv[1]).read_bytes()]})
mlflow.pyfunc.load_model(place["model_uri"]).predict(images, params={"min_score": 0.01}).to_json("found.json")
"""


def run(command, work, environment=None):
    with started(command, work, environment) as process:
        return process.finish()


def scores(result):
    return [(trial["id"], trial["status"], trial["map50"]) for trial in result["trials"]]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """A folder with the release's code."""
    folder = tmp_path_factory.mktemp("release")
    if subprocess.run(["git", "archive", "--output", folder / "code.zip", RELEASE], cwd=ROOT).returncode:
        give_up = pytest.fail if os.environ.get("YOLOSWEEP_TEST_UPGRADE") == "required" else pytest.skip
        give_up(f"the git history lacks {RELEASE[:7]}; run `git fetch --unshallow` in a clone")
    shutil.unpack_archive(folder / "code.zip", folder)
    return folder


def new_project(release, work):
    cfg = (release / "configs/demo.cfg").read_text().replace("max_batches=800", "max_batches=160")
    (work / "net.cfg").write_text(cfg.replace("steps=640,720", "steps=130,145").replace("burn_in=80", "burn_in=20"))
    (work / "sweep.yaml").write_text(SWEEP)
    return work


@pytest.fixture(scope="module")
def finished(release, tmp_path_factory):
    work = new_project(release, tmp_path_factory.mktemp("finished"))
    run(yolosweep("run", "sweep.yaml"), work, {"PYTHONPATH": str(release)})
    return work, result_of(work / "sweeps/sweep")


@pytest.fixture(scope="module")
def interrupted(release, tmp_path_factory):
    """A sweep stopped in its second trial, and another machine's project that has only its copy in `storage`."""
    work = new_project(release, tmp_path_factory.mktemp("interrupted"))
    with started(yolosweep("run", "sweep.yaml"), work, {"PYTHONPATH": str(release)}) as command:
        wait_for(lambda: any(work.glob("sweeps/sweep/checkpoints/t001/*.npz")), 600)
        command.process.send_signal(signal.SIGINT)
        command.finish(130)
    elsewhere = new_project(release, tmp_path_factory.mktemp("elsewhere"))
    shutil.copytree(work / "copy", elsewhere / "copy")
    saved = max(int(path.name.partition("-")[0]) for path in work.glob("sweeps/sweep/checkpoints/t001/*.npz"))
    return {"folder": work, "storage": elsewhere}, result_of(work / "sweeps/sweep"), saved


def test_a_finished_sweep_is_opened_reported_and_trained_and_its_model_loads(finished, demo_data):
    work, before = finished
    folder = work / "sweeps/sweep"
    status = json.loads(run(yolosweep("status", folder, "--json"), work))
    assert (status["status"], scores(status)) == ("finished", scores(before))

    for name in ("report.html", "trials.csv"):
        (folder / name).unlink()
    run(yolosweep("report", folder), work)
    assert all("t001" in (folder / name).read_text() for name in ("report.html", "trials.csv"))

    run(yolosweep("train", folder, "--snapshot-every", 2560), work)
    training = result_of(folder / "train")
    assert (training["status"], training["trial"]["id"]) == ("finished", before["best"])
    assert training["last"]["map50"] > 0.1

    run([sys.executable, "-c", PREDICT, min(demo_data.parent.glob("val/*.jpg"))], work)
    assert json.loads((work / "found.json").read_text())["class_name"]


@pytest.mark.parametrize("source", ["folder", "storage"])
def test_an_interrupted_sweep_resumes_from_its_checkpoint(finished, interrupted, source):
    projects, before, saved = interrupted
    output = run(yolosweep("run", "sweep.yaml"), projects[source])
    assert f"from {saved:,} images" in output
    after = result_of(projects[source] / "sweeps/sweep")
    assert [trial["status"] for trial in before["trials"]] == ["finished", "interrupted"]
    assert [(trial["status"], trial["restarts"]) for trial in after["trials"]] == [("finished", 0), ("finished", 1)]
    client = MlflowClient(after["mlflow"]["tracking_uri"])
    assert after["mlflow"]["run_id"] in after["mlflow"]["compare_url"]
    assert client.get_run(after["trials"][0]["mlflow_run_id"]).info.run_name == "t000 baseline"
    for trial in after["trials"]:
        rates, losses = (client.get_metric_history(trial["mlflow_run_id"], key) for key in ("scheduled_lr", "loss"))
        assert sorted(each.step for each in rates) == sorted(each.step for each in losses) != []
    assert after["trials"][0]["evaluations"] == before["trials"][0]["evaluations"]
    for name in ("sweeps/sweep/trials/t000.weights", "sweeps/sweep/trials/t001.weights"):
        assert (projects[source] / name).read_bytes() == (finished[0] / name).read_bytes()
