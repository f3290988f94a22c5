"""`export` and `latency`, from the command line to the file and to MLflow."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from search._cli.main import _FORMATS, main
from search._cli.output_file import write_folder
from search._mlflow.experiment import open_experiment
from search._mlflow.location import Store
from tests.exports import lively_network, write_network
from tests.support import ROOT, demo_text
from trainers._evaluation.detection import detect
from trainers._export import formats, onnx_graph, onnx_session
from trainers._export.formats import FORMATS
from trainers._io.errors import InputError

NETWORK = ["net.cfg", "net.weights"]
TENSORFLOW = ("savedmodel", "graphdef")


@pytest.fixture(scope="module")
def project(tmp_path_factory, demo_data):
    """Labels the images with the network's own detections, so that its mAP is high and falls with any fault."""
    folder, network = tmp_path_factory.mktemp("project"), lively_network(demo_text())
    write_network(folder, demo_text(), network)
    for split in ("train", "val"):
        (folder / split).mkdir()
        images = [shutil.copy(image, folder / split) for image in sorted(demo_data.parent.glob(f"{split}/000?.jpg"))]
        for image, rows in zip(images, detect(network, images, 8, 1), strict=True):
            inside = rows[(abs(rows[:, :2] - 0.5) + rows[:, 2:4] / 2 < 0.5).all(axis=1)][:20]
            lines = (f"{label:.0f} {x} {y} {width} {height}\n" for x, y, width, height, _, label in inside)
            Path(image).with_suffix(".txt").write_text("".join(lines))
    (folder / "data.yaml").write_text("train: train\nval: val\nnames: ['=1+1', '<b>ü', c]\n")
    return folder


@pytest.fixture(autouse=True)
def in_the_project(project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "project"))
    monkeypatch.setitem(sys.modules, "tensorrt", None)


@pytest.fixture
def wrong_onnx(monkeypatch):
    monkeypatch.setitem(onnx_graph._ACTIVATIONS, "leaky", lambda graph, x: graph.op("Neg", x))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return Store.named(f"sqlite:///{tmp_path_factory.mktemp('store')}/mlflow.db")


def export(kind, *more, out="out/model"):
    return main(["export", *NETWORK, "--format", kind, "-o", out, *more])


def latency(store, *more):
    return main(["latency", *NETWORK, "data.yaml", "--runs", "5", "--tracking-uri", store.uri, *more])


def test_the_command_line_offers_every_format():
    assert tuple(FORMATS) == _FORMATS


@pytest.mark.parametrize("kind", ["torchscript", "onnx", "onnx-fp16", "onnx-int8"])
def test_export_writes_the_file_and_says_how_close_it_is(capfd, kind):
    assert export(kind, "--data", "data.yaml") == 0
    out, err = capfd.readouterr()
    wrote, checked = out.splitlines()
    assert wrote == f"Wrote out/model: {kind}, {Path('out/model').stat().st_size:,} bytes"
    assert checked.startswith("Checked against PyTorch on 8 validation images: boxes differ by ")
    assert err == ""


@pytest.mark.parametrize(("data", "classes"), [([], ["0", "1", "2"]), (["--data", "data.yaml"], ["=1+1", "<b>ü", "c"])])
def test_classes_have_the_dataset_s_names_or_else_numbers(capsys, data, classes):
    assert export("onnx", *data) == 0
    assert ("8 generated images" in capsys.readouterr().out) == (not data)
    session = onnx_session.open_session(Path("out/model").read_bytes(), 1)
    assert json.loads(session.get_modelmeta().custom_metadata_map["yolosweep"])["classes"] == classes


def test_a_failed_check_leaves_the_older_file(capsys, wrong_onnx):
    Path("model").write_text("older")
    assert export("onnx", out="model") == 1
    assert "onnx is too far from PyTorch, so nothing was written" in capsys.readouterr().err
    assert Path("model").read_text() == "older"


@pytest.mark.parametrize(("gain", "message"), [(1e6, "which fp16 cannot hold"), (1e-6, "--format onnx rounds less")])
def test_outputs_or_weights_beyond_fp16_are_refused_in_fp16_alone(capsys, gain, message):
    network = lively_network(demo_text())
    with torch.no_grad():
        network.blocks[0].norm.weight *= gain
        network.blocks[0].norm.bias *= gain
        network.blocks[1].kernel /= gain
    write_network(Path(), demo_text(), network)
    assert (export("onnx"), export("onnx-fp16")) == (0, 1)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("out", [*NETWORK, "data.yaml", "val/0001.jpg"])
def test_an_input_is_never_overwritten(capsys, out):
    before = Path(out).read_bytes()
    assert export("onnx", "--data", "data.yaml", out=out) == 2
    assert "never overwritten" in capsys.readouterr().err
    assert Path(out).read_bytes() == before


@pytest.mark.parametrize(
    ("damaged", "content", "message"),
    [
        ("net.weights", b"<html>" * 9, "net.weights: is not a Darknet .weights file"),
        ("data.yaml", b"train: train\nval: val\nnames: [a, b, c, d]", "classes=3, but the dataset has 4"),
    ],
)
def test_bad_input_exits_2(capsys, damaged, content, message):
    Path(damaged).write_bytes(content)
    assert export("onnx-int8", "--data", "data.yaml") == 2
    assert message in capsys.readouterr().err
    assert not Path("out").exists()


def test_int8_needs_a_dataset(capsys):
    assert export("onnx-int8") == 2
    assert "--data" in capsys.readouterr().err


def test_a_folder_replaces_only_an_earlier_export():
    for content in (b"older", b"newer"):
        write_folder(Path("out/model"), {"a": content, "extra/marker": b""}, "extra/marker")
        assert Path("out/model/a").read_bytes() == content
    before = sorted(Path().rglob("*"))
    for out, message in ((".", "not an earlier export"), ("net.cfg", "cannot be used as a folder")):
        with pytest.raises(InputError, match=message):
            write_folder(Path(out), {"a": b"", "extra/marker": b""}, "extra/marker")
    assert sorted(Path().rglob("*")) == before


def test_tensorflows_formats_name_their_extra(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx2tf", None)
    assert [export(kind) for kind in TENSORFLOW] == [1, 1]
    assert capsys.readouterr().err.count("not installed. Run: pip install 'yolosweep[tensorflow]'") == 2


@pytest.mark.parametrize(("kind", "package"), [("onnx-fp16", "onnxruntime"), ("tensorrt", "tensorrt")])
def test_a_missing_package_is_named_with_its_extra(capsys, monkeypatch, kind, package):
    monkeypatch.setitem(sys.modules, package, None)
    assert export(kind) == 1
    remedy = f"pip install 'yolosweep[{kind.partition('-')[0]}]'"
    assert capsys.readouterr().err == f"error: {kind} cannot be exported: {package} is not installed. Run: {remedy}\n"


def test_a_broken_package_is_named_with_its_error(capsys, monkeypatch, tmp_path):
    (tmp_path / "tensorrt.py").write_text("raise OSError('libnvinfer.so is missing')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "tensorrt")
    assert export("tensorrt") == 1
    assert "tensorrt cannot be imported (libnvinfer.so is missing)" in capsys.readouterr().err


def test_tensorrt_without_a_gpu_says_so(capsys, monkeypatch):
    monkeypatch.setitem(formats._PACKAGES, "tensorrt", ())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert export("tensorrt") == 1
    assert "no CUDA device" in capsys.readouterr().err


def test_torchscript_needs_no_extra_and_telemetry_is_off_before_a_runtime_loads():
    script = (
        "import os, sys; sys.modules.update(onnx=None, onnxruntime=None); from search._cli.main import main\n"
        f"print(main({['export', *NETWORK, '--format', 'torchscript', '-o', 'model']}), "
        "os.environ['ORT_DISABLE_TELEMETRY'])"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT), "ORT_DISABLE_TELEMETRY": "0"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert (done.stdout.splitlines()[-1], done.stderr) == ("0 1", "")


@pytest.mark.slow
def test_latency_measures_each_format_and_logs_the_same_figures(capfd, store):
    assert main(["eval", *NETWORK, "data.yaml", "--json"]) == 0
    evaluated = json.loads(capfd.readouterr().out)
    assert export("onnx", "--data", "data.yaml") == 0
    capfd.readouterr()
    assert latency(store, "--json") == 0
    document = json.loads(capfd.readouterr().out)
    rows = {row["format"]: row for row in document["formats"]}

    converted = TENSORFLOW if find_spec("onnx2tf") else ()
    absent = {"tensorrt", *TENSORFLOW} - set(converted)
    assert [(kind, row["status"]) for kind, row in rows.items()] == [
        (kind, "not_run" if kind in absent else "ok") for kind in ("pytorch", *FORMATS)
    ]
    assert "tensorrt is not installed" in rows["tensorrt"]["reason"]
    assert rows["pytorch"]["map50"] == evaluated["map50"] > 0.2
    exact = dict.fromkeys(("torchscript", "onnx", *converted), 0.002)
    for kind, within in (exact | {"onnx-fp16": 0.02, "onnx-int8": 0.2}).items():
        assert rows[kind]["map50"] == pytest.approx(evaluated["map50"], abs=within)
        assert 0 < rows[kind]["median_ms"] <= rows[kind]["p99_ms"]
    assert rows["onnx-int8"]["map50_95"] != rows["onnx"]["map50_95"]
    assert rows["onnx"]["size_bytes"] == Path("out/model").stat().st_size > rows["onnx-int8"]["size_bytes"]
    assert document["versions"]["onnxruntime"] == onnx_session.onnxruntime.__version__

    client, experiment = open_experiment(store, "latency")
    parent = client.get_run(document.pop("mlflow_run_id"))
    assert (parent.info.status, parent.data.tags["cpu"]) == ("FINISHED", document["hardware"]["cpu"])
    assert json.loads(Path(client.download_artifacts(parent.info.run_id, "latency.json", ".")).read_text()) == document
    children = client.search_runs([experiment], f"tags.mlflow.parentRunId = '{parent.info.run_id}'")
    assert {run.data.params["format"]: (run.data.metrics, run.data.tags.get("reason")) for run in children} == {
        kind: ({key: value for key, value in row.items() if isinstance(value, int | float)}, row["reason"])
        for kind, row in rows.items()
    }


@pytest.mark.slow
def test_the_table_names_what_failed_and_what_was_not_run(capsys, store, wrong_onnx):
    assert latency(store, "--format", "tensorrt", "--format", "onnx", "--format", "onnx") == 1
    out, err = capsys.readouterr()
    table, notes = out.split("\n\n")
    _, pytorch, tensorrt, onnx = (line.split() for line in table.splitlines())
    assert tensorrt == ["tensorrt", "not", "run"]
    assert onnx[-3:] == ["failed", "its", "check"]
    assert float(onnx[5]) < float(pytorch[5]) / 2
    for text in ("tensorrt was not run: tensorrt is not installed", "onnx is too far", "Hardware: ", torch.__version__):
        assert text in notes
    assert err == "error: tensorrt could not be run\n"


@pytest.mark.slow
def test_a_store_that_fails_at_the_end_costs_no_figure(capsys, store, monkeypatch):
    monkeypatch.setattr("mlflow.MlflowClient.log_dict", lambda *_: 1 / 0)
    assert latency(store, "--format", "onnx", "--json", "--experiment", "full disk") == 1
    out, err = capsys.readouterr()
    assert (len(json.loads(out)["formats"]), json.loads(out)["mlflow_run_id"]) == (2, None)
    assert "the table is not in MLflow" in err
    client, experiment = open_experiment(store, "full disk")
    assert [run.info.status for run in client.search_runs([experiment], "tags.role = 'latency'")] == ["FAILED"]


@pytest.mark.slow
def test_a_store_that_cannot_be_opened_is_refused_before_any_measurement(capsys):
    assert latency(Store("nonsense://x")) == 2
    out, err = capsys.readouterr()
    assert (out, "the MLflow store cannot be opened" in err) == ("", True)
