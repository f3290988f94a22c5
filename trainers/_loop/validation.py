"""Scores a network in the middle of training, with the work split over the ranks."""

import torch

from trainers._contract import Project, Score, TrialSpec
from trainers._data.stream import Request, Stream
from trainers._evaluation.detection import detect
from trainers._evaluation.scoring import score
from trainers._loop.learner import Learner
from trainers._loop.ranks import Group

_CALIBRATION_IMAGES = 512


@torch.no_grad()
def calibrate(learner: Learner, stream: Stream, spec: TrialSpec, group: Group) -> bool:
    """Replaces the batch-norm running statistics with the averages that the current weights produce.

    Darknet's running average spans about 100 micro-batches. In a short or large-batch trial that
    reaches far back into training, and mAP would rank the lag. Here every trial averages over the
    same images. Training never reads these statistics, so it is not disturbed.

    Returns whether the averages are finite.
    """
    norms = learner.norms
    if not norms:
        return True
    micro_batch, shape = spec.layout.micro_batch, learner.network.architecture.input
    firsts = range(0, _CALIBRATION_IMAGES, micro_batch)
    mine = firsts[group.rank :: group.size]
    statistics = [s for norm in norms for s in (norm.running_mean, norm.running_var) if s is not None]
    for statistic in statistics:
        statistic.zero_()
    momentum = norms[0].momentum
    for done, batch in enumerate(stream.load(Request(first, micro_batch, shape) for first in mine), 1):
        for norm in norms:
            norm.momentum = 1 / done
        learner.forward(batch)
    for norm in norms:
        norm.momentum = momentum
    pooled = torch.cat(statistics) * (len(mine) / len(firsts))
    group.add_up(pooled)
    for statistic, part in zip(statistics, pooled.split([len(s) for s in statistics]), strict=True):
        statistic.copy_(part)
    return bool(pooled.isfinite().all())


def validate(learner: Learner, project: Project, spec: TrialSpec, group: Group) -> Score:
    """Each image is detected on exactly one rank, and the first rank scores them all together."""
    val = project.dataset.val
    mine = detect(learner.network, val.images[group.rank :: group.size], spec.layout.micro_batch, spec.cpus)
    learner.train_mode()
    shares = group.gather(mine)
    result = None
    if group.rank == 0:
        detections = [shares[index % group.size][index // group.size] for index in range(len(val))]
        result = score(val, detections, project.architecture.classes)
    first = group.gather(result)[0]
    assert first is not None
    return first
