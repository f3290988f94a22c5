"""SavedModel and GraphDef, as TensorFlow sees them. CI has no time for that extra, and skips these."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

from search._cli.main import main
from tests.backends import needs_ultralytics
from tests.exports import every_layer, write_network
from tests.support import ROOT
from tests.trainers.export.test_export import exporter_of
from tests.trainers.export.test_export_pt import lively
from trainers._darknet.architecture import Shape
from trainers._evaluation.trained_pt import TrainedPt
from trainers._export.exporter import Exporter
from trainers._export.formats import ExportError
from trainers._export.samples import generated_images

pytestmark = pytest.mark.skipif(not find_spec("onnx2tf"), reason="needs the extra 'tensorflow'")


@pytest.mark.parametrize("kind", ["savedmodel", "graphdef"])
def test_the_manuals_example_gets_what_pytorch_computes_for_any_batch(tmp_path, monkeypatch, capfd, kind):
    monkeypatch.chdir(tmp_path)
    files, out = map(str, write_network(tmp_path, every_layer())), {"savedmodel": "bccd", "graphdef": "bccd.pb"}[kind]
    assert main(["export", *files, "--format", kind, "--data", "demo", "-o", out]) == 0
    wrote, _ = capfd.readouterr().out.splitlines()
    size = sum(path.stat().st_size for path in (Path(out), *Path(out).rglob("*")) if path.is_file())
    assert wrote == f"Wrote {out}: {kind}, {size:,} bytes"

    exporter = exporter_of(every_layer())
    images = exporter.images.repeat(2, 1, 1, 1)[:11]
    np.save("images.npy", images.permute(0, 2, 3, 1).numpy())
    blocks = (ROOT / "docs/export.md").read_text().split("```")
    [example] = [
        block.removeprefix("python") for block in blocks if "tensorflow as tf" in block and f'"{out}"' in block
    ]
    saving = "np.savez('found', boxes=boxes, scores=scores); print(json.dumps(metadata))"
    script = f"import json, numpy as np; images = np.load('images.npy')\n{example}\n{saving}"
    metadata = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert (metadata["format"], metadata["classes"]) == (kind, ["disc", "square", "triangle"])
    found = tuple(torch.from_numpy(np.load("found.npz")[name]) for name in ("boxes", "scores"))
    torch.testing.assert_close(found, exporter.reference.forward(images), atol=1e-5, rtol=4e-5)


def test_grey_images_and_another_size():
    exported = exporter_of(every_layer(channels=1)).export("savedmodel")
    assert exported.check.passed
    with pytest.raises(Exception, match=r"[sS]hape|Dimension"):
        exported.runner.forward(torch.zeros(1, 1, 48, 32))


@needs_ultralytics
@pytest.mark.parametrize("model", ["yolov8n.yaml", "yolo11n.yaml", "yolo26n.yaml"])
def test_ultralytics_models_at_their_usual_size(model):
    """onnx2tf guesses the order of a tensor's axes from their sizes, so a small input would prove little."""
    # At its full gain, an untrained network amplifies fp32's rounding up to the tolerance.
    content, _ = lively(model, generated_images(Shape(3, 640, 640), 4), gain=0.5, imgsz=640)
    exported = Exporter(TrainedPt(content, Path("a.pt")), None, torch.get_num_threads()).export("graphdef")
    assert exported.check.passed, str(exported.check)


def test_a_failure_of_the_converter_is_named_with_its_output():
    from trainers._export.tensorflow_model import convert

    with pytest.raises(ExportError, match=r"onnx2tf ended with status 1\. Its last output: .*DecodeError"):
        convert(b"<html>", "graphdef", torch.get_num_threads())
