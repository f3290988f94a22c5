"""Resolves which optimizers, lengths and kind of warm-up a sweep searches."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from search._core.config import Budget, Length, Sweep
from search._core.state import SweepState
from search._plan.inputs import Inputs
from search._plan.rescoring import FIRST_RELEASE_SEEDS
from search._policy.lengths import length_factors
from search._policy.space import Start
from trainers._api.schedule import Schedule
from trainers._api.settings import Optimizer

_DEFAULT_OPTIMIZERS: tuple[Optimizer, ...] = ("recipe", "muon")
_MOST_SHARED_TRIALS = 24
_MOST_TRIALS_WITH_PARAMS = 30
LEAST_SHARE_FOR_OPTIMIZERS = 0.5
"""Trials that are shortened below this share of the recipe overstate an optimizer that starts fast."""


def searches_recipe_only(earlier: SweepState | None) -> bool:
    """True for a sweep that 0.1.0 began. It keeps that release's defaults, so that its search is not reopened."""
    return earlier is not None and earlier.get("recipe_only", True)


def optimizers_of(inputs: Inputs, images: int, recipe_only: bool) -> tuple[Optimizer, ...]:
    """Returns the optimizers to search, the recipe's first. That one is called `recipe` even if the file names it.

    Another optimizer's lead shrinks as a training gets longer. So by default none is tried if the baseline's `images`
    are too few to stand for the recipe.
    """
    trainer, stated = inputs.trainer, inputs.sweep.search.optimizer
    offered: tuple[Optimizer, ...] = ("recipe", *trainer.other_optimizers)
    if stated is None:
        if recipe_only or images < LEAST_SHARE_FOR_OPTIMIZERS * trainer.schedule.images:
            return ("recipe",)
        return tuple(name for name in _DEFAULT_OPTIMIZERS if name in offered)
    wanted = {"recipe" if name == trainer.recipe_optimizer else name for name in stated}
    if lacking := sorted(wanted.difference(offered)):
        own = f"the recipe's optimizer, {trainer.recipe_optimizer},"
        others = f" or with {' or '.join(trainer.other_optimizers)}," * bool(trainer.other_optimizers)
        cause = f"trainer: {inputs.sweep.trainer} trains only with {own}{others} and not with {' or '.join(lacking)}"
        remedy = "Remove it from search.optimizer, or change the recipe's optimizer"
        remedy += ", or use trainer: native" * (not others)
        raise inputs.file.error(["search", "optimizer"], cause, remedy)
    return tuple(name for name in offered if name in wanted)


def with_default_budget(inputs: Inputs, optimizers: Sequence[Optimizer], recipe_only: bool) -> Inputs:
    """Returns the inputs with the defaults of `budget` that depend on the search. What the file states stays."""
    budget = inputs.sweep.budget
    defaults = {"trials": _MOST_SHARED_TRIALS if len(optimizers) > 1 else Budget().trials}
    defaults |= {"trials": _MOST_TRIALS_WITH_PARAMS} if inputs.params else {}
    defaults |= {"confirm_seeds": FIRST_RELEASE_SEEDS} if recipe_only else {}
    values = dict(budget) | {key: value for key, value in defaults.items() if key not in budget.model_fields_set}
    resolved = Budget.model_construct(budget.model_fields_set, **values)
    return replace(inputs, sweep=inputs.sweep.model_copy(update={"budget": resolved}))


def counts_trainings(budget: Budget, recipe_only: bool) -> bool:
    """True if `budget.trainings` limits the sweep. By default it does where no other limit is stated."""
    return bool(budget.trainings) or not (recipe_only or budget.is_thorough or budget.images or budget.time is not None)


def wants_linear_control(sweep: Sweep, recipe_only: bool, *, more_gpus: bool) -> bool:
    """That control costs a whole training. A target is there to save those, and the rule is meant for more GPUs."""
    if sweep.budget.is_thorough:
        return True
    return sweep.goal.target is None and (more_gpus or not counts_trainings(sweep.budget, recipe_only))


def lengths_of(
    inputs: Inputs, images: int, fewest: int, recipe_only: bool, warn: Callable[[str], None]
) -> tuple[float, ...]:
    """Returns the `length_factor`s to search, the longest first. The baseline trains on `images`.

    A shorter training is recommended only against a baseline of the recipe's length, since a shortened baseline says
    nothing about what the whole recipe reaches. By default, no length has fewer than `fewest` images.
    """
    sweep, whole = inputs.sweep, inputs.trainer.schedule.images
    stated = sweep.search.length
    if stated is None:
        if recipe_only or images != whole or (sweep.goal.optimize == "map" and not sweep.goal.max_train_time):
            return (1,)
        lengths = tuple(length for length in length_factors(Length()) if length == 1 or length * images >= fewest)
    elif images == whole or stated.low == stated.high == 1:
        lengths = length_factors(stated)
    elif sweep.budget.images:
        cause = f"other lengths are judged against a baseline of the recipe's {whole:,} images, and not of {images:,}"
        raise inputs.file.error(["search", "length"], cause, "Remove either search.length or budget.images")
    else:
        warn(f"the budget has no room for a baseline of the recipe's {whole:,} images, so no other length is tried")
        return (1,)
    if not (epoch := inputs.trainer.epoch):
        return lengths
    # A trainer that trains whole epochs gets the lengths that those make up.
    rounded = (inputs.trainer.resized(max(1, round(length * whole))).images // epoch for length in lengths)
    return tuple(dict.fromkeys(epochs * epoch / whole for epochs in rounded))


def start_of(inputs: Inputs, schedule: Schedule, recipe_only: bool) -> Start | None:
    trainer = inputs.trainer
    if not trainer.has_linear_warmup or (recipe_only and inputs.sweep.search.optimizer is None):
        return None
    return Start(schedule.images, schedule.warmup, trainer.lacks_head_biases)
