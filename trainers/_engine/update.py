"""One optimizer update (accumulate gradients, all-reduce them once, step), and its state in a checkpoint."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from trainers._api import checkpoint
from trainers._api.distributed import Group
from trainers._api.messages import Precision, TrialSpec
from trainers._engine.forward_backward import ForwardBackward
from trainers._engine.gradient_buffer import GradientBuffer
from trainers._engine.loss_scale import LossScale
from trainers._engine.models import model_of
from trainers._engine.optim import other_optimizer
from trainers._loader.loader import MicroBatch
from trainers._monitor.processor import processor_name
from trainers._monitor.stopwatch import Stopwatch
from trainers._ultralytics.project import AnyProject


def resolve_precision(asked: Precision, device: torch.device) -> str:
    if asked != "auto":
        return asked
    if device.type != "cuda":
        return "fp32"
    major, _ = torch.cuda.get_device_capability(device)
    return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else processor_name()


class Updater:
    """Holds one rank's model and optimizer, and updates the weights on the per-image mean loss.

    Building one and calling `update` are collective: every rank must do so.
    """

    def __init__(self, project: AnyProject, spec: TrialSpec, group: Group) -> None:
        self._spec, self._group = spec, group
        device = group.device
        self.images_seen = 0
        self.learning_rate = 0.0
        self.precision = resolve_precision(spec.precision, device)
        torch.backends.cudnn.allow_tf32 = False  # Otherwise fp32 convolutions would keep 10 bits on Ampere and later.
        self.model = model = model_of(project, spec, device)
        other = other_optimizer(spec, model.trainables, self.precision)
        self._optimizer = other or model.recipe_optimizer(self.precision)
        self._ranks_drift = self._optimizer.rounds_by_device and len(set(group.all_gather(device_name(device)))) > 1
        parameters, terms = self._optimizer.parameters, max(1, len(model.loss_parts))
        self._average = model.average_of(parameters)
        layers = {each.parameter: each.layer for each in model.trainables}
        self._buffer = GradientBuffer(parameters, [layers[each] for each in parameters], terms, group)
        self._gradients = self._buffer.gradients
        self._scaler = LossScale(device, model.first_loss_scale, enabled=self.precision == "fp16")
        self._loss_sum = torch.zeros(terms, device=device)
        self._loss_updates = 0
        self.sync = Stopwatch(by_events=device.type == "cuda" and group.size > 1)
        self.forward_backward = ForwardBackward(
            model, self._buffer, self._scaler, self.precision, spec.layout.global_batch
        )
        model.train_mode()

    def averaged(self) -> AbstractContextManager[None]:
        """Gives the network the weights that are scored and saved, for as long as the context is open."""
        return self._average.applied()

    def clip_factor(self) -> float | None:
        return self._optimizer.clip_factor()

    def stopped_layers(self) -> list[int]:
        """Returns the last layer that gets no gradient, for each phase of the schedule.

        The lowest comes first, because its backward pass takes the most memory.
        """
        schedule = self._spec.schedule
        return sorted(
            {self.model.stopped_at(point) for point in (0, *(min(at, schedule.images) for _, at in schedule.thaws))}
        )

    def observe(self, batch: MicroBatch) -> None:
        """Updates the batch-norm running statistics from `batch`, without changing the weights."""
        self._seed(batch)
        self.forward_backward.observe(batch, self.model.stopped_at(self.images_seen))

    def gradient_of(self, batch: MicroBatch) -> Tensor:
        """Returns the gradient of the micro-batch's per-image mean loss as one vector. The weights do not change."""
        self._buffer.whole.zero_()
        self._seed(batch)
        self.forward_backward.run(batch, self.model.stopped_at(self.images_seen))
        return self._gradients * (self._spec.layout.global_batch / len(batch.images) / self._scaler.value())

    def update(self, batches: Iterator[MicroBatch]) -> None:
        """Trains on one global batch, reading this rank's share from `batches`. It does not wait for the device."""
        stopped, steps = self.model.stopped_at(self.images_seen), self.model.begin_batch(self.images_seen)
        self.images_seen += self._spec.layout.global_batch
        self._loss_updates += 1
        for step in steps:
            self._buffer.whole.zero_()
            for number, batch in enumerate(islice(batches, step.passes), 1):
                self._seed(batch)
                with self._buffer.reducing(self.sync) if number == step.passes else nullcontext():
                    self.forward_backward.run(batch, stopped)
            self._loss_sum += self._buffer.logged
            self.learning_rate = step.learning_rate
            self._optimizer.set_learning_rate(step.learning_rate, step.warmth)
            self._step(stopped)
            if self._ranks_drift:
                self._adopt_first_ranks_weights()
            self._average.update(self.images_seen)

    def warm_up_step(self, stopped: int) -> None:
        """Loads the optimizer's kernels by making a skipped step, which changes no weight and no state."""
        self._optimizer.step(self._gradients, torch.ones_like(self._scaler.overflowed), stopped)

    def capture_step(self, stopped: int) -> None:
        """Captures the optimizer's step in a CUDA graph, if the execution uses graphs. Call `warm_up_step` first."""
        if (graphs := self.forward_backward.graphs) and self._optimizer.is_graphed:
            step = partial(self._optimizer.step, self._gradients, self._scaler.overflowed, stopped)
            graphs.capture(("step", stopped), step, [])

    def prepare_network_only(self, batch: MicroBatch) -> None:
        """Captures the CUDA graph that `update_network_only` replays, if the execution uses graphs."""
        self.forward_backward.capture(batch, self.model.stopped_at(self.images_seen), with_loss=False)

    def update_network_only(self, batch: MicroBatch) -> None:
        """Makes an update on `batch` with a dummy gradient, and without the YOLO loss or the all-reduce, to time it."""
        stopped = self.model.stopped_at(self.images_seen)
        self._buffer.whole.zero_()
        for _ in range(self._spec.layout.subdivisions):
            self.forward_backward.run(batch, stopped, with_loss=False)
        self._step(stopped)

    def state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Returns the tensors and the JSON values that a checkpoint holds.

        They are the same on all ranks, except for the batch-norm running statistics, which evaluation recomputes. No
        random state is saved: the schedule, the examples and dropout follow from `images_seen` and the seed.
        """
        values = {
            "images_seen": self.images_seen,
            "learning_rate": self.learning_rate,
            "loss_updates": self._loss_updates,
            "averaging": self._average.started,
            "scaler": self._scaler.state(),
        }
        return self._tensors(), values

    @torch.no_grad()
    def restore(self, tensors: dict[str, Tensor], values: dict[str, Any]) -> None:
        self.images_seen, self.learning_rate = values["images_seen"], values["learning_rate"]
        self._loss_updates = values["loss_updates"]
        self._scaler.restore(values["scaler"])
        self._average.reset(started=values["averaging"])
        for name, tensor in self._tensors().items():
            tensor.copy_(tensors[name])

    def take_loss(self) -> list[float]:
        """Returns the mean per image of each term of the loss, since the last call. All ranks get the same."""
        terms = [total / self._loss_updates for total in self._loss_sum.tolist()]
        self._loss_sum.zero_()
        self._loss_updates = 0
        return terms

    def is_finite(self) -> bool:
        return bool(nn.utils.get_total_norm([p.detach() for p in self._optimizer.parameters]).isfinite())

    def _step(self, stopped: int) -> None:
        self._scaler.unscale(self._gradients)
        if (graphs := self.forward_backward.graphs) and self._optimizer.is_graphed:
            graphs.replay(("step", stopped), [])
        else:
            self._optimizer.step(self._gradients, self._scaler.overflowed, stopped)

    @torch.no_grad()
    def _adopt_first_ranks_weights(self) -> None:
        """Sends rank 0's weights to all ranks through the gradient buffer, which the step no longer needs."""
        parameters: list[Tensor] = list(self._optimizer.parameters)
        self._buffer.whole.zero_()
        if self._group.rank == 0:
            torch._foreach_copy_(self._buffer.views, parameters)
        with self.sync.timing():
            self._group.all_reduce(self._buffer.whole)
        torch._foreach_copy_(parameters, self._buffer.views)

    def _seed(self, batch: MicroBatch) -> None:
        """Seeds dropout from the batch's first example number, so that it does not depend on which rank has it."""
        self._group.seed(hash((self._spec.seed, batch.first)))

    def _tensors(self) -> dict[str, Tensor]:
        """Returns the live tensors by their checkpoint keys."""
        names = {tensor: name for name, tensor in self.model.tensors().items()}
        tensors = {"loss_sum": self._loss_sum.squeeze()} | self._optimizer.counters() | self._average.counters()
        tensors |= {f"weights.{name}": tensor for tensor, name in names.items()}
        for kind, by_parameter in (self._optimizer.state() | self._average.state()).items():
            tensors |= {f"{kind}.{names[parameter]}": tensor for parameter, tensor in by_parameter.items()}
        return tensors


def pack_checkpoint(tensors: Mapping[str, Tensor], values: Mapping[str, Any]) -> bytes:
    return checkpoint.pack({name: tensor.detach().cpu().numpy() for name, tensor in tensors.items()}, values)


def unpack_checkpoint(content: bytes) -> tuple[dict[str, Tensor], dict[str, Any]]:
    arrays, values = checkpoint.unpack(content)
    return {name: torch.from_numpy(array) for name, array in arrays.items()}, values
