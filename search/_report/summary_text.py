"""Words a finished sweep's verdict: who won, how surely, and what the sweep cost."""

import math
from collections.abc import Iterator

from search._core.formatting import COSTS, counted, in_trainings, outcome, some_of
from search._policy.intervals import Difference
from search._policy.seeds import CONFIDENCE
from search._policy.verdict import MOST_SEEDS, Comparison, Verdict
from search._report.caveats import dropped_counts
from search._report.headline import FAILURES, headline, incomparable, measure_name, reference_name
from search._report.summary import SweepSummary


def explain(summary: SweepSummary) -> str:
    """Says who won and why, or why nobody did, and which GPU counts could not be searched."""
    plan, dropped = summary.plan, dropped_counts(summary.plan, summary.trials)
    first = headline(
        summary.trials,
        summary.quoted,
        plan.sweep.goal,
        plan.hardware.device,
        verdict=summary.verdict_figures,
        unsettled=summary.unsettled,
    )
    return " ".join([first, *_details(summary, is_partial=bool(dropped)), *dropped])


def remarks(summary: SweepSummary) -> list[str]:
    """Returns what `explain` says besides the headline and the figures of reruns, for pages that show those apart."""
    dropped = dropped_counts(summary.plan, summary.trials)
    return [*(text for text in _details(summary, is_partial=bool(dropped)) if not isinstance(text, _Figures)), *dropped]


class _Figures(str):
    """Marks a sentence that gives the figures of trials, and no advice."""


def _details(summary: SweepSummary, is_partial: bool) -> Iterator[str]:
    """Yields the evidence and the advice that follow the headline. `is_partial` means that GPU counts were dropped."""
    trials, best, reference = summary.trials, summary.ranking.best, summary.ranking.reference
    plan = summary.plan
    if reference is None and any(trial.status == "finished" for trial in trials):
        if plan.schedule.images < plan.workload.images and not plan.sweep.budget.images:
            yield f"The trials may have been too short: raise {plan.limiting_key} or set goal.target, and add --fresh."
        else:
            yield "Train on more images, start from pretrained weights, or check the labels."
    if reference is None:
        return
    if summary.ranking.is_late(reference):
        yield "The baseline cannot win, since it is predicted to take longer than goal.max_train_time."
    if best is None:
        yield from _rerun_details(summary.verdict, _measure(summary)) if summary.verdict else ()
        return
    if summary.verdict:
        yield from _rerun_details(summary.verdict, _measure(summary))
        if summary.verdict.deciding.seeds_to_settle and plan.counts_trainings:
            yield "Further seeds must fit into budget.trainings, so raise that too."
    elif summary.unsettled:
        yield from [f"Run again with a higher {summary.plan.limiting_key} or more devices."] * summary.has_reruns_due
    elif best.role == "baseline" and len(trials) > 1 and not incomparable(trials, summary.plan.sweep.goal):
        if is_partial:
            yield "This settles little."
        elif any(trial.status == "failed" for trial in trials):
            yield "Some trials crashed, so this settles little."
        elif plan.space.affordable_length and all(trial.length_factor < 1 for trial in trials[1:]):
            yield f"This settles little, since {plan.limiting_key} had no room for a trial of the recipe's length."
        else:
            yield "Keep the recipe as it is."
    if (goal := summary.plan.sweep.goal).target:
        what = "a stated number" if goal.limit else "one model"
        yield (
            f"The reference is {what}: goal.target, with {goal.score.label} {goal.score.text(summary.ranking.level)}. "
            "The baseline was not trained, and its time is predicted from a profile."
        )
    if stand_in := summary.ranking.stand_in:
        yield (
            f"To keep budget.trainings, the baseline was only profiled. {stand_in.id} trained in its place, with "
            f"the recipe's batch, rate and length on another layout. Its {goal.score.label} is the reference, "
            "and was not compared with the baseline's."
        )
    if summary.verdict and best is summary.ranking.stand_in and not reference.has_disturbed_profile:
        share = 1 / summary.retimed.gain_of(best)
        yield f"{best.id} takes a predicted {share:.0%} of the baseline's {_measure(summary)}."
    if reference.has_disturbed_profile:
        yield "The gain is unknown, since another process was busy during the baseline's profile. Run again to time it."
    yield from map(_Figures, _sources_of_gain(summary))
    if not best.is_portable:
        yield _Figures(_portable_details(summary))
    if reference.role != "baseline":
        baseline = next(trial for trial in trials if trial.role == "baseline")
        score = f"{goal.score.label} {goal.score.text(summary.quoted.level)}"
        yield (
            f"The baseline {FAILURES.get(baseline.status, 'has not finished')}, "
            f"so {reference.id} ({score}) takes its place as the reference."
        )


def _sources_of_gain(summary: SweepSummary) -> Iterator[str]:
    """Splits the winner's gain, unless no trial tried another optimizer or length."""
    if not (gains := summary.gains) or all(t.optimizer == "recipe" and t.length_factor == 1 for t in summary.trials):
        return
    is_cost = summary.plan.sweep.goal.optimize != "map"
    parts, previous = [], summary.ranking.reference
    for gain in gains:
        if gain.source == "optimizer" and not summary.plan.trainer.capabilities.has_model:
            continue
        amount = f"{gain.value:.2f}×" if is_cost else summary.plan.sweep.goal.score.change(gain.value)
        source = "layout and rate" if gain.source == "layout" else gain.source
        parts.append(f"{amount} from the {source}{'' if gain.trial is previous else f' ({gain.trial.id})'}")
        previous = gain.trial
    score = summary.plan.sweep.goal.score
    what = (
        f"predicted gain in {_measure(summary)}"
        if is_cost
        else f"{'gain' if score.sign > 0 else 'change'} in {score.label}"
    )
    whose = "The winner's" if is_cost else "By the search's single runs, the winner's"
    yield f"{whose} {what} is {', '.join(parts[:-1])} and {parts[-1]}."


def _portable_details(summary: SweepSummary) -> str:
    """Names the best trial for the user's own program, with the figures of its reruns or of its challenger's."""
    program, portable = summary.plan.trainer.capabilities.program, summary.portable
    if portable is None:
        return f"{program} cannot repeat the winner, nor any other trial that succeeded."
    text = f"{program} cannot repeat the winner. The best trial that it can repeat is {reference_name(portable)}."
    if verdict := summary.portable_verdict:
        text += f" {_evidence(verdict.deciding, reference_name(verdict.deciding.reference), _measure(summary))}"
    elif portable.role != "baseline":
        text += " It ran once, and was not confirmed on fresh seeds."
    return text


def cost_line(summary: SweepSummary) -> str:
    cost, device = summary.cost, summary.plan.hardware.device
    held = COSTS["gpu_hours"](cost.gpu_hours)
    parts = [f"{held} of GPU time" if device == "cuda" else f"its CPU workers for {held} in total"]
    parts += [COSTS["energy"](cost.energy)] if cost.energy else []
    parts += [f"a price of {COSTS['cost'](cost.cost)}"] if cost.cost else []
    line = f"The sweep took {COSTS['time'](cost.time)} and used {', '.join(parts)}."
    if spent := summary.spent_trainings:
        line += f" That is a predicted {in_trainings(spent)} of the baseline."
    if trainings := summary.payback_trainings:
        line += f" The winner repays that {_measure(summary)} in a predicted {counted(trainings, 'training')}."
    return line


def _rerun_details(verdict: Verdict, measure: str) -> Iterator[str]:
    """Gives the deciding finalist's figures, the seeds that would settle them, and how the other finalists did."""
    deciding = verdict.deciding
    reference = reference_name(deciding.reference)
    yield _Figures(_evidence(deciding, reference, measure))
    if failures := _failures_of_reference(deciding, reference):
        yield failures
    if deciding.is_same_training and deciding.outcome == "inconclusive" and deciding.is_likely:
        yield f"{deciding.finalist.id} computes the baseline's very updates, so any difference in mAP is luck."
    if deciding.is_narrow:
        yield f"On average {deciding.finalist.id} met the goal, but so narrowly that it may be luck."
    if deciding.outcome == "inconclusive" and not deciding.reference.has_disturbed_profile:
        if seeds := deciding.seeds_to_settle:
            yield f"A predicted {seeds} seeds would settle it: set budget.confirm_seeds to that and run again."
        elif deciding.metric_delta and deciding.metric_delta.interval() and deciding.log_gain:
            yield f"Even {MOST_SEEDS} seeds would probably not settle it."
        else:
            yield "There are too few comparable reruns for an interval."
    for other in verdict.comparisons[: verdict.comparisons.index(deciding)]:
        if other.is_likely:
            yield f"{other.finalist.id} may be better still, but is not confirmed."
    if failed := [other.finalist.id for other in verdict.comparisons if other is not deciding and not other.is_likely]:
        yield f"{some_of(failed)} did not hold up in {'its' if len(failed) == 1 else 'their'} reruns."


def _evidence(comparison: Comparison, reference: str, measure: str) -> str:
    name = comparison.finalist.id
    if broken := [trial for trial in comparison.broken if trial.rerun_of == name]:
        first = broken[0]
        return f"On a fresh seed it {FAILURES.get(first.status, outcome(first))} ({first.id})."
    score, delta = comparison.goal.score, comparison.metric_delta
    assert comparison.score is not None
    figures = [] if delta else [f"{score.label} {score.text(comparison.score)}, with no rerun of {reference} beside it"]
    if comparison.log_speedup:
        figures.append(f"{_times(comparison.log_speedup)} as fast as {reference}")
    if comparison.log_gain and comparison.goal.optimize not in ("time", "map"):
        figures.append(f"{_times(comparison.log_gain)} as sparing of {measure}")
    for title, difference in ((score.label, delta), ("test mAP@0.5", comparison.test_map50_delta)):
        if difference:
            interval = difference.interval()
            span = f" ({' to '.join(map(score.change, interval[:: score.sign]))})" if interval else ""
            figures.append(f"{title} {score.change(difference.value)}{span}")
    seeds = counted(comparison.seeds, "fresh seed")
    intervals = f", with {CONFIDENCE:.0%} intervals" if delta and delta.interval() else ""
    return f"{name} on {seeds}{intervals}: {', '.join(figures)}."


def _failures_of_reference(comparison: Comparison, reference: str) -> str:
    broken = [trial for trial in comparison.broken if trial.rerun_of != comparison.finalist.id]
    if not broken:
        return ""
    reference = reference if broken[0].rerun_of == comparison.reference.id else str(broken[0].rerun_of)
    what = " or ".join(sorted({FAILURES.get(trial.status, outcome(trial)) for trial in broken}))
    names = some_of([trial.id for trial in broken])
    text = f"On {counted(len(broken), 'fresh seed')} {reference} {what} ({names}), which those figures leave out."
    if all(trial.status == "oom" for trial in broken):
        return text
    score = comparison.goal.score
    worst = score.text(comparison.floor) if comparison.floor else 0
    text += f" With {worst} for such a run, its mean {score.label} is {score.text(comparison.reference_score)}"
    return text + (
        f", against {score.text(comparison.score)} for {comparison.finalist.id}." if comparison.score else "."
    )


def _times(logarithm: Difference) -> str:
    """Formats a difference of logarithms as a ratio with its interval, such as "2.06× (1.39 to 3.04)"."""
    interval = logarithm.interval()
    span = f" ({math.exp(interval[0]):.2f} to {math.exp(interval[1]):.2f})" if interval else ""
    return f"{math.exp(logarithm.value):.2f}×{span}"


def _measure(summary: SweepSummary) -> str:
    return measure_name(summary.plan.sweep.goal, summary.plan.hardware.device)
