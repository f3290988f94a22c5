"""A trial as Ray Tune sees it: an actor without resources that leads one actor per rank."""

import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray import tune
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from search._ray.courier import Courier
from search._trial import Lost
from trainers._contract import Alive, Device, Project, Report, TrialSpec
from trainers._data.staging import Manifest
from trainers._errors import InputError, OutOfMemory

LEAST_START_UP_S = 30
"""New processes get this long for each step of their start, however short the stall timeout is."""
_STOP_TIMEOUT_S = 10
# What a rank raises when a peer, the network or its card has failed it.
_MISHAP = re.compile(r"gloo|nccl|Dist(Backend|Network|Store)Error|Connection|timed out|CUDA error", re.IGNORECASE)


@dataclass(frozen=True, repr=False)
class Job:
    trial_id: str
    spec: TrialSpec
    device: Device
    bundle: dict[str, float]
    """What each rank reserves."""
    one_node: bool
    """It fits on one, and waits for that: spread over several, it would time the network."""
    checkpoint: str | None
    """A path on the driver's node."""


@dataclass(frozen=True, repr=False)
class Site:
    """What all trials of a sweep share."""

    project: Project
    manifest: Manifest | None
    """None where every rank is on the driver's machine."""
    courier: Courier
    stall_timeout_s: float
    rank_class: type


class Envelope:
    """Tune keeps and saves each trial's last result. Emptying this keeps weights out of there."""

    def __init__(self, content: Report | Lost | InputError) -> None:
        self._content = [content]

    def take(self) -> Report | Lost | InputError:
        return self._content.pop()


class _Stalled(Exception):
    pass


class Leader(tune.Trainable):
    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        # Tune drops the empty first bundle, so the leader takes no core and rank i gets bundle i.
        job = config["job"]
        bundles: list[dict[str, float]] = [{}, *[job.bundle] * job.spec.layout.gpus]
        return tune.PlacementGroupFactory(bundles, strategy="STRICT_PACK" if job.one_node else "PACK")

    def setup(self, config: dict[str, Any], site: Site) -> None:  # type: ignore[override]
        self._site = site
        self._ranks: list[Any] = []
        self._spent = False
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._job: Job = new_config["job"]
        self._reports = self._lead()
        return True

    def step(self) -> dict[str, Any]:
        """Failures are results too: a trial that raised would lose the reason.

        The step after a crash does raise. That makes Tune give up this actor's devices, some of which may be gone.
        """
        if self._spent:
            raise RuntimeError("the trial's ranks have crashed")
        content: Report | Lost | InputError
        try:
            content = next(self._reports)
        except (RayError, _Stalled) as error:
            # The other ranks may be stuck in a collective, so the next trial gets new processes.
            self._kill_ranks()
            content = _interpret(error, self._job.device)
            self._spent = isinstance(content, Lost) and content.status == "failed"
        return {"envelope": Envelope(content)}

    def cleanup(self) -> None:
        with suppress(RayError):
            ray.get([rank.stop.remote() for rank in self._ranks], timeout=_STOP_TIMEOUT_S)
        self._kill_ranks()

    def _lead(self) -> Iterator[Report]:
        site, job = self._site, self._job
        patience_s = max(site.stall_timeout_s, LEAST_START_UP_S)
        if not self._ranks:
            yield from self._start_ranks(patience_s)
        checkpoint = site.courier.send_for([job.checkpoint]) if job.checkpoint else []
        _get_all([rank.begin.remote(job.spec, checkpoint) for rank in self._ranks], patience_s)
        del checkpoint
        while True:
            streams = [rank.advance.remote() for rank in self._ranks]
            while reports := _next_of(streams, patience_s):
                yield reports[0]
                patience_s = site.stall_timeout_s

    def _start_ranks(self, patience_s: float) -> Iterator[Alive]:
        yield Alive()  # The wait for devices is over.
        site, job, group = self._site, self._job, ray.util.get_current_placement_group()
        assert group
        actor: Any = ray.remote(num_cpus=job.bundle["CPU"], num_gpus=job.bundle.get("GPU", 0))(site.rank_class)
        project = ray.put(site.project)
        self._ranks = ranks = [
            actor.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, index)).remote(project)
            for index in range(job.spec.layout.gpus)
        ]
        seats = _get_all([rank.seat.remote() for rank in ranks], patience_s)
        away = [rank for rank, seat in zip(ranks, seats, strict=True) if seat.node != site.courier.node]
        if site.manifest and away:
            manifest = ray.put(site.manifest)
            streams = [rank.stage.remote(manifest, site.courier) for rank in away]
            while going := _next_of(streams, patience_s):
                streams = [streams[index] for index in going]
                yield Alive()
        yield Alive()
        address = _get_all([rank.prepare.remote(seats, index) for index, rank in enumerate(ranks)], patience_s)[0]
        yield Alive()
        # A collective's own timeout is the last resort. Ours names the cause better.
        joins = [rank.join.remote(address, index, len(ranks), 2 * patience_s) for index, rank in enumerate(ranks)]
        _get_all(joins, patience_s)
        yield Alive()

    def _kill_ranks(self) -> None:
        for rank in self._ranks:
            ray.kill(rank)
        self._ranks = []


def _as_ready(awaited: list[Any], patience_s: float) -> Iterator[Any]:
    """In the order of arrival: one rank's failure leaves the others silent."""
    deadline = time.monotonic() + patience_s
    while awaited:
        ready, awaited = ray.wait(awaited, timeout=max(0, deadline - time.monotonic()))
        if not ready:
            raise _Stalled(f"a rank was silent for {patience_s:g} s (recovery.stall_timeout)")
        yield ready[0]


def _get_all(references: list[Any], patience_s: float) -> list[Any]:
    """Raises as soon as any has failed."""
    for reference in _as_ready(references, patience_s):
        ray.get(reference)
    return list(ray.get(references))


def _next_of(streams: list[Any], patience_s: float) -> dict[int, Any]:
    """The next item of each stream that has not ended, by the stream's index."""
    items = {}
    for stream in _as_ready(streams, patience_s):
        if (reference := next(stream, None)) is not None:
            items[streams.index(stream)] = ray.get(reference)
    return items


def _interpret(error: Exception, device: Device) -> Lost | InputError:
    cause: BaseException = error
    while isinstance(cause, RayTaskError):
        cause = cause.cause
    if isinstance(cause, InputError):
        return InputError(str(cause))
    if isinstance(cause, OutOfMemory):
        return Lost("oom", str(cause))
    if isinstance(cause, OutOfMemoryError):
        # On a GPU this is the host's memory, which says nothing about the micro-batch.
        return Lost(
            "oom" if device == "cpu" else "failed", "Ray ended a rank because its node was running out of memory"
        )
    if isinstance(error, RayTaskError):
        return Lost("failed", error.traceback_str, raised=not _MISHAP.search(f"{type(cause).__name__} {cause}"))
    return Lost("failed", str(error))
