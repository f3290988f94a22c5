"""Draws the charts in which each trial is a line."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean

import plotly.graph_objects as go

from search._core.trial import Trial
from search._report.diagnosis import Finding
from search._report.diagnosis.checks import LEAST_UTILIZATION
from search._report.diagnosis.gpu_samples import by_rank, read_gpus
from search._report.html.figures import (
    COLOURS,
    FAINT,
    FAULT,
    SERIES,
    Chart,
    as_text,
    axis,
    figure,
    guide,
    hover,
    is_featured,
)
from search._report.view import View
from search._store.metrics import curve_of

Line = list[tuple[float, float]]
_MOST_OTHERS = 40
_MOST_POINTS = 250
_MOST_METRICS = 6


def thinned(line: Line) -> Line:
    """Averages neighbouring points, if the line has more than a chart has room for."""
    size = math.ceil(len(line) / _MOST_POINTS) or 1
    parts = (line[start : start + size] for start in range(0, len(line), size))
    return [(fmean(x for x, _ in part), float(f"{fmean(y for _, y in part):.5g}")) for part in parts]


def losses(view: View) -> list[Chart]:
    """Returns the chart of the loss, and one for each of its terms that the trainer has logged."""
    if not view.goal.score.is_map:
        return _reported(view)
    parts = (_loss(view, f"{part}_loss", f"{part} loss") for part in ("box", "cls", "dfl"))
    return [_loss(view, "loss", "Loss"), *(chart for chart in parts if chart.figure)]


def _reported(view: View) -> list[Chart]:
    """Returns a chart for each of the first few metrics that the program reports besides the goal's."""

    def line(name: str, trial: Trial) -> Line:
        return thinned([(point.images_seen, point.value) for point in view.database.curves(trial.id, curve_of(name))])

    charts, others = [], [name for name in view.metrics if name != view.goal.metric]
    for index, name in enumerate(others[:_MOST_METRICS]):
        chart, note = _lines(view, partial(line, name), axis(as_text(name)), "lines")
        charts.append(Chart(f"metric-{index}", name, f"As the program reported it.{note}", chart))
    return charts


def _loss(view: View, key: str, title: str) -> Chart:
    def line(trial: Trial) -> Line:
        points = view.database.curves(trial.id, key)
        return thinned([(p.images_seen, p.value) for p in points if math.isfinite(p.value) and p.value > 0])

    chart, note = _lines(view, line, axis(title, type="log", dtick="D2", tickformat=".3~g"), "lines")
    if chart is None:
        return Chart(key, title, "No trial has reported a loss.")
    heights = [y for trace in chart.data for y in trace.y]
    stable = [y for trace in chart.data if trace.legendgroup != "diverged" for y in trace.y] or heights
    # The axis is capped, since a diverging loss would flatten all other lines.
    low, high = math.log10(min(heights)) - 0.1, math.log10(min(max(heights), 10 * max(stable))) + 0.1
    chart.update_yaxes(range=[low, high], dtick="D2" if high - low < 3.5 else math.ceil((high - low) / 8))
    return Chart(key, title, f"Against images, so that batches compare fairly.{note}", chart)


def accuracy(view: View) -> Chart:
    metric = view.goal.score.in_training
    title = f"{metric.word} during training"

    def line(trial: Trial) -> Line:
        return [(evaluation["images_seen"], evaluation[metric.name]) for evaluation in trial.evaluations]

    chart, note = _lines(
        view, line, axis(as_text(metric.label), rangemode="tozero" if metric.is_map else "normal"), "lines+markers"
    )
    if chart is None:
        return Chart("map", title, "No trial has been evaluated.")
    early = "pruned or shorter" if view.lengths_differ else "pruned"
    source = "On the validation images" if metric.is_map else "As the program reported it"
    caption = f"{source}. A {early} trial's line ends early.{note}"
    return Chart("map", title, caption, chart)


def _lines(
    view: View, line_of: Callable[[Trial], Line], y: dict[str, object], mode: str
) -> tuple[go.Figure | None, str]:
    """Draws the featured trials and a sample of the others. Also returns a note on how many were drawn."""
    others = [trial for trial in view.trials if not is_featured(view, trial) and trial.images_seen]
    shown = others[:: math.ceil(len(others) / _MOST_OTHERS) or 1]
    traces, groups = [], set()
    for trial in [*shown, *sorted(view.featured, key=lambda trial: trial is view.best)]:
        if not (line := line_of(trial)):
            continue
        diverged = trial.status == "diverged"
        if is_featured(view, trial):
            name, look = view.label(trial), {"color": COLOURS[view.style_of(trial)], "width": 2.5}
        else:
            name, look = "diverged" if diverged else "other trials", {"color": FAULT if diverged else FAINT, "width": 1}
        traces.append(
            go.Scatter(
                name=name,
                x=[x for x, _ in line],
                y=[y for _, y in line],
                mode=mode if len(line) > 1 else "markers",
                line=look,
                marker={"size": 7 if is_featured(view, trial) else 4},
                legendgroup="diverged" if diverged else name,
                showlegend=name not in groups,
                hovertemplate=f"{hover(view, trial)}<br>%{{y:.4~g}} at %{{x:,.0f}} images<extra></extra>",
            )
        )
        groups.add(name)
    note = f" Of the {len(others):,} other trials, {len(shown)} are drawn." if len(shown) < len(others) else ""
    return figure(axis("Images seen", rangemode="tozero"), y).add_traces(traces) if traces else None, note


def utilization(view: View, findings: Sequence[Finding]) -> Chart:
    key, title = "utilization", "GPU utilisation over time"
    if view.device == "cpu":
        return Chart(key, title, "The ranks were CPU processes, so there is none.")
    named = [view.database.trial(finding.trials[0]) for finding in findings if finding.is_fault]
    running = [trial for trial in view.all_trials if trial.status == "running"][: len(SERIES)]
    shown = [*filter(None, [view.best]), *view.featured, *named, *running]
    shown = [view.timings.reruns_for(t)[0] if view.timings.is_contradicted(t) else t for t in shown]
    trials = {trial.id: trial for trial in shown}
    chart = figure(axis("Minutes since the trial's first sample", rangemode="tozero"), axis("Busy (%)", range=[0, 104]))
    choices: dict[str, str] = {}
    for trial in trials.values():
        if not (ranks := by_rank(view.database, trial, "utilization_percentage")):
            continue
        means = [gpu.utilization for gpu in read_gpus(view.database, trial) if gpu.utilization is not None]
        choices[trial.id] = view.label(trial) + (f": {fmean(means):.0f}% while training" if means else "")
        times = [point.unix_time for points in ranks.values() for point in points]
        start, only = min(times), {"meta": trial.id, "visible": len(choices) == 1}
        for rank, points in ranks.items():
            x, y = zip(*thinned(sorted(((p.unix_time - start) / 60, p.value) for p in points)), strict=True)
            look = {"color": SERIES[rank % len(SERIES)], "width": 1.3}
            template = f"rank {rank}: %{{y:.0f}}%<extra></extra>"
            minutes = [round(value, 4) for value in x]
            chart.add_scatter(
                name=f"rank {rank}", x=minutes, y=y, mode="lines", line=look, hovertemplate=template, **only
            )
        ends = [0, (max(times) - start) / 60]
        chart.add_trace(guide(f"{LEAST_UTILIZATION}%", ends, [LEAST_UTILIZATION] * 2).update(only))
    if not choices:
        return Chart(key, title, "NVML gave no samples.")
    return Chart(key, title, "From NVML. A pause, such as an evaluation, is one point at its mean.", chart, choices)
