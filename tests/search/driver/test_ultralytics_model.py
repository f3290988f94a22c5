"""From a saved args.yaml to a shipped model in the native trainer: `init`, a sweep, `train`, and what comes next."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import cv2
import mlflow.pyfunc
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import yaml
from mlflow import MlflowClient

from search._cli.main import main
from tests.backends import needs_ultralytics, run_yolo, write_data
from tests.search.commands import result_of, started, yolosweep
from tests.ultralytics_models import TWO_HEADS, defaults

pytestmark = [pytest.mark.slow, needs_ultralytics, pytest.mark.xdist_group("ultralytics-model")]
RECIPE = {"model": "/elsewhere/small.yaml", "data": "/elsewhere/data.yaml", "imgsz": 64, "epochs": 24, "batch": 16}
RECIPE |= {"nbs": 16, "optimizer": "AdamW", "lr0": 0.01, "close_mosaic": 16, "scale": 0.2, "warmup_bias_lr": 0.01}
KEYS = {
    "search": {"gpus": 1, "global_batch": [16, 32], "subdivisions": 1, "optimizer": "recipe"},
    "budget": {"trials": 2, "confirm_seeds": 0},
}
AS_A_USER = """
import json
from ultralytics import YOLO
model = YOLO("out/train/last.pt")
box = model.val(plots=False, workers=0).box
[found] = model.predict(sorted(__import__("glob").glob("data/images/val/*"))[0], verbose=False)
model.export(format="torchscript")
print(json.dumps({"map50": box.map50, "map50_95": box.map, "boxes": found.boxes.data.tolist(), "names": model.names}))
"""


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    home = tmp_path_factory.mktemp("shapes")
    write_data(home / "data")
    (home / "small.yaml").write_bytes(TWO_HEADS)
    (run := home / "runs" / "detect" / "train").mkdir(parents=True)
    (run / "args.yaml").write_text(yaml.safe_dump(defaults() | RECIPE))
    with started(yolosweep("init"), home) as command:
        command.finish()
    (home / "sweep.yaml").write_text(json.dumps(yaml.safe_load((home / "sweep.yaml").read_text()) | KEYS))
    with started(yolosweep("run", "sweep.yaml", "--out", "out"), home) as command:
        output = command.finish()
    with started(yolosweep("train", "out"), home) as command:
        command.finish()
    out = home / "out"
    return SimpleNamespace(home=home, out=out, output=output, result=result_of(out), training=result_of(out / "train"))


@pytest.fixture(scope="module")
def in_ultralytics(shipped):
    (settings := shipped.home / "own-settings" / "Ultralytics").mkdir(parents=True)
    (settings / "Arial.ttf").touch()
    variables = os.environ | {"YOLO_CONFIG_DIR": str(settings.parent), "YOLO_OFFLINE": "1", "YOLO_VERBOSE": "false"}
    done = subprocess.run([sys.executable, "-c", AS_A_USER], cwd=shipped.home, env=variables, capture_output=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def test_the_sweep_speaks_ultralytics_terms(shipped):
    result, (baseline, linear) = shipped.result, shipped.result["trials"]
    assert (result["trainer"], result["name"], result["darknet_command"]) == ("native", shipped.home.name, None)
    assert (baseline["status"], baseline["optimizer"], linear["arguments"]["nbs"]) == ("finished", "adamw", "32")
    assert "ran as batch=16 nbs=16 lr0=0.01 epochs=24" in shipped.output
    metrics = MlflowClient(result["mlflow"]["tracking_uri"]).get_run(baseline["mlflow_run_id"]).data.metrics
    assert metrics["loss"] == pytest.approx(sum(metrics[f"{part}_loss"] for part in ("box", "cls", "dfl")))
    page = (shipped.out / "report.html").read_text()
    assert all(text in page for text in ('id="box_loss"', 'id="dfl_loss"', ">nbs<", ">lr0<", "best.yaml"))


def test_train_repeats_the_winner_and_eval_gives_its_score(shipped, capsys):
    [best] = [trial for trial in shipped.result["trials"] if trial["id"] == shipped.result["best"]]
    assert shipped.training["last"]["map50"] == best["map50"] > 0.3
    assert main(["eval", str(shipped.out / "best.pt"), str(shipped.home / "data" / "data.yaml"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["map50"] == pytest.approx(best["map50"], abs=1e-4)
    assert main(["eval", str(shipped.out / "best.pt"), "demo"]) == 2
    assert "names class 0 'a', but the dataset names it 'disc'" in capsys.readouterr().err


def test_plain_ultralytics_loads_validates_and_exports_the_weights(shipped, in_ultralytics):
    assert in_ultralytics["names"] == {"0": "a", "1": "b", "2": "c"}
    for key in ("map50", "map50_95"):
        assert in_ultralytics[key] == pytest.approx(shipped.training["last"][key], abs=0.01)
    assert (shipped.out / "train" / "last.torchscript").stat().st_size


def test_the_handed_over_command_fine_tunes_the_weights(shipped):
    words = shlex.split(shipped.result["ultralytics_command"])
    assert words[:3] == ["yolo", "train", f"cfg={shipped.out}/best.yaml"]
    batch = yaml.safe_load((shipped.out / "best.yaml").read_text())["batch"]
    steps = run_yolo(shipped.home, [*words, f"model={shipped.out}/best.pt", "epochs=1"])
    assert [step["passes"] for step in steps] == [[batch]] * (96 // batch)


def test_an_onnx_export_takes_letterboxed_images(shipped, in_ultralytics, tmp_path):
    assert main(["export", str(shipped.out / "train/last.pt"), "--format", "onnx", "-o", str(tmp_path / "a.onnx")]) == 0
    session = onnxruntime.InferenceSession(tmp_path / "a.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["yolosweep"])["classes"] == ["a", "b", "c"]
    image = cv2.imread(str(min((shipped.home / "data/images/val").iterdir())), cv2.IMREAD_COLOR_RGB)
    [boxes], [scores] = session.run(None, {"images": np.float32(image.transpose(2, 0, 1)[None] / 255)})
    (x, y, width, height), best = 64 * boxes[scores.max(axis=1).argmax()], in_ultralytics["boxes"][0]
    corners = np.clip([x - width / 2, y - height / 2, x + width / 2, y + height / 2], 0, 64)
    assert [*corners, scores.max()] == pytest.approx(best[:5], abs=0.01)


def test_the_mlflow_model_finds_the_objects(shipped):
    mlflow.set_tracking_uri(shipped.training["mlflow"]["tracking_uri"])
    try:
        model = mlflow.pyfunc.load_model(shipped.training["mlflow"]["model_uri"])
        folder = mlflow.artifacts.download_artifacts(shipped.training["mlflow"]["model_uri"])
    finally:
        mlflow.set_tracking_uri(None)
    assert "ultralytics-opencv-headless==8." in Path(folder, "requirements.txt").read_text()
    images = sorted((shipped.home / "data/images/val").iterdir())
    found = model.predict(pd.DataFrame({"image": [path.read_bytes() for path in images]}))
    best = found.loc[found["score"].idxmax()]
    labels = np.loadtxt(shipped.home / "data/labels/val" / f"{images[best['image']].stem}.txt", ndmin=2)
    centre = (best["x_min"] + best["x_max"]) / 2, (best["y_min"] + best["y_max"]) / 2
    assert np.abs(64 * labels[:, 1:3] - centre).max(axis=1).min() < 3
