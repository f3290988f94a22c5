"""Checks params against a cfg, and writes them into it."""

import hashlib
import math
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path

from trainers._api.params import BadParam, Tunable, Value
from trainers._api.settings import RULES, Settings
from trainers._backends.cfg_keys import DECAY_KEYS, POWER_POLICIES, REASONS, CfgKey, distinct_values, values_in
from trainers._backends.param_context import ParamContext
from trainers._backends.params import MODEL, unknown
from trainers._darknet.architecture import Architecture
from trainers._darknet.cfg import Cfg, parse_cfg, read_cfg
from trainers._darknet.editing import edited, with_layers_of
from trainers._darknet.layers import Convolution, Head
from trainers._darknet.project import Project, check_classes, read_network
from trainers._darknet.weights import Weights
from trainers._io.errors import InputError
from trainers._ultralytics.model_file import SUFFIXES

_USUAL_STEP = 32
_LIST = re.compile(r"[0-9.eE+-]+( ?, ?[0-9.eE+-]+)*")
# With the defaults of these keys, a policy would keep the rate constant or at 0.
_POLICY_KEYS = {"step": ("step", "scale"), "exp": ("gamma",), "sigmoid": ("step", "gamma")}


@dataclass(frozen=True)
class CfgParams:
    cfg: Cfg
    project: Project
    context: ParamContext[Cfg]
    keys: Mapping[str, CfgKey]
    """The keys that the trainer honours."""
    lacking: Mapping[str, tuple[str, str]]
    """A predicate and a remedy for each key that only another trainer honours."""

    def tunable(self, name: str, beside: Collection[str] = ()) -> Tunable:
        """`beside` names the params that are set together with this one, apart from the searched ones."""
        if name == MODEL:
            return self.context.tunable
        if not (key := self.keys.get(name)):
            raise unknown(name, self.keys, {**REASONS, **self.lacking})
        varied = {*self.context.searched, *beside}
        key.require_effect(name, values_in(self.cfg), varied)
        value, *others = distinct_values(self.cfg, name)
        if name == "imgsz" and others:
            raise BadParam(f"imgsz sets both sides, and the cfg's are {value}×{others[0]}", "Search width and height")
        if name == "imgsz" and varied & {"width", "height"}:
            raise BadParam("imgsz already sets both width and height", "Search either imgsz or those two")
        if others:
            cause = f"the [yolo] layers differ in {name} ({_listed([value, *others])}), and a param has one value"
            raise BadParam(cause, "Give them the same value in the cfg, or search whole cfgs as cfg")
        is_size = name in ("imgsz", "width", "height")
        return key.tunable(value, _size_step(self.project.architecture, int(value)) if is_size else 1)

    def ignores(self, name: str, settings: Settings) -> bool:
        if not (key := self.keys.get(name)):
            return False
        if RULES[settings.optimizer].decays_linearly and name in DECAY_KEYS:
            return True
        values = values_in(self._with_model(settings.params)) | settings.params
        if settings.warmup_updates is not None and name in ("burn_in", "power"):
            return name == "burn_in" or values["policy"] not in POWER_POLICIES
        return not key.acts_in(values) or (key.of_optimizer and settings.optimizer != "recipe")

    def edited(self, params: Mapping[str, Value]) -> Cfg:
        """Returns the cfg with `params` written into it. No reader has checked it yet."""
        cfg, net, head = self._with_model(params), dict[str, str](), dict[str, str]()
        self._require_same_heads(cfg, params)
        for name, value in params.items():
            if name != MODEL and value != (tunable := self.tunable(name, params)).recipe_value:
                value = self.keys[name].checked(name, value, tunable)
            if name != MODEL and [value] != distinct_values(cfg, name):
                names = ("width", "height") if name == "imgsz" else (name,)
                (net if self.keys[name].section == "net" else head).update(dict.fromkeys(names, _text(name, value)))
        heads = {index: head for index, section in enumerate(cfg.layers) if section.kind == "yolo"}
        return parse_cfg(edited(cfg, dict(sorted(net.items())), heads, ""), cfg.path)

    def check_recipe(self, cfg: Cfg, project: Project, params: Mapping[str, Value]) -> None:
        """Raises for the values that the readers accept, but that would not do what they say."""
        schedule, augmentation = project.recipe.schedule, project.recipe.augmentation
        counts = f"max_batches={schedule.images // project.recipe.batch}"
        if "burn_in" in params and schedule.warmup >= schedule.images:
            raise BadParam(f"burn_in {params['burn_in']} is not below {counts}", "Lower it")
        points = [*schedule.milestones, schedule.images]
        if "steps" in params and schedule.policy == "steps" and points != sorted(set(points)):
            raise BadParam(f"steps {params['steps']} must rise, and stay below {counts}", "Correct them")
        needed = _POLICY_KEYS.get(schedule.policy, ()) if "policy" in params else ()
        if missing := [key for key in needed if key not in cfg.net.entries and key not in self.context.searched]:
            raise BadParam(f"policy {schedule.policy} needs {' and '.join(missing)}", "Add that to the cfg's [net]")
        if params.keys() & {"mosaic", "letter_box"} and augmentation.mosaic and augmentation.letter_box:
            raise BadParam("Darknet refuses mosaic together with letter_box", "Use only one of them")

    def weights_for(self, architecture: Architecture) -> Weights | None:
        """Returns the starting weights for another network, which must begin with the convolutions that they fill."""
        if not (weights := self.project.weights):
            return None
        own, theirs = _convolutions(self.project.architecture), _convolutions(architecture)
        places = dict(zip(own, theirs, strict=False))
        for index in weights.layers:
            if index not in places or own[index] != theirs[places[index]]:
                cause = f"the sweep's weights start every cfg, and those of layer {index} do not fit this one"
                raise BadParam(
                    cause, "Cut them to the layers that the cfgs share with `yolosweep partial`, or use none"
                )
        return replace(weights, layers={places[index]: arrays for index, arrays in weights.layers.items()})

    def fingerprint(self, written: str) -> str:
        """Hashes what trials take from a cfg that the param names, so its comments and its [net] do not count."""
        cfg = self._with_model({MODEL: written})
        layers = [(each.kind, sorted((key, entry.value) for key, entry in each.entries.items())) for each in cfg.layers]
        return hashlib.sha256(repr((cfg.net.entries["channels"].value, layers)).encode()).hexdigest()

    def _with_model(self, params: Mapping[str, Value]) -> Cfg:
        if (written := params.get(MODEL, self.context.cfg)) == self.context.cfg:
            return self.cfg
        return with_layers_of(self.cfg, self.context.model(written, self._read_model))

    def _read_model(self, place: str) -> Cfg:
        if place.lower().endswith(SUFFIXES):
            raise InputError("the sweep's own cfg is Darknet's, and this is not. Search the models of one family.")
        cfg = read_cfg(Path(place))
        check_classes(cfg, read_network(cfg), self.project.dataset)
        return cfg

    def _require_same_heads(self, cfg: Cfg, params: Mapping[str, Value]) -> None:
        """A trial that leaves a searched key alone is recorded with the recipe's value, so each cfg must have that."""
        for name in sorted(self.context.searched & self.keys.keys() - params.keys()) if cfg is not self.cfg else ():
            if (theirs := distinct_values(cfg, name)) != (own := distinct_values(self.cfg, name)):
                cause = f"{name} is searched too, and is {_listed(theirs)} in {params[MODEL]} but {_listed(own)} in "
                raise BadParam(cause + self.context.cfg, f"Give every [yolo] of both cfgs the same {name}")


def _size_step(architecture: Architecture, size: int) -> int:
    """Returns the network's stride, raised to the 32 that Darknet asks for unless the cfg's own `size` ignores that."""
    grids = (
        shape for layer, shape in zip(architecture.layers, architecture.shapes, strict=True) if type(layer) is Head
    )
    stride: int = 2 ** max(0, round(math.log2(architecture.input.width / min(grid.width for grid in grids))))
    return stride if size % _USUAL_STEP else max(stride, _USUAL_STEP)


def _convolutions(architecture: Architecture) -> dict[int, tuple[object, ...]]:
    """Returns what decides the shapes of each convolution's arrays, by layer index."""
    layers = enumerate(architecture.layers)
    return {index: (each.kernel_shape, each.batch_normalize) for index, each in layers if isinstance(each, Convolution)}


def _text(name: str, value: Value) -> str:
    if not isinstance(value, str):
        return format(Decimal(repr(value)), "f") if isinstance(value, float) else str(int(value))
    if name in ("steps", "scales") and not _LIST.fullmatch(value):
        raise BadParam(f"{name} must be numbers with commas between them, not {value!r}", "Write each list in quotes")
    return value


def _listed(values: list[Value]) -> str:
    return ", ".join(f"{value:g}" if isinstance(value, float) else str(value) for value in values)
