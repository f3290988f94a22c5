"""Params of a Darknet cfg, in the native trainer and in Darknet."""

import pickle
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

from search._plan.inputs import read_inputs
from tests.backends import SIZES, needs_darknet, only, spec_for, trainer_of, write_data, write_project, yolov3_style
from tests.exports import lively_network
from tests.support import demo_text
from trainers._api.messages import Files, Layout
from trainers._api.params import BadParam, Params
from trainers._api.settings import Settings
from trainers._api.trainer import WinnerConfig, WorkerContext
from trainers._backends.cfg_keys import KEYS
from trainers._backends.darknet.build import Build
from trainers._darknet.architecture import read_architecture
from trainers._darknet.cfg import parse_cfg
from trainers._darknet.recipe import read_recipe
from trainers._darknet.weights import Weights
from trainers._io.errors import InputError

NET = {"width": 32, "height": 32, "channels": 3, "batch": 8, "learning_rate": 0.01, "max_batches": 6, "burn_in": 2}
LAYERS = "[convolutional]" + demo_text().partition("[convolutional]")[2].partition("jitter")[0]
WIDER = LAYERS.replace("filters=32", "filters=48")
STEPS, SGDR = {"policy": "steps", "steps": "3,5", "scales": ".1,.1"}, {"policy": "sgdr", "sgdr_cycle": 2}
# Each name has a value to try, and what the recipe needs for that to matter.
CASES = {
    **dict.fromkeys(("imgsz", "width", "height"), (64, {})),
    **dict.fromkeys(("momentum", "decay", "hue", "jitter", "ignore_thresh", "iou_thresh"), (0.05, {})),
    **dict.fromkeys(("saturation", "exposure", "resize", "random", "power", "scale_x_y"), (1.5, {})),
    **dict.fromkeys(("iou_normalizer", "obj_normalizer", "delta_normalizer", "label_smooth_eps"), (0.5, {})),
    "burn_in": (4, {}),
    "policy": ("poly", {}),
    "steps": ("4,5", STEPS),
    "scales": (".5,.5", STEPS),
    "step": (3, {"policy": "step", "scale": 0.5}),
    "scale": (0.5, {"policy": "step"}),
    "gamma": (0.5, {"policy": "exp"}),
    "sgdr_cycle": (3, SGDR),
    "sgdr_mult": (3, SGDR),
    "learning_rate_min": (0.005, SGDR),
    "ema_alpha": (0.5, {"max_batches": 4000}),
    "flip": (False, {}),
    "mosaic": (True, {}),
    "mosaic_bound": (True, {"mosaic": 1, "jitter": 0.4}),
    "letter_box": (True, {"width": 64}),
    "resize_step": (8, {"random": 1}),
    "iou_loss": ("giou", {}),
    "cls_normalizer": (0.5, {"counters_per_class": "1,2,3"}),
    "max_delta": (0.01, {"iou_loss": "ciou"}),
    "objectness_smooth": (True, {"ignore_thresh": 0.1}),
}


def text_of(layers=LAYERS, **keys):
    keys |= dict.fromkeys(("width", "height"), keys.pop("imgsz")) if "imgsz" in keys else {}
    lines = {key: f"{key}={int(value) if isinstance(value, bool) else value}\n" for key, value in (NET | keys).items()}
    head = [key for key in lines if key == "counters_per_class" or (key in KEYS and KEYS[key].section == "yolo")]
    return "".join(["[net]\n", *(lines[key] for key in lines if key not in head), layers, *map(lines.get, head)])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    with mock.patch.dict(SIZES, train=16, val=2, test=2):
        write_data(folder := tmp_path_factory.mktemp("data"))
    return folder / "data.yaml"


@pytest.fixture
def read(tmp_path, data):
    def trainer(more="", **keys):
        (tmp_path / "net.cfg").write_text(text_of(**keys))
        (tmp_path / "sweep.yaml").write_text(f"cfg: net.cfg\ndata: {data}\n{more}")
        return read_inputs(tmp_path / "sweep.yaml").trainer

    return trainer


def final_weights(trainer, context, images=None):
    """Trains, without the scoring and the timing that take most of a tiny trial's time."""
    skipped = {name: lambda *_: True for name in ("calibrate", "validate", "network_only_images_per_s")}
    with mock.patch.multiple("trainers._engine.loop", **skipped):
        return list(trainer.train(spec_for(trainer, images=images), context))[-1].weights


def essence(trainer):
    project = trainer.project
    return project.architecture, project.recipe, trainer.schedule, trainer.evaluations, trainer.gradient_bytes


def refusal(call, *arguments):
    with pytest.raises(BadParam) as raised:
        call(*arguments)
    return f"{raised.value.cause}. {raised.value.remedy}"


def handed_over(trainer):
    own = {"origin": "", "device": "cpu", "cpus": 1, "seed": 0, "settings": Settings()}
    text = trainer.recipe_of(WinnerConfig(layout=Layout(1, 8, 1), learning_rate=0.01, **own))
    return parse_cfg(text, Path("best.cfg"))


@pytest.mark.parametrize("name", KEYS)
def test_each_param_gives_the_edited_recipe_and_changes_the_weights(name, read, alone, tmp_path):
    (value, needed), context = CASES[name], WorkerContext((), tmp_path, alone())
    edited, recipe = read(**needed | {name: value}), read(**needed)
    varied = recipe.with_params({name: value})
    assert essence(varied) == essence(edited)
    assert type(recipe.tunable(name).recipe_value) is type(value)
    assert varied.tunable(name).recipe_value == value != recipe.tunable(name).recipe_value
    assert not recipe.ignores(name, Settings(params=Params({name: value})))
    weights = partial(final_weights, context=context, images=48)
    assert (found := weights(varied)) != weights(recipe)
    assert name not in ("decay", "burn_in", "mosaic", "imgsz") or found == weights(edited)


@pytest.mark.parametrize(
    ("params", "said"),
    [
        ({"weight_decay": 0.1}, "did you mean 'decay'"),
        ({"momentun": 0.1}, "did you mean 'momentum'"),
        ({"batch": 16}, "Use search.global_batch"),
        ({"learning_rate": 0.1}, "Use search.lr_factor"),
        ({"max_batches": 9}, "Use search.length"),
        ({"blur": 1}, "Set trainer: darknet"),
        ({"angle": 10}, "has no effect"),
        ({"anchors": "1,1"}, "search them as cfg"),
        ({"gamma": 0.5}, "needs policy=exp or sigmoid"),
        ({"ema_alpha": 0.5}, "needs max_batches above 2000"),
        ({"mosaic_bound": True}, "search mosaic too"),
        ({"momentum": 1.5}, "momentum=1.5 is out of range. Make it from 0 to 1"),
        ({"random": 0.5}, "Use 0, 1 or a factor above 1"),
        ({"iou_loss": "cio"}, "did you mean 'ciou'"),
        ({"width": 48}, "must be a multiple of 32"),
        ({"burn_in": 6}, "is not below max_batches=6"),
        ({"policy": "exp"}, "policy exp needs gamma"),
        ({"policy": "steps"}, "has no 'steps'"),
        ({**STEPS, "steps": "3,9"}, "stay below max_batches=6"),
        ({**STEPS, "steps": "3,5\nbatch=2"}, "must be numbers"),
        ({"imgsz": 64, "width": 96}, "Search either imgsz or those two"),
        ({"mosaic": True, "letter_box": True}, "refuses mosaic together with letter_box"),
        ({"cfg": "absent.cfg"}, "absent.cfg' is no file"),
        ({"cfg": "sweep.yaml"}, "Search the models of one family"),
    ],
)
def test_what_would_be_ignored_or_refused_is_named(read, params, said):
    assert said in refusal(read().with_params, params)


def test_a_param_is_refused_where_the_recipe_has_no_single_value(read):
    second = "\n[route]\nlayers=-2\n[yolo]" + LAYERS.partition("[yolo]")[2]
    trainer = read(layers=LAYERS + second, width=64, obj_normalizer=4, jitter=0.3)
    assert "differ in obj_normalizer (1, 4)" in refusal(trainer.tunable, "obj_normalizer")
    assert "64×32" in refusal(trainer.tunable, "imgsz")
    assert trainer.tunable("jitter").recipe_value == 0.3
    heads = trainer.with_params({"iou_loss": "ciou"}).project.architecture.heads
    assert [(head.iou_loss, head.obj_normalizer) for head in heads] == [("ciou", 1), ("ciou", 4)]


def test_sizes_have_a_step_and_only_some_params_change_the_speed(read):
    trainer = read()
    assert [trainer.tunable(name).step for name in ("imgsz", "burn_in", "hue", "mosaic")] == [32, 1, None, None]
    assert read(imgsz=40).tunable("imgsz").step == 8
    names = ("cfg", "imgsz", "random", "mosaic", "hue", "decay")
    assert [trainer.tunable(name).changes_speed for name in names] == [True] * 4 + [False] * 2


def test_some_settings_leave_a_param_without_effect(read):
    trainer = read("search: {params: {mosaic: [0, 1], mosaic_bound: [0, 1]}}")

    def ignored(params=(), **settings):
        names = ("momentum", "decay", "burn_in", "power", "hue", "mosaic_bound")
        return [name for name in names if trainer.ignores(name, Settings(params=Params(params), **settings))]

    assert ignored() == ["mosaic_bound"]
    assert ignored({"mosaic": True}, optimizer="muon") == ["momentum", "decay", "power"]
    assert ignored({"mosaic": True}, warmup_updates=5) == ["burn_in", "power"]
    assert ignored({"mosaic": True, "policy": "poly"}, warmup_updates=5) == ["burn_in"]


def test_mosaic_gets_room_for_all_its_boxes(read):
    edited, recipe = read(mosaic=1, layers=LAYERS + "max=2\n"), read(layers=LAYERS + "max=2\n")
    varied = recipe.with_params({"mosaic": True})
    assert (essence(varied), varied.fingerprints) == (essence(edited), edited.fingerprints)
    assert varied.fingerprints != recipe.fingerprints


def test_another_cfg_gives_its_layers_and_the_recipe_keeps_its_net(read, tmp_path):
    edited, recipe = read(layers=WIDER, iou_loss="ciou", hue=0.2), read()
    other = {"batch": 64, "learning_rate": 1, "max_batches": 900, "policy": "poly", "imgsz": 96, "mosaic": 1}
    (tmp_path / "wide.cfg").write_text(text_of(WIDER, iou_loss="ciou", **other))
    recipe.with_params({"cfg": "wide.cfg"})
    (tmp_path / "wide.cfg").unlink()
    varied = recipe.with_params({"cfg": "wide.cfg", "hue": 0.2})
    assert essence(varied) == essence(edited)
    best = handed_over(varied)
    assert (read_architecture(best), read_recipe(best)) == essence(varied)[:2]
    assert recipe.tunable("cfg").recipe_value == "net.cfg"
    assert b"filters=48" not in pickle.dumps(recipe.with_params({"hue": 0.2}))


def test_the_fingerprint_of_another_cfg_follows_only_what_trials_take_from_it(read, tmp_path):
    found = []
    for text in (text_of(WIDER), text_of(f"# Wide\n{WIDER}", batch=4), text_of(WIDER, jitter=0.4)):
        (tmp_path / "wide.cfg").write_text(text)
        found.append(read().model_fingerprint("wide.cfg"))
    assert found[0] == found[1] != found[2]


def test_another_cfg_must_fit_the_dataset_and_the_searched_keys(read, tmp_path):
    (tmp_path / "two.cfg").write_text(text_of(LAYERS.replace("classes=3", "classes=2").replace("=16\nsize=1", "=14")))
    assert "two.cfg:" in (said := refusal(read().with_params, {"cfg": "two.cfg"}))
    assert "but the dataset has 3" in said or "dataset's 3 classes" in said
    (tmp_path / "wide.cfg").write_text(text_of(WIDER, jitter=0.4))
    with pytest.raises(InputError, match=r"sweep.yaml:3: jitter is searched too, and is 0.4 in wide.cfg but 0.2 in"):
        read("search: {params: {cfg: [wide.cfg], jitter: [0.1, 0.2]}}")


def test_the_weights_start_every_cfg_that_begins_with_their_layers(read, tmp_path):
    whole = lively_network(text_of()).weights(0)
    (tmp_path / "whole.weights").write_bytes(whole.to_bytes())
    (tmp_path / "net.conv.2").write_bytes(Weights({index: whole.layers[index] for index in (0, 1)}).to_bytes())
    (tmp_path / "wide.cfg").write_text(text_of(WIDER))
    varied = read("weights: net.conv.2").with_params({"cfg": "wide.cfg"})
    assert varied.project.weights.to_bytes() == (tmp_path / "net.conv.2").read_bytes()
    assert "layer 2 do not fit" in refusal(read("weights: whole.weights").with_params, {"cfg": "wide.cfg"})


@needs_darknet
def test_darknet_is_given_the_edited_cfg(tmp_path):
    def given(trainer):
        reports = trainer.train(spec_for(trainer), WorkerContext((), tmp_path / "scratch"))
        [files] = only([next(reports), next(reports)], Files)
        reports.close()
        return files.contents["net.cfg"]

    edited, recipe = trainer_of(tmp_path, "darknet", decay=0.01, jitter=0.3), trainer_of(tmp_path, "darknet")
    assert given(recipe.with_params({"decay": 0.01, "jitter": 0.3})) == given(edited) != given(recipe)


@needs_darknet
def test_each_build_of_darknet_takes_only_what_it_applies(tmp_path):
    trainer = read_inputs(write_project(tmp_path, "darknet", burn_in=0)).trainer
    original, alexeyab, hank = (
        replace(trainer, build=Build("darknet", lineage, True, True)) for lineage in ("original", "alexeyab", "hank")
    )
    assert "has no effect in the original Darknet" in refusal(original.tunable, "iou_loss")
    assert "reads random as a flag" in refusal(original.with_params, {"random": 1.2})
    (tmp_path / "mish.cfg").write_text(yolov3_style(activation="mish"))
    assert "does not know activation=mish" in refusal(original.with_params, {"cfg": "mish.cfg"})
    assert handed_over(alexeyab.with_params({"blur": 1})).net.word("blur") == "1"
    assert "needs OpenCV" in refusal(replace(trainer, build=replace(alexeyab.build, lacks_opencv=True)).tunable, "blur")
    assert "runs burn_in on one GPU" in refusal(hank.with_params, {"burn_in": 10})
