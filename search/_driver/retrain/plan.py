"""Plans a training: the winner alone, at its full length, with its evaluations and snapshots."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from search._core.config import Budget, Goal, Search
from search._core.formatting import duration
from search._core.hardware import Hardware, count_ranks
from search._core.state import SweepState
from search._core.trial import Role, Trial
from search._driver.retrain.winner import Winner
from search._plan.build import allows_kernels, execution_of, make_plan
from search._plan.inputs import Inputs
from search._plan.metadata import describe
from search._plan.plan import Plan
from search._policy.space import Candidate, full_length_settings
from trainers._api.messages import TrialSpec
from trainers._api.params import BadParam, Params, Value
from trainers._api.trainer import Trainer
from trainers._datasets.staging import Manifest
from trainers._io.errors import bad_input, located

_MOST_DEFAULT_SNAPSHOTS = 10


@dataclass(frozen=True, kw_only=True)
class TrainingPlan(Plan):
    """The plan of a training. All of its image counts are rounded up to whole updates, or to Ultralytics' epochs."""

    winner: Winner
    snapshot_every: int | None

    @cached_property
    def images(self) -> int:
        """The recipe's images times the winner's `length_factor`."""
        return self.images_of(self.winner.trial)

    @property
    def predicted_evaluations(self) -> int:
        """The number of evaluations that the sweep's predicted time assumed."""
        return self.workload.evaluations_at(self.winner.trial.length_factor)

    @cached_property
    def snapshots(self) -> frozenset[int]:
        """The image counts at which weights are kept. By default they coincide with regular evaluations."""
        if self.snapshot_every:
            return frozenset({*map(self._rounded_up, range(0, self.images, self.snapshot_every)[1:]), self.images})
        regular = self._regular_evaluations()
        return frozenset(regular[:: -len(regular) // _MOST_DEFAULT_SNAPSHOTS])

    @cached_property
    def evaluations(self) -> tuple[int, ...]:
        return tuple(sorted(self.snapshots.union(self._regular_evaluations())))

    def trial(self, trial_id: str, role: Role, candidate: Candidate) -> Trial:
        """Returns the training's trial, which keeps the winner's id and exact learning rate."""
        winner = self.winner.trial
        return replace(super().trial(winner.id, role, candidate), learning_rate=winner.learning_rate)

    def speed_params(self, params: Mapping[str, Value]) -> Params:
        return Params(self.winner.trial.speed_params)

    def spec(self, trial: Trial) -> TrialSpec:
        return replace(super().spec(trial), evaluate_at=self.evaluations, snapshots=True)

    def _regular_evaluations(self) -> list[int]:
        """Returns evenly spaced image counts, as many as the evaluations that the sweep's predicted time assumed."""
        count = self.predicted_evaluations
        return [self._rounded_up(self.images * number // count) for number in range(1, count + 1)]

    def _rounded_up(self, images: int) -> int:
        step = self.trainer.evaluation_period or self.winner.trial.global_batch
        return -(-images // step) * step if images < self.images else self.images


def narrowed(inputs: Inputs, winner: Winner, earlier: SweepState | None) -> tuple[Inputs, SweepState]:
    """Returns the inputs and the state of a sweep that has only the winner's layout, and searches nothing.

    `earlier` is the stored state of a training that is being resumed.
    """
    trial, state = winner.trial, earlier or winner.state
    cpus = inputs.sweep.cpus_per_gpu or state["sweep"]["cpus_per_gpu"]
    keys = {
        "recipe": inputs.sweep.recipe.model_copy(update={"gpus": trial.gpus}),
        "search": Search.model_validate(vars(trial.layout) | {"optimizer": "recipe", "length": {"low": 1, "high": 1}}),
        "goal": Goal(),
        "budget": Budget(trials=1, confirm_seeds=0),
        "cpus_per_gpu": cpus,
    }
    state = {
        **state,
        "controls": {},
        "profiles": [],
        "fitted_images": None,
        "fitted_length": None,
        "has_stand_in": False,
        "rescoring": None,
        "sweep": state["sweep"] | {"cpus_per_gpu": cpus},
    }
    return replace(inputs, sweep=inputs.sweep.model_copy(update=keys), params={}), state


def plan_training(
    inputs: Inputs, winner: Winner, hardware: Hardware, earlier: SweepState | None, snapshot_every: int | None
) -> TrainingPlan:
    """Plans the winner's training. If `snapshot_every` is None, a resumed training keeps the interval that it had."""
    trial = winner.trial
    if snapshot_every and snapshot_every < trial.global_batch:
        cause = f"{snapshot_every:,} images are less than one update of batch {trial.global_batch:,}"
        raise bad_input("--snapshot-every", None, cause, "Count images, and not iterations")
    if snapshot_every and inputs.trainer.capabilities.outside and not inputs.trainer.evaluation_period:
        cause = "with val: false, Ultralytics scores only its last epoch"
        raise bad_input("--snapshot-every", None, cause, "Leave it out")
    alone, state = narrowed(inputs, winner, earlier)
    _check_hardware(alone, trial, hardware)
    own = replace(inputs, trainer=_trainer_of(trial, inputs))
    plan = make_plan(alone, hardware, state)
    settings = full_length_settings(trial, winner.state["sweep"]["budget"]["images"], plan.schedule)
    plan = replace(
        plan,
        inputs=replace(inputs, sweep=alone.sweep.model_copy(update={"recipe": inputs.sweep.recipe})),
        controls=(("train", Candidate(trial.layout, trial.lr_factor, settings)),),
        execution=execution_of(own, hardware, earlier, [trial.layout], 1, plan.images_of(trial)),
        allows_kernels=allows_kernels(earlier),
        warnings=(*inputs.warnings, *hardware.notes, *_lateness(inputs, winner)),
    )
    return TrainingPlan(**vars(plan), winner=winner, snapshot_every=snapshot_every or state.get("snapshot_every"))


def describe_training(plan: TrainingPlan, manifest: Manifest) -> SweepState:
    return describe(plan, manifest) | {"winner": plan.winner.identity, "snapshot_every": plan.snapshot_every}


def _lateness(inputs: Inputs, winner: Winner) -> Iterator[str]:
    limit, time = inputs.sweep.goal.max_train_time, winner.predicted_time_s
    if limit and time and time > limit:
        where = " on the grown dataset" * bool(winner.growth)
        text = (
            f"the training is predicted to take {duration(time)}{where}, and goal.max_train_time is {duration(limit)}"
        )
        yield located(inputs.file.path, inputs.file.line("goal", "max_train_time"), text)


def _trainer_of(trial: Trial, inputs: Inputs) -> Trainer:
    try:
        return inputs.trainer.with_params(trial.params) if trial.params else inputs.trainer
    except BadParam as error:
        cause = f"the winner, {trial.id}, cannot be trained: {error.cause}"
        raise inputs.file.error(["search", "params"], cause, error.remedy) from None


def _check_hardware(alone: Inputs, trial: Trial, hardware: Hardware) -> None:
    cpus = alone.sweep.cpus_per_gpu or 1
    if hardware.device == trial.device and hardware.ranks(cpus) >= trial.gpus:
        return
    short_of_cores = hardware.device == trial.device and hardware.ranks(1) >= trial.gpus
    wanted = count_ranks(trial.gpus, trial.device) + (f" of {cpus} cores each" if short_of_cores else "")
    cause = f"{trial.id} needs {wanted}, and there is room for {count_ranks(hardware.ranks(cpus), hardware.device)}"
    if short_of_cores:
        raise alone.file.error(["cpus_per_gpu"], cause, "Set a lower cpus_per_gpu, or use a larger machine")
    raise alone.file.error(["devices"], cause, "Train on hardware like the sweep's, or name its cluster as --address")
