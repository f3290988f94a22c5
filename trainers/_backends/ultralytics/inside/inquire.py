"""Has Ultralytics check a recipe, and report the values that it would choose for the unset arguments."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from ultralytics import YOLO
from ultralytics.cfg import DEFAULT_CFG_DICT, get_cfg
from ultralytics.models.yolo.detect import DetectionTrainer
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils.checks import check_yolov5u_filename
from ultralytics.utils.downloads import GITHUB_ASSETS_NAMES

from trainers._backends.ultralytics.identify import YOLOV5_MODEL
from trainers._backends.ultralytics.inside import sandbox
from trainers._backends.ultralytics.inside.events import Events
from trainers._io.errors import suggestion
from trainers._ultralytics.arguments import PINNED
from trainers._ultralytics.input_size import LEAST_STRIDE

_ARGUMENT_REMEDY = "Correct it, as docs.ultralytics.com/modes/train says"
_FILE_REMEDIES = {
    "cfg": "Give a detection model's YAML or .pt file, or the name of a built-in one",
    "weights": "Give a detection model's .pt file",
}


def handle(request: dict[str, Any], events: Events) -> None:
    """Answers with all the recipe's faults, and with the resolved arguments if the model could be built."""
    argument_faults: dict[str, str] = {}
    for key, value in request["arguments"].items():
        with collecting(argument_faults, key, f"recipe.{key}", _ARGUMENT_REMEDY):
            if key not in DEFAULT_CFG_DICT:
                raise ValueError(f"it has no such argument{suggestion(key, [*DEFAULT_CFG_DICT, 'gpus', 'from'])}")
            get_cfg(overrides={key: value})
    stated = {key: value for key, value in request["arguments"].items() if key not in argument_faults}
    file_faults: dict[str, str] = {}
    places, models = {}, {}
    for key, name in request["files"].items():
        with collecting(file_faults, key, key, _FILE_REMEDIES[key]):
            places[key] = _place(name, Path(request["models"]), request["download"])
            models[key] = load_detector(places[key])
    answer: dict[str, Any] = {"places": places, "pinned": {}, "defaults": DEFAULT_CFG_DICT}
    answer["at_default"] = [key for key, value in stated.items() if value == DEFAULT_CFG_DICT[key]]
    if model := models.get("cfg"):
        # A .pt file supplies the image size that it was trained at.
        arguments = get_cfg(overrides={key: model.overrides[key] for key in {"imgsz"} & set(model.overrides)} | stated)
        answer["was_auto"] = str(arguments.optimizer).lower() == "auto"
        with collecting(argument_faults, "optimizer", "recipe.optimizer", "Name one of its optimizers, or auto"):
            _resolve_optimizer(arguments, model.model, request["classes"], request["images"])
        answer["pinned"] = {key: getattr(arguments, key) for key in PINNED}
        if start := models.get("weights"):
            answer["transferred"] = _transferred(start.model, model.model)
            answer["is_fused"] = _is_fused(start.model)
        elif model.ckpt and arguments.pretrained is not False:
            answer["is_fused"] = _is_fused(model.model)
        answer["had_single_cls"] = bool(model.overrides.get("single_cls"))
        answer["network"] = _facts_of(model.model)
    events.end("answer", argument_faults=argument_faults, file_faults=file_faults, **answer)


@contextmanager
def collecting(faults: dict[str, str], key: str, name: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        said = " ".join(str(error).split())[:300].rstrip(".")
        # The classes in a checkpoint of the yolov5 repository come from its package `models`.
        if isinstance(error.__cause__, ModuleNotFoundError) and str(error.__cause__.name).split(".")[0] == "models":
            said, remedy = f"it is {YOLOV5_MODEL.what}", YOLOV5_MODEL.remedy
        faults[key] = f"Ultralytics cannot use {name}: {said}. {remedy}"


def _place(name: str, models: Path, may_download: bool) -> str:
    """Returns the path or built-in name of a model. A published .pt model is downloaded into `models` once."""
    if Path(name).is_absolute() or not name.endswith(".pt"):
        return name
    path = models / check_yolov5u_filename(name, verbose=False)
    if not path.exists():
        if path.name not in GITHUB_ASSETS_NAMES:
            raise FileNotFoundError(f"'{name}' is no file, and none of its published models")
        if not may_download:
            raise FileNotFoundError(f"'{name}' is no file, and YOLO_OFFLINE forbids downloading it")
        models.mkdir(parents=True, exist_ok=True)
        sandbox.download(path)
    return str(path)


def load_detector(place: str) -> YOLO:
    model = YOLO(place)
    if type(model.model) is not DetectionModel:
        raise TypeError(f"it is a {type(model.model).__name__}, and only plain detection is supported")
    return model


def _transferred(start: Any, network: Any) -> float:
    """Returns the share of the network's parameters that `start` has under the same name and in the same shape."""
    shapes, own = {name: each.shape for name, each in start.named_parameters()}, dict(network.named_parameters())
    found = sum(each.numel() for name, each in own.items() if shapes.get(name) == each.shape)
    return float(found / sum(each.numel() for each in own.values()))


def _is_fused(network: Any) -> bool:
    return not any(isinstance(each, torch.nn.BatchNorm2d) for each in network.modules())


@torch.no_grad()
def _facts_of(network: Any) -> dict[str, Any]:
    """Returns the fields of `NetworkFacts`."""
    stride, sizes, usual = int(network.stride.max()), [], set[torch.Tensor]()
    for module in network.modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.ConvTranspose2d):
            module.register_forward_hook(lambda _, __, output: sizes.append(output.numel()))
        if isinstance(module, torch.nn.Conv2d | torch.nn.ConvTranspose2d | torch.nn.BatchNorm2d):
            usual.update(module.parameters())
    side = 2 * max(stride, LEAST_STRIDE)
    network.eval()(torch.zeros(1, network.yaml.get("channels", 3), side, side))
    return {
        "parameters": sum(parameter.numel() for parameter in network.parameters()),
        "layers": len(network.model),
        "stride": stride,
        "activations_per_pixel": [size / side**2 for size in sizes],
        "unusual_parameter": next((name for name, each in network.named_parameters() if each not in usual), None),
    }


def _resolve_optimizer(arguments: Any, network: Any, classes: int, images: int) -> None:
    """Builds the optimizer, and writes its name and momentum into `arguments`.

    Under `auto`, Ultralytics also rewrites `arguments` itself, by the training's length and the class count.
    """
    updates = math.ceil(images / max(arguments.batch, arguments.nbs)) * arguments.epochs
    trainer: Any = SimpleNamespace(args=arguments, data={"nc": classes})
    optimizer = DetectionTrainer.build_optimizer(
        trainer, network, name=arguments.optimizer, lr=arguments.lr0, momentum=arguments.momentum, iterations=updates
    )
    arguments.optimizer, group = type(optimizer).__name__, optimizer.param_groups[0]
    # A warm-up ends at the argument `momentum`, whatever momentum the optimizer was built with.
    if "betas" in group or arguments.warmup_epochs <= 0 or arguments.epochs == 1:
        arguments.momentum = group["betas"][0] if "betas" in group else group["momentum"]
