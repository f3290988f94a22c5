"""What people read on a run in MLflow: its name, which is short enough for a legend, and its description."""

import re

from search._core.formatting import configuration
from search._core.state import SweepState
from search._core.trial import Trial
from search._mlflow import links

_MARKDOWN = re.compile(r"[<>&*_\[\]`\\#|~!]")
_LONGEST_PROSE = 4500
"""With the links, a description then stays within the 5,000 characters that every MLflow allows a tag."""


def trial_name(state: SweepState, trial: Trial) -> str:
    if trial.role == "train":
        return f"{trial.id} training"
    if trial.rerun_of:
        return f"{trial.id} reruns {trial.rerun_of}"
    if trial.role == "baseline":
        return f"{trial.id} baseline"
    if trial.id == state.get("best"):
        return f"{trial.id} winner"
    return f"{trial.id} linear" if trial.role == "linear" else f"{trial.id} batch {trial.global_batch}"


def sweep_description(state: SweepState) -> str:
    """Returns the verdict, the links to the trials, the cost and the caveats, as Markdown."""
    verdict = _prose(state.get("reason") or "The sweep is running.")
    more = _prose(state.get("cost"), *state.get("caveats", []))[: _LONGEST_PROSE - len(verdict)]
    return "\n\n".join(filter(None, [verdict, _links(state), more]))


def trial_description(state: SweepState, trial: Trial) -> str:
    """Returns what the trial tried, and for a sweep's winner the verdict, as Markdown."""
    if trial.role == "train":
        return _prose(f"The full training of the sweep's winner {trial.id}: {configuration(trial)}.")
    won = trial.id == state.get("best")
    return "\n\n".join(
        filter(None, [_prose(f"{configuration(trial)}.", state.get("reason") if won else None), _links(state)])
    )


def model_description(state: SweepState, trial: Trial, images_seen: int) -> str:
    """`trial` made the weights."""
    whose = "the full training of the winner" if trial.role == "train" else "the trial"
    text = f"The weights of {whose} {trial.id} after {images_seen:,} images: {configuration(trial)}."
    return _prose(
        text, "The scores are from the validation set, and those named test from the test set.", state.get("reason")
    )


def _prose(*paragraphs: str | None) -> str:
    escaped = (_MARKDOWN.sub(lambda match: f"&#{ord(match[0])};", text) for text in paragraphs if text)
    return "\n\n".join(escaped)[:_LONGEST_PROSE]


def _links(state: SweepState) -> str:
    ids = state["mlflow"]
    if "run_id" not in ids:
        return ""
    sweep = ids["experiment_id"], ids["run_id"]
    return f"Compare the trials in [charts]({links.charts_page(*sweep)}) or in [a table]({links.table_page(*sweep)})."
