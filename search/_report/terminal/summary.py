"""Prints a sweep's plan before it starts."""

from search._core.formatting import (
    cost_of,
    counted,
    duration,
    in_trainings,
    rough_duration,
)
from search._core.hardware import count_ranks
from search._core.setting_names import optimizer_name
from search._plan.plan import Plan
from search._policy.allowance import LEAST_DEFAULT_S
from search._report.terminal.lines import say


def show_plan(plan: Plan) -> None:
    dataset = plan.trainer.dataset
    say(
        f"Sweep {plan.sweep.name}: {planned_trials(plan, is_fitted=not plan.is_provisional)} "
        f"over {counted(len(plan.space.layouts), 'layout')}, on {count_ranks(plan.capacity, plan.hardware.device)}"
    )
    if dataset.splits:
        classes = counted(len(dataset.classes), "class", "classes")
        say(f"{len(dataset.train):,} training and {len(dataset.val):,} validation images, {classes}")
    else:
        say(f"Trials are scored by {planned_metric(plan)}")
    if params := plan.inputs.params:
        goal = plan.sweep.goal
        aim = f"the least {cost_of(goal.optimize, plan.hardware.device)[1]}"
        aim = f"the best {goal.score.label}" if goal.optimize == "map" else aim
        say(f"Searching {counted(len(params), 'param')} for {aim} (goal.optimize): {', '.join(params)}")
    if plan.hints:
        say(f"Starting from the best settings of {plan.sweep.warm_start}")
    say(f"It will cost {planned_cost(plan)}")


def planned_metric(plan: Plan) -> str:
    score = plan.sweep.goal.score
    return f"{score.label}, where {score.comparatives[0]} is better"


def show_cost(plan: Plan) -> None:
    """Prints what the profiles and the budget have decided."""
    allowance, seconds = plan.allowance(), plan.training_s()
    if allowance and seconds:
        measure = cost_of("gpu_hours", plan.hardware.device)[1]
        say(
            f"A training of the baseline takes a predicted {rough_duration(seconds)}. The budget is "
            f"{in_trainings(allowance.trainings)}, or {rough_duration(allowance.gpu_s)} of {measure}"
        )
    if plan.fitted_images:
        say(f"To keep {plan.limiting_key}: {planned_trials(plan)}")
    if plan.has_stand_in:
        say("The baseline is not trained. The recipe trains once on a faster layout, and that sets the score to reach")


def planned_cost(plan: Plan) -> str:
    """Returns a phrase such as "at most 2 trainings of the baseline". It needs no profiles.

    Without a limit it counts images. Trainings of the baseline are a measure of GPU time, which only profiles can give.
    """
    budget = plan.sweep.budget
    if plan.counts_trainings:
        floor = "" if budget.trainings else f", or {LEAST_DEFAULT_S // 60} minutes if that is more"
        return f"at most {in_trainings(budget.trainings or 1)} of the baseline{floor} (budget.trainings)"
    if budget.time is not None:
        return f"at most {duration(budget.time)} (budget.time)"
    agenda = plan.agenda()
    runs = len(agenda.controls) + agenda.search_trials
    runs += bool(agenda.rivals) * (agenda.baseline_seeds + agenda.seeds * agenda.finalists)
    images, ranks = runs * plan.schedule.images, count_ranks(plan.capacity, plan.hardware.device)
    return (
        f"about {images:,} images of training ({counted(runs, 'run')}, given {ranks}), plus start-up and evaluations. "
        "`yolosweep plan` predicts the time"
    )


def planned_trials(plan: Plan, *, is_fitted: bool = True) -> str:
    """Returns a phrase such as "up to 16 trials of 3,200 to 12,800 images with SGD or Muon"."""
    searches = plan.sweep.budget.trials > len(plan.controls)
    lengths = (min(1, *plan.space.lengths), max(1, *plan.space.lengths)) if searches else (1, 1)
    ends = dict.fromkeys(plan.trainer.resized(max(1, round(x * plan.schedule.images))).images for x in lengths)
    length = f"{' to '.join(f'{images:,}' for images in ends)} images" if is_fitted else "a length that fits the budget"
    others = [name for name in plan.space.optimizers if searches and name != "recipe"]
    names = " or ".join(map(optimizer_name, [plan.trainer.recipe_optimizer, *others]))
    return f"up to {counted(plan.sweep.budget.trials, 'trial')} of {length}{f' with {names}' if others else ''}"
