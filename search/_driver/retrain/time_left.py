"""Predicts the rest of a training, for its own progress line and for `yolosweep status`."""

from collections.abc import Sequence
from statistics import median_low

from search._core.trial import Trial


def evaluation_s(trial: Trial) -> float | None:
    return median_low(each["eval_s"] for each in trial.evaluations) if trial.evaluations else None


def time_left(trial: Trial, images: int, evaluate_at: Sequence[int], predicted_eval_s: float | None) -> float | None:
    """Returns the seconds until the trial has `images`. `predicted_eval_s` applies until it has timed an evaluation."""
    if not trial.images_per_s:
        return None
    evaluations = sum(point > trial.images_seen for point in evaluate_at)
    eval_s = evaluation_s(trial) or predicted_eval_s or 0
    return max(0, images - trial.images_seen) / trial.images_per_s + evaluations * eval_s
