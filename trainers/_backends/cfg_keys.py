"""The keys of a cfg that may be searched, and their values in a given cfg."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainers._api.params import Value
from trainers._backends.params import MODEL, Condition, Key
from trainers._darknet.cfg import Cfg, Section
from trainers._darknet.layer_reading import IOU_LOSSES
from trainers._darknet.schedule import POLICIES
from trainers._io import limits

# Darknet's default `max_delta`, which stands for no limit.
_LARGEST_FLOAT32 = 3.402823e38
# Darknet's EMA starts half-way through training, and ends 1,000 iterations before the end.
_FEWEST_EMA_COUNTS = 2000


@dataclass(frozen=True, kw_only=True)
class CfgKey(Key):
    default: Value
    section: str = "net"
    last_only: bool = False
    """True for a key that Darknet reads only from the last [yolo]."""


def _policy(*policies: str) -> Condition:
    return Condition(f"policy={' or '.join(policies)}", ("policy",), lambda values: values["policy"] in policies)


def _on(name: str) -> Condition:
    return Condition(f"{name}=1", (name,), lambda values: values[name])


def _yolo(default: Value, **more: Any) -> CfgKey:
    return CfgKey(default=default, section="yolo", **more)


POWER_POLICIES = ("poly", "random")
DECAY_KEYS = (
    "policy",
    "power",
    "steps",
    "scales",
    "step",
    "scale",
    "gamma",
    "sgdr_cycle",
    "sgdr_mult",
    "learning_rate_min",
)
_POWER = Condition(
    "a burn_in, or policy=poly or random",
    ("burn_in", "policy"),
    lambda values: values["burn_in"] or values["policy"] in POWER_POLICIES,
)
_EMA = Condition(f"max_batches above {_FEWEST_EMA_COUNTS}", (), lambda v: v["max_batches"] > _FEWEST_EMA_COUNTS)
_COUNTERS = Condition("counters_per_class", (), lambda values: values["counters_per_class"])
_CLIPPED = Condition(
    "an iou_loss other than mse", ("iou_loss", MODEL), lambda v: v["iou_loss"] != "mse" or v["counters_per_class"]
)
_SIZE = CfgKey(default=0, kind=int, low=1, high=limits.SIDE, changes_speed=True)

KEYS: dict[str, CfgKey] = {
    "imgsz": _SIZE,
    "width": _SIZE,
    "height": _SIZE,
    "momentum": CfgKey(default=0.9, of_optimizer=True),
    "decay": CfgKey(default=0.0001, of_optimizer=True),
    "burn_in": CfgKey(default=0, kind=int),
    "power": CfgKey(default=4, needs=_POWER),
    "policy": CfgKey(default="constant", kind=str, choices=POLICIES),
    "steps": CfgKey(default="", kind=str, needs=_policy("steps")),
    "scales": CfgKey(default="", kind=str, needs=_policy("steps")),
    "step": CfgKey(default=1, kind=int, needs=_policy("step", "sigmoid")),
    "scale": CfgKey(default=1, needs=_policy("step")),
    "gamma": CfgKey(default=1, needs=_policy("exp", "sigmoid")),
    "sgdr_cycle": CfgKey(default=0, kind=int, needs=_policy("sgdr")),
    "sgdr_mult": CfgKey(default=2, kind=int, needs=_policy("sgdr")),
    "learning_rate_min": CfgKey(default=1e-5, needs=_policy("sgdr")),
    "ema_alpha": CfgKey(default=0, needs=_EMA),
    "hue": CfgKey(default=0),
    "saturation": CfgKey(default=1),
    "exposure": CfgKey(default=1),
    "flip": CfgKey(default=True, kind=bool),
    "mosaic": CfgKey(default=False, kind=bool, changes_speed=True),
    "mosaic_bound": CfgKey(default=False, kind=bool, needs=_on("mosaic")),
    "letter_box": CfgKey(default=False, kind=bool),
    "resize_step": CfgKey(default=32, kind=int, changes_speed=True, needs=_on("random")),
    "jitter": _yolo(0.2, last_only=True),
    "resize": _yolo(1, last_only=True),
    "random": _yolo(0, last_only=True, changes_speed=True),
    "ignore_thresh": _yolo(0.5, high=1),
    "iou_thresh": _yolo(1, high=1),
    "iou_loss": _yolo("mse", kind=str, choices=IOU_LOSSES),
    "iou_normalizer": _yolo(0.75),
    "obj_normalizer": _yolo(1),
    "cls_normalizer": _yolo(1, needs=_COUNTERS),
    "delta_normalizer": _yolo(1),
    "max_delta": _yolo(_LARGEST_FLOAT32, needs=_CLIPPED),
    "objectness_smooth": _yolo(False, kind=bool),
    "label_smooth_eps": _yolo(0),
    "scale_x_y": _yolo(1),
}
"""The keys that both trainers honour. The readers of a cfg check the ranges that are not given here."""
DARKNET_KEYS: dict[str, CfgKey] = {
    "blur": CfgKey(default=0, kind=int, changes_speed=True),
    "gaussian_noise": CfgKey(default=0, kind=int, changes_speed=True),
    "mixup": CfgKey(
        default=False,
        kind=bool,
        changes_speed=True,
        needs=Condition("mosaic=0", ("mosaic",), lambda v: not v["mosaic"]),
    ),
    "truth_thresh": _yolo(1, high=1),
    "focal_loss": _yolo(False, kind=bool),
}
"""The keys that only Darknet itself honours."""
REASONS = {
    **dict.fromkeys(
        ("anchors", "mask", "num", "classes", "channels", "filters", "activation", "new_coords", "stopbackward"),
        ("belongs to the network's layers", "Write a cfg for each value, and search them as cfg"),
    ),
    **dict.fromkeys(("nms_kind", "beta_nms"), ("sets how trials are scored, and not trained", "Set it in the cfg")),
    **dict.fromkeys(("angle", "aspect", "cutmix"), ("has no effect when Darknet trains a detector", "Remove it")),
    "max": ("is the most boxes that an image keeps, which follows the dataset", "Remove it"),
    "counters_per_class": ("counts the dataset's boxes", "Set it in the cfg, and search cls_normalizer"),
}
"""Why some keys of a cfg are no params, and the remedy."""


def values_in(cfg: Cfg) -> dict[str, Any]:
    """Returns each key's value, and whatever else a `Condition` reads. A [yolo] key has that of the last [yolo]."""
    head, counts = cfg.heads[-1], int(float(cfg.net.entries["max_batches"].value))
    values = {name: value_in(head if key.section == "yolo" else cfg.net, name) for name, key in _ALL.items()}
    return values | {
        "imgsz": values["width"],
        "sgdr_cycle": values["sgdr_cycle"] or counts,
        "max_batches": counts,
        "counters_per_class": any("counters_per_class" in each.entries for each in cfg.heads),
    }


def distinct_values(cfg: Cfg, name: str) -> list[Value]:
    """Returns the values that a param stands for in `cfg`, which are several if its sections disagree."""
    if name == "imgsz":
        return list(dict.fromkeys(value_in(cfg.net, side) for side in ("width", "height")))
    if _ALL[name].section == "net" or _ALL[name].last_only:
        return [values_in(cfg)[name]]
    return list(dict.fromkeys(value_in(head, name) for head in cfg.heads))


def value_in(section: Section, name: str) -> Value:
    """Reads a key without marking it as used. The value of a key that the recipe does not use may be invalid."""
    key = _ALL[name]
    try:
        text = section.entries[name].value
        return text if key.kind is str else key.kind(float(text))
    except (KeyError, ValueError, OverflowError):
        return key.kind(key.default)


_ALL: Mapping[str, CfgKey] = KEYS | DARKNET_KEYS
