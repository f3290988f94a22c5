"""Non-maximum suppression, for many images at once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainers._evaluation.inference import Inference
from trainers._model.boxes import centre_distance, iou

# This many boxes of each image are decided together. One at a time, a GPU would only wait for kernel launches.
_BLOCK = 64


def suppress(candidates: Tensor, limits: Sequence[int], inference: Inference) -> list[Tensor]:
    """Keeps the best-scoring of the overlapping boxes of each class, and at most `limits[i]` boxes of image i.

    `candidates` is images × slots × 6 (box, score, class), with a score of 0 in unused slots. Returns each image's rows
    on the CPU, best first. The result is that of the greedy method, which takes one box after another.
    """
    device, most = candidates.device, max(limits)
    order = candidates[..., 4].argsort(dim=1, descending=True, stable=True)
    candidates = _by_column(candidates.take_along_dim(order[..., None], dim=1))
    kept = _by_column(candidates.new_zeros((len(candidates), most + 1, 6)))  # The last slot takes what is not kept.
    wanted, counts = torch.tensor(limits, device=device), torch.zeros(len(limits), dtype=torch.int64, device=device)
    for block in candidates.split(_BLOCK, dim=1):
        images = ((block[:, 0, 4] > 0) & (counts < wanted)).nonzero()[:, 0]
        if not len(images):
            break
        block, before = _by_column(block[images]), counts[images]
        survives = _survivors(_by_column(kept[images, : int(before.max())]), block, inference)
        places = before[:, None] + survives.cumsum(dim=1) - 1
        kept[images[:, None], places.masked_fill(~survives, most).clamp(max=most)] = block
        counts[images] = before + survives.sum(dim=1)
    found = zip(kept.contiguous().cpu(), counts.minimum(wanted).tolist(), strict=True)
    return [rows[:count].clone() for rows, count in found]


def _survivors(kept: Tensor, block: Tensor, inference: Inference) -> Tensor:
    """Returns which boxes of `block` neither a kept box nor a better survivor of the block suppresses."""
    better, worse = torch.cat([kept, block], dim=1)[:, :, None], block[:, None]
    overlap = iou(better[..., :4], worse[..., :4])
    if inference.distance_exponent is not None:
        overlap -= centre_distance(better[..., :4], worse[..., :4]) ** inference.distance_exponent
    beats = (overlap > inference.overlap) & (better[..., 5] == worse[..., 5]) & (better[..., 4] > 0)
    by_kept, within = beats[:, : kept.shape[1]], beats[:, kept.shape[1] :].triu(diagonal=1)
    survives = in_play = (block[..., 4] > 0) & ~by_kept.any(dim=1)
    # A box depends only on better ones, so each round settles at least one more. A few rounds settle most blocks.
    while not torch.equal(survives, revised := in_play & ~(within & survives[..., None]).any(dim=1)):
        survives = revised
    return survives


def _by_column(rows: Tensor) -> Tensor:
    """Gives each of the six columns its own stretch of memory, so that a CPU can use its vector instructions."""
    return rows.movedim(-1, 0).contiguous().movedim(0, -1)
