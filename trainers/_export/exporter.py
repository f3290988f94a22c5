"""Writes one network in any format, loads the result as a user would, and checks it against PyTorch."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from trainers._datasets.dataset import Dataset
from trainers._evaluation.trained import Trained, TrainedCfg
from trainers._evaluation.trained_pt import TrainedPt
from trainers._export import torchscript
from trainers._export.check import Check, Outputs, compare
from trainers._export.formats import FORMATS, ExportError, require, runtime_errors
from trainers._export.interface import LARGEST_BATCH, Content, metadata
from trainers._export.runner import Runner, best_device, torch_runner
from trainers._export.samples import as_input, generated_images, sample_of

if TYPE_CHECKING:
    from onnx import ModelProto

CALIBRATION_IMAGES = 256


@dataclass(frozen=True)
class Exported:
    content: Content
    runner: Runner
    check: Check


class Exporter:
    """Exports one set of weights. Without a dataset, the check uses generated images, and onnx-int8 is unavailable."""

    def __init__(self, trained: Trained, dataset: Dataset | None, cpus: int) -> None:
        self._trained, self._dataset = trained, dataset
        self.inference = inference = replace(trained.inference, stride=None)
        """An exported file takes one input size."""
        self.threads = min(cpus, torch.get_num_threads())
        """The number of CPU threads, which is the same for every runtime."""
        torch.set_num_threads(self.threads)
        device = best_device()
        forward, convolutions = trained.load(device)
        self.reference = torch_runner(forward, device)
        self.images = as_input(
            sample_of(dataset.val.images, LARGEST_BATCH, inference)
            if dataset
            else generated_images(inference.input, LARGEST_BATCH)
        )
        """The input on which exports are checked and timed."""
        peaks = [torch.zeros((), device=device)]
        with ExitStack() as hooks:
            for block in convolutions:
                hooks.enter_context(block.register_forward_hook(lambda _, __, z: peaks.append(z.abs().max())))
            self._expected = self._outputs(self.reference)
        self._peak = float(torch.stack(peaks).max())

    def export(self, kind: str) -> Exported:
        """Builds the format `kind` and checks it. A failed check does not raise: the caller decides what it means."""
        require(kind)
        with runtime_errors():
            content, runner = self._build(kind)
            found = self._outputs(runner)
        return Exported(content, runner, compare(found, self._expected, FORMATS[kind]))

    def _outputs(self, runner: Runner) -> Outputs:
        """Runs the check's images in batches of two sizes, because a faulty file may work at only one."""
        parts = [runner.forward(batch) for batch in (self.images[:1], self.images[1:]) if len(batch)]
        return torch.cat([boxes for boxes, _ in parts]), torch.cat([scores for _, scores in parts])

    def _build(self, kind: str) -> tuple[Content, Runner]:
        inference, dataset = self.inference, self._dataset
        notes = metadata(kind, inference, dataset.classes if dataset else self._trained.classes)
        if kind == "torchscript":
            content = torchscript.write(self._trained, notes)
            return content, torchscript.load(content)

        half = kind in ("onnx-fp16", "tensorrt")
        # The check could miss an overflow, because ONNX Runtime may compute fp16 in fp32 on a CPU.
        if half and self._peak > torch.finfo(torch.float16).max:
            raise ExportError(f"a convolution's output reaches {self._peak:.3g}, which fp16 cannot hold. Use onnx")
        model, exact_nodes = self._onnx(notes, half=half)
        if kind == "tensorrt":
            if not torch.cuda.is_available():
                raise ExportError("PyTorch sees no CUDA device. Build the engine on the GPU that will run it")
            from trainers._export import tensorrt_engine

            content = tensorrt_engine.build(model.SerializeToString(), inference.input)
            return content, tensorrt_engine.load(content)

        if FORMATS[kind].extra == "tensorflow":
            from trainers._export import tensorflow_model

            return tensorflow_model.convert(model.SerializeToString(), kind, self.threads)

        from trainers._export import onnx_session

        if kind != "onnx-int8":
            content = model.SerializeToString()
            return content, onnx_session.load(content, self.threads, gpu=True)

        from trainers._export.quantization import quantized

        assert dataset is not None
        images = sample_of(dataset.train.images, CALIBRATION_IMAGES, inference)
        content = quantized(model, (as_input(image[None]) for image in images), exact_nodes)
        return content, onnx_session.load(content, self.threads, gpu=False)

    def _onnx(self, notes: str, *, half: bool) -> tuple["ModelProto", list[str]]:
        """Returns the ONNX model, and the names of its nodes that must not be quantised."""
        # Runtimes are optional dependencies, so each is imported only by the formats that need it.
        from trainers._export import onnx_graph, onnx_trace

        trained = self._trained
        if isinstance(trained, TrainedPt):
            model = onnx_trace.onnx_model(trained, notes, half=half)
            return model, onnx_trace.exact_nodes(model)
        assert isinstance(trained, TrainedCfg)
        model = onnx_graph.onnx_model(trained.architecture, trained.weights, notes, half=half)
        exact = (None, *onnx_graph.head_layers(trained.architecture))
        return model, [node.name for node in model.graph.node if onnx_graph.layer_of(node) in exact]
