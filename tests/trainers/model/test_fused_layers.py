"""Our kernels against PyTorch's layers. Without a GPU, Triton's interpreter runs them."""

import copy
import gc
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional

from tests.backends import needs_ultralytics
from tests.ultralytics_models import native_trainer, network_of
from trainers._model.activations import normalize_and_activate
from trainers._monitor import streams

pytest.importorskip("triton")
from trainers._model.fused_layers import FusedLayers

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter also computes masked lanes.
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 2e-2}
# The interpreter has no bf16, and is too slow for maps that keep all of a GPU's programs busy.
SMALL = [(torch.float32, 1)] if DEVICE.type == "cpu" else [pytest.param(torch.float32, 1, marks=pytest.mark.gpu)]
LARGE = [pytest.param(torch.bfloat16, 12, marks=pytest.mark.gpu)]
each_size = pytest.mark.parametrize(("dtype", "scale"), SMALL + LARGE)


class NotingStream:
    """Stands in for a CUDA stream on the CPU, and notes whom it waited for."""

    device = DEVICE

    def __init__(self, name, waits):
        self.name, self.waits = name, waits

    def wait_stream(self, other):
        self.waits.append(f"{self.name} for {other.name}")


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """Without a GPU, it replaces the streams, and lists their waits."""
    noted = []
    if DEVICE.type == "cpu":
        monkeypatch.setattr(streams, "stream_for", lambda *_: NotingStream("second", noted))
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _: NotingStream("main", noted))
        monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    return noted


def fused(network):
    return FusedLayers(network, streams.stream_for("weight gradients", DEVICE))


def map_of(channels, dtype, scale, seed=0):
    x = torch.randn(2 * scale, 7 * scale, 10 * scale, channels, generator=torch.Generator().manual_seed(seed))
    return x.to(DEVICE, dtype).permute(0, 3, 1, 2)


def outcome(function, inputs, context, module):
    """Returns the output, then all gradients and statistics. The output's gradient is a slice of a wider map."""
    with context(module or nn.Identity()):
        output = function(*inputs, *filter(None, [module]))
    wider = torch.randn(len(output), *output.shape[2:], output.shape[1] + 8, generator=torch.Generator().manual_seed(9))
    gradient = wider.bfloat16().to(output).permute(0, 3, 1, 2)[:, 8:]
    state = [*module.state_dict(keep_vars=True).values()] if module else []
    leaves = [each for each in (*inputs, *state) if each.requires_grad]
    statistics = [each for each in state if each.is_floating_point() and not each.requires_grad]
    return [output, *torch.autograd.grad(output, leaves, gradient, materialize_grads=True), *statistics]


def assert_as_in_pytorch(function, inputs, kernel, module=None, input_gradient=True):
    """Compares with PyTorch in fp64, and checks that `kernel` is what made the output, or none if it is None."""
    exact = module and copy.deepcopy(module).to(DEVICE, torch.float64)
    module = module and module.to(DEVICE, memory_format=torch.channels_last)
    ours = outcome(function, [x.detach().requires_grad_(input_gradient) for x in inputs], fused, module)
    theirs = outcome(function, [x.double().requires_grad_(input_gradient) for x in inputs], nullcontext, exact)
    name = type(ours[0].grad_fn).__name__
    assert name == f"{kernel}Backward" if kernel else name.endswith(("Backward0", "Backward1"))
    assert ours[0].dtype == inputs[0].dtype
    for found, wanted in zip(ours, theirs, strict=True):
        assert found.shape == wanted.shape
        assert (found - wanted).norm() <= TOLERANCES[inputs[0].dtype] * wanted.norm()


def norm_of(channels):
    norm, generator = nn.BatchNorm2d(channels, eps=1e-3, momentum=0.3), torch.Generator().manual_seed(1)
    for tensor in (norm.weight, norm.bias, norm.running_mean):
        tensor.data.normal_(generator=generator)
    return norm


@each_size
@pytest.mark.parametrize(
    ("channels", "activation"),
    [(8, "swish"), (24, "leaky"), (64, "mish"), (136, "linear"), (256, "swish"), (5, "relu"), (67, "swish")],
)
def test_batch_norm_and_its_activation(channels, activation, dtype, scale):
    def layer(x, norm):
        return normalize_and_activate(x, norm, activation)

    assert_as_in_pytorch(layer, [map_of(channels, dtype, scale) * 3 + 1], "NormActivation", norm_of(channels))


@each_size
def test_batch_norm_of_other_layouts_and_activations(dtype, scale):
    x = map_of(16, dtype, scale)
    for laid_out in (x.contiguous(), x[:, 8:], x[:, 3:11], x[:, :, :1, :1], x[:, :, 1:, ::2], x[:1, :, :, :1]):
        norm = norm_of(laid_out.shape[1])
        assert_as_in_pytorch(
            lambda x, norm: normalize_and_activate(x, norm, "swish"), [laid_out], "NormActivation", norm
        )
    assert_as_in_pytorch(lambda x, norm: normalize_and_activate(x, norm, "tanh"), [x], None, norm_of(16))
    assert_as_in_pytorch(lambda x, norm: normalize_and_activate(x, norm, "swish"), [x], None, norm_of(16).eval())


def test_a_small_variance_beside_a_large_mean_is_kept_and_large_values_stay_finite():
    x, norm = map_of(8, torch.float32, 1) + 3000, nn.BatchNorm2d(8, momentum=1).to(DEVICE)
    norm.weight.data.fill_(200)
    for activation in ("mish", "swish"):
        with FusedLayers(nn.Identity()):
            y = normalize_and_activate(x.requires_grad_(), norm, activation)
        assert y.isfinite().all()
        assert torch.autograd.grad(y.sum(), x)[0].isfinite().all()
    assert norm.running_var.tolist() == pytest.approx(x.double().var((0, 2, 3)).tolist(), rel=1e-4)


@each_size
@pytest.mark.parametrize("channels", [16, 6])
def test_concatenating_splitting_and_adding(channels, dtype, scale):
    def block(x, other):
        first, second = x.chunk(2, 1)
        return torch.cat([other, second, second + first, x.chunk(2, dim=1)[1]], dim=1)

    inputs = [map_of(channels, dtype, scale), map_of(24, dtype, scale, seed=1).contiguous()]
    assert_as_in_pytorch(block, inputs, "Concatenate")
    assert_as_in_pytorch(lambda x: x + x.flip(1), inputs[:1], "Add")
    assert_as_in_pytorch(lambda x: x.chunk(2, 1)[0], inputs[:1], "Chunk")
    assert_as_in_pytorch(lambda x: torch.cat([x, x + x[:, :1]]).chunk(2, 2)[0] + 1, inputs[:1], None)


@each_size
@pytest.mark.parametrize(("size", "stride", "padding"), [(2, 2, 0), (3, 2, 1), (5, 1, 2), (2, 3, 0)])
def test_max_pooling_sends_the_gradient_to_the_first_of_equal_maxima(size, stride, padding, dtype, scale):
    x = map_of(16, dtype, scale).round()
    for part in (x[:, 8:], x[:, :3]):
        assert_as_in_pytorch(nn.MaxPool2d(size, stride, padding), [part], "MaxPool")
    assert_as_in_pytorch(nn.MaxPool2d(size, stride, padding, ceil_mode=True), [x], None)


def test_a_nan_passes_through_pooling_and_batch_norm():
    x = map_of(8, torch.float32, 1)
    x[0, 0, 0, 0] = np.nan
    with FusedLayers(nn.Identity()):
        pooled = functional.max_pool2d(x, 2)
        outputs = [normalize_and_activate(pooled, norm_of(8).to(DEVICE), each) for each in ("relu", "mish")]
    assert pooled.isnan().sum() == 1
    assert all(y[:, 0].isnan().all() and y[:, 1:].isfinite().all() for y in outputs)


@each_size
def test_upsampling(dtype, scale):
    x = map_of(16, dtype, scale)
    assert_as_in_pytorch(nn.Upsample(None, 2, "nearest"), [x[:, 8:]], "Upsample")
    assert_as_in_pytorch(lambda x: functional.interpolate(x, scale_factor=3), [x[:, :3]], "Upsample")
    assert_as_in_pytorch(nn.Upsample(None, 2, "bilinear"), [x], None)
    assert_as_in_pytorch(nn.Upsample(None, 1.5), [x], None)


@each_size
@pytest.mark.parametrize(
    ("channels", "filters", "size", "stride", "padding"), [(3, 32, 3, 2, 1), (3, 8, 3, 1, 1), (1, 24, 5, 2, 0)]
)
def test_the_first_convolution(channels, filters, size, stride, padding, dtype, scale):
    torch.manual_seed(0)
    layer, x = nn.Conv2d(channels, filters, size, stride, padding, bias=False), map_of(channels, dtype, scale)
    assert_as_in_pytorch(lambda x, layer: layer(x), [x], "FirstConvolution", layer, input_gradient=False)


class Chain(nn.Module):
    """More convolutions than a group holds, of which one is frozen, one is unused and one is used twice."""

    def __init__(self):
        super().__init__()
        kinds = [
            {"groups": 16},
            {"dilation": 2, "padding": 2},
            {"stride": (2, 1)},
            {"bias": False},
            {"padding": "same"},
        ]
        self.layers = nn.ModuleList(nn.Conv2d(16, 16, 3, **{"padding": 1} | kind) for kind in kinds * 2)
        self.layers[3].requires_grad_(False)

    def forward(self, x):
        for layer in (*self.layers[:6], *self.layers[7:], self.layers[1]):
            x = x[:, :, :: layer.stride[0]] + layer(x)
        return x


@each_size
def test_convolutions_whose_weight_gradients_come_from_a_second_stream(dtype, scale, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
        assert_as_in_pytorch(lambda x, chain: chain(x), [map_of(32, dtype, scale)[:, 16:]], "Add", Chain())


@pytest.mark.skipif(DEVICE.type == "cuda", reason="real streams do not list their waits")
def test_the_second_stream_waits_for_each_layer_and_the_main_one_for_each_group(waits):
    network = nn.Sequential(*(nn.Conv2d(64, 64, 1, bias=False) for _ in range(10)))

    def gradients(context):
        with context(network):
            total = network(map_of(64, torch.float32, 1).requires_grad_()).square().sum()
        return torch.autograd.grad(total, [*network.parameters()])

    on_one_stream = gradients(FusedLayers)
    assert waits == []
    torch.testing.assert_close(gradients(fused), on_one_stream, rtol=0, atol=0)
    assert waits == [*["second for main"] * 2, "main for second", *["second for main"] * 8, "main for second"]


@pytest.mark.parametrize("wanted", [False, True])
def test_only_narrow_convolutions_are_benchmarked(wanted, monkeypatch):
    network, seen, conv2d = nn.Sequential(nn.Conv2d(64, 64, 1), nn.Conv2d(64, 8, 1)).to(DEVICE), [], torch.conv2d
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", wanted)
    monkeypatch.setattr(torch, "conv2d", lambda *given: seen.append(torch.backends.cudnn.benchmark) or conv2d(*given))
    with FusedLayers(network):
        network(map_of(64, torch.float32, 1))
    assert (seen, torch.backends.cudnn.benchmark) == ([False, wanted], wanted)


def test_an_error_in_the_backward_pass_leaves_no_activation_behind():
    chain, alive = Chain().to(DEVICE, memory_format=torch.channels_last), []
    chain.layers[7].register_forward_pre_hook(lambda _, given: alive.append(StorageWeakRef(given[0].untyped_storage())))
    chain.layers[4].register_forward_hook(lambda *given: given[2].register_hook(lambda _: 1 / 0) and None)
    with fused(chain):
        total = chain(map_of(16, torch.float32, 1)).sum()
    with pytest.raises(ZeroDivisionError):
        total.backward()
    del total
    torch.autograd.grad((x := torch.ones((), requires_grad=True)) * 2, x)  # This empties the engine's queue.
    gc.collect()
    assert [each.expired() for each in alive] == [True]


@needs_ultralytics
def test_ultralytics_blocks_are_fused_for_one_pass_only():
    network = network_of(native_trainer()).to(DEVICE, memory_format=torch.channels_last).train()
    images = torch.rand(2, 32, 32, 3, generator=torch.Generator().manual_seed(0)).to(DEVICE).permute(0, 3, 1, 2)
    makers, plain = [], network(images)
    network.detector.model[1].register_forward_hook(lambda *given: makers.append(type(given[2].grad_fn).__name__))
    with FusedLayers(network):
        fused = network(images)
    assert makers == ["NormActivationBackward"]
    assert all(torch.allclose(ours, theirs, atol=0.02) for ours, theirs in zip(fused, plain, strict=True))
    assert not any("forward" in vars(each) for each in network.modules())


@pytest.mark.gpu
@needs_ultralytics
@pytest.mark.parametrize("name", ["yolo26n.yaml", "yolo11n.yaml"])
def test_a_whole_network_gives_pytorchs_gradients_and_the_same_bits_again(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    network = network_of(native_trainer(name)).to(DEVICE, memory_format=torch.channels_last).train()
    images = torch.rand(8, 256, 256, 3, device=DEVICE).permute(0, 3, 1, 2)

    def gradient(context):
        with context(network):
            outputs = network(images)
        trained = [each for each in network.parameters() if each.requires_grad]
        return torch.cat([each.flatten() for each in torch.autograd.grad(sum(z.sin().sum() for z in outputs), trained)])

    ours, again, theirs = map(gradient, (FusedLayers, FusedLayers, nullcontext))
    print(name, "relative distance:", distance := float((ours - theirs).norm() / theirs.norm()))
    assert 0 < distance < 5e-3
    assert torch.equal(ours, again)
