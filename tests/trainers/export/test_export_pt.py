"""Exports of Ultralytics' models."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from search._cli.main import main
from tests.backends import needs_ultralytics
from tests.ultralytics_models import SMALL, arguments_of, native_trainer, network_of
from trainers._datasets.images import read_image
from trainers._evaluation.trained_pt import TrainedPt
from trainers._export.exporter import Exporter
from trainers._export.samples import as_input
from trainers._model.ultralytics_network import save

pytestmark = [needs_ultralytics, pytest.mark.filterwarnings("ignore:.*torch.jit.load")]


def lively(model, images=None, gain=1, **arguments):
    """Returns a .pt file whose outputs depend on the image, and its trainer. New statistics would flatten them."""
    trainer = native_trainer(model, images=8, **arguments)
    network = network_of(trainer).train()
    for norm in network.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = 1
            norm.weight.data *= gain
    if images is None:
        images = np.stack([read_image(path, 3) for path in trainer.dataset.val.images])
    with torch.no_grad():
        network(as_input(images))
    return save(network, arguments_of(trainer)), trainer


@pytest.mark.parametrize(
    ("model", "kinds"),
    [
        (SMALL, ["torchscript", "onnx", "onnx-fp16", "onnx-int8"]),
        ("yolo11n.yaml", ["onnx"]),
        ("yolo26n.yaml", ["onnx"]),
    ],
    ids=["small", "yolo11n", "yolo26n"],
)
def test_each_format_computes_what_pytorch_does_and_refuses_another_size(model, kinds):
    content, trainer = lively(model)
    exporter = Exporter(TrainedPt(content, Path("a.pt")), trainer.dataset, torch.get_num_threads())
    for kind in kinds:
        exported = exporter.export(kind)
        assert exported.check.passed, f"{kind}: {exported.check}"
        with pytest.raises(Exception, match=r"expanded size|invalid dimensions"):
            exported.runner.forward(torch.zeros(1, 3, 32, 128))


def test_nms_false_chooses_the_one_to_one_head_and_suppresses_nothing():
    many, one = (Exporter(TrainedPt(lively(SMALL, nms=nms)[0], Path("a.pt")), None, 1) for nms in (None, False))
    assert (many.inference.overlap, one.inference.overlap) == (0.7, 1)
    assert one.export("torchscript").check.passed
    trained = TrainedPt(lively(SMALL, nms=False)[0], Path("a.pt"))
    trained._detector.model[-1].one2one_cv3[0][-1].bias.data.fill_(9)
    assert trained.load(torch.device("cpu"))[0](one.images)[1].max() > 0.99


@pytest.mark.slow
def test_latency_takes_one_file(tmp_path, capsys):
    (path := tmp_path / "best.pt").write_bytes(lively(SMALL)[0])
    flags = ["--format", "onnx", "--runs", "2", "--json", "--tracking-uri", f"sqlite:///{tmp_path}/mlflow.db"]
    assert main(["latency", str(path), "demo", *flags]) == 0
    assert [row["status"] for row in json.loads(capsys.readouterr().out)["formats"]] == ["ok", "ok"]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (["a.pt"], "a.pt: Ultralytics cannot load it"),
        (["net.cfg"], "is no model"),
        (["net.cfg", "a.pt"], "is no model"),
    ],
)
def test_what_is_no_model_is_named(tmp_path, capsys, files, cause):
    (tmp_path / "a.pt").write_text("<html>")
    assert main(["eval", *(str(tmp_path / name) for name in files), "demo"]) == 2
    assert cause in capsys.readouterr().err
