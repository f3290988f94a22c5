"""Reads the MODEL and DATA of a command that uses a trained network. PyTorch is imported as late as possible."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from search._report.terminal import warn
from trainers._backends.ultralytics.installation import installed_version
from trainers._darknet.cfg import read_cfg
from trainers._darknet.project import check_classes, read_network
from trainers._darknet.weights import read_weights
from trainers._datasets.dataset import Dataset
from trainers._datasets.demo import demo_dataset
from trainers._datasets.reading import read_dataset
from trainers._io import limits
from trainers._io.errors import bad_input
from trainers._io.files import is_folder, read_bytes
from trainers._ultralytics.class_names import class_fault
from trainers._ultralytics.offline import keep_offline

if TYPE_CHECKING:
    from trainers._evaluation.trained import Trained


class Loaded(NamedTuple):
    trained: "Trained"
    dataset: Dataset | None
    fingerprints: dict[str, str]


def read_trained(files: Sequence[Path], data: str | None) -> Loaded:
    """Reads the network, its weights and the dataset if one is named, and prints their warnings."""
    match files:
        case [path] if path.suffix.lower() == ".pt":
            return _read_pt(path, data)
        case [cfg, weights] if ".pt" not in (cfg.suffix, weights.suffix):
            return _read_cfg(cfg, weights, data)
    remedy = "Give a cfg and its weights, or only the .pt file of an Ultralytics model, before any dataset or image"
    if any(map(is_folder, files)):
        remedy += ". In a sweep's folder, those are best.cfg and best.weights, or best.pt"
    elif any(file.suffix == ".onnx" for file in files):
        remedy += ". `yolosweep latency` takes those files too, and scores their exports"
    raise bad_input(" ".join(map(str, files)), None, "is no model", remedy)


def _read_cfg(cfg: Path, weights: Path, data: str | None) -> Loaded:
    parsed = read_cfg(cfg)
    architecture = read_network(parsed)
    values, dataset = read_weights(weights, architecture, whole=True), _read_data(data)
    if dataset:
        check_classes(parsed, architecture, dataset)
    for warning in parsed.warnings:
        warn(warning)
    from trainers._evaluation.trained import TrainedCfg

    fingerprints = {"cfg_sha256": _hashed(read_bytes(cfg)), "weights_sha256": _hashed(values.to_bytes())}
    return Loaded(TrainedCfg(architecture, values), dataset, fingerprints)


def _read_pt(path: Path, data: str | None) -> Loaded:
    installed_version(None)
    content, dataset = read_bytes(path, 8 * limits.PARAMETERS), _read_data(data)
    from trainers._evaluation.trained_pt import TrainedPt

    keep_offline()
    trained = TrainedPt(content, path)
    if dataset and (fault := class_fault(trained.classes or (), dataset.classes)):
        raise bad_input(path, None, *fault)
    return Loaded(trained, dataset and dataset.without_repeated_labels(), {"weights_sha256": _hashed(content)})


def _read_data(data: str | None) -> Dataset | None:
    dataset = None if data is None else read_dataset(demo_dataset() if data == "demo" else Path(data))
    for warning in dataset.warnings if dataset else ():
        warn(warning)
    return dataset


def _hashed(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
