"""A bucket's all-reduce begins during the last backward pass, and never before its gradients are complete."""

import json
import re
from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support import CPU, SHARED, demo_text, spec_of
from tests.trainers.ranks import on_ranks
from trainers._api import buckets
from trainers._api.buckets import buckets_of
from trainers._api.distributed import Group
from trainers._api.settings import Settings
from trainers._darknet.cfg import parse_cfg
from trainers._darknet.project import read_project
from trainers._engine.gradient_buffer import GradientBuffer
from trainers._engine.session import TrainSession
from trainers._loader.loader import requests_of
from trainers._loader.multiscale import input_shapes
from trainers._monitor.stopwatch import Stopwatch

CUDA = torch.device("cuda", 0)
MIB = 2**20
# The GPU idles for about 50 ms, so that the host has queued a whole update before the GPU begins it.
HEAD_START_CYCLES = 10**8
TRACED_UPDATES = 7


def test_the_last_layers_go_first_and_small_runs_go_last():
    kernels, norms = [MIB // 2, 3 * MIB, 8 * MIB, 8 * MIB], [1000] * 4
    assert buckets_of(kernels + norms, [0, 1, 2, 3] * 2) == [
        range(3, 4),
        range(2, 3),
        range(1, 2),
        range(4, 8),
        range(1),
    ]
    assert buckets_of([1000] * 8, [0, 1, 2, 3] * 2) == [range(8)]


@given(st.lists(st.tuples(st.integers(4, 4 * MIB), st.integers(0, 9)), min_size=1))
def test_each_gradient_is_in_one_bucket(gradients):
    found = buckets_of(*zip(*gradients, strict=True))
    assert sorted(index for bucket in found for index in bucket) == list(range(len(gradients)))


@dataclass(frozen=True)
class Twins(Group):
    """One of two ranks that get the same images. An all-reduce doubles what the tensor holds when it begins."""

    log: list = field(default_factory=list)

    def all_gather(self, value):
        return [value, value]

    def all_reduce(self, tensor):
        self.log.append(tensor.numel())
        tensor.mul_(2)

    def start_all_reduce(self, tensor):
        self.all_reduce(tensor)
        return torch.cuda.current_stream().record_event() if tensor.is_cuda else SimpleNamespace(wait=lambda: None)


@pytest.mark.parametrize(
    ("unused", "expected"),
    [
        (None, ["layer 3", 12 + 1, "layer 2", "layer 1", 8, "layer 0", 4]),
        (0, ["layer 3", 12 + 1, "layer 2", "layer 1", 8, 4]),
        (2, ["layer 3", 12 + 1, "layer 1", "layer 0", 8, 4]),
    ],
)
def test_buckets_begin_in_one_order_between_the_layers_of_the_last_pass(monkeypatch, unused, expected):
    """Three buckets have 12, 4 + 4 and 4 values. The loss's one term follows the last layer's."""
    monkeypatch.setattr("trainers._engine.gradient_buffer.buckets_of", lambda *_: [range(3, 4), range(1, 3), range(1)])
    group, parameters = Twins(0, 2, CPU, "gloo"), [torch.nn.Parameter(torch.ones(size)) for size in (4, 4, 4, 12)]
    buffer = GradientBuffer(parameters, range(4), 1, group)

    def run():
        x = torch.zeros(())
        for layer, parameter in enumerate(parameters):
            if layer != unused:
                x = x + parameter.sum()
                x.register_hook(lambda _, layer=layer: group.log.append(f"layer {layer}"))
        buffer.logged += 1
        buffer.backward([x], [torch.ones(())])

    run()
    assert group.log == [each for each in expected if isinstance(each, str)], "an earlier pass only accumulates"
    group.log.clear()
    with buffer.reducing(Stopwatch(by_events=False)):
        run()
    assert group.log == expected
    assert [set(each.grad.tolist()) for each in parameters] == [{0 if layer == unused else 4} for layer in range(4)]
    assert buffer.logged == 4


def summed_gradients(project, spec, device):
    """Returns the buffer after each update's all-reduce, and the number of all-reduces in an update."""
    group, sums, shapes = Twins(0, 2, device, "gloo"), [], input_shapes(project, spec.schedule, spec.seed)
    with closing(TrainSession(project, spec, group)) as session:
        list(session.start(shapes))
        updater = session.updater
        assert updater.forward_backward.execution == spec.execution
        updater._step = lambda _: sums.append(updater._buffer.whole.clone())
        for update in range(spec.schedule.images // spec.layout.global_batch):
            requests = requests_of(spec.layout, 0, updater.images_seen, [shapes[update % len(shapes)]])
            batches = list(session.loader.load(requests))
            if device == CUDA:
                torch.cuda._sleep(HEAD_START_CYCLES)
            updater.update(iter(batches))
        count = len(group.log)
        updater.observe(batches[0])
        updater.gradient_of(batches[0])
        updater.prepare_network_only(batches[0])
        updater.update_network_only(batches[0])
        assert len(group.log) == count, "only an update all-reduces"
    return torch.stack(sums[:-1]).nan_to_num(0, 0, 0), count / (update + 1)


@pytest.mark.parametrize(
    ("device", "execution", "precision", "optimizer"),
    [
        *(pytest.param(CPU, "eager", "fp32", each, id=each) for each in ("recipe", "adamw", "muon")),
        pytest.param(CUDA, "eager", "fp32", "adamw", id="cuda-eager", marks=pytest.mark.gpu),
        pytest.param(CUDA, "graphed", "fp32", "recipe", id="cuda-graphed", marks=pytest.mark.gpu),
        pytest.param(CUDA, "graphed", "fp16", "muon", id="cuda-graphed-fp16", marks=pytest.mark.gpu),
    ],
)
def test_no_bucket_is_summed_before_it_is_complete(
    varied_project, monkeypatch, device, execution, precision, optimizer
):
    """The weights stay as they are. The input size changes with each update, and the first layers thaw midway."""
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    options = {"execution": execution, "precision": precision, "settings": Settings(optimizer=optimizer)}
    spec = spec_of(varied_project, (2, 8, 2), 5, **options)
    at_once, count = summed_gradients(varied_project, spec, device)
    assert count == 1

    def error():
        in_buckets, count = summed_gradients(varied_project, spec, device)
        assert count >= 3
        return float((in_buckets - at_once).norm() / at_once.norm())

    monkeypatch.setattr(buckets, "_FEWEST_BYTES", 1024)
    right = error()
    # On a GPU the all-reduce no longer waits for its event. On the CPU it begins one bucket ahead.
    start = GradientBuffer._start
    if device == CUDA:
        monkeypatch.setattr(GradientBuffer, "_start", lambda self, n: start(without_waiting(self), n))
    else:
        monkeypatch.setattr(GradientBuffer, "_start", lambda self, n: start(self, min(n + 1, len(self._buckets))))
    too_early = error()
    print("relative error of the summed gradients, and if buckets begin too early:", right, too_early)
    assert right <= (1e-2 if device == CUDA else 0)
    assert too_early > 0.05


def without_waiting(buffer):
    buffer._events[:] = [SimpleNamespace(record=each.record, wait=lambda _: None) for each in buffer._events]
    return buffer


def traced_project(demo_data):
    """Returns yolov4-tiny, or without the reference data the demo's network with eight times the filters."""
    if (path := SHARED / "darknet-cfg" / "yolov4-tiny.cfg").exists():
        text = path.read_text().replace("classes=80", "classes=3").replace("filters=255", "filters=24")
        return "yolov4-tiny", read_project(parse_cfg(text, path), demo_data, None)
    text = demo_text(width=416, height=416)
    text = re.sub(r"filters=(\d+)(?=\nsize=3)", lambda found: f"filters={8 * int(found[1])}", text)
    return "the widened demo", read_project(parse_cfg(text, Path("net.cfg")), demo_data, None)


def traces(group, project, spec):
    """Returns the profiler's events for some updates in buckets, and for some with one all-reduce after the pass."""
    found, on_gpu = [], group.device == CUDA
    activity = torch.profiler.ProfilerActivity.CUDA if on_gpu else torch.profiler.ProfilerActivity.CPU
    for fewest_bytes in (buckets._FEWEST_BYTES, 2**40):
        buckets._FEWEST_BYTES = fewest_bytes
        with closing(TrainSession(project, spec, group)) as session, TemporaryDirectory() as folder:
            list(session.start([project.input]))
            assert session.updater.forward_backward.execution == spec.execution
            batches = list(session.loader.load(requests_of(spec.layout, group.rank, 0, [project.input])))
            for _ in range(2):  # NCCL connects and loads its kernels at their first use.
                session.updater.update(iter(batches))
            group.wait_for_device()
            with torch.profiler.profile(activities=[activity]) as profiler:
                for _ in range(TRACED_UPDATES):
                    if on_gpu:
                        torch.cuda._sleep(HEAD_START_CYCLES)
                    session.updater.update(iter(batches))
                    group.wait_for_device()
            profiler.export_chrome_trace(f"{folder}/trace.json")
            events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
            found.append([each for each in events if each.get("cat") == "kernel"])
    return found


def overlaps(kernels):
    """Returns figures for each traced update of two passes, except the first, during which the profiler starts."""
    launches, reductions = defaultdict(list), []
    for kernel in sorted(kernels, key=lambda kernel: kernel["ts"]):
        if "nccl" in kernel["name"].lower():
            reductions.append(kernel["ts"])
        elif "multi_tensor_apply" not in kernel["name"]:  # Those only add finished gradients to the buffer.
            launches[kernel["args"]["correlation"]].append(kernel)
    # Only the kernels of a CUDA graph share their launch.
    passes = [launch for launch in launches.values() if len(launch) > 20][2 - 2 * TRACED_UPDATES :]
    assert len(passes) == 2 * TRACED_UPDATES - 2, [len(launch) for launch in launches.values()]
    for first, last in zip(passes[::2], passes[1::2], strict=True):
        began = next(at for at in reductions if at > first[0]["ts"])
        ended = max(kernel["ts"] + kernel["dur"] for kernel in last)
        assert began > last[0]["ts"], "only the last pass is all-reduced"
        yield {
            "kernels of the pass": len(last),
            "of which after the first NCCL kernel began": sum(kernel["ts"] > began for kernel in last),
            "ms of the pass": (ended - last[0]["ts"]) / 1000,
            "ms from the first NCCL kernel to its end": (ended - began) / 1000,
        }


@pytest.mark.gpu
def test_a_trace_shows_nccl_beginning_before_the_backward_pass_ends(demo_data):
    """The ranks take turns on one GPU, which stretches the milliseconds and leaves the order of one rank's kernels."""
    name, project = traced_project(demo_data)
    spec = spec_of(project, (2, 256, 2), 20, 0.0, precision="bf16", execution="graphed")
    in_buckets, at_once = (list(overlaps(each)) for each in on_ranks(2, CUDA, traces, project, spec))
    for kind, updates in (("in buckets", in_buckets), ("at once", at_once)):
        print(f"\n{name}, micro-batch {spec.layout.micro_batch}, all-reduced {kind}, in each update:")
        for figure in updates[0]:
            print(f"  {figure}:", *(f"{each[figure]:.4g}" for each in updates))
    after = "of which after the first NCCL kernel began"
    assert median(each[after] for each in in_buckets) >= 5
    assert max(each[after] for each in at_once) == 0
