"""What a default sweep spends, on a formula that was fitted to the speeds and scores of HIT-UAV."""

import math
import random
from statistics import fmean, median

import numpy as np
import pytest

from search._policy.quality import QualityModel
from search._report.summary_text import explain
from tests.search.builders import plan_of
from tests.search.simulated import profiled_plan, swept
from tests.support import demo_text

CFG = demo_text(batch=64, subdivisions=4, max_batches=2400, burn_in=400, steps="1920,2160")
BASELINE_S, BASELINE_MAP50 = 40, 0.618


def speed(layout):
    update_s = layout.subdivisions * (0.00235 + 0.000113 * layout.micro_batch) + 0.002 * (layout.gpus > 1)
    return layout.global_batch / update_s


def true_map50(trial):
    doublings, length = math.log2(trial.global_batch / 64), math.log2(trial.length_factor)
    rate = math.log2(trial.lr_factor)
    if trial.optimizer == "muon":
        by_updates = np.interp(doublings - length, [2, 3, 4, 4.5, 5], [0, 0.012, 0.052, 0.085, 0.3])
        return 0.698 - np.interp(length, [-2, -1, -0.5, 0], [0.095, 0.038, 0.01, 0]) - by_updates - 0.008 * rate**2
    if doublings >= 2 and not trial.head_prior:
        return None
    by_batch = np.interp(doublings, [1, 2, 3, 4], [0, 0.013, 0.068, 0.218])
    return BASELINE_MAP50 - by_batch + 0.078 * length - 0.015 * rate * (rate - 1)


def sweeps(tmp_path, text="", gpus=1, count=20, map50=true_map50):
    plan, rng = profiled_plan(plan_of(tmp_path, text, cfg=CFG, gpus=gpus), speed), random.Random(0)
    return [swept(plan, speed, lambda t: (x := map50(t)) and rng.gauss(x, 0.007)) for _ in range(count)]


def trainings(summary):
    return sum(each.gpus * each.train_s for each in summary.trials if each.status == "finished") / BASELINE_S


def speedup(summary):
    return BASELINE_S / summary.ranking.projections[summary.ranking.best.id].time


@pytest.mark.parametrize(("text", "most"), [("", 6), ("goal: {target: 0.608}", 2.3)])
def test_a_default_sweep_ends_long_before_its_budget_with_a_confirmed_winner(tmp_path, text, most):
    summaries = sweeps(tmp_path, text)
    assert fmean(map(trainings, summaries)) <= most, "the budget is 15 trainings"
    assert fmean(each.verdict.deciding.outcome == "confirmed" and speedup(each) >= 3 for each in summaries) >= 0.8
    assert min(true_map50(each.ranking.best) for each in summaries) >= BASELINE_MAP50 - 0.01


def test_behind_muon_the_sure_gain_is_handed_to_darknet_without_reruns(tmp_path):
    [summary] = sweeps(tmp_path, count=1, map50=lambda t: true_map50(t) and true_map50(t) + 0.02 * (t.id == "t001"))
    searched = [each for each in summary.trials if each.role != "confirm" and each.is_portable]
    assert [each.role for each in searched] == ["baseline", "search"]
    assert (summary.portable, summary.portable_verdict, summary.has_reruns_due) == (searched[1], None, False)
    assert "It ran once, and was not confirmed" in explain(summary)


def test_behind_muon_a_sure_gain_that_fell_short_starts_no_search_for_darknet(tmp_path):
    for summary in sweeps(tmp_path, count=5, map50=lambda t: true_map50(t) - 0.03 * (t.id == "t001")):
        assert (
            sum(each.is_portable and each.role == "search" and each.length_factor == 1 for each in summary.trials) == 1
        )
        assert summary.ranking.best.optimizer == "muon"


def test_on_eight_gpus_the_sure_gains_reruns_do_not_crowd_out_the_large_batches(tmp_path):
    assert fmean(speedup(each) > 8 for each in sweeps(tmp_path, gpus=8)) >= 0.8


def test_when_a_clear_finalist_fails_the_sure_gain_still_gets_its_reruns(tmp_path):
    def map50(trial):
        return true_map50(trial) and true_map50(trial) - 0.05 * (trial.optimizer == "muon" and trial.seed > 0)

    summaries = sweeps(tmp_path, "budget: {trainings: 12}", map50=map50)
    assert fmean(each.ranking.best.role == "baseline" for each in summaries) <= 0.3


def test_a_time_limit_that_only_large_batches_keep_does_not_shut_muon_out(tmp_path):
    [summary] = sweeps(tmp_path, "goal: {max_train_time: 3s}", gpus=8, count=1)
    assert summary.ranking.best.optimizer == "muon"


def test_a_first_trial_that_diverges_does_not_rule_out_its_length(tmp_path):
    def map50(trial):
        return None if trial.optimizer == "muon" and trial.lr_factor > 0.9 else true_map50(trial)

    summaries = sweeps(tmp_path, "budget: {trainings: 30}", count=5, map50=map50)
    assert median(each.ranking.best.length_factor for each in summaries) <= 0.5


def test_a_longer_training_does_not_stand_in_for_a_failed_baseline(tmp_path):
    text = "search: {length: {low: 0.5, high: 2}, optimizer: recipe}"
    summaries = sweeps(tmp_path, text, count=3, map50=lambda t: None if t.role == "baseline" else true_map50(t))
    assert {each.ranking.reference.length_factor for each in summaries} == {1}


def test_against_a_stated_number_the_baselines_own_layout_is_not_trained(tmp_path):
    [summary] = sweeps(tmp_path, "goal: {target: 0.63}\nsearch: {optimizer: recipe, length: {low: 1}}", count=1)
    baseline, *trained = summary.trials
    assert trained
    assert baseline.layout not in {each.layout for each in trained}


def test_a_recipe_that_has_long_converged_is_still_cut_to_the_shortest_length(tmp_path):
    summaries = sweeps(tmp_path, "search: {global_batch: 64, subdivisions: 1}", map50=lambda trial: 0.8)
    assert median(each.ranking.best.length_factor for each in summaries) <= 0.35


def test_a_steep_curve_rules_out_a_shorter_training_that_a_flat_one_invites():
    def improvement(at_full_length):
        return QualityModel({(1, 1): at_full_length, (1, 0.5): 0.63}).improvement((1, 0.25), 4, 0.61, math.log(2))

    assert improvement(0.68) < 0.03 < 0.1 < improvement(0.63)
