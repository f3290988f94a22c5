"""What only a CUDA device can show."""

from dataclasses import replace

import pytest
import torch

from tests.support import demo_project, spec_of
from trainers._contract import Evaluated, Finished, Progress
from trainers._data.stream import Request, Stream
from trainers._errors import OutOfMemory
from trainers._loop.learner import Learner
from trainers._loop.trial import train
from trainers._network.loss import HeadLoss

pytestmark = pytest.mark.gpu
CUDA = torch.device("cuda", 0)


def micro_batches(project, count):
    stream = Stream(project, seed=0, workers=0, device=CUDA)
    return list(stream.load(Request(8 * index, 8, project.architecture.input) for index in range(count)))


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


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_an_update_never_waits_for_the_device(alone, precision):
    project = demo_project()
    learner = Learner(project, spec_of(project, (1, 16, 2), 10, precision=precision), alone(CUDA))
    batches = iter(micro_batches(project, 4))
    learner.update(batches)
    torch.cuda.set_sync_debug_mode("error")
    try:
        learner.update(batches)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert learner.take_loss() > 0


@pytest.mark.parametrize(("asked", "dtype"), [("auto", torch.bfloat16), ("fp16", torch.float16)])
def test_convolutions_run_in_half_precision_and_channels_last(alone, asked, dtype):
    project = demo_project()
    learner = Learner(project, spec_of(project, (1, 8, 1), 10, precision=asked), alone(CUDA))
    outputs = []
    for block in learner.network.blocks.values():
        block.register_forward_hook(lambda _block, _input, output: outputs.append(output))
    learner.update(iter(micro_batches(project, 1)))
    if asked == "auto" and torch.cuda.get_device_capability()[0] < 8:
        dtype = torch.float16
    assert {output.dtype for output in outputs} == {dtype}
    assert all(output.is_contiguous(memory_format=torch.channels_last) for output in outputs)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_learns_and_is_metered(alone, precision):
    project = demo_project()
    reports = list(train(project, spec_of(project, (1, 32, 1), 500, precision=precision, cpus=4), alone(CUDA)))
    progress = [report for report in reports if isinstance(report, Progress)]
    samples = [sample for report in progress for sample in report.gpu_samples]
    assert isinstance(reports[-2], Evaluated)
    assert reports[-2].score.map50 > 0.9
    assert 1 < progress[-1].peak_memory_mib < samples[-1].memory_mib
    assert max(sample.utilization_percent for sample in samples) > 0
    assert samples[-1].energy_j > samples[0].energy_j
    assert progress[-1].power_w == pytest.approx(samples[-1].power_w, rel=0.5)


def test_running_out_of_memory_is_reported_as_such(alone):
    project, group = demo_project(), alone(CUDA)
    large = replace(project, architecture=demo_project(width=2048, height=2048).architecture)
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.get_device_properties(0).total_memory)
    try:
        with pytest.raises(OutOfMemory, match="CUDA out of memory"):
            list(train(large, spec_of(large, (1, 16, 1), 1), group))
        assert isinstance(list(train(project, spec_of(project, (1, 16, 1), 2), group))[-1], Finished)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
