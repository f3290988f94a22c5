"""Tests of the training loop that need a CUDA device."""

import sys
from contextlib import closing
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch

from tests.support import demo_project, spec_of, started_of
from trainers._api.messages import Evaluated, Finished, Progress
from trainers._api.settings import Settings
from trainers._datasets.dataset import Split
from trainers._engine.loop import train
from trainers._engine.optim import muon
from trainers._engine.session import TrainSession
from trainers._engine.update import Updater
from trainers._io.errors import OutOfMemory
from trainers._loader.augment_gpu import gpu_cache_bytes
from trainers._loader.darknet_loader import DarknetLoader
from trainers._loader.jpeg_decoder import has_hardware_decoder
from trainers._loader.loader import Request
from trainers._model.loss import HeadLoss

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)


def micro_batches(project, count):
    loader = DarknetLoader(project, 0, CUDA)
    return list(loader.load(Request(8 * index, 8, project.architecture.input) for index in range(count)))


@pytest.mark.parametrize("kind", ["mse", "iou", "giou", "diou", "ciou"])
@pytest.mark.parametrize("extras", ["", "new_coords=1\nobjectness_smooth=1\niou_thresh=.2\nmax_delta=2"])
def test_the_loss_replays_from_a_cuda_graph(kind, extras):
    project = demo_project(head=extras, iou_loss=kind)
    shape = project.architecture.input
    loss = HeadLoss(project.architecture.heads[0], CUDA)
    first, second = (batch.truths.to(CUDA) for batch in micro_batches(project, 2))
    z, truths = torch.rand(8, 16, 8, 8, device=CUDA), first.clone()
    before = loss.delta(z, truths, shape)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        delta = loss.delta(z, truths, shape)
    z.uniform_()
    truths.copy_(second)
    graph.replay()
    torch.testing.assert_close(delta, loss.delta(z, second, shape))
    assert not torch.allclose(delta, before)


@pytest.mark.parametrize("execution", ["eager", "graphed"])
@pytest.mark.parametrize(
    ("precision", "optimizer"), [("bf16", "recipe"), ("fp16", "recipe"), ("fp16", "adamw"), ("fp16", "muon")]
)
def test_an_update_never_waits_for_the_device(alone, precision, optimizer, execution):
    project, settings = demo_project(), Settings(optimizer=optimizer)
    spec = spec_of(project, (1, 16, 2), 10, precision=precision, execution=execution, settings=settings)
    session = TrainSession(project, spec, alone(CUDA))
    list(session.start([project.architecture.input]))
    batches = session.loader.load(Request(8 * index, 8, project.architecture.input) for index in range(24))
    session.updater.update(batches)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(11):
            session.updater.update(batches)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum(session.updater.take_loss()) > 0


@pytest.mark.parametrize(("asked", "dtype"), [("auto", torch.bfloat16), ("fp16", torch.float16)])
def test_convolutions_run_in_half_precision_and_channels_last(alone, asked, dtype):
    project = demo_project()
    updater = Updater(project, spec_of(project, (1, 8, 1), 10, precision=asked), alone(CUDA))
    outputs = []
    for block in updater.model.network.blocks.values():
        block.register_forward_hook(lambda _block, _input, output: outputs.append(output))
    updater.update(iter(micro_batches(project, 1)))
    if asked == "auto" and torch.cuda.get_device_capability()[0] < 8:
        dtype = torch.float16
    assert [output.dtype for output in outputs] == [dtype] * (len(outputs) - 1) + [torch.float32]
    assert all(output.is_contiguous(memory_format=torch.channels_last) for output in outputs)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_learns_and_is_metered(alone, precision):
    project = demo_project()
    spec = spec_of(project, (1, 32, 1), 3000, precision=precision, cpus=4, execution="graphed")
    reports = list(train(project, spec, alone(CUDA)))
    started = started_of(reports)
    assert (started.execution, started.augmentation, started.fallbacks) == ("graphed", "cuda", ())
    assert started.card_cache_mib == 600 * 64 * 64 * 3 / 2**20
    progress = [report for report in reports if isinstance(report, Progress)]
    samples = [sample for report in progress for sample in report.gpu_samples]
    assert isinstance(reports[-2], Evaluated)
    assert reports[-2].score.map50 > 0.9
    assert 1 < progress[-1].peak_memory_mib < samples[-1].memory_mib
    assert max(sample.utilization_percent for sample in samples) > 0
    assert samples[-1].energy_j > samples[0].energy_j
    assert progress[-1].power_w == pytest.approx(samples[-1].power_w, rel=0.5)


@pytest.fixture
def small_gpu():
    """A function that limits the MiB of GPU memory that this process may reserve."""
    total = torch.cuda.get_device_properties(0).total_memory
    yield lambda mib: torch.cuda.set_per_process_memory_fraction(mib * 2**20 / total)
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("execution", ["eager", "graphed"])
def test_running_out_of_memory_is_reported_as_such(alone, small_gpu, execution):
    project, group = demo_project(), alone(CUDA)
    large = replace(project, architecture=demo_project(width=2048, height=2048).architecture)
    small_gpu(1024)
    with pytest.raises(OutOfMemory, match="CUDA out of memory"):
        list(train(large, spec_of(large, (1, 16, 1), 1, execution=execution), group))
    reports = list(train(project, spec_of(project, (1, 16, 1), 2, execution=execution), group))
    assert isinstance(reports[-1], Finished)
    assert started_of(reports).execution == execution


def test_the_cache_is_counted_apart_and_gives_way_to_a_layout_that_needs_its_memory(alone, small_gpu, tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), np.full((1024, 1024, 3), 99, np.uint8))
    project, group = demo_project(width=512, height=512), alone(CUDA)
    split = Split.of([(str(tmp_path / "a.png"), np.float32([[0, 0.5, 0.5, 0.2, 0.2]]))] * 160)
    project = replace(project, dataset=replace(project.dataset, train=split))

    def measured(**options):
        reports = list(train(project, spec_of(project, (1, 64, 1), 5, 1e-6, execution="graphed", **options), group))
        assert isinstance(reports[-1], Finished)
        return started_of(reports).card_cache_mib, reports[-3].peak_memory_mib

    (held, peak), (not_held, peak_without) = measured(), measured(cache_bytes=0)
    assert (held, not_held) == (480, 0)
    assert peak < peak_without + 100
    small_gpu(peak_without + 200)
    assert measured()[0] == 0


def test_a_failed_capture_falls_back_and_leaves_the_process_usable(alone, monkeypatch):
    project, group, delta = demo_project(), alone(CUDA), HeadLoss.delta
    spec = spec_of(project, (1, 16, 1), 5, execution="graphed")
    with monkeypatch.context() as patch:
        patch.setattr(HeadLoss, "delta", lambda *a: delta(*a) * bool(a[1].isfinite().all()))
        reports = list(train(project, spec, group))
    assert isinstance(reports[-1], Finished)
    assert started_of(reports).execution == "eager"
    assert [text.partition(" (")[0] for text in started_of(reports).fallbacks] == ["execution: graphed failed"]
    assert torch.rand(1, device=CUDA) < 1
    assert started_of(list(train(project, spec, group))).execution == "graphed"


def test_a_failed_capture_of_muons_step_falls_back_too(alone, monkeypatch):
    project, group, orthogonalised = demo_project(), alone(CUDA), muon.orthogonalised
    spec = spec_of(project, (1, 16, 1), 5, execution="graphed", settings=Settings(optimizer="muon"))
    with monkeypatch.context() as patch:
        patch.setattr(muon, "orthogonalised", lambda x: orthogonalised(x) * bool(x.isfinite().all()))
        reports = list(train(project, spec, group))
    assert isinstance(reports[-1], Finished)
    assert started_of(reports).execution == "eager"
    assert [text.partition(" (")[0] for text in started_of(reports).fallbacks] == ["execution: graphed failed"]
    assert started_of(list(train(project, spec, group))).execution == "graphed"


def test_if_a_fused_kernel_fails_the_graph_holds_pytorchs_layers(alone, monkeypatch):
    monkeypatch.setattr("trainers._kernels.norm._input_gradient", None)
    project = demo_project()
    started = started_of(list(train(project, spec_of(project, (1, 16, 1), 2, execution="graphed"), alone(CUDA))))
    assert (started.execution, started.fused_layers, started.augmentation) == ("graphed", False, "cuda")
    assert [each.partition(" (")[0] for each in started.fallbacks] == ["the fused layers failed"]


def test_without_triton_the_cpu_augments(alone, monkeypatch):
    monkeypatch.setitem(sys.modules, "trainers._loader.augment_kernel", None)
    project = demo_project()
    started = started_of(list(train(project, spec_of(project, (1, 16, 1), 2, execution="graphed"), alone(CUDA))))
    assert (started.execution, started.augmentation, started.card_cache_mib) == ("graphed", "cpu", 0)
    assert started.fallbacks[0].startswith("augmentation on the GPU failed (ModuleNotFoundError")


@pytest.fixture
def jpeg_project(tmp_path):
    if not has_hardware_decoder(CUDA):
        pytest.skip("needs a hardware JPEG decoder")
    cv2.imwrite(str(tmp_path / "a.jpg"), np.random.default_rng(0).integers(99, 120, (96, 128, 3), np.uint8))
    split = Split.of([(str(tmp_path / "a.jpg"), np.float32([[0, 0.5, 0.5, 0.2, 0.2]]))] * 8)
    project = demo_project()
    return replace(project, dataset=replace(project.dataset, train=split))


def test_beside_nvjpeg_a_pass_keeps_to_one_stream_and_gives_the_same_gradient(alone, jpeg_project):
    group, shape, batch = alone(CUDA), jpeg_project.input, micro_batches(demo_project(), 1)[0]

    def traced(cache_bytes):
        spec = spec_of(jpeg_project, (1, 8, 1), 5, execution="graphed", precision="fp32", cache_bytes=cache_bytes)
        with closing(TrainSession(jpeg_project, spec, group)) as session:
            list(session.start([shape]))
            its = batch._replace(truths=session.sample(shape).truths)
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
                gradient = session.updater.gradient_of(its).cpu()
        return {each.device_resource_id for each in trace.events() if each.device_type.name == "CUDA"}, gradient

    (beside_nvjpeg, gradient), (otherwise, expected) = traced(0), traced(None)
    assert len(beside_nvjpeg) == 1 < len(otherwise)
    assert (gradient - expected).norm() < 1e-3 * expected.norm()


def test_jpegs_beyond_the_cache_are_decoded_on_the_gpu_or_the_trial_says_why_not(alone, monkeypatch, jpeg_project):
    project, group = jpeg_project, alone(CUDA)

    def started(cache_bytes):
        spec = spec_of(project, (1, 16, 1), 5, 1e-6, execution="graphed", cache_bytes=cache_bytes)
        reports = list(train(project, spec, group))
        assert isinstance(reports[-1], Finished)
        report = started_of(reports)
        return report.execution, report.augmentation, report.decoding, report.fallbacks

    assert started(0) == ("graphed", "cuda", "cuda", ())
    monkeypatch.setattr("trainers._loader.nvjpeg._OUTPUT_FORMATS", {3: 99})
    assert started(None) == ("graphed", "cuda", "cpu", ())
    *path, [fallback] = started(0)
    assert path == ["graphed", "cuda", "cpu"]
    assert fallback.startswith("decoding JPEGs on the GPU failed (NvjpegError: nvjpegDecodeBatched")


def test_images_that_are_uploaded_give_the_same_examples_as_those_cached_on_the_gpu():
    project = demo_project("mosaic=1")

    def drawn(cache_bytes):
        loader = DarknetLoader(project, 0, CUDA, 4, cache_bytes)
        loader.augment_on_gpu()
        batches = list(loader.load(Request(24 * index, 24, project.architecture.input) for index in range(40)))
        return gpu_cache_bytes(), torch.cat(
            [torch.cat([b.images.flatten(1), b.truths.flatten(1)], dim=1) for b in batches]
        )

    (held, first), (not_held, second) = drawn(None), drawn(2**21)
    assert (held > 0, not_held) == (True, 0)
    assert torch.equal(first, second)
