"""Runs whole sweeps through the real profiling, queue and verdict, with formulas in place of a machine."""

import random
from dataclasses import replace
from types import SimpleNamespace

from search._driver.queue import TrialQueue
from search._plan.fitting import fitted
from search._plan.untrained import profiled_baseline, reason_to_train_nothing
from search._policy.perf_model import Profile
from search._report.summary import SweepSummary
from tests.search.builders import plan_of
from tests.support import demo_text
from trainers._api.messages import Score


def profiled_plan(plan, speed, memory=lambda layout: 1000, everywhere=False):
    """Returns the plan after profiling. `memory` gives a layout's peak in MiB, on GPUs with 10,000 MiB."""
    while layout := plan.next_to_profile(plan.perf_model, everywhere):
        measures = {"images_per_s": speed(layout), "peak_memory_mib": memory(layout), "card_memory_mib": 10_000}
        measures |= {"power_w": 300 * layout.gpus, "predicted_eval_s": 0.01}
        profile = Profile(**vars(layout), **(measures if memory(layout) <= 10_000 else {"status": "oom"}))
        plan = replace(plan, perf_model=plan.perf_model.with_profile(profile))
    while wanted := plan.next_params_to_profile(plan.perf_model):
        layout, params = wanted
        peak = memory(layout) * work(params)
        measures = {"images_per_s": speed(layout) / work(params), "peak_memory_mib": peak, "card_memory_mib": 10_000}
        profile = Profile(**vars(layout), params=params, **(measures if peak <= 10_000 else {"status": "oom"}))
        plan = replace(plan, perf_model=plan.perf_model.with_profile(profile))
    return fitted(plan, 0)


def work(params):
    """Returns the time and the memory of an image, over those at the demo's 64 px."""
    return (params.get("imgsz", 64) / 64) ** 2


def swept(plan, speed, map50, earlier=(), clock=None, target=None, more=lambda trial: {}):
    """Runs the trials one after another. `map50` gives a trial's score, or None to make it diverge.

    `target` is the score of the weights that `goal.target` names, and `more` gives a trial's further measurements.
    """
    database = SimpleNamespace(trials=list(earlier), state={}, trial=None)
    if not earlier and (not plan.trains_baseline or reason_to_train_nothing(plan, ())):
        database.trials.append(profiled_baseline(plan, target and Score(target, target / 2, ())))
    queue = TrialQueue(plan, database)
    while trial := queue.take([]):
        score, images_per_s = map50(trial), speed(trial.layout) / work(trial.params)
        evaluation = {"images_seen": plan.images_of(trial), "map50": score or 0, "map50_95": 0, "eval_s": 0.01}
        measures = {
            "images_per_s": images_per_s,
            "train_s": plan.images_of(trial) / images_per_s,
            "power_w": 300 * trial.gpus,
        }
        measures |= {"map50": score, "evaluations": [evaluation], "card_memory_mib": 10_000}
        measures |= {"peak_memory_mib": plan.perf_model.peak_memory_mib(trial.layout)}
        measures |= {"map50_95": score and score / 2, "images_seen": plan.images_of(trial)} | more(trial)
        trial = replace(trial, status="diverged" if score is None else "finished", **measures)
        database.trials = sorted([*(t for t in database.trials if t.id != trial.id), trial], key=lambda t: t.number)
        if clock:
            clock.now += trial.busy_s
    return SweepSummary.of(plan, database.trials, queue.elapsed_s)


def usual_speed(layout):
    """Returns the speed at 2 ms per update, 5 ms per pass, 1 ms per image and 1 ms per further GPU."""
    return layout.global_batch / (0.001 * (1 + layout.gpus + layout.subdivisions * (5 + layout.micro_batch)))


AMPLE = "trainings: 1000"
"""The key of `budget` for a sweep that nothing cuts short."""
RATES_ONLY = "optimizer: recipe, length: {low: 1}"
"""The keys of `search` for a formula that knows nothing of optimizers and lengths."""
RIVALS = {
    "one rival": "global_batch: 32, subdivisions: 2, lr_factor: {low: 1, high: 1}, " + RATES_ONLY,
    "rates": "global_batch: [16, 32, 64], subdivisions: 2, " + RATES_ONLY,
    "default": "global_batch: [16, 32, 64], subdivisions: 2",
}
"""The keys of `search` for `verdict_rates`, from the narrowest search to the widest."""


def verdict_rates(folder, search, gain, delta, deviation, sweeps):
    """Returns the shares of sweeps that recommend a rival, and that confirm one.

    A rival is any trial with a larger batch, another optimizer or fewer images. It is `delta` more accurate than the
    baseline, and a larger batch is `gain` times as fast. Scores have this `deviation`, and speeds one of 3%.
    """
    plan, rng = plan_of(folder, f"search: {{gpus: 1, {RIVALS[search]}}}\nbudget: {{{AMPLE}}}"), random.Random(0)

    def speed(layout):
        return 100 * (gain if layout.global_batch > 16 else 1) * rng.gauss(1, 0.03)

    def map50(trial):
        is_rival = (trial.global_batch, trial.optimizer, trial.length_factor) != (16, "recipe", 1)
        return rng.gauss(0.8 + delta * is_rival, deviation)

    recommended = confirmed = 0
    for _ in range(sweeps):
        summary = swept(profiled_plan(plan, speed), speed, map50)
        recommended += summary.ranking.best.role != "baseline"
        confirmed += bool(summary.verdict) and summary.verdict.deciding.outcome == "confirmed"
    return recommended / sweeps, confirmed / sweeps


def stand_in_rates(folder, delta, deviation, sweeps):
    """Returns the same shares for a budget of one training, of which the baseline's stand-in takes 44%.

    Every trial but the stand-in is a rival.
    """
    cfg = demo_text(batch=64, subdivisions=32, max_batches=4000, steps="3200,3600")
    plan, rng = plan_of(folder, "budget: {trainings: 1}", cfg=cfg, gpus=1), random.Random(0)

    def speed(layout):
        return layout.global_batch / (0.001 * layout.subdivisions * (2.7 + layout.micro_batch))

    def map50(trial):
        return rng.gauss(0.8 + delta * (trial.id != "t001"), deviation)

    plan = profiled_plan(plan, speed)
    assert plan.has_stand_in
    summaries = [swept(plan, speed, map50) for _ in range(sweeps)]
    recommended = sum(each.ranking.best is not each.ranking.stand_in for each in summaries)
    confirmed = sum(bool(each.verdict) and each.verdict.deciding.outcome == "confirmed" for each in summaries)
    return recommended / sweeps, confirmed / sweeps
