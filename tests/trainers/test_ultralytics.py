"""Ultralytics' traps. The contract and a real sweep have files of their own."""

import json
import math
import shutil
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from search._inputs import read_inputs
from tests.adapters import (
    MODEL,
    SIZES,
    needs_ultralytics,
    only,
    run_yolo,
    spec_for,
    spied,
    spying,
    trainer_of,
    with_arguments,
    write_project,
)
from trainers._adapters.ultralytics import installation
from trainers._adapters.ultralytics.arguments import Recipe
from trainers._adapters.ultralytics.inputs import check_channels, reads_as_we_do
from trainers._contract import Evaluated, Finished, Layout, Progress, Started
from trainers._data.reading import read_dataset
from trainers._errors import InputError, OutOfMemory
from trainers._interface import Choice, Post
from trainers._meters.cuda import card_uuid

DEFAULTS = {"epochs": 100, "batch": 16, "nbs": 64, "lr0": 0.01, "weight_decay": 0.0005, "optimizer": "SGD"}
DEFAULTS |= {"warmup_epochs": 3.0, "warmup_bias_lr": 0.1, "close_mosaic": 10, "workers": 8}
real = pytest.mark.xdist_group("ultralytics")


def update_of(arguments):
    """Images, rate and decay of one step, by Ultralytics' documented rules."""
    images = arguments["batch"] * max(1, round(arguments["nbs"] / arguments["batch"]))
    return images, arguments["lr0"], pytest.approx(arguments["weight_decay"] * images / arguments["nbs"])


@given(st.integers(1, 4), st.integers(1, 64), st.integers(1, 300), st.sampled_from(["SGD", "Adam", "AdamW", "MuSGD"]))
def test_the_baseline_is_the_recipes_own_update(gpus, micro, nbs, optimizer):
    recipe = Recipe(DEFAULTS | {"batch": gpus * micro, "nbs": nbs, "optimizer": optimizer}, 1000)
    baseline = recipe.baseline(gpus)
    scaled = recipe.scaled(baseline.layout, baseline.learning_rate, recipe.schedule, 8, 0)
    images, lr0, decay = update_of(scaled)
    assert (images, lr0, decay.expected) == update_of(recipe.arguments)
    assert baseline.layout.micro_batch == micro
    assert all(scaled[key] == recipe.arguments[key] for key in scaled.keys() - {"nbs", "weight_decay", "seed"})


@pytest.mark.parametrize(
    ("optimizer", "lr0", "decay"), [("SGD", 0.01, 0.002), ("Adam", 0.02, 0.002), ("AdamW", 0.02, 0.0005)]
)
def test_four_times_the_batch_follows_each_optimizers_rule(optimizer, lr0, decay):
    recipe = Recipe(DEFAULTS | {"optimizer": optimizer}, 1000)
    rate, schedule = recipe.baseline(1).scaled_rate(256, 1), recipe.schedule.resized(10_000)
    scaled = recipe.scaled(Layout(2, 256, 2), rate, schedule, 4, 2**31 + 5)
    assert update_of(scaled) == (256, lr0, decay)
    others = [scaled[key] for key in ("batch", "epochs", "warmup_epochs", "close_mosaic", "workers", "seed")]
    assert others == [128, 10, 2, 1, 4, 5]


@pytest.mark.parametrize(
    ("key", "value", "said"),
    [
        ("device", "0,1", "recipe.gpus"),
        ("batch", -1, "a whole number of 1 or more"),
        ("batch", 0.7, "a whole number of 1 or more"),
        ("time", 2, "budget.time"),
        ("pretrained", "x.pt", "Give it as weights"),
        ("hsv_h", ".nan", "a finite number"),
        pytest.param("lr_0", 0.1, "did you mean 'lr0'", marks=[real, pytest.mark.slow]),
    ],
)
@needs_ultralytics
def test_an_argument_that_cannot_be_used_is_named_with_its_line(tmp_path, key, value, said):
    path = write_project(tmp_path, "ultralytics", **{key: value})
    line = path.read_text().splitlines().index(f"  {key}: {value}") + 1
    with pytest.raises(InputError, match=f"sweep.yaml:{line}: .*{said}"):
        read_inputs(path)


def test_without_the_extra_it_says_how_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setattr(installation, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"sweep.yaml:1: .*AGPL.*pip install '\.\[ultralytics\]' in yolosweep's clone"):
        read_inputs(write_project(tmp_path, "ultralytics"))


def test_a_dataset_that_it_would_read_differently_is_not_handed_over_as_it_is(tmp_path):
    write_project(tmp_path, "native")
    data = tmp_path / "data" / "data.yaml"
    assert reads_as_we_do(read_dataset(data), data)
    (other := data.with_name("other.yaml")).write_text(data.read_text().replace("{", '{"path": ".", ', 1))
    assert not reads_as_we_do(read_dataset(other), other)
    other.write_text(data.read_text().replace("{", '{"channels": 1, ', 1))
    with pytest.raises(InputError, match=r"other.yaml:1: trials give Ultralytics three channels"):
        check_channels(other)
    label = next((data.parent / "labels" / "train").iterdir())
    plain = label.read_text()
    for odd in (plain.encode("utf-16"), f"{plain}0 0.1 0.1 0.9 0.1 0.9 0.9\n".encode()):
        label.write_bytes(odd)
        assert not reads_as_we_do(read_dataset(data), data)
    label.write_text(plain)
    for split in SIZES:
        shutil.copytree(data.parent / "labels" / split, data.parent / "images" / split, dirs_exist_ok=True)
    shutil.rmtree(data.parent / "labels")
    assert not reads_as_we_do(read_dataset(data), data)


@pytest.mark.parametrize(
    ("keys", "start", "same"),
    [
        ({"names": "classes.txt"}, "", False),
        ({"val": ["images/val", "images/test"], "test": None}, "", True),
        ({"val": "val.txt"}, "./", True),
        ({"val": "val.txt"}, "{}/", True),
        ({"val": "val.txt"}, "", False),
        ({"val": "val.txt"}, "/moved/data/", False),
    ],
)
def test_the_users_dataset_is_handed_over_only_if_it_would_list_the_same(tmp_path, keys, start, same):
    write_project(tmp_path, "native")
    home = tmp_path / "data"
    (home / "classes.txt").write_text("a\nb\nc\n")
    lines = (f"{start.format(home)}images/val/{image.name}\n" for image in (home / "images" / "val").iterdir())
    (home / "val.txt").write_text("".join(lines))
    data = home / "data.yaml"
    data.write_text(json.dumps({key: value for key, value in (json.loads(data.read_text()) | keys).items() if value}))
    assert reads_as_we_do(read_dataset(data), data) == same


@pytest.fixture(scope="module")
def automatic(tmp_path_factory):
    """With Ultralytics' own choice of optimizer, and its own accumulation."""
    folder = tmp_path_factory.mktemp("automatic")
    return trainer_of(folder, "ultralytics", optimizer=None, nbs=32, epochs=2), folder


def train(trainer, folder, cards=(), **options):
    return list(trainer.train(spec_for(trainer, **options), Post(cards, folder / "scratch")))


@real
@needs_ultralytics
@pytest.mark.slow
def test_the_baseline_takes_the_very_steps_of_the_users_own_command(automatic, monkeypatch, demo_data):
    trainer, folder = automatic
    assert "Ultralytics ignores lr0 and takes AdamW at lr0=0.001429" in trainer.warnings[0]
    for name, value in spying(folder).items():
        monkeypatch.setenv(name, value)
    weights = train(trainer, folder)[-1].weights
    [ours] = spied(folder)
    own = "model=small.yaml data=data/data.yaml imgsz=64 epochs=2 batch=8 nbs=32 lr0=0.01 mosaic=0 device=cpu"
    assert run_yolo(folder, ["yolo", "train", *own.split()]) == ours

    (folder / "trained.pt").write_bytes(weights)
    (folder / "again.yaml").write_text("trainer: ultralytics\ncfg: trained.pt\ndata: demo\n")
    again = read_inputs(folder / "again.yaml").trainer
    assert again.recipe.arguments["imgsz"] == 64
    choice = Choice(layout=Layout(2, 64, 1), learning_rate=1, warmup_factor=1, origin="", device="cuda", cpus=1, seed=0)
    command = again.handover(choice, folder, [3, 5, 6]).command
    assert f"CUDA_VISIBLE_DEVICES=3,5 yolo train model={folder}/trained.pt data={demo_data} " in command
    assert command.endswith("device=0,1")


_FULL = """
import torch
def fill(module, arguments):
    if module.training and isinstance(arguments[0], dict) and len(arguments[0]["img"]) > 4:
        raise torch.OutOfMemoryError("CUDA out of memory")
torch.nn.modules.module.register_module_forward_pre_hook(fill)
"""


@real
@needs_ultralytics
@pytest.mark.slow
def test_a_halved_batch_is_out_of_memory(automatic, tmp_path, monkeypatch):
    """The absent card is full above four images, which Ultralytics would settle for."""
    (tmp_path / "sitecustomize.py").write_text(_FULL)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with pytest.raises(OutOfMemory):
        train(automatic[0], tmp_path)


@real
@needs_ultralytics
@pytest.mark.slow
def test_an_image_that_it_drops_stops_the_trial(automatic, tmp_path):
    trainer, split = automatic[0], automatic[0].dataset.train
    cv2.imwrite(small := str(tmp_path / "small.jpg"), np.zeros((8, 8, 3), np.uint8))
    dataset = replace(trainer.dataset, train=replace(split, images=(small, *split.images[1:])))
    with pytest.raises(RuntimeError, match="takes only 95 of the 96 train images"):
        train(replace(trainer, dataset=dataset), tmp_path)


@needs_ultralytics
@pytest.mark.gpu
def test_two_ranks_on_one_card_step_on_the_global_batch(automatic, tmp_path, monkeypatch):
    trainer = with_arguments(automatic[0], optimizer="SGD", lr0=0.01, warmup_epochs=0, amp=False)
    for name, value in spying(tmp_path).items():
        monkeypatch.setenv(name, value)
    reports = train(trainer, tmp_path, (card_uuid(0),) * 2, layout=(2, 32, 2), score_test=True)
    assert [[step["passes"] for step in rank] for rank in spied(tmp_path)] == [[[8, 8]] * 6] * 2
    assert only(reports, Started)[0].backend == "gloo"
    assert only(reports, Progress)[-1].images_seen == only(reports, Evaluated)[-1].images_seen == 2 * SIZES["train"]
    assert isinstance(reports[-1], Finished)
    assert reports[-1].test


@needs_ultralytics
@pytest.mark.gpu
def test_a_batch_that_no_card_holds_is_out_of_memory(tmp_path):
    """The first layer's output alone exceeds the card, at half the batch too."""
    size, batch = 1280, SIZES["train"]
    filters = 8 * math.ceil(torch.cuda.get_device_properties(0).total_memory / (batch * size**2 * 8))
    path = write_project(tmp_path, "ultralytics", imgsz=size, batch=batch, nbs=batch, workers=0)
    (tmp_path / "small.yaml").write_text(MODEL.replace("[8, 3, 2]", f"[{4 * filters}, 3, 2]"))
    with pytest.raises(OutOfMemory):
        train(read_inputs(path).trainer, tmp_path, (card_uuid(0),))
