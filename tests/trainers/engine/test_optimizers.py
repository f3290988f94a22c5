"""AdamW and Muon against independent references, and what every optimizer must do in a skipped step."""

import copy
import math
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support import CPU, demo_project, demo_text, spec_of
from trainers._api.messages import Baseline, Layout
from trainers._api.settings import Settings
from trainers._darknet.cfg import parse_cfg
from trainers._darknet.project import read_project
from trainers._engine.loss_scale import LossScale
from trainers._engine.models.darknet import trainables_of
from trainers._engine.optim import muon, newton_schulz, other_optimizer
from trainers._engine.optim.base import one_buffer
from trainers._engine.optim.sgd import Sgd
from trainers._engine.optim.timescales import timescales_at
from trainers._engine.session import TrainSession
from trainers._loader.loader import Request
from trainers._model.network import Network

CUDA = torch.device("cuda", 0)
OPTIMIZERS = ("recipe", "adamw", "muon")
# A tall, a depthwise and a grouped kernel. The last has a bias of its own, and half the learning rate.
UNUSUAL_LAYERS = """[convolutional]
batch_normalize=1
filters=54
size=1
activation=leaky
[convolutional]
batch_normalize=1
filters=54
groups=54
size=3
pad=1
activation=leaky
[convolutional]
filters=18
groups=3
size=3
pad=1
learning_rate=.5
activation=leaky
"""
HEAD = "[convolutional]\nfilters=16\nsize=1"


def on_gpu(*values):
    return pytest.param(CUDA, *values, marks=pytest.mark.gpu)


@pytest.fixture(scope="module")
def project(demo_data):
    return read_project(parse_cfg(demo_text().replace(HEAD, UNUSUAL_LAYERS + HEAD), Path("net.cfg")), demo_data, None)


def built(project, name, device=CPU, precision="fp32"):
    """Returns a network, its optimizer and their gradient buffer."""
    network = Network(project.architecture).place(device)
    spec = spec_of(project, (1, 64, 1), 10, settings=Settings(optimizer=name))
    trainables = trainables_of(network, 0)
    optimizer = other_optimizer(spec, trainables, precision) or Sgd(trainables, project.recipe)
    gradients, views = one_buffer(optimizer.parameters, device, extra=1)
    for parameter, view in zip(optimizer.parameters, views, strict=True):
        parameter.grad = view
    return network, optimizer, gradients


DECAYS = {"adamw": 0.05, "muon": 0.3}


class PlainMuon:
    """Muon for one kernel, as its authors state it. It iterates on the singular values, and not on the matrix."""

    def __init__(self, kernel):
        self.kernel, self.momentum, self.param_groups = kernel, 0, [{}]

    @torch.no_grad()
    def step(self):
        gradient, rate = self.kernel.grad.flatten(1), self.param_groups[0]["lr"]
        self.momentum = 0.8 * self.momentum + 0.2 * gradient
        left, values, right = torch.linalg.svd(0.8 * self.momentum + 0.2 * gradient, full_matrices=False)
        values = values / values.norm()
        for _ in range(5):
            values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
        step = 0.2 * math.sqrt(max(gradient.shape)) * (left * values) @ right
        self.kernel -= rate * (0.3 * self.kernel + step.view_as(self.kernel))


def reference_for(name, block, parameter, is_head):
    if name == "muon" and parameter is block.kernel and not is_head:
        return PlainMuon(parameter)
    betas = {"adamw": 0.9, "muon": 0.8}[name], 0.99
    return torch.optim.AdamW([parameter], betas=betas, weight_decay=DECAYS[name] if parameter is block.kernel else 0)


@pytest.mark.parametrize(
    ("device", "name", "precision", "tolerance"),
    [
        (CPU, "adamw", "fp32", 1e-4),
        (CPU, "muon", "fp32", 1e-4),
        (CPU, "muon", "bf16", 0.12),
        on_gpu("adamw", "fp32", 1e-3),
        on_gpu("muon", "fp32", 1e-3),
        on_gpu("muon", "bf16", 0.12),
    ],
)
def test_steps_match_a_float64_reference_also_in_layers_that_thaw_late(
    project, monkeypatch, device, name, precision, tolerance
):
    if (device, precision) == (CPU, "bf16"):  # The CPU then computes as a GPU does.
        monkeypatch.setattr(muon, "working_dtype", lambda *_: torch.bfloat16)
        monkeypatch.setitem(newton_schulz._STACK_COST, "cpu", newton_schulz._STACK_COST["cuda"])
    network, optimizer, gradients = built(project, name, device, precision)
    plain, generator = Network(project.architecture).double(), torch.Generator().manual_seed(0)
    start, head = copy.deepcopy(plain), max(plain.blocks)
    cases = [
        (index, block.layer.lr_multiplier, ours, theirs, reference_for(name, block, theirs, index == head))
        for index, block in plain.blocks.items()
        for ours, theirs in zip(network.blocks[index].parameters(), block.parameters(), strict=True)
    ]
    for rate, stopped in [(0.01, 2), (0.02, 2), (0.04, 2), (0.04, -1), (0.02, -1)]:
        gradients.zero_()
        for index, multiplier, ours, theirs, reference in cases:
            if index > stopped:
                theirs.grad = 10.0 ** (index % 4 - 2) * torch.randn(theirs.shape, generator=generator).double()
                ours.grad.copy_(theirs.grad)
                reference.param_groups[0]["lr"] = rate * multiplier
                reference.step()
        optimizer.set_learning_rate(rate)
        optimizer.step(gradients, torch.zeros((), device=device), stopped)
    with torch.no_grad():
        pairs = zip(cases, start.parameters(), strict=True)
        errors = [float((ours.cpu() - theirs).norm() / (theirs - was).norm()) for (*_, ours, theirs, _), was in pairs]
    print("largest relative error:", max(errors))
    assert all(error < tolerance for error in errors)


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_a_zero_gradient_only_decays_the_kernels(project, name):
    network, optimizer, gradients = built(project, name)
    start = copy.deepcopy(network)
    optimizer.set_learning_rate(0.1)
    optimizer.step(gradients, torch.zeros(()), -1)
    for block, before in zip(network.blocks.values(), start.blocks.values(), strict=True):
        for now, was in zip(block.parameters(), before.parameters(), strict=True):
            factor = 1 - 0.1 * block.layer.lr_multiplier * DECAYS[name] if now is block.kernel else 1
            torch.testing.assert_close(now, was * factor)


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_the_host_reads_no_value_in_a_step_so_that_a_graph_can_capture_it(project, name):
    seen = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), options=None):
            seen.add(str(operator))
            return operator(*arguments, **(options or {}))

    _, optimizer, gradients = built(project, name)
    with Recorder():
        optimizer.step(gradients, torch.zeros(()), -1)
    assert "aten._fused_adamw_.tensor_lr" in seen
    assert not {"aten._local_scalar_dense.default", "aten.lift_fresh.default"} & seen


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(("device", "execution"), [(CPU, "eager"), on_gpu("graphed")])
def test_neither_start_up_nor_an_fp16_overflow_changes_a_weight_or_the_optimizers_state(alone, device, execution, name):
    project = demo_project(burn_in=0)
    spec = spec_of(project, (1, 4, 2), 10, precision="fp16", execution=execution, settings=Settings(optimizer=name))
    with closing(TrainSession(project, spec, alone(device))) as session:
        list(session.start([project.architecture.input]))
        updater = session.updater
        assert updater.forward_backward.execution == execution
        batches = session.loader.load(Request(2 * index, 2, project.architecture.input) for index in range(8))
        state = [tensor for key, tensor in updater.state()[0].items() if not key.startswith(("weights", "loss"))]
        live = [*updater.model.network.parameters(), *state]

        def changed_at_scale(scale):
            tensors, values = updater.state()
            updater.restore(tensors, values | {"scaler": {"scale": scale, "_growth_tracker": 0}})
            before = [tensor.detach().clone() for tensor in live]
            updater.update(batches)
            return {not torch.equal(now, was) for now, was in zip(live, before, strict=True)}

        assert not any(tensor.any() for tensor in state)
        fresh = Network(project.architecture).parameters()
        assert all(
            torch.equal(now.cpu(), was) for now, was in zip(updater.model.network.parameters(), fresh, strict=True)
        )
        assert [changed_at_scale(scale) for scale in (2.0**40, 1.0, 1.0, 2.0**40)] == [{False}, {True}, {True}, {False}]
        assert updater.state()[1]["scaler"]["scale"] == 2.0**39


def test_the_loss_scale_continues_a_stored_grad_scalers_state_by_the_same_rule():
    theirs, ours = torch.amp.GradScaler("cpu", 64.0), LossScale(CPU, 32.0, enabled=True)
    theirs.load_state_dict(theirs.state_dict() | {"_growth_tracker": 1998})
    ours.restore(theirs.state_dict())
    weight = torch.nn.Parameter(torch.zeros(1))
    for value in (3.0, 3.0, 3.0, math.inf, 3.0, math.nan):
        weight.grad, gradient = theirs.scale(torch.tensor([value])), ours.scaled(torch.tensor([value]))
        theirs.step(torch.optim.SGD([weight]))
        theirs.update()
        ours.unscale(gradient)
        assert (bool(ours.overflowed), gradient.item() == 3) == (value != 3, value == 3)
        assert ours.state().items() <= theirs.state_dict().items()
    assert ours.value() == 32


@given(st.integers(1, 1024), st.integers(1024, 2**15), st.sampled_from(["adamw", "muon"]))
def test_timescales_are_constant_up_to_1024_and_then_hold_in_images(small, large, name):
    def per_image(batch):
        scales, rate = (
            timescales_at(name, batch, 100_000),
            Baseline(Layout(1, 64, 1), 0.001).scaled_rate(batch, 1, name),
        )
        return [x / batch for x in (math.log(scales.momentum), math.log(scales.square_momentum), rate * scales.decay)]

    assert timescales_at(name, small, 10 * small) == timescales_at(name, 1024, 100_000)
    assert per_image(large) == pytest.approx(per_image(1024))


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_in_a_long_training_the_weights_remember_a_sixth_of_it(name):
    batch, updates = 256, 500_000
    rate = Baseline(Layout(1, 64, 1), 0.001).scaled_rate(batch, 1, name)
    assert 1 / (rate * timescales_at(name, batch, batch * updates).decay) == pytest.approx(updates / 6)


@given(st.lists(st.tuples(st.integers(1, 1024), st.integers(1, 9216)), max_size=20), st.sampled_from([CPU, CUDA]))
def test_each_matrix_lies_in_one_stack_that_has_room_for_it(shapes, device):
    stacks = newton_schulz.stacks_of(shapes, device)
    assert sorted(index for stack in stacks for index in stack.members) == list(range(len(shapes)))
    for stack in stacks:
        rows, columns = map(max, zip(*(shapes[index] for index in stack.members), strict=True))
        assert (stack.rows - rows, stack.columns - columns) == (-rows % 8, -columns % 8)


def test_small_matrices_share_a_stack_on_a_gpu_and_are_not_padded_to_a_large_one():
    shapes = [(512, 4608), (27, 32), (64, 576), (512, 4608), (32, 288)]
    stacks = newton_schulz.stacks_of(shapes, CUDA)
    assert [(sorted(stack.members), stack.rows) for stack in stacks] == [([1, 2, 4], 64), ([0, 3], 512)]


def test_a_frozen_layer_neither_moves_nor_decays_under_muon(alone):
    project = demo_project(burn_in=0, size="3\nstopbackward=1")
    spec = replace(spec_of(project, (1, 4, 1), 10), settings=Settings(optimizer="muon"))
    with closing(TrainSession(project, spec, alone())) as session:
        list(session.start([project.architecture.input]))
        updater, batch = session.updater, session.sample(project.architecture.input)
        for update in (lambda: updater.update([batch]), lambda: updater.update_network_only(batch)):
            before = copy.deepcopy(updater.model.network).blocks
            update()
            moved = [
                i
                for i, block in updater.model.network.blocks.items()
                if not torch.equal(block.kernel, before[i].kernel)
            ]
            assert moved == [1, 2, 3, 5, 6]
