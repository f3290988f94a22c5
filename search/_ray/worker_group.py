"""Manages the `Worker` actors of one GPU count, which are reused from one trial or profile to the next."""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from search._core.trial import ALL_REDUCE_FAILED, Lost
from search._plan.plan import Plan
from search._ray.file_fetcher import FileFetcher
from search._ray.trainer_shipping import ShippedTrainer
from search._ray.worker import Placement, SharedGpuOutOfMemory, Worker
from trainers._api.messages import Device, Evaluated, Heartbeat, Layout, Report, Scope, TrialSpec
from trainers._api.params import Params
from trainers._api.settings import Optimizer
from trainers._api.trainer import ProgramError, Trainer
from trainers._datasets.staging import Manifest
from trainers._io.errors import InputError, OutOfMemory
from trainers._io.escapes import without_escapes

LEAST_START_UP_S = 30
"""New processes get at least this long for each step of their start-up, however short the stall timeout is."""
_STOP_TIMEOUT_S = 10
# This covers joining the process group and one all-reduce. NCCL takes about 20 s to start on a large machine.
_JOIN_TIMEOUT_S = 90
_COLLECTIVE_VARIABLES = re.compile(r"(TORCH_)?NCCL_|GLOO_")
_DAY_S = 86_400
# This matches the errors that a peer, the network or the GPU causes, as opposed to a bug in the trainer.
_INFRASTRUCTURE_ERROR = re.compile(
    r"gloo|nccl|Dist(Backend|Network|Store)Error|Connection|timed out|CUDA error|was killed", re.I
)


@dataclass(frozen=True, repr=False)
class WorkerConfig:
    """The settings that the workers of all of a sweep's trials share."""

    trainer: Trainer
    """The recipe's trainer. A trial with params brings its own."""
    manifest: Manifest | None
    """The list of the dataset's images, or None if nothing is stored and every worker is on the driver's machine."""
    fetcher: FileFetcher
    stall_timeout_s: float
    variables: dict[str, str]
    """The driver's settings for NCCL and gloo. Workers on a cluster do not inherit its environment."""
    worker_class: type = Worker

    @classmethod
    def of(cls, plan: Plan, manifest: Manifest | None, worker_class: type = Worker) -> "WorkerConfig":
        """Builds the config. Call it on the driver, whose node and environment it captures."""
        fetcher = FileFetcher(ray.get_runtime_context().get_node_id())
        variables = {name: value for name, value in os.environ.items() if _COLLECTIVE_VARIABLES.match(name)}
        return cls(plan.trainer, manifest, fetcher, plan.sweep.recovery.stall_timeout, variables, worker_class)


class Stalled(Exception):
    """The workers make no progress, although none has died."""


class WorkerGroup:
    """Runs trials and profiles on one worker per rank, and starts the workers when it has none.

    After a `RayError` or `Stalled`, call `kill`, since the surviving workers may be stuck in a collective.
    """

    def __init__(self, worker_config: WorkerConfig, bundle: dict[str, float], size: int) -> None:
        self._worker_config, self._bundle, self._size = worker_config, bundle, size
        self._workers: list[Any] = []
        self._trained: set[tuple[Layout, Optimizer, Params]] = set()

    def has_run_other_than(self, spec: TrialSpec, trainer: ShippedTrainer | None) -> bool:
        """True if the current workers have trained with settings whose speed differs from that of `spec`."""
        return bool(self._trained - {_speed_key(spec, trainer)})

    def train(
        self,
        group: PlacementGroup,
        spec: TrialSpec,
        trainer: ShippedTrainer | None,
        checkpoint: str | None,
        *,
        runs_ahead: bool = False,
    ) -> Iterator[Report]:
        """Runs a trial and yields rank 0's reports. The caller must stop iterating after the final report.

        `trainer` is that of the spec's params, if it has any. `checkpoint` is a path on the driver's node. With
        `runs_ahead`, the workers train on while the caller handles an evaluation, so it must not stop the trial there.
        """

        def begin() -> list[Any]:
            self._trained.add(_speed_key(spec, trainer))
            content = self._worker_config.fetcher.fetch_async([checkpoint]) if checkpoint else []
            return [worker.begin.remote(spec, content) for worker in self._working]

        yield from self._begin(group, trainer, begin)
        patience_s = self._start_up_s
        while True:
            yield from self._advance(patience_s, runs_ahead=runs_ahead)
            patience_s = self._worker_config.stall_timeout_s

    def profile(
        self, group: PlacementGroup, spec: TrialSpec, trainer: ShippedTrainer | None, scope: Scope
    ) -> Iterator[Report]:
        yield from self._begin(
            group, trainer, lambda: [each.begin_profile.remote(spec, scope) for each in self._working]
        )
        yield from self._advance(self._start_up_s)

    def score(
        self, group: PlacementGroup, spec: TrialSpec, trainer: ShippedTrainer | None, weights: bytes
    ) -> Iterator[Report]:
        yield from self._begin(
            group, trainer, lambda: [each.begin_score.remote(spec, weights) for each in self._working]
        )
        yield from self._advance(self._start_up_s)

    def stop(self) -> None:
        with suppress(RayError):
            ray.get([worker.stop.remote() for worker in self._workers], timeout=_STOP_TIMEOUT_S)
        self.kill()

    def kill(self) -> None:
        for worker in self._workers:
            ray.kill(worker)
        self._workers, self._trained = [], set()

    @property
    def _working(self) -> list[Any]:
        """The workers that train. With an external trainer only the first does, and the others just hold devices."""
        return self._workers[:1] if self._worker_config.trainer.capabilities.outside else self._workers

    @property
    def _start_up_s(self) -> float:
        return max(self._worker_config.stall_timeout_s, LEAST_START_UP_S)

    def _begin(
        self, group: PlacementGroup, trainer: ShippedTrainer | None, begin: Callable[[], list[Any]]
    ) -> Iterator[Heartbeat]:
        if not self._workers:
            yield from self._start(group, self._start_up_s)
        if trainer:
            _get_all([worker.receive.remote(trainer) for worker in self._working], self._start_up_s)
        _get_all(begin(), self._start_up_s)

    def _advance(self, patience_s: float, *, runs_ahead: bool = False) -> Iterator[Report]:
        """Yields rank 0's reports up to the next evaluation. A heartbeat may ask for extra time for a slow step."""
        generators = [worker.advance.remote() for worker in self._working]
        while reports := _next_of(generators, patience_s):
            if isinstance(report := reports[0], Evaluated) and runs_ahead:
                generators = [worker.advance.remote() for worker in self._working]
            yield report
            quiet_s = report.quiet_s if isinstance(report, Heartbeat) else None
            patience_s = self._worker_config.stall_timeout_s if quiet_s is None else self._start_up_s + quiet_s

    def _start(self, group: PlacementGroup, patience_s: float) -> Iterator[Heartbeat]:
        yield Heartbeat()  # This tells the controller that the wait for devices is over.
        worker_config, bundle = self._worker_config, self._bundle
        actor: Any = ray.remote(num_cpus=bundle["CPU"], num_gpus=bundle.get("GPU", 0))(worker_config.worker_class)
        trainer = ray.put(worker_config.trainer)
        self._workers = workers = [
            actor.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, index)).remote(trainer)
            for index in range(self._size)
        ]
        placements = _get_all([worker.placement.remote() for worker in workers], patience_s)
        if worker_config.manifest:
            yield from self._provide_images(
                ray.put(worker_config.manifest), placements[: len(self._working)], patience_s
            )
        yield Heartbeat()
        preparations = [
            worker.prepare.remote(placements, index, worker_config.variables) for index, worker in enumerate(workers)
        ]
        address = _get_all(preparations, patience_s)[0]
        yield Heartbeat()
        if worker_config.trainer.capabilities.outside:
            return
        # Ranks wait in a collective while one of them compiles or decodes, so the collective's timeout is a last
        # resort.
        timeout_s = 2 * patience_s + _DAY_S
        joins = [worker.join.remote(address, index, len(workers), timeout_s) for index, worker in enumerate(workers)]
        if len(workers) > 1:
            _await_all_reduce(joins, min(patience_s, _JOIN_TIMEOUT_S))
        else:
            _get_all(joins, patience_s)
        yield Heartbeat()

    def _provide_images(self, manifest: Any, placements: list[Placement], patience_s: float) -> Iterator[Heartbeat]:
        """Copies the images to the other nodes, and has each worker watch a share of its node's images for changes."""
        fetcher, nodes = self._worker_config.fetcher, [placement.node for placement in placements]
        placed = list(zip(self._working, nodes, strict=True))
        generators = [worker.stage.remote(manifest, fetcher) for worker, node in placed if node != fetcher.node]
        while active := _next_of(generators, patience_s):
            generators = [generators[index] for index in active]
            yield Heartbeat()
        watches = [
            worker.watch.remote(
                manifest, slice(nodes[:index].count(node), None, nodes.count(node)), node != fetcher.node
            )
            for index, (worker, node) in enumerate(placed)
        ]
        _get_all(watches, patience_s)


def _speed_key(spec: TrialSpec, trainer: ShippedTrainer | None) -> tuple[Layout, Optimizer, Params]:
    return spec.layout, spec.settings.optimizer, trainer.speed_params if trainer else Params()


def _await_all_reduce(joins: list[Any], patience_s: float) -> None:
    try:
        _get_all(joins, patience_s)
    except Stalled:
        raise Stalled(f"{ALL_REDUCE_FAILED}: no answer in {patience_s:g} s") from None
    except RayTaskError as error:
        if isinstance(error.cause, InputError | OutOfMemory):
            raise
        raise Stalled(f"{ALL_REDUCE_FAILED}: {' '.join(without_escapes(str(error.cause)).split())}") from None


def _as_ready(awaited: list[Any], patience_s: float) -> Iterator[Any]:
    """Yields each item as soon as it is ready. Waiting in order could hang, as one rank's failure stalls the others."""
    deadline = time.monotonic() + patience_s
    while awaited:
        ready, awaited = ray.wait(awaited, timeout=max(0, deadline - time.monotonic()))
        if not ready:
            raise Stalled(f"a rank was silent for {patience_s:g} s (recovery.stall_timeout)")
        yield ready[0]


def _get_all(references: list[Any], patience_s: float) -> list[Any]:
    """Returns the values of all the references, but raises as soon as any of them has failed."""
    for reference in _as_ready(references, patience_s):
        ray.get(reference)
    return list(ray.get(references))


def _next_of(generators: list[Any], patience_s: float) -> dict[int, Any]:
    """Returns the next item of each generator that has not ended, keyed by the generator's index."""
    items = {}
    for generator in _as_ready(generators, patience_s):
        if (reference := next(generator, None)) is not None:
            items[generators.index(generator)] = ray.get(reference)
    return items


def interpret(error: Exception, device: Device) -> Lost | InputError:
    """Translates an error from the workers into the trial's outcome, or into the `InputError` that caused it."""
    cause: BaseException = error
    while isinstance(cause, RayTaskError):
        cause = cause.cause
    if isinstance(cause, InputError):
        return InputError(str(cause))
    if isinstance(cause, OutOfMemory):
        return Lost("oom", str(cause), busy_neighbour=isinstance(cause, SharedGpuOutOfMemory))
    if isinstance(cause, OutOfMemoryError):
        # In a GPU trial it is host memory that ran out, which says nothing about the micro-batch.
        return Lost(
            "oom" if device == "cpu" else "failed", "Ray ended a rank because its node was running out of memory"
        )
    if isinstance(cause, ProgramError):
        return Lost("failed", str(cause), raised=not _INFRASTRUCTURE_ERROR.search(str(cause).splitlines()[-1]))
    if isinstance(error, RayTaskError):
        raised = not _INFRASTRUCTURE_ERROR.search(f"{type(cause).__name__} {cause}")
        return Lost("failed", without_escapes(str(error)), raised=raised)
    return Lost("failed", str(error))
