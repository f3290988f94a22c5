"""What people read on a run in MLflow: its name, which is short enough for a legend, its description and its colour."""

import re
import zlib
from collections.abc import Mapping

from search._core.formatting import configuration
from search._core.state import SweepState
from search._core.trial import Trial
from search._mlflow import links

NAME_TAG, DESCRIPTION_TAG = "mlflow.runName", "mlflow.note.content"
_CHECKSUMS = "text_checksums"
_FIRST_RELEASES_NAME = re.compile(r"t\d+ \w+: .*, rate [\d.e+-]+(, warm-up ×[\d.]+)?")
# MLflow would pick colours by run id, and may give the winner that of the baseline.
_WINNER, _BASELINE = "#d62728", "#707070"
_OTHERS = ("#1f77b4", "#2ca02c", "#9467bd", "#17becf", "#bcbd22", "#e377c2", "#ffb347", "#8c564b", "#9ecae1")
_MARKDOWN = re.compile(r"[<>&*_\[\]`\\#|~!]")
_LONGEST_PROSE = 4500
"""With the links, a description then stays within the 5,000 characters that every MLflow allows a tag."""


def of_trial(state: SweepState, trial: Trial, present: Mapping[str, str]) -> dict[str, str]:
    """Returns the tags to set on a trial's run, whose tags are `present`."""
    colour = _WINNER if trial.id == state.get("best") else _OTHERS[trial.number % len(_OTHERS)]
    texts = {
        NAME_TAG: _trial_name(state, trial),
        DESCRIPTION_TAG: _trial_description(state, trial),
        "mlflow.runColor": _BASELINE if trial.role == "baseline" else colour,
    }
    return unless_edited(texts, present)


def unless_edited(texts: Mapping[str, str], present: Mapping[str, str]) -> dict[str, str]:
    """Returns `texts` without those that a user has changed in the UI, and the tag by which we can tell next time."""
    checksums = present.get(_CHECKSUMS, "").split()

    def is_ours(text: str) -> bool:
        return _checksum(text) in checksums or bool(_FIRST_RELEASES_NAME.fullmatch(text))

    free = {key: text for key, text in texts.items() if key not in present or is_ours(present[key])}
    return free | {_CHECKSUMS: " ".join(map(_checksum, free.values()))} if free else {}


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode(errors='replace')):08x}"


def _trial_name(state: SweepState, trial: Trial) -> str:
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
    """Returns Markdown. The links come first, since MLflow folds all but a few lines away."""
    prose = _prose(state.get("reason") or "The sweep is running.", state.get("cost"), *state.get("caveats", []))
    return "\n\n".join(filter(None, [_links(state), prose]))


def _trial_description(state: SweepState, trial: Trial) -> str:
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
    return _prose(text, "The scores are from the validation set.", state.get("reason"))


def _prose(*paragraphs: str | None) -> str:
    escaped = (_MARKDOWN.sub(lambda match: f"&#{ord(match[0])};", text) for text in paragraphs if text)
    return "\n\n".join(escaped)[:_LONGEST_PROSE]


def _links(state: SweepState) -> str:
    ids = state["mlflow"]
    if "run_id" not in ids:
        return ""
    sweep = ids["experiment_id"], ids["run_id"]
    return f"Compare the trials in [charts]({links.charts_page(*sweep)}) or in [a table]({links.table_page(*sweep)})."
