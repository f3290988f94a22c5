"""Reads a sweep file's `recipe` and model, and has Ultralytics check and complete them."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainers._adapters import Sources
from trainers._adapters.ultralytics.arguments import Arguments, Recipe
from trainers._adapters.ultralytics.launch import ask
from trainers._data.dataset import Dataset
from trainers._errors import InputError
from trainers._files import cache_folder, read_bytes
from trainers._paths import absolute
from trainers._yaml import YamlFile

_OURS = "Remove it: the sweep sets that"
_OTHER_DATA = "Remove it, and give a dataset that holds just what is to be trained"
_REMEDIES = {
    "model": "Give it as cfg, outside recipe",
    "data": "Give it as data, outside recipe",
    "device": "Give their number as recipe.gpus, and choose cards with devices",
    "seed": "Give it as seed, outside recipe",
    "time": "Give the recipe's length as epochs, and the sweep's as budget.time",
    "cfg": "Copy that file's arguments into recipe",
    "fork": "Remove it: it is for Darknet",
    **dict.fromkeys(("project", "name", "exist_ok", "save_dir", "resume", "task", "mode", "split"), _OURS),
    **dict.fromkeys(("fraction", "single_cls", "classes"), _OTHER_DATA),
    **dict.fromkeys(("distill_model", "augmentations"), "Remove it: trials cannot take that along"),
}
_AMP = {"fp32": False, "fp16": True, "bf16": "bf16"}
# YAML 1.1 reads 1e-3 as text.
_EXPONENT = re.compile(r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]+")


@dataclass(frozen=True)
class ModelFile:
    """It travels with the trainer, so no other node needs a copy."""

    place: str
    """An absolute path, or the name of a built-in YAML."""
    content: bytes | None

    @classmethod
    def at(cls, place: Path | str) -> "ModelFile":
        return cls(str(place), read_bytes(place) if Path(place).is_absolute() else None)

    def written(self, folder: Path, role: str) -> str:
        """What to call it in `folder`. Its name stays, since Ultralytics reads the model's size from that."""
        if self.content is None:
            return self.place
        (folder / role).mkdir()
        name = Path(role, Path(self.place).name.replace("'", ""))
        (folder / name).write_bytes(self.content)
        return str(name)


@dataclass(frozen=True)
class Reading:
    recipe: Recipe
    model: ModelFile
    weights: ModelFile | None
    parameters: int
    was_auto: bool
    """Ultralytics chose the optimizer and its rate."""


def read_recipe(sources: Sources, dataset: Dataset) -> Reading:
    file, stated = sources.file, _stated(sources)
    for key, name, suffixes in (("cfg", sources.cfg, (".yaml", ".yml", ".pt")), ("weights", sources.weights, (".pt",))):
        if name and Path(name).suffix not in suffixes:
            cause = f"{key} names '{name}', which is not a file of Ultralytics"
            raise file.error([key], cause, f"Give one that ends in {' or '.join(suffixes)}")
    offline = os.environ.get("YOLO_OFFLINE", "").lower() in ("1", "true", "yes", "on")
    answer = ask(
        {
            "task": "inquire",
            "model": absolute(sources.cfg) if isinstance(sources.cfg, Path) else sources.cfg,
            "weights": sources.weights and absolute(sources.weights),
            "arguments": stated,
            "classes": len(dataset.classes),
            "images": len(dataset.train),
            "models": str(cache_folder("models")),
            "download": not offline,
        }
    )
    if answer["event"] == "refused":
        raise file.error(answer["keys"], answer["cause"], answer["remedy"])
    arguments = stated | answer["pinned"]
    if arguments["batch"] % sources.gpus or arguments["batch"] > len(dataset.train):
        cause = f"batch is {arguments['batch']}, for {sources.gpus} GPUs and {len(dataset.train):,} training images"
        raise file.error(["recipe", "batch"], cause, "Give a multiple of the GPUs that the images can fill")
    return Reading(
        Recipe(arguments, len(dataset.train)),
        ModelFile.at(answer["model"]),
        ModelFile.at(absolute(sources.weights)) if sources.weights else None,
        answer["parameters"],
        answer["was_auto"],
    )


def _stated(sources: Sources) -> Arguments:
    file = sources.file
    given = (file.data.get("recipe") or {}).items()
    stated = {str(key): _as_meant(value) for key, value in given if key != "gpus" and value is not None}
    for key, value in stated.items():
        if key in _REMEDIES:
            raise file.error(["recipe", key], f"recipe cannot set {key}", _REMEDIES[key])
        if not _is_plain(value):
            raise _wrong(file, key, "a finite number, a word or a list of them")
    if not isinstance(stated.get("pretrained", True), bool):
        raise file.error(["recipe", "pretrained"], "pretrained names a file", "Give it as weights, outside recipe")
    for key in ("epochs", "batch", "nbs"):
        if type(stated.get(key, 1)) is not int or stated.get(key, 1) < 1:
            raise _wrong(file, key, "a whole number of 1 or more")
    if stated.get("lr0") == 0:
        raise _wrong(file, "lr0", "above 0")
    if sources.precision != "auto":
        if "amp" in stated:
            raise file.error(["recipe", "amp"], "amp and precision say the same", "Keep one of them")
        stated["amp"] = _AMP[sources.precision]
    return stated


def _as_meant(value: Any) -> Any:
    return float(value) if isinstance(value, str) and _EXPONENT.fullmatch(value) else value


def _is_plain(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value))


def _wrong(file: YamlFile, key: str, demand: str) -> InputError:
    return file.error(["recipe", key], f"recipe.{key} must be {demand}", "Correct the value")
