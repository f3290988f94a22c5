"""Keeps the markers of a chart from hiding each other, and from hovering as another trial."""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import plotly.graph_objects as go

# As shares of an axis: a marker's height, its width on a phone, and a distance that no pointer resolves.
_HEIGHT, _WIDTH, _SAME_PLACE = 0.06, 0.045, 0.008
_WIDEST_ROW = 0.7 * math.log(2)
_MOST_IN_HOVER = 3


def side_by_side(chart: go.Figure) -> go.Figure:
    """Spreads markers of like height into a row around their x, which is a batch size on a logarithmic axis."""
    traces = _of_trials(chart)
    marks = [
        (x, y, at, index)
        for at, trace in enumerate(traces)
        for index, (x, y) in enumerate(zip(trace.x, trace.y, strict=True))
    ]
    if not marks:
        return chart
    heights = _shares([y for _, y, _, _ in marks], chart.layout.yaxis)
    sizes = sorted(map(math.log, {x for x, *_ in marks}))
    room = min([_WIDEST_ROW, *(0.7 * (high - low) for low, high in pairwise(sizes))])
    low, high = sizes[0] - _WIDEST_ROW, sizes[-1] + _WIDEST_ROW
    rows: list[list[int]] = []
    for each in sorted(range(len(marks)), key=lambda each: (marks[each][0], heights[each])):
        if rows and marks[last := rows[-1][-1]][0] == marks[each][0] and heights[each] - heights[last] < _HEIGHT:
            rows[-1].append(each)
        else:
            rows.append([each])
    moved = [list(trace.x) for trace in traces]
    for row in rows:
        step = min(_WIDTH * (high - low), room / max(1, len(row) - 1))
        # The traces that are drawn last, those of the winner and the controls, stay nearest to their true place.
        ranked = sorted(row, key=lambda each: -marks[each][2])
        for place, each in enumerate(ranked[1::2][::-1] + ranked[::2]):
            x, _, at, index = marks[each]
            moved[at][index] = x * math.exp(step * (place - (len(row) - 1) / 2))
    for trace, xs in zip(traces, moved, strict=True):
        trace.x = xs
    return chart.update_xaxes(range=[low / math.log(10), high / math.log(10)])


def with_exact_hovers(chart: go.Figure) -> go.Figure:
    """Makes the nearest marker's centre answer the pointer, and names all the trials that share it.

    Left alone, Plotly prefers the smallest marker under the pointer. So small unseen markers take over the hovers.
    """
    by_axis: dict[str, list[tuple[Any, float, str]]] = defaultdict(list)
    for trace in _of_trials(chart):
        by_axis[trace.yaxis or "y"] += zip(trace.x, trace.y, trace.hovertext, strict=True)
        trace.update(hoverinfo="skip", hovertext=None)
    for y_axis, marks in by_axis.items():
        if not marks:
            continue
        xs, ys, texts = zip(*reversed(marks), strict=True)  # The featured trials are drawn last, and named first.
        groups: list[tuple[tuple[float, float], list[int]]] = []
        for index, place in enumerate(
            zip(_shares(xs, chart.layout.xaxis), _shares(ys, chart.layout.yaxis), strict=True)
        ):
            if near := next((group for first, group in groups if math.dist(first, place) < _SAME_PLACE), None):
                near.append(index)
            else:
                groups.append((place, [index]))
        chart.add_scatter(
            name="hovers",
            x=[xs[group[0]] for _, group in groups],
            y=[ys[group[0]] for _, group in groups],
            yaxis=y_axis,
            hovertext=[_joined([texts[index] for index in group]) for _, group in groups],
            hoverinfo="text",
            mode="markers",
            marker={"size": 1, "opacity": 0, "color": "#6b7686"},
            showlegend=False,
        )
    return chart


def _of_trials(chart: go.Figure) -> list[go.Scatter]:
    return [trace for trace in chart.data if trace.type == "scatter" and trace.mode == "markers" and trace.hovertext]


def _joined(texts: Sequence[str]) -> str:
    more = [f"and {len(texts) - _MOST_IN_HOVER:,} more here"] * (len(texts) > _MOST_IN_HOVER)
    return "<br>".join([*texts[:_MOST_IN_HOVER], *more])


def _shares(values: Sequence[Any], axis: Any) -> list[float]:
    """Returns roughly where the values lie on `axis`, from 0 to 1."""
    if axis.type == "category":
        values = [values.index(value) for value in values]
    places = list(map(math.log10, values)) if axis.type == "log" else values
    low, high = axis.range or (0 if axis.rangemode == "tozero" else min(places), max(places))
    return [(place - low) / (high - low or 1) for place in places]
