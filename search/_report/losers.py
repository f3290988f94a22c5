"""Says in a few words what kept a trial from being the best."""

from search._core.formatting import last_line
from search._core.metric import any_number
from search._core.trial import MEMORY_SHARE, Trial
from search._policy.ranking import objective
from search._report.view import View

_ROUNDING = 5e-10


def why_not(view: View, trial: Trial) -> str | None:
    """Says why the trial is not the best. Its reruns count before its single run in the search.

    Returns None for the best, for a running trial, and for a rerun, which does not compete.
    """
    if trial is view.best or trial.rerun_of or trial.status == "running":
        return None
    if trial.status not in ("finished", "profiled"):
        return last_line(trial.reason)
    if view.ranking.is_late(trial):
        return "over max_train_time"
    return lost_in_reruns(view, trial) or _beaten_reference(view, trial) or _lost_in_search(view, trial)


def lost_in_reruns(view: View, trial: Trial) -> str | None:
    """Names the condition that the trial's reruns did not meet, if it was a finalist that lost in them."""
    if trial is view.best or not (comparison := view.comparison(trial)):
        return None
    if broken := view.broken(trial.id):
        return f"a rerun {rerun_failure(broken[0])}"
    delta, gain = comparison["metric_delta"], comparison["gain"]
    if delta is None:
        return "not confirmed by reruns"
    score = view.goal.score
    delta *= score.sign
    # A finalist that was likely has lost to a better one, and not in its own reruns.
    too_near = None if comparison.get("likely", True) else f"{score.word} too near the limit in reruns"
    if view.goal.optimize == "map":
        return f"{score.word} no {score.comparatives[0]} in reruns" if delta <= 0 else too_near
    if (short := -delta - view.ranking.allowed_drop) > _ROUNDING * view.ranking.unit:
        return f"{_gap(view, short)} {_short(view)} in reruns"
    if gain is None:
        return "not timed in reruns"
    return f"no less {view.cost[1]} in reruns" if gain <= 1 else too_near


def rerun_failure(rerun: Trial) -> str:
    """Says what happened to a rerun that gave no usable score."""
    return {"finished": "learned nothing", "oom": "ran out of memory"}.get(rerun.status, rerun.status)


def _beaten_reference(view: View, trial: Trial) -> str | None:
    """Says how the winner's reruns beat this trial's, if this trial is the reference."""
    if not view.verdict or trial.id != view.verdict["baseline"] or view.best is not view.subject:
        return None
    if broken := [rerun for rerun in view.broken(trial.id) if rerun.status != "oom"]:
        return f"a rerun {rerun_failure(broken[0])}"
    if view.verdict["metric_delta"] is None or view.verdict["gain"] is None:
        return "no reruns to compare"
    if view.goal.optimize == "map":
        return f"{_worse(view, view.goal.score.sign * view.verdict['metric_delta'])} in reruns"
    return f"{view.verdict['gain']:.2f}× the {view.cost[1]} in reruns"


def _lost_in_search(view: View, trial: Trial) -> str | None:
    if not view.qualifies(trial) and not (view.goal.optimize == "map" and view.best):
        return f"{_gap(view, view.ranking.shortfall(trial))} {_short(view)}"
    if trial.exceeds_memory_limit:
        return f"over {MEMORY_SHARE:.0%} of the GPU"
    if view.best is None:
        return None
    ours, theirs = (objective(each, view.projections, view.goal) for each in (trial, view.best))
    score = view.goal.score
    if view.goal.optimize == "map":
        ours, theirs = (
            None if (x := view.mean_score(each)) is None else -score.sign * x for each in (trial, view.best)
        )
    if view.goal.optimize == "map" and view.goal.limit:
        ours, theirs = (-view.goal.limit if each is None else each for each in (ours, theirs))
        return _worse(view, ours - theirs) if ours > theirs else "not confirmed by reruns"
    if ours is None or theirs is None:
        return "not timed"
    if view.goal.optimize != "map" and ours > theirs:
        return f"{_more(ours / theirs)} {view.cost[1]}"
    gap = ours - theirs if view.goal.optimize == "map" else score(view.best) - score(trial)
    if ours < theirs or (gap < 0 and view.best is not view.baseline):
        return "not confirmed by reruns"
    return _worse(view, gap) if gap > 0 else "a tie"


def _more(ratio: float) -> str:
    if ratio >= 2:
        return f"{ratio:.2f}× the"
    return f"{ratio - 1:.0%} more" if ratio >= 1.01 else "under 1% more"


def _gap(view: View, gap: float) -> str:
    """Names the metric and a gap in it, which never reads as zero."""
    if not (score := view.goal.score).is_map:
        return f"{score.word} {any_number(gap, 3)}"
    return f"mAP {gap:.3f}" if gap >= 0.0005 else "mAP under 0.001"


def _worse(view: View, gap: float) -> str:
    return f"{_gap(view, gap)} {view.goal.score.comparatives[1]}"


def _short(view: View) -> str:
    return "below the limit" if view.goal.score.sign > 0 else "above the limit"
