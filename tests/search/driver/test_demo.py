"""The demo, run once for real: Ray, Optuna, MLflow and gloo ranks."""

import html
import ipaddress
import json
import signal
import sqlite3
import urllib.request
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from mlflow import MlflowClient

from search._cli.main import main
from search._store.metrics import ACCURACIES
from tests.search.commands import free_port, started, wait_for, yolosweep
from tests.support import DEMO_CFG
from trainers._darknet.architecture import read_architecture
from trainers._darknet.cfg import read_cfg
from trainers._darknet.recipe import read_recipe
from trainers._darknet.scaling import baseline_of
from trainers._darknet.weights import read_weights
from trainers._datasets.reading import read_dataset
from trainers._evaluation.detection import detect
from trainers._model.boxes import iou
from trainers._model.network import Network

pytestmark = pytest.mark.slow


def test_the_winner_has_learned_and_the_verdict_rests_on_fresh_seeds(demo):
    verdict, reruns = demo.result["verdict"], [each for each in demo.trials.values() if each["role"] == "confirm"]
    assert (demo.result["format"], demo.result["status"], verdict["winner"]) == (1, "finished", demo.best["id"])
    assert demo.best["map50"] >= 0.7
    theirs, ours = ([each for each in reruns if each["rerun_of"] == verdict[side]] for side in ("baseline", "finalist"))
    assert [each["seed"] for each in theirs] == [each["seed"] for each in ours] == [1, 2, 3]
    delta = np.mean([each["map50"] for each in ours]) - np.mean([each["map50"] for each in theirs])
    assert verdict["map50_delta"] == pytest.approx(delta)
    assert verdict["speedup_interval"][0] < verdict["speedup"] < verdict["speedup_interval"][1]
    assert all(earlier["ended_at"] <= later["started_at"] for earlier, later in pairwise(reruns))
    # On a busy machine the first finalist may fail, and then a second one follows.
    assert [each["rerun_of"] == verdict["baseline"] for each in reruns[:6]] == [True, False, False, True, True, False]
    # A rerun that follows one of its own side finds its workers started. The baseline's never take the finalist's.
    starts = [each["start_up_s"] for each in reruns]
    assert max(starts[2], starts[4]) < starts[3]
    assert demo.trials["t000"]["noise_scale"] > 0
    assert 1 < len(demo.result["profiles"]) < 8


def test_the_controls_run_to_the_end_and_every_trial_is_valid(demo):
    keys = ("role", "status", "gpus", "global_batch", "subdivisions", "learning_rate", "images_seen", "updates")
    assert [tuple(demo.trials[name][key] for key in keys) for name in ("t000", "t001")] == [
        ("baseline", "finished", 1, 16, 2, 0.004, 4800, 300),
        ("linear", "finished", 2, 32, 2, 0.008, 4800, 150),
    ]
    assert sum(trial["role"] != "confirm" for trial in demo.trials.values()) == 4
    for trial in demo.trials.values():
        assert trial["status"] in ("finished", "pruned", "diverged")
        assert trial["micro_batch"] * trial["gpus"] * trial["subdivisions"] == trial["global_batch"]
        assert trial["learning_rate"] == pytest.approx(0.004 * trial["global_batch"] / 16 * trial["lr_factor"])
        assert trial["images_seen"] == trial["updates"] * trial["global_batch"]
        assert (trial["device"], trial["energy_j"], trial["predicted_gpu_hours"]) == ("cpu", None, None)
    assert demo.best["images_per_s"] == pytest.approx(4800 / demo.best["train_s"], rel=0.3)


def test_the_result_follows_the_sweep_while_it_runs(demo):
    running = [snapshot for snapshot in demo.snapshots if snapshot["status"] == "running"]
    assert len({len(snapshot["trials"]) for snapshot in running}) > 2
    assert {snapshot["best"] for snapshot in running} == {None}


def test_the_output_ends_with_the_verdict_the_table_and_the_way_to_mlflow(demo):
    lines = demo.output.splitlines()
    assert lines[-1].startswith("Open MLflow: ")
    assert lines[-1].endswith(" ui sweeps/demo")
    assert "2 CPU ranks" in demo.output
    top = next(at for at, line in enumerate(lines) if line and demo.result["reason"].startswith(line))
    assert sum(line.endswith(" train sweeps/demo") for line in lines[top:]) == 1
    table = lines[next(at for at, line in enumerate(lines) if line.startswith("trial ")) :]
    assert {"t000", "t001", demo.best["id"], demo.result["verdict"]["finalist"]} < {line[:4] for line in table}
    assert [line for line in lines if "GPU" in line and not line.startswith("warning: this machine")] == [
        "  ! The ranks were CPU processes: their timings say nothing about GPUs."
    ]
    assert not any(word in demo.output for word in ("WARNING", "INFO", "Warning", "pid=", "Traceback"))


def test_nothing_leaves_this_machine(demo):
    addresses = [ipaddress.ip_address(address.removeprefix("::ffff:")) for address in demo.addresses]
    assert addresses
    assert all(address.is_loopback for address in addresses)
    assert any("raylet" in program for program in demo.programs)
    assert not any("UsageStatsHead" in program or "DashboardAgent" in program for program in demo.programs)


def test_mlflow_holds_the_sweep(demo):
    assert demo.result["mlflow"]["tracking_uri"] == f"sqlite:///{demo.work}/mlruns/mlflow.db"
    client = MlflowClient(demo.result["mlflow"]["tracking_uri"])
    parent = client.get_run(demo.result["mlflow"]["run_id"])
    assert len(client.search_runs([demo.result["mlflow"]["experiment_id"]])) == 1 + len(demo.trials)
    assert parent.data.metrics["speedup"] == demo.result["verdict"]["speedup"]
    assert (parent.info.status, parent.data.tags["best"]) == ("FINISHED", demo.best["id"])
    assert demo.result["reason"] in html.unescape(parent.data.tags["mlflow.note.content"])
    [model] = client.get_run(demo.best["mlflow_run_id"]).outputs.model_outputs
    assert demo.result["mlflow"]["model_uri"] == f"models:/{model.model_id}"
    for name in ("best.cfg", "best.weights", "result.json", "report.html", "trials.csv"):
        copy = Path(client.download_artifacts(parent.info.run_id, name, demo.work))
        assert copy.read_bytes() == (demo.folder / name).read_bytes()
    for trial in demo.trials.values():
        run = client.get_run(trial["mlflow_run_id"])
        assert run.info.status != "RUNNING"
        assert run.data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert (run.data.tags["status"], run.data.tags["role"]) == (trial["status"], trial["role"])
        assert run.data.tags["outcome"] == ("winner" if trial == demo.best else trial["status"])
        assert run.info.run_name.startswith(f"{trial['id']} ")
        assert len(run.info.run_name) <= 16
        assert f"{trial['gpus']} CPU rank" in run.data.tags["mlflow.note.content"]
        assert set(run.data.params) & set(run.data.metrics) <= {"precision"}
        assert run.inputs.dataset_inputs[0].dataset.digest == parent.data.tags["dataset_sha256"][:32]
        assert run.data.tags["torch"] == torch.__version__
        assert {"ray", "optuna", "mlflow", "device_name", "precision"} < set(run.data.tags)
        for key in ("gpus", "global_batch", "subdivisions", "micro_batch", "learning_rate", "lr_factor", "seed"):
            assert float(run.data.params[key]) == trial[key]
        for key in (*ACCURACIES, "images_per_s", "peak_memory_mib", "train_s", "data_wait_share"):
            assert run.data.metrics.get(key) == trial[key], key
    curves = {key: client.get_metric_history(demo.trials["t000"]["mlflow_run_id"], key) for key in ("map50", "loss")}
    assert sorted(point.step for point in curves["map50"]) == [1200, 2400, 3600, 4800]
    loss = [point.value for point in sorted(curves["loss"], key=lambda point: point.step)]
    assert len(loss) > 40
    assert loss[-1] < loss[0] / 10
    assert {each.key: each.value for each in client.get_logged_model(model.model_id).metrics} == {
        key: demo.best[key] for key in ACCURACIES
    }
    steps = [point.step for point in client.get_metric_history(demo.best["mlflow_run_id"], "map50")]
    assert sorted(steps) == [each["images_seen"] for each in demo.best["evaluations"]]


def test_the_database_is_versioned(demo):
    with closing(sqlite3.connect(demo.folder / "sweep.db")) as database:
        assert database.execute("PRAGMA user_version").fetchone() == (1,)
        stored = {name: json.loads(text) for name, text in database.execute("SELECT * FROM trials")}
    for name, trial in demo.trials.items():
        optimizer = {"recipe": "sgd"}.get(stored[name]["optimizer"], stored[name]["optimizer"])
        assert (stored[name] | {"optimizer": optimizer}).items() <= trial.items()


def test_the_best_cfg_reads_back_as_the_winner(demo):
    recipe = read_recipe(read_cfg(demo.folder / "best.cfg"))
    read = baseline_of(recipe, demo.best["gpus"], "alexeyab")
    assert (read.layout.global_batch, read.layout.subdivisions, read.learning_rate) == tuple(
        demo.best[key] for key in ("global_batch", "subdivisions", "learning_rate")
    )
    assert recipe.schedule.images == 12800
    assert DEMO_CFG.read_text().splitlines()[0] in (demo.folder / "best.cfg").read_text()


def test_eval_gives_the_winners_map(demo, capsys):
    assert main(["eval", str(demo.folder / "best.cfg"), str(demo.folder / "best.weights"), "demo", "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores["map50"] == pytest.approx(demo.best["map50"], abs=1e-3)
    assert scores["map50_95"] == pytest.approx(demo.best["map50_95"], abs=1e-3)
    for key in ("precision", "recall"):
        assert scores[key] == pytest.approx(demo.best[key], abs=0.01)
    assert [entry["name"] for entry in scores["classes"]] == ["disc", "square", "triangle"]


@pytest.mark.skipif(not hasattr(cv2.dnn, "readNetFromDarknet"), reason="needs OpenCV 4")
def test_opencv_loads_the_winner_and_gives_our_detections(demo, demo_data):
    cfg, weights = demo.folder / "best.cfg", demo.folder / "best.weights"
    architecture = read_architecture(read_cfg(cfg))
    network = Network(architecture)
    network.load(read_weights(weights, architecture, whole=True))
    paths = read_dataset(demo_data).val.images[:40]
    opencv = cv2.dnn.readNetFromDarknet(str(cfg), str(weights))
    compared = 0
    for path, ours in zip(paths, detect(network, paths, 8, 1), strict=True):
        opencv.setInput(cv2.dnn.blobFromImage(cv2.imread(path), 1 / 255, (64, 64), swapRB=True))
        [rows] = opencv.forward(opencv.getUnconnectedOutLayersNames())
        # OpenCV gives every position, before suppression.
        theirs = np.array([[*row[:4], row[5 + c], c] for row in rows for c in range(3) if row[5 + c] > 0.25])
        for detection in ours[ours[:, 4] > 0.3]:
            assert np.abs(theirs - detection).max(axis=1).min() < 2e-3
            compared += 1
        for candidate in theirs:
            rivals = ours[(ours[:, 5] == candidate[5]) & (ours[:, 4] > candidate[4] - 2e-3)]
            assert iou(torch.tensor(rivals[:, :4]), torch.tensor(candidate[:4]).float()).max() > 0.45
    assert compared > 40


def test_ui_serves_the_sweep_from_any_folder(demo, tmp_path):
    port = free_port()
    url = f"http://127.0.0.1:{port}/api/2.0/mlflow/runs/get?run_id={demo.best['mlflow_run_id']}"
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with started(yolosweep("ui", demo.folder, "--port", port), tmp_path) as command:
        run = wait_for(lambda: json.load(opener.open(url, timeout=30)))["run"]
        listening = [c.laddr.ip for p in command.processes() for c in p.net_connections() if c.status == "LISTEN"]
        command.process.send_signal(signal.SIGTERM)
    assert run["info"]["run_name"].startswith(demo.best["id"])
    assert set(listening) == {"127.0.0.1"}
