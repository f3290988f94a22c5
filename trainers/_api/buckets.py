"""Where the native trainer cuts its gradients into buckets, each of which is one all-reduce. It needs no PyTorch."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, groupby

# The shares of all gradient bytes, counted from the first layer, at which a bucket ends. The backward pass reaches the
# first layers last, and nothing hides their all-reduce, so their bucket is small.
_CUTS = (1 / 32, 1 / 4, 5 / 8)
# A smaller bucket would cost more in latency than it hides.
_FEWEST_BYTES = 2**20


def buckets_of(sizes: Sequence[int], layers: Sequence[int]) -> list[range]:
    """Splits gradients into ranges of their indexes, in the order in which the backward pass completes them.

    `sizes` has each gradient's bytes, and `layers` its layer. An optimizer may keep them in any order of layers.
    """
    by_layer: Counter[int] = Counter()
    for layer, size in sorted(zip(layers, sizes, strict=True)):
        by_layer[layer] += size
    cuts = [share * sum(sizes) for share in _CUTS]
    depth_of = {
        layer: bisect_left(cuts, end) for layer, end in zip(by_layer, accumulate(by_layer.values()), strict=True)
    }
    depths = [depth_of[layer] for layer in layers]
    for run in _runs(depths):
        if sum(sizes[run.start : run.stop]) < _FEWEST_BYTES:
            depths[run.start : run.stop] = [0] * len(run)
    return sorted(_runs(depths), key=lambda run: (-depths[run.start], -run.start))


def _runs(values: Sequence[int]) -> list[range]:
    """Returns the ranges of indexes over which the value stays the same."""
    ends = list(accumulate(len(list(run)) for _, run in groupby(values)))
    return list(map(range, [0, *ends], ends))
