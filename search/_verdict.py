"""Says in words what a ranking means."""

from collections.abc import Sequence

from search._hardware import count_ranks
from search._plan import Plan
from search._policy.ranking import LEAST_MAP50, Ranking, objective, on_one_path
from search._trial import Trial
from search._units import some_of

_OUTCOMES = {
    "finished": f"stayed below mAP@0.5 {LEAST_MAP50}",
    "oom": "ran out of memory",
    "diverged": "diverged",
    "failed": "crashed",
}


def explain(plan: Plan, trials: Sequence[Trial], ranking: Ranking) -> str:
    """Who won and why, or why nobody did."""
    goal, best, standard = plan.sweep.goal, ranking.best, ranking.standard
    if not any(trial.status == "finished" for trial in trials):
        outcomes = sorted({_OUTCOMES.get(trial.status, trial.status) for trial in trials})
        return f"No winner: no trial finished (they {' or '.join(outcomes)})."
    if standard is None:
        return (
            f"No winner: no finished trial reached mAP@0.5 {LEAST_MAP50}. "
            "Train on more images, start from pretrained weights, or check the labels."
        )
    if best is None:
        return f"No winner: {goal.optimize} could not be measured for any trial that was accurate enough."
    measure = _measure(plan)
    if best.role == "baseline":
        rival = "was more accurate" if goal.optimize == "map" else f"of like accuracy needs less {measure}"
        if goal.optimize != "map" and (apart := _timed_apart(trials)):
            return f"The baseline wins, but this settles little: the timings of {some_of(apart)} could not be compared."
        crashed = any(trial.status == "failed" for trial in trials)
        advice = "Some trials crashed, so this settles little." if crashed else "Keep the recipe as it is."
        return f"The baseline wins: no finished trial {rival}. {advice}"
    if standard.role != "baseline":
        baseline = next(trial for trial in trials if trial.role == "baseline")
        return (
            f"{best.id} wins with mAP@0.5 {best.map50:.3f}. The baseline {_OUTCOMES[baseline.status]}, "
            f"so the best mAP found ({standard.id}, {standard.map50:.3f}) is the standard."
        )
    accuracy = f"mAP@0.5 {best.map50:.3f} against the baseline's {standard.map50:.3f}"
    ours, theirs = (objective(trial, ranking.projections, goal) for trial in (best, standard))
    if goal.optimize == "map" or not ours or not theirs:
        return f"{best.id} wins with {accuracy}."
    return f"{best.id} wins: a predicted {ours / theirs:.0%} of the baseline's {measure}, with {accuracy}."


def caveats(plan: Plan, trials: Sequence[Trial], cut_short: str | None) -> list[str]:
    """What the verdict does not show."""
    notes = [f"Only {len(trials)} of {plan.sweep.budget.trials} trials ran: {cut_short}."] if cut_short else []
    roles = {trial.role for trial in trials}
    unfit = [trial.id for trial in trials if trial.status == "interrupted" and trial.gpus > plan.capacity]
    unfit += [role for role, control in plan.controls if role not in roles and control.layout.gpus > plan.capacity]
    if unfit:
        room = count_ranks(plan.capacity, plan.hardware.device)
        notes.append(f"These need more than the {room} that were left, and wait for a later run: {', '.join(unfit)}.")
    if crashed := [trial for trial in trials if trial.status == "failed"]:
        names = ", ".join(f"{trial.id} on {count_ranks(trial.gpus, trial.device)}" for trial in crashed)
        notes.append(f"These crashed and were not compared; result.json says why: {names}.")
    if apart := _timed_apart(trials):
        notes.append(
            f"These ran other code or had another cache than {on_one_path(trials)[0].id}, "
            f"so their timings were left out; see fallbacks in result.json: {some_of(apart)}."
        )
    notes.append("Each trial ran once, so small differences may be noise.")
    if plan.schedule.images != plan.workload.images:
        notes.append(
            f"Trials and best.weights trained on {plan.schedule.images:,} images; "
            f"best.cfg has the recipe's {plan.workload.images:,}."
        )
    if plan.hardware.device == "cpu":
        notes.append("The ranks were CPU processes: their timings say nothing about GPUs.")
    notes.append("Speed and memory are this trainer's. They were not measured in Darknet.")
    return notes


def _timed_apart(trials: Sequence[Trial]) -> list[str]:
    ranked = {trial.id for trial in on_one_path(trials)}
    return [trial.id for trial in trials if trial.is_timed and trial.id not in ranked]


def _measure(plan: Plan) -> str:
    optimize = plan.sweep.goal.optimize
    if optimize == "gpu_hours":
        return "GPU time" if plan.hardware.device == "cuda" else "CPU-rank time"
    return optimize
