"""Times one layout for a few seconds: end to end, and the network alone. All ranks yield the same reports."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import cycle, islice
from time import perf_counter

from trainers._contract import Alive, Profiled, Project, Started, TrialSpec
from trainers._darknet.architecture import Shape
from trainers._data.sizes import largest_shape, typical_shapes
from trainers._data.stream import requests_of
from trainers._loop.ranks import Group
from trainers._loop.rig import Rig, naming_a_full_device
from trainers._loop.validation import rehearse_evaluation

_WINDOWS = 5
_WINDOW_S = 1.0


def profile(project: Project, spec: TrialSpec, group: Group) -> Generator[Alive | Started | Profiled, None, None]:
    """Ends with `Profiled`, or raises `OutOfMemory`.

    The rate is 0, which costs the same and cannot diverge, and every layer that ever thaws has thawed.
    """
    spec = replace(spec, learning_rate=0.0, schedule=replace(spec.schedule, thaws=(), ema_log_alpha=None))
    with naming_a_full_device(group.device), closing(Rig(project, spec, group)) as rig:
        shapes = typical_shapes(project)
        yield from rig.start(sorted({largest_shape(project), *shapes}, reverse=True))
        yield rig.started()
        yield from _Profile(rig, shapes).run()


class _Profile:
    def __init__(self, rig: Rig, shapes: Sequence[Shape]) -> None:
        self._rig, self._shapes = rig, shapes

    def run(self) -> Iterator[Alive | Profiled]:
        rig, shapes = self._rig, self._shapes
        self._train([largest_shape(rig.project), *shapes])
        rehearse_evaluation(rig.learner, rig.project, rig.spec)
        rounds = math.ceil(_WINDOW_S / self._seconds(lambda: self._train(shapes)))
        # One round also pays for filling the loader's queue, so the estimate is made again.
        rounds = math.ceil(_WINDOW_S * rounds / self._seconds(lambda: self._train([*shapes] * rounds)))
        peak_mib = rig.meters.peak_mib()
        samples = [rig.sample(shape) for shape in shapes]
        for batch in samples:
            rig.learner.prepare_network_only(batch)
            yield Alive()

        def network_only() -> None:
            for batch in islice(cycle(samples), rounds * len(shapes)):
                rig.learner.update_network_only(batch)

        images = rounds * len(shapes) * rig.spec.layout.global_batch
        whole, alone = [], []
        for _ in range(_WINDOWS):  # In turns, so that a change in the machine's speed reaches both.
            whole.append(images / self._seconds(lambda: self._train([*shapes] * rounds)))
            yield Alive()
            alone.append(images / self._seconds(network_only))
            yield Alive()
        yield Profiled(tuple(whole), tuple(alone), peak_mib)

    def _train(self, shapes: Sequence[Shape]) -> None:
        """One update at each."""
        rig = self._rig
        batches = rig.meters.speed.waiting_for(
            rig.stream.load(requests_of(rig.spec.layout, rig.group.rank, rig.learner.images_seen, shapes))
        )
        for _ in shapes:
            rig.learner.update(batches)

    def _seconds(self, work: Callable[[], None]) -> float:
        """Of the slowest rank."""
        group = self._rig.group
        group.wait_for_device()
        group.gather(None)
        began = perf_counter()
        work()
        group.wait_for_device()
        return max(group.gather(perf_counter() - began))
