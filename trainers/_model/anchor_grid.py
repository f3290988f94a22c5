"""The anchor points of an anchor-free head, and the boxes that its distances describe."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, nn

from trainers._darknet.architecture import Shape


class AnchorGrid(nn.Module):
    """The anchors of one input size. They are buffers, so that decoding copies nothing from the host."""

    points: Tensor
    """The centre of each anchor's cell, as x and y × anchors, in pixels."""
    strides: Tensor
    sides: Tensor
    """The input's width, height, width and height, as a column."""
    bin_values: Tensor
    levels: Tensor
    """A row for each level: its stride, its columns, its rows and its first anchor."""

    def __init__(self, shape: Shape, strides: Sequence[int], bins: int) -> None:
        super().__init__()
        self.bins = bins
        self.least_side = float(strides[:2][-1])
        """A narrower box counts as this wide when the anchors inside it are sought, and likewise for its height."""
        cells = [torch.cartesian_prod(torch.arange(shape.height // s), torch.arange(shape.width // s)) for s in strides]
        sizes = torch.cat([torch.full((len(level),), float(s)) for level, s in zip(cells, strides, strict=True)])
        self.register_buffer("points", ((torch.cat(cells).flip(1).T + 0.5) * sizes).contiguous())
        self.register_buffer("strides", sizes)
        self.register_buffer("sides", torch.tensor([shape.width, shape.height] * 2, dtype=torch.float32)[:, None])
        self.register_buffer("bin_values", torch.arange(bins, dtype=torch.float32)[:, None])
        firsts = accumulate(map(len, cells), initial=0)
        levels = [(s, shape.width // s, shape.height // s, first) for s, first in zip(strides, firsts, strict=False)]
        self.register_buffer("levels", torch.tensor(levels, dtype=torch.int32))

    def binned(self, raw: Tensor) -> Tensor:
        """Views a head's raw distances as images × the four sides × bins × anchors."""
        return raw.reshape(-1, 4, self.bins, len(self.strides))

    def corners(self, raw: Tensor) -> Tensor:
        """Returns images × (left, top, right, bottom) × anchors, in pixels. A distance is the mean of its bins."""
        cells = raw if self.bins == 1 else (self.binned(raw).softmax(2) * self.bin_values).sum(2)
        distances = cells * self.strides
        return torch.cat([self.points - distances[:, :2], self.points + distances[:, 2:]], dim=1)

    def distances(self, corners: Tensor) -> Tensor:
        """Returns the distances, in cells, that would give `corners`."""
        return torch.cat([self.points - corners[:, :2], corners[:, 2:] - self.points], dim=1) / self.strides

    def forward(self, raw: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Returns images × anchors × (centre x, centre y, width, height) as fractions of the input, and the scores."""
        corners = self.corners(raw) / self.sides
        low, high = corners[:, :2], corners[:, 2:]
        return torch.cat([(low + high) / 2, high - low], dim=1).transpose(1, 2), logits.sigmoid().transpose(1, 2)
