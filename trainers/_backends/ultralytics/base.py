"""The base class of the two trainers whose recipe is Ultralytics' training arguments: native and Ultralytics."""

import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import yaml

from trainers._api.messages import Baseline, Layout
from trainers._api.params import BadParam, Tunable, Value
from trainers._api.settings import Settings
from trainers._api.trainer import Capabilities, TrainCommand, Trainer, WinnerConfig
from trainers._backends import Sources
from trainers._backends.external.tree import FOLDER, create_folder
from trainers._backends.param_context import ParamContext
from trainers._backends.params import MODEL
from trainers._backends.ultralytics.inputs import DATA, YAML_SUFFIXES, check_channels, reads_as_we_do, write_dataset
from trainers._backends.ultralytics.installation import TESTED, dotted, installed_version
from trainers._backends.ultralytics.launch import ask
from trainers._backends.ultralytics.params import ArgumentParams
from trainers._backends.ultralytics.reading import (
    DEFAULT_MAX_DET,
    NetworkFacts,
    Reading,
    Refusals,
    read_model,
    read_recipe,
)
from trainers._backends.ultralytics.recipe_file import StatedRecipe
from trainers._backends.ultralytics.trained import read_trained
from trainers._backends.visible_gpus import gpu_variables
from trainers._datasets.reading import read_dataset
from trainers._io.errors import changed, located
from trainers._io.paths import absolute
from trainers._ultralytics.arguments import REVISION, Arguments, Recipe, device_argument
from trainers._ultralytics.model_file import ModelFile

NORM_MOMENTUM = 0.03
CAPABILITIES = Capabilities(
    program="Ultralytics", recipe_file="best.yaml", weights_file="best.pt", darknet_files=False, revision=REVISION
)


def read_shared(sources: Sources, refusals: Refusals | None = None) -> tuple[dict[str, Any], Reading]:
    """Returns the constructor arguments that all `ArgumentsTrainer`s share, and what Ultralytics said of the recipe."""
    file, version = sources.file, installed_version(sources.file)
    dataset = read_dataset(sources.data, usual_names_only=sources.usual_names_only).without_repeated_labels()
    check_channels(sources.data)
    reading = read_recipe(sources, dataset, refusals)
    recipe, arguments, warnings = reading.recipe, reading.recipe.arguments, list(reading.warnings)
    optimizer = f"{arguments['optimizer']} at lr0={arguments['lr0']:g}"
    if version[:2] > TESTED[:2]:
        text = f"this is Ultralytics {dotted(version)}, and yolosweep was tested with {dotted(TESTED)}"
        warnings.append(located(file.path, file.line("trainer") or file.line("cfg"), text))
    program = {"program": f"Ultralytics {dotted(version)}"}
    weights = {"weights_sha256": reading.weights.sha256} if reading.weights and reading.weights.content else {}
    fields: dict[str, Any] = {
        **_recipe_fields(recipe, reading.model, reading.network),
        "dataset": dataset,
        "fingerprints": program | _model_fingerprints(reading.model) | weights,
        "warnings": tuple(warnings),
        "description": (
            _network_line(recipe, reading.model, reading.network),
            ("Optimizer", optimizer + ", which optimizer: auto chose" * reading.was_auto),
            ("Ultralytics", dotted(version)),
        ),
        "recipe_optimizer": arguments["optimizer"].lower(),
        "epoch": recipe.epoch,
        "weights": reading.weights,
        "data": absolute(sources.data) if sources.data.suffix in YAML_SUFFIXES else None,
        "reads_data_as_we_do": reads_as_we_do(dataset, sources.data),
        "stated": reading.stated,
        "defaults": reading.defaults,
        "param_context": ParamContext.of(sources),
    }
    return fields, reading


def _recipe_fields(recipe: Recipe, model: ModelFile, network: NetworkFacts) -> dict[str, Any]:
    as_stored = recipe.arguments | {"warmup_epochs": float(recipe.arguments["warmup_epochs"]), "seed": 0}
    text = yaml.safe_dump(as_stored, sort_keys=False)
    return {"recipe": recipe, "schedule": recipe.schedule, "text": text, "model": model, "network": network}


def _model_fingerprints(model: ModelFile) -> dict[str, str]:
    return {"model": Path(model.place).name} | ({"model_sha256": model.sha256} if model.content else {})


def _network_line(recipe: Recipe, model: ModelFile, network: NetworkFacts) -> tuple[str, str]:
    return "Network", f"{Path(model.place).name}, {network.parameters:,} parameters, imgsz {recipe.arguments['imgsz']}"


@dataclass(frozen=True, kw_only=True)
class ArgumentsTrainer(Trainer):
    recipe: Recipe
    model: ModelFile
    weights: ModelFile | None
    data: str | None
    """The path of the user's dataset YAML, or None for a dataset in another format."""
    reads_data_as_we_do: bool = False
    """If false, the handed-over command gets a copy of the dataset."""
    stated: StatedRecipe
    defaults: Arguments
    network: NetworkFacts
    param_context: ParamContext[tuple[ModelFile, NetworkFacts]] = field(default_factory=ParamContext)

    def tunable(self, name: str, beside: Collection[str] = ()) -> Tunable:
        return self.param_context.tunable if name == MODEL else self._params.tunable(name, beside)

    def with_params(self, params: Mapping[str, Value]) -> Self:
        """The values go into the recipe as it was resolved, so `optimizer: auto` does not overrule them."""
        written = str(params.get(MODEL, self.param_context.cfg))
        model, network = self._model_named(written)
        recipe = replace(self.recipe, arguments=self.recipe.arguments | self._params.checked(params, network))
        others = {name: value for name, value in self.fingerprints.items() if name != "model_sha256"}
        return replace(
            self,
            **_recipe_fields(recipe, model, network),
            fingerprints=others | _model_fingerprints(model),
            description=(_network_line(recipe, model, network), *self.description[1:]),
            param_context=replace(self.param_context, cfg=written),
        )

    def ignores(self, name: str, settings: Settings) -> bool:
        return self._params.ignores(name, settings)

    def model_fingerprint(self, cfg: str) -> str:
        """The name counts too, since Ultralytics reads the model's size from it."""
        return " ".join(_model_fingerprints(self._model_named(cfg)[0]).values())

    @property
    def _params(self) -> ArgumentParams:
        facts = {"is_pt": self.model.place.endswith(".pt"), "has_weights": bool(self.weights)}
        return ArgumentParams(
            values=self.defaults | self.recipe.applied | facts | {"classes": len(self.dataset.classes)},
            network=self.network,
            is_native=not self.capabilities.outside,
            searched=self.param_context.searched,
        )

    def _model_named(self, written: str) -> tuple[ModelFile, NetworkFacts]:
        if written == self.param_context.cfg:
            return self.model, self.network
        if self.weights and written.endswith(".pt"):
            cause = f"the sweep's weights start every model, so those in {written} would be ignored"
            raise BadParam(cause, "Remove the sweep's weights, or list the models' YAML files")
        return self.param_context.model(written, partial(read_model, dataset=self.dataset), may_be_built_in=True)

    def continuing(self, fingerprints: Mapping[str, str], revision: int) -> Self:
        return replace(super().continuing(fingerprints, revision), recipe=replace(self.recipe, revision=revision))

    def baseline(self, gpus: int) -> Baseline:
        return self.recipe.baseline(gpus)

    def refusal(self, layout: Layout) -> str | None:
        too_large = layout.global_batch // layout.subdivisions > self.recipe.epoch
        return "Ultralytics would cut the batch to the dataset's size" if too_large else None

    def read_trained(self, path: Path) -> bytes:
        return read_trained(path, self.model, self.dataset.classes)

    def detect(self, weights: Path, paths: Sequence[str]) -> list[np.ndarray]:
        max_det = self.recipe.applied.get("max_det", DEFAULT_MAX_DET)
        answer = ask({"task": "predict", "weights": absolute(weights), "paths": list(paths), "max_det": max_det})
        return [np.array(rows, np.float32).reshape(-1, 6) for rows in answer["detections"]]

    def recipe_of(self, winner: WinnerConfig) -> str:
        note = f"# For `yolo train cfg=`, beside model, data and device. Scaled by yolosweep, {winner.origin}.\n"
        schedule = self.full_schedule(winner)
        # Only trials in Ultralytics have measured its loader, with no more workers than they had cores.
        workers = winner.cpus if self.capabilities.outside else self.recipe.arguments["workers"]
        arguments = self.recipe.scaled(winner.layout, winner.learning_rate, schedule, workers, winner.seed)
        return note + yaml.safe_dump(arguments, sort_keys=False)

    def train_command(self, winner: WinnerConfig, folder: Path, devices: Sequence[int] | None) -> TrainCommand:
        winner.assert_portable()
        gpus = winner.layout.gpus * (winner.device == "cuda")
        words = {"cfg": absolute(folder / self.capabilities.recipe_file), "model": self.model.place}
        words |= {"data": self.data if self.data and self.reads_data_as_we_do else absolute(folder / DATA)}
        words |= {"pretrained": self.weights.place} if self.weights else {}
        words |= {"device": device_argument(gpus)}
        caveats = [
            "It keeps its best epoch, and may stop early by patience; the trials did neither.",
            "With MLflow installed it logs there by itself, unless you run `yolo settings mlflow=False`.",
        ]
        if not self.reads_data_as_we_do:
            caveats.append("It reads the trials' copy of the dataset, since Ultralytics may read yours differently.")
        command = [*gpu_variables(devices, gpus), "yolo", "train", *(f"{key}={value}" for key, value in words.items())]
        return TrainCommand(shlex.join(command), caveats)

    def write_extra_files(self, folder: Path) -> None:
        if not self.reads_data_as_we_do:
            create_folder(folder / FOLDER, partial(write_dataset, self.dataset), anew=True)

    def changes_from(self, text: str) -> Iterator[str]:
        before, now = yaml.safe_load(text), yaml.safe_load(self.text)
        for key in before | now:
            if before.get(key) != now.get(key):
                yield self.stated.at(key, changed(key, before.get(key), now.get(key)))
