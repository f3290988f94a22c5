"""The layouts that a sweep may try, and its linear control."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from search._sweep_file import Range
from trainers._contract import Layout

# A default batch is left out if a trial would have fewer updates than this.
_FEWEST_UPDATES = 50


@dataclass(frozen=True)
class Space:
    layouts: tuple[Layout, ...]
    lr_factor: Range


@dataclass(frozen=True)
class Candidate:
    layout: Layout
    lr_factor: float


def default_gpus(baseline: Layout, most: int) -> tuple[int, ...]:
    return tuple(sorted({2**power for power in range(most.bit_length())} | {most, baseline.gpus}))


def default_batches(baseline: Layout, gpus: Sequence[int], images: int) -> tuple[int, ...]:
    """Up to four times the recipe's, and the linear rule's for each GPU count."""
    larger = {baseline.global_batch * factor for factor in (2, 4)}
    linear = {baseline.global_batch // baseline.gpus * count for count in gpus}
    usable = {batch for batch in larger if images >= _FEWEST_UPDATES * batch}
    return tuple(sorted({baseline.global_batch} | usable | linear))


def default_subdivisions(baseline: Layout) -> tuple[int, ...]:
    """Twice the recipe's, and its halvings down to 1."""
    doubled = 2 * baseline.subdivisions
    return tuple(sorted({doubled >> shift for shift in range(doubled.bit_length())}))


def valid_layouts(gpus: Sequence[int], batches: Sequence[int], subdivisions: Sequence[int]) -> tuple[Layout, ...]:
    """Those with a whole micro-batch. Nothing is rounded."""
    return tuple(Layout(n, batch, s) for n, batch, s in product(gpus, batches, subdivisions) if batch % (n * s) == 0)


def linear_layout(baseline: Layout, layouts: Sequence[Layout]) -> Layout | None:
    """The recipe's batch per GPU on the most GPUs; if that is the baseline, the largest batch there."""
    gpus = max(layout.gpus for layout in layouts)
    if gpus != baseline.gpus:
        return Layout(gpus, baseline.global_batch // baseline.gpus * gpus, baseline.subdivisions)
    largest = max(layout for layout in layouts if layout.gpus == gpus)
    if largest.global_batch == baseline.global_batch:
        return None
    if largest.global_batch % (gpus * baseline.subdivisions):
        return largest
    return Layout(gpus, largest.global_batch, baseline.subdivisions)
