"""A trial as Ray Tune sees it: an actor without resources that leads one actor per rank."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray import tune
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from search._ray.rank import Rank
from search._trial import Lost
from trainers._contract import Device, Project, Report, TrialSpec
from trainers._errors import InputError, OutOfMemory

_STOP_TIMEOUT_S = 10


@dataclass(frozen=True, repr=False)
class Job:
    trial_id: str
    spec: TrialSpec
    device: Device
    one_node: bool
    """It fits on one, and waits for that: spread over several, it would time the network."""

    @property
    def bundle(self) -> dict[str, float]:
        return {"CPU": self.spec.cpus} | ({"GPU": 1} if self.device == "cuda" else {})


class Envelope:
    """Tune keeps and saves each trial's last result. Emptying this keeps weights out of there."""

    def __init__(self, content: Report | Lost | InputError) -> None:
        self._content = [content]

    def take(self) -> Report | Lost | InputError:
        return self._content.pop()


class Leader(tune.Trainable):
    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        # Tune drops the empty first bundle, so the leader takes no core and rank i gets bundle i.
        job = config["job"]
        bundles: list[dict[str, float]] = [{}, *[job.bundle] * job.spec.layout.gpus]
        return tune.PlacementGroupFactory(bundles, strategy="STRICT_PACK" if job.one_node else "PACK")

    def setup(self, config: dict[str, Any], project: Project) -> None:  # type: ignore[override]
        self._project = ray.put(project)
        self._ranks: list[Any] = []
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._job: Job = new_config["job"]
        self._begun = False
        self._streams: list[Any] = []
        return True

    def step(self) -> dict[str, Any]:
        """Failures are results too: a trial that raised would lose its actor, and the reason."""
        content: Report | Lost | InputError
        try:
            content = self._next_report()
        except RayError as error:
            # The other ranks may be stuck in a collective, so the next trial gets new processes.
            self._kill_ranks()
            content = _interpret(error, self._job.device)
        return {"envelope": Envelope(content)}

    def cleanup(self) -> None:
        with suppress(RayError):
            ray.get([rank.stop.remote() for rank in self._ranks], timeout=_STOP_TIMEOUT_S)
        self._kill_ranks()

    def _next_report(self) -> Report:
        if not self._begun:
            self._ranks = self._ranks or self._start_ranks()
            _get_all([rank.begin.remote(self._job.spec) for rank in self._ranks])
            self._begun = True
        while True:
            self._streams = self._streams or [rank.advance.remote() for rank in self._ranks]
            reports: dict[int, Report] = {}
            waiting: list[Any] = list(self._streams)
            while waiting:
                # In the order of arrival: one rank's failure leaves the others silent.
                ready, waiting = ray.wait(waiting)
                stream: Any = ready[0]
                if (reference := next(stream, None)) is not None:
                    reports[self._streams.index(stream)] = ray.get(reference)
            if reports:
                return reports[0]
            self._streams = []

    def _start_ranks(self) -> list[Any]:
        job, group = self._job, ray.util.get_current_placement_group()
        assert group
        actor: Any = ray.remote(num_cpus=job.bundle["CPU"], num_gpus=job.bundle.get("GPU", 0))(Rank)
        self._ranks = ranks = [
            actor.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, index)).remote(self._project)
            for index in range(job.spec.layout.gpus)
        ]
        seats = _get_all([rank.seat.remote() for rank in ranks])
        address = _get_all([rank.prepare.remote(seats, index) for index, rank in enumerate(ranks)])[0]
        _get_all([rank.join.remote(address, index, len(ranks)) for index, rank in enumerate(ranks)])
        return ranks

    def _kill_ranks(self) -> None:
        for rank in self._ranks:
            ray.kill(rank)
        self._ranks = []


def _get_all(references: list[Any]) -> list[Any]:
    """Raises as soon as any has failed."""
    waiting = references
    while waiting:
        ready, waiting = ray.wait(waiting)
        ray.get(ready)
    return list(ray.get(references))


def _interpret(error: RayError, device: Device) -> Lost | InputError:
    cause = error.cause if isinstance(error, RayTaskError) else error
    if isinstance(cause, InputError):
        return InputError(str(cause))
    if isinstance(cause, OutOfMemory):
        return Lost("oom", str(cause))
    if isinstance(cause, OutOfMemoryError):
        # On a GPU this is the host's memory, which says nothing about the micro-batch.
        return Lost(
            "oom" if device == "cpu" else "failed", "Ray ended a rank because its node was running out of memory"
        )
    return Lost("failed", error.traceback_str if isinstance(error, RayTaskError) else str(error))
