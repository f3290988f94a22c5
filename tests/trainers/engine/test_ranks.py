"""However the same micro-batches are spread over ranks and subdivisions, the update is the same."""

import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support import CPU, demo_project, demo_text, spec_of, started_of, with_few_validation_images
from tests.trainers.ranks import run_ranks
from trainers._api.messages import Evaluated, Layout, Progress
from trainers._api.settings import Settings
from trainers._darknet.cfg import parse_cfg
from trainers._darknet.project import read_project
from trainers._darknet.weights import read_weights
from trainers._engine import loop, session, update, validation
from trainers._engine.optim import muon
from trainers._evaluation.standalone import evaluate
from trainers._evaluation.trained import TrainedCfg
from trainers._model.network import Network

UPDATES = 4
UNLIKE_SEED = 1
CUDA = torch.device("cuda", 0)


def floats(weights):
    return np.frombuffer(weights, "<f4", offset=20)


def trained_part(project):
    """Returns which of the floats of a weights file are trained, and so are no batch-norm statistics."""
    network = Network(project.architecture)
    for block in network.blocks.values():
        for tensor in block.stored():
            tensor.data.fill_(tensor.requires_grad)
    return floats(network.weights(0).to_bytes()) == 1


@pytest.fixture(scope="module")
def project(demo_data):
    """A project with everything that draws random numbers: dropout, mosaic and a varying input size."""
    text = demo_text("mosaic=1\nresize_step=8", "random=1").replace("[shortcut]", "[dropout]\n\n[shortcut]")
    cfg = parse_cfg(text.replace("from=-2", "from=-3"), Path("net.cfg"))
    return with_few_validation_images(read_project(cfg, demo_data, None))


@pytest.mark.parametrize(
    ("device", "size", "paths"),
    [
        pytest.param(CPU, 2, [("fp32", "eager", 1e-3)], id="cpu"),
        # A last-bit difference in one weight can flip its rounding to 8 bits in the next update.
        pytest.param(CUDA, 2, [("fp32", "eager", 1e-3), ("bf16", "graphed", 2e-2)], id="nccl-2", marks=pytest.mark.gpu),
        pytest.param(CUDA, 4, [("fp32", "graphed", 1e-3)], id="nccl-4", marks=pytest.mark.gpu),
    ],
)
def test_several_ranks_match_one_rank_that_accumulates(project, alone, monkeypatch, device, size, paths):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    shorten_calibration(monkeypatch.setattr)
    specs = [
        spec_of(project, (size, 8 * size, subdivisions), UPDATES, 0.001, precision=precision, execution=execution)
        for (precision, execution, _), subdivisions in product(paths, (1, 2))
    ]
    several, counts = zip(*run_ranks(project, specs, device, prepare=shorten_calibration), strict=True)
    assert all(len(each) == UPDATES and min(each) >= 3 for each in counts), "one sum per update, in several buckets"
    group = alone(device)
    one = [
        list(loop.train(project, replace(spec, layout=Layout(1, 8 * size, size * spec.layout.subdivisions)), group))
        for spec in specs
    ]
    start, trained = floats(Network(project.architecture).weights(0).to_bytes()), trained_part(project)

    def distance(first, second, part):
        first, second = (floats(reports[-1].weights)[part] - start[part] for reports in (first, second))
        return np.linalg.norm(first - second) / np.linalg.norm(first)

    for ((precision, execution, tolerance), _), *both in zip(product(paths, (1, 2)), one, several, strict=True):
        assert {(started_of(each).backend, started_of(each).execution) for each in both} == {
            ("nccl" if device == CUDA else "gloo", execution)
        }
        print(f"{size} ranks, {precision}, {execution}: relative distance of the updates:", distance(*both, trained))
        assert distance(*both, trained) < tolerance
        assert distance(*both, ~trained) < tolerance, "batch-norm statistics"
        losses = [[r.loss for r in reports if isinstance(r, Progress)] for reports in both]
        assert losses[0] == pytest.approx(losses[1], rel=tolerance)
    assert distance(one[0], several[1], trained) > 0.05, "other micro-batches must give another update"


def shorten_calibration(assign=setattr):
    assign(validation, "CALIBRATION_IMAGES", 64)


def watch_each_rank():
    """Makes a rank fail if it ends with other weights than the others, or has needlessly imported the compiler.

    In a trial with `UNLIKE_SEED`, the second rank acts as another model of device, which rounds differently.
    """

    def updater_of(project, spec, group, build=update.Updater):
        if (spec.seed, group.rank) == (UNLIKE_SEED, 1):
            update.device_name, muon.working_dtype = lambda _: "another model", lambda *_: torch.float64
        return build(project, spec, group)

    def finished(trial, finish=loop._Trial._finished):
        assert len(set(trial._group.all_gather(trial._updater.model.network.weights(0).to_bytes()))) == 1
        assert trial._spec.execution == "compiled" or "torch._dynamo" not in sys.modules
        return finish(trial)

    session.Updater, loop._Trial._finished, validation.CALIBRATION_IMAGES = updater_of, finished, 16


@pytest.mark.parametrize(
    ("device", "paths"),
    [
        pytest.param(CPU, [("fp32", "eager", 1e-3)], id="gloo"),
        pytest.param(CUDA, [("fp32", "eager", 0.02), ("bf16", "graphed", 0.2)], id="nccl", marks=pytest.mark.gpu),
    ],
)
def test_two_ranks_keep_the_same_weights_and_match_one_rank_with_each_optimizer(alone, monkeypatch, device, paths):
    """In bf16, a change in the gradient's last bit moves Muon's update by about 4%."""
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    monkeypatch.setattr(validation, "CALIBRATION_IMAGES", 16)
    project, group, specs, tolerances = with_few_validation_images(demo_project(burn_in=0)), alone(device), [], []
    for (precision, execution, tolerance), optimizer in product(paths, ("recipe", "adamw", "muon")):
        options = {"precision": precision, "execution": execution, "settings": Settings(optimizer=optimizer)}
        specs.append(spec_of(project, (2, 16, 1), 3, 0.001, **options))
        tolerances.append(tolerance)
    *results, (_, unlike_sums) = run_ranks(
        project, [*specs, replace(specs[-1], seed=UNLIKE_SEED)], device, prepare=watch_each_rank
    )
    start, trained = floats(Network(project.architecture).weights(0).to_bytes()), trained_part(project)

    def distance(spec, layout, reports):
        *_, single = loop.train(project, replace(spec, layout=layout), group)
        first, second = ((floats(each.weights) - start)[trained] for each in (single, reports[-1]))
        return np.linalg.norm(first - second) / np.linalg.norm(first)

    for spec, tolerance, (reports, sums) in zip(specs, tolerances, results, strict=True):
        assert started_of(reports).execution == spec.execution
        assert [count > 1 for count in sums] == [True] * 3, "one sum per update, in buckets"
        same, other = distance(spec, Layout(1, 16, 2), reports), distance(spec, Layout(1, 8, 1), reports)
        print(spec.settings.optimizer, spec.precision, "distance from one rank, and from half the batch:", same, other)
        assert same < tolerance < other
    assert len(unlike_sums) == 6, "unlike devices also share the weights"


def test_validation_split_over_ranks_scores_like_one_rank(demo_data, tmp_path):
    project = read_project(parse_cfg(demo_text(), Path("net.cfg")), demo_data, None)
    spec = spec_of(project, (2, 16, 1), 100)
    val = project.dataset.val
    odd = replace(val, images=val.images[:51], starts=val.starts[:52])
    project = replace(project, dataset=replace(project.dataset, val=odd))
    [(reports, _)] = run_ranks(project, [spec], CPU)
    [evaluated] = [report for report in reports if isinstance(report, Evaluated)]

    path = tmp_path / "split.weights"
    path.write_bytes(reports[-1].weights)
    alone = evaluate(TrainedCfg(project.architecture, read_weights(path, project.architecture)), odd, 1)
    assert evaluated.score.map50 > 0.1
    progress = {report.updates: report for report in reports if isinstance(report, Progress)}
    steady_s = progress[100].train_s - progress[3].train_s
    assert progress[100].images_per_s == pytest.approx(97 * 16 / steady_s, rel=0.2), "both ranks' images, once"
    assert [0 < share < 1 for share in progress[100].sync_share_by_rank] == [True, True]
    assert evaluated.score.map50 == pytest.approx(alone.map50, abs=1e-4)
    assert evaluated.score.map50_95 == pytest.approx(alone.map50_95, abs=1e-3)
