"""Words one line on how far a sweep has come, and one on the best trial so far. Both read every trial."""

from collections.abc import Sequence

from search._core.config import Goal
from search._core.formatting import cost_of, counted, rough_duration
from search._core.trial import Trial
from search._policy.duration import has_ended
from search._policy.ranking import Ranking, objective
from search._report.headline import score_of


def progress_line(trials: Sequence[Trial], budget_trials: int, seconds_left: float | None) -> str:
    searched, reruns = ([t for t in trials if (t.role == "confirm") == wanted] for wanted in (False, True))
    text = f"{sum(map(has_ended, searched)):,} of {max(budget_trials, len(searched)):,} trials"
    text += f" and {counted(sum(map(has_ended, reruns)), 'rerun')} ended" if reruns else " ended"
    return f"{text}, a predicted {rough_duration(seconds_left)} left" if seconds_left else text


def best_line(trials: Sequence[Trial], ranking: Ranking, goal: Goal) -> str | None:
    """Returns None once a rerun has ended, since the search's single runs may then be outdated."""
    best, reference = ranking.best, ranking.reference
    if best is None or reference is None or best.status == "profiled":
        return None
    if any(trial.role == "confirm" and has_ended(trial) for trial in trials):
        return None
    text = f"best so far {best.id}, {score_of(best, goal)}"
    if best.role == "baseline":
        return f"{text}, the baseline"
    if any(trial.role == "baseline" and not has_ended(trial) for trial in trials):
        return f"{text}, with the baseline still to finish"
    if reference.has_disturbed_profile:
        return text
    ours, theirs = (objective(trial, ranking.projections, goal) for trial in (best, reference))
    if goal.optimize == "map" or reference.role != "baseline" or not ours or not theirs:
        return text
    return f"{text}, a predicted {ours / theirs:.0%} of the baseline's {cost_of(goal.optimize, best.device)[1]}"
