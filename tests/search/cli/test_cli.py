"""Commands that end before any training."""

import io
import json
import signal
import socket
import sys
from pathlib import Path

import pytest

from search._cli.main import main
from search._mlflow.location import Store
from search._plan.inputs import read_inputs
from search._store.folder import claimed, default_folder, set_aside
from tests.search.commands import write_sweep
from tests.support import DEMO_CFG, demo_cfg, demo_text
from trainers._darknet.architecture import read_architecture
from trainers._model.network import Network


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)


def refusal(capsys, *arguments):
    assert main(list(arguments)) == 2
    [message] = capsys.readouterr().err.splitlines()
    return message


@pytest.mark.parametrize(
    ("text", "cfg", "message"),
    [
        ("budgt: 1", None, "error: sweep.yaml:3: unknown key 'budgt'"),
        ("", demo_text(learning_rate="0,004"), "error: net.cfg:14: learning_rate must be a number"),
        ("", demo_text(classes=11, mask=0), "the dataset has 3. Set classes=3 in each [yolo], and filters=8"),
        ("weights: net.cfg", None, "error: net.cfg: is not a Darknet .weights file"),
        ("devices: [99]", None, "error: sweep.yaml:3: devices names GPU 99"),
        ("tracking_uri: nonsense://x", None, "the MLflow store cannot be opened"),
        ("tracking_uri: sqlite:///sweeps/sweep/a.db", None, "inside the sweep's folder"),
    ],
    ids=["sweep", "cfg", "classes", "weights", "devices", "store", "store-inside"],
)
def test_bad_input_exits_2_before_ray_starts_or_anything_is_written(tmp_path, capsys, text, cfg, message):
    write_sweep(tmp_path, text, cfg)
    assert message in refusal(capsys, "run", "sweep.yaml")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["net.cfg", "sweep.yaml"]
    assert "ray" not in sys.modules


def test_a_cluster_that_does_not_answer_is_reported_at_once(tmp_path, capsys):
    write_sweep(tmp_path, "")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert "no Ray cluster answers" in refusal(capsys, "run", "sweep.yaml", "--address", address)


def test_a_folder_with_other_files_is_never_used(tmp_path, capsys):
    write_sweep(tmp_path, "")
    assert "not a sweep's" in refusal(capsys, "run", "sweep.yaml", "--out", ".", "--fresh")


def test_fresh_sets_a_sweep_aside_and_deletes_nothing(tmp_path):
    folder = tmp_path / "out"
    for number in range(3):
        with claimed(folder):
            set_aside(folder)
            (folder / "sweep.db").write_text(str(number))
    assert [path.read_text() for path in sorted(tmp_path.glob("*/sweep.db"))] == ["2", "0", "1"]


@pytest.mark.parametrize("name", ["../up", "/etc", "..", "a/b", " "])
def test_a_name_cannot_lead_out_of_the_sweeps_folder(name):
    assert default_folder(name).resolve().parent == Path("sweeps").resolve()


def test_init_writes_a_demo_that_reads_and_overwrites_nothing(tmp_path, capsys):
    assert main(["init", "--demo"]) == main(["init", "--demo"]) == 0
    assert read_inputs(Path("sweep.yaml")).trainer.text == DEMO_CFG.read_text()
    assert "sweep.yaml: already exists" in refusal(capsys, "init")
    assert "data: demo" in Path("sweep.yaml").read_text()


def test_the_starter_sweep_says_what_to_fill_in(capsys):
    assert main(["init"]) == 0
    assert main(["run", "sweep.yaml"]) == 2
    cfg, data = capsys.readouterr().err.splitlines()
    assert "sweep.yaml:3: cfg names 'yolov4-tiny.cfg'" in cfg
    assert "sweep.yaml:4: data names" in data


def test_a_class_name_that_the_locale_lacks_is_escaped(tmp_path, demo_data, monkeypatch):
    splits = {"train": str(demo_data.parent / "train"), "val": str(demo_data.parent / "val")}
    Path("data.yaml").write_text(json.dumps(splits | {"names": ["café", "b", "c"]}))
    Path("a.weights").write_bytes(Network(read_architecture(demo_cfg())).weights(0).to_bytes())
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(["eval", str(DEMO_CFG), "a.weights", "data.yaml"]) == 0
    assert b"caf\\xe9 " in sys.stdout.buffer.getvalue()


def test_ui_without_a_store_creates_none(tmp_path, capsys):
    assert "no MLflow store" in refusal(capsys, "ui")
    assert list(tmp_path.iterdir()) == []


def test_the_store_comes_from_the_sweep_then_the_environment_and_hides_passwords(tmp_path, monkeypatch):
    assert Store.named(None).uri == f"sqlite:///{tmp_path}/mlruns/mlflow.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "postgresql://me:se@cret@localhost/db?password=secret")
    store = Store.named(None)
    assert store.public_uri == "postgresql://localhost/db"
    assert "cret" not in store.without_secrets(ValueError(f"cannot open {store.uri}"))
    assert Store.named("sqlite:///a.db").database == tmp_path / "a.db"
