"""Computes the differences between a finalist's reruns and the reference."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import fmean, geometric_mean

from search._core.trial import UNSETTLED, Trial
from search._policy.intervals import Difference, DifferenceFromOneRun
from search._policy.ranking import Ranking, Workload, has_learned, project_alone
from search._policy.verdict import USUAL_DEVIATION, Comparison


def compare(
    finalist: Trial,
    all_reruns: Sequence[Trial],
    ranking: Ranking,
    workload: Workload,
    *,
    counts_first_run: bool,
    confidence: float,
    risk: float,
    is_same_training: bool,
    seemed_cheaper: bool,
) -> Comparison | None:
    """Returns None until one of the finalist's reruns has a result.

    With `counts_first_run`, the `score_reference`'s search trial counts beside its reruns, for its scores only.
    """
    reference, scorer, stand_in, goal = ranking.reference, ranking.score_reference, ranking.stand_in, ranking.goal
    assert reference
    assert scorer
    is_profiled, has_target = reference.status == "profiled", scorer.status == "profiled"
    reruns = [t for t in all_reruns if t.status not in UNSETTLED and t.rerun_of in (scorer.id, finalist.id)]
    if not (seeds := sum(trial.rerun_of == finalist.id for trial in reruns)):
        return None
    sound = list(filter(has_learned, reruns))
    ours, theirs = ([trial for trial in sound if trial.rerun_of == side.id] for side in (finalist, scorer))

    def accuracy(read: Callable[[Trial], float | None], target: float | None) -> Difference | None:
        first, second = (_values(read, side) for side in (ours, [scorer] * counts_first_run + theirs))
        if not first or (against := target if has_target else second or None) is None:
            return None
        difference = Difference.of(first, against)
        if stand_in and len(second) == 1:  # Unlike a target, its score is partly luck.
            difference = DifferenceFromOneRun.between(first, second[0], USUAL_DEVIATION * ranking.unit)
        level = fmean(first) - difference.value
        return replace(
            difference, confidence=confidence, bounds=(-level, 1 - level) if goal.score.is_map else difference.bounds
        )

    def costs(side: Sequence[Trial], measure: str) -> list[float]:
        timed = (trial for trial in side if trial.is_timed and trial.has_code_path_of((theirs or ours)[0]))
        return [each for t in timed if (each := getattr(project_alone(t, workload, goal), measure))]

    def reference_costs(measure: str) -> list[float]:
        if not is_profiled:
            return costs(theirs, measure)
        profiled = getattr(ranking.projections.get(reference.id), measure, None)
        return [profiled] if profiled and not reference.has_disturbed_profile else []

    def saving(measure: str) -> Difference | None:
        first, second = ([-math.log(x) for x in side] for side in (costs(ours, measure), reference_costs(measure)))
        if not (first and second):
            return None
        return replace(Difference.of(first, second[0] if is_profiled else second), confidence=confidence)

    measure = "time" if goal.optimize == "map" else goal.optimize
    level, times, limit = ranking.level, costs(ours, "time"), goal.max_train_time
    spare = Difference.of([-math.log(each) for each in times], -math.log(limit)) if limit and times else None
    gain_of_fallback = ranking.gain_of(fallback) if (fallback := ranking.fallback) else 1
    retimed = costs(theirs, measure) if stand_in and fallback is stand_in else []
    if retimed and (profiled := reference_costs(measure)):
        gain_of_fallback = profiled[0] / geometric_mean(retimed)
    return Comparison(
        reference=reference,
        fallback=fallback,
        gain_of_fallback=gain_of_fallback,
        finalist=finalist,
        goal=goal,
        allowed_drop=ranking.allowed_drop,
        unit=ranking.unit,
        floor=ranking.floor,
        seeds=seeds,
        risk=risk,
        is_same_training=is_same_training,
        broken=tuple(trial for trial in reruns if not has_learned(trial)),
        seemed_cheaper=seemed_cheaper,
        score=fmean(map(goal.score, ours)) if ours else None,
        # One rerun against one run shows nothing of how much seeds differ.
        searched_score=goal.score(finalist) if stand_in and len(ours) == 1 else None,
        reference_score=level if has_target else _expected_score(scorer, reruns, ranking, counts_first_run),
        reference_cost=geometric_mean(known) if (known := reference_costs(measure)) else None,
        log_speedup=saving("time"),
        log_gain=saving(measure),
        log_spare_time=spare and replace(spare, confidence=confidence),
        is_reference_late=ranking.is_late(reference),
        metric_delta=accuracy(goal.score.measured, level),
        map50_delta=accuracy(lambda trial: trial.map50, level if goal.metric == "map50" else reference.map50),
        test_map50_delta=accuracy(lambda trial: trial.test_map50, None),
    )


def _expected_score(reference: Trial, reruns: Sequence[Trial], ranking: Ranking, counts_first_run: bool) -> float:
    """Returns the mean score of the reference's runs.

    If a rerun diverged or learned nothing, it counts as the floor, and the reference's search trial always counts too.

    A rerun that ran out of memory says nothing about mAP, since the same layout has fitted before.
    """
    own = [trial for trial in reruns if trial.rerun_of == reference.id and trial.status != "oom"]
    if counts_first_run or not (own and all(map(has_learned, own))):
        own.append(reference)
    return fmean(ranking.goal.score(trial) if has_learned(trial) else ranking.floor for trial in own)


def _values(read: Callable[[Trial], float | None], trials: Sequence[Trial]) -> list[float]:
    return [value for value in map(read, trials) if value is not None]
