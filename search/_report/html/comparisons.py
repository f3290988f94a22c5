"""Draws the charts in which each trial or layout is one point, and the bars of AP per class."""

import math
from collections import defaultdict

import plotly.graph_objects as go

from search._core.formatting import outcome, some_of
from search._core.hardware import count_ranks
from search._core.trial import SpeedKey, Trial
from search._policy.cost import front
from search._policy.speedup import expected_speedup, speedups
from search._report.diagnosis.checks import MOST_MEMORY
from search._report.html.figures import (
    COLOURS,
    FAINT,
    FAULT,
    GUIDE,
    OOM,
    SERIES,
    Chart,
    as_text,
    axis,
    axis_at,
    dots,
    featured_dots,
    figure,
    guide,
    is_featured,
    wrapped,
)
from search._report.html.markers import side_by_side
from search._report.losers import lost_in_reruns
from search._report.view import View
from trainers._api.messages import Layout
from trainers._api.settings import Optimizer

Points = list[tuple[Trial, float, float]]
_MOST_CLASSES = 100
_LONGEST_NAME = 22
_SPREAD = "Markers that would overlap stand side by side."
_FINISHED_LOOKS = {
    "accurate enough": {"color": COLOURS["search"]},
    "too inaccurate": {"color": COLOURS["search"], "symbol": "circle-open"},
    "lost in reruns": {"color": FAULT, "symbol": "circle-x-open"},
}


def accuracy_and_cost(view: View) -> Chart:
    cost, name = view.cost
    score, needed = view.goal.score, view.ranking.needed()
    key, title = "pareto", f"{score.word} against {name}"
    scored = (trial for trial in view.trials if score.measured(trial) is not None)
    costs = [(trial, value, score.sign * score(trial)) for trial in scored if (value := view.predicted(trial, cost))]
    if not costs:
        return Chart(key, title, f"No finished trial has a predicted {name}.")
    most = max(value for _, value, _ in costs)
    unit, size = _unit(cost, most)
    points: Points = [(trial, value / size, accuracy) for trial, value, accuracy in costs]
    right, places = 1.08 * most / size, {trial.id: (x, y) for trial, x, y in points}
    chart = figure(axis(f"Predicted {name} of a full training{unit}", range=[0, right]), axis(as_text(score.label)))
    if unbeaten := [places[trial.id] for trial in front(view.trials, view.projections, cost, score)]:
        x, y = zip(*unbeaten, (right, unbeaten[-1][1]), strict=True)
        chart.add_trace(guide("Pareto front", x, y, FAINT, "solid").update(line={"shape": "hv", "width": 2.5}))
    if math.isfinite(needed):
        chart.add_trace(guide(f"{as_text(score.word)} needed", [0, right], [score.sign * needed] * 2))
    others = [point for point in points if not is_featured(view, point[0])]
    for kind, look in _FINISHED_LOOKS.items():
        if group := [point for point in others if _kind(view, point[0]) == kind]:
            chart.add_trace(dots(view, kind, group, **look))
    chart.add_traces(featured_dots(view, points))
    finished = [trial for trial, _, _ in points if trial.status == "finished"]
    enough = sum(map(view.qualifies, finished))
    caption = f"{'Up' if score.sign > 0 else 'Down'} and left is better."
    if math.isfinite(needed):
        caption += f" {enough:,} of {len(finished):,} finished trials reached the needed {score.text(needed)}"
        caption += " in the search, whose scores are drawn."
    if any(view.ranking.needed(trial.length_factor) > needed for trial in view.trials):
        caption += " A shorter training may lose only half as much."
    if lost := [trial.id for trial, _, _ in points if lost_in_reruns(view, trial)]:
        caption += f" {some_of(lost)} lost in reruns."
    return Chart(key, title, caption, chart)


def _unit(cost: str, most: float) -> tuple[str, float]:
    """Picks a unit for costs up to `most`. Returns the suffix of the axis title, and the divisor of the values."""
    if cost in ("energy", "cost"):
        return (" (Wh)", 3600) if cost == "energy" else ("", 1)
    second = 1 / 3600 if cost == "gpu_hours" else 1
    unit, size = ("s", 1) if most < 600 * second else ("min", 60) if most < 7200 * second else ("h", 3600)
    return f" ({unit})", size * second


def _kind(view: View, trial: Trial) -> str:
    """Returns the key of `_FINISHED_LOOKS` that describes a finished trial."""
    if lost_in_reruns(view, trial):
        return "lost in reruns"
    return "accurate enough" if view.qualifies(trial) else "too inaccurate"


def speed_up(view: View) -> Chart:
    key, title = "speedup", f"Speed-up against {'GPU' if view.device == 'cuda' else 'CPU rank'} count"
    trials = list(map(view.timings.retimed, view.trials))
    weak = speedups(trials)  # Weak scaling: the batch per rank stays the same.
    gains = weak or speedups(trials, same_global_batch=True)
    if not gains:
        counts = {trial.gpus for trial in view.trials}
        if len(counts) == 1:
            return Chart(key, title, f"Every trial ran on {count_ranks(min(counts), view.device)}.")
        return Chart(key, title, f"No two timed trials differ in their {view.ranks_title} alone.")
    fewest = min(gain.reference.gpus for gain in gains.values())
    # The lines share one axis, so all must be relative to the same GPU count.
    gains = {key: gain for key, gain in gains.items() if gain.reference.gpus == fewest}
    families: dict[SpeedKey, list[tuple[int, float]]] = defaultdict(list)
    for (layout, optimizer, params), gain in gains.items():
        families[gain.reference, optimizer, params].append((layout.gpus, gain.factor))
    counts = {fewest, *(layout.gpus for layout, *_ in gains)}
    ticks = sorted(counts)
    chart = figure(
        axis_at(view.ranks_title, ticks),
        axis(f"Speed relative to {count_ranks(fewest, view.device)}", ticksuffix="×", rangemode="tozero"),
    )
    chart.add_trace(guide("ideal", ticks, [count / fewest for count in ticks]))
    if view.device == "cuda":
        chart.add_trace(guide("expected", ticks, [expected_speedup(count / fewest) for count in ticks], FAINT, "dot"))
    # A family is the layouts on one line. The recipe's comes first, and then those that reach the most GPUs.
    recipe = view.baseline and view.baseline.speed_key
    shown = sorted(families, key=lambda family: (family != recipe, -families[family][-1][0], family))[: len(SERIES) - 2]
    for index, (reference, colour) in enumerate(zip(shown, SERIES, strict=False)):
        name = _family(view, *reference, bool(weak))
        x, y = zip((fewest, 1.0), *families[reference], strict=True)
        template = f"{wrapped(name)}<br>%{{y:.2f}}× on %{{x}}<extra></extra>"
        look = {"line": {"color": colour}, "marker": {"size": 7 + 3 * index, "symbol": "circle-open"}}
        chart.add_trace(go.Scatter(name=wrapped(name), x=x, y=y, mode="lines+markers", hovertemplate=template, **look))
    most, factor = families[shown[0]][-1]
    held = "micro-batch × subdivisions" if weak else "the global batch"
    caption = (
        f"At {_family(view, *shown[0], bool(weak))}, {count_ranks(most, view.device)} ran {factor:.2f}× as fast as "
        f"{fewest}. Along a line, {held} stays the same."
    )
    if len(shown) < len(families):
        caption += f" {len(families) - len(shown)} more are left out."
    return Chart(key, title, caption, chart)


def _family(view: View, layout: Layout, optimizer: Optimizer, params: str, per_rank: bool) -> str:
    which = f" with {view.optimizer_name(optimizer)}" if len(view.optimizers) > 1 else ""
    which += f", {params}" * bool(params)
    if per_rank:
        return f"{layout.micro_batch} × {layout.subdivisions} images per rank{which}"
    return f"global batch {layout.global_batch}, subdivisions {layout.subdivisions}{which}"


def rate_and_batch(view: View, optimizer: Optimizer = "recipe") -> Chart:
    """Draws the trials of one optimizer, since the rates of two optimizers cannot be compared."""
    key = "rates" if optimizer == "recipe" else f"rates-{optimizer}"
    title = "Learning rate × batch" + (f" with {view.optimizer_name(optimizer)}" if len(view.optimizers) > 1 else "")
    if not (trials := [trial for trial in view.trials if trial.optimizer == optimizer]):
        return Chart(key, title, "No trial has started.")
    batches = sorted({trial.global_batch for trial in view.trials})
    first = trials[0]
    rule, exponent = view.rule(optimizer)
    at_one = first.learning_rate / first.lr_factor / first.global_batch**exponent
    chart = figure(
        axis_at("Global batch", batches, type="log"),
        axis("Learning rate", type="log", dtick="D2", tickformat=".2~g"),
    )
    ends = [batches[0] / 1.25, batches[-1] * 1.25]
    chart.add_trace(guide(rule, ends, [at_one * batch**exponent for batch in ends]))
    points: Points = [(trial, trial.global_batch, trial.learning_rate) for trial in trials]
    groups: dict[str, Points] = defaultdict(list)
    for point in points:
        trial = point[0]
        if trial.status == "finished":
            if not is_featured(view, trial):
                groups[_kind(view, trial)].append(point)
        else:
            groups[outcome(trial)].append(point)
    looks = _FINISHED_LOOKS | {
        "pruned": {"color": GUIDE, "symbol": "triangle-down-open"},
        "stopped": {"color": GUIDE, "symbol": "square-open"},
        "running": {"color": FAINT},
        "interrupted": {"color": FAINT, "symbol": "square-open"},
        "crashed": {"color": GUIDE, "symbol": "cross"},
        "out of memory": {"color": OOM, "symbol": "triangle-up"},
        "diverged": {"color": FAULT, "symbol": "x"},
    }
    chart.add_traces([dots(view, name, groups[name], **look) for name, look in looks.items() if groups[name]])
    chart.add_traces(featured_dots(view, [point for point in points if point[0].status == "finished"]))
    notes = []
    if view.best and view.best.optimizer == optimizer:
        notes.append(f"{view.best.id} ran at {view.best.lr_factor:.2g}× the {rule}'s rate.")
    if diverged := groups["diverged"]:
        notes.append(f"{len(diverged):,} diverged, the lowest at {min(t.lr_factor for t, _, _ in diverged):.2g}×.")
    else:
        notes.append("None diverged in the search.")
    if groups["out of memory"]:
        notes.append(f"{len(groups['out of memory']):,} ran out of memory.")
    return Chart(key, title, " ".join([*notes, _SPREAD]), side_by_side(chart))


def memory(view: View) -> Chart:
    key, title = "memory", "Memory against micro-batch"
    fitted: Points = [
        (t, t.layout.micro_batch, t.peak_memory_mib) for t in view.trials if t.peak_memory_mib and t.status != "oom"
    ]
    failed = [trial for trial in view.trials if trial.status == "oom"]
    if not fitted and not failed:
        return Chart(key, title, "No trial has measured its memory.")
    sizes = [*(int(x) for _, x, _ in fitted), *(trial.layout.micro_batch for trial in failed)]
    most = max((y for _, _, y in fitted), default=0)
    gpu_mib = min((trial.card_memory_mib for trial in view.trials if trial.card_memory_mib), default=None)
    kind = "reserved" if view.device == "cuda" else "resident"
    chart = figure(
        axis_at("Micro-batch (images per pass)", sizes, type="log"),
        axis(f"Peak {kind} MiB per rank", rangemode="tozero", tickformat=",d"),
    )
    # The GPU's capacity is left out if it is far above every trial, since it would flatten the points.
    if gpu_mib and (failed or most > gpu_mib / 4):
        ends = [min(sizes) / 1.25, max(sizes) * 1.25]
        chart.add_traces(
            [guide("the GPU", ends, [gpu_mib] * 2, GUIDE, "solid"), guide("90%", ends, [MOST_MEMORY * gpu_mib] * 2)]
        )
    if others := [point for point in fitted if not is_featured(view, point[0])]:
        chart.add_trace(dots(view, "other trials", others, color=COLOURS["search"], opacity=0.7))
    caption = ""
    if fitted:
        caption = f"The most was {most:,.0f} MiB" + (
            f", {most / gpu_mib:.0%} of the GPU's {gpu_mib:,.0f}." if gpu_mib else "."
        )
    if failed:
        marks: Points = [(trial, trial.layout.micro_batch, gpu_mib or 1.15 * most or 1) for trial in failed]
        chart.add_trace(dots(view, "out of memory", marks, color=OOM, symbol="triangle-up", size=12))
        least = min(failed, key=lambda trial: trial.layout.micro_batch)
        which = f" with {least.speed_key[2]}" * bool(least.speed_params)
        caption += f" A micro-batch of {least.layout.micro_batch}{which} ran out; such trials are drawn at the top."
    if any(trial.speed_params for trial in view.trials):
        caption += " The trials also differ in params that change the memory."
    chart.add_traces(featured_dots(view, fitted))
    return Chart(key, title, f"{caption} {_SPREAD}".strip(), side_by_side(chart))


def classes(view: View) -> Chart:
    key, title = "classes", "AP per class"
    finished = [trial for trial in view.trials if trial.status == "finished" and trial.ap_per_class]
    lead = view.best if view.best in finished else max(finished, key=lambda trial: trial.map50 or 0, default=None)
    if lead is None or not lead.ap_per_class:
        return Chart(key, title, "No finished trial has an AP per class.")
    names = view.state["classes"]
    scores = sorted((ap[0], index) for index, ap in enumerate(lead.ap_per_class) if ap)
    order = [index for _, index in scores[:_MOST_CLASSES]]
    short = [names[i] if len(names[i]) <= _LONGEST_NAME else f"{names[i][: _LONGEST_NAME - 1]}…" for i in order]
    rows = list(range(len(order)))
    chart = figure(
        axis("AP@0.5", range=[0, 1.16], tickvals=[0, 0.25, 0.5, 0.75, 1]),
        {"tickvals": rows, "ticktext": [f"{as_text(name)} " for name in short], "showgrid": False},
        barmode="group",
        bargap=0.3,
    )
    chart.update_layout(yaxis_range=[len(order) - 0.5, -0.5])
    if len(order) > 8:
        chart.update_layout(height=90 + 30 * len(order))
    for trial in [lead, *(t for t in finished if t.role == "baseline" and t is not lead)]:
        values = [ap[0] if (ap := (trial.ap_per_class or [])[index]) else 0 for index in order]
        chart.add_bar(
            name=view.label(trial),
            x=values,
            y=rows,
            orientation="h",
            marker_color=COLOURS[view.style_of(trial)],
            text=[f"{value:.3f}" for value in values],
            textposition="outside",
            hovertext=[wrapped(names[index]) for index in order],
            hoverinfo="text",
        )
    caption = f"The weakest class of {lead.id} is “{names[order[0]]}”, at {scores[0][0]:.3f} in the search."
    if len(order) < len(scores):
        caption += f" These are the weakest {len(order)} of {len(scores):,}."
    if absent := len(names) - len(scores):
        caption += f" Left out for lack of a validation box: {absent:,}."
    return Chart(key, title, caption, chart)
