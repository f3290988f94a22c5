"""Chooses what the search tries next: the hints of `warm_start`, the recipe on other layouts, and then params."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from search._core.trial import Trial
from search._plan.params import with_effective_params
from search._plan.plan import Plan
from search._policy.hints import Hint
from search._policy.space import SAFE_MICRO_BATCH, Candidate, trainings_of
from trainers._api.messages import Layout
from trainers._api.params import Value
from trainers._api.settings import Optimizer
from trainers._io.errors import InputError


def proposals(plan: Plan, trials: Sequence[Trial], *, thorough: bool) -> Iterator[Candidate]:
    """Yields what the search would train next, the most useful first."""
    searched = [trial for trial in trials if trial.role != "confirm"]
    if plan.hints:
        listed, tried = plan.shortlist(searched), trainings_of(searched)
        hinted = filter(None, (_hinted(plan, listed, hint) for hint in plan.hints))
        yield from (each for each in hinted if each.training not in tried)
    if not plan.inputs.params:
        yield from recipe_proposals(plan, trials, thorough=thorough)
        return
    # The rules for layouts need few trials to find a gain in cost, so they get every other trial until they are done.
    tuned = sum(bool(trial.params) for trial in searched)
    has_turn = sum(trial.role == "search" for trial in searched) <= 2 * tuned + 1
    uses_rules = plan.sweep.goal.optimize != "map" and plan.searches_the_recipe
    sources = [recipe_proposals(plan, trials, thorough=False)] * uses_rules + [_tuned(plan, trials, thorough)]
    for source in sources if has_turn else reversed(sources):
        yield from source


def recipe_proposals(plan: Plan, trials: Sequence[Trial], *, thorough: bool) -> Iterator[Candidate]:
    """Yields what the search would train next with the recipe's params, the most useful first."""
    from search._policy.strategy import SearchStrategy  # Imported late, because Optuna takes a second.

    goal, (ranking, confirmation) = plan.sweep.goal, plan.confirmation(trials)
    if confirmation.is_closed and not thorough:
        return iter(())
    # Until a finalist fails, the noise of the baseline's reruns must not reopen the search.
    if not confirmation.failed() and any(trial.role == "confirm" for trial in trials):
        ranking = plan.confirmation([trial for trial in trials if trial.role != "confirm"])[0]
    searched = [trial for trial in trials if trial.role != "confirm" and not trial.params]
    strategy = SearchStrategy(
        space=plan.space,
        baseline=plan.baseline.layout,
        shortlist=plan.shortlist(searched),
        cost=plan.cost(searched),
        is_in_time=plan.is_in_time,
        trials=searched,
        dismissed=[trial for trial in confirmation.dismissed() if not trial.params],
        ranking=ranking,
        goal=goal,
        seed=plan.sweep.seed,
    )
    # A stated length may leave a large batch without one whole update.
    proposed = strategy.candidates(thorough=thorough)
    whole = (x for x in proposed if x.layout.global_batch <= x.settings.length_factor * plan.schedule.images)
    return (x for x in whole if plan.is_in_time(x.layout, x.settings.length_factor))


def _tuned(plan: Plan, trials: Sequence[Trial], thorough: bool) -> Iterator[Candidate]:
    from search._policy.param_search import ParamSearch  # Imported late, because Optuna takes a second.

    ranking, confirmation = plan.confirmation(trials)
    searched = [trial for trial in trials if trial.role != "confirm"]
    if (confirmation.is_closed and not thorough) or not (listed := plan.shortlist(searched)):
        return
    cost, speed = plan.cost(searched), plan.param_speed
    yield from ParamSearch(
        params=plan.inputs.params,
        space=plan.space,
        batches=sorted({layout.global_batch for layout in listed}),
        build=partial(_built, plan, listed),
        cost=lambda x: cost(x.layout) * x.settings.length_factor * speed.least_slowdown(x.settings.params, trials),
        fastest=speed.fastest(plan.inputs.params),
        trials=searched,
        dismissed=confirmation.dismissed(),
        ranking=ranking,
        seed=plan.sweep.seed,
    ).candidates(thorough=thorough)


def _hinted(plan: Plan, listed: Sequence[Layout], hint: Hint) -> Candidate | None:
    """Returns the candidate of this sweep's space that is nearest to the hint."""
    space = plan.space
    if not listed or hint.optimizer not in space.optimizers:
        return None
    fitting = [*listed, *filter(plan.perf_model.fits, space.layouts)]
    batch = min((x.global_batch for x in fitting), key=lambda x: max(x / hint.global_batch, hint.global_batch / x))
    length = min(space.lengths, key=lambda each: abs(each - hint.length_factor))
    lr_factor = hint.learning_rate / plan.baseline.scaled_rate(hint.global_batch, 1, hint.optimizer)
    values = {
        name: param.nearest(hint.value_for(name, param.tunable.recipe_value))
        for name, param in plan.inputs.params.items()
    }
    candidate = _built(plan, listed, batch, lr_factor, hint.optimizer, length, values)
    return candidate and replace(candidate, origin="warm_start")


def _built(
    plan: Plan,
    listed: Sequence[Layout],
    batch: int,
    lr_factor: float,
    optimizer: Optimizer,
    length: float,
    values: Mapping[str, Value],
) -> Candidate | None:
    """Returns the candidate on the best layout that has room for it, or None if it cannot be trained or cannot win."""
    changed = {name: value for name, value in values.items() if value != plan.recipe_params[name]}
    settings = with_effective_params(plan.trainer, plan.space.variants(batch, optimizer, length)[0], changed)
    try:
        trainer = plan.trainer_for(params := settings.params)
    except InputError:  # Each value is valid by itself, but they do not go together.
        return None
    cost, safe = plan.cost(()), min(SAFE_MICRO_BATCH, plan.baseline.layout.micro_batch)
    speed, counts = plan.param_speed, {each.gpus for each in listed}
    work = length * speed.least_slowdown(params)
    layouts = [
        layout
        for layout in (*listed, *plan.space.layouts)
        if layout.global_batch == batch <= length * plan.schedule.images and not trainer.refusal(layout)
        if layout in listed or (layout.gpus in counts and plan.perf_model.fits(layout))
        if speed.fits(layout, params) and plan.is_in_time(layout, work)
    ]
    layout = min(layouts, key=lambda x: (x.micro_batch < safe, x not in listed, cost(x)), default=None)
    return plan.space.nearest(Candidate(layout, lr_factor, settings)) if layout else None
