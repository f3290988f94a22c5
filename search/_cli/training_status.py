"""What `yolosweep status` shows of a training that `yolosweep train` has begun."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from search._core.formatting import configuration, last_line, rough_duration
from search._core.published import published
from search._core.trial import Trial
from search._driver.retrain.time_left import time_left
from search._driver.retrain.weights import best_and_last
from search._report.stored_result import RESULT, stored_result
from search._store.database import SweepDatabase
from search._store.folder import standing
from trainers._io.files import is_file


def training_status(folder: Path) -> tuple[dict[str, Any], str]:
    """Returns the training in `folder` as a JSON document, and as text."""
    with closing(SweepDatabase(folder)) as database:
        state, (status, trials) = database.state, standing(folder, database)
    trial, images, claim, left = next(iter(trials), None), None, None, None
    if is_file(folder / RESULT):  # The driver writes it a moment after sweep.db.
        with stored_result(folder) as result:
            # A training that 0.1.0 stored always has the recipe's length, and names only that.
            images, claim = int(result.get("images") or result["recipe_images"]), result.get("claim")
            left = trial and time_left(trial, images, result.get("evaluate_at", ()), result.get("predicted_eval_s"))
    reason = state.get("reason") if status == state["status"] else "Its driver ended without a word."
    if trial and status != "running" and trial.status in ("diverged", "failed", "oom"):
        status, reason = "diverged" if trial.status == "diverged" else "failed", last_line(trial.reason)
    evaluated = best_and_last(trial.evaluations if trial else [])
    goes_on = status in ("running", "interrupted")
    document = {
        "winner": state["winner"]["trial"],
        "status": status,
        "reason": reason,
        "images": images,
        "images_seen": trial.images_seen if trial else 0,
        "predicted_time_left_s": left if goes_on else None,
        "best": evaluated.get("best"),
        "last": evaluated.get("last"),
        "claim": claim,
        "mlflow": state["mlflow"],
        "trial": trial and published(trial, state),
    }
    return document, "\n".join(_lines(document, trial))


def _lines(document: Mapping[str, Any], trial: Trial | None) -> Iterator[str]:
    yield f"Training of {document['winner']}: {document['status']}"
    if trial:
        yield configuration(trial)
        total = f" of {document['images']:,}" if document["images"] else ""
        left = f", a predicted {rough_duration(seconds)} left" if (seconds := document["predicted_time_left_s"]) else ""
        yield f"{trial.images_seen:,}{total} images{left}"
    for name, label in (("last", "Latest"), ("best", "Best")):
        if each := document[name]:
            yield f"{label} mAP@0.5 {each['map50']:.3f}, at {each['images_seen']:,} images"
    yield from filter(None, [document["claim"] and document["claim"]["text"], document["reason"]])
    if document["status"] in ("interrupted", "failed"):
        yield "Run `yolosweep train` on the sweep's folder again to resume it."
