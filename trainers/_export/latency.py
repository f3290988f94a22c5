"""Measures each format's latency, size and mAP."""

import os
import platform
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from importlib import metadata
from itertools import cycle, islice
from time import perf_counter
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from trainers._datasets.dataset import Split
from trainers._datasets.detection_limits import detection_limits
from trainers._evaluation.detection import Forward, detect_with
from trainers._evaluation.scoring import score
from trainers._export.exporter import Exporter
from trainers._export.formats import ExportError, runtime_errors
from trainers._export.interface import LARGEST_BATCH, size_of
from trainers._export.runner import Runner
from trainers._monitor.processor import processor_name

WARM_UP_CALLS = 20


@dataclass(frozen=True)
class Measurement:
    """One format's results. The field names are public: they appear in the JSON output and in MLflow."""

    format: str
    status: Literal["ok", "failed_check", "not_run"] = "ok"
    reason: str | None = None
    device: str | None = None
    median_ms: float | None = None
    p99_ms: float | None = None
    size_bytes: int | None = None
    map50: float | None = None
    map50_95: float | None = None


def measure_reference(exporter: Exporter, split: Split, runs: int, size_bytes: int) -> Measurement:
    return _measure(Measurement("pytorch", size_bytes=size_bytes), exporter.reference, exporter, split, runs)


def measure_format(kind: str, exporter: Exporter, split: Split, runs: int) -> Measurement:
    """Exports and measures one format.

    A file that fails its check is still measured, since its mAP shows what the failure costs.
    """
    try:
        exported = exporter.export(kind)
        check = exported.check
        row = Measurement(kind, size_bytes=size_of(exported.content))
        if not check.passed:
            row = replace(row, status="failed_check", reason=str(check))
        with runtime_errors():
            return _measure(row, exported.runner, exporter, split, runs)
    except ExportError as error:
        return Measurement(kind, status="not_run", reason=str(error))


def _measure(row: Measurement, runner: Runner, exporter: Exporter, split: Split, runs: int) -> Measurement:
    inference = exporter.inference
    median_ms, p99_ms = time_calls(runner.forward, exporter.images.split(1), runs)
    limits = detection_limits(split)
    detections = detect_with(runner.forward, inference, split.images, limits, LARGEST_BATCH, exporter.threads)
    found = score(split, detections, inference.classes)
    return replace(
        row, device=runner.device, median_ms=median_ms, p99_ms=p99_ms, map50=found.map50, map50_95=found.map50_95
    )


def time_calls(forward: Forward, inputs: Iterable[Tensor], runs: int) -> tuple[float, float]:
    """Returns the median and the 99th percentile of the latency of `runs` calls, in milliseconds."""
    times = []
    for images in islice(cycle(inputs), WARM_UP_CALLS + runs):
        start = perf_counter()
        forward(images)
        times.append(1000 * (perf_counter() - start))
    timed = times[WARM_UP_CALLS:]
    return float(np.median(timed)), float(np.percentile(timed, 99, method="inverted_cdf"))


def hardware(threads: int) -> dict[str, Any]:
    """Describes the machine. Call it before measuring, so that the load average shows only other processes."""
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    return {"cpu": processor_name(), "threads": threads, "gpu": gpu, "load_average": round(os.getloadavg()[0], 2)}


def versions() -> dict[str, str]:
    """Returns the software versions. Call it after measuring, because it lists only the runtimes that were imported."""
    found = {"python": platform.python_version()}
    found |= {ours.name: ours.version for ours in metadata.distributions(name="yolosweep")}
    for name in ("torch", "onnx", "onnxruntime", "tensorrt", "tensorflow"):
        if module := sys.modules.get(name):
            found[name] = str(module.__version__)
    if "tensorflow" in found:
        found |= {converter.name: converter.version for converter in metadata.distributions(name="onnx2tf")}
    if torch.cuda.is_available():
        found |= {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version())}
    return found
