"""`init` in the folders that users have."""

import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import yaml

from search._cli.main import main
from search._core.config import read_sweep
from tests.support import demo_text

DATA = "train: images/train\nval: images/val\nnames: [a]\n"


def args_yaml(model, data, task="detect"):
    return f"task: {task}\nmode: train\nmodel: {model}\ndata: {data}\nepochs: 3\n"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "drones: #1").mkdir()
    monkeypatch.chdir(folder)


def init(files):
    for age, (name, text) in enumerate(reversed(files.items())):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
        os.utime(name, (10**9 - age,) * 2)
    assert main(["init"]) == main(["init"]) == 0
    sweep, file = read_sweep(Path("sweep.yaml"))
    assert sweep.name == "drones: #1"
    return sweep.cfg, sweep.data, file.text("recipe")


def test_a_cfg_and_its_data_file():
    files = {"setup.cfg": "[metadata]\nname=x\n", "cfg/my net.cfg": demo_text(), "a.yaml": DATA, "data/obj.data": ""}
    assert init(files) == ("cfg/my net.cfg", "data/obj.data", None)


def test_a_dataset_alone_gets_the_usual_model():
    files = {
        "broken.yaml": "a: [",
        "params.yaml": "train: {seed: 1}",
        ".venv/data.yaml": DATA,
        "sets/uav/data.yaml": DATA,
    }
    assert init(files) == ("yolo26n.pt", "sets/uav/data.yaml", None)


def test_an_ultralytics_model_without_a_training_is_shown_the_recipe_that_it_gets():
    defaults = yaml.safe_load((Path(find_spec("ultralytics").origin).parent / "cfg/default.yaml").read_text())
    init({"data.yaml": DATA})
    shown = yaml.safe_load(Path("sweep.yaml").read_text().replace("# recipe:", "recipe:"))["recipe"]
    assert shown == {key: defaults[key] for key in ("epochs", "imgsz", "batch")}


def test_the_newest_training_gives_the_recipe_and_offers_its_weights(capsys):
    files = {"a.yaml": DATA, "sets/uav.yaml": DATA, "net.cfg": demo_text()}
    files |= {
        "runs/detect/train/args.yaml": args_yaml("yolo11n.pt", "a.yaml"),
        "runs/detect/train2/weights/best.pt": "",
    }
    files |= {"runs/detect/train2/args.yaml": args_yaml(r"C:\models\yolo11s.pt", "/content/uav.yaml")}
    files |= {"runs/segment/train/args.yaml": args_yaml("yolo11n-seg.pt", "a.yaml", "segment")}
    assert init(files) == ("yolo11s.pt", "sets/uav.yaml", "runs/detect/train2/args.yaml")
    assert '# target: "runs/detect/train2/weights/best.pt"' in Path("sweep.yaml").read_text()
    assert "not used: runs/detect/train/args.yaml" in capsys.readouterr().out


@pytest.mark.parametrize("folder", ["cells", "runs/train"])
def test_a_training_with_a_project_and_an_edited_model_is_found(folder, capsys):
    saved = f"runs/detect/{folder}/exp/args.yaml"
    files = {"a.yaml": DATA, "models/yolo11.yaml": "", saved: args_yaml("models/yolo11s.yaml", "a.yaml")}
    assert init(files) == ("models/yolo11s.yaml", "a.yaml", saved)
    assert "No training's args.yaml" not in capsys.readouterr().out


def test_without_a_training_it_says_that_the_recipe_is_the_default(capsys):
    init({"data.yaml": DATA})
    assert "the recipe is Ultralytics' defaults" in capsys.readouterr().out


def test_a_training_whose_dataset_is_absent_gets_no_other(capsys):
    files = {"other.yaml": DATA, "runs/detect/train/args.yaml": args_yaml("yolo11n.pt", "/content/uav.yaml")}
    assert init(files)[1] != "other.yaml"
    assert "Name your data in it" in capsys.readouterr().out


def test_the_files_of_an_earlier_sweep_are_not_the_projects():
    files = {"sweeps/a/sweep.db": "", "sweeps/a/best.cfg": demo_text(), "z/z/net.cfg": demo_text(), "obj.data": ""}
    assert init(files) == ("z/z/net.cfg", "obj.data", None)


def test_a_resumed_training_does_not_give_its_own_last_weights_as_the_model(capsys):
    saved = args_yaml("runs/detect/train/weights/last.pt", "a.yaml") + "resume: runs/detect/train/weights/last.pt\n"
    files = {"a.yaml": DATA, "runs/detect/train/args.yaml": saved, "runs/detect/train/weights/last.pt": ""}
    assert init(files)[:2] == ("FIRST-MODEL.pt", "a.yaml")
    assert "Name your cfg in it" in capsys.readouterr().out


@pytest.mark.parametrize(("name", "taken"), [("dogs", "sets/dogs/data.yaml"), ("birds", "DATA.yaml")])
def test_of_datasets_with_one_file_name_only_the_trainings_own_is_taken(name, taken):
    files = {f"sets/{each}/data.yaml": DATA for each in ("cats", "dogs")}
    assert init(files | {"args.yaml": f"model: yolo11n.pt\ndata: /content/{name}/data.yaml"})[1] == taken
