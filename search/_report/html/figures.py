"""Defines the colours, axes and markers that the charts share."""

import html
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import plotly.graph_objects as go

from search._core.formatting import configuration, outcome
from search._core.trial import Trial
from search._report.headline import score_of
from search._report.view import View

COLOURS = {"best": "#0b8a5c", "baseline": "#28313f", "linear": "#d97706", "portable": "#0e8fa3", "search": "#4c7fd1"}
"""These must match the colours in page.css."""
FAINT, GUIDE, FAULT, OOM = "#b4bdca", "#6b7686", "#d1293d", "#8b3fc9"
SERIES = ("#2563c9", "#d97706", "#0b8a5c", "#c2367f", "#6d4bd1", "#0e8fa3", "#8a6a2f", "#6b7686")
_AXIS = {"gridcolor": "#edf0f4", "linecolor": "#c9d0da", "showline": True, "zeroline": False, "automargin": True}
_MOST_TICKS = 9
# A hover of this many characters fits a phone's screen.
_WIDEST_HOVER = 40
_SHAPES = {"best": ("star", 21), "baseline": ("square", 14), "linear": ("diamond", 14), "portable": ("pentagon", 18)}


@dataclass(frozen=True)
class Chart:
    key: str
    title: str
    caption: str
    """Says what the chart shows in this sweep, or why there is no figure."""
    figure: go.Figure | None = None
    choices: dict[str, str] = field(default_factory=dict)
    """The menu's labels by trial id, if one trial is shown at a time. Each trace has its trial's id in `meta`."""


def figure(x: dict[str, Any], y: dict[str, Any], **layout: Any) -> go.Figure:
    common = {
        "template": {},
        "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#3b4554"},
        "margin": {"l": 8, "r": 12, "t": 8, "b": 8},
        "legend": {
            "orientation": "h",
            "x": 0,
            "y": 1.02,
            "yanchor": "bottom",
            "font": {"size": 11},
            "tracegroupgap": 0,
        },
        "showlegend": True,
        "hovermode": "closest",
        "hoverlabel": {"bgcolor": "white", "font": {"color": "#1a212c"}, "align": "left"},
        "xaxis": _AXIS | x,
        "yaxis": _AXIS | y,
    }
    return go.Figure(layout=common | layout)


def axis(title: str, **more: Any) -> dict[str, Any]:
    return {"title": {"text": title, "standoff": 12, "font": {"size": 12}}, **more}


def axis_at(title: str, values: Iterable[int], **more: Any) -> dict[str, Any]:
    """Returns an axis with ticks at the given values, thinned out if there are many."""
    ticks = sorted(set(values))
    return axis(title, tickvals=ticks[:: -(-len(ticks) // _MOST_TICKS)], tickformat="d", **more)


def guide(name: str, x: Sequence[float], y: Sequence[float], colour: str = GUIDE, dash: str = "dash") -> go.Scatter:
    line = {"color": colour, "dash": dash, "width": 1.5}
    return go.Scatter(name=name, x=x, y=y, mode="lines", line=line, hoverinfo="skip")


def dots(view: View, name: str, points: Sequence[tuple[Trial, float | str, float]], **marker: Any) -> go.Scatter:
    """Returns a marker for each trial, which shows the trial's settings on hovering."""
    return go.Scatter(
        name=name,
        legendgroup=name,  # Plotly gives groups only the width that they need, which saves rows on a phone.
        x=[x for _, x, _ in points],
        y=[y for _, _, y in points],
        hovertext=[hover(view, trial) for trial, _, _ in points],
        hoverinfo="text",
        mode="markers",
        marker={"size": 9 if len(view.trials) < 100 else 6, "opacity": 0.8} | marker,
        cliponaxis=False,
    )


def featured_dots(view: View, points: Sequence[tuple[Trial, float | str, float]]) -> list[go.Scatter]:
    """Returns the markers of the featured trials. They are outlines of different sizes, so that they hide no other."""
    traces = []
    for point in sorted((p for p in points if is_featured(view, p[0])), key=lambda p: p[0] is view.best):
        style = view.style_of(point[0])
        shape, size = _SHAPES[style]
        look = {"symbol": f"{shape}-open-dot", "size": size, "line": {"width": 2}, "color": COLOURS[style]}
        traces.append(dots(view, view.label(point[0]), [point], **look))
    return traces


def is_featured(view: View, trial: Trial) -> bool:
    return any(trial is other for other in view.featured)


def hover(view: View, trial: Trial) -> str:
    is_scored = trial.status == "finished" and view.goal.score.in_training.reported(trial) is not None
    result = score_of(trial, view.goal) if is_scored else outcome(trial)
    return f"<b>{wrapped(view.label(trial))}</b><br>{wrapped(result)}<br>{wrapped(configuration(trial))}"


def wrapped(text: str) -> str:
    return "<br>".join(map(as_text, textwrap.wrap(text, _WIDEST_HOVER)))


def as_text(name: str) -> str:
    """Escapes `&`, `<` and `>`, since Plotly reads some HTML tags in a label. It decodes those three entities."""
    return html.escape(name, quote=False)
