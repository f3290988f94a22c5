"""Words what the terminal and the report open with: who won, what changed, the gain, how sure it is, and what next."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from search._core.formatting import COSTS, counted, duration, outcome, rounded, ultralytics_terms
from search._core.metric import any_change
from search._core.published import params_of
from search._core.setting_names import changed_settings, param_value, setting_title, setting_value
from search._core.trial import Trial
from search._policy.time_left import planned_images
from search._policy.verdict import LEAST_GAIN_OVER_PROFILE
from search._report.headline import headline, reference_name, scorer_name
from search._report.losers import rerun_failure
from search._report.view import View

_FROM_SINGLE_RUNS = "These figures are from single runs, so small differences may be noise."


class Figure(NamedTuple):
    title: str
    value: str
    note: str


@dataclass(frozen=True, kw_only=True)
class Brief:
    headline: str
    comparison: str | None
    """Names the two trials that `changes` and `figures` compare. The first need not be the winner."""
    changes: list[str]
    figures: list[Figure]
    sureness: str | None
    remarks: list[str]
    next_step: str | None
    """The sentence that introduces the command which trains the winner."""
    trials: list[Trial]
    """The controls, the winner, and every trial that the verdict is about."""
    outcomes: str


def brief_of(view: View) -> Brief:
    title, verdict = _headline(view), view.verdict
    reason = (view.state.get("reason") or "").removeprefix(title).lstrip()
    remarks = view.state.get("remarks", [reason]) if view.finished else [reason]
    subject, reference = view.subject, view.compared_with
    comparison, changes, figures = None, [], []
    if subject and reference and subject is not reference:
        comparison = f"{subject.id} against {reference_name(reference)}"
        changes = list(_changes(view, reference, subject)) or ["the same settings"]
    if subject:
        figures = _rerun_figures(view, verdict) if verdict else _single_run_figures(view, subject)
    return Brief(
        headline=title,
        comparison=comparison,
        changes=changes,
        figures=figures,
        sureness=_sureness(view, verdict) if verdict else _FROM_SINGLE_RUNS if figures else None,
        remarks=list(filter(None, remarks)),
        next_step=_next_step(view, view.best) if view.finished and view.best else None,
        trials=_discussed(view, " ".join([title, *remarks])),
        outcomes=_outcomes(view),
    )


def _headline(view: View) -> str:
    if view.finished:
        ranking, unsettled = replace(view.ranking, best=view.best), view.state.get("unsettled")
        return headline(view.all_trials, ranking, view.goal, view.device, verdict=view.verdict, unsettled=unsettled)
    reruns = f" and {counted(count, 'rerun')}" if (count := _ended(view.reruns)) else ""
    most = view.state["sweep"]["budget"]["trials"]
    title = f"No verdict yet: {_ended(view.trials):,} of up to {most:,} trials{reruns} have ended."
    return title + (f" {view.best.id} is the best so far." if view.best else "")


def _ended(trials: list[Trial]) -> int:
    return sum(trial.status not in ("running", "interrupted") for trial in trials)


def _outcomes(view: View) -> str:
    counts = Counter(outcome(trial) for trial in view.trials)
    text = ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
    return text + (f", and {counted(len(view.reruns), 'rerun')}" if view.reruns else "")


def _discussed(view: View, text: str) -> list[Trial]:
    """If no challenger is among them, the most accurate one is added, to show why the baseline stands."""
    named = set(re.findall(r"\bt\d{3,}\b", text))
    named |= {each["finalist"] for each in view.verdict["finalists"]} if view.verdict else set()
    named |= {trial.id for trial in (*view.featured, view.ranking.reference, view.ranking.stand_in) if trial}
    searched = [trial for trial in view.trials if trial.role == "search" and trial.status == "finished"]
    if searched and named.isdisjoint(trial.id for trial in searched):
        named.add(max(searched, key=view.goal.score).id)
    return [trial for trial in view.trials if trial.id in named]


def _changes(view: View, before: Trial, after: Trial) -> Iterator[str]:
    names = [name for name in changed_settings([before, after]) if name != "warmup_factor" or not after.warmup_updates]

    def values(trial: Trial) -> dict[str, str]:
        settings = {name: setting_value(name, getattr(trial, name)) for name in names}
        settings |= {"optimizer": view.optimizer_name(trial.optimizer)}
        return {
            view.ranks_title: str(trial.gpus),
            "global batch": str(trial.global_batch),
            "subdivisions": str(trial.subdivisions),
            "learning rate": f"{trial.learning_rate:.3g}",
            **{setting_title(name): value for name, value in settings.items() if value != "None"},
            **{name: param_value(value) for name, value in params_of(trial, view.state).items()},
        }

    old = values(before)
    for name, value in values(after).items():
        if old.get(name) != value:
            yield f"{name} {old[name]} → {value}" if name in old else f"{name} {value}"
    was, now = ultralytics_terms(before), ultralytics_terms(after)
    if terms := [f"{key} {was[key]} → {value}" for key, value in now.items() if was.get(key, value) != value]:
        yield f"in Ultralytics' terms {', '.join(terms)}"


def _rerun_figures(view: View, verdict: dict[str, Any]) -> list[Figure]:
    """Returns the finalist's figures against the reference, or else how one of its reruns failed."""
    pair = view.trial(verdict["finalist"]), view.trial(verdict["baseline"])
    if broken := view.broken(pair[0].id):
        return [_failure(broken[0])]
    figures = list(map(_failure, view.broken((view.ranking.stand_in or pair[1]).id)[:1]))
    score, (cost, cost_name) = view.goal.score, view.cost

    def add(key: str, title: str, show: Callable[[float], str], sides: str | None = None) -> None:
        if (value := verdict[key]) is not None:
            note = "too few reruns for an interval"
            if interval := verdict[f"{key}_interval"]:
                note = f"{verdict['confidence']:.0%} interval {' to '.join(map(show, interval))}"
            figures.append(Figure(title, show(value), f"{note}; {sides}" if sides else note))

    def costs(key: str) -> str | None:
        ours, theirs = (view.predicted(trial, key) for trial in pair)
        return f"predicted {COSTS[key](ours)} against {COSTS[key](theirs)}" if ours and theirs else None

    add("speedup", "Speed-up", "{:.2f}×".format, costs("time"))
    if cost != "time":
        add("gain", f"Saving in {cost_name}", "{:.2f}×".format, costs(cost))
    sides = view.mean_score(pair[0]), score.sign * view.ranking.level
    means = " against ".join(score.number(x) for x in sides if x is not None)
    means += f" of {stand_in.id}" if (stand_in := view.ranking.stand_in) else ""
    add("metric_delta", f"{score.label} difference", _map_change if score.is_map else any_change, means)
    add("test_map50_delta", "Test mAP@0.5 difference", _map_change)
    if verdict["metric_delta"] is None and (mean := view.mean_score(pair[0])) is not None:
        figures.append(Figure(score.label, score.number(mean), f"no rerun of {reference_name(pair[1])} beside it"))
    return figures


def _map_change(value: float) -> str:
    return f"{value:+z.3f}"


def _failure(rerun: Trial) -> Figure:
    return Figure(f"A rerun of {rerun.rerun_of}", rerun_failure(rerun), f"{rerun.id}, on seed {rerun.seed}")


def _single_run_figures(view: View, best: Trial) -> list[Figure]:
    baseline = view.baseline if view.baseline is not best and view.baseline is view.ranking.reference else None
    cost, name = view.cost
    figures = []
    if ours := view.predicted(best, cost):
        theirs = baseline and view.predicted(baseline, cost)
        note = (
            f"baseline {COSTS[cost](theirs)}" if theirs else f"for {planned_images(best, view.recipe_images):,} images"
        )
        figures.append(Figure(f"Predicted {name}", COSTS[cost](ours), note))
    if best.status != "profiled":
        score, needed = view.goal.score, view.ranking.needed(best.length_factor)
        is_judged = bool(baseline) and best is not view.ranking.stand_in
        notes = [f"{scorer_name(view.ranking).removeprefix('the ')} {score.text(view.ranking.level)}"] * is_judged
        why = " of a shorter training" * (needed > view.ranking.needed())
        notes += [f"needed {score.text(needed)}{why}"] * (is_judged and math.isfinite(needed))
        figures.append(Figure(score.label, score.number(view.mean_score(best) or 0), ", ".join(notes)))
    note = f"baseline {rounded(view.timings.speed(baseline))}" if baseline else ""
    return [*figures, Figure("Images/s", rounded(view.timings.speed(best)), note)]


def _sureness(view: View, verdict: dict[str, Any]) -> str:
    """Says what the reruns settled. Unless they confirm the finalist, it names the interval that stood in the way."""
    name, seeds = verdict["finalist"], counted(verdict["seeds"], "fresh seed")
    goal, score = view.goal, view.goal.score
    if verdict["status"] == "confirmed":
        return f"Reruns on {seeds} confirm that {name} meets the goal: {goal_of(view)}."
    is_refuted = verdict["status"] == "refuted"
    opening = f"Reruns on {seeds} {f'rule {name} out' if is_refuted else f'neither confirm {name} nor rule it out'}"
    if view.broken(name):
        return f"{opening}: one failed run is enough."

    def falls_short(key: str, limit: float, sign: int = 1) -> bool:
        ends = [sign * end for end in verdict[f"{key}_interval"] or ()]
        return bool(ends) and (max if is_refuted else min)(ends) <= limit

    def says(sure: str, unsure: str) -> str:
        return sure if is_refuted else unsure

    doubts, is_rival, drop = [], not view.ranking.is_late(view.trial(verdict["baseline"])), view.ranking.allowed_drop
    better, worse = score.comparatives
    if goal.optimize == "map":
        if is_rival and falls_short("metric_delta", 0, score.sign):
            doubts.append(f"its {score.word} {says('is', 'may be')} no {better}")
    else:
        if falls_short("metric_delta", -drop, score.sign):
            by = "than goal.target" if goal.limit else f"by more than the allowed {drop:.3g}"
            doubts.append(f"its {score.word} {says('is', 'may be')} {worse} {by}")
        least = verdict.get("least_gain") or 1
        if is_rival and falls_short("gain", 1):
            doubts.append(f"it {says('saves', 'may save')} no {view.cost[1]}")
        elif least > 1 and (falls_short("gain", least) or (verdict["gain"] or math.inf) <= least):
            if (stand_in := view.ranking.stand_in) and least > LEAST_GAIN_OVER_PROFILE:
                doubts.append(f"it {says('saves', 'may save')} no more {view.cost[1]} than {stand_in.id}")
            else:
                needed = f"the {least:.2f}× that a baseline which was only profiled calls for"
                doubts.append(f"its saving in {view.cost[1]} {says('is', 'may be')} below {needed}")
    if is_refuted and not doubts and view.ranking.is_late(view.trial(name)):
        doubts.append("it takes longer than goal.max_train_time")
    return f"{opening}: {', and '.join(doubts)}." if doubts else f"{opening}."


def goal_of(view: View) -> str:
    """Returns a phrase such as "less time, with mAP@0.5 at most 0.01 below the baseline's"."""
    goal = view.goal
    within = f", within {duration(goal.max_train_time)} for a training" if goal.max_train_time else ""
    higher, least, below = ("higher", "least", "below") if goal.score.sign > 0 else ("lower", "most", "above")
    if goal.optimize == "map":
        return f"a {higher} {goal.score.label}{within}"
    drop = "1%" if not goal.score.is_map and goal.max_drop is None else f"{view.ranking.tolerance:g}"
    limit = f"at {least} {goal.target:g}" if goal.limit else f"at most {drop} {below} {scorer_name(view.ranking)}'s"
    return f"less {view.cost[1]}, with {goal.score.label} {limit}{within}"


def _next_step(view: View, best: Trial) -> str:
    if best.role == "baseline":
        return "Train your own recipe in full"
    recipe = f"the recipe's {view.recipe_images:,}"
    length = f"on {recipe} images"
    if best.length_factor != 1:
        length = f"on about {planned_images(best, view.recipe_images):,} images, in place of {recipe}"
    return f"Train {best.id} {length}"
