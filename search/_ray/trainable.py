"""Presents a trial to Ray Tune as an actor that needs no resources itself and drives one `Worker` per rank."""

from dataclasses import dataclass
from typing import Any

import ray
from ray import tune
from ray.exceptions import RayError

from search._core.trial import Lost
from search._ray.trainer_shipping import ShippedTrainer
from search._ray.worker_group import Stalled, WorkerConfig, WorkerGroup, interpret
from trainers._api.messages import Device, Report, TrialSpec
from trainers._io.errors import InputError


@dataclass(frozen=True, repr=False)
class Job:
    trial_id: str
    spec: TrialSpec
    trainer: ShippedTrainer | None
    """The trainer of the spec's params, if it has any."""
    device: Device
    bundle: dict[str, float]
    """The resources that each rank reserves."""
    one_node: bool
    """True if the trial fits on one node. It then waits for one, since spreading it would time the network too."""
    checkpoint: str | None
    """The path, on the driver's node, of the checkpoint to resume from."""
    reruns_reference: bool
    """True for a rerun of the trial that finalists must beat. It needs workers that have run no other layout.

    Another layout that ran before in the same process can slow a small micro-batch by 10%. In the reference's reruns
    that would overstate the speed-up. In a finalist's it can only understate it, so those take any workers.
    """
    runs_ahead: bool
    """True for the winner's training. It is never pruned, so it need not wait while the driver saves weights."""


class Envelope:
    """Wraps a report that can be taken out once, because Tune would otherwise keep and save the weights in it."""

    def __init__(self, content: Report | Lost | InputError) -> None:
        self._content = [content]

    def take(self) -> Report | Lost | InputError:
        return self._content.pop()


class TrialTrainable(tune.Trainable):
    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        # Tune drops the empty first bundle, so this actor takes no core and rank i gets bundle i.
        job = config["job"]
        bundles: list[dict[str, float]] = [{}, *[job.bundle] * job.spec.layout.gpus]
        return tune.PlacementGroupFactory(bundles, strategy="STRICT_PACK" if job.one_node else "PACK")

    def setup(self, config: dict[str, Any], worker_config: WorkerConfig) -> None:  # type: ignore[override]
        self._workers = WorkerGroup(worker_config, config["job"].bundle, config["job"].spec.layout.gpus)
        self._crashed = False
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self._job: Job = new_config["job"]
        group = ray.util.get_current_placement_group()
        assert group
        if self._job.reruns_reference and self._workers.has_run_other_than(self._job.spec, self._job.trainer):
            self._workers.stop()
        job = self._job
        self._reports = self._workers.train(group, job.spec, job.trainer, job.checkpoint, runs_ahead=job.runs_ahead)
        return True

    def step(self) -> dict[str, Any]:
        """Returns the next report. A failure is returned as a result too, because raising would lose its reason.

        The step after a crash does raise. That makes Tune release this actor's devices, some of which may be gone.
        """
        if self._crashed:
            raise RuntimeError("the trial's ranks have crashed")
        content: Report | Lost | InputError
        try:
            content = next(self._reports)
        except (RayError, Stalled) as error:
            self._workers.kill()
            content = interpret(error, self._job.device)
            self._crashed = isinstance(content, Lost) and content.status == "failed"
        return {"envelope": Envelope(content)}

    def cleanup(self) -> None:
        self._workers.stop()
