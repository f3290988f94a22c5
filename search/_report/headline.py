"""Words the first sentence of a finished sweep's verdict.

It needs no `Plan`, so that the HTML report can build the same sentence from a sweep's folder alone.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from search._core.config import Goal
from search._core.formatting import cost_of, some_of
from search._core.trial import Trial
from search._policy.ranking import LEAST_MAP50, Ranking, objective, timed_apart
from trainers._api.messages import Device

FAILURES = {
    "finished": f"stayed below mAP@0.5 {LEAST_MAP50}",
    "oom": "ran out of memory",
    "diverged": "diverged",
    "failed": "crashed",
}
"""What happened to a trial that gave no usable score, by its status."""


def headline(
    trials: Sequence[Trial],
    ranking: Ranking,
    goal: Goal,
    device: Device,
    *,
    verdict: Mapping[str, Any] | None,
    unsettled: str | None,
) -> str:
    """Says who won, or why nobody did.

    `trials` include the reruns, `ranking.best` is the winner, and `verdict` is as in result.json. `unsettled` is
    `SweepSummary.unsettled`.
    """
    best, reference, measure = ranking.best, ranking.reference, measure_name(goal, device)
    if unsettled:
        return unsettled
    if reference is None and not any(trial.status == "finished" for trial in trials):
        outcomes = sorted({FAILURES.get(trial.status, trial.status) for trial in trials})
        return f"No winner: no trial finished (they {' or '.join(outcomes)})."
    if reference is None:
        return f"No winner: no finished trial reached mAP@0.5 {LEAST_MAP50}."
    if best is None and goal.max_train_time:
        return "No winner: no trial both ends within goal.max_train_time and is accurate enough."
    if best is None:
        return f"No winner: {goal.optimize} could not be measured for any trial that was accurate enough."
    if verdict:
        return _after_reruns(verdict, reference)
    if len(trials) == 1:
        return "The baseline stands, but nothing was compared with it."
    if best.role == "baseline":
        if names := incomparable(trials, goal):
            return f"The baseline wins, but this settles little: the timings of {some_of(names)} could not be compared."
        better = "was more accurate" if goal.score.is_map else f"had a better {goal.score.label}"
        rival = better if goal.optimize == "map" else f"of like accuracy needs less {measure}"
        rival = f"that met goal.target needs less {measure}" if goal.target and goal.optimize != "map" else rival
        return f"The baseline wins: no finished trial {rival}."
    if reference.role != "baseline":
        return f"{best.id} wins with {score_of(best, goal)}."
    accuracy = score_of(best, goal)
    if best is not ranking.stand_in:
        accuracy += f" against {scorer_name(ranking)}'s {goal.score.text(ranking.level)}"
    ours, theirs = (objective(trial, ranking.projections, goal) for trial in (best, reference))
    if goal.optimize == "map" or not ours or not theirs or reference.has_disturbed_profile:
        return f"{best.id} wins with {accuracy}."
    return f"{best.id} wins: a predicted {ours / theirs:.0%} of the baseline's {measure}, with {accuracy}."


def incomparable(trials: Sequence[Trial], goal: Goal) -> list[str]:
    """Returns the ids of the trials that the goal cannot rank, because they were timed on another code path."""
    return [] if goal.optimize == "map" else timed_apart(trials)


def score_of(trial: Trial, goal: Goal) -> str:
    return f"{goal.score.label} {goal.score.text(goal.score(trial))}"


def measure_name(goal: Goal, device: Device) -> str:
    return "map" if goal.optimize == "map" else cost_of(goal.optimize, device)[1]


def reference_name(reference: Trial) -> str:
    return "the baseline" if reference.role == "baseline" else reference.id


def scorer_name(ranking: Ranking) -> str:
    """Names what the score that a winner needs comes from."""
    return ranking.stand_in.id if ranking.stand_in else "the target" if ranking.goal.target else "the baseline"


def _after_reruns(verdict: Mapping[str, Any], reference: Trial) -> str:
    finalist = verdict["finalist"]
    name = reference_name(reference) if verdict["winner"] == reference.id else verdict["winner"]
    if verdict["status"] == "confirmed":
        return f"Confirmed: {finalist} wins."
    if verdict["winner"] == finalist:
        return f"Inconclusive: {finalist} is the likeliest winner."
    if verdict["status"] == "refuted":
        return f"{name.replace('the ', 'The ')} wins over its best challenger, {finalist}."
    return f"Inconclusive: {name} is the likeliest winner, over its best challenger, {finalist}."
