"""Measures what share of the GPU's memory bandwidth and arithmetic a training uses, end to end.

    python -m benchmarks.speed.utilization DATA yolov4-tiny.cfg [--subdivisions 1]

The bandwidth comes from the GPU's own counters, which NVML reads on an H100 or a later GPU. The arithmetic is that of
the convolutions and matrix products, forward and backward. Each is compared with this GPU's practical limit, which a
large copy and a large bf16 matrix product set in the same run.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

import pynvml
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.speed.__main__ import adapted, show
from benchmarks.speed.native import Case, only_rank, trial_of
from benchmarks.speed.turns import Results
from trainers._datasets.reading import read_dataset
from trainers._engine.session import TrainSession
from trainers._loader.loader import requests_of
from trainers._monitor.cuda import gpu_uuid

# The counters need seconds: in 0.3 s, they showed a copy at 76% of the bandwidth when its time said 90%.
_TRAINING_S, _LIMIT_S = 5, 2
_COPIED_BYTES, _MATRIX_SIDE = 2**31, 8192
_METRICS = (pynvml.NVML_GPM_METRIC_DRAM_BW_UTIL, pynvml.NVML_GPM_METRIC_ANY_TENSOR_UTIL)


class Usage(NamedTuple):
    calls_per_s: float
    bandwidth: float
    """The memory traffic, as a share of the data sheet's bandwidth."""
    tensor_cores: float
    """The share of the time in which they were busy."""


def usage_of(work: Callable[[], object], seconds: float) -> Usage:
    """Calls `work` over and over for so long, and reads the GPU's counters before and after."""
    pynvml.nvmlInit()
    gpu, query = pynvml.nvmlDeviceGetHandleByUUID(gpu_uuid(0)), pynvml.c_nvmlGpmMetricsGet_t()
    query.version, query.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, len(_METRICS)
    for metric, number in zip(query.metrics, _METRICS, strict=False):
        metric.metricId = number
    work()
    torch.cuda.synchronize()
    query.sample1 = pynvml.nvmlGpmSampleGet(gpu, pynvml.nvmlGpmSampleAlloc())
    began, calls = time.perf_counter(), 0
    while time.perf_counter() - began < seconds:
        work()
        calls += 1
    torch.cuda.synchronize()
    calls_per_s = calls / (time.perf_counter() - began)
    query.sample2 = pynvml.nvmlGpmSampleGet(gpu, pynvml.nvmlGpmSampleAlloc())
    metrics = pynvml.nvmlGpmMetricsGet(query).metrics[: len(_METRICS)]
    if errors := [metric.nvmlReturn for metric in metrics if metric.nvmlReturn]:
        raise pynvml.NVMLError(errors[0])
    return Usage(calls_per_s, *(metric.value / 100 for metric in metrics))


def _backward_flops(output: torch.Size, _: torch.Size, weight: torch.Size, *rest: Any, **__: Any) -> int:
    """Counts a convolution's backward pass. PyTorch's own count is too high for one with groups."""
    for_input, for_weight, _for_bias = rest[-1]
    return int(2 * output.numel() * weight[1:].numel() * (for_input + for_weight))


def utilization(name: str, case: Case, wait_for_turn: Callable[[], None]) -> Results:
    """A `Job`, once it has its name and case."""
    project, spec = trial_of(case)
    with only_rank() as group, closing(TrainSession(project, spec, group)) as session:
        list(session.start([project.input]))
        started, updater = session.started(), session.updater
        if started.fallbacks:
            raise RuntimeError(f"{name}: {started.fallbacks}")
        wait_for_turn()
        batches = session.loader.load(requests_of(spec.layout, 0, 0, repeat(project.input)))
        training = usage_of(partial(updater.update, batches), _TRAINING_S)
        updater.forward_backward.choose("eager")
        counter = FlopCounterMode(display=False, custom_mapping={torch.ops.aten.convolution_backward: _backward_flops})
        with counter:
            updater.forward_backward.run(session.sample(project.input), updater.stopped_layers()[0], with_loss=False)
        source = torch.randint(256, (_COPIED_BYTES,), dtype=torch.uint8, device=group.device)
        copying = usage_of(source.clone, _LIMIT_S)
        matrix = torch.randn(_MATRIX_SIDE, _MATRIX_SIDE, dtype=torch.bfloat16, device=group.device)
        multiplying = usage_of(partial(torch.mm, matrix, matrix), _LIMIT_S)

    images_per_s = training.calls_per_s * spec.layout.global_batch
    flops_per_image = counter.get_total_flops() / spec.layout.micro_batch
    most_flops_per_s = 2 * _MATRIX_SIDE**3 * multiplying.calls_per_s
    figures = {
        "device_name": started.device_name,
        "images_per_s": [images_per_s],
        "bandwidth_of_data_sheet": training.bandwidth,
        "bandwidth_of_copy": training.bandwidth / copying.bandwidth,
        "copy_of_data_sheet": copying.bandwidth,
        "copy_tb_per_s": 2 * _COPIED_BYTES * copying.calls_per_s / 1e12,
        "gflop_per_image": flops_per_image / 1e9,
        "arithmetic_of_matrix_product": images_per_s * flops_per_image / most_flops_per_s,
        "matrix_product_tflop_per_s": most_flops_per_s / 1e12,
        "tensor_cores_busy": training.tensor_cores,
    }
    yield name, figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("cfg", type=Path, help="a stock cfg of Darknet, which is trained at batch 64")
    parser.add_argument("--subdivisions", type=int, default=1)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        cfg = adapted(given.cfg, len(read_dataset(given.data).classes), Path(scratch))
        for name, figures in utilization(cfg.stem, Case(cfg, given.data, given.subdivisions), lambda: None):
            show(name, figures)


if __name__ == "__main__":
    main()
