"""A budget of one training, of which the sure gain takes half and stands in for the baseline."""

import math
import random
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest

from search._driver.dry_run.forecast import forecast
from search._plan.build import make_plan
from search._plan.fitting import fitted
from search._plan.metadata import describe_plan
from search._plan.sure_gain import priced_sure_gain
from search._policy.intervals import DifferenceFromOneRun
from search._policy.perf_model import PerfModel
from search._report.summary_text import explain
from tests.search.builders import plan_of
from tests.search.driver.test_budget import report_of
from tests.search.policy.test_frugality import speed
from tests.search.simulated import profiled_plan, stand_in_rates, swept
from tests.support import demo_text

CFG = demo_text(batch=64, subdivisions=4, max_batches=19200, burn_in=400, steps="15360,17280")


def plan_for(tmp_path, text="", budget="trainings: 1", cfg=CFG, gpus=1):
    return profiled_plan(plan_of(tmp_path, f"budget: {{{budget}}}\n{text}", cfg=cfg, gpus=gpus), speed)


def muon_ahead_by(lead):
    """Muon is `lead` ahead at half the length, and loses by fewer images as it does on HIT-UAV."""

    def map50(trial):
        length = math.log2(trial.length_factor)
        if trial.optimizer == "muon":
            return 0.74 + lead + np.interp(length, [-2, -1, 0], [-0.018, 0, 0.005])
        return 0.74 + 0.03 * length

    return map50


def test_a_shorter_training_wins_against_a_whole_one_within_the_budget(tmp_path):
    summary = swept(plan_for(tmp_path), speed, muon_ahead_by(0.02))
    baseline, stand_in, *others = summary.trials
    assert (baseline.status, stand_in.images_seen, stand_in.global_batch) == ("profiled", 19200 * 64, 64)
    assert (summary.ranking.stand_in, summary.ranking.level) == (stand_in, 0.74)
    assert (summary.ranking.best.optimizer, summary.ranking.best.length_factor) == ("muon", 0.35)
    assert [each.rerun_of for each in others] == [None, summary.ranking.best.id]
    assert summary.spent_trainings <= 1
    assert f"{stand_in.id} trained in its place" in explain(summary)


def test_the_result_and_the_report_name_the_stand_in_beside_the_score(tmp_path):
    result, page = report_of(tmp_path, swept(plan_for(tmp_path), speed, muon_ahead_by(0.02)))
    assert (result["baseline"], result["stand_in"], result["portable"]) == ("t000", "t001", "t001")
    assert "against 0.740 of t001" in page


def test_a_disturbed_profile_does_not_stand_for_the_baselines_timing(tmp_path):
    plan = plan_of(tmp_path, "budget: {trainings: 1}", cfg=CFG, gpus=1)
    profiles = [replace(each, busy_neighbour=True, takes=2) for each in plan_for(tmp_path).perf_model.profiles]
    assert fitted(replace(plan, perf_model=PerfModel(profiles)), 0).trains_baseline


@pytest.mark.parametrize("fails_in", ["search", "confirm"])
def test_the_stand_in_wins_if_nothing_else_holds_up(tmp_path, fails_in):
    def map50(trial):
        return muon_ahead_by(-0.03 if trial.role == fails_in else 0.02)(trial)

    summary = swept(plan_for(tmp_path), speed, map50)
    assert summary.ranking.best is summary.portable is summary.trials[1]
    assert bool(summary.verdict) == (fails_in == "confirm")
    assert explain(summary).startswith(("t001 wins: a predicted 58% of", "Inconclusive: t001 is the likeliest winner"))
    assert all(each.rerun_of != "t001" for each in summary.trials)


def test_a_worse_training_seldom_wins_by_the_stand_ins_bad_luck(tmp_path):
    assert stand_in_rates(tmp_path, -0.02, 0.01, 60)[0] <= 0.1
    assert stand_in_rates(tmp_path, 0.02, 0.01, 20)[0] >= 0.7


@pytest.mark.parametrize(("searched", "winner"), [(0.74, "t001"), (0.745, "t002")])
def test_one_lucky_rerun_is_not_enough(tmp_path, searched, winner):
    summary = swept(plan_for(tmp_path), speed, lambda t: {"t001": 0.74, "t002": searched}.get(t.id, 0.77))
    assert (summary.verdict.deciding.seeds, summary.ranking.best.id) == (1, winner)


@pytest.mark.parametrize("score", [None, 0.01])
def test_nothing_is_judged_against_a_stand_in_without_a_score(tmp_path, score):
    summary = swept(plan_for(tmp_path), speed, lambda trial: score)
    assert (len(summary.trials), summary.ranking.best.role) == (2, "baseline")
    assert "gave no usable score" in explain(summary)


@pytest.mark.parametrize(
    "changes",
    [
        {"budget": "trainings: 20"},
        {"budget": "trainings: 0.6"},
        {"budget": "trainings: 1, confirm_seeds: 3"},
        {"budget": "trainings: 1, time: 1h"},
        {"text": "search: {optimizer: recipe}"},
        {"text": "goal: {optimize: map}"},
        {"cfg": CFG.replace("subdivisions=4", "subdivisions=1")},
    ],
    ids=str,
)
def test_elsewhere_the_baseline_is_trained(tmp_path, changes):
    assert plan_for(tmp_path, **changes).trains_baseline


def test_a_higher_budget_adds_reruns_and_keeps_the_reference(tmp_path):
    plan = plan_for(tmp_path)
    first = swept(plan, speed, muon_ahead_by(0.03))
    inputs = plan_of(tmp_path, "budget: {trainings: 20}", cfg=CFG, gpus=1).inputs
    resumed = replace(make_plan(inputs, plan.hardware, describe_plan(plan)), perf_model=plan.perf_model)
    second = swept(resumed, speed, muon_ahead_by(0.03), earlier=first.trials)
    assert (first.verdict.deciding.outcome, second.verdict.deciding.outcome) == ("inconclusive", "confirmed")
    assert second.trials[:2] == first.trials[:2]


def test_reruns_of_the_stand_in_correct_its_luck(tmp_path):
    def map50(trial):
        return 0.74 + 0.005 * (trial.id == "t001") + 0.0005 * trial.seed - 0.05 * (trial.length_factor < 0.5)

    plan = plan_for(tmp_path)
    first = swept(plan, speed, map50)
    inputs = plan_of(tmp_path, "budget: {trainings: 30}", cfg=CFG, gpus=1).inputs
    resumed = replace(make_plan(inputs, plan.hardware, describe_plan(plan)), perf_model=plan.perf_model)
    second = swept(resumed, speed, map50, earlier=first.trials)
    runs = [each.map50 for each in second.trials if "t001" in (each.id, each.rerun_of)]
    assert (first.ranking.best.id, second.verdict.deciding.is_likely) == ("t001", True)
    assert len(runs) > 2
    assert second.ranking.level == second.quoted.level == pytest.approx(fmean(runs))


@pytest.mark.parametrize(("slow", "winner"), [("t001", "t000"), ("reruns", "t001")])
def test_nothing_wins_that_turned_out_slower_than_what_it_replaces(tmp_path, slow, winner):
    def more(trial):
        is_slow = trial.id == slow or (slow == "reruns" and trial.rerun_of)
        return {"images_per_s": 3000 if slow == "t001" else 1900} if is_slow else {}

    summary = swept(plan_for(tmp_path), speed, muon_ahead_by(0.03 if slow == "reruns" else -0.05), more=more)
    assert summary.ranking.best.id == winner


def test_the_verdict_publishes_the_gain_that_the_stand_in_sets_and_the_report_names_it(tmp_path):
    summary = swept(
        plan_for(tmp_path), speed, muon_ahead_by(0.03), more=lambda t: {"images_per_s": 1900} if t.rerun_of else {}
    )
    result, page = report_of(tmp_path, summary)
    assert result["verdict"]["gain"] < result["verdict"]["least_gain"] == pytest.approx(1 / 0.58, rel=0.01)
    assert "may save no more time than t001" in page


def test_against_a_target_the_report_names_a_gain_too_small_to_count(tmp_path):
    plan = plan_for(tmp_path, "goal: {target: 0.7}\nsearch: {optimizer: recipe, length: {low: 1}}", "trials: 3")
    barely = {"images_per_s": 1.02 * speed(plan.baseline.layout)}
    result, page = report_of(
        tmp_path, swept(plan, speed, muon_ahead_by(0), more=lambda t: barely if t.rerun_of else {})
    )
    assert 1 < result["verdict"]["gain"] < result["verdict"]["least_gain"] == 1.05
    assert "its saving in time is below the 1.05×" in page


@pytest.mark.parametrize(("trainings", "fits"), [(0.5, False), (1, True)])
def test_the_sure_gain_runs_if_it_is_priced_to_fit(tmp_path, trainings, fits):
    plan = plan_for(tmp_path, "goal: {target: 0.74}", f"trainings: {trainings}")
    sure, first = priced_sure_gain(plan), swept(plan, speed, muon_ahead_by(0)).trials[1]
    assert sure.gpu_s == pytest.approx(1.1 * 19200 * 64 / speed(sure.candidate.layout), rel=0.01)
    assert sure.fits == (first.length_factor == 1) == fits


def test_a_time_limit_that_the_baseline_breaks_does_not_excuse_a_finalist_from_beating_the_stand_in(tmp_path):
    plan = plan_for(tmp_path, "goal: {max_train_time: 280s}")
    summary = swept(plan, speed, muon_ahead_by(0.03), more=lambda t: {"images_per_s": 1900} if t.rerun_of else {})
    assert (summary.verdict.deciding.is_reference_late, summary.ranking.best.id) == (True, "t001")
    assert "t001 takes a predicted 58% of the baseline's time" in explain(summary)


def test_a_stand_in_that_diverges_in_a_rerun_is_named_and_does_not_win(tmp_path):
    def map50(trial):
        return None if trial.rerun_of == "t001" else 0.74

    summary = swept(plan_for(tmp_path, budget="trainings: 5"), speed, map50)
    assert any(each.rerun_of == "t001" for each in summary.trials)
    assert summary.ranking.best.id != "t001"
    assert "t001 diverged" in explain(summary)


def test_on_more_gpus_a_smaller_micro_batch_does_not_stand_in(tmp_path):
    plan = plan_for(tmp_path, "search: {gpus: 8}", "trainings: 4", gpus=8)
    assert (plan.sure_gain(()).layout.micro_batch, plan.trains_baseline) == (8, True)


def test_the_forecast_counts_the_stand_in(tmp_path):
    assert 0.8 < forecast(plan_for(tmp_path), 0)["sweep"]["predicted_trainings"] <= 1


@pytest.mark.parametrize("trainings", [1, 1.5, 2, 3, 5])
def test_the_forecast_counts_as_many_trials_as_sweeps_with_a_stand_in_run(tmp_path, trainings):
    plan = plan_for(tmp_path, budget=f"trainings: {trainings}")
    sweeps = [swept(plan, speed, muon_ahead_by(lead)) for lead in (0.02, 0, -0.03)]
    counts, predicted = [sum(not t.rerun_of for t in each.trials) for each in sweeps], forecast(plan, 0)["sweep"]
    assert min(counts) <= predicted["trials"] <= max(counts)
    assert predicted["predicted_trainings"] == pytest.approx(fmean(x.spent_trainings for x in sweeps), rel=0.1)


@pytest.mark.parametrize("budget", ["trials: 5", "trainings: 3"])
def test_the_forecast_counts_the_profiled_baseline_as_a_sweep_against_a_target_does(tmp_path, budget):
    plan = plan_for(tmp_path, "goal: {target: 0.74}\nsearch: {optimizer: recipe}", budget)
    document, trials = forecast(plan, 0), swept(plan, speed, muon_ahead_by(0)).trials
    assert document["sweep"]["trials"] == sum(not each.rerun_of for each in trials)
    assert document["caveats"][0].startswith("The baseline counts as a trial, but is only profiled.")


def test_the_interval_against_one_run_covers_the_truth():
    rng = random.Random(0)

    def covers(deviation):
        sample = [rng.gauss(0, deviation) for _ in range(3)]
        return not DifferenceFromOneRun.between(sample, rng.gauss(0, deviation), 0.01).side_of(0)

    assert 0.93 < fmean(covers(0.05) for _ in range(2000)) < 0.97
    assert DifferenceFromOneRun.between([0.7] * 3, 0.7, 0.01).interval() == pytest.approx((-0.0196, 0.0196), abs=1e-4)


def test_the_stand_ins_start_in_a_new_process_is_not_charged_to_later_trials(tmp_path):
    plan = plan_for(tmp_path)
    stand_in = swept(plan, speed, muon_ahead_by(0), more=lambda trial: {"start_up_s": 30}).trials[1]
    pace = plan.pace([stand_in])
    assert (pace.warm_start_s, round(pace.cold_start_s)) == (0, 30)
