"""Replays each search for many seeds, and compares how often they succeed and what they cost."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice, product
from statistics import fmean
from typing import Any

from benchmarks.search import ours, peers
from benchmarks.search.recording import Point
from benchmarks.search.world import World
from search._policy.space import Candidate

ENOUGH = 0.9
"""A rival must succeed as often as our search does, but need not succeed more often than this."""
_MOST_TPE_TRIALS, _MOST_GP_TRIALS = 100, 40

Figures = dict[str, Any]
Rival = Callable[[int], Iterator[peers.Step]]


def of_ours(world: World, seeds: range) -> Figures:
    sweeps = [ours.sweep(world, seed) for seed in seeds]
    searched = [[trial for trial in each.trials if trial.role != "confirm"] for each in sweeps]
    pruned = [Candidate.of(trial) for trials in searched for trial in trials if trial.status == "pruned"]
    return {
        **_quality(world, [each.pick for each in sweeps]),
        "gpu_s": fmean(each.profile_gpu_s + each.trial_gpu_s for each in sweeps),
        "profile_gpu_s": fmean(each.profile_gpu_s for each in sweeps),
        "trials": fmean(map(len, searched)),
        "pruned": len(pruned),
        "pruned_though_accurate": sum(map(world.is_accurate, pruned)),
        "rerun_gpu_s": fmean(each.rerun_gpu_s for each in sweeps),
        "after_reruns": _quality(world, [each.winner for each in sweeps]),
    }


def _quality(world: World, picks: Sequence[Candidate | None]) -> Figures:
    accurate = [pick for pick in picks if pick and world.is_accurate(pick)]
    return {
        "success_rate": fmean(world.succeeds(pick, world.best) for pick in picks),
        "strict_success_rate": fmean(world.succeeds(pick, world.wide_best) for pick in picks),
        "accurate_rate": len(accurate) / len(picks),
        "time_vs_best": fmean(map(world.true_cost, accurate)) / world.true_cost(world.best) if accurate else None,
    }


def _of_steps(world: World, steps: Sequence[peers.Step]) -> Figures:
    return _quality(world, [pick for _, pick in steps]) | {"gpu_s": fmean(cost for cost, _ in steps)}


def to_match(world: World, rival: Rival, seeds: range, search: Figures, most_trials: int | None = None) -> Figures:
    """Returns a rival's figures at the fewest trials with which it succeeds often enough. `search` holds ours.

    If it never does, they are the figures at the most trials, so their cost is a lower bound.
    """
    wanted, counts, matched = min(search["success_rate"], ENOUGH), [], None
    for trials, steps in enumerate(islice(zip(*map(rival, seeds), strict=True), most_trials), 1):
        counts.append(_of_steps(world, steps) | {"trials": trials})
        matched = matched or (counts[-1] if counts[-1]["success_rate"] >= wanted else None)
        if matched and counts[-1]["gpu_s"] >= search["gpu_s"]:
            break
    alike = min(counts, key=lambda figures: abs(figures["gpu_s"] - search["gpu_s"]))
    return (matched or counts[-1]) | {"matched": bool(matched), "success_rate_at_our_cost": alike["success_rate"]}


def _best(variants: Sequence[Figures]) -> Figures:
    """Returns the cheapest variant that matched, or else the one that succeeds most often."""
    return min(variants, key=lambda each: (-(each["matched"] or each["success_rate"]), each["gpu_s"]))


def _widths(world: World) -> tuple[bool, ...]:
    return (False, True) if world.wide_grid != world.grid else (False,)


def of_tpe_asha(world: World, seeds: range, search: Figures) -> Figures:
    """Returns TPE's best variant: with or without the stretched warm-up, and with either first rung."""
    ways = ({"wide": wide, "first_rung": rung} for wide, rung in product(_widths(world), (0.25, 0.5)))
    return _best(
        [to_match(world, partial(peers.tpe_asha, world, **x), seeds, search, _MOST_TPE_TRIALS) | x for x in ways]
    )


def of_gp(world: World, seeds: range, search: Figures) -> Figures:
    """Returns the Gaussian process's better variant: with or without the stretched warm-up."""
    ways = ({"wide": wide} for wide in _widths(world))
    return _best([to_match(world, partial(peers.gp, world, **x), seeds, search, _MOST_GP_TRIALS) | x for x in ways])


def against(search: Figures, rivals: dict[str, Figures]) -> Figures:
    """Returns our cost over each rival's, and over the cheaper one's.

    A rival that never matched might have done so with one more trial. So it counts at the cost at which it was stopped,
    and the ratio is then only an upper bound.
    """
    ratios = {f"cost_vs_{name}": search["gpu_s"] / rival["gpu_s"] for name, rival in rivals.items()}
    better = min(rivals, key=lambda name: rivals[name]["gpu_s"])
    return ratios | {
        "cost_vs_better_rival": ratios[f"cost_vs_{better}"],
        "better_rival": better,
        "is_upper_bound": not rivals[better]["matched"],
    }


def compare(world: World, seeds: range, gp_seeds: range) -> Figures:
    search = of_ours(world, seeds)
    grids = {
        name: _of_steps(world, [peers.grid(world, seed, wide=wide) for seed in seeds])
        | {"trials": len(world.wide_grid if wide else world.grid)}
        for name, wide in zip(("grid", "grid_with_warmups"), _widths(world), strict=False)
    }
    rivals = {"tpe_asha": of_tpe_asha(world, seeds, search), "gp": of_gp(world, gp_seeds, search)}
    linear, speedup = dict(world.plan.controls)["linear"], world.true_cost(world.baseline) / world.true_cost(world.best)
    return {
        "success_rate": search["success_rate"],
        **against(search, rivals),
        "cost_vs_grid": search["gpu_s"] / grids["grid"]["gpu_s"],
        "rerun_cost_vs_grid": search["rerun_gpu_s"] / grids["grid"]["gpu_s"],
        "search": search,
        **grids,
        **rivals,
        "random": to_match(world, partial(peers.at_random, world), seeds, search),
        "linear": _quality(world, [linear]) | {"true_map50": world.true_map50(linear)},
        "best": vars(world.best.layout) | Point.of(world.best).row | {"speedup": speedup},
    }
