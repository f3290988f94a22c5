"""Sweeps on GPUs that do not exist: every number is made up, but has the size and shape of a real one."""

import math
import random
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

from search._core.trial import Trial
from search._policy.perf_model import PerfModel, Profile
from search._report.result_files import Results
from search._store.database import Point, SweepDatabase
from tests.search.builders import plan_of, state_of
from tests.search.builders import trial as made_trial
from tests.search.commands import result_of

GPU_MIB = 24_000
COMPARE_URL = "http://127.0.0.1:5000/#/experiments/1/runs?viewStateShareKey=0&compareRunsMode=CHART"
SPACE = "search: {gpus: [1, 2, 4], global_batch: [16, 32, 64, 128], subdivisions: [1, 2]}"
_ONE_GPU = {"gpus": 1, "subdivisions": 1, "card_memory_mib": GPU_MIB}
PROFILES = [
    Profile(**_ONE_GPU, global_batch=16, images_per_s=120, peak_memory_mib=6000),
    Profile(**_ONE_GPU, global_batch=32, images_per_s=150, peak_memory_mib=11_500, busy_neighbour=True),
    Profile(**_ONE_GPU, global_batch=64, images_per_s=160, peak_memory_mib=22_500),
    Profile(**_ONE_GPU, global_batch=128, status="oom", reason="CUDA out of memory"),
]
_LAGGED = "mAP@0.5 was 0.412 after 6,400 images, when half of the trials with its batch size had 0.655 or higher"
_STARTED_AT = 1_790_000_000
_GPU_SERIES = {
    "memory_usage_megabytes": 12_000,
    "power_usage_watts": 280,
    "energy_joules": 1000,
    "sm_clock_mhz": 1900,
    "temperature_celsius": 70,
    "throttled": 0,
}


RERUNS = {
    "confirmed": lambda original, seed: {"map50": original.map50 + seed / 1000},
    "inconclusive": lambda original, seed: {"map50": original.map50 + (seed - 2) / 200},
    "kept": lambda original, seed: {} if original.role == "baseline" else {"map50": 0.76 + seed / 1000},
}
"""Maps each state of the report's verdict to the `changes` with which `judged_sweep` produces it."""


def store_sweep(folder, plan, trials, status="finished", weights=b"", **more):
    """Writes the folder that a sweep would leave. `trials` holds pairs of a trial and its metric points."""
    folder.mkdir(exist_ok=True)
    state = state_of(plan) | {"profiles": [vars(each) for each in plan.perf_model.profiles]} | more
    with closing(SweepDatabase.create(folder, state, trials)) as database:
        results = Results(plan, database, folder)
        if status == "finished":
            if best := results.ranking().best:
                results.keep_weights(best.id, weights)
            results.conclude()
        else:
            database.update_state(status=status)
            results.write()
    return folder


def emulated_trials(plan, count, samples=40, reports=50):
    """Yields the controls and random trials, each with its points. A full trial has `samples` readings per GPU."""
    rng = random.Random(0)
    for number in range(count):
        if number < len(plan.controls):
            role, layout, factor = plan.controls[number][0], plan.controls[number][1].layout, 1.0
        else:
            role, layout, factor = "search", rng.choice(plan.space.layouts), 2 ** rng.uniform(-2, 1)
        trial = _trial(plan, f"t{number:03}", role, layout, factor, rng)
        yield trial, _points(plan, trial, samples, reports, rng)


def judged_sweep(work, changes=lambda original, seed: {}, text="", status="finished"):
    """Stores a sweep with reruns, in which t002 is the fastest accurate trial, ahead of t003 and t004.

    The reruns' speeds vary by 1% from seed to seed.
    """
    plan = replace(plan_of(work, _with_three_seeds(text)), perf_model=PerfModel(PROFILES))
    trials = [
        _steady("t000", 0.8, 100, (1, 16, 2), role="baseline"),
        _steady("t001", 0.75, 400, (4, 64, 2), role="linear"),
        _steady("t002", 0.798, 300, (4, 64, 1), lr_factor=0.5, warmup_factor=4),
        _steady("t003", 0.797, 210, (2, 32, 2), lr_factor=0.7),
        _steady("t004", 0.795, 150, (1, 32, 1)),
    ]

    def varied(original, seed):
        return {"images_per_s": original.images_per_s * (0.98 + seed / 100)} | changes(original, seed)

    return store_sweep(work / "out", plan, [(each, []) for each in with_reruns(plan, trials, varied)], status)


def eventful_sweep(work, status, text=""):
    """Stores a sweep with pruned, diverged and out-of-memory trials and GPU curves, whose verdict has this `status`.

    The search timed the baseline at a third of the speed that its reruns show.
    """
    plan, rng = replace(plan_of(work, _with_three_seeds(text)), perf_model=PerfModel(PROFILES)), random.Random(1)
    baseline, *others = (each for each, _ in emulated_trials(plan, 24))
    unfit = made_trial("t023", None, None, (1, 128, 1), status="oom", reason="CUDA out of memory", learning_rate=0.032)
    others = [_pruned(each) if each.number > 1 and 0 < (each.map50 or 0) < 0.83 else each for each in others]
    others[-1] = unfit
    drop, spread = {"confirmed": (0.002, 0.001), "inconclusive": (0.002, 0.006), "refuted": (0.04, 0.002)}[status]

    def varied(original, seed):
        is_baseline = original.role == "baseline"
        speed = (baseline if is_baseline else original).images_per_s * (0.98 + seed / 100)
        return {"images_per_s": speed, "map50": baseline.map50 - drop * (not is_baseline) + spread * (seed - 2)}

    trials = with_reruns(plan, [replace(baseline, images_per_s=baseline.images_per_s / 3), *others], varied)
    traces = [(each, list(_points(plan, each, 40, 20, rng))) for each in trials]
    mlflow = state_of(plan)["mlflow"] | {"compare_url": COMPARE_URL}
    folder = store_sweep(work / "out", plan, traces, mlflow=mlflow, elapsed_s=5400)
    return SimpleNamespace(folder=folder, plan=plan, result=result_of(folder))


def _pruned(trial):
    half = trial.evaluations[1]
    changes = {"evaluations": trial.evaluations[:2], "images_seen": half["images_seen"], "map50": half["map50"]}
    return replace(trial, status="pruned", reason=_LAGGED, warmup_updates=100, head_prior=True, **changes)


def muon_trials(plan, changes=lambda original, seed: {}):
    """Returns trials with their reruns. t005 wins with Muon at half the length, and t002 is the best with SGD."""

    def searched(name, map50, speed, layout, optimizer, length=1, factor=1, **more):
        [settings] = plan.space.variants(layout[1], optimizer, length)
        images, rate = round(12800 * length), plan.baseline.scaled_rate(layout[1], factor, optimizer)
        more |= {"at": images, "images_seen": images, "learning_rate": rate, "lr_factor": factor, **vars(settings)}
        return made_trial(name, map50, speed, layout, map50_95=map50 / 2, **more)

    def varied(original, seed):
        usual = {"images_per_s": original.images_per_s * (0.98 + seed / 100), "map50": original.map50 + seed / 1000}
        return usual | changes(original, seed)

    trials = [
        _steady("t000", 0.8, 100, (1, 16, 2), role="baseline"),
        _steady("t001", 0.6, 400, (4, 64, 2), role="linear"),
        searched("t002", 0.798, 200, (2, 32, 2), "recipe", factor=0.7),
        searched("t003", 0.84, 300, (4, 64, 2), "muon"),
        searched("t004", 0.7, 300, (4, 64, 2), "muon", 0.25),
        searched("t005", 0.81, 300, (4, 64, 2), "muon", 0.5),
        searched("t006", 0.5, 560, (4, 128, 1), "muon", factor=2, status="diverged"),
    ]
    return with_reruns(plan, trials, varied)


def muon_sweep(work, changes=lambda original, seed: {}, text=""):
    plan = plan_of(work, _with_three_seeds(text))
    return store_sweep(work / "out", plan, [(each, []) for each in muon_trials(plan, changes)], weights=b"t005")


def _with_three_seeds(text):
    return f"{SPACE}\n{text}" + "\nbudget: {trainings: 1000, confirm_seeds: 3}" * ("budget" not in text)


def _steady(name, map50, speed, layout, lr_factor=1, **more):
    more |= {"lr_factor": lr_factor, "learning_rate": 0.004 * lr_factor * layout[1] / 16, "power_w": 280 * layout[0]}
    return made_trial(name, map50, speed, layout, images_seen=12800, **more)


def with_reruns(plan, trials, changes=lambda original, seed: {}):
    """Adds the reruns that the sweep would ask for. Each is a copy of its original, with `changes` applied."""
    trials = list(trials)
    while due := plan.next_reruns(trials):
        original, seed = due[0]
        rerun = replace(original, id=f"t{len(trials):03}", role="confirm", rerun_of=original.id, seed=seed)
        trials.append(replace(rerun, **changes(original, seed)))
    return trials


def _trial(plan, name, role, layout, factor, rng):
    usual, images = plan.baseline.layout, plan.schedule.images
    rate = plan.baseline.learning_rate * layout.global_batch / usual.global_batch * factor
    growth = math.log2(layout.global_batch / usual.global_batch)
    trial = Trial(
        id=name,
        role=role,
        device="cuda",
        **vars(layout),
        learning_rate=rate,
        lr_factor=factor,
        seed=0,
        card_memory_mib=GPU_MIB,
        environment={"device_name": "emulated GPU"},
        started_at=_STARTED_AT + 60 * int(name[1:]),
    )
    memory = 9000 + 5000 * math.sqrt(layout.micro_batch / usual.micro_batch)
    if memory > GPU_MIB:
        return replace(trial, status="oom", reason="CUDA out of memory", ended_at=trial.started_at + 5)
    final = max(0.1, 0.87 - 0.002 * growth**2 - 0.02 * (math.log2(factor) + 0.25 * growth) ** 2 + rng.gauss(0, 0.003))
    status, share, reason = "finished", 1, None
    if role == "search" and rate > 11 * plan.baseline.learning_rate:
        status, share, reason = "diverged", 0.2, "the loss or the weights became NaN or infinite"
    elif role == "search" and final < 0.8:
        status, share, reason = "pruned", 0.5, _LAGGED
    sync = 0.025 * math.log2(layout.gpus)
    speed = 40 * layout.gpus * (1 - sync) * layout.micro_batch / (layout.micro_batch + 2) * rng.gauss(1, 0.003)
    scores = [(quarter, final * (1 - (1 - quarter / 4) ** 2)) for quarter in range(1, int(4 * share) + 1)]
    evaluations = [{"images_seen": images * q // 4, "map50": s, "map50_95": 0.6 * s, "eval_s": 3} for q, s in scores]
    map50, classes = scores[-1][1] if scores else None, len(plan.trainer.dataset.classes)
    seen = int(images * share)
    return replace(
        trial,
        status=status,
        reason=reason,
        images_seen=seen,
        updates=seen // layout.global_batch,
        map50=map50,
        map50_95=map50 and 0.6 * map50,
        ap_per_class=map50 and [[map50 + 0.2 * ((k + 0.5) / classes - 0.5), 0.6 * map50] for k in range(classes)],
        evaluations=evaluations,
        images_per_s=speed,
        network_only_images_per_s=speed / (0.92 - sync) if status == "finished" else None,
        data_wait_share=0.01,
        sync_share_by_rank=[sync] * layout.gpus if sync else None,
        train_s=seen / speed,
        peak_memory_mib=memory,
        power_w=280 * layout.gpus,
        energy_j=280 * layout.gpus * seen / speed,
        ended_at=trial.started_at + seen / speed + 3 * len(evaluations) + 10,
    )


def _points(plan, trial, samples, reports, rng):
    def moments(count):
        for step in range(1, count * trial.images_seen // plan.schedule.images + 1):
            images = step * plan.schedule.images // count
            yield images, trial.started_at + images / trial.images_per_s

    for images, time in moments(reports):
        progress = images / plan.schedule.images
        loss = (2 - (trial.map50 or 0)) * (0.5 + 40 / (1 + 60 * progress) ** 1.2) * rng.gauss(1, 0.03)
        if trial.status == "diverged":
            loss *= 10 ** (8 * (images / trial.images_seen) ** 6)
        yield Point(trial.id, "loss", images, loss, time)
        for key in ("learning_rate", "images_per_s", "data_wait_share", "peak_memory_mib", "power_w", "energy_j"):
            yield Point(trial.id, key, images, getattr(trial, key), time)
    for images, time in moments(samples):
        for rank in range(trial.gpus):
            for name, value in (_GPU_SERIES | {"utilization_percentage": rng.randint(92, 99)}).items():
                yield Point(trial.id, f"system/gpu_{rank}_{name}", images, value, time)
