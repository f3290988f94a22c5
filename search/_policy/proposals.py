"""Asks Optuna for the next candidate. This is Optuna's one home.

The study is rebuilt from the trials for every proposal, because what counts as good enough changes
when the baseline ends. So the record is the only state.
"""

import heapq
import math
import random
from collections.abc import Sequence

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from search._policy.ranking import Ranking, objective, shortfall
from search._policy.space import Candidate, Space
from search._sweep_file import Goal
from search._trial import Trial
from trainers._contract import Layout

# Optuna's default of 10 would make most sweeps a random search.
_RANDOM_TRIALS = 4
# A batch is not tried again above this share of a rate at which it diverged.
_BACK_OFF = 0.7
# How many trials the sampler hears of.
_BEST, _LATEST = 20, 80

optuna.logging.set_verbosity(optuna.logging.ERROR)


def propose(
    space: Space, trials: Sequence[Trial], ranking: Ranking, goal: Goal, seed: int, explore: bool
) -> Candidate | None:
    """With `explore`, a layout that has not been tried comes first. None if nothing is left to try."""
    low, high = space.lr_factor.low, space.lr_factor.high
    ceilings = _open_layouts(space, trials)
    layouts = {_name(layout): layout for layout in sorted(ceilings)}
    if not layouts:
        return None
    # The sampler's random state is not in the study: with one seed, every rebuild would draw the same.
    seed = hash((seed, len(trials))) % 2**32
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=seed))
    choices = CategoricalDistribution(list(layouts))
    telling = [trial for trial in trials if trial.layout in ceilings and trial.status not in ("failed", "interrupted")]
    for trial in _most_telling(telling, ranking, goal):
        # A control may lie outside the searched range, and Optuna would refuse it.
        factors = FloatDistribution(min(low, trial.lr_factor), max(high, trial.lr_factor), log=True)
        study.add_trial(_observation(trial, {"layout": choices, "lr_factor": factors}, ranking, goal))
    if explore and (untried := sorted(set(ceilings) - {trial.layout for trial in trials})):
        study.enqueue_trial({"layout": _name(random.Random(seed).choice(untried))})
    asked = study.ask()
    layout = layouts[asked.suggest_categorical("layout", list(layouts))]
    factor = asked.suggest_float("lr_factor", low, ceilings[layout], log=True)
    return Candidate(layout, min(max(float(f"{factor:.3g}"), low), ceilings[layout]))


def _open_layouts(space: Space, trials: Sequence[Trial]) -> dict[Layout, float]:
    """The layouts that the outcomes so far leave open, each with its highest `lr_factor`."""
    low, high = space.lr_factor.low, space.lr_factor.high
    # Running out of memory at a size that another trial got through was a neighbour's doing.
    fitted = max((trial.layout.micro_batch for trial in trials if trial.status == "finished"), default=0)
    failed = (trial.layout.micro_batch for trial in trials if trial.status == "oom")
    too_large = min((size for size in failed if size > fitted), default=math.inf)
    exhausted = {trial.layout for trial in trials if low == trial.lr_factor == high}
    ceilings: dict[int, float] = {}
    for trial in trials:
        if trial.status == "diverged":
            ceilings[trial.global_batch] = min(ceilings.get(trial.global_batch, high), _BACK_OFF * trial.lr_factor)
    return {
        layout: ceilings.get(layout.global_batch, high)
        for layout in space.layouts
        if layout.micro_batch < too_large and layout not in exhausted and ceilings.get(layout.global_batch, high) >= low
    }


def _observation(trial: Trial, distributions: dict[str, BaseDistribution], ranking: Ranking, goal: Goal) -> FrozenTrial:
    params = {"layout": _name(trial.layout), "lr_factor": trial.lr_factor}
    if trial.status == "running":  # TPE then keeps away from it.
        return create_trial(state=TrialState.RUNNING, params=params, distributions=distributions)
    violation, value = _standing(trial, ranking, goal)
    return create_trial(params=params, distributions=distributions, value=value, constraints={"map50": violation})


def _standing(trial: Trial, ranking: Ranking, goal: Goal) -> tuple[float, float]:
    """TPE ranks infeasible trials by their violation: near misses, then pruned trials, then diverged ones."""
    value = objective(trial, ranking.projections, goal)
    penalty = {"finished": 0, "pruned": 2}.get(trial.status, 4)
    return max(0, penalty + shortfall(trial, ranking.standard, goal)), math.inf if value is None else value


def _most_telling(trials: list[Trial], ranking: Ranking, goal: Goal) -> list[Trial]:
    """The best and the latest, so that a proposal costs no more as a sweep grows."""
    earlier, latest = trials[:-_LATEST], trials[-_LATEST:]
    best = {trial.id for trial in heapq.nsmallest(_BEST, earlier, key=lambda trial: _standing(trial, ranking, goal))}
    return [trial for trial in earlier if trial.id in best] + latest


def _name(layout: Layout) -> str:
    return f"{layout.gpus}/{layout.global_batch}/{layout.subdivisions}"
