"""Defines the layouts, learning rates and settings that a sweep may try, and the layout of its linear control."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Self

from search._core.config import Goal, Range
from search._core.trial import Origin, Trial
from trainers._api.messages import Baseline, Layout
from trainers._api.schedule import Schedule
from trainers._api.settings import RULES, Optimizer, Settings

NEAR = 1.3
"""Learning rates within this ratio of each other train much alike."""
LITTLE_CLIPPING = 0.9
"""With a `clip_factor` of at least this, gradient clipping hardly shortens the updates."""
SAFE_MICRO_BATCH = 8
"""Batch norm may suffer with a micro-batch below this."""
FEWEST_UPDATES = 50
"""A batch size is left out of the default search if it would give a trial fewer updates than this."""
_LONGEST_WARMUP_SHARE = 0.4
# Batches within this ratio share a range of rates. So do all of the default search on eight GPUs.
_SHARING_RATIO = 16


@dataclass(frozen=True)
class Candidate:
    layout: Layout
    lr_factor: float
    settings: Settings = field(default_factory=Settings)
    origin: Origin | None = None

    @classmethod
    def of(cls, trial: Trial) -> Self:
        return cls(trial.layout, trial.lr_factor, trial.settings)

    @property
    def training(self) -> tuple[object, ...]:
        """What decides the score. Candidates that agree in this differ only in how they split a batch."""
        return self.layout.global_batch, self.lr_factor, self.settings


@dataclass(frozen=True)
class Start:
    """What is needed to give a trial the linear warm-up and the head prior with which a large batch survives."""

    images: int
    """The length of the baseline's trial."""
    warmup: int
    """The images of the baseline's warm-up."""
    head_prior: bool

    def settings(self, batch: int, optimizer: Optimizer, length: float) -> Settings:
        updates = RULES[optimizer].warmup(batch, round(length * self.images), self.warmup)
        return Settings(
            optimizer=optimizer,
            length_factor=length,
            warmup_factor=float(f"{updates * batch / self.warmup:.3g}") if self.warmup else 1,
            warmup_updates=updates,
            head_prior=self.head_prior,
        )


@dataclass(frozen=True)
class Space:
    layouts: tuple[Layout, ...]
    lr_factor: Range
    """The range over all batch sizes. A trial keeps to `rates_for` its own."""
    recipe_batch: int
    """The baseline's global batch."""
    longest_warmup: float = 1
    """The largest `warmup_factor` that may be tried."""
    exponent: float = 1
    """At an `lr_factor` of 1, the learning rate grows as this power of the batch size."""
    clipped: bool = False
    """True if the trainer clips the gradient summed over the batch, so that a step may not grow with the batch."""
    optimizers: tuple[Optimizer, ...] = ("recipe",)
    lengths: tuple[float, ...] = (1,)
    """The `length_factor`s that may be tried, the longest first."""
    start: Start | None = None
    """None if trials can only stretch the recipe's own warm-up."""
    affordable_length: float | None = None
    """The longest `length_factor` of which the budget pays for enough trials, if that limits the search."""
    batch_rates: Mapping[int, Range] = field(default_factory=dict)
    """The part of `lr_factor` that suits each batch size. One that is left out gets all of it."""

    def rates_for(self, batch: int, optimizer: Optimizer) -> Range:
        """Returns the range of `lr_factor` for a trial.

        Another optimizer's own rule already allows for the batch size, so it gets the range of the recipe's batch.
        """
        return self.batch_rates.get(batch if optimizer == "recipe" else self.recipe_batch, self.lr_factor)

    def usual_length(self, goal: Goal) -> float:
        """Returns the `length_factor` at which layouts are searched: the nearest to 1, or for mAP the longest."""
        longest = min(self.lengths[0], max(self.lengths[-1], self.affordable_length or self.lengths[0]))
        return longest if goal.optimize == "map" else min(max(1, self.lengths[-1]), longest)

    def variants(self, batch: int, optimizer: Optimizer, length: float) -> list[Settings]:
        """Returns the settings to try for this batch size, in order. They differ only in their warm-up.

        With the recipe's optimizer and at most its batch, a trial starts as the recipe does. Without a `start`, a
        larger batch first warms up for as many updates as the recipe does, and then for as many images.
        """
        if self.start and (optimizer != "recipe" or batch > self.recipe_batch):
            return [self.start.settings(batch, optimizer, length)]
        longer = round(min(batch / self.recipe_batch, self.longest_warmup * min(1, length)), 2)
        factors = [longer, 1] if longer > NEAR else [1]
        return [Settings(optimizer=optimizer, length_factor=length, warmup_factor=factor) for factor in factors]

    def nearest(self, candidate: Candidate) -> Candidate | None:
        """Returns the candidate with its `lr_factor` rounded to three digits and clamped to its batch's range."""
        factor = float(f"{candidate.lr_factor:.3g}")
        rates = self.rates_for(candidate.layout.global_batch, candidate.settings.optimizer)
        return replace(candidate, lr_factor=min(max(factor, rates.low), rates.high))


def trainings_of(trials: Sequence[Trial]) -> set[tuple[object, ...]]:
    """Returns the `Candidate.training` of each trial, except for a baseline that was only profiled."""
    return {Candidate.of(trial).training for trial in trials if trial.status != "profiled"}


def full_length_settings(trial: Trial, trial_images: int, recipe: Schedule) -> Settings:
    """Returns the settings for a whole training like `trial`. `trial_images` is the length of the baseline's trial.

    A shortened trial has little room for its warm-up, so the whole training gets the one that its own length allows.
    """
    if trial.warmup_updates is None or trial_images == recipe.images:
        return trial.settings
    start = Start(recipe.images, recipe.warmup, trial.head_prior)
    return replace(
        start.settings(trial.global_batch, trial.optimizer, trial.length_factor), params=trial.settings.params
    )


def longest_warmup(schedules: Sequence[Schedule]) -> float:
    """Returns the largest `warmup_factor` at which warm-up takes at most 40% of each schedule."""
    return min(_LONGEST_WARMUP_SHARE * each.images / each.warmup if each.warmup else 1 for each in schedules)


def covering_the_rules(stated: Range, baseline: Baseline, batches: Sequence[int]) -> Range:
    """Returns the range of `lr_factor`, with each end that the sweep file leaves out widened.

    The range then includes every batch size's unscaled learning rate, and the rate that offsets gradient clipping.
    """
    own, given = baseline.layout.global_batch, stated.model_fields_set
    factors = [(own / batch) ** baseline.exponent for batch in batches]
    if baseline.clipped:
        factors += [batch / own for batch in batches]
    low = stated.low if "low" in given else min([stated.low, *factors])
    high = stated.high if "high" in given else max(low, min(max([stated.high, *factors]), baseline.max_lr_factor))
    return Range(low=low, high=high)


def rates_by_batch(stated: Range, baseline: Baseline, batches: Sequence[int]) -> dict[int, Range]:
    """Returns the range of `lr_factor` for each batch size and the recipe's, widened only for batches near its own.

    The unscaled rate of 512 times the recipe's batch is an `lr_factor` of 1/512, at which a small batch learns nothing.
    """

    def near(batch: int) -> list[int]:
        return [each for each in batches if max(each, batch) <= _SHARING_RATIO * min(each, batch)]

    return {x: covering_the_rules(stated, baseline, near(x)) for x in {*batches, baseline.layout.global_batch}}


def default_gpus(baseline: Layout, most: int) -> tuple[int, ...]:
    return tuple(sorted({2**power for power in range(most.bit_length())} | {most, baseline.gpus}))


def default_batches(baseline: Layout, gpus: Sequence[int], images: int, *, doubled: bool = True) -> tuple[int, ...]:
    """Returns 1, 2 and 4 times the recipe's global batch, and the linear rule's batch for each GPU count.

    With `doubled`, twice the linear rule's batches are added too.
    """
    linear = {baseline.global_batch // baseline.gpus * count for count in gpus}
    larger = {baseline.global_batch * factor for factor in (2, 4)} | {2 * batch for batch in linear if doubled}
    usable = {batch for batch in larger if images >= FEWEST_UPDATES * batch}
    return tuple(sorted({baseline.global_batch} | usable | linear))


def default_subdivisions(baseline: Layout) -> tuple[int, ...]:
    """Returns twice the recipe's subdivisions, and the halvings of that down to 1."""
    doubled = 2 * baseline.subdivisions
    return tuple(sorted({doubled >> shift for shift in range(doubled.bit_length())}))


def valid_layouts(gpus: Sequence[int], batches: Sequence[int], subdivisions: Sequence[int]) -> tuple[Layout, ...]:
    """Returns the combinations whose micro-batch is a whole number. No batch size is rounded."""
    return tuple(Layout(n, batch, s) for n, batch, s in product(gpus, batches, subdivisions) if batch % (n * s) == 0)


def linear_layout(baseline: Layout, layouts: Sequence[Layout]) -> Layout | None:
    """Returns the linear control's layout, which has the recipe's batch per GPU on the most GPUs.

    If that is the baseline, the largest batch on those GPUs is taken instead. If that is too, the result is None.
    """
    gpus = max(layout.gpus for layout in layouts)
    if gpus != baseline.gpus:
        return Layout(gpus, baseline.global_batch // baseline.gpus * gpus, baseline.subdivisions)
    largest = max(layout for layout in layouts if layout.gpus == gpus)
    if largest.global_batch == baseline.global_batch:
        return None
    if largest.global_batch % (gpus * baseline.subdivisions):
        return largest
    return Layout(gpus, largest.global_batch, baseline.subdivisions)


def keeps_the_updates(trial: Trial, baseline: Trial) -> bool:
    """True if `trial` only splits the baseline's batch otherwise, into passes that are large enough for batch norm."""
    same = (trial.global_batch, trial.lr_factor, trial.settings) == (baseline.global_batch, 1, Settings())
    safe = trial.layout.micro_batch >= min(SAFE_MICRO_BATCH, baseline.layout.micro_batch)
    return baseline.role == "baseline" and same and safe


def is_harder(layout: Layout, other: Layout) -> bool:
    """True if `layout` has a larger batch than `other`, so that it would fail where `other` did.

    False if `other` has a tiny micro-batch that is smaller than `layout`'s, since that alone may explain its failure.
    """
    return layout.global_batch > other.global_batch and other.micro_batch >= min(SAFE_MICRO_BATCH, layout.micro_batch)
