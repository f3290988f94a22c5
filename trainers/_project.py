"""Reads a cfg, a dataset and weights, and checks that they belong together."""

from pathlib import Path

from trainers._contract import Project
from trainers._darknet.architecture import Architecture, HeadMismatch, read_architecture
from trainers._darknet.audit import audit_keys
from trainers._darknet.cfg import Cfg
from trainers._darknet.layers import Convolution
from trainers._darknet.recipe import Recipe, read_recipe
from trainers._darknet.weights import Weights, read_weights
from trainers._data.dataset import Dataset
from trainers._data.reading import read_dataset
from trainers._errors import InputError, located


def read_project(cfg: Cfg, data: Path, weights: Path | None, *, by_darknet: bool = False) -> Project:
    """Doubts are left in the dataset's warnings and, with those about the weights, in `cfg.warnings`.

    `by_darknet` says that Darknet itself will train it, with the keys that our own loop passes over.
    """
    try:
        architecture = read_architecture(cfg)
    except HeadMismatch as error:
        raise _class_mismatch(cfg, len(read_dataset(data).classes)) or error from None
    recipe = read_recipe(cfg)
    audit_keys(cfg, unknown_only=by_darknet)
    _check_random_sizes(cfg, architecture, recipe)
    dataset = read_dataset(data)
    check_classes(cfg, architecture, dataset)
    return Project(architecture, recipe, dataset, _starting_weights(weights, cfg, architecture) if weights else None)


def check_classes(cfg: Cfg, architecture: Architecture, dataset: Dataset) -> None:
    if len(dataset.classes) != architecture.classes and (error := _class_mismatch(cfg, len(dataset.classes))):
        raise error


def _class_mismatch(cfg: Cfg, count: int) -> InputError | None:
    """Names the first wrong line, and gives the numbers for all heads."""
    wrong, settings = [], []
    for above, head in zip(cfg.layers, cfg.layers[1:], strict=False):
        if head.kind != "yolo":
            continue
        anchors = len(head.integers("mask")) if "mask" in head.entries else head.integer("num", 1)
        needed = anchors * (5 + count)
        if (classes := head.integer("classes", 20)) != count:
            wrong.append((head, "classes", f"classes={classes}, but the dataset has {count}"))
        if above.kind == "convolutional":
            settings.append(f"filters={needed} on line {above.line_of('filters')}")
            if (filters := above.integer("filters", 1)) != needed:
                cause = f"filters={filters}, but {anchors} anchors and the dataset's {count} classes need {needed}"
                wrong.append((above, "filters", cause))
    if not wrong:
        return None
    section, key, cause = wrong[0]
    return section.error(key, cause, ", and ".join([f"Set classes={count} in each [yolo]", *settings]))


def _starting_weights(path: Path, cfg: Cfg, architecture: Architecture) -> Weights:
    weights = read_weights(path, architecture)
    if weights.other_classes:
        convolutions = [index for index, layer in enumerate(architecture.layers) if isinstance(layer, Convolution)]
        fresh = [index for index in convolutions if index not in weights.layers]
        text = (
            f"is for {weights.other_classes} classes, not {architecture.classes}. It loads into {len(weights.layers)} "
            f"of {len(convolutions)} convolutions: all but layer{'s' * (len(fresh) > 1)} {', '.join(map(str, fresh))}, "
            f"which start{'s' * (len(fresh) == 1)} at random. Darknet would misread it: for Darknet, cut it to "
            f"{fresh[0]} layers with 'yolosweep partial'"
        )
        cfg.warnings.append(located(path, None, text))
    return weights


def _check_random_sizes(cfg: Cfg, architecture: Architecture, recipe: Recipe) -> None:
    augmentation = recipe.augmentation
    if not augmentation.random:
        return
    _, height, width = architecture.input
    factors = (augmentation.random ** (step / 50) for step in range(-50, 51))
    warned = len(cfg.warnings)
    for size in sorted({augmentation.input_size(width, height, factor) for factor in factors}):
        read_architecture(cfg, size)
    del cfg.warnings[warned:]
