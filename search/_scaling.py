"""The arithmetic between a Darknet cfg and synchronous data-parallel training.

In Darknet `batch` is per GPU and the iteration counter gains one per GPU and update. AlexeyAB's fork
multiplies `learning_rate` by the GPU count, and hank-ai's does not.
"""

import math
from dataclasses import dataclass
from decimal import Decimal

from search._sweep_file import Fork
from trainers._contract import Layout
from trainers._darknet.cfg import Cfg
from trainers._darknet.editing import edited
from trainers._darknet.recipe import Recipe
from trainers._darknet.schedule import Schedule


@dataclass(frozen=True)
class Baseline:
    """The recipe as it is run today."""

    layout: Layout
    learning_rate: float

    @classmethod
    def of(cls, recipe: Recipe, gpus: int, fork: Fork) -> "Baseline":
        layout = Layout(gpus, recipe.batch * gpus, recipe.subdivisions)
        return cls(layout, _tidy(recipe.learning_rate * _fork_multiplier(gpus, fork)))

    def scaled_rate(self, global_batch: int, lr_factor: float) -> float:
        """The linear rule's rate, times `lr_factor`."""
        return _tidy(self.learning_rate * global_batch / self.layout.global_batch * lr_factor)


def scaled_cfg(cfg: Cfg, recipe: Recipe, layout: Layout, learning_rate: float, fork: Fork, note: str) -> str:
    """The user's cfg at its whole length, edited to train as `layout` does under that fork."""
    batch = layout.global_batch // layout.gpus
    schedule = recipe.schedule.snapped(layout.global_batch)
    before = _net_values(recipe.schedule, recipe.batch) | {
        "batch": str(cfg.net.integer("batch", 1)),
        "subdivisions": str(recipe.subdivisions),
        "learning_rate": _plain(recipe.learning_rate),
    }
    after = _net_values(schedule, batch) | {
        "batch": str(batch),
        "subdivisions": str(layout.subdivisions),
        "learning_rate": _plain(learning_rate / _fork_multiplier(layout.gpus, fork)),
    }
    changed = {key: value for key, value in after.items() if value != before[key]}
    # A `stopbackward` of 1 would freeze the layers for good.
    thaws = {layer: {"stopbackward": str(max(2, images // batch))} for layer, images in schedule.thaws}
    return edited(cfg, changed, thaws, note)


def _net_values(schedule: Schedule, batch: int) -> dict[str, str]:
    """The [net] keys that count iterations of `batch` images."""
    values = {"max_batches": str(schedule.images // batch), "burn_in": str(schedule.warmup // batch)}
    if schedule.milestones:
        key = {"steps": "steps", "sgdr": "sgdr_cycle"}.get(schedule.policy, "step")
        values[key] = ",".join(str(images // batch) for images in schedule.milestones)
    if schedule.policy == "exp":
        values["gamma"] = _plain(math.exp(schedule.slope * batch))
    if schedule.policy == "sigmoid":
        values["gamma"] = _plain(schedule.slope * batch)
    if schedule.ema_log_alpha is not None:
        values["ema_alpha"] = _plain(math.exp(schedule.ema_log_alpha * batch))
    return values


def _fork_multiplier(gpus: int, fork: Fork) -> int:
    return gpus if fork == "alexeyab" else 1


def _tidy(value: float) -> float:
    """Without the last digits, which only floating point put there."""
    return float(f"{value:.12g}")


def _plain(value: float) -> str:
    """Never with an exponent, which hank-ai's parser refuses."""
    return format(Decimal(f"{value:.12g}"), "f")
