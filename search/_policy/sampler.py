"""Proposes the next learning rate and warm-up for one layout.

The study is rebuilt from the trials for every proposal, so the sweep's database holds all the state.
"""

import heapq
import math
from collections.abc import Callable, Iterator, Sequence

import optuna
from optuna.distributions import FloatDistribution
from optuna.trial import TrialState, create_trial

from search._core.config import Range
from search._core.trial import Trial
from search._policy.ranking import Ranking
from search._policy.space import LITTLE_CLIPPING, NEAR, Candidate, Space
from trainers._api.messages import Layout
from trainers._api.settings import Optimizer, Settings

# After a divergence, that batch size is tried only up to this fraction of the learning rate that diverged.
_BACK_OFF = 0.7
# With a start that survives, a large batch lacks updates rather than stability, so its second try is a higher rate.
_ABOVE_THE_RULE = 1.5
_LEAST_GAP = 0.01
_ASKS = 8
# The sampler is given the `_LATEST` most recent trials, and the `_BEST` best of the older ones.
_BEST, _LATEST = 20, 80

_Score = Callable[[Trial], float]

optuna.logging.set_verbosity(optuna.logging.ERROR)


def propose(
    space: Space,
    layout: Layout,
    trials: Sequence[Trial],
    ranking: Ranking,
    seed: int,
    *,
    closely: bool,
    optimizer: Optimizer = "recipe",
    length: float = 1,
) -> Candidate | None:
    """Returns the next candidate for `layout` with this optimizer and length, or None if nothing is left to try.

    Unless `closely` is set, it skips learning rates that are near a tried one or beyond one that did clearly worse.
    """
    goal, variants = ranking.goal, space.variants(layout.global_batch, optimizer, length)

    def score(trial: Trial) -> float:
        """Ranks finished trials above pruned ones and those above the rest, each by the goal's metric."""
        return ranking.scaled(goal.score(trial)) - {"finished": 0, "pruned": 1}.get(trial.status, 2)

    is_linear = variants[0].warmup_updates is not None
    # The linear control starts as the recipe does, so its fate says nothing about trials with a linear warm-up.
    related = [
        trial
        for trial in trials
        if trial.global_batch == layout.global_batch and trial.optimizer == optimizer
        if trial.status not in ("failed", "oom", "profiled") and (trial.warmup_updates is not None) == is_linear
    ]
    batch = [trial for trial in related if trial.length_factor == length]
    other_lengths = (trial for trial in related if trial.length_factor != length and trial.status == "finished")
    known = [trial.lr_factor for trial in heapq.nlargest(1, other_lengths, key=score)]
    enough, least_gap = ranking.scaled(ranking.needed()), max(_LEAST_GAP, ranking.tolerance / ranking.unit)
    rates = space.rates_for(layout.global_batch, optimizer)
    if closely:  # Try the warm-up with the fewest trials first.
        variants.sort(key=lambda each: sum(trial.warmup_factor == each.warmup_factor for trial in batch))
    for settings in variants:
        warmup = settings.warmup_factor
        peers = [trial for trial in batch if trial.warmup_factor == warmup]
        # The GPU count does not change what is learned, so a rate that fell short on another count is not tried again.
        # One that did well is, because a winner needs a trial on its own layout.
        alike = (trial for trial in peers if trial.layout.micro_batch == layout.micro_batch)
        same = {trial.lr_factor for trial in alike if trial.layout == layout or score(trial) < enough}
        own = {trial.lr_factor for trial in peers if trial.layout == layout}
        low, high = _window(rates, batch, score, warmup, math.inf if closely else least_gap)
        if low > high:
            continue
        taken = own if low == high else same
        starts = [min(max(factor, low), high) for factor in (*known, *_starts(space, layout, settings, batch))]
        asked = _asked(starts, peers, score, low, high, hash((seed, layout.global_batch, len(batch))) % 2**32)
        for number, factor in enumerate(asked):
            candidate = space.nearest(Candidate(layout, factor, settings))
            if candidate is None or not low <= candidate.lr_factor <= high:
                continue
            gap = 1 if closely and number >= len(starts) else NEAR
            if all(max(tried, candidate.lr_factor) > gap * min(tried, candidate.lr_factor) for tried in taken):
                return candidate
    return None


def _starts(space: Space, layout: Layout, settings: Settings, trials: Sequence[Trial]) -> list[float]:
    """Returns the first `lr_factor`s to try. `trials` are those with this batch size.

    The recipe's optimizer tries the square-root, linear and unscaled rules, and with a linear warm-up the linear rule
    and a higher rate first. Another optimizer tries its own rule, and then half and twice that.

    With gradient clipping, the step does not grow with the batch, so the learning rate itself must. Those larger rates
    come first, unless a trial has shown that clipping has little effect.
    """
    if settings.optimizer != "recipe":
        return [1, 0.5, 2]
    times = layout.global_batch / space.recipe_batch
    powers = (0.5, 1, 0) if settings.warmup_updates is None else (space.exponent, space.exponent / 2, 0)
    usual = [times ** (power - space.exponent) for power in powers]
    if settings.warmup_updates is not None:
        usual.insert(1, _ABOVE_THE_RULE)
    if not space.clipped or any((trial.clip_factor or 0) >= LITTLE_CLIPPING for trial in trials):
        return usual
    return [times**0.5, times, 1, *usual]


def _window(rates: Range, batch: Sequence[Trial], score: _Score, warmup: float, gap: float) -> tuple[float, float]:
    """Returns the lowest and the highest `lr_factor` that are still worth trying.

    The range lies below every rate that diverged with at least this warm-up, and between the nearest rates that scored
    more than `gap` below the best.
    """
    low, high = rates.low, rates.high
    for trial in batch:
        if trial.status == "diverged" and trial.warmup_factor >= warmup:
            high = min(high, _BACK_OFF * trial.lr_factor)
    ended = [trial for trial in batch if trial.warmup_factor == warmup and trial.status in ("finished", "pruned")]
    best = max(ended, key=score, default=None)
    for trial in ended:
        if best and score(trial) < score(best) - gap and trial.layout.micro_batch == best.layout.micro_batch:
            if trial.lr_factor > best.lr_factor:
                high = min(high, trial.lr_factor)
            else:
                low = max(low, trial.lr_factor)
    return low, high


def _asked(
    starts: Sequence[float], peers: Sequence[Trial], score: _Score, low: float, high: float, seed: int
) -> Iterator[float]:
    """Yields the `starts`, and then suggestions from Optuna's TPE sampler, given the trials so far."""
    yield from starts
    if low == high:
        return
    # The seed must differ between proposals, or every rebuilt study would draw the same values.
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(n_startup_trials=2, seed=seed))
    for trial in [*heapq.nlargest(_BEST, peers[:-_LATEST], key=score), *peers[-_LATEST:]]:
        # Optuna refuses a trial outside its distribution, so widen the range to include it.
        span = FloatDistribution(min(low, trial.lr_factor), max(high, trial.lr_factor), log=True)
        # TPE avoids the rates of the trials that are still running.
        state, value = (TrialState.RUNNING, None) if trial.status == "running" else (TrialState.COMPLETE, score(trial))
        params = {"lr_factor": trial.lr_factor}
        study.add_trial(create_trial(state=state, value=value, params=params, distributions={"lr_factor": span}))
    for _ in range(_ASKS):
        yield study.ask().suggest_float("lr_factor", low, high, log=True)
