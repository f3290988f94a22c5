"""Builds, loads and saves a network of the `ultralytics` package, which is imported only when one is needed."""

import copy
import io
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.overrides import has_torch_function_unary

from trainers._model.activations import normalize_and_activate
from trainers._ultralytics.model_file import ModelFile

_ACTIVATIONS: dict[type, str] = {nn.SiLU: "swish", nn.Identity: "linear", nn.ReLU: "relu", nn.Mish: "mish"}


class Heads(nn.Module):
    """Maps images in 0..1 to each head's raw distances and class logits, in fp32. The one-to-many head comes first.

    Both are images × channels × anchors. The anchors run over the levels, and in each over rows and columns.
    """

    def __init__(self, detector: Any) -> None:
        super().__init__()
        self.detector = detector
        head = detector.model[-1]
        self.strides: tuple[int, ...] = tuple(map(int, head.stride.tolist()))
        self.bins: int = head.reg_max
        """The number of bins of each distance. With 1, the head gives the distance itself."""
        self.classes: int = head.nc

    def train(self, mode: bool = True) -> "Heads":
        super().train(mode)
        self.detector.model[-1].training = True  # Otherwise the head would also decode its outputs.
        return self

    def forward(self, images: Tensor, no_gradient_through: int = -1) -> list[Tensor]:
        """`no_gradient_through` is unused, since frozen layers have parameters that need no gradient."""
        with _replaceable_norms(self.detector) if has_torch_function_unary(images) else nullcontext():
            outputs = self.detector(images)
        heads = [outputs["one2many"], outputs["one2one"]] if "one2one" in outputs else [outputs]
        return [head[key].float() for head in heads if head for key in ("boxes", "scores")]


@contextmanager
def _replaceable_norms(detector: nn.Module) -> Iterator[None]:
    """Sends each block of a convolution, a batch norm and an activation through `normalize_and_activate`.

    The blocks are restored afterwards, since they are saved in a file that must load without our code.
    """

    def forward(block: Any, x: Tensor) -> Tensor:
        return normalize_and_activate(block.conv(x), block.bn, _ACTIVATIONS[type(block.act)])

    plain = _tasks().Conv.forward
    blocks = [
        each
        for each in detector.modules()
        if getattr(each.forward, "__func__", None) is plain and type(each.act) in _ACTIVATIONS
    ]
    for block in blocks:
        vars(block)["forward"] = partial(forward, block)
    try:
        yield
    finally:
        for block in blocks:
            del vars(block)["forward"]


def build(model: ModelFile, weights: ModelFile | None, classes: Sequence[str], arguments: Mapping[str, Any]) -> Heads:
    """Returns the network that a training starts from. Whatever no weights supply is drawn from the argument `seed`."""
    given = load(model.content) if model.content and model.place.endswith(".pt") else None
    start = load(weights.content) if weights and weights.content else None
    if start is None and arguments["pretrained"] is not False:
        start = given
    with tempfile.TemporaryDirectory() as scratch, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(arguments["seed"])
        name = model.written(Path(scratch), "model")
        layers = given.yaml if given else Path(scratch, name) if model.content else name
        detector = _tasks().DetectionModel(layers, ch=3, nc=len(classes), verbose=False)
        if arguments["cls_remap"]:  # With names, loading keeps the outputs of the classes that the weights know.
            detector.names = dict(enumerate(classes))
        if start is not None:
            detector.load(start, verbose=False)
    detector.names, detector.nc, detector.pt_path = dict(enumerate(classes)), len(classes), None
    detector.yaml["yaml_file"] = Path(detector.yaml.get("yaml_file", model.place)).name
    return Heads(detector)


def load(content: bytes) -> Any:
    """Returns the model in a .pt file, in fp32. Its attribute `args` holds its training arguments."""
    with tempfile.TemporaryDirectory() as scratch:
        # Ultralytics would rewrite some of the names that users choose.
        (path := Path(scratch, "trained.pt")).write_bytes(content)
        return _tasks().load_checkpoint(path)[0]


def is_detector(model: Any) -> bool:
    return type(model) is _tasks().DetectionModel


def save(network: Heads, arguments: Mapping[str, Any]) -> bytes:
    """Returns a .pt file that `YOLO` loads. It stays in fp32, so that it scores exactly as the trial did."""
    detector = copy.deepcopy(network.detector).to("cpu", memory_format=torch.contiguous_format)
    for norm in detector.eval().requires_grad_(False).modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.num_batches_tracked = torch.tensor(0)
    detector.args, file = dict(arguments), io.BytesIO()
    torch.save({"model": detector, "train_args": dict(arguments), "epoch": -1, "optimizer": None, "ema": None}, file)
    return file.getvalue()


@cache
def _tasks() -> Any:
    open_image = Image.open
    from ultralytics.nn import tasks

    Image.open = open_image  # Ultralytics' replacement would try to install a decoder for any file that it cannot read.
    return tasks
