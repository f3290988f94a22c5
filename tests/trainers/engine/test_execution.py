"""Compiled code and CUDA graphs give the same update as eager execution, and fall back to it when they fail."""

from dataclasses import replace
from statistics import median

import numpy as np
import pytest
import torch

from tests.support import CPU, demo_project, spec_of, started_of
from tests.trainers.ranks import run_ranks
from trainers._api.messages import Profiled, Progress
from trainers._api.settings import Settings
from trainers._engine import profile as profiling
from trainers._engine.loop import train
from trainers._engine.session import TrainSession
from trainers._loader.loader import BatchLoader
from trainers._model.network import Network

CUDA = torch.device("cuda", 0)


def distance(project, first, second):
    """Returns the distance between two trials' weights and statistics, relative to how far the first has moved."""
    start = Network(project.architecture).weights(0).to_bytes()
    start, first, second = (np.frombuffer(x, "<f4", offset=20) for x in (start, first[-1].weights, second[-1].weights))
    network = Network(project.architecture)
    for block in network.blocks.values():
        for tensor in block.stored():
            tensor.data.fill_(tensor.requires_grad)
    trained = np.frombuffer(network.weights(0).to_bytes(), "<f4", offset=20) == 1
    parts = (trained, ~trained)
    return max(np.linalg.norm((first - second)[part]) / np.linalg.norm((first - start)[part]) for part in parts)


def augment_on_cpu():
    """Forces CPU augmentation. The GPU's rounds differently, which would hide a small fault in the update."""
    BatchLoader.augment_on_gpu = BatchLoader.augment_on_cpu


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "backend"), [(1, "nccl"), (2, "gloo")])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.1)])
def test_the_fast_paths_give_the_eager_update(ranks, backend, precision, tolerance):
    """In bf16, a fused kernel rounds once where eager ones round at each step."""
    project = demo_project("mosaic=1", iou_loss="ciou")
    spec = spec_of(project, (ranks, 32, 4 // ranks), 4, 0.001, precision=precision, cpus=2)
    specs = [replace(spec, execution=execution) for execution in ("eager", "graphed", "compiled")]
    eager, *fast = (reports for reports, _ in run_ranks(project, specs, CUDA, backend, augment_on_cpu))
    assert [(started_of(each).execution, started_of(each).backend) for each in fast] == [
        ("graphed", backend),
        ("compiled", backend),
    ]
    assert all(started_of(each).fused_layers for each in fast)
    distances = [distance(project, eager, each) for each in fast]
    print(f"{ranks} {backend} ranks in {precision}, relative distance when graphed and compiled:", *distances)
    assert max(distances) < tolerance
    losses = [[report.loss for report in each if isinstance(report, Progress)] for each in (eager, *fast)]
    assert losses[1:] == [pytest.approx(losses[0], rel=tolerance)] * 2


@pytest.mark.gpu
@pytest.mark.parametrize(("optimizer", "tolerance"), [("recipe", 1e-3), ("adamw", 0.05), ("muon", 0.05)])
def test_graphs_follow_sizes_thaws_and_dropout(alone, monkeypatch, varied_project, optimizer, tolerance):
    """AdamW and Muon give the smallest parts of a gradient a full step, so they magnify its rounding errors."""
    monkeypatch.setattr(BatchLoader, "augment_on_gpu", BatchLoader.augment_on_cpu)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    spec, group = spec_of(varied_project, (1, 8, 2), 10, 0.001, precision="fp32"), alone(CUDA)
    spec = replace(spec, settings=Settings(optimizer=optimizer))
    eager, graphed = (list(train(varied_project, replace(spec, execution=x), group)) for x in ("eager", "graphed"))
    assert started_of(graphed).execution == "graphed"
    assert distance(varied_project, eager, graphed) < tolerance


def test_the_network_and_the_loss_each_trace_whole_and_once_for_all_trials_of_a_micro_batch(alone, monkeypatch):
    graphs, compile_ = [], torch.compile

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda function, options, **more: compile_(function, backend=backend, **more))
    project, group = demo_project(iou_loss="ciou"), alone()
    spec = spec_of(project, (1, 16, 2), 3, 0.001)
    compiled = list(train(project, replace(spec, execution="compiled"), group))
    assert (started_of(compiled).execution, started_of(compiled).fallbacks) == ("compiled", ())
    assert distance(project, list(train(project, spec, group)), compiled) < 1e-5
    session = TrainSession(project, spec_of(project, (1, 8, 1), 3, 0.002, execution="compiled", seed=1), group)
    list(session.start([project.architecture.input]))
    assert len(graphs) == 2


def fail_to_compile_on_the_second_rank():
    def compile_(function, **_):
        return function if torch.distributed.get_rank() == 0 else lambda *_: 1 / 0

    torch.compile = compile_


def test_if_one_rank_cannot_compile_all_fall_back_and_say_why():
    project = demo_project()
    spec = spec_of(project, (2, 16, 1), 2)
    specs = [spec, replace(spec, execution="compiled")]
    (eager, _), (fallen, _) = run_ranks(project, specs, CPU, prepare=fail_to_compile_on_the_second_rank)
    assert started_of(fallen).execution == "eager"
    assert started_of(fallen).fallbacks == ("execution: compiled failed (ZeroDivisionError: division by zero)",)
    assert fallen[-1].weights == eager[-1].weights


def test_a_profile_counts_loading_end_to_end_and_not_in_the_ceiling(alone, monkeypatch):
    now, load = [0.0], BatchLoader.load

    def slow_load(loader, requests):
        for batch in load(loader, requests):
            now[0] += 1 / 16
            yield batch

    def slow_pass(*_, **__):
        now[0] += 3 / 16

    monkeypatch.setattr(BatchLoader, "load", slow_load)
    monkeypatch.setattr("trainers._engine.forward_backward.ForwardBackward.run", slow_pass)
    monkeypatch.setattr("trainers._engine.session.perf_counter", lambda: now[0])
    project = demo_project()
    *_, profiled = profiling.profile(project, spec_of(project, (1, 24, 2), 1), alone())
    assert isinstance(profiled, Profiled)
    assert (median(profiled.images_per_s), median(profiled.network_only_images_per_s)) == (48, 64)


def test_a_ceiling_that_cannot_be_measured_costs_no_trial(alone, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr("trainers._engine.update.Updater.prepare_network_only", fail)
    project = demo_project()
    *_, finished = train(project, spec_of(project, (1, 2, 1), 50, 1e-4), alone())
    assert (len(finished.weights) > 0, finished.network_only_images_per_s) == (True, None)
