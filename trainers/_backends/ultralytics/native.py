"""`trainer: native` with an Ultralytics model as `cfg`. Only the workers import PyTorch and Ultralytics."""

import math
import time
from collections.abc import Collection, Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from trainers._api.messages import Evaluated, Execution, Heartbeat, Layout, Precision, Report, Scope, TrialSpec
from trainers._api.params import BadParam, Value
from trainers._api.schedule import Schedule
from trainers._api.settings import Optimizer
from trainers._api.trainer import TrainCommand, WinnerConfig, WorkerContext
from trainers._backends import Sources
from trainers._backends.cfg_based import scoring_allowance_s
from trainers._backends.params import bad_model
from trainers._backends.ultralytics.base import CAPABILITIES, NORM_MOMENTUM, ArgumentsTrainer, read_shared
from trainers._backends.ultralytics.native_arguments import refusals
from trainers._backends.ultralytics.trained import TRAINED
from trainers._darknet.architecture import Shape
from trainers._engine.execution import choose_execution
from trainers._ultralytics.input_size import input_side
from trainers._ultralytics.offline import keep_offline
from trainers._ultralytics.project import UltralyticsProject

_OTHER_OPTIMIZERS: tuple[Optimizer, ...] = ("adamw", "muon")
_PRECISIONS: dict[object, Precision] = {False: "fp32", "fp32": "fp32", "fp16": "fp16", "bf16": "bf16"}
_FEWEST_EPOCHS_PER_EVALUATION, _FEWEST_UPDATES_PER_EVALUATION = 4, 100
_CAVEAT = "Speed, memory and mAP are this trainer's. They were not measured in Ultralytics."


def read(sources: Sources) -> "NativeUltralytics":
    fields, reading = read_shared(sources, refusals)
    recipe, batch = reading.recipe, reading.recipe.baseline(sources.gpus).layout.global_batch
    period = max(_FEWEST_EPOCHS_PER_EVALUATION * recipe.epoch, _FEWEST_UPDATES_PER_EVALUATION * batch)
    trainer = NativeUltralytics(
        **fields,
        capabilities=CAPABILITIES,
        other_optimizers=tuple(name for name in _OTHER_OPTIMIZERS if name != fields["recipe_optimizer"]),
        evaluations=math.ceil(recipe.schedule.images / period) if recipe.arguments["val"] else 1,
        caveats=(_CAVEAT,),
        gradient_bytes=4 * reading.network.parameters,
    )
    if cause := trainer.refusal(trainer.baseline(sources.gpus).layout):
        raise sources.file.error(["recipe"], cause, "Raise batch or imgsz")
    return trainer


@dataclass(frozen=True, kw_only=True)
class NativeUltralytics(ArgumentsTrainer):
    def with_params(self, params: Mapping[str, Value]) -> Self:
        trainer = super().with_params(params)
        if fault := next(iter(refusals(trainer.recipe.arguments, self.defaults, trainer.network).values()), None):
            raise bad_model(trainer.param_context.cfg, fault)
        if cause := trainer.refusal(trainer.baseline(self.param_context.gpus).layout):
            raise BadParam(cause, "Raise batch or imgsz")
        return replace(trainer, gradient_bytes=4 * trainer.network.parameters)

    @property
    def project(self) -> UltralyticsProject:
        return UltralyticsProject(
            model=self.model,
            weights=self.weights,
            recipe=self.recipe,
            defaults=self.defaults,
            input=Shape(3, self._side, self._side),
            dataset=self.dataset,
            data=self.data,
        )

    @property
    def _side(self) -> int:
        return input_side(self.recipe.arguments, self.network.stride)

    def refusal(self, layout: Layout) -> str | None:
        if layout.micro_batch == 1 and self._side == self.network.stride:
            return f"at imgsz {self._side}, batch norm on the last 1×1 map needs a micro-batch of 2 or more"
        return super().refusal(layout)

    def snapped(self, schedule: Schedule, layout: Layout) -> Schedule:
        """The examples form one endless sequence, so the last update is a whole one and may pass the last epoch."""
        images = math.ceil(schedule.images / layout.global_batch) * layout.global_batch
        return replace(schedule, images=images, epochs=schedule.epochs or schedule.images // self.recipe.epoch)

    def train(
        self, spec: TrialSpec, context: WorkerContext, checkpoint: bytes | None = None
    ) -> Generator[Report, None, None]:
        from trainers._engine.loop import train

        assert context.group
        return train(self.project, self._with_amp(spec), context.group, checkpoint, context.checkpoint_wanted)

    def profile(self, spec: TrialSpec, context: WorkerContext, scope: Scope) -> Generator[Report, None, None]:
        from trainers._engine.profile import profile

        assert context.group
        return profile(self.project, self._with_amp(spec), context.group, scope)

    def score(self, spec: TrialSpec, context: WorkerContext, weights: bytes) -> Generator[Report, None, None]:
        yield Heartbeat(scoring_allowance_s(self.dataset.val, on_gpu=bool(context.gpus)))
        from trainers._engine.validation import validate_stored
        from trainers._evaluation.trained_pt import TrainedPt

        assert context.group
        keep_offline()
        trained, began = TrainedPt(weights, Path(TRAINED), self.project.arguments_of(spec)), time.monotonic()
        score = validate_stored(trained, self.dataset.val, spec, context.group.device)
        yield Evaluated(0, score, time.monotonic() - began)

    def execution(self, layouts: Collection[Layout], trials: int, images: float) -> Execution:
        if math.isinf(images):
            return "compiled"
        activations = [round(share * self._side**2) for share in self.network.activations_per_pixel]
        return choose_execution(activations, 1, layouts, trials, int(images))

    def train_command(self, winner: WinnerConfig, folder: Path, devices: Sequence[int] | None) -> TrainCommand:
        command = super().train_command(winner, folder, devices)
        passes = self.passes(winner.layout, self.full_schedule(winner).images)
        if passes >= (needed := replace(self, batch_norm_momentum=NORM_MOMENTUM).settling_passes):
            return command
        lag = (
            f"It trains on only {passes:,} batches, and its batch norm needs about {needed} to settle, "
            "so its mAP may be far lower. The trials recomputed those statistics."
        )
        return TrainCommand(command.command, [lag, *command.caveats])

    def _with_amp(self, spec: TrialSpec) -> TrialSpec:
        """Applies the argument `amp`. Its default asks for mixed precision of any kind."""
        return replace(spec, precision=_PRECISIONS.get(self.recipe.arguments.get("amp"), spec.precision))
