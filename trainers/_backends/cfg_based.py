"""The base class of the two trainers whose recipe is a Darknet cfg: native and Darknet."""

import hashlib
import os
import re
import tempfile
import time
from abc import abstractmethod
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, Self

import numpy as np

from trainers._api.messages import Baseline, Evaluated, Fork, Heartbeat, Report, Score, TrialSpec
from trainers._api.params import BadParam, Tunable, Value
from trainers._api.settings import Settings
from trainers._api.trainer import START_WEIGHTS, Trainer, WinnerConfig, WorkerContext
from trainers._backends import Sources
from trainers._backends.cfg_params import CfgParams
from trainers._backends.param_context import ParamContext
from trainers._backends.params import MODEL
from trainers._darknet.cfg import Cfg, Section, parse_cfg
from trainers._darknet.faults import CfgError
from trainers._darknet.layers import Convolution
from trainers._darknet.prior import lacks_head_biases
from trainers._darknet.project import Project, project_of
from trainers._darknet.recipe import DEFAULT_MAX_BOXES
from trainers._darknet.scaling import baseline_of, scaled_cfg, scaled_for, scaling_note
from trainers._darknet.start_weights import weights_with_prior
from trainers._darknet.weights import Weights, read_weights
from trainers._datasets.dataset import Split
from trainers._io.errors import InputError, changed, located
from trainers._io.files import read_bytes

# A sweep has this fingerprint if its trials raise the cfg's `max` to fit the dataset.
_RAISED_MAX = "max_boxes"
_GPU_S_PER_IMAGE, _CPU_S_PER_IMAGE = 1, 10


@dataclass(frozen=True, kw_only=True)
class CfgTrainer(Trainer):
    cfg: Cfg
    project: Project
    """The dataset in `project` has the driver's paths, so workers must use `dataset` instead."""
    read_as: Fork
    written_for: Fork
    """The fork of Darknet that scaled cfgs are written for."""
    data_path: Path
    weights_path: Path | None
    param_context: ParamContext[Cfg]
    has_linear_warmup: bool = True

    @property
    def lacks_head_biases(self) -> bool:
        return lacks_head_biases(self.project)

    def baseline(self, gpus: int) -> Baseline:
        return baseline_of(self.project.recipe, gpus, self.read_as)

    def read_trained(self, path: Path) -> bytes:
        """The format holds no class names, so only their number is checked."""
        read_weights(path, self.project.architecture, whole=True)
        return read_bytes(path)

    def score(self, spec: TrialSpec, context: WorkerContext, weights: bytes) -> Generator[Report, None, None]:
        yield Heartbeat(scoring_allowance_s(self.dataset.val, on_gpu=bool(context.gpus)))
        with tempfile.NamedTemporaryFile() as file:
            file.write(weights)
            file.flush()
            parsed = read_weights(Path(file.name), self.project.architecture, whole=True)
        began = time.monotonic()
        score = self._score(spec, context, parsed)
        yield Evaluated(0, score, time.monotonic() - began)

    @abstractmethod
    def _score(self, spec: TrialSpec, context: WorkerContext, weights: Weights) -> Score:
        """Scores the weights on the validation split, on the device that would score a trial."""

    def detect(self, weights: Path, paths: Sequence[str]) -> list[np.ndarray]:
        from trainers._evaluation.detection import detect  # Imported late, so that reading input needs no PyTorch.
        from trainers._model.network import Network

        network = Network(self.project.architecture)
        network.load(read_weights(weights, self.project.architecture, whole=True))
        return detect(network, paths, 1, 1)

    def recipe_of(self, winner: WinnerConfig) -> str:
        recipe, layout, rate, fork = self.project.recipe, winner.layout, winner.learning_rate, self.written_for
        note = scaling_note(layout, rate, fork, winner.origin)
        return scaled_cfg(self.cfg, recipe, layout, rate, fork, note, self.full_schedule(winner))

    def start_weights(self, winner: WinnerConfig) -> bytes | None:
        return self._weights_with_prior(winner.seed) if self._has_prior(winner.settings) else None

    def start_weights_path(self, folder: Path) -> Path:
        path = folder / START_WEIGHTS
        is_input = self.weights_path and os.path.realpath(path) == os.path.realpath(self.weights_path)
        return path.with_stem(f"{path.stem}-with-prior") if is_input else path

    def changes_from(self, text: str) -> Iterator[str]:
        """Compares the cfgs key by key, so that comments, spacing and the order of keys do not count."""
        before, now = parse_cfg(text, self.cfg.path), self.cfg
        for old, new in zip_longest((before.net, *before.layers), (now.net, *now.layers)):
            if old is None or new is None or old.kind != new.kind:
                yield located(now.path, new.line if new else None, "the layers are not those that the sweep began with")
                return
            for key in old.entries | new.entries:
                was, value = (section.entries[key].value if key in section.entries else None for section in (old, new))
                if was != value and not self._was_ignored(old, key):
                    yield located(now.path, new.line_of(key), changed(key, was, value))

    def tunable(self, name: str, beside: Collection[str] = ()) -> Tunable:
        return self._params.tunable(name, beside)

    def with_params(self, params: Mapping[str, Value]) -> Self:
        cfg, written = self._params.edited(params), str(params.get(MODEL, self.param_context.cfg))
        try:
            project = project_of(cfg, lambda: self.dataset, by_darknet=self.capabilities.outside)
            self._params.check_recipe(cfg, project, params)
            trainer = self._with_cfg(cfg, replace(project, weights=self._params.weights_for(project.architecture)))
        except (InputError, BadParam) as error:
            raise _refusal(error, params) from None
        return replace(trainer, param_context=replace(self.param_context, cfg=written))

    def ignores(self, name: str, settings: Settings) -> bool:
        return self._params.ignores(name, settings)

    def model_fingerprint(self, cfg: str) -> str:
        """Identifies the model that a value of the param `cfg` names. Raises `BadParam` if it cannot be read."""
        return self._params.fingerprint(cfg)

    @property
    @abstractmethod
    def _params(self) -> CfgParams: ...

    @abstractmethod
    def _with_cfg(self, cfg: Cfg, project: Project) -> Self:
        """Returns the trainer of an edited cfg, or raises `InputError` as reading that cfg would."""

    def _fields_for(self, cfg: Cfg, project: Project) -> dict[str, Any]:
        """Returns the fields that an edited cfg changes. It gets room for all boxes if this trainer's cfg has that."""
        has_room = with_room_for_boxes(self.project).recipe == self.project.recipe
        fields = _cfg_fields(cfg, with_room_for_boxes(project) if has_room and self._raises_max else project)
        fields["description"] += self.description[len(fields["description"]) :]
        others = {name: value for name, value in self.fingerprints.items() if name != _RAISED_MAX}
        return fields | {"fingerprints": others | fields["fingerprints"]}

    @property
    def _raises_max(self) -> bool:
        return True

    def continuing(self, fingerprints: Mapping[str, str], revision: int) -> Self:
        """A sweep that began with the cfg's own `max` keeps it, so that its trials stay comparable."""
        trainer = super().continuing(fingerprints, revision)
        if _RAISED_MAX in fingerprints or _RAISED_MAX not in self.fingerprints:
            return trainer
        cap, raised = _own_max(self.cfg), _raised_max_warning(self.cfg, self.project)
        text = (
            f"this sweep began with max={cap} and keeps it, so further boxes of an image or mosaic are "
            "trained as background. `yolosweep run --fresh` starts a sweep that keeps all boxes"
        )
        kept = located(self.cfg.path, self.cfg.heads[-1].line_of("max"), text)
        return replace(
            trainer,
            project=_with_max(self.project, cap),
            fingerprints={name: value for name, value in self.fingerprints.items() if name != _RAISED_MAX},
            warnings=tuple(kept if warning == raised else warning for warning in self.warnings),
        )

    def _has_prior(self, settings: Settings) -> bool:
        return settings.head_prior and self.lacks_head_biases

    def _weights_with_prior(self, seed: int) -> bytes:
        return weights_with_prior(self.project, seed, normal=self._draws_normal_kernels).to_bytes()

    @property
    def _draws_normal_kernels(self) -> bool:
        """True if the Darknet that will train draws its kernels from a normal distribution, and not a uniform one."""
        return False

    def _was_ignored(self, earlier: Section, key: str) -> bool:
        """True if the sweep's trials did not depend on this key of its cfg, so that a change to it is harmless."""
        return False


def shared_fields(
    sources: Sources, cfg: Cfg, project: Project, read_as: Fork, *more: tuple[str, str]
) -> dict[str, Any]:
    """Returns the constructor arguments that all `CfgTrainer`s share. `more` is added to the description."""
    warnings = []
    if (scaled := scaled_for(cfg)) and scaled != (sources.gpus, read_as):
        text = f"the cfg's first line says that it was scaled for {{gpus: {scaled[0]}, fork: {scaled[1]}}}"
        remedy = "If that is how it is run, give those as recipe"
        warnings.append(located(sources.file.path, sources.file.line("recipe"), f"{text}. {remedy}"))
    fields = _cfg_fields(cfg, project, *warnings)
    if project.weights:
        fields["fingerprints"]["weights_sha256"] = hashlib.sha256(project.weights.to_bytes()).hexdigest()
    return fields | {
        "dataset": project.dataset,
        "description": (*fields["description"], *more),
        "read_as": read_as,
        "data_path": sources.data,
        "weights_path": sources.weights,
        "param_context": ParamContext.of(sources),
    }


def _cfg_fields(cfg: Cfg, project: Project, *more_warnings: str) -> dict[str, Any]:
    architecture, weights = project.architecture, project.weights
    warnings, fingerprints = [*cfg.warnings, *more_warnings], {}
    if raised := _raised_max_warning(cfg, project):
        warnings.append(raised)
        fingerprints[_RAISED_MAX] = str(project.recipe.augmentation.max_boxes)
    channels, height, width = architecture.input
    convolutions = sum(isinstance(layer, Convolution) for layer in architecture.layers)
    return {
        "schedule": project.recipe.schedule,
        "text": cfg.text,
        "fingerprints": fingerprints,
        "warnings": tuple(warnings),
        "description": (
            ("Network", f"{len(architecture.layers)} layers, input {width}×{height}×{channels}"),
            ("Weights", f"for {len(weights.layers)} of {convolutions} convolutions" if weights else "random"),
        ),
        "cfg": cfg,
        "project": project,
    }


def _refusal(error: InputError | BadParam, params: Mapping[str, Value]) -> BadParam:
    """Says which values were refused. It leaves out the place of a fault, which is a line of no file."""
    if isinstance(error, InputError) and not isinstance(error, CfgError):
        cause, _, remedy = re.sub(r"^.*?:(\d+:)? ", "", str(error)).rstrip(".").rpartition(". ")
    else:
        fault = error.faults[0] if isinstance(error, CfgError) else error
        cause, remedy = fault.cause, fault.remedy
    values = ", ".join(f"{name} {value}" for name, value in params.items())
    return BadParam(f"with {values}: {cause}", remedy)


def scoring_allowance_s(split: Split, *, on_gpu: bool) -> float:
    """Returns a generous time limit for scoring `split`."""
    return len(split) * (_GPU_S_PER_IMAGE if on_gpu else _CPU_S_PER_IMAGE)


def with_room_for_boxes(project: Project) -> Project:
    """Returns the project with `max` raised so that no box of a training image or a mosaic is dropped."""
    augmentation = project.recipe.augmentation
    return _with_max(project, max(augmentation.max_boxes, augmentation.most_boxes(project.dataset.train.most_boxes)))


def _with_max(project: Project, cap: int) -> Project:
    recipe = project.recipe
    return replace(project, recipe=replace(recipe, augmentation=replace(recipe.augmentation, max_boxes=cap)))


def _own_max(cfg: Cfg) -> int:
    return cfg.heads[-1].integer("max", DEFAULT_MAX_BOXES)


def _raised_max_warning(cfg: Cfg, project: Project) -> str | None:
    """Returns a warning if `max` was raised to fit the dataset, since even the baseline then differs from the cfg."""
    augmentation, own = project.recipe.augmentation, _own_max(cfg)
    if (cap := augmentation.max_boxes) == own:
        return None
    text = (
        f"a {'mosaic may have' if augmentation.mosaic else 'training image has'} {cap:,} boxes, and Darknet would keep "
        f"only {own:,}. So all trials and best.cfg get max={cap} in each [yolo]"
    )
    return located(cfg.path, cfg.heads[-1].line_of("max"), text)
