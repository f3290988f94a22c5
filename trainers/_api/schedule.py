"""The parts of a recipe that change as training goes on, such as the learning rate."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """A training's length, warm-up and decay. All points count images, so they hold for any batch size.

    The policies are Darknet's. Names in backticks below are keys of a cfg.
    """

    images: int
    """The length of the training."""
    epochs: int = 0
    """For an Ultralytics model in the native trainer, the whole epochs from which `images` was rounded up."""
    warmup: int = 0
    power: float = 4
    """The exponent of the warm-up, and of the policies poly and random."""
    policy: str = "constant"
    milestones: tuple[int, ...] = ()
    """The points of the policy: `steps`, or the single `step` of step and sigmoid, or the single `sgdr_cycle`."""
    scales: tuple[float, ...] = ()
    """The factors of the policy: `scales`, or the single `scale`, or the single `sgdr_mult`."""
    slope: float = 0
    """The rate of decay per image: ln(`gamma`) for the policy exp, and `gamma` for sigmoid."""
    floor: float = 0
    """The lowest learning rate of the policy sgdr, `learning_rate_min`."""
    thaws: tuple[tuple[int, int], ...] = ()
    """For each `stopbackward` above 1, its layer and the point from which gradients flow through that layer."""
    ema_log_alpha: float | None = None
    """The EMA's decay per image, from ln(`ema_alpha`), so that it spans the same images at any batch size."""
    ema_end: int = 0
    """The EMA averages the weights from half-way through training until this point, and then replaces them."""
    largest_from: int = 0
    """With multi-scale training (`random`), the input stays at its largest size from this point on."""

    def learning_rate(self, base: float, images: int) -> float:
        """Returns the learning rate of the update that ends at `images`. `base` is the peak rate."""
        if images < self.warmup:
            return base * (images / self.warmup) ** self.power
        match self.policy:
            case "steps":
                for milestone, scale in zip(self.milestones, self.scales, strict=True):
                    if milestone > images:
                        break
                    base *= scale
            case "step":
                base *= self.scales[0] ** (images // self.milestones[0])
            case "exp":
                base *= math.exp(self.slope * images)
            case "poly":
                base *= max(0.0, 1 - images / self.images) ** self.power
            case "sigmoid":
                base *= (1 - math.tanh(self.slope * (images - self.milestones[0]) / 2)) / 2
            case "random":
                base *= random.Random(images).random() ** self.power
            case "sgdr":
                start, length = 0, self.milestones[0]
                while start + length < images:
                    start, length = start + length, length * int(self.scales[0])
                wave = (1 + math.cos(math.pi * (images - start) / length)) / 2
                base = self.floor + (base - self.floor) * wave
        return base

    def resized(self, images: int) -> "Schedule":
        """Returns the schedule scaled to another length.

        The warm-up is not scaled, but takes at most a fifth of a shortened schedule.
        """
        ratio = images / self.images
        return replace(
            self._moved(lambda point: math.ceil(point * images / self.images)),
            images=images,
            warmup=min(self.warmup, images // 5) if images < self.images else self.warmup,
            slope=self.slope / ratio,
            ema_log_alpha=self.ema_log_alpha and self.ema_log_alpha / ratio,
        )

    def warmed(self, factor: float) -> "Schedule":
        """Returns the schedule with its warm-up `factor` times as long."""
        return replace(self, warmup=round(self.warmup * factor))

    def warmed_linearly(self, images: int) -> "Schedule":
        """Returns the schedule with a linear warm-up of `images`.

        Under the policies poly and random, `power` also shapes the decay, so their warm-up keeps its curve.
        """
        return replace(self, warmup=images, power=self.power if self.policy in ("poly", "random") else 1)

    def decayed_linearly(self) -> "Schedule":
        """Returns the schedule with a linear warm-up, and then a rate that falls in a straight line to 0 at the end."""
        return replace(self, policy="poly", power=1, milestones=(), scales=(), slope=0)

    def snapped(self, global_batch: int) -> "Schedule":
        """Returns the schedule with every point rounded up to a whole update, as a cfg requires."""
        return self._moved(lambda point: -(-point // global_batch) * global_batch)

    def _moved(self, move: Callable[[int], int]) -> "Schedule":
        return replace(
            self,
            images=move(self.images),
            warmup=move(self.warmup),
            milestones=tuple(map(move, self.milestones)),
            thaws=tuple((layer, move(point)) for layer, point in self.thaws),
            ema_end=move(self.ema_end),
            largest_from=move(self.largest_from),
        )
