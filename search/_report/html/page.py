"""Fills the page's template, which escapes everything except our own script and style and Plotly's script."""

import base64
import shlex
from datetime import UTC, datetime
from importlib import resources

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from search._core.formatting import outcome, some_of
from search._core.setting_names import changed_settings
from search._core.trial import Trial
from search._report.brief import brief_of, goal_of
from search._report.diagnosis import diagnose
from search._report.handover import Handover
from search._report.html import comparisons, curves, params
from search._report.html.figures import SERIES
from search._report.html.markers import with_exact_hovers
from search._report.html.measurements import tables
from search._report.html.samples import LEAST_SCORE, read_samples
from search._report.html.table import Column, columns, trial_tables
from search._report.html.verdict import css_class, recipe_diff
from search._report.losers import why_not
from search._report.view import View

_COMPARED = ("gpus", "global_batch", "subdivisions", "learning_rate", "batch", "nbs", "lr0", "epochs")


def as_html(view: View, csv: bytes) -> bytes:
    findings = diagnose(view.database)
    charts = [
        comparisons.accuracy_and_cost(view),
        *params.charts(view),
        comparisons.speed_up(view),
        *(comparisons.rate_and_batch(view, optimizer) for optimizer in view.optimizers),
        comparisons.memory(view),
        *curves.losses(view),
        curves.accuracy(view),
        curves.utilization(view, findings),
        *([comparisons.classes(view)] if view.state["classes"] else []),
    ]
    brief, handover = brief_of(view), Handover.stored(view.database)
    environment = Environment(
        loader=PackageLoader(__package__, "assets"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    files = resources.files(__package__) / "assets"
    page = environment.get_template("page.html").render(
        view=view,
        brief=brief,
        css_class=css_class(view),
        diff=recipe_diff(view),
        train_command=_command(view, "train"),
        ui_command=None if view.state["mlflow"]["tracking_uri"].startswith("http") else _command(view, "ui"),
        handover=handover,
        handover_notes=handover.caveats(view.database.capabilities) if handover else [],
        goal=goal_of(view),
        findings=findings,
        some_of=some_of,
        outcome=outcome,
        why_not=why_not,
        tables=tables(view),
        charts=charts,
        figures={chart.key: with_exact_hovers(chart.figure).to_plotly_json() for chart in charts if chart.figure},
        samples=read_samples(view.folder, len(view.state["classes"]), view.database.capabilities.weights_file)
        if view.finished and view.best
        else [],
        least_score=LEAST_SCORE,
        colours=SERIES,
        trial_tables=trial_tables(view),
        compared=_compared(view, brief.trials),
        csv=base64.b64encode(csv).decode(),
        provenance=_provenance(view),
        hardware=sorted({name for trial in view.trials if (name := trial.environment.get("device_name"))}),
        started=_date(view.state["started_at"]),
        written=_date(datetime.now(UTC).timestamp()),
        style=Markup((files / "page.css").read_text("utf-8")),
        script=Markup((files / "page.js").read_text("utf-8")),
        plotly=Markup(get_plotlyjs()),
    )
    return page.encode(errors="backslashreplace")


def _compared(view: View, trials: list[Trial]) -> list[Column]:
    """Returns the rows of the table that sets the verdict's trials side by side."""
    every, score = columns(view), view.goal.score
    tuned = [f"params.{name}" for trial in trials for name in trial.params]
    settings = [every[key] for key in dict.fromkeys([*_COMPARED, *changed_settings(trials), *tuned]) if key in every]
    costs = [every[key] for key in dict.fromkeys(["time", view.cost[0]]) if key in every]
    return [*settings, Column(score.label, view.mean_score, score.number), *costs]


def _command(view: View, name: str) -> str:
    return shlex.join(["yolosweep", name, str(view.folder.absolute())])


def _provenance(view: View) -> dict[str, object]:
    sweep = view.state["sweep"]
    trial = view.best or next((trial for trial in view.trials if trial.environment), None)
    lengths = ", times the trial's length" if view.lengths_differ else ""
    search = dict(sweep["search"])
    domains = search.pop("params", {})
    search |= {f"params.{name}": values for name, values in domains.items()}
    return {
        **{key: sweep[key] for key in ("cfg", "data", "weights", "seed") if sweep.get(key) not in (None, "")},
        **{f"search.{key}": _searched(values) for key, values in search.items()},
        "images per trial": f"{view.trial_images:,} of the recipe's {view.recipe_images:,}{lengths}",
        **{
            f"{name} set": "{images:,} images, {boxes:,} boxes".format(**split)
            for name, split in view.state["dataset"].items()
        },
        **(trial.environment if trial else {}),
        **view.state["versions"],
        **view.state["fingerprints"],
    }


def _searched(values: list[object] | dict[str, float]) -> str:
    return "{low:g} to {high:g}".format(**values) if isinstance(values, dict) else ", ".join(map(str, values))


def _date(unix_time: float) -> str:
    return f"{datetime.fromtimestamp(unix_time, UTC):%Y-%m-%d %H:%M} UTC"
