"""Runs the checks over a sweep, and gives one finding per kind, however many trials have it."""

import math
import random
from collections.abc import Sequence
from dataclasses import dataclass

from search._core.formatting import rounded
from search._core.trial import Trial
from search._policy.perf_model import PerfModel, Profile
from search._policy.speedup import speedups, timed_trials
from search._report.diagnosis.checks import CHECKS, Case, Symptom
from search._report.diagnosis.gpu_samples import GpuSummary, read_gpus
from search._report.timings import Timings
from search._store.database import SweepDatabase

# The timings of a trial with fewer updates are mostly noise.
_FEWEST_UPDATES = 10
# Reading this many GPU samples takes a few seconds.
_MOST_SAMPLES = 1_000_000
_NEAR_CEILING = 0.8


@dataclass(frozen=True, kw_only=True)
class Finding:
    kind: str
    title: str
    trials: tuple[str, ...]
    """The affected trials: the winner first, and then from the worst down. A trial also stands for its reruns."""
    evidence: str
    remedy: str
    is_fault: bool = True


def diagnose(database: SweepDatabase) -> list[Finding]:
    """Returns the findings. Doubts about the ranking and the winner's faults come first, and notes come last."""
    timings, best = Timings.stored(database.trials, database.state), database.state.get("best")
    everything = list(map(timings.retimed, database.trials))
    # The GPU samples of a run whose timing the reruns contradicted say as little as that timing.
    contradicted = {trial.id for trial in database.trials if timings.is_contradicted(trial)}
    trials = [trial for trial in everything if trial.status != "oom" and _updates(trial) >= _FEWEST_UPDATES]
    if not trials:
        return [] if [trial.status for trial in everything] == ["profiled"] else [_too_short(everything)]
    gpus = _read_gpus(database, [trial for trial in trials if trial.device == "cuda"], best)
    searched = [trial for trial in everything if not trial.rerun_of]
    gains = speedups(searched)
    fastest = {
        (key, rerun): max(group)
        for rerun in (False, True)
        for key, group in timed_trials([trial for trial in trials if bool(trial.rerun_of) == rerun]).items()
    }
    perf_model = PerfModel([Profile(**each) for each in database.state.get("profiles", [])])
    # Memory is judged only for the image size and the model of the winner, or without one of the recipe.
    params = database.trial(best).speed_params if best else {}
    fitted = [trial.layout.micro_batch for trial in trials if trial.speed_params == params]
    largest = max([0 if params else perf_model.largest_micro_batch or 0, *fitted])
    unfit = [trial.layout for trial in searched if trial.status == "oom" and trial.speed_params == params]
    unfit += [each.layout for each in perf_model.profiles if not (params or perf_model.fits(each.layout))]
    too_large = min((layout.micro_batch for layout in unfit), default=math.inf)
    cases = [
        Case(
            trial=trial,
            gpus=() if trial.id in contradicted else gpus.get(trial.id, ()),
            database=database,
            speedups=gains,
            fastest=fastest.get((trial.speed_key, bool(trial.rerun_of))),
            is_winner=trial.id == best,
            largest_micro_batch=largest if trial.speed_params == params else 0,
            least_oom_micro_batch=too_large,
        )
        for trial in trials
    ]
    findings = []
    for check, title in CHECKS.items():
        if found := [(case, symptom) for case in cases if (symptom := check(case))]:
            findings.append(_grouped(check.__name__, title, _once_each(found, best)))
    winners = {trial.id for trial in trials if (trial.rerun_of or trial.id) == best}
    findings.sort(key=lambda finding: finding.trials[0] not in winners and finding.kind != "uneven_timings")
    return [*findings, *_ceiling(trials, best), *_unread(trials, gpus)]


def _updates(trial: Trial) -> int:
    return trial.images_seen // trial.global_batch


def _too_short(trials: Sequence[Trial]) -> Finding:
    return Finding(
        kind="too_short",
        title="Nothing was checked",
        trials=tuple(trial.id for trial in trials),
        evidence=f"No trial has trained for {_FEWEST_UPDATES} updates.",
        remedy="The timings of a shorter one are mostly noise.",
        is_fault=False,
    )


def _read_gpus(database: SweepDatabase, trials: Sequence[Trial], best: str | None) -> dict[str, list[GpuSummary]]:
    """Reads the GPU samples of all trials, or in a huge sweep of the winner, the controls and some random others."""
    order = random.Random(0).sample(trials, len(trials))
    order.sort(key=lambda trial: trial.role in ("search", "confirm") and trial.id != best)
    gpus, samples = {}, 0
    for trial in order:
        gpus[trial.id] = read_gpus(database, trial)
        samples += sum(gpu.samples for gpu in gpus[trial.id])
        if samples > _MOST_SAMPLES:
            break
    return gpus


def _once_each(found: list[tuple[Case, Symptom]], best: str | None) -> list[tuple[Case, Symptom]]:
    """Keeps one symptom for each trial and its reruns, in the order of `Finding.trials`.

    If only the reruns have the fault, the worst of them is kept.
    """
    kept: dict[str, tuple[Case, Symptom]] = {}
    for case, symptom in sorted(found, key=lambda pair: (bool(pair[0].trial.rerun_of), -pair[1].severity)):
        kept.setdefault(case.trial.rerun_of or case.trial.id, (case, symptom))
    return [kept[name] for name in sorted(kept, key=lambda name: (name != best, -kept[name][1].severity))]


def _grouped(kind: str, title: str, found: list[tuple[Case, Symptom]]) -> Finding:
    case, symptom = found[0]
    evidence, remedy = symptom.describe()
    name = case.trial.id
    if case.trial.rerun_of:
        name = f"{name}, a rerun of {case.trial.rerun_of},"
    elif case.is_winner:
        name = f"The winner, {name},"
    elif len(found) > 1:
        name = f"The worst, {name},"
    trials = tuple(case.trial.id for case, _ in found)
    return Finding(kind=kind, title=title, trials=trials, evidence=f"{name} {evidence}", remedy=remedy)


def _ceiling(trials: Sequence[Trial], best: str | None) -> list[Finding]:
    """Notes what share of the speed of its network alone the winner reached, or else the trial with the lowest."""
    shares = [
        (trial.images_per_s / trial.network_only_images_per_s, trial)
        for trial in trials
        if trial.images_per_s and trial.network_only_images_per_s and not trial.rerun_of
    ]
    if not shares:
        return []
    shares.sort(key=lambda pair: (pair[1].id != best, pair[0]))
    share, trial = shares[0]
    evidence = (
        f"It trained {rounded(trial.images_per_s)} images/s. Without loading images, computing the loss and "
        f"synchronising gradients, the same network ran {rounded(trial.network_only_images_per_s)}."
    )
    if trial.device == "cuda" and trial.environment.get("execution", "compiled") != "compiled":
        evidence += f" Both used execution: {trial.environment['execution']}, and profile shows what compiling adds."
    values = [value for value, _ in shares]
    if len(values) > 1:
        evidence += f" The {len(values):,} trials that measured it reached {min(values):.0%} to {max(values):.0%}."
    if share > 1:
        remedy = "The network alone is timed for about a second, so other work on the machine can make it read low."
    elif share >= _NEAR_CEILING:
        remedy = "Only a faster network or GPU would gain much."
    else:
        known = {"loading": trial.data_wait_share, "synchronising": min(trial.sync_share_by_rank or [0])}
        parts = " and ".join(f"{name} took {value:.0%}" for name, value in known.items() if value and value >= 0.005)
        remedy = f"Of its time, {parts}. " if parts else ""
        if (trial.data_wait_share or 0) > (1 - share) / 2:
            remedy += "Faster loading would gain the most."
        else:
            remedy += "A larger batch per rank spreads the fixed costs of the loss and of synchronising."
    name = "The winner" if trial.id == best else trial.id
    return [
        Finding(
            kind="ceiling",
            title=f"{name} trained at {share:.0%} of the speed of its network alone",
            trials=tuple(trial.id for _, trial in shares),
            evidence=evidence,
            remedy=remedy,
            is_fault=False,
        )
    ]


def _unread(trials: Sequence[Trial], gpus: dict[str, list[GpuSummary]]) -> list[Finding]:
    """Names the trials whose GPUs were not checked, so that a lack of findings is not taken for health."""
    on_gpus = [trial.id for trial in trials if trial.device == "cuda" and not trial.rerun_of]
    unread = [name for name in on_gpus if name not in gpus]
    unsampled = [name for name in on_gpus if name in gpus and all(gpu.utilization is None for gpu in gpus[name])]
    if not (unread or unsampled):
        return []
    if unread:
        evidence = f"The sweep has so many GPU samples that those of {len(unread):,} trials were not read."
        remedy = "Those of the winner, the controls and a random choice of the others were. MLflow has them all."
    else:
        evidence = "They have too few GPU samples from their training."
        remedy = "Trials must train for some seconds, on a GPU whose utilisation nvidia-smi shows."
    title = f"Utilisation and throttling were not checked in {len(unread or unsampled):,} of {len(on_gpus):,} trials"
    return [
        Finding(
            kind="unchecked",
            title=title,
            trials=tuple(unread or unsampled),
            evidence=evidence,
            remedy=remedy,
            is_fault=False,
        )
    ]
