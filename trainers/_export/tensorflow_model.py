"""Writes TensorFlow's SavedModel and GraphDef from ONNX, and runs them on the CPU."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import tensorflow as tf
import torch
from torch import Tensor

from trainers._export.formats import ExportError
from trainers._export.interface import INPUT, OUTPUTS, Content
from trainers._export.runner import Runner

_CONVERTER = Path(__file__).with_name("tensorflow_converter.py")


def convert(onnx: bytes, kind: str, threads: int) -> tuple[Content, Runner]:
    """Returns the files of the format `kind`, and the model as it is loaded from them."""
    tf.config.set_visible_devices([], "GPU")
    tf.config.threading.set_intra_op_parallelism_threads(threads)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        source, out = Path(folder, "model.onnx"), Path(folder, kind)
        source.write_bytes(onnx)
        command = [sys.executable, "-P", str(_CONVERTER), str(source), kind, str(out)]
        done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, cwd=folder)
        if done.returncode:
            last = " ".join(done.stdout.decode(errors="replace").split())[-500:]
            raise ExportError(f"onnx2tf ended with status {done.returncode}. Its last output: {last}")
        if kind == "graphdef":
            return (content := out.read_bytes()), _runner(_load_graph(content))
        files = {str(path.relative_to(out)): path.read_bytes() for path in sorted(out.rglob("*")) if path.is_file()}
        return files, _runner(tf.saved_model.load(str(out)).signatures["serving_default"])


def _load_graph(content: bytes) -> Any:
    graph = tf.compat.v1.GraphDef.FromString(content)
    whole = tf.compat.v1.wrap_function(lambda: tf.graph_util.import_graph_def(graph, name=""), [])
    return whole.prune(f"{INPUT}:0", {name: f"{name}:0" for name in OUTPUTS})


def _runner(function: Any) -> Runner:
    def forward(images: Tensor) -> tuple[Tensor, Tensor]:
        outputs = function(tf.constant(images.permute(0, 2, 3, 1).contiguous().numpy()))
        boxes, scores = (torch.from_numpy(outputs[name].numpy()) for name in OUTPUTS)
        return boxes, scores

    return Runner(forward, "cpu")
