"""Where the search spends its trials and its time."""

import math
import time
from dataclasses import replace
from statistics import median
from types import SimpleNamespace

import pytest

from search._core.config import Goal, Range
from search._core.errors import SweepError
from search._plan.build import make_plan
from search._plan.fitting import fitted
from search._policy.perf_model import PerfModel, Profile
from search._policy.ranking import choose
from search._policy.sampler import propose
from search._policy.space import Candidate, Space, Start, rates_by_batch
from search._report.caveats import caveats
from tests.search.builders import plan_of, state_of, trial
from tests.search.simulated import AMPLE, RATES_ONLY, profiled_plan, swept, usual_speed
from tests.support import demo_text
from trainers._api.messages import Layout

SEARCH = f"search: {{gpus: [1, 4], global_batch: [32, 64, 128, 256], subdivisions: [1], {RATES_ONLY}}}"
NO_RERUNS = f"budget: {{{AMPLE}, confirm_seeds: 0}}"
UNRANKED = choose([], {}, Goal())
LAYOUT = Layout(2, 64, 1)
SPACE = Space((LAYOUT,), Range(), recipe_batch=16)


def quality(largest):
    """Batches up to `largest` keep the mAP near one rate."""

    def map50(trial):
        miss = 0 if trial.global_batch == 16 else abs(math.log2(trial.lr_factor / 0.35))
        return 0.8 - 0.03 * max(0, miss - 0.6) - 0.2 * (trial.global_batch > largest)

    return map50


def sweep(tmp_path, map50, text=NO_RERUNS, **more):
    return swept(profiled_plan(plan_of(tmp_path, f"{SEARCH}\n{text}", **more), usual_speed), usual_speed, map50)


def proposals(scores, space=SPACE, seed=0, closely=False):
    """Proposes until nothing is left. `scores` gives an `lr_factor`'s mAP, or None to make it diverge."""
    trials = []
    while len(trials) < 20 and (new := propose(space, LAYOUT, trials, UNRANKED, seed, closely=closely)):
        score, settings = scores(new.lr_factor), {"lr_factor": new.lr_factor, **vars(new.settings)}
        trials.append(trial("t", score, 1, (2, 64, 1), status="diverged" if score is None else "finished", **settings))
    return trials


@pytest.mark.parametrize("largest", [32, 64, 128, 256])
def test_the_largest_batch_that_keeps_the_map_wins_and_the_search_then_ends(tmp_path, largest):
    summary = sweep(tmp_path, quality(largest))
    assert summary.ranking.best.layout == Layout(4, largest, 1)
    assert min(each.global_batch for each in summary.trials[1:]) >= min(64, largest)
    assert len(summary.trials) <= 12
    points = [(t.global_batch, t.layout.micro_batch, t.lr_factor, t.settings) for t in summary.trials]
    assert len(set(points)) == len(points)


def test_a_stated_number_of_trials_is_spent_around_the_winner(tmp_path):
    summary = sweep(tmp_path, quality(64), "budget: {trials: 20, confirm_seeds: 0}")
    assert (len(summary.trials), summary.ranking.best.layout) == (20, Layout(4, 64, 1))
    assert {each.global_batch for each in summary.trials[-8:]} <= {32, 64, 128}


def test_for_the_best_map_every_batch_gets_the_same_effort(tmp_path):
    summary = sweep(tmp_path, lambda t: 0.7 + t.global_batch / 10**4, f"{NO_RERUNS}\ngoal: {{optimize: map}}")
    counts = [sum(each.global_batch == batch for each in summary.trials) for batch in (32, 64, 128, 256)]
    assert (max(counts) - min(counts) <= 1, summary.ranking.best.global_batch) == (True, 256)


def test_a_failed_baseline_is_replaced_by_a_tuned_small_batch_and_not_by_the_first_to_finish(tmp_path):
    summary = sweep(tmp_path, lambda each: None if each.role == "baseline" else quality(32)(each))
    assert (summary.ranking.reference.map50, summary.ranking.best.global_batch) == (0.8, 32)


@pytest.mark.parametrize(("scale", "tries"), [(None, 2), (100, 2), (20, 1)])
def test_a_batch_far_beyond_the_noise_scale_gets_one_try(tmp_path, scale, tries):
    plan = profiled_plan(plan_of(tmp_path, f"{SEARCH}\n{NO_RERUNS}"), usual_speed)
    baseline = trial("t000", 0.8, 500, (1, 16, 2), role="baseline", noise_scale=scale, evaluations=[{"eval_s": 0.01}])
    summary = swept(plan, usual_speed, lambda each: 0.8 if each.global_batch <= 64 else 0.65, [baseline])
    assert sum(each.global_batch == 256 for each in summary.trials) == tries


def test_the_rules_come_first_with_the_longer_warm_up():
    tried = proposals(lambda factor: 0.8, replace(SPACE, longest_warmup=3))
    assert [(each.lr_factor, each.warmup_factor) for each in tried[:3]] == [(0.5, 3), (1, 3), (0.25, 3)]
    assert {each.warmup_factor for each in tried} == {1, 3}


def test_no_rate_is_tried_near_another_or_past_a_divergence_or_a_worse_one():
    factors = [each.lr_factor for each in proposals(lambda factor: 0.8)]
    assert all(high > 1.3 * low for low, high in zip(sorted(factors), sorted(factors)[1:], strict=False))
    assert max(factors) > 1
    assert max(each.lr_factor for each in proposals(lambda factor: None if factor >= 0.5 else 0.8)[1:]) <= 0.35
    assert max(each.lr_factor for each in proposals(lambda factor: 0.8 - factor / 10)) == 1


@pytest.mark.parametrize("closely", [False, True])
def test_a_fixed_rate_is_tried_once(closely):
    fixed = replace(SPACE, lr_factor=Range(low=0.123456, high=0.123456))
    assert [each.lr_factor for each in proposals(lambda factor: 0.8, fixed, closely=closely)] == [0.123456]


def test_optuna_closes_in_on_a_planted_optimum():
    space, misses = replace(SPACE, lr_factor=Range(low=1 / 64, high=16)), []
    for seed in range(10):
        tried = proposals(lambda factor: 0.8 - 0.02 * abs(math.log2(factor / 0.1)), space, seed, closely=True)
        misses += [abs(math.log2(late.lr_factor / 0.1)) for late in tried[-8:]]
    assert median(misses) < 1.2, "drawing at random would miss by 2.5"


@pytest.mark.parametrize(("stated", "low"), [("", 1 / 16), (", lr_factor: {low: 0.5}", 0.5)])
def test_the_default_range_reaches_the_unscaled_rule(tmp_path, stated, low):
    assert plan_of(tmp_path, f"search: {{global_batch: [256]{stated}}}").space.lr_factor.low == low


FAR_APART = "gpus: 1, global_batch: [16, 8192], subdivisions: 1"


@pytest.mark.parametrize("more", [RATES_ONLY, "optimizer: muon", RATES_ONLY + ", params: {hue: {low: 0, high: 0.2}}"])
@pytest.mark.parametrize("mib_per_image", [1, 2], ids=["fits", "out of memory"])
def test_a_far_larger_batch_does_not_lend_its_low_rates_to_a_small_one(tmp_path, more, mib_per_image):
    text = f"search: {{{FAR_APART}, {more}}}\nbudget: {{trials: 7, confirm_seeds: 0}}\ngoal: {{optimize: map}}"
    plan = profiled_plan(plan_of(tmp_path, text), usual_speed, lambda layout: mib_per_image * layout.micro_batch)
    trials = swept(plan, usual_speed, lambda each: 0.5).trials[2:]
    factors = [each.lr_factor for each in trials if each.global_batch == 16 or each.optimizer == "muon"]
    assert 0.25 <= min(factors) < max(factors) <= 2
    assert mib_per_image == 1 or factors.count(0.25) <= 1, "the draws must not pile up at the range's end"


def test_each_batch_keeps_its_own_rules_and_a_rate_from_elsewhere_is_clamped_to_them(tmp_path):
    plan = plan_of(tmp_path, f"search: {{{FAR_APART}}}")
    lowest = [plan.space.nearest(Candidate(Layout(1, batch, 1), 1e-6)).lr_factor for batch in (16, 8192)]
    assert lowest == [0.25, 1 / 512]
    clipped = rates_by_batch(Range(), replace(plan.baseline, clipped=True), [8192])
    assert {batch: each.high for batch, each in clipped.items()} == {16: 2, 8192: 512}
    assert {each.low for each in rates_by_batch(Range(low=0.001), plan.baseline, [16, 8192]).values()} == {0.001}


@pytest.mark.parametrize("gpus", [1, 2, 4, 8])
def test_the_default_batches_share_one_range_of_rates(tmp_path, gpus):
    space = plan_of(tmp_path, "", gpus=gpus).space
    assert all(space.rates_for(layout.global_batch, "recipe") == space.lr_factor for layout in space.layouts)


def test_a_larger_batch_gets_the_prior_and_a_linear_warm_up_of_at_most_a_quarter(tmp_path):
    summary = sweep(tmp_path, quality(64))
    plan, best = summary.plan, summary.ranking.best
    schedule = plan.spec(best).schedule
    assert (best.head_prior, best.warmup_updates, schedule.warmup, schedule.power) == (True, 50, 12_800 // 4, 1)
    assert best.warmup_factor == schedule.warmup / plan.schedule.warmup
    assert next(each.lr_factor for each in summary.trials if each.head_prior) == 1


def test_a_control_that_diverged_does_not_bar_its_rate_from_trials_with_the_prior():
    control = trial("t001", None, 1, (2, 64, 1), role="linear", status="diverged")
    space = replace(SPACE, start=Start(12_800, 12_800, head_prior=True))
    assert propose(space, LAYOUT, [control], UNRANKED, 0, closely=False).lr_factor == 1


@pytest.mark.parametrize(
    ("largest", "rates", "words"),
    [(256, "{}", "the largest batch"), (64, "{low: 0.5}", "search.lr_factor.low"), (64, "{}", None)],
)
def test_an_optimum_on_the_edge_is_warned_of(tmp_path, largest, rates, words):
    plan = profiled_plan(plan_of(tmp_path, f"{SEARCH[:-1]}, lr_factor: {rates}}}\n{NO_RERUNS}"), usual_speed)
    summary = swept(plan, usual_speed, quality(largest))
    notes = [note for note in caveats(summary, None) if note.startswith("The winner")]
    assert [words in note for note in notes] == [True] * bool(words)


@pytest.mark.parametrize(("limit", "seconds"), [("5m", 300), ("1h", 3600), ("1d", 86400)])
def test_the_time_budget_is_kept_with_its_reruns(tmp_path, monkeypatch, limit, seconds):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(time, "monotonic", lambda: clock.now)
    cfg = demo_text(max_batches=500_500, steps="400000,450000", batch=64)
    plan = profiled_plan(plan_of(tmp_path, f"budget: {{time: {limit}}}", cfg=cfg), usual_speed)
    summary = swept(plan, usual_speed, quality(128), clock=clock)
    assert 0.5 * seconds < clock.now <= seconds
    assert (summary.verdict.deciding.seeds, summary.ranking.best.global_batch) == (3, 128)
    assert f"{plan.schedule.images:,} images, to keep budget.time; best.cfg has the recipe's 32,032,000." in " ".join(
        caveats(summary, None)
    )


def test_the_recipes_own_rate_is_tried_where_more_gpus_compute_the_same_gradients(tmp_path):
    plan = plan_of(
        tmp_path, f"search: {{gpus: [1, 4], global_batch: 64}}\n{NO_RERUNS}", cfg=demo_text(batch=64, subdivisions=8)
    )
    plan = profiled_plan(plan, usual_speed, lambda layout: 1000 * layout.micro_batch)
    best = swept(plan, usual_speed, lambda each: 0.8 if each.learning_rate == 0.004 else 0.7).ranking.best
    assert (best.layout, best.lr_factor) == (Layout(4, 64, 2), 1)


def test_a_control_that_takes_too_much_gpu_memory_cannot_win(tmp_path):
    plan = plan_of(
        tmp_path,
        f"search: {{gpus: 1, global_batch: [16, 64], subdivisions: 2, {RATES_ONLY}}}\nbudget: {{images: 12800}}",
    )
    summary = swept(profiled_plan(plan, usual_speed, lambda x: 300 * x.micro_batch), usual_speed, lambda each: 0.8)
    assert [(each.role, each.exceeds_memory_limit) for each in summary.trials] == [
        ("baseline", False),
        ("linear", True),
    ]
    assert summary.ranking.best.role == "baseline"


def test_a_time_limit_that_comes_late_leaves_the_trials_their_length(tmp_path):
    first, limited = plan_of(tmp_path, "budget: {trials: 9}"), plan_of(tmp_path, "budget: {time: 1s}")
    assert profiled_plan(limited, usual_speed).schedule.images == 3200
    assert (
        profiled_plan(make_plan(limited.inputs, limited.hardware, state_of(first)), usual_speed).schedule.images
        == 12800
    )


def test_without_a_profile_no_length_is_guessed_and_the_next_run_profiles_again(tmp_path):
    plan = plan_of(tmp_path, "budget: {time: 10m}")
    crashed = [Profile(gpus=1, global_batch=16, subdivisions=n, status="failed", reason="why") for n in (1, 2)]
    with pytest.raises(SweepError, match=r"(?s)cannot be fitted into budget\.time.*why"):
        fitted(replace(plan, perf_model=PerfModel(crashed)), 0)
    again = make_plan(plan.inputs, plan.hardware, state_of(plan) | {"profiles": list(map(vars, crashed))})
    assert again.next_to_profile(again.perf_model) == plan.baseline.layout
