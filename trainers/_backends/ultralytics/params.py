"""The training arguments that may be searched, and the checks of their values. None of them starts Ultralytics."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

from trainers._api.params import BadParam, Tunable, Value
from trainers._api.settings import Settings
from trainers._backends.params import MODEL, Condition, Key, unknown
from trainers._backends.ultralytics.native_arguments import HANDED_OVER, HONOURED
from trainers._backends.ultralytics.reading import NetworkFacts
from trainers._io import limits
from trainers._ultralytics.arguments import Arguments
from trainers._ultralytics.input_size import LEAST_STRIDE, input_side

_MIXES = ("mosaic", "mixup", "cutmix")
_WITH_MOMENTUM = ("SGD", "MuSGD", "RMSprop")
_EPOCHS = Condition("2 epochs or more", (), lambda values: values["epochs"] > 1)
_DECAY = Condition("an lrf below 1, and 2 epochs or more", ("lrf",), lambda v: v["lrf"] < 1 < v["epochs"])
_WARMUP = Condition("a warm-up", ("warmup_epochs",), lambda v: min(v["warmup_epochs"], v["epochs"] - 1) > 0)
_MIXING = Condition(
    "close_mosaic below epochs, and no rect",
    ("close_mosaic",),
    lambda values: values["close_mosaic"] < values["epochs"] and not values["rect"],
)
_MIXED = Condition("mosaic or mixup", _MIXES[:2], lambda v: any(v[name] for name in _MIXES) and not v["rect"])
_OWN_WEIGHTS = Condition("a .pt file as cfg, and no weights", (MODEL,), lambda v: v["is_pt"] and not v["has_weights"])
_STARTED = Condition(
    "weights to start from", (MODEL, "pretrained"), lambda v: v["has_weights"] or (v["is_pt"] and v["pretrained"])
)
_SHARE = Key(high=1)

KEYS: dict[str, Key] = {
    "imgsz": Key(kind=int, low=LEAST_STRIDE, high=limits.SIDE, changes_speed=True),
    "multi_scale": Key(high=1, changes_speed=True),
    "freeze": Key(kind=int, changes_speed=True),
    "pretrained": Key(kind=bool, needs=_OWN_WEIGHTS),
    "cls_remap": Key(kind=bool, needs=_STARTED),
    "momentum": Key(high=1, of_optimizer=True),
    "weight_decay": Key(high=1, of_optimizer=True),
    "lrf": Key(high=1, needs=_EPOCHS),
    "cos_lr": Key(kind=bool, needs=_DECAY),
    "warmup_epochs": Key(needs=_EPOCHS),
    "warmup_momentum": Key(high=1, of_optimizer=True, needs=_WARMUP),
    "warmup_bias_lr": Key(high=1, of_optimizer=True, needs=_WARMUP),
    **dict.fromkeys(("box", "cls", "dfl", "degrees", "shear"), Key()),
    "cls_pw": Key(high=1, needs=Condition("2 classes or more", (), lambda values: values["classes"] > 1)),
    **dict.fromkeys(_MIXES, Key(high=1, changes_speed=True, needs=_MIXING)),
    "close_mosaic": Key(kind=int, needs=_MIXED),
    **dict.fromkeys(("hsv_h", "hsv_s", "hsv_v", "translate", "scale", "perspective"), _SHARE),
    **dict.fromkeys(("flipud", "fliplr", "bgr"), _SHARE),
}
_IN_RECIPE = "Set it in recipe"
_REASONS = {
    **dict.fromkeys(HANDED_OVER, ("changes no update of a detector's training", "Remove it")),
    **dict.fromkeys(
        ("val", "conf", "iou", "nms", "max_det", "agnostic_nms"),
        ("sets how trials are scored, not trained", _IN_RECIPE),
    ),
    **dict.fromkeys(
        ("fraction", "single_cls", "classes"), ("changes the dataset, which all trials share", "Remove it")
    ),
    "copy_paste": ("has no effect on labels that are boxes", "Remove it"),
    "rect": ("works on one GPU only, so trials on several could not be compared", _IN_RECIPE),
    **dict.fromkeys(KEYS.keys() - HONOURED, ("is not applied by the native trainer", "Set trainer: ultralytics")),
}


@dataclass(frozen=True, kw_only=True)
class ArgumentParams:
    values: Mapping[str, Any]
    """All of the recipe's arguments, and the facts `is_pt`, `has_weights` and `classes`, which conditions read."""
    network: NetworkFacts
    is_native: bool
    searched: frozenset[str]

    def tunable(self, name: str, beside: Collection[str] = ()) -> Tunable:
        """`beside` names the params that are set together with this one, apart from the searched ones."""
        if not (key := self._keys.get(name)):
            raise unknown(name, self._keys, _REASONS)
        key.require_effect(name, self.values, {*self.searched, *beside})
        if name == "warmup_momentum" and (optimizer := self.values["optimizer"]) not in _WITH_MOMENTUM:
            raise BadParam(f"{name} has no effect with the recipe's optimizer, {optimizer}", "Remove it, or use SGD")
        if name == "imgsz":
            return key.tunable(input_side(self.values, self.network.stride), max(LEAST_STRIDE, self.network.stride))
        if not isinstance(value := self.values[name] or 0, int | float):
            raise BadParam(f"the recipe's {name} is {value}, and a param has a single number", "Give the recipe one")
        return key.tunable(value)

    def checked(self, params: Mapping[str, Value], network: NetworkFacts) -> Arguments:
        """Returns those of `params` that change the recipe, in their types. `network` is the one that they train."""
        epochs, changes = self.values["epochs"], {}
        # Ultralytics would silently cut a higher value to these.
        highest = {"warmup_epochs": epochs - 1, "close_mosaic": epochs}
        for name, value in sorted(params.items()):
            if name != MODEL and value != (tunable := self.tunable(name, params)).recipe_value:
                key = replace(KEYS[name], high=highest.get(name, KEYS[name].high))
                changes[name] = key.checked(name, value, tunable)
        values = {**self.values, **changes}
        if isinstance(values["freeze"], int) and values["freeze"] >= network.layers:
            raise BadParam(f"freeze {values['freeze']} covers all {network.layers} layers", "Freeze fewer")
        side = input_side(values, self.network.stride)
        if "imgsz" in {*self.searched, *params} and side % network.stride:
            cause = f"imgsz {side} is no multiple of the model's stride, {network.stride}, and would be rounded up"
            raise BadParam(cause, "Use sizes that fit every model")
        momentum, optimizer = changes.get("momentum"), values["optimizer"]
        if momentum == 1 or (momentum == 0 and optimizer == "SGD"):  # PyTorch's Nesterov momentum must be above 0.
            raise BadParam(f"{optimizer} cannot train with momentum {momentum:g}", "Keep it above 0 and below 1")
        return changes

    def ignores(self, name: str, settings: Settings) -> bool:
        if not (key := self._keys.get(name)):
            return False
        values = {**self.values, **settings.params}
        if MODEL in settings.params:
            values["is_pt"] = str(settings.params[MODEL]).endswith(".pt")
        if name == "warmup_epochs" and settings.warmup_updates is not None:
            return True
        return not key.acts_in(values) or (key.of_optimizer and settings.optimizer != "recipe")

    @property
    def _keys(self) -> dict[str, Key]:
        return {name: key for name, key in KEYS.items() if name in HONOURED or not self.is_native}
