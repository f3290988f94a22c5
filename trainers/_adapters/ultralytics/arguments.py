"""Translates between a layout with its rate, and Ultralytics' training arguments.

Ultralytics steps on the sum of the images' losses, over `nbs` images or the nearest whole number of batches. It
multiplies `weight_decay` by that number of images over `nbs`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainers._contract import Baseline, Layout, tidy
from trainers._darknet.schedule import Schedule

Arguments = dict[str, Any]
PINNED = (
    *("imgsz", "epochs", "batch", "nbs", "optimizer", "lr0", "momentum", "weight_decay"),
    *("warmup_epochs", "warmup_bias_lr", "close_mosaic", "workers", "val"),
)
"""A recipe always states these, so that no default can follow the batch or the length of a trial."""
_SEEDS = 2**31


@dataclass(frozen=True)
class Recipe:
    arguments: Arguments
    """The user's, and the `PINNED` ones as Ultralytics would settle them."""
    epoch: int
    """In images."""

    @property
    def schedule(self) -> Schedule:
        return Schedule(images=self.arguments["epochs"] * self.epoch, warmup=round(self._warmup_epochs * self.epoch))

    def baseline(self, gpus: int) -> Baseline:
        layout = Layout(gpus, self._global_batch, self._global_batch // self.arguments["batch"])
        rate = tidy(self.arguments["lr0"] * self.rate_per_lr0(layout))
        return Baseline(layout, rate, 1 if self._is_sgd else 0.5)

    def rate_per_lr0(self, layout: Layout) -> int:
        """Our rate is for the mean loss. The other optimizers normalise the gradient, so a sum does as well."""
        return layout.global_batch if self._is_sgd else 1

    def scaled(self, layout: Layout, learning_rate: float, schedule: Schedule, cpus: int, seed: int) -> Arguments:
        own, whole = self.arguments, self.schedule
        lr0 = tidy(learning_rate / self.rate_per_lr0(layout))
        # A decay that is added to a summed gradient must grow with the sum. AdamW's is not added to it.
        decayed_images = self._global_batch if own["optimizer"] == "AdamW" else layout.global_batch
        epochs = schedule.images // self.epoch
        return own | {
            "epochs": epochs,
            "batch": layout.global_batch // layout.subdivisions,
            "nbs": layout.global_batch,
            "lr0": lr0,
            "weight_decay": tidy(own["weight_decay"] * decayed_images / own["nbs"]),
            "warmup_epochs": tidy(self._warmup_epochs * schedule.warmup / whole.warmup) if whole.warmup else 0.0,
            "warmup_bias_lr": min(1.0, tidy(own["warmup_bias_lr"] * lr0 / own["lr0"])),
            "close_mosaic": round(min(own["close_mosaic"], own["epochs"]) * epochs / own["epochs"]),
            "workers": min(own["workers"], cpus),
            "seed": seed % _SEEDS,
        }

    @property
    def _is_sgd(self) -> bool:
        return bool(self.arguments["optimizer"] == "SGD")

    @property
    def _global_batch(self) -> int:
        batch: int = self.arguments["batch"]
        return batch * max(1, round(self.arguments["nbs"] / batch))

    @property
    def _warmup_epochs(self) -> float:
        """Ultralytics keeps its last epoch out of the warm-up."""
        return float(max(0, min(self.arguments["warmup_epochs"], self.arguments["epochs"] - 1)))


def device_argument(gpus: int) -> str:
    """0 is the CPU."""
    return ",".join(map(str, range(gpus))) or "cpu"


def words(arguments: Mapping[str, Any]) -> list[str]:
    """For the command `yolo`, which reads a value as a Python literal if it can."""
    return [
        f"{key}={repr(value).replace(' ', '') if isinstance(value, list) else value}"
        for key, value in arguments.items()
    ]
