"""Draws how much each setting mattered, and the score against each param."""

import plotly.graph_objects as go

from search._core.published import params_of, recipe_params
from search._core.setting_names import param_value
from search._core.trial import Trial
from search._report.html.figures import (
    COLOURS,
    FAULT,
    Chart,
    as_text,
    axis,
    dots,
    featured_dots,
    figure,
    is_featured,
)
from search._report.view import View


def charts(view: View) -> list[Chart]:
    shares, names = view.state.get("importance") or {}, recipe_params(view.state)
    ordered = sorted(names, key=lambda name: -shares.get(name, 0))
    first = [_importance(view, shares)] if names or shares else []
    return [*first, *(_param(view, name, index) for index, name in enumerate(ordered))]


def _importance(view: View, shares: dict[str, float]) -> Chart:
    key, title = "importance", "What mattered"
    if not shares:
        return Chart(key, title, "The trials are too few or too alike to tell which settings mattered.")
    chart = figure(
        axis(f"Share of the effect on {as_text(view.goal.score.label)}", tickformat=".0%", rangemode="tozero"),
        {"type": "category", "autorange": "reversed", "dtick": 1},
        showlegend=False,
    )
    look = {
        "orientation": "h",
        "marker": {"color": COLOURS["search"]},
        "hovertemplate": "%{y}: %{x:.0%}<extra></extra>",
    }
    chart.add_trace(go.Bar(x=list(shares.values()), y=list(map(as_text, shares)), **look))
    first = next(iter(shares))
    caption = (
        f"{first} mattered most, with {shares[first]:.0%}. The shares are estimates, for the values that were tried."
    )
    return Chart(key, title, caption, chart)


def _param(view: View, name: str, index: int) -> Chart:
    key, score, usual = f"param-{index}", view.goal.score, recipe_params(view.state)[name]
    title, is_text = f"{score.label} against {name}", isinstance(usual, bool | str)

    def x_of(trial: Trial) -> str | float:
        value = params_of(trial, view.state)[name]
        return as_text(param_value(value)) if is_text else value

    trials = [trial for trial in view.trials if name not in trial.ignored_params]
    finished = [(trial, x_of(trial), score.sign * score(trial)) for trial in trials if trial.status == "finished"]
    if not finished:
        return Chart(key, title, "No trial that uses it has finished.")
    domain = view.state["sweep"]["search"].get("params", {}).get(name)
    is_log = isinstance(domain, dict) and domain["log"] and all(float(x_of(trial)) > 0 for trial in trials)
    kind = {"type": "category"} if is_text else {"type": "log", "tickformat": ".2~g"} if is_log else {}
    chart = figure(axis(as_text(name), **kind), axis(as_text(score.label)))
    others = [point for point in finished if not is_featured(view, point[0])]
    chart.add_traces([dots(view, "finished", others, color=COLOURS["search"]), *featured_dots(view, finished)])
    # A trial without a final score is marked below the plot's points, on an axis of its own.
    chart.update_layout(yaxis={"domain": [0.12, 1]}, yaxis2={"domain": [0, 0.06], "visible": False})
    for status, look in (("pruned", {"symbol": "triangle-down-open"}), ("diverged", {"symbol": "x", "color": FAULT})):
        if points := [(trial, x_of(trial), 0) for trial in trials if trial.status == status]:
            chart.add_trace(dots(view, status, points, **{"color": COLOURS["baseline"]} | look).update(yaxis="y2"))
    best = ""
    if view.best:
        value = params_of(view.best, view.state).get(name)
        best = f", and {view.best.id} " + ("ignores it" if value is None else f"has {param_value(value)}")
    return Chart(key, title, f"The recipe has {param_value(usual)}{best}. The other settings vary too.", chart)
