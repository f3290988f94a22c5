"""Turns a trainer's reports into the points of named curves."""

import re
import time
from collections.abc import Iterator

from search._store.database import Point
from trainers._api.messages import Evaluated, GpuSample, Progress

MEASURES = (
    *("images_seen", "updates", "train_s", "images_per_s", "data_wait_share"),
    *("peak_memory_mib", "power_w", "energy_j"),
)
"""The fields that `Progress`, `Trial` and the curves share."""
ACCURACIES = ("map50", "map50_95", "precision", "recall")
"""The fields that `Score`, `Trial` and the curves share."""
SCHEDULED_RATE = "scheduled_lr"
_OURS = re.compile(f"{'|'.join(MEASURES)}|{SCHEDULED_RATE}|eval_s|speedup.*|metric_delta.*|predicted_.*|system/.*")
_BYTES_PER_MB, _BYTES_PER_MIB = 10**6, 2**20


def points(trial_id: str, report: Progress | Evaluated) -> Iterator[Point]:
    """Yields a point for each value in the report that was measured."""
    now = time.time()
    if isinstance(report, Progress):
        values = {key: getattr(report, key) for key in ("loss", "learning_rate", *MEASURES)}
        values |= {f"{part}_loss": value for part, value in report.loss_parts.items()}
        values |= {curve_of(name): value for name, value in report.metrics.items()}
        for sample in report.gpu_samples:
            yield from _gpu_points(trial_id, sample)
    elif report.score.metrics:  # `Progress` has brought them.
        values = {"eval_s": report.eval_s}
    else:
        values = {key: value for key, value in evaluation_values(report).items() if key != "images_seen"}
    yield from (Point(trial_id, key, report.images_seen, v, now) for key, v in values.items() if v is not None)


def curve_of(metric: str) -> str:
    """Returns the name of a reported metric's curve: its own, unless MLflow would refuse it or one of ours has it."""
    parts = re.sub(r"[^\w. /-]", "_", metric).split("/")
    name = "/".join(part if part and not part.startswith(".") else f"_{part}" for part in parts)[:240].rstrip("/")
    return f"reported/{name}" if _OURS.fullmatch(name) else name


def metric_of(curve: str) -> str:
    """Returns a curve's name in MLflow, where `learning_rate` is the param: the rate before warm-up and decay."""
    return SCHEDULED_RATE if curve == "learning_rate" else curve


def evaluation_values(report: Evaluated) -> dict[str, float]:
    if report.score.metrics:
        return {"images_seen": report.images_seen, **report.score.metrics, "eval_s": report.eval_s}
    noise = report.gradient_noise
    return {
        "images_seen": report.images_seen,
        **{key: value for key in ACCURACIES if (value := getattr(report.score, key)) is not None},
        "eval_s": report.eval_s,
    } | ({"gradient_variance": noise.variance, "gradient_signal": noise.signal} if noise else {})


def _gpu_points(trial_id: str, sample: GpuSample) -> Iterator[Point]:
    # The first three have the names and units of MLflow's own system metrics.
    values = {
        "utilization_percentage": sample.utilization_percent,
        "memory_usage_megabytes": sample.memory_mib and sample.memory_mib * _BYTES_PER_MIB / _BYTES_PER_MB,
        "power_usage_watts": sample.power_w,
        "energy_joules": sample.energy_j,
        "sm_clock_mhz": sample.sm_clock_mhz,
        "temperature_celsius": sample.temperature_c,
        "throttled": sample.throttled,
        "sampled_seconds": sample.seconds,
    }
    for name, value in values.items():
        if value is not None:
            yield Point(trial_id, f"system/gpu_{sample.rank}_{name}", sample.images_seen, value, sample.unix_time)
