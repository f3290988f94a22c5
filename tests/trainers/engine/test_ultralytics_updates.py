"""Our updates of Ultralytics' models: against Ultralytics' own loop, on ranks, resumed and on a GPU."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.backends import MODEL, needs_ultralytics, only, spec_for
from tests.support import CPU, ROOT, started_of
from tests.trainers.ranks import run_ranks
from tests.ultralytics_models import SMALL, arguments_of, native_trainer, their_labels
from tests.ultralytics_oracle import in_float64
from trainers._api.distributed import Group
from trainers._api.messages import Checkpoint, Progress
from trainers._api.settings import Settings
from trainers._engine import validation
from trainers._engine.loop import train
from trainers._engine.models import model_of
from trainers._engine.optim import clipped, muon
from trainers._engine.session import TrainSession
from trainers._loader.loader import requests_of
from trainers._model.ultralytics_network import load
from trainers._ultralytics.model_file import ModelFile
from trainers._ultralytics.schedule import passes_per_step

pytestmark = needs_ultralytics
CUDA = torch.device("cuda", 0)
FIVE = {"images": 4, "epochs": 5, "batch": 4, "nbs": 4, "close_mosaic": 0, "warmup_epochs": 2, "lr0": 0.001}
FIVE |= {"weight_decay": 0.05, "warmup_bias_lr": 0.002, "imgsz": 64}
ACCUMULATED = {"images": 8, "nbs": 8, "warmup_epochs": 0}
CASES = {
    "yolo26n SGD": {},
    "yolo26n AdamW": ACCUMULATED | {"lr0": 1e-5},
    # Orthogonalising amplifies rounding a hundredfold in each step, unless the steps are small.
    "yolo26n MuSGD": {"lr0": 1e-6, "warmup_bias_lr": 2e-6},
    "yolo11n SGD": ACCUMULATED | {"cos_lr": True, "lrf": 0.2},
    "yolo11n AdamW": {"lr0": 1e-5, "warmup_bias_lr": 2e-5, "cls_pw": 1.0},
    "yolo11n MuSGD": {"lr0": 1e-6, "warmup_bias_lr": 2e-6, "freeze": 3},
}


@pytest.fixture(autouse=True)
def few_calibration_images(monkeypatch):
    monkeypatch.setattr(validation, "CALIBRATION_IMAGES", 16)


def started_session(trainer, spec, group):
    session = TrainSession(trainer.project, spec, group)
    list(session.start([trainer.project.input]))
    return session


def batches_of(session, updates):
    return session.loader.load(requests_of(session.spec.layout, 0, 0, [session.project.input] * updates))


def weights_of(network):
    return {name: values.detach().cpu().clone() for name, values in network.named_parameters()}


def distance(first, second, start):
    """Returns how far two sets of weights lie apart, relative to how far the second has moved from `start`."""
    apart, moved = (
        torch.cat([(each[name] - second[name]).flatten() for name in start]).norm() for each in (first, start)
    )
    return float(apart / moved)


def write_copy(split, folder):
    (folder / "images").mkdir(parents=True)
    (folder / "labels").mkdir()
    for image in map(Path, split.images):
        shutil.copy(image, folder / "images")
        shutil.copy(image.with_suffix(".txt"), folder / "labels")
    (folder / "data.yaml").write_text(json.dumps({"train": "images", "val": "images", "names": ["a", "b", "c"]}))
    return str(folder / "data.yaml")


@pytest.fixture(scope="module")
def five_updates(tmp_path_factory):
    """Trains each case here, and then all in one process of Ultralytics from the same weights and batches."""
    folder, ours, cases = tmp_path_factory.mktemp("oracle"), {}, {}
    group = Group.join(folder / "rendezvous", 0, 1, CPU)
    for index, (case, changes) in enumerate(CASES.items()):
        model, optimizer = case.split()
        trainer = native_trainer(f"{model}.yaml", **FIVE | changes, optimizer=optimizer)
        exact = mock.patch.object(clipped, "working_dtype", lambda *_: torch.float64)
        with in_float64(), exact, closing(started_session(trainer, spec_for(trainer), group)) as session:
            updater, batches = session.updater, [b._replace(truths=b.truths.double()) for b in batches_of(session, 5)]
            (folder / f"{index}.pt").write_bytes(updater.model.weights(0))
            start, waiting = weights_of(updater.model.network.detector), iter(batches)
            for _ in range(5):
                updater.update(waiting)
            trained = weights_of(updater.model.network.detector)
            with updater.averaged():
                ours[case] = start, trained, weights_of(updater.model.network.detector)
        places = {"model": f"{index}.pt", "data": write_copy(trainer.dataset.train, folder / str(index))}
        theirs = [{"img": b.images.permute(0, 3, 1, 2).contiguous(), **their_labels(b.truths, 64)} for b in batches]
        cases[case] = arguments_of(trainer) | places | {"cls_remap": False}, theirs
    group.leave()
    torch.save(cases, folder / "cases.pt")
    command, variables = [sys.executable, ROOT / "tests/ultralytics_oracle.py"], {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]
    return ours, torch.load(folder / "results.pt")


@pytest.mark.slow
@pytest.mark.xdist_group("five-updates")
@pytest.mark.parametrize("case", CASES)
def test_five_updates_give_ultralytics_weights_and_their_average(five_updates, case):
    (start, *ours), theirs = (each[case] for each in five_updates)
    assert max(distance(mine, own, start) for mine, own in zip(ours, theirs, strict=True)) < 1e-5


@given(st.integers(1, 64), st.integers(0, 400))
def test_the_steps_of_a_batch_use_each_pass_once(subdivisions, images):
    passes = passes_per_step(images, 300, subdivisions)
    assert sum(passes) == subdivisions
    assert max(passes) - min(passes) <= 1 <= min(passes)
    assert images > 0 or len(passes) == subdivisions
    assert images < 300 or len(passes) == 1


def test_a_shortened_trial_takes_extra_steps_for_the_same_share_of_its_length_as_a_whole_one():
    trainer = native_trainer(images=200, epochs=100, batch=1, nbs=4)

    def steps_per_batch(images):
        spec = spec_for(trainer, images=images)
        model = model_of(trainer.project, spec, CPU)
        return fmean(len(model.begin_batch(seen)) for seen in range(0, spec.schedule.images, 4))

    assert steps_per_batch(2000) == pytest.approx(steps_per_batch(None), abs=0.01)
    assert steps_per_batch(None) > 1.02


@pytest.mark.parametrize(
    ("freeze", "frozen"), [(2, ("0.", "1.")), (["0", 3], ("0.", "3.")), (["4.cv2"], ("4.cv2.",))], ids=str
)
def test_freeze_takes_a_count_or_names(freeze, frozen):
    trainer = native_trainer(freeze=freeze)
    layers = model_of(trainer.project, spec_for(trainer), CPU).network.detector.model
    assert all(each.requires_grad != name.startswith(frozen) for name, each in layers.named_parameters())
    norms = ((name, each) for name, each in layers.named_modules() if isinstance(each, torch.nn.BatchNorm2d))
    assert all(each.training != name.startswith(frozen) for name, each in norms)


def prepare_rank():
    validation.CALIBRATION_IMAGES = 16
    clipped.working_dtype = muon.working_dtype = lambda *_: torch.float32


@pytest.mark.slow
@pytest.mark.parametrize(
    ("device", "model", "execution"),
    [
        pytest.param(CPU, SMALL, "eager", id="gloo"),
        pytest.param(CUDA, "yolo26n.yaml", "graphed", id="nccl", marks=pytest.mark.gpu),
    ],
)
def test_two_ranks_give_one_ranks_updates(device, model, execution, alone, monkeypatch):
    """There is no warm-up, whose steps depend on the subdivisions in Ultralytics too."""
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    trainer = native_trainer(model, images=16, epochs=2, warmup_epochs=0, optimizer="MuSGD", lr0=0.001)
    one, two = (spec_for(trainer, x, precision="fp32", execution=execution) for x in ((1, 8, 2), (2, 8, 1)))
    [(together, sums)] = run_ranks(trainer.project, [two], device, prepare=prepare_rank)
    group = alone(device)
    reports = list(train(trainer.project, one, group))
    with closing(started_session(trainer, replace(one, execution="eager"), group)) as session:
        start = weights_of(session.updater.model.network.detector)
    assert [(started_of(each).execution, started_of(each).fallbacks) for each in (together, reports)] == [
        (execution, ())
    ] * 2
    assert distance(*(weights_of(load(each[-1].weights)) for each in (together, reports)), start) < 1e-3
    assert [count > 1 for count in sums] == [True] * 4, "one sum per update, in buckets"


@pytest.mark.parametrize("optimizer", ["SGD", "MuSGD", "AdamW", "muon"])
def test_a_resumed_trial_ends_on_the_same_weights_and_reports(optimizer, alone):
    trainer = native_trainer(images=16, epochs=3, warmup_epochs=2, optimizer=optimizer.replace("muon", "SGD"))
    settings = Settings(optimizer="muon" if optimizer == "muon" else "recipe")
    spec, group = spec_for(trainer, (1, 8, 2), checkpoint_s=0, evaluate_at=(16,), settings=settings), alone()
    spec = replace(spec, learning_rate=0.005) if optimizer == "muon" else spec
    whole = list(train(trainer.project, spec, group))
    [checkpoint] = [each for each in only(whole, Checkpoint) if each.images_seen == 24]
    resumed = list(train(trainer.project, spec, group, checkpoint.content))
    ours, theirs = (load(each[-1].weights).state_dict() for each in (whole, resumed))
    assert all(torch.equal(values, theirs[name]) for name, values in ours.items())
    last, again = (only(each, Progress)[-1] for each in (whole, resumed))
    assert (last.loss_parts, last.clip_factor) == (again.loss_parts, again.clip_factor)
    assert list(last.loss_parts) == ["box", "cls", "dfl"]
    assert last.loss == sum(last.loss_parts.values())
    assert (last.clip_factor is not None) == ("SGD" in optimizer)


def test_an_evaluation_does_not_disturb_the_training(alone):
    trainer, group = native_trainer(images=16, epochs=3), alone()
    plain, evaluated = (list(train(trainer.project, spec_for(trainer, evaluate_at=x), group)) for x in ((), (8, 24)))
    ours, theirs = (load(each[-1].weights).state_dict() for each in (plain, evaluated))
    assert all(torch.equal(values, theirs[name]) for name, values in ours.items())


@pytest.mark.parametrize("model", [SMALL, ModelFile("/one.yaml", MODEL.encode())], ids=["two heads", "DFL"])
def test_the_network_and_the_loss_each_trace_whole_and_once(model, alone, monkeypatch):
    graphs, compile_ = [], torch.compile

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda function, options, **more: compile_(function, backend=backend, **more))
    trainer, group, found = native_trainer(model, warmup_epochs=0), alone(), []
    for execution in ("eager", "compiled", "compiled"):
        with closing(started_session(trainer, spec_for(trainer, execution=execution), group)) as session:
            assert session.started().execution == execution
            session.updater.update(batches_of(session, 1))
            found.append(session.updater.take_loss())
    assert found[1] == found[2] == pytest.approx(found[0], rel=1e-5)
    assert len(graphs) == 2


@pytest.mark.parametrize("optimizer", ["SGD", "MuSGD", "AdamW"])
def test_a_step_whose_gradient_overflowed_changes_nothing(optimizer, alone):
    trainer = native_trainer(optimizer=optimizer, warmup_epochs=0)
    with closing(started_session(trainer, spec_for(trainer), alone())) as session:
        updater = session.updater
        updater.update(batches_of(session, 1))
        before = {name: values.clone() for name, values in updater.state()[0].items()}
        updater._buffer.whole.fill_(torch.nan)
        updater.warm_up_step(-1)
        assert all(torch.equal(values, before[name]) for name, values in updater.state()[0].items())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model", "optimizer", "precision", "execution"),
    [
        ("yolo26n.yaml", "MuSGD", "bf16", "graphed"),
        ("yolo11n.yaml", "AdamW", "fp16", "graphed"),
        pytest.param(SMALL, "SGD", "bf16", "compiled", id="small-compiled"),
    ],
)
def test_on_a_gpu_an_update_is_captured_and_never_waits_for_the_host(model, optimizer, precision, execution, alone):
    trainer = native_trainer(model, optimizer=optimizer, mixup=0.5)
    spec = spec_for(trainer, (1, 16, 2), precision=precision, execution=execution)
    with closing(started_session(trainer, spec, alone(CUDA))) as session:
        started, batches = session.started(), batches_of(session, 12)
        assert (started.execution, started.augmentation, started.fallbacks) == (execution, "cuda", ())
        session.updater.update(batches)
        torch.cuda.set_sync_debug_mode("error")
        try:
            for _ in range(11):
                session.updater.update(batches)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert all(0 < term < 1000 for term in session.updater.take_loss())
        assert session.updater.is_finite()
