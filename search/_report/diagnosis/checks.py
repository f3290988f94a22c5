"""Checks one trial for each kind of performance fault. docs/report.md lists the thresholds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import median

from search._core.formatting import rounded
from search._core.hardware import count_ranks
from search._core.trial import SpeedKey, Trial
from search._policy.speedup import Speedup, expected_speedup
from search._report.diagnosis.gpu_samples import GpuSummary, by_rank, while_training
from search._report.timings import LARGEST_SHORTFALL
from search._store.database import SweepDatabase

LEAST_UTILIZATION = 80
MOST_MEMORY = 0.9
_LARGEST_FALL = 15
# A CPU rank loads images between its passes, so some waiting is normal there.
_MOST_DATA_WAIT = {"cuda": 0.1, "cpu": 0.5}
_MOST_EXTRA_WAIT = 0.1
_MOST_THROTTLED = 0.05
# Below this share of the memory, twice the micro-batch would still stay under MOST_MEMORY.
_LITTLE_MEMORY = 0.4
# Two timings of one layout differ by about this much.
_TIMING_NOISE = 0.05


@dataclass(frozen=True, kw_only=True)
class Case:
    """One trial to check, with what the checks need to know about the rest of the sweep."""

    trial: Trial
    gpus: Sequence[GpuSummary]
    database: SweepDatabase
    speedups: Mapping[SpeedKey, Speedup]
    fastest: tuple[float, str] | None
    """The speed and id of the fastest trial with this `speed_key`. Reruns run alone, so they are compared apart."""
    is_winner: bool
    largest_micro_batch: int
    """The largest micro-batch that fitted in memory in any trial or profile."""
    least_oom_micro_batch: float


@dataclass(frozen=True)
class Symptom:
    severity: float
    """Higher is worse. Only the severities from one check can be compared."""
    describe: Callable[[], tuple[str, str]]
    """Returns the evidence, worded to follow the trial's name, and the remedy. It is called for few trials."""


def _symptom(severity: float, evidence: str, remedy: str) -> Symptom:
    return Symptom(severity, lambda: (evidence, remedy))


def _which_gpu(trial: Trial, gpu: GpuSummary) -> str:
    return "its GPU" if trial.gpus == 1 else f"the GPU of rank {gpu.rank}"


def uneven_timings(case: Case) -> Symptom | None:
    speed = case.trial.images_per_s
    if not (speed and case.fastest) or case.trial.status not in ("finished", "pruned"):
        return None
    most, other = case.fastest
    if speed >= (1 - LARGEST_SHORTFALL) * most:
        return None
    evidence = f"trained {rounded(speed)} images/s, and {other} trained {rounded(most)} with the same layout."
    if case.trial.rerun_of:
        remedy = "The load on the machine changed, which widens the speed-up's interval. Keep other work off it."
        return _symptom(-speed / most, evidence, remedy)
    remedy = (
        "The load on the machine changed, or its devices differ, so the predicted times may rank layouts wrongly. "
        "Run the sweep on an idle machine, or lower max_concurrent."
    )
    return _symptom(-speed / most, evidence, remedy)


def starved_loader(case: Case) -> Symptom | None:
    trial, share = case.trial, case.trial.data_wait_share
    if share is None or share <= _MOST_DATA_WAIT[trial.device]:
        return None
    smaller = "the images at about the network's size, on a local disk."
    uncached = trial.cached_share is not None and trial.cached_share < 1
    if trial.device == "cpu":
        remedy = f"Raise cache, or store {smaller}" if uncached else f"Store {smaller}"
        return _symptom(share, f"spent {share:.0%} of its training time loading images.", remedy)
    evidence = f"waited for images during {share:.0%} of its training time."
    if uncached:
        evidence += f" The cache held {trial.cached_share:.0%} of them."
        return _symptom(share, evidence, f"Raise cache, or store {smaller}")
    if trial.card_cache_mib:
        remedy = "They were already on the GPU, so the network is too small to hide the host's work on their labels."
        return _symptom(share, evidence, f"{remedy} Use a faster host, or a smaller GPU.")
    limits = "cpus_per_gpu" + " and recipe.workers" * ("workers" in trial.arguments)
    return _symptom(share, evidence, f"Raise {limits}, or store {smaller}")


def low_utilization(case: Case) -> Symptom | None:
    # A GPU that waits in NCCL counts as busy, so the least busy one is the most telling.
    measured = [(gpu.utilization, gpu) for gpu in case.gpus if gpu.utilization is not None]
    busy, gpu = min(measured, key=lambda pair: pair[0], default=(100, None))
    if gpu is None or busy >= LEAST_UTILIZATION:
        return None
    if starved_loader(case):
        remedy = "Feed it first: it waits for images."
    elif case.trial.data_wait_share is None:
        remedy = "Give it more work per pass, with fewer subdivisions or a larger batch, or raise cpus_per_gpu."
    else:
        remedy = "Images arrive in time, so give it more work per pass: fewer subdivisions, or a larger batch."
    return _symptom(-busy, f"kept {_which_gpu(case.trial, gpu)} busy for {int(busy)}% of its training time.", remedy)


def falling_utilization(case: Case) -> Symptom | None:
    pairs = [
        (gpu, earlier, later)
        for gpu in case.gpus
        if gpu.quarters
        for earlier, later in combinations(zip(gpu.quarters, ("first", "second", "third", "last"), strict=True), 2)
    ]
    if not pairs:
        return None
    gpu, (high, before), (low, after) = max(pairs, key=lambda pair: pair[1][0] - pair[2][0])
    if (fall := high - low) < _LARGEST_FALL:
        return None
    which = _which_gpu(case.trial, gpu)
    evidence = f"kept {which} {high:.0f}% busy in its {before} quarter and {low:.0f}% in its {after}."
    remedy = "Look for other work that began on its cores or its disk."
    if not case.trial.rerun_of:
        remedy += " If that was another trial, lower max_concurrent."
    return _symptom(fall, evidence, remedy)


def _memory_mib(case: Case) -> float | None:
    """Returns the larger of two peaks: NVML's and PyTorch's.

    Only NVML sees the CUDA context and other processes, and only PyTorch sees peaks between NVML's samples.
    """
    return max(filter(None, [case.trial.peak_memory_mib, *(gpu.memory_mib for gpu in case.gpus)]), default=None)


def full_memory(case: Case) -> Symptom | None:
    used, whole, ours = _memory_mib(case), case.trial.card_memory_mib, case.trial.peak_memory_mib
    if not used or not whole or used <= MOST_MEMORY * whole:
        return None
    used = min(used, whole)
    evidence = f"had {used:,.0f} of a GPU's {whole:,.0f} MiB in use ({used / whole:.0%})"
    if ours and ours < used / 2:
        remedy = "See with nvidia-smi what else is on the GPU, or choose others with devices."
        return _symptom(used / whole, f"{evidence}, of which the trainer held only {ours:,.0f}.", remedy)
    remedy = "A crowded batch or another process could end a long run. Double subdivisions to be safe."
    return _symptom(used / whole, f"{evidence}.", remedy)


def underused_gpu(case: Case) -> Symptom | None:
    trial, used, whole = case.trial, _memory_mib(case), case.trial.card_memory_mib
    size = trial.layout.micro_batch
    # A search tries small micro-batches on purpose, so only the winner and the largest one are checked.
    matters = case.is_winner or size == case.largest_micro_batch
    if trial.rerun_of or not (matters and used and whole) or used >= _LITTLE_MEMORY * whole:
        return None
    if 2 * size >= case.least_oom_micro_batch:
        return None
    share = f"{used:,.0f} of a GPU's {whole:,.0f} MiB ({used / whole:.0%})"
    evidence = f"used {share} with a micro-batch of {size}, counting CUDA's context and cached images."
    if trial.subdivisions % 2 == 0:
        change = f"{trial.subdivisions // 2} under search.subdivisions"
    else:
        change = f"{2 * trial.global_batch} under search.global_batch"
    if size < case.largest_micro_batch:
        remedy = (
            f"Micro-batches up to {case.largest_micro_batch} fitted, but did not win. "
            "If their profiles are faster, state a higher budget.trials, which is spent in full on more rates."
        )
    else:
        remedy = f"Twice that is predicted to fit: list {change}."
    return _symptom(-used / whole, evidence, remedy)


def slow_rank(case: Case) -> Symptom | None:
    shares = case.trial.sync_share_by_rank or []
    if len(shares) < 2:
        return None
    least, *others = sorted(shares)
    if median(others) - least <= _MOST_EXTRA_WAIT:
        return None
    rank = shares.index(least)
    evidence = (
        f"was held up by rank {rank}, which spent {least:.0%} of the time synchronising, "
        f"while {'the others' if len(others) > 1 else 'the other'} spent {median(others):.0%} waiting there."
    )
    if case.trial.device == "cpu":
        remedy = "Look for other work on that rank's cores."
    elif any(gpu.rank == rank and (gpu.throttled_share or 0) > _MOST_THROTTLED for gpu in case.gpus):
        remedy = "That rank's GPU was throttled: cool it, or leave it out with devices."
    else:
        remedy = "Look for a slower GPU, or other work on it or on its cores. Leave it out with devices."
    return _symptom(median(others) - least, evidence, remedy)


def throttling(case: Case) -> Symptom | None:
    gpu = max(case.gpus, key=lambda gpu: gpu.throttled_share or 0, default=None)
    share = gpu.throttled_share if gpu else None
    if gpu is None or share is None or share <= _MOST_THROTTLED:
        return None

    def describe() -> tuple[str, str]:
        clocks, heat = (
            [p.value for p in while_training(case.trial, by_rank(case.database, case.trial, name).get(gpu.rank, []))]
            for name in ("sm_clock_mhz", "temperature_celsius")
        )
        evidence = f"had {_which_gpu(case.trial, gpu)} slowed by heat or by its hardware for {share:.0%} of the time."
        if clocks:
            evidence += f" Its clock was between {min(clocks):,.0f} and {max(clocks):,.0f} MHz."
        if heat:
            evidence += f" It reached {max(heat):.0f} °C."
        remedy = (
            "Check the GPU's cooling and power supply (nvidia-smi -q -d PERFORMANCE). "
            "These trials read slower than they are, which can change the winner."
        )
        return evidence, remedy

    return Symptom(share, describe)


def _scaling_efficiency(case: Case) -> tuple[float, str] | None:
    """Returns the layout's measured speed-up divided by the expected one, and a clause that states both."""
    trial = case.trial
    if (speedup := case.speedups.get(trial.speed_key)) is None:
        return None
    expected = expected_speedup(trial.gpus / speedup.reference.gpus)
    return speedup.factor / expected, (
        f"ran {speedup.factor:.2f}× as fast on {count_ranks(trial.gpus, trial.device)} as on "
        f"{speedup.reference.gpus} at the same batch per rank, where it should reach about {expected:.3g}×."
    )


def costly_sync(case: Case) -> Symptom | None:
    trial = case.trial
    if trial.gpus == 1 or not trial.sync_share_by_rank:
        return None
    share, expected = min(trial.sync_share_by_rank), expected_speedup(trial.gpus)
    if trial.gpus * (1 - share) >= expected:
        return None
    if (efficiency := _scaling_efficiency(case)) and efficiency[0] >= 1 - _TIMING_NOISE:
        return None
    evidence = f"spent {share:.0%} of its training time waiting for the all-reduce of its gradients"
    if efficiency:
        evidence += f". Its layout {efficiency[1]}"
    else:
        evidence += (
            f", so {count_ranks(trial.gpus, trial.device)} do the work of {trial.gpus * (1 - share):.2f}, "
            f"where they should do that of about {expected:.3g}."
        )
    remedy = "Synchronise less often, with a larger global batch, or use fewer ranks."
    if trial.device == "cuda":
        remedy += " nvidia-smi topo -m shows which GPUs have the fastest links."
    return _symptom(share, evidence, remedy)


def poor_scaling(case: Case) -> Symptom | None:
    """Reports a speed-up below the expected one, unless another check explains it."""
    efficiency = _scaling_efficiency(case)
    if efficiency is None or efficiency[0] >= 1 - _TIMING_NOISE or case.trial.rerun_of:
        return None
    if any(check(case) for check in (costly_sync, slow_rank, starved_loader, throttling)):
        return None
    evidence = f"has a layout that {efficiency[1]}"
    if shares := case.trial.sync_share_by_rank:
        evidence += f" Waiting for the all-reduce took only {min(shares):.0%} of its time."
    remedy = "Ranks may compete for cores or memory bandwidth. Stop other work on the machine, or use fewer ranks."
    return _symptom(-efficiency[0], evidence, remedy)


CHECKS: dict[Callable[[Case], Symptom | None], str] = {
    uneven_timings: "One layout ran at different speeds",
    throttling: "A GPU was throttled",
    starved_loader: "Loading images holds training back",
    slow_rank: "One rank is slower than the others",
    costly_sync: "Synchronisation eats the gain",
    poor_scaling: "More ranks gave less speed than they should",
    full_memory: f"GPU memory is over {MOST_MEMORY:.0%} full",
    falling_utilization: "GPU utilisation fell in mid-run",
    low_utilization: f"GPU utilisation is under {LEAST_UTILIZATION}%",
    underused_gpu: "The GPU could take a larger batch",
}
"""Each check with its title, causes before effects. The function's name is the `kind` of its finding."""
