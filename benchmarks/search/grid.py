"""Chooses the points, seeds and timings to record, and their order."""

from collections.abc import Iterator, Sequence
from itertools import product
from statistics import fmean, median

from benchmarks.large_batch.table import Row
from benchmarks.search.recording import Curves, Point, Share, final_map50
from search._plan.plan import Plan
from search._policy.space import Space
from search._policy.verdict import USUAL_DEVIATION
from trainers._api.settings import Optimizer

SEARCH_SEEDS = (0, 1)
"""A search sees only these. The other seeds are the truth."""
_TRUTH_SEEDS, _SPARE_SEEDS = (2, 3), (4, 5)
# The rates that the search tries first and second, as multiples of each optimizer's rule.
_RATES: dict[Optimizer, tuple[float, ...]] = {"recipe": (1, 1.5), "muon": (1, 0.5)}
_RECIPE_LENGTHS = (1, 0.5)
# One seed is enough for a point that it puts this far from the mAP that it needs.
_FAR = 4 * USUAL_DEVIATION
# A point is in doubt if its search seeds' mean is within this many deviations of the mAP that it needs.
_DOUBT = 3
# The median gap between two normal draws, in deviations.
_MEDIAN_GAP = 0.954

Run = tuple[Point, int]


def default_batches(space: Space) -> list[int]:
    """Returns the search's batches without twice the recipe's, which scores much as its neighbours do."""
    return sorted({layout.global_batch for layout in space.layouts} - {2 * space.recipe_batch})


def points_of(space: Space, batches: Sequence[int], *, full: bool) -> Iterator[Point]:
    """Yields the points to record, with the settings that the search gives them.

    The `full` grid has every length at both rates. Otherwise only whole trainings above the recipe's batch get the
    second rate. The recipe's optimizer, which seldom gains by a shorter training, gets only one shorter length. Other
    optimizers leave out the recipe's own batch, which is slow on eight GPUs.
    """
    for optimizer, batch, length in product(space.optimizers, batches, space.lengths):
        if full or (length in _RECIPE_LENGTHS if optimizer == "recipe" else batch > space.recipe_batch):
            rates = _RATES[optimizer][: 2 if full or (length == 1 and batch > space.recipe_batch) else 1]
            for rate, settings in product(rates, space.variants(batch, optimizer, length)):
                yield Point(batch, rate, settings)


def shares_of(plan: Plan) -> list[Share]:
    """Returns the timings that the model of eight GPUs needs.

    Another optimizer adds a fixed time to an update. That is measured where updates are short, each time right after
    the recipe's optimizer.
    """
    shares = []
    for batch, passes in sorted({(each.global_batch // each.gpus, each.subdivisions) for each in plan.layouts}):
        others = plan.space.optimizers[1:] if passes == 1 and batch <= plan.space.recipe_batch else ()
        shares += [Share(batch, passes), *(Share(batch, passes, optimizer) for optimizer in others)]
    return shares


def needed_runs(plan: Plan, points: Sequence[Point], curves: Curves) -> list[Run]:
    """Returns the runs that the searches and the truth of every point still lack, in the order in which to train them.

    All points get one seed, and those near the needed mAP get the second search seed. That shows which points are in
    doubt, and only those need other seeds. The baseline sets the mAP that all need, so it gets the most.
    """
    baseline, *_ = points = _with_controls(plan, points)
    if lacking := _lacking([baseline], SEARCH_SEEDS, curves) + _lacking(points[1:], SEARCH_SEEDS[:1], curves):
        return lacking
    needed = _needed_map(plan, curves[baseline])
    near = _near(points, curves, needed)
    if lacking := _lacking(near, SEARCH_SEEDS, curves):
        return lacking
    doubted = _in_doubt(near, curves, needed)
    return _lacking([baseline], _TRUTH_SEEDS + _SPARE_SEEDS[:1], curves) + _lacking(doubted, _TRUTH_SEEDS, curves)


def spare_runs(plan: Plan, points: Sequence[Point], curves: Curves) -> list[Run]:
    """Returns the runs that would make the truth more exact, once none is needed."""
    baseline, *_ = points = _with_controls(plan, points)
    needed = _needed_map(plan, curves[baseline])
    return _lacking([baseline, *_in_doubt(_near(points, curves, needed), curves, needed)], _SPARE_SEEDS, curves)


def search_seeds(rows: dict[int, Row]) -> list[int]:
    """Returns the search seeds that a point was recorded with."""
    return [seed for seed in SEARCH_SEEDS if seed in rows]


def _with_controls(plan: Plan, points: Sequence[Point]) -> list[Point]:
    return list(dict.fromkeys([*(Point.of(control) for _, control in plan.controls), *points]))


def _lacking(points: Sequence[Point], seeds: Sequence[int], curves: Curves) -> list[Run]:
    return [(point, seed) for seed, point in product(seeds, points) if seed not in curves[point]]


def _needed_map(plan: Plan, baseline: dict[int, Row]) -> float:
    """Returns the mAP that a point needs to count as accurate, judged by the baseline's search seeds."""
    return fmean(final_map50(baseline[seed]) for seed in SEARCH_SEEDS) - plan.sweep.goal.max_map_drop


def _near(points: Sequence[Point], curves: Curves, needed: float) -> list[Point]:
    """Returns the baseline, which is the first of `points`, and the points that one seed does not decide."""
    baseline, *others = points
    return [baseline, *(x for x in others if abs(final_map50(curves[x][SEARCH_SEEDS[0]]) - needed) < _FAR)]


def _in_doubt(points: Sequence[Point], curves: Curves, needed: float) -> list[Point]:
    """Returns the points of which the search seeds do not show whether they are accurate. The first is the baseline."""
    scores = {point: sorted(final_map50(curves[point][seed]) for seed in SEARCH_SEEDS) for point in points}
    gaps = [high - low for low, high in scores.values() if low]
    margin = _DOUBT * (median(gaps) / _MEDIAN_GAP if gaps else USUAL_DEVIATION)
    del scores[points[0]]
    return [x for x, (low, high) in scores.items() if low < needed <= high or abs((low + high) / 2 - needed) < margin]
