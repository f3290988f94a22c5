"""Prints made-up trainings as each Darknet does, by the format strings in its source."""

import random
from dataclasses import dataclass, field

STYLES = ("alexeyab", "hank", "hank-v3")


@dataclass
class Training:
    style: str = "alexeyab"
    gpus: int = 1
    batch: int = 64
    start: int = 0
    rounds: int = 10
    train_s: float = 0.5
    wait_s: float = 0.1
    maps: dict = field(default_factory=dict)
    """By round, from 1."""
    nan_from: int | None = None
    finished: bool = True
    seed: int = 0

    @property
    def losses(self):
        draw = random.Random(self.seed)
        losses = [round(draw.uniform(1, 9), 3) for _ in range(self.rounds)]
        return [loss if row < (self.nan_from or 10**9) else float("nan") for row, loss in enumerate(losses, 1)]

    @property
    def text(self):
        lines = ["Learning Rate: 0.002610, Momentum: 0.900000, Decay: 0.000500"]
        if self.style == "alexeyab":
            network = f"mini_batch = {self.batch // 2}, batch = {self.batch}, time_steps = 1, train = 1 "
            lines = ["mini_batch = 1, batch = 2, time_steps = 1, train = 0 ", network, *lines]
        average, last = self.losses[0], None
        for row, loss in enumerate(self.losses, 1):
            average = 0.9 * average + 0.1 * loss
            counter = self.start + row * self.gpus
            images = (counter * self.batch * self.gpus + 2**31) % 2**32 - 2**31
            printer = self._alexeyab if self.style == "alexeyab" else self._hank
            lines += printer(counter, loss, average, images, last)
            if row in self.maps:
                last = self.maps[row]
                lines += self._map(last)
        return "\n".join(lines).replace("nan", "-nan") + "\n"

    @property
    def _max_batches(self):
        return self.start + self.rounds * self.gpus + (0 if self.finished else 100)

    def _alexeyab(self, counter, loss, average, images, _):
        return [
            f"Loaded: {self.wait_s:f} seconds",
            "v3 (iou loss, Normalizer: (iou: 0.07, obj: 1.00, cls: 1.00) Region 30 Avg (IOU: 0.5), count: 9",
            *(["Syncing... Done!"] if self.gpus > 1 and counter % 4 == 0 else []),
            f"\x1b[H\x1b[J{counter}/{self._max_batches}: loss={loss:.1f} hours left=1.0\x07",
            f" {counter}: {loss:f}, {average:f} avg loss, 0.002610 rate, {self.train_s:f} seconds, {images} images, "
            "1.000000 hours left",
        ]

    def _hank(self, counter, loss, average, images, last):
        size, train, score = self.batch * self.gpus, f"{self.train_s * 1000:.1f} milliseconds", "none"
        if last is not None:
            score = f"\x1b[1;34m{100 * last:.2f}%\x1b[0m"
        load = f"load {size}={(self.train_s + self.wait_s) * 1000:.1f} milliseconds"
        middle = f"last={score}, best={score}, mAP=1300, rate=0.00261000, {load}, train={train}"
        before = []
        if self.style == "hank-v3":
            middle, before = f"rate=0.00261000, {train}", [f"loaded {size} images in {self.wait_s:.3f} seconds"]
        return [
            *before,
            f"\x1b]2;{counter}/{self._max_batches}: loss={loss:.1f} time=7 seconds\x07\x1b[1;37m{counter}\x1b[0m: "
            f"loss=\x1b[0;36m{loss:.3f}\x1b[0m, avg loss={average:.3f}, {middle}, {images} images, "
            "time remaining=7 seconds",
        ]

    def _map(self, value):
        if self.style == "hank":
            return [f"-> mean average precision (mAP@0.50)=\x1b[1;34m{100 * value:.2f}%\x1b[0m"]
        return [
            "\r4\r8 rank = 0 of ranks = 278 \rclass_id = 0, name = a, ap = 77.73%   \t (TP = 21, FP = 20) ",
            f" mean average precision (mAP@0.50) = {value:f}, or {100 * value:.2f} % ",
            f" mean_average_precision (mAP@0.50) = {value:f} ",
        ]
