"""What the native trainer makes of a recipe for an Ultralytics model."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from search._cli.doctor_programs import external_trainers
from search._core.config import read_sweep
from search._plan.inputs import read_inputs
from tests.backends import needs_ultralytics, spec_for, write_project
from tests.support import ROOT
from tests.ultralytics_models import SMALL, arguments_of, defaults, native_trainer, network_of
from trainers._api.messages import Layout
from trainers._api.settings import Settings
from trainers._api.trainer import WinnerConfig
from trainers._backends.ultralytics import installation, screening
from trainers._backends.ultralytics.native_arguments import HANDED_OVER, HONOURED, refusals
from trainers._backends.ultralytics.reading import NetworkFacts
from trainers._io.errors import InputError
from trainers._model.ultralytics_network import build, save
from trainers._ultralytics.model_file import ModelFile


def test_without_the_extra_a_model_as_cfg_says_what_to_install_and_nothing_imports_it(tmp_path):
    (tmp_path / "sweep.yaml").write_text("data: demo\ncfg: yolo26n.pt\n")
    script = (
        "import sys; sys.modules['ultralytics'] = None\n"
        "import trainers._engine.loop, trainers._export.exporter, trainers._engine.models.ultralytics\n"
        "from search._cli.main import main\n"
        f"print(main(['check', '{tmp_path}/sweep.yaml']), main(['eval', 'best.pt', 'demo']))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.split() == ["2", "2"], done.stderr
    assert "sweep.yaml:2: Ultralytics is not installed" in done.stderr
    assert done.stderr.count("pip install '.[ultralytics]'") == 2


@needs_ultralytics
def test_each_of_ultralytics_arguments_has_a_known_fate():
    by_the_sweep = {*screening._FIXED, *screening._WITHOUT_EFFECT, "model", "data", "device", "seed", "resume"}
    refused = defaults().keys() - HONOURED - HANDED_OVER - by_the_sweep
    assert refused == {"rect", "multi_scale", "cutmix", "copy_paste", "quantize", "agnostic_nms"}
    assert defaults().keys() >= HONOURED | HANDED_OVER
    assert refusals(defaults() | {"optimizer": "SGD"}, defaults(), NetworkFacts(0, 4, 32, [], None)) == {}
    assert "also has a.gamma" in refusals(defaults(), defaults(), NetworkFacts(0, 4, 32, [], "a.gamma"))["cfg"]


@needs_ultralytics
@pytest.mark.parametrize(("key", "value"), [("freeze", "2"), ("imgsz", 64.0), ("imgsz", "64,48"), ("imgsz", [])])
def test_a_value_that_ultralytics_lets_pass_and_that_has_no_meaning_is_refused(key, value):
    arguments = defaults() | {"optimizer": "SGD", key: value}
    assert list(refusals(arguments, defaults(), NetworkFacts(0, 4, 32, [], None))) == [key]


@pytest.mark.slow
@needs_ultralytics
def test_all_arguments_that_it_lacks_are_refused_by_name_and_line(tmp_path):
    lacking = {"optimizer": "RMSProp", "rect": True, "cutmix": 0.2, "multi_scale": 0.5, "freeze": 4}
    path = write_project(tmp_path, "native-ultralytics", **lacking, copy_paste=0.0, patience=5)
    with pytest.raises(InputError) as raised:
        read_inputs(path)
    lines, faults = path.read_text().splitlines(), str(raised.value).splitlines()
    assert len(faults) == len(lacking)
    for key, fault in zip(lacking, faults, strict=True):
        assert key in fault
        assert lines[int(fault.split(":")[1]) - 1].startswith(f"  {key}:")
    assert all("trainer: ultralytics" in fault for fault in faults[:-1])


@needs_ultralytics
def test_a_last_batch_that_passes_the_epochs_adds_none():
    trainer = native_trainer(images=10, epochs=3, batch=2)
    spec = spec_for(trainer, (1, 64, 8))
    assert (spec.schedule.images, trainer.project.arguments_of(spec)["epochs"]) == (64, 3)
    assert trainer.snapped(spec.schedule, spec.layout) == spec.schedule


@needs_ultralytics
def test_imgsz_is_rounded_up_and_a_last_map_of_one_pixel_needs_two_images():
    assert [arguments_of(native_trainer(imgsz=size))["imgsz"] for size in (64, 65, [32, 90])] == [64, 96, 96]
    assert [bool(native_trainer(imgsz=size).refusal(Layout(1, 4, 4))) for size in (32, 64)] == [True, False]


@needs_ultralytics
@pytest.mark.parametrize(("amp", "precision"), [(True, "auto"), (False, "fp32"), ("bf16", "bf16")])
def test_amp_chooses_the_precision(amp, precision):
    trainer = native_trainer(amp=amp)
    assert trainer._with_amp(spec_for(trainer)).precision == precision


@needs_ultralytics
def test_a_training_starts_from_its_pt_file_or_its_weights_and_otherwise_from_its_seed():
    trainer = native_trainer()
    arguments, source = arguments_of(trainer), network_of(trainer)
    file = ModelFile("/yolov5s.pt", save(source, arguments))  # Ultralytics would look for yolov5su.pt.

    def start(model, weights=None, classes=trainer.dataset.classes, **changes):
        return build(model, weights, classes, arguments | {"seed": 1} | changes).detector.model

    def is_source(layers):
        return torch.equal(layers[0].conv.weight, source.detector.model[0].conv.weight)

    assert all(map(is_source, (start(file), start(SMALL, file), start(SMALL, seed=0))))
    assert not any(map(is_source, (start(file, pretrained=False), start(SMALL))))
    # A class that the weights know keeps its outputs, wherever the dataset lists it.
    ours, theirs = start(file, classes=["new", "disc"])[-1].cv3[0][-1], source.detector.model[-1].cv3[0][-1]
    assert torch.equal(ours.weight[1], theirs.weight[0])


@needs_ultralytics
def test_only_a_long_sweep_compiles():
    trainer = native_trainer(imgsz=640)
    trainer = replace(trainer, network=replace(trainer.network, activations_per_pixel=[0.3] * 120))
    assert [trainer.execution([Layout(1, 64, 1)], 1, n) for n in (10**5, 10**7)] == ["graphed", "compiled"]


@needs_ultralytics
@pytest.mark.parametrize(("epochs", "lags"), [(58, True), (59, False)])
def test_the_handed_over_command_says_if_its_batch_norm_will_lag(tmp_path, epochs, lags):
    own = {"origin": "", "device": "cpu", "cpus": 1, "seed": 0}
    winner = WinnerConfig(layout=Layout(1, 8, 1), learning_rate=0.08, settings=Settings(), **own)
    caveats = native_trainer(epochs=epochs).train_command(winner, tmp_path, None).caveats
    assert ("only 232 batches" in caveats[0]) == lags


def test_doctor_looks_for_ultralytics_if_the_sweep_has_one_of_its_models(tmp_path, monkeypatch):
    monkeypatch.setattr(installation, "find_spec", lambda name: None)
    for cfg, expected in (("yolo26n.pt", [("ultralytics", "failed")]), ("net.cfg", [])):
        (tmp_path / "sweep.yaml").write_text(f"data: demo\ncfg: {cfg}\n")
        assert [
            (each.name, each.status) for each in external_trainers(*read_sweep(tmp_path / "sweep.yaml"))
        ] == expected
