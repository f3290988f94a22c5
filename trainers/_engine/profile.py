"""Times one layout for a few seconds: end to end, and the network alone. All ranks yield the same reports."""

import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from time import perf_counter

from trainers._api.distributed import Group
from trainers._api.messages import Heartbeat, Profiled, Scope, Started, TrialSpec
from trainers._darknet.architecture import Shape
from trainers._engine.session import TrainSession
from trainers._engine.validation import CALIBRATION_IMAGES, mimic_evaluation, warm_up_evaluation
from trainers._loader.loader import requests_of
from trainers._loader.multiscale import largest_shape, typical_shapes
from trainers._monitor.cuda import gpu_uuid, translate_oom_errors
from trainers._monitor.neighbours import CoreWatch, cores_are_shared, gpu_is_shared
from trainers._ultralytics.project import AnyProject

_WINDOWS, BRIEF_WINDOWS = 5, 3
_WINDOW_S = 1.0
# A profile without network-only timing is "brief". Its windows are cut short of `_WINDOW_S` where one would otherwise
# cost more than this share of a trial.
_BRIEF_SHARE, _FEWEST_BRIEF_UPDATES = 1 / 100, 10
# Non-maximum suppression takes up to this many images at once, which sets an evaluation's peak memory on a GPU. The
# images of a group share its kernel launches, so a timing of fewer could overstate the time per image.
_EVALUATED_ON_GPU = 128
_EVALUATED_ON_CPU, _TIMED_ON_CPU = 16, 32
_FORWARD_SHARE = 1 / 3


def profile(
    project: AnyProject, spec: TrialSpec, group: Group, scope: Scope = "ceiling"
) -> Generator[Heartbeat | Started | Profiled, None, None]:
    """Profiles the layout of `spec`. It ends with `Profiled`, or raises `OutOfMemory`.

    The learning rate is 0, which costs the same and cannot diverge. There is no warm-up, and layers that thaw later in
    training are trained from the start.
    """
    spec = replace(spec, learning_rate=0.0, schedule=replace(spec.schedule, warmup=0, thaws=(), ema_log_alpha=None))
    with translate_oom_errors(group.device), closing(TrainSession(project, spec, group)) as session:
        shapes = typical_shapes(project)
        yield from session.start(sorted({largest_shape(project), *shapes}, reverse=True))
        yield session.started()
        yield from _Profile(session, shapes).run(scope)


def most_brief_updates(spec: TrialSpec) -> float:
    """Returns the most updates that one window of a brief profile may take."""
    return max(_FEWEST_BRIEF_UPDATES, _BRIEF_SHARE * spec.schedule.images / spec.layout.global_batch)


class _Profile:
    def __init__(self, session: TrainSession, shapes: Sequence[Shape]) -> None:
        self._session, self._shapes = session, shapes
        self._on_gpu = session.group.device.type == "cuda"

    def run(self, scope: Scope) -> Iterator[Heartbeat | Profiled]:
        session, shapes, group = self._session, self._shapes, self._session.group
        self._train([largest_shape(session.project), *shapes])
        brief, detection_s = scope != "ceiling", None if scope == "speed" else self._evaluate()
        rounds = self._rounds(brief)
        peak_mib = detection_s and session.meters.peak_mib()
        samples = [] if brief else [session.sample(shape) for shape in shapes]
        for batch in samples:
            session.updater.prepare_network_only(batch)
            yield Heartbeat()

        def network_only() -> None:
            for batch in islice(cycle(samples), rounds * len(shapes)):
                session.updater.update_network_only(batch)

        images = rounds * len(shapes) * session.spec.layout.global_batch
        whole, alone = [], []
        cores, began, began_j = CoreWatch(), perf_counter(), session.meters.monitor.energy_j()
        # The two kinds of window alternate, so that a change in the machine's speed affects both.
        for _ in range(BRIEF_WINDOWS if brief else _WINDOWS):
            whole.append(images / session.seconds_of(lambda: self._train([*shapes] * rounds)))
            yield Heartbeat()
            if not brief:
                alone.append(images / session.seconds_of(network_only))
                yield Heartbeat()
        joules = (session.meters.monitor.energy_j() or 0) - (began_j or 0)
        power_w = sum(group.all_gather(joules / (perf_counter() - began))) or None
        shared = cores_are_shared(group.all_gather(cores.cores()))
        shared |= any(group.all_gather(self._on_gpu and gpu_is_shared(gpu_uuid(group.device))))
        # Calibration needs only forward passes, but a CUDA graph replays its backward pass too.
        passes = CALIBRATION_IMAGES * (_FORWARD_SHARE if session.updater.forward_backward.execution == "eager" else 1)
        eval_s = detection_s and detection_s + passes / max(whole)
        yield Profiled(tuple(whole), tuple(alone), peak_mib, power_w, eval_s, shared)

    def _evaluate(self) -> float:
        """Runs part of an evaluation to reach its peak memory, and predicts the seconds that all detection takes."""
        session = self._session
        given = session.updater, session.project, session.spec
        warm_up_evaluation(*given, _EVALUATED_ON_GPU if self._on_gpu else _EVALUATED_ON_CPU)
        mine = math.ceil(len(session.project.dataset.val) / session.group.size)
        count = min(mine, _EVALUATED_ON_GPU if self._on_gpu else _TIMED_ON_CPU)
        return session.seconds_of(lambda: mimic_evaluation(*given, count)) * mine / count

    def _rounds(self, brief: bool) -> int:
        """Returns how many times a timing window goes through all the shapes."""
        spec, shapes = self._session.spec, self._shapes
        most, rounds = most_brief_updates(spec) / len(shapes) if brief else math.inf, 1
        # A single round also pays for filling the loader's queue, so a full profile estimates a second time.
        for _ in range(1 if brief else 2):
            seconds = self._session.seconds_of(partial(self._train, [*shapes] * rounds))
            rounds = math.ceil(min(most, _WINDOW_S * rounds / seconds))
        return rounds

    def _train(self, shapes: Sequence[Shape]) -> None:
        """Makes one update at each of `shapes`."""
        session = self._session
        batches = session.meters.speed.waiting_for(
            session.loader.load(
                requests_of(session.spec.layout, session.group.rank, session.updater.images_seen, shapes)
            )
        )
        for _ in shapes:
            session.updater.update(batches)
