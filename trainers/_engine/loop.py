"""Trains one configuration on one rank. All ranks of a trial yield the same sequence of reports."""

import math
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import closing

from trainers._api.distributed import Group
from trainers._api.messages import (
    Checkpoint,
    Diverged,
    Evaluated,
    Finished,
    Heartbeat,
    Paused,
    Progress,
    Report,
    TrialSpec,
)
from trainers._engine.gradient_noise import gradient_noise
from trainers._engine.network_only import network_only_images_per_s
from trainers._engine.pauses import plan_pause
from trainers._engine.session import TrainSession
from trainers._engine.update import pack_checkpoint, unpack_checkpoint
from trainers._engine.validation import calibrate, validate
from trainers._loader.loader import Request, requests_of
from trainers._loader.multiscale import input_shape, input_shapes, is_multiscale
from trainers._monitor.cuda import translate_oom_errors
from trainers._ultralytics.project import AnyProject

# The first updates include memory allocation and the loader's start, so they do not count as steady state.
_START_UP_UPDATES = 3
_REPORTS = 50
_MOST_UPDATES_PER_REPORT = 100


def train(
    project: AnyProject,
    spec: TrialSpec,
    group: Group,
    checkpoint: bytes | None = None,
    checkpoint_wanted: threading.Event | None = None,
) -> Generator[Report, None, None]:
    """Trains, and yields reports. It ends with `Finished` or `Diverged`, or raises `OutOfMemory`.

    Closing the generator stops the trial. To resume, pass the content of an earlier `Checkpoint` as `checkpoint`. Time
    that the caller spends on an `Evaluated` or a `Checkpoint` is not counted as training time. Soon after
    `checkpoint_wanted` is set on any rank, all ranks report a `Checkpoint` and `Paused`.
    """
    with translate_oom_errors(group.device), closing(TrainSession(project, spec, group)) as session:
        yield from session.start(input_shapes(project, spec.schedule, spec.seed))
        yield from _Trial(session, checkpoint_wanted or threading.Event()).run(checkpoint)


class _Trial:
    def __init__(self, session: TrainSession, checkpoint_wanted: threading.Event) -> None:
        spec = self._spec = session.spec
        self._session, self._checkpoint_wanted = session, checkpoint_wanted
        self._project, self._group, self._loader = session.project, session.group, session.loader
        self._meters, self._updater = session.meters, session.updater
        self._code_path: list[object] = [session.updater.forward_backward.execution, session.loader.augments_on_gpu]
        self._code_path += ["fused layers"] * session.updater.forward_backward.is_fused
        self._code_path += ["decodes on the GPU"] * session.loader.decodes_on_gpu
        self._loss = [math.nan]
        self._updates = spec.schedule.images // spec.layout.global_batch
        self._update_s = self._unsaved_s = 0.0
        self._updates_to_pause: float = 1

    @property
    def _done(self) -> int:
        """The number of updates made so far."""
        return self._updater.images_seen // self._spec.layout.global_batch

    def run(self, checkpoint: bytes | None) -> Iterator[Report]:
        spec, updater, meters, last = self._spec, self._updater, self._meters, self._updates
        if checkpoint:
            tensors, values = unpack_checkpoint(checkpoint)
            updater.restore(tensors, values["learner"])
            meters.restore(values["meters"], same_path=values["code_path"] == self._code_path)
            meters.monitor.images_seen = updater.images_seen
            del tensors
        yield self._session.started()
        meters.monitor.start()
        evaluations = {min(last, math.ceil(point / spec.layout.global_batch)) for point in spec.evaluate_at}
        start_up = min(self._done + _START_UP_UPDATES, last - 1)
        for stop in sorted(stop for stop in {start_up, *evaluations, last} if stop > self._done):
            problem = yield from self._train_until(stop, steady=self._done >= start_up)
            meters.speed.settle()
            evaluated = None
            if not problem and (stop in evaluations or stop == last):
                evaluated = self._evaluate()
                problem = None if evaluated else "the batch-norm statistics"
            # Progress is reported after the evaluation, so that the peak memory at this step includes it.
            yield self._progress()
            if problem:
                yield Diverged(f"{problem} became NaN or infinite by {updater.images_seen:,} images")
                return
            if evaluated:
                yield evaluated
            if stop != last:
                yield from self._pause(reported=True)
        yield self._finished()

    def _train_until(self, stop: int, steady: bool) -> Generator[Report, None, str | None]:
        """Trains up to update number `stop`. On divergence it returns early, naming what is no longer finite.

        The caller reports the progress of the last window.
        """
        updater, speed, global_batch = self._updater, self._meters.speed, self._spec.layout.global_batch
        interval = max(1, min(_MOST_UPDATES_PER_REPORT, self._updates // _REPORTS))
        self._start_clocks()
        batches = speed.waiting_for(self._loader.load(self._requests(self._done, stop)))
        while self._done < stop:
            count = int(min(stop - self._done, interval - self._done % interval, self._updates_to_pause))
            for _ in range(count):
                updater.update(batches)
                self._meters.monitor.images_seen = updater.images_seen
            self._group.wait_for_device()
            seconds = speed.mark(count * global_batch, steady, updater.sync.take_s())
            self._update_s, self._unsaved_s = seconds / count, self._unsaved_s + seconds
            # Reports fall on fixed update numbers, so that a trial resumed from a checkpoint reports at the same steps.
            reporting = self._done % interval == 0 or self._done == stop
            if reporting:
                self._loss = updater.take_loss()
                if not (math.isfinite(sum(self._loss)) and updater.is_finite()):
                    return "the loss or the weights"
            if self._done != stop:
                if reporting:
                    yield self._progress()
                yield from self._pause(reporting)
        return None

    def _pause(self, reported: bool) -> Iterator[Heartbeat | Checkpoint | Paused]:
        """Saves a checkpoint if one is due or wanted, or else sends a heartbeat. Rank 0 plans the next pause."""
        spec, updater = self._spec, self._updater
        mine = plan_pause(self._update_s, self._unsaved_s, spec.checkpoint_s, spec.heartbeat_s)
        plans, wanted = zip(*self._group.all_gather((mine, self._checkpoint_wanted.is_set())), strict=True)
        save, self._updates_to_pause = plans[0]
        if save or any(wanted):
            self._meters.speed.settle()
            meters, (tensors, values) = self._meters.state(), updater.state()
            values = {"learner": values, "meters": meters, "code_path": self._code_path}
            content = b"" if self._group.rank else pack_checkpoint(tensors, values)
            yield Checkpoint(updater.images_seen, content)
            if any(wanted):
                yield Paused()
            self._unsaved_s = 0.0
            self._start_clocks()
        elif not reported and math.isfinite(spec.heartbeat_s):
            yield Heartbeat()

    def _start_clocks(self) -> None:
        self._group.all_gather(None)  # A barrier, so that all ranks start their clocks together.
        self._meters.speed.resume()

    def _finished(self) -> Finished:
        split = self._project.dataset.test if self._spec.score_test else None
        with self._updater.averaged():
            weights, test = self._weights(), validate(self._updater, split, self._spec, self._group) if split else None
        # The input size varies, so no single size gives the trial's network-only speed.
        if is_multiscale(self._project):
            return Finished(weights, test=test)
        speed = self._group.all_gather(self._meters.speed.totals.images_per_s or 0)[0]
        return Finished(weights, network_only_images_per_s(self._session, speed), test)

    def _evaluate(self) -> Evaluated | None:
        """Recomputes the batch-norm statistics and scores the validation split. Returns None if they are not finite."""
        updater, spec, noise = self._updater, self._spec, None
        if spec.gradient_noise and self._done != self._updates:
            noise = gradient_noise(updater, self._loader, spec, self._group)
        began = time.perf_counter()
        with updater.averaged():
            if not calibrate(updater, self._loader, spec, self._group):
                return None
            score = validate(updater, self._project.dataset.val, spec, self._group)
            seconds = max(self._group.all_gather(time.perf_counter() - began))
            return Evaluated(updater.images_seen, score, seconds, self._weights() if spec.snapshots else b"", noise)

    def _weights(self) -> bytes:
        return b"" if self._group.rank else self._updater.model.weights(self._updater.images_seen)

    def _requests(self, done: int, stop: int) -> Iterator[Request]:
        spec, batch = self._spec, self._spec.layout.global_batch
        shapes = (input_shape(self._project, spec.schedule, spec.seed, update * batch) for update in range(done, stop))
        return requests_of(spec.layout, self._group.rank, done * batch, shapes)

    def _progress(self) -> Progress:
        return self._meters.progress(self._updater, self._done, self._loss, last=self._done == self._updates)
