"""What `plan` predicts for a sweep whose baseline is not trained, against simulated sweeps."""

import math
import re
from dataclasses import replace
from statistics import fmean

import pytest

from search._driver.dry_run.forecast import forecast
from search._driver.dry_run.text import as_text
from search._policy.perf_model import PerfModel
from tests.search.policy.test_frugality import speed
from tests.search.policy.test_stand_in import muon_ahead_by, plan_for
from tests.search.simulated import swept

TARGET = "goal: {target: 0.74}"


def count(summary):
    return sum(not each.rerun_of for each in summary.trials)


@pytest.mark.parametrize(
    ("text", "gpus", "trainings"),
    [*((TARGET, gpus, n) for gpus in (1, 2, 4, 8) for n in (2, 3)), ("", 1, 3), ("", 2, 3)],
)
def test_the_count_and_the_cost_are_those_of_simulated_sweeps(tmp_path, text, gpus, trainings):
    plan = plan_for(tmp_path, text, f"trainings: {trainings}", gpus=gpus)
    predicted = forecast(plan, 0)["sweep"]
    sweeps = [swept(plan, speed, muon_ahead_by(lead)) for lead in (0.02, 0, -0.03)]
    counts, costs = list(map(count, sweeps)), [each.spent_trainings for each in sweeps]
    assert not plan.trains_baseline
    assert min(counts) <= predicted["trials"] <= max(counts) <= predicted["most_trials"]
    assert predicted["predicted_trainings"] == pytest.approx(fmean(costs), rel=0.15)
    assert max(*costs, predicted["predicted_trainings"]) <= predicted["most_trainings"] == trainings


def test_the_range_has_a_sweep_in_which_only_the_recipes_batch_holds_up(tmp_path):
    plan = plan_for(tmp_path, TARGET, "trainings: 100", gpus=8)
    summary = swept(
        plan, speed, lambda t: 0.74 + 0.03 * math.log2(t.length_factor) - 0.02 * math.log2(t.global_batch / 64)
    )
    text = as_text(forecast(plan, 0))
    assert f"to {count(summary)} trials and costs" in text
    highest = re.search(r"to ([0-9.]+) trainings", text)[1]
    assert float(highest) == pytest.approx(summary.spent_trainings, rel=0.05)
    assert "at most 24 trials beside the reruns, within a budget of 100 trainings" in text


def test_each_trial_is_charged_its_start_up(tmp_path):
    plan = plan_for(tmp_path, TARGET, "trials: 3, confirm_seeds: 0", gpus=8)
    slow = replace(plan, perf_model=PerfModel([replace(each, start_up_s=30) for each in plan.perf_model.profiles]))
    before, after = (forecast(each, 0)["sweep"] for each in (plan, slow))
    assert (after["trials"], after["most_trainings"]) == (3, None)
    assert after["predicted_time_s"] - before["predicted_time_s"] == pytest.approx(2 * 30)


@pytest.mark.parametrize("goal", ["target: 0.3, metric: map50_95", "target: 0.99"])
def test_the_targets_metric_and_value_do_not_change_the_forecast(tmp_path, goal):
    usual, other = (forecast(plan_for(tmp_path, x, "trainings: 3"), 0) for x in (TARGET, f"goal: {{{goal}}}"))
    assert other["sweep"] == usual["sweep"]
