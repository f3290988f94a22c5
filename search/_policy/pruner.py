"""Stops trials early by ASHA's rule (Li et al., 2020), with rungs counted in images."""

import math
from collections.abc import Sequence
from dataclasses import replace

from search._core.metric import Metric
from search._core.trial import Trial
from search._policy.ranking import LEAST_MAP50
from trainers._api.params import Params
from trainers._api.schedule import Schedule

_REDUCTION = 2
# mAP swings until the learning rate decays, so a trial that trails its peers by this fraction often catches up.
_TOLERATED_LAG = 0.2
_MAP50 = Metric()


def rungs(schedule: Schedule) -> tuple[int, ...]:
    """Returns the image counts at a quarter and at half of the trial, leaving out any within the warm-up."""
    points = (schedule.images // _REDUCTION**level for level in (2, 1))
    return tuple(point for point in points if point > schedule.warmup)


def reason_to_prune(
    trial: Trial, trials: Sequence[Trial], rung: int, tolerance: float, *, settled: bool = True, metric: Metric = _MAP50
) -> str | None:
    """Returns why the trial should be pruned at `rung`, or None if it should continue.

    As in ASHA, a trial continues if it is in the better half of those that have reached the rung. The rule is milder
    than the paper's, since the winner is the fastest trial that is accurate enough, not the most accurate. Controls and
    the user's own trials are never pruned. Only trials with the same global batch, optimizer, length and warm-up are
    compared, because large batches and long warm-ups start slowly. A trial that is close behind the better half or the
    baseline continues. Until its batch-norm statistics have `settled`, a trial is pruned only if it also trails the
    peers that have made no more forward passes than it has.
    """

    def score_of(other: Trial) -> float | None:
        return metric.at(each) if (each := other.evaluation_for(rung)) else None

    def cutoff_among(others: Sequence[Trial]) -> float:
        scores = sorted((score for score in map(score_of, others) if score is not None), reverse=True)
        return scores[math.ceil(len(scores) / _REDUCTION) - 1]

    mine = score_of(trial)
    if trial.role != "search" or trial.origin == "add" or mine is None:
        return None
    alike = replace(trial.settings, params=Params())
    peers = [
        t for t in trials if t.global_batch == trial.global_batch and replace(t.settings, params=Params()) == alike
    ]
    cutoff = cutoff_among(peers)
    if not settled:
        cutoff = min(cutoff, cutoff_among([other for other in peers if other.subdivisions <= trial.subdivisions]))
    baseline = next((score_of(other) for other in trials if other.role == "baseline"), None)
    # Being close to the baseline does not save a trial if the baseline itself has learned nothing.
    least = LEAST_MAP50 if metric.is_map else -math.inf
    bar = min(cutoff, baseline) if baseline is not None and baseline >= least else cutoff
    if bar < least or mine >= bar - max(tolerance, _TOLERATED_LAG * abs(bar)):
        return None
    others = f"half of the trials with its batch size had {metric.text(cutoff)} or {metric.comparatives[0]}"
    return f"{metric.label} was {metric.text(mine)} after {rung:,} images, when {others}"
