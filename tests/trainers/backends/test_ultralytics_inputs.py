"""The model, the weights and the labels are those that `yolo train` would take, or a warning says how they differ."""

from dataclasses import replace

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from search._cli.load_model import read_trained
from search._plan.inputs import read_inputs
from tests.backends import MODEL, needs_ultralytics, spec_for, write_project
from tests.support import CPU
from tests.ultralytics_models import arguments_of, native_trainer, network_of
from trainers._api.messages import Layout
from trainers._api.settings import Settings
from trainers._api.trainer import WinnerConfig
from trainers._datasets.dataset import Split
from trainers._datasets.reading import read_dataset
from trainers._engine.models.ultralytics import UltralyticsModel
from trainers._model.ultralytics_network import load, save
from trainers._ultralytics.model_file import ModelFile, without_size

WINNER = WinnerConfig(
    layout=Layout(1, 8, 1), learning_rate=0.01, settings=Settings(), origin="", device="cpu", cpus=1, seed=0
)


def inputs_of(folder, cfg="small.yaml", more=""):
    sweep = write_project(folder, "native-ultralytics", more)
    sweep.write_text(sweep.read_text().replace("small.yaml", cfg))
    return read_inputs(sweep)


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("yolo11n.yaml", "yolo11.yaml"),
        ("/2024mar/yolov8s-p2.yml", "/2024mar/yolov8-p2.yml"),
        ("4x/net.yaml", "4x/net.yaml"),
        ("yolo11n.pt", "yolo11n.pt"),
    ],
)
def test_only_the_name_of_a_yaml_holds_a_size(name, family):
    assert without_size(name) == family


@pytest.mark.slow
@needs_ultralytics
def test_an_edited_yaml_without_the_size_in_its_name_replaces_the_built_in_one(tmp_path):
    (tmp_path / "yolo11.yaml").write_text(MODEL + "scales: {n: [1, 1, 64], s: [1, 2, 64]}\n")
    trainer = inputs_of(tmp_path, "yolo11s.yaml").trainer
    for each, width in (trainer, 16), (trainer.with_params({"cfg": "yolo11n.yaml"}), 8):
        network = network_of(each).detector
        assert (len(network.model), each.network.layers, network.model[0].conv.out_channels) == (4, 4, width)


@pytest.mark.slow
@needs_ultralytics
def test_weights_that_trials_cannot_use_as_expected_get_a_warning(tmp_path):
    trainer = native_trainer(ModelFile("/small.yaml", MODEL.encode()))
    network, arguments = network_of(trainer), arguments_of(trainer)
    (tmp_path / "whole.pt").write_bytes(save(network, arguments))
    assert inputs_of(tmp_path, more="weights: whole.pt").warnings == ()
    [warning] = inputs_of(tmp_path, "yolo26n.yaml", "weights: whole.pt").warnings
    assert "whole.pt fits only 0% of the parameters of yolo26n.yaml" in warning
    network.detector.fuse(verbose=False)
    (tmp_path / "odd.pt").write_bytes(save(network, arguments | {"single_cls": True}))
    fused, single = inputs_of(tmp_path, "odd.pt").warnings
    assert "odd.pt has its batch norm fused" in fused and "odd.pt was trained with single_cls" in single


@given(st.lists(st.lists(st.tuples(*[st.sampled_from([0, 0.5])] * 2), max_size=6), min_size=1, max_size=5))
def test_each_image_keeps_the_first_of_its_equal_labels(images):
    def boxes(rows):
        return np.array([(2 * kind, 0.5, 0.5, 0.5, height) for kind, height in rows], np.float32).reshape(-1, 5)

    split = Split.of([(str(index), boxes(rows)) for index, rows in enumerate(images)]).without_repeated_labels()
    for index, rows in enumerate(images):
        assert np.array_equal(split.boxes_of(index), boxes(dict.fromkeys(rows)))


@pytest.mark.slow
@needs_ultralytics
def test_repeated_labels_count_once_and_the_weights_still_name_the_dataset(tmp_path):
    write_project(tmp_path, "native-ultralytics")
    clean = read_dataset(data := tmp_path / "data" / "data.yaml")
    label = next((data.parent / "labels" / "val").iterdir())
    label.write_text(label.read_text() * 2)
    inputs = inputs_of(tmp_path)
    trainer, [warning] = inputs.trainer, inputs.warnings
    assert label.name in warning and "repeats a label of its image" in warning
    # A sweep that the first release began must go on, and Ultralytics has scored that without the repeats.
    assert (trainer.dataset.fingerprint(), trainer.dataset.corrections) == (read_dataset(data).fingerprint(), ())
    weights = UltralyticsModel(trainer.project, spec_for(trainer), CPU).weights(0)
    assert load(weights).args["data"] == str(data)
    (tmp_path / "best.pt").write_bytes(weights)
    for dataset in trainer.dataset, read_trained([tmp_path / "best.pt"], str(data)).dataset:
        assert np.array_equal(dataset.val.boxes, clean.val.boxes)


@needs_ultralytics
@pytest.mark.parametrize(("outside", "workers"), [(False, 8), (True, 1)])
def test_the_result_has_fewer_workers_only_if_they_were_measured(outside, workers):
    trainer = native_trainer(workers=8)
    trainer = replace(trainer, capabilities=replace(trainer.capabilities, outside=outside))
    assert yaml.safe_load(trainer.recipe_of(WINNER))["workers"] == workers
