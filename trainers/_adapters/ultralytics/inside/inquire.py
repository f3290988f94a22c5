"""Has Ultralytics check a recipe, and say what it would make of the arguments that are left open."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ultralytics import YOLO
from ultralytics.cfg import DEFAULT_CFG_DICT, get_cfg
from ultralytics.models.yolo.detect import DetectionTrainer
from ultralytics.nn.tasks import DetectionModel
from ultralytics.utils.checks import check_yolov5u_filename
from ultralytics.utils.downloads import GITHUB_ASSETS_NAMES

from trainers._adapters.ultralytics.arguments import PINNED
from trainers._adapters.ultralytics.inside import sandbox
from trainers._adapters.ultralytics.inside.events import Events
from trainers._errors import suggestion


def carry_out(order: dict[str, Any], events: Events) -> None:
    @contextmanager
    def blaming(*keys: str, remedy: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            said = " ".join(str(error).split())[:300].rstrip(".")
            events.end("refused", keys=keys, cause=f"Ultralytics cannot use {'.'.join(keys)}: {said}", remedy=remedy)

    stated = order["arguments"]
    for key, value in stated.items():
        with blaming("recipe", key, remedy="Correct it, as docs.ultralytics.com/modes/train says"):
            if key not in DEFAULT_CFG_DICT:
                raise ValueError(f"it has no such argument{suggestion(key, [*DEFAULT_CFG_DICT, 'gpus'])}")
            get_cfg(overrides={key: value})
    with blaming("cfg", remedy="Give a detection model's YAML or .pt file, or the name of a built-in one"):
        place = _place(order["model"], Path(order["models"]), order["download"])
        model = _detector(place)
    if order["weights"]:
        with blaming("weights", remedy="Give a detection model's .pt file"):
            _detector(order["weights"])
    # A .pt file brings the size at which it was trained.
    arguments = get_cfg(overrides={key: model.overrides[key] for key in {"imgsz"} & set(model.overrides)} | stated)
    was_auto = str(arguments.optimizer).lower() == "auto"
    with blaming("recipe", "optimizer", remedy="Name one of its optimizers, or auto"):
        _settle_optimizer(arguments, model.model, order["classes"], order["images"])
    pinned = {key: getattr(arguments, key) for key in PINNED}
    parameters = sum(parameter.numel() for parameter in model.model.parameters())
    events.end("answer", model=place, pinned=pinned, parameters=parameters, was_auto=was_auto)


def _place(name: str, models: Path, may_download: bool) -> str:
    """A published .pt model is kept in the folder `models`."""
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


def _detector(place: str) -> YOLO:
    model = YOLO(place)
    if type(model.model) is not DetectionModel:
        raise TypeError(f"it is a {type(model.model).__name__}, and only plain detection is supported")
    return model


def _settle_optimizer(arguments: Any, network: Any, classes: int, images: int) -> None:
    """Under `auto`, building one rewrites `arguments`, by the length of the training and its classes."""
    updates = math.ceil(images / max(arguments.batch, arguments.nbs)) * arguments.epochs
    trainer: Any = SimpleNamespace(args=arguments, data={"nc": classes})
    optimizer = DetectionTrainer.build_optimizer(
        trainer, network, name=arguments.optimizer, lr=arguments.lr0, momentum=arguments.momentum, iterations=updates
    )
    arguments.optimizer, group = type(optimizer).__name__, optimizer.param_groups[0]
    # A warm-up ends at the argument's momentum, whichever the optimizer was built with.
    if "betas" in group or arguments.warmup_epochs <= 0 or arguments.epochs == 1:
        arguments.momentum = group["betas"][0] if "betas" in group else group["momentum"]
