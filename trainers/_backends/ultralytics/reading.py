"""Reads a sweep file's `recipe` and model, and has Ultralytics check and complete them."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainers._backends import Sources
from trainers._backends.ultralytics.identify import BY_SUFFIX, MODEL, identify_yaml
from trainers._backends.ultralytics.inputs import YAML_SUFFIXES
from trainers._backends.ultralytics.launch import ask
from trainers._backends.ultralytics.recipe_file import StatedRecipe, read_stated
from trainers._backends.ultralytics.screening import Screened, screen
from trainers._datasets.dataset import Dataset
from trainers._datasets.detection_limits import DETECTIONS_PER_LABEL
from trainers._io.errors import InputError, located
from trainers._io.files import cache_folder
from trainers._io.paths import Locator, absolute
from trainers._io.yaml import YamlFile, read_yaml
from trainers._ultralytics.arguments import Arguments, Recipe
from trainers._ultralytics.model_file import SUFFIXES, ModelFile

_SUFFIXES = {"cfg": SUFFIXES, "weights": (".pt",)}
DEFAULT_MAX_DET = 300
# Another class count changes part of the head, which holds up to a fifth of the parameters.
_USUAL_TRANSFER = 0.75


@dataclass(frozen=True)
class NetworkFacts:
    parameters: int
    layers: int
    stride: int
    """The stride of the coarsest map that the head reads."""
    activations_per_pixel: list[float]
    """The size of each convolution's output, divided by the input's pixels."""
    unusual_parameter: str | None
    """The name of a parameter that belongs neither to a convolution nor to batch norm, if there is one."""


Refusals = Callable[[Arguments, Arguments, NetworkFacts | None], dict[str, str]]
"""Maps the arguments, their defaults and the network, if it could be built, to a fault for each refused argument."""


@dataclass(frozen=True)
class Reading:
    recipe: Recipe
    stated: StatedRecipe
    model: ModelFile
    weights: ModelFile | None
    network: NetworkFacts
    defaults: Arguments
    was_auto: bool
    """True if Ultralytics chose the optimizer and its learning rate, under `optimizer: auto`."""
    warnings: tuple[str, ...]


def read_recipe(sources: Sources, dataset: Dataset, refusals: Refusals | None) -> Reading:
    """Reads the recipe, the model and the weights. Raises one error that lists all their faults."""
    file, stated = sources.file, read_stated(sources.file)
    screened, warnings = screen(stated, sources), list(stated.warnings)
    files = {"cfg": absolute(sources.cfg) if isinstance(sources.cfg, Path) else sources.cfg}
    if sources.weights:
        files["weights"] = absolute(sources.weights)
    elif name := screened.pretrained:  # This names a file or a published model.
        locator = Locator(file.path.parent, warnings)
        files["weights"] = locator.find(name, [locator.home, absolute(".")], stated.places["pretrained"]) or name
    file_faults = {key: fault for key, place in files.items() if (fault := file_fault(key, place))}
    usable = {key: place for key, place in files.items() if key not in file_faults}
    answer = _inquire(usable, screened.arguments, dataset)
    # Drop the defaults that a saved args.yaml lists, so that the winner's command stays readable.
    unchosen = stated.saved & set(answer["at_default"])
    arguments = {key: value for key, value in screened.arguments.items() if key not in unchosen} | answer["pinned"]
    network = NetworkFacts(**answer["network"]) if "network" in answer else None
    faults = refusals(arguments, answer["defaults"], network) if refusals else {}
    file_faults |= {"cfg": faults.pop("cfg")} if "cfg" in faults else {}
    faults |= screened.faults | answer["argument_faults"]
    if "batch" not in faults and (fault := _batch_fault(arguments.get("batch"), sources.gpus, len(dataset.train))):
        faults["batch"] = fault
    lines = [
        stated.at("pretrained", fault)
        if key == "weights" and screened.pretrained
        else located(file.path, file.line(key), fault)
        for key, fault in (file_faults | answer["file_faults"]).items()
    ]
    lines += [stated.at(key, faults[key]) for key in (*stated.places, *faults.keys() - stated.places) if key in faults]
    if lines:
        raise InputError("\n".join(f"{line}." for line in lines))
    recipe = Recipe(arguments, len(dataset.train), _corrections(arguments, dataset, sources.gpus))
    places = answer["places"]
    assert network
    return Reading(
        recipe,
        stated,
        ModelFile.at(places["cfg"]),
        ModelFile.at(places["weights"]) if "weights" in places else None,
        network,
        answer["defaults"],
        answer["was_auto"],
        (*warnings, *_warnings(recipe, stated, screened, answer), *_start_warnings(file, answer, len(dataset.classes))),
    )


def read_model(place: str, dataset: Dataset) -> tuple[ModelFile, NetworkFacts]:
    """Reads a model by itself, from its absolute path or built-in name, or raises `InputError`."""
    if not (fault := file_fault("cfg", place)):
        answer = _inquire({"cfg": place}, {}, dataset)
        if not (fault := answer["file_faults"].get("cfg")):
            return ModelFile.at(answer["places"]["cfg"]), NetworkFacts(**answer["network"])
    raise InputError(f"{fault}.")


def _inquire(files: dict[str, str], arguments: Arguments, dataset: Dataset) -> dict[str, Any]:
    return ask(
        {
            "task": "inquire",
            "files": files,
            "arguments": arguments,
            "classes": len(dataset.classes),
            "images": len(dataset.train),
            "models": str(cache_folder("models")),
            "download": os.environ.get("YOLO_OFFLINE", "").lower() not in ("1", "true", "yes", "on"),
        }
    )


def file_fault(key: str, place: str) -> str | None:
    path, suffixes = Path(place), _SUFFIXES[key]
    identity = BY_SUFFIX.get(path.suffix)
    if path.suffix in YAML_SUFFIXES and path.is_absolute():
        with suppress(InputError):  # Ultralytics will report what is wrong with an unreadable file.
            identity = identify_yaml(read_yaml(path).data)
    if identity and (key, identity) != ("cfg", MODEL):
        return f"'{path.name}' is {identity.what}. {identity.remedy}"
    if path.suffix not in suffixes:
        return f"'{path.name}' is not a file of Ultralytics. Give one that ends in {' or '.join(suffixes)}"
    return None


def _batch_fault(batch: int | None, gpus: int, images: int) -> str | None:
    if batch and (batch % gpus or batch > images):
        cause = f"batch is {batch}, for {gpus} GPUs and {images:,} training images"
        return f"{cause}. Give a multiple of the GPUs that the images can fill"
    return None


def _corrections(arguments: Arguments, dataset: Dataset, gpus: int) -> Arguments:
    corrections: Arguments = {}
    needed = DETECTIONS_PER_LABEL * max(split.most_boxes for split in (dataset.val, dataset.test) if split)
    if needed > arguments.get("max_det", DEFAULT_MAX_DET):
        corrections["max_det"] = needed
    # Ultralytics' own multi-GPU launcher switches rect off, but trials bypass that launcher.
    if gpus > 1 and arguments.get("rect"):
        corrections["rect"] = False
    return corrections


def _warnings(recipe: Recipe, stated: StatedRecipe, screened: Screened, answer: dict[str, Any]) -> Iterator[str]:
    arguments, corrections = recipe.arguments, recipe.corrections
    if screened.overruled:
        yield located(*stated.section, f"the sweep departs from the recipe: {'; '.join(screened.overruled)}")
    if answer["was_auto"] and "lr0" in stated.values and not ("lr0" in stated.saved and "lr0" in answer["at_default"]):
        taken = f"{arguments['optimizer']} at lr0={arguments['lr0']:g}"
        text = f"with optimizer: auto, Ultralytics ignores lr0 and takes {taken}. Name an optimizer to use yours"
        yield stated.at("lr0", text)
    if "max_det" in corrections and arguments.get("max_det", DEFAULT_MAX_DET) != DEFAULT_MAX_DET:
        text = f"max_det: {arguments['max_det']} could cap the mAP on this dataset's most crowded images"
        yield stated.at("max_det", f"{text}, so trials and the result have {corrections['max_det']}")
    if "rect" in corrections:
        yield stated.at("rect", "on several GPUs Ultralytics switches rect off, so all trials train without it")
    if (
        "pretrained" in stated.saved
        and arguments.get("pretrained") is False
        and answer["places"]["cfg"].endswith(".pt")
    ):
        text = "with pretrained: false, this Ultralytics discards the weights in cfg, which early versions kept"
        yield stated.at("pretrained", f"{text}. To start from them, set pretrained: true")


def _start_warnings(file: YamlFile, answer: dict[str, Any], classes: int) -> Iterator[str]:
    """Warns if trials will not start from their .pt file in the way that its user would expect."""
    names = {key: Path(place).name for key, place in answer["places"].items()}
    start, line = names.get("weights", names["cfg"]), file.line("weights") or file.line("cfg")
    if (share := answer.get("transferred", 1)) < _USUAL_TRANSFER:
        text = f"{start} fits only {share:.0%} of the parameters of {names['cfg']}, and the others start at random"
        yield located(file.path, line, f"{text}. To fine-tune, give weights of the same model and size")
    if answer.get("is_fused"):
        text = f"{start} has its batch norm fused into the convolutions, so trials lose part of what it has learned"
        yield located(file.path, line, f"{text}. Give the file as its training saved it")
    if answer["had_single_cls"] and classes > 1:
        text = f"{names['cfg']} was trained with single_cls, which `yolo train` would keep"
        yield located(file.path, file.line("cfg"), f"{text}. Trials train the dataset's {classes:,} classes")
