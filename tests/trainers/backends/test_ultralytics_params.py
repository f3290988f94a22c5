"""Params of Ultralytics' training arguments, in the native trainer and in Ultralytics."""

from dataclasses import replace
from functools import cache

import pytest
import torch
import yaml

from search._plan.params import with_effective_params
from tests.backends import MODEL, needs_ultralytics, only, spec_for, trainer_of
from tests.trainers.backends.test_cfg_params import final_weights, refusal
from tests.ultralytics_models import arguments_of, defaults, native_trainer, network_of
from trainers._api.messages import Files
from trainers._api.params import Params
from trainers._api.settings import Settings
from trainers._api.trainer import WorkerContext
from trainers._backends.ultralytics import reading
from trainers._backends.ultralytics.native_arguments import HONOURED
from trainers._backends.ultralytics.params import KEYS
from trainers._backends.ultralytics.reading import NetworkFacts
from trainers._backends.ultralytics.trainer import Ultralytics
from trainers._model.ultralytics_network import build, load, save
from trainers._ultralytics.model_file import ModelFile

pytestmark = needs_ultralytics
OTHER = {"imgsz": 32, "freeze": 1, "close_mosaic": 0, "cos_lr": True, "pretrained": False, "cls_remap": False}
OTHER |= {"perspective": 0.001, "warmup_epochs": 0.5, "mixup": 0.9, "flipud": 0.9, "bgr": 0.9, "fliplr": 1.0}


@cache
def recipe():
    """A recipe in which every param matters. Its model was trained with the classes in another order."""
    trainer = native_trainer(images=4, epochs=3, batch=4, nbs=4, warmup_epochs=2)
    network = build(trainer.model, None, trainer.dataset.classes[::-1], arguments_of(trainer) | {"seed": 1})
    model = ModelFile("/small.pt", save(network, arguments_of(trainer)))
    return replace(trainer, model=model, network=NetworkFacts(0, 5, 16, [], None))


def external(native):
    return Ultralytics(**vars(native) | {"capabilities": replace(native.capabilities, outside=True)})


def test_each_param_changes_the_weights_as_its_argument_does(alone, tmp_path):
    context = WorkerContext((), tmp_path, alone())

    def weights(trainer):
        model = load(final_weights(trainer, context))
        return torch.cat([parameter.flatten() for parameter in model.parameters()])

    usual = weights(recipe())
    assert torch.equal(usual, weights(recipe().with_params({"box": 7.5})))
    for name in sorted(KEYS.keys() & HONOURED):
        value = OTHER.get(name, 0.3)
        assert type(recipe().tunable(name).recipe_value) is type(value), name
        assert not torch.equal(usual, weights(varied := recipe().with_params({name: value}))), name
        assert varied.recipe.arguments == recipe().recipe.arguments | {name: value}


def test_ultralytics_accepts_both_ends_of_each_range():
    defaults()
    from ultralytics.cfg import get_cfg

    for name, key in KEYS.items():
        for value in {key.kind(key.low), key.kind(min(key.high, 1000))}:
            assert getattr(get_cfg(overrides={name: value}), name) == value


@pytest.mark.parametrize(
    ("params", "said"),
    [
        ({"decay": 0.1}, "did you mean 'weight_decay'"),
        ({"width": 64}, "did you mean 'imgsz'"),
        ({"lr0": 0.1}, "Use search.lr_factor"),
        ({"nbs": 8}, "Use search.global_batch"),
        ({"amp": False}, "Use precision"),
        ({"cutmix": 0.1}, "Set trainer: ultralytics"),
        ({"dropout": 0.1}, "changes no update"),
        ({"conf": 0.1}, "sets how trials are scored"),
        ({"mosaic": 1.5}, "Make it from 0 to 1"),
        ({"imgsz": 80}, "must be a multiple of 32"),
        ({"warmup_epochs": 2.5}, "Make it from 0 to 2"),
        ({"close_mosaic": 4}, "Make it from 0 to 3"),
        ({"freeze": 5}, "covers all 5 layers"),
        ({"momentum": 0}, "SGD cannot train with momentum 0"),
        ({"cfg": "models/absent.yaml"}, "is no file"),
    ],
)
def test_what_would_be_ignored_or_refused_is_named(params, said):
    assert said in refusal(recipe().with_params, params)


@pytest.mark.parametrize(
    ("name", "arguments", "said"),
    [
        ("warmup_momentum", {"optimizer": "AdamW"}, "no effect with the recipe's optimizer, AdamW"),
        ("warmup_bias_lr", {"warmup_epochs": 0}, "needs a warm-up"),
        ("mosaic", {"close_mosaic": 10}, "needs close_mosaic below epochs"),
        ("close_mosaic", {"mosaic": 0}, "needs mosaic or mixup"),
        ("pretrained", {}, "needs a .pt file as cfg"),
        ("scale", {"scale": [0.5, 2]}, "a param has a single number"),
    ],
)
def test_a_recipe_can_leave_a_param_without_meaning(name, arguments, said):
    assert said in refusal(native_trainer(**arguments).tunable, name)


def test_some_settings_leave_a_param_without_effect():
    def ignored(**settings):
        return [name for name in KEYS if recipe().ignores(name, Settings(**settings))]

    assert ignored() == []
    assert ignored(optimizer="muon") == ["momentum", "weight_decay", "warmup_momentum", "warmup_bias_lr"]
    assert ignored(params=Params(warmup_epochs=0, mosaic=0)) == ["warmup_momentum", "warmup_bias_lr", "close_mosaic"]


def test_weights_would_replace_those_of_another_pt_file():
    trainer = replace(recipe(), weights=recipe().model)
    assert "those in yolo26s.pt would be ignored" in refusal(trainer.with_params, {"cfg": "yolo26s.pt"})


def test_a_model_leaves_nothing_behind_for_the_next_in_its_process():
    trainer = native_trainer()
    relu = replace(trainer, model=ModelFile("/relu.yaml", f"activation: torch.nn.ReLU()\n{MODEL}".encode()))
    kinds = [type(network_of(each).detector.model[0].act) for each in (relu, trainer)]
    assert kinds == [torch.nn.ReLU, torch.nn.SiLU]


def test_ultralytics_itself_is_given_the_params(tmp_path):
    trainer = external(recipe()).with_params({"cutmix": 0.2, "weight_decay": 0.01, "warmup_epochs": 1.0})
    reports = trainer.train(spec_for(trainer), WorkerContext((), tmp_path))
    [files] = only([next(reports), next(reports)], Files)
    reports.close()
    given = yaml.safe_load(files.contents["arguments.yaml"])
    assert (given["cutmix"], given["weight_decay"], given["warmup_epochs"]) == (0.2, 0.01, 1)


@pytest.mark.slow
def test_params_give_the_trainer_of_the_edited_sweep_file_and_ask_once_per_model(tmp_path, monkeypatch):
    params = {"imgsz": 96, "weight_decay": 0.01, "warmup_epochs": 1.5, "hsv_h": 0.3}
    usual = trainer_of(tmp_path, "native-ultralytics")
    monkeypatch.setattr("tests.backends.MODEL", MODEL.replace("[16,", "[24,"))
    edited, asked, ask = trainer_of(tmp_path, "native-ultralytics", **params), [], reading.ask
    monkeypatch.setattr(reading, "ask", lambda request: asked.append(request) or ask(request))
    varied = usual.with_params(params | {"cfg": "./small.yaml"})
    for field in ("recipe", "schedule", "model", "network", "fingerprints", "description", "gradient_bytes"):
        assert getattr(varied, field) == getattr(edited, field) != getattr(usual, field), field
    fingerprints = [usual.model_fingerprint(name) for name in ("small.yaml", "./small.yaml")]
    assert fingerprints[0] != fingerprints[1] == edited.model_fingerprint("small.yaml")
    assert "covers all 4 layers" in refusal(usual.with_params, {"cfg": "./small.yaml", "freeze": 4})
    assert len(asked) == 1


def test_of_two_params_that_switch_each_other_off_one_is_kept():
    trainer = native_trainer(images=4, epochs=3, batch=4, nbs=4, close_mosaic=1)
    assert with_effective_params(trainer, Settings(), {"mosaic": 0.0, "close_mosaic": 3}).params == {"close_mosaic": 3}
