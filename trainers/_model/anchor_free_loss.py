"""The loss that Ultralytics' detection models train with, for a one-to-many head and an optional one-to-one head."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from trainers._darknet.architecture import Shape
from trainers._model.anchor_grid import AnchorGrid
from trainers._model.assigner import Labels, Match, Targets, assign, complete_iou, match_all_pairs
from trainers._model.ultralytics_network import Heads
from trainers._ultralytics.arguments import LOSS_PARTS

_PICKS_OF_MANY, _PICKS_OF_ONE = 10, 7
_BIN_MARGIN = 0.01


class AnchorFreeLoss:
    def __init__(
        self,
        network: Heads,
        shape: Shape,
        arguments: Mapping[str, Any],
        counts: NDArray[np.int64],
        device: torch.device,
    ) -> None:
        """`counts` has the number of training labels of each class."""
        self._grid = AnchorGrid(shape, network.strides, network.bins).to(device)
        self.match: Match = match_all_pairs
        self._gains = torch.tensor([float(arguments[part]) for part in LOSS_PARTS], device=device)
        self._class_weights = torch.tensor(_class_weights(counts, arguments["cls_pw"]), device=device).float()[:, None]
        self.many_share = torch.ones((), device=device)
        """The weight of the one-to-many head, if there are two heads. The other gets the rest."""

    def __call__(self, outputs: Sequence[Tensor], truths: Tensor, shape: Shape) -> tuple[list[Tensor], Tensor]:
        """Returns the gradient of each of `outputs`, and the last head's three terms. Both are sums over the images.

        A row of `truths` is a label's image in the micro-batch, its class and its corners in pixels.
        """
        labels = Labels(truths[:, 0].long(), truths[:, 1].long(), truths[:, 2:])
        heads = list(zip(outputs[::2], outputs[1::2], strict=True))
        shares = [self.many_share, 1 - self.many_share] if len(heads) > 1 else [torch.ones_like(self.many_share)]
        gradients = []
        for is_single, ((raw, logits), share) in enumerate(zip(heads, shares, strict=True)):
            picks = _PICKS_OF_ONE if is_single else _PICKS_OF_MANY
            corners = self._grid.corners(raw)
            targets = assign(labels, self._grid, corners, logits, picks, single=bool(is_single), match=self.match)
            scale = self._gains * len(logits) / targets.scores.sum().clamp(min=1)
            of_raw, (box, dfl) = torch.func.grad(self._box_terms, has_aux=True)(raw, targets, scale)
            of_logits, cls = self._class_term(logits, targets)
            gradients += [of_raw * share, of_logits * (scale[1] * share)]
        return gradients, torch.stack([box, cls, dfl]) * scale

    def _class_term(self, logits: Tensor, targets: Targets) -> tuple[Tensor, Tensor]:
        """Returns the gradient and the value of the summed binary cross-entropy."""
        classes = torch.arange(logits.shape[1], device=logits.device)[:, None]
        wanted = torch.where(classes == targets.classes[:, None], targets.scores[:, None], 0)
        entropy = functional.binary_cross_entropy_with_logits(logits, wanted, reduction="none")
        return (logits.sigmoid() - wanted) * self._class_weights, (entropy * self._class_weights).sum()

    def _box_terms(self, raw: Tensor, targets: Targets, scale: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        grid = self._grid
        # A background anchor is compared as its own target. Its real box could give a NaN, which no weight removes.
        corners = torch.where(targets.scores[:, None] > 0, grid.corners(raw), targets.corners)
        box = ((1 - complete_iou(corners, targets.corners, grid.strides)) * targets.scores).sum()
        if grid.bins == 1:
            errors = (corners - targets.corners).abs() / grid.sides
        else:  # The distribution focal loss (Li et al., 2020) shares each distance between its two nearest bins.
            wanted = grid.distances(targets.corners).clamp(0, grid.bins - 1 - _BIN_MARGIN)
            shares = (1 - (wanted[:, :, None] - grid.bin_values).abs()).clamp(min=0)
            errors = -(shares * grid.binned(raw).log_softmax(2)).sum(2)
        dfl = (errors.mean(1) * targets.scores).sum()
        return box * scale[0] + dfl * scale[2], (box.detach(), dfl.detach())


def _class_weights(counts: NDArray[np.int64], power: float) -> NDArray[np.float64]:
    """Returns weights that fall as this power of a class's count, with a mean of 1. An absent class gets 1."""
    weights, present = np.ones(len(counts)), counts > 0
    if present.any():
        weights[present] = counts[present] ** -float(power)
        weights[present] /= weights[present].mean()
    return weights
