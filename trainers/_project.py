"""Reads a cfg, a dataset and weights, and checks that they belong together."""

from pathlib import Path

from trainers._contract import Project
from trainers._darknet.architecture import Architecture, read_architecture
from trainers._darknet.audit import audit_keys
from trainers._darknet.cfg import Cfg
from trainers._darknet.recipe import Recipe, read_recipe
from trainers._darknet.weights import read_weights
from trainers._data.dataset import Dataset
from trainers._data.reading import read_dataset


def read_project(cfg: Cfg, data: Path, weights: Path | None) -> Project:
    """Doubts are left in `cfg.warnings` and in the dataset's."""
    architecture = read_architecture(cfg)
    recipe = read_recipe(cfg)
    audit_keys(cfg)
    _check_random_sizes(cfg, architecture, recipe)
    dataset = read_dataset(data)
    check_classes(cfg, architecture, dataset)
    return Project(architecture, recipe, dataset, read_weights(weights, architecture) if weights else None)


def check_classes(cfg: Cfg, architecture: Architecture, dataset: Dataset) -> None:
    count = len(dataset.classes)
    if count != architecture.classes:
        head = next(section for section in cfg.layers if section.kind == "yolo")
        filters = len(architecture.heads[0].mask) * (5 + count)
        cause = f"classes={architecture.classes}, but the dataset has {count}"
        remedy = f"Set classes={count} in each [yolo], and filters={filters} in the layer above it"
        raise head.error("classes", cause, remedy)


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
