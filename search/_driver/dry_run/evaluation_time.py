"""Predicts the time of one evaluation on any number of GPUs."""

from statistics import median_low

from search._plan.plan import Plan

# Profiles do not time the matching of detections to labels. These are fitted to `python -m benchmarks.scoring`.
_SCORING_S_PER_IMAGE, _SCORING_S_PER_LABEL = 100e-6, 10e-6


def evaluation_s(plan: Plan, gpus: int) -> float:
    """Returns the seconds of one evaluation on `gpus` GPUs, or 0 if no profile lasted until one.

    The native trainer splits calibration and detection among the ranks, and then rank 0 scores alone. Another
    program's profile times a whole evaluation, and nothing is assumed about how it is split.
    """
    timed = [(each.gpus, each.predicted_eval_s) for each in plan.perf_model.measured.values() if each.predicted_eval_s]
    if not timed:
        return 0
    nearest = max((count for count, _ in timed if count <= gpus), default=min(timed)[0])
    seconds = median_low(seconds for count, seconds in timed if count == nearest)
    return seconds * nearest / gpus + scoring_s(plan) if plan.trainer.gradient_bytes else seconds


def scoring_s(plan: Plan) -> float:
    """Returns the seconds for which the other ranks wait while rank 0 computes the mAP."""
    split = plan.trainer.dataset.val
    return len(split) * _SCORING_S_PER_IMAGE + int(split.starts[-1]) * _SCORING_S_PER_LABEL
