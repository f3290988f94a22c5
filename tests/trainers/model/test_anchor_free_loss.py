"""Our loss and its gradients against Ultralytics' own."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.backends import needs_ultralytics
from tests.support import CPU
from tests.ultralytics_models import arguments_of, native_trainer, network_of, their_labels
from trainers._darknet.architecture import Shape
from trainers._model.anchor_free_loss import AnchorFreeLoss
from trainers._model.anchor_grid import AnchorGrid
from trainers._model.assigner import Labels, match_all_pairs, match_in_kernel

pytestmark = [needs_ultralytics, pytest.mark.xdist_group("anchor-free")]
SIDE, IMAGES = 128, 3
# Each kind has the number of boxes in each image, and the range of their sides in pixels.
KINDS = {
    "usual": ((3, 1, 5), (16, 90)),
    "empty": ((0, 0, 0), (1, 2)),
    "one image empty": ((4, 0, 2), (16, 90)),
    "crowded": ((150, 2, 60), (10, 50)),
    "tiny": ((12, 20, 6), (1, 9)),
}


@cache
def model_of(name):
    """Returns a network and its outputs. They are moved apart, since those of new weights hardly differ by anchor."""
    trainer, generator = native_trainer(name, imgsz=SIDE), torch.Generator().manual_seed(0)
    network = network_of(trainer).train()
    with torch.no_grad():
        outputs = network(torch.rand(IMAGES, 3, SIDE, SIDE, generator=generator))
    return network, arguments_of(trainer), [z + torch.randn(z.shape, generator=generator) for z in outputs]


def truths_of(counts, sides, seed):
    rng, images = np.random.default_rng(seed), np.repeat(range(IMAGES), counts)
    sizes = rng.uniform(*sides, (len(images), 2))
    low = rng.uniform(0, SIDE - sizes)
    rows = np.column_stack([images, rng.integers(0, 3, len(images)), low, low + sizes])
    return torch.tensor(np.vstack([rows, np.zeros((7, 6))]), dtype=torch.float32)


def their_loss(network, arguments, outputs, truths, class_weights):
    detector, outputs = network.detector, [z.clone().requires_grad_() for z in outputs]
    detector.args, detector.class_weights = SimpleNamespace(**arguments), class_weights
    maps = [torch.zeros(IMAGES, 1, SIDE // stride, SIDE // stride) for stride in network.strides]
    heads = [{"boxes": a, "scores": b, "feats": maps} for a, b in zip(outputs[::2], outputs[1::2], strict=True)]
    given = dict(zip(("one2many", "one2one"), heads, strict=True)) if len(heads) > 1 else heads[0]
    loss, terms = detector.init_criterion()(given, their_labels(truths, SIDE))
    return torch.autograd.grad(loss.sum(), outputs), IMAGES * torch.stack([*terms.values()])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["yolo26n.yaml", "yolo11n.yaml"])
def test_the_loss_and_its_gradients_are_ultralytics(name, kind):
    network, arguments, outputs = model_of(name)
    for seed, power in enumerate([0, 0, 0.5]):
        truths, counts = truths_of(*KINDS[kind], seed), np.array([100, 4, 0])
        loss = AnchorFreeLoss(network, Shape(3, SIDE, SIDE), arguments | {"cls_pw": power}, counts, CPU)
        loss.many_share.fill_(0.8)
        gradients, terms = loss(outputs, truths, Shape(3, SIDE, SIDE))
        weights = torch.tensor([1 / 3, 5 / 3, 1]) if power else None
        their_gradients, their_terms = their_loss(network, arguments, outputs, truths, weights)
        assert terms.tolist() == pytest.approx(their_terms.tolist(), rel=1e-4)
        assert bool(terms[0]) == (kind != "empty")
        for ours, theirs in zip(gradients, their_gradients, strict=True):
            assert (ours - theirs).abs().max() <= 1e-4 * theirs.abs().max()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", KINDS)
def test_the_kernel_matches_labels_as_pytorch_does(kind, device):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton's interpreter runs only without a GPU")
    shape, (counts, sides) = Shape(3, SIDE - 32, SIDE), KINDS[kind]
    grid, generator = AnchorGrid(shape, (8, 16, 32), 1).to(device), torch.Generator().manual_seed(0)
    truths = truths_of(np.minimum(counts, 25 if device == "cpu" else 150), sides, 0)
    whole = torch.tensor([[1, 2, 0, 0, SIDE, SIDE - 32]] * 2 * (kind != "empty")).view(-1, 6)  # The first wins ties.
    truths = torch.cat([truths, whole]).to(device)
    labels = Labels(truths[:, 0].long(), truths[:, 1].long(), truths[:, 2:])
    raw, logits = (torch.randn(IMAGES, n, len(grid.strides), generator=generator).to(device) for n in (4, 3))
    given = labels, grid, grid.corners(raw + 2), logits, 10
    (owners, overlaps), (their_owners, their_overlaps) = match_in_kernel(*given), match_all_pairs(*given)
    assert torch.equal(owners, their_owners)
    assert torch.allclose(overlaps, their_overlaps, atol=1e-6)
    assert bool(overlaps.any()) == (kind != "empty")


def test_a_background_anchor_with_a_degenerate_box_gives_no_nan():
    network, arguments, outputs = model_of("yolo26n.yaml")
    loss = AnchorFreeLoss(network, Shape(3, SIDE, SIDE), arguments, np.ones(3), CPU)
    flat = [z * 0 for z in outputs]
    gradients, terms = loss(flat, truths_of(*KINDS["usual"], 0), Shape(3, SIDE, SIDE))
    assert all(each.isfinite().all() for each in (*gradients, terms))
