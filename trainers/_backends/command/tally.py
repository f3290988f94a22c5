"""Turns a program's readings into a trial's reports. It knows nothing of processes or files.

The time from one reading to the next counts as training, unless the second brings only the goal's metric and no new
images: that was an evaluation.
"""

import math
from collections.abc import Iterator, Sequence

from trainers._api.messages import Checkpoint, Evaluated, Progress, Report, Score, TrialSpec
from trainers._backends.command.clock import Clock
from trainers._backends.command.report_file import MOST_METRICS, BadLine, Reading
from trainers._backends.external.meters import ExternalMeters, checkpoint_of
from trainers._io.errors import suggestion

_MOST_POINTS = 200
_TOLERATED_EXCESS = 0.05


class Tally:
    def __init__(self, spec: TrialSpec, meters: ExternalMeters, metric: str, epoch: int | None) -> None:
        self._spec, self._meters, self._metric, self._images = spec, meters, metric, spec.schedule.images
        batch = spec.layout.global_batch
        # A program may drop or fill up the last batch of each epoch.
        epochs = self._images // epoch if epoch else 1
        self._fewest = max(1, self._images - (epochs * (epoch % batch) if epoch else batch - 1))
        self._most = round((1 + _TOLERATED_EXCESS) * self._images) + epochs * batch
        self._latest: dict[str, float] = {}
        self._scored: int | None = None
        """The image count at which the goal's metric was last reported."""
        self.seen = 0
        self.saved = meters.images_seen
        self._unsent: dict[str, float] = {}
        self._has_begun = self._is_untimed = False
        self._sent = self._sent_score = -self._images
        self._eval_s = 0.0
        self._saved_at: float | None = None
        self._is_save_due = False
        self.clock = Clock(meters, self._fewest)

    @property
    def is_past_the_end(self) -> bool:
        return self.seen > self._most

    def recall(self, reading: Reading) -> None:
        """Takes in a reading of an earlier attempt. A program that had reached its end may have no more to report."""
        self.clock.recall(reading.images_seen)
        if self._fewest <= reading.images_seen <= self._most:
            self._latest |= (metrics := _finite(reading))
            if self._metric in metrics:
                self._scored = self.seen = reading.images_seen

    def time(self, at: float, readings: Sequence[Reading]) -> None:
        """Times the readings of one read, the last of which was written at `at`. Each then goes to `add`."""
        counts = [reading.images_seen for reading in readings]
        is_scored = any(each.images_seen == self.seen and self._metric in each.metrics for each in readings)
        ends_evaluation = self._has_begun and is_scored and self._scored != self.seen
        self._eval_s += self.clock.read(at, counts, ends_evaluation=ends_evaluation)
        self._is_untimed = not self.clock.speed and max(counts, default=0) >= self._fewest
        # The first speed is saved at once, since a retry may have too little left to train.
        if self.clock.speed and (self._saved_at is None or at - self._saved_at > self._spec.checkpoint_s):
            self._saved_at, self._is_save_due = at, True

    def add(self, reading: Reading) -> Iterator[Report]:
        """Takes in a reading. The reports of the last update wait for `finish`."""
        images, metrics = reading.images_seen, _finite(reading)
        if len(self._latest | metrics) > MOST_METRICS:
            raise BadLine(f"it brings the number of metrics above the limit of {MOST_METRICS}")
        if self._has_begun and images < self.seen:
            return  # It comes from a rank that lags behind.
        is_scored = self._metric in metrics and not (self._has_begun and self._scored == images)
        if not self._has_begun and self._scored != images:
            self._scored, self._latest = None, {}
        self._has_begun, self.seen = True, images
        self._meters.add(min(images, self._images), 0, 0, None, steady=True)
        has_other_names = not metrics.keys() <= self._latest.keys()
        self._latest |= metrics
        self._unsent |= metrics
        if self._metric in metrics:
            self._scored = images
        if self._is_untimed:
            return  # The trial will fail, and a score could get it pruned instead.
        if images < self._images:
            yield from self._due(is_scored, has_other_names)
        else:
            yield from self.checkpoint()

    def finish(self) -> Iterator[Report]:
        """Yields the last measurements and the score, once `complaint` has none."""
        self._meters.add(self._images, 0, 0, None, steady=True)
        self._unsent = dict(self._latest)
        yield self.progress(last=True)
        yield Evaluated(self._images, Score.reported({self._metric: self._latest[self._metric]}), self._eval_s)

    def complaint(self) -> str | None:
        """Returns a clause that says what the readings of a program that has ended lack, or None."""
        if not self._has_begun and self._scored is None:
            return "ended and reported nothing. Call yolosweep.report, or append lines to the file YOLOSWEEP_REPORT"
        if self.seen < self._fewest:
            return (
                f"ended at {self.seen:,} of {self._images:,} images. "
                "Train on the trial's images, and count images_seen over all ranks and epochs"
            )
        if self._scored is None:
            names = ", ".join(list(self._latest)[:10]) or "images_seen"
            return f"never reported {self._metric}{suggestion(self._metric, self._latest)}, but only {names}"
        if self._scored != self.seen:
            return f"last reported {self._metric} at {self._scored:,} of {self.seen:,} images. Report it at the end too"
        return self.clock.complaint()

    def progress(self, *, last: bool = False) -> Progress:
        metrics, self._unsent, self._sent = self._unsent, {}, self.seen
        updates = self._meters.images_seen // self._spec.layout.global_batch
        return self._meters.progress(updates, None, None, last=last, metrics=metrics)

    def checkpoint(self) -> Iterator[Checkpoint]:
        """Saves the measurements. The driver takes a checkpoint for progress, so none repeats an earlier count."""
        if self._meters.images_seen > self.saved:
            self.saved, self._is_save_due = self._meters.images_seen, False
            yield checkpoint_of(b"", self._meters.state())

    def _due(self, is_scored: bool, has_other_names: bool) -> Iterator[Report]:
        """Thins out a program that reports very often. The first score at or after each rung is always sent."""
        gap = self._images // _MOST_POINTS
        is_at_rung = any(self._sent_score < point <= self.seen for point in self._spec.evaluate_at)
        sends_score = is_scored and (is_at_rung or self.seen - self._sent_score >= gap)
        is_addition = self.seen == self._sent and bool(self._unsent)
        if sends_score or has_other_names or is_addition or self.seen - self._sent >= max(1, gap):
            yield self.progress()
        if sends_score:
            eval_s, self._eval_s, self._sent_score = self._eval_s, 0.0, self.seen
            yield Evaluated(self.seen, Score.reported({self._metric: self._latest[self._metric]}), eval_s)
        if sends_score or self._is_save_due:
            yield from self.checkpoint()


def _finite(reading: Reading) -> dict[str, float]:
    return {name: value for name, value in reading.metrics.items() if math.isfinite(value)}
