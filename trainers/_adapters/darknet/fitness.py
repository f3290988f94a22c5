"""Refuses what a given Darknet would get wrong in silence."""

from pathlib import Path

from trainers._adapters.darknet.build import Build
from trainers._contract import Project
from trainers._darknet.cfg import Cfg
from trainers._darknet.forks import fatal_keys
from trainers._darknet.layers import Convolution, Head, Layer, Route, Shortcut
from trainers._errors import InputError, bad_input, located

# The original trains without these, and what it saves still means what the cfg says.
_LATER_KEYS = (
    *("mosaic", "mixup", "blur", "flip", "ema_alpha", "resize", "iou_loss", "iou_normalizer", "obj_normalizer"),
    *("iou_thresh", "max_delta", "objectness_smooth", "label_smooth_eps"),
)


def check_fitness(build: Build, cfg: Cfg, project: Project, weights_path: Path | None) -> None:
    """Doubts go to `cfg.warnings`."""
    if weights_path and (weights := project.weights):
        convolutions = sum(isinstance(layer, Convolution) for layer in project.architecture.layers)
        if weights.other_classes:
            cause = f"is for {weights.other_classes} classes, so Darknet would misread it"
            raise bad_input(weights_path, None, cause, "Cut it before the first head with `yolosweep partial`")
        if build.lineage == "hank" and (len(weights.layers) < convolutions or weights_path.suffix != ".weights"):
            cause = f"{build.name} takes only whole weights, named *.weights"
            raise bad_input(weights_path, None, cause, "Give such a file, or none")
    if fatal := fatal_keys(cfg, build.fork):
        raise InputError(located(cfg.path, None, fatal[0]))
    augmentation = project.recipe.augmentation
    if build.lineage == "original":
        _check_for_the_original(build, cfg, project)
    elif augmentation.mosaic and build.lacks_opencv:
        raise cfg.net.error("mosaic", "this Darknet has no OpenCV, which mosaic needs", "Build it with OPENCV=1")
    elif augmentation.mosaic and augmentation.letter_box:
        raise cfg.net.error("mosaic", f"{build.name} refuses mosaic together with letter_box", "Remove one of them")


def _check_for_the_original(build: Build, cfg: Cfg, project: Project) -> None:
    remedy = "Use a YOLOv3-style cfg, or name another fork's program as darknet"
    for section, layer in zip(cfg.layers, project.architecture.layers, strict=True):
        if key := _later_feature(layer):
            cause = f"{build.name} does not know {key}={section.word(key)}, and would train another network"
            raise section.error(key, cause, remedy)
    if project.recipe.schedule.policy == "sgdr":
        raise cfg.net.error("policy", f"{build.name} does not know policy=sgdr", remedy)
    first = {key: section for section in (*cfg.layers[::-1], cfg.net) for key in _LATER_KEYS if key in section.entries}
    for key, section in first.items():
        section.warn(key, f"{key} has no effect in {build.name}")
    if not project.architecture.letter_box:
        text = f"{build.name} keeps a picture's proportions. Add letter_box=1, so that its weights are scored that way"
        cfg.net.warn(None, text)


def _later_feature(layer: Layer) -> str | None:
    """The key of one that changes what the network computes."""
    match layer:
        case Convolution(activation="mish" | "swish") | Shortcut(activation="mish" | "swish"):
            return "activation"
        case Convolution() if layer.dilation != 1:
            return "dilation"
        case Shortcut() if len(layer.sources) > 1:
            return "from"
        case Route() if layer.groups != 1:
            return "groups"
        case Head() if layer.new_coords or layer.scale_x_y != 1:
            return "new_coords" if layer.new_coords else "scale_x_y"
    return None
