"""The search of `search.params`, on formulas in place of a trainer."""

import math
import random
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from search._core.domains import Span
from search._core.published import published
from search._plan.compatibility import refuse_changes
from search._policy.importance import importance
from search._policy.params import Param
from search._policy.ranking import timed_apart
from search._report.param_caveats import param_caveats
from tests.search.builders import plan_of, state_of, trial
from tests.search.simulated import AMPLE, profiled_plan, swept, usual_speed
from tests.search.synthetic import RANGES, Objective, synthetic_plan, tuned
from tests.support import demo_text
from trainers._api.params import Tunable
from trainers._io.errors import InputError

ONE_LAYOUT = "gpus: 1, global_batch: 16, subdivisions: 2, optimizer: recipe, length: {low: 1}"
ONE_RATE = "lr_factor: {low: 1, high: 1}"


def searched(summary):
    return [trial for trial in summary.trials if trial.role == "search"]


def test_thirty_trials_do_as_well_as_a_hundred_random_ones_and_find_what_mattered(tmp_path):
    plan = synthetic_plan(tmp_path)
    objectives = [Objective(plan, seed) for seed in range(4)]
    results = [tuned(plan, objective) for objective in objectives]
    assert {len(each.summary.trials) for each in results} == {30}
    assert fmean(each.pick for each in results) >= fmean(x.random_search(100) for x in objectives for _ in range(10))
    assert sum(next(iter(each.shares or [0])) == x.planted for each, x in zip(results, objectives, strict=True)) >= 3
    for each, objective in zip(results, objectives, strict=True):
        start, *points = map(objective.point, each.summary.trials)
        assert all(0 <= point[name] <= 1 for point in points for name in RANGES)
        assert all(abs(point[name] - start[name]) < 0.31 for point in points[:8] for name in RANGES)
        assert not each.shares or sum(each.shares.values()) == pytest.approx(1)


def test_noise_has_no_importance_and_few_trials_have_none(tmp_path):
    plan, rng = synthetic_plan(tmp_path, "trials: 20, confirm_seeds: 0"), random.Random(0)
    trials = swept(plan, usual_speed, lambda trial: rng.gauss(0.6, 0.01)).trials
    assert importance(trials, state_of(plan), plan.sweep.goal) is None
    trials = swept(plan, usual_speed, lambda trial: 0.5 + trial.params.get("hue", 0.1)).trials
    assert importance(trials, state_of(plan), plan.sweep.goal)["hue"] > 0.95
    assert importance(trials[:9], state_of(plan), plan.sweep.goal) is None


def test_a_resumed_search_goes_on_with_the_trials_of_an_unbroken_one(tmp_path):
    plan = synthetic_plan(tmp_path, "trials: 12, confirm_seeds: 0")
    objective = Objective(plan, 0)

    def score(trial):
        return objective.mean(objective.point(trial))

    whole = swept(plan, usual_speed, score).trials
    resumed = swept(plan, usual_speed, score, whole[:10]).trials
    assert [(t.params, t.lr_factor) for t in resumed] == [(t.params, t.lr_factor) for t in whole]


def test_the_search_learns_to_keep_away_from_divergence(tmp_path):
    search = f"{ONE_LAYOUT}, params: {{momentum: {{low: 0.8, high: 0.99}}, hue: {{low: 0, high: 0.3}}}}"
    plan = plan_of(tmp_path, f"search: {{{search}}}\ngoal: {{optimize: map}}\nbudget: {{trials: 24, confirm_seeds: 0}}")

    def score(trial):
        momentum = trial.params.get("momentum", 0.9)
        return None if momentum > 0.91 else 0.7 - (momentum - 0.86) ** 2 - (trial.params.get("hue", 0.1) - 0.2) ** 2

    trials = searched(swept(plan, usual_speed, score))
    assert any(trial.status == "diverged" for trial in trials[:10])
    assert sum(trial.status == "diverged" for trial in trials[10:]) <= 1


def test_params_are_found_with_which_a_smaller_image_keeps_the_map_and_no_two_sizes_share_a_timing(tmp_path):
    search = f"{ONE_LAYOUT}, {ONE_RATE}, params: {{imgsz: [32, 64, 96], hue: {{low: 0, high: 0.3}}}}"
    plan = profiled_plan(plan_of(tmp_path, f"search: {{{search}}}\nbudget: {{{AMPLE}}}"), usual_speed)
    assert [each.params for each in plan.perf_model.every] == [{}, {"imgsz": 32}, {"imgsz": 96}]
    summary = swept(plan, usual_speed, lambda t: 0.8 - (t.model["imgsz"] == 32) * (0.26 - t.params.get("hue", 0.1)))
    assert (summary.ranking.best.params["imgsz"], summary.verdict.deciding.outcome) == (32, "confirmed")
    assert summary.ranking.best.params["hue"] >= 0.25
    times = summary.ranking.projections
    for each in searched(summary):
        assert times[each.id].time / times["t000"].time == pytest.approx((each.model["imgsz"] / 64) ** 2, rel=0.01)
    assert summary.figures()["gains"] is None


def test_a_search_for_speed_ends_once_no_params_could_cost_less(tmp_path):
    search = f"{ONE_LAYOUT}, params: {{imgsz: [32, 64], hue: {{low: 0, high: 0.3}}}}"
    plan = profiled_plan(plan_of(tmp_path, f"search: {{{search}}}\nbudget: {{{AMPLE}}}"), usual_speed)
    summary = swept(plan, usual_speed, lambda trial: 0.8)
    assert searched(summary)[-1] is summary.ranking.best and summary.ranking.best.params["imgsz"] == 32


def test_a_large_image_gets_more_subdivisions_and_its_memory_bars_no_other_trial(tmp_path):
    layouts = "gpus: 1, global_batch: 16, subdivisions: [1, 2], optimizer: recipe"
    search = f"{layouts}, {ONE_RATE}, params: {{imgsz: [32, 96, 256]}}"
    plan = plan_of(tmp_path, f"search: {{{search}}}\ngoal: {{optimize: map}}\nbudget: {{trials: 9, confirm_seeds: 0}}")
    plan = profiled_plan(plan, usual_speed, lambda layout: 400 * layout.micro_batch)
    trials = searched(swept(plan, usual_speed, lambda trial: 0.8))
    assert sorted((trial.params["imgsz"], trial.subdivisions) for trial in trials) == [(32, 1), (96, 2)]


def test_every_listed_combination_is_tried_once_and_then_the_search_ends(tmp_path):
    search = f"{ONE_LAYOUT}, {ONE_RATE}, params: {{flip: [0, 1], iou_loss: [ciou, giou, iou], decay: 0.001}}"
    plan = plan_of(tmp_path, f"search: {{{search}}}\ngoal: {{optimize: map}}\nbudget: {{trials: 30, confirm_seeds: 0}}")
    trials = searched(swept(plan, usual_speed, lambda trial: 0.5 + trial.number / 100))
    assert len({trial.settings for trial in trials}) == len(trials) == 6
    assert {trial.params["decay"] for trial in trials} == {0.001}


def test_a_param_that_muon_ignores_is_left_out_of_its_trials(tmp_path):
    search = "gpus: 1, global_batch: 16, params: {burn_in: {low: 20, high: 200}}"
    plan = plan_of(tmp_path, f"search: {{{search}}}\ngoal: {{optimize: map}}\nbudget: {{trials: 10, confirm_seeds: 0}}")
    trials = searched(swept(plan, usual_speed, lambda trial: 0.5))
    assert {(trial.optimizer, "burn_in" in trial.params) for trial in trials} == {("recipe", True), ("muon", False)}
    state = state_of(plan)
    assert {(t.optimizer, "burn_in" in published(t, state)["params"]) for t in trials} == {
        ("recipe", True),
        ("muon", False),
    }
    own = next(trial for trial in trials if trial.params)
    assert plan.spec(own).schedule.warmup == 16 * own.params["burn_in"]


def test_a_param_gets_no_credit_for_the_optimizer_that_ignores_it(tmp_path):
    search = "gpus: 1, global_batch: 16, params: {decay: {low: 0.0001, high: 0.002}}"
    plan = plan_of(tmp_path, f"search: {{{search}}}\ngoal: {{optimize: map}}\nbudget: {{trials: 12, confirm_seeds: 0}}")
    rng = random.Random(0)
    summary = swept(plan, usual_speed, lambda trial: rng.gauss(0.5 + 0.1 * (trial.optimizer == "muon"), 0.003))
    assert importance(summary.trials, state_of(plan), plan.sweep.goal)["optimizer"] > 0.95
    assert summary.gains is None or not summary.ranking.best.params


def test_the_first_trials_try_every_text_and_both_sides_of_a_switch(tmp_path):
    search = f"{ONE_LAYOUT}, params: {{flip: [0, 1], iou_loss: [ciou, giou, mse], hue: {{low: 0, high: 0.3}}}}"
    plan = plan_of(tmp_path, f"search: {{{search}}}\ngoal: {{optimize: map}}\nbudget: {{trials: 6, confirm_seeds: 0}}")
    trials = searched(swept(plan, usual_speed, lambda trial: 0.5))
    assert [len({trial.params.get(name) for trial in trials}) for name in ("flip", "iou_loss")] == [2, 3]


def test_slow_params_do_not_break_the_budget(tmp_path):
    search = f"{ONE_LAYOUT}, params: {{imgsz: [64, 128], hue: {{low: 0, high: 0.3}}}}"
    plan = profiled_plan(
        plan_of(tmp_path, f"search: {{{search}}}\ngoal: {{optimize: map}}\nbudget: {{trainings: 40}}"), usual_speed
    )
    summary = swept(plan, usual_speed, lambda trial: 0.7 + trial.model["imgsz"] / 1000)
    assert summary.ranking.best.params["imgsz"] == 128 and summary.verdict.deciding.outcome == "confirmed"
    assert 25 < summary.spent_trainings <= 40


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ("weight_decay: [0.001]", "did you mean 'decay'"),
        ("learning_rate: [0.1]", "lr_factor"),
        ("decay: {min: 0, max: 1}", r"unknown key 'min' \(did you mean 'low'"),
        ("decay: {low: 0, high: 1, log: true}", "needs a low above 0"),
        ("decay: {low: 2, high: 1}", "has low 2 above high 1"),
        ("decay: {low: 0}", "needs both low and high"),
        ("decay: 0.1, 0.2", "without brackets"),
        ("decay: []", "must list from 1"),
        ("decay:", "finite number"),
        ("decay: [.nan]", "finite number"),
        ("decay: [high]", "must be a number, not 'high'"),
        ("flip: [0.5]", "must be true or false"),
        ("flip: {low: 0, high: 1}", "has no range"),
        ("burn_in: [1.5]", "must be a whole number"),
        ("imgsz: [50]", "must be a multiple of"),
        ("imgsz: {low: 65, high: 66}", "its range holds none"),
    ],
)
def test_a_bad_param_is_refused_with_its_line(tmp_path, params, message):
    with pytest.raises(InputError, match=rf"sweep.yaml:6: .*{message}"):
        plan_of(tmp_path, f"search:\n  params:\n    hue: [0, 0.1]\n    {params}")


def test_a_param_that_every_searched_optimizer_ignores_is_refused(tmp_path):
    with pytest.raises(InputError, match="burn_in has no effect with the searched optimizers"):
        plan_of(tmp_path, "search: {optimizer: muon, params: {burn_in: [10, 20]}}")


def test_a_param_acts_and_is_shown_only_where_another_switches_it_on(tmp_path):
    search = f"{ONE_LAYOUT}, {ONE_RATE}, params: {{mosaic: [0, 1], mosaic_bound: [0, 1]}}"
    plan = plan_of(tmp_path, f"search: {{{search}}}\ngoal: {{optimize: map}}\nbudget: {{trials: 6, confirm_seeds: 0}}")
    shown = [published(each, state_of(plan))["params"] for each in swept(plan, usual_speed, lambda trial: 0.5).trials]
    assert sorted(shown, key=lambda each: sum(each.values())) == [
        {"mosaic": False},
        {"mosaic": True, "mosaic_bound": False},
        {"mosaic": True, "mosaic_bound": True},
    ]


@pytest.mark.parametrize(
    "params", ["mosaic: [0], mosaic_bound: [0, 1]", "policy: [poly, constant], scales: ['.1,.1', '.2,.2']"]
)
def test_a_param_that_no_searched_value_switches_on_is_refused(tmp_path, params):
    with pytest.raises(InputError, match="no effect with any of the searched values of the other params"):
        plan_of(tmp_path, f"search: {{params: {{{params}}}}}")


def test_numbers_are_read_as_people_write_them(tmp_path):
    params = plan_of(
        tmp_path, "search: {params: {decay: {low: 1e-5, high: 1E-3, log: yes}, hue: [0, 1e-1]}}"
    ).inputs.params
    assert (params["decay"].domain, params["hue"].domain) == (Span(1e-5, 1e-3, True), (0.0, 0.1))


@settings(derandomize=True, max_examples=200)
@given(st.floats(1e-6, 1e3), st.floats(1.0001, 1e3), st.floats(0, 1))
def test_a_rounded_value_stays_in_its_range_and_near_its_place(low, ratio, place):
    high, value = low * ratio, low * ratio**place
    rounded = Param(Span(low, high, True), Tunable(recipe_value=0.0)).nearest(value)
    assert low <= rounded <= high
    assert abs(math.log(rounded / value)) <= 0.06 * math.log(ratio)


def test_a_larger_image_is_ranked_although_less_of_it_is_cached():
    usual = trial("t000", 0.8, cached_share=1.0)
    larger = trial("t001", 0.8, cached_share=0.5, speed_params={"imgsz": 128})
    assert timed_apart([usual, larger, trial("t002", 0.8, cached_share=0.5)]) == ["t002"]


def test_a_resumed_sweep_refuses_a_searched_model_that_has_changed_even_if_it_is_no_longer_listed(tmp_path):
    (other := tmp_path / "wide.cfg").write_text(demo_text().replace("filters=8", "filters=12"))
    before = state_of(plan_of(tmp_path, "search: {params: {cfg: [net.cfg, wide.cfg]}}"))
    for _ in range(2):
        plan = plan_of(tmp_path, "search: {params: {hue: [0, 0.1]}}", earlier=before)
        refuse_changes(plan.inputs, before, before := state_of(plan))
    other.write_text(demo_text().replace("filters=8", "filters=16"))
    plan = plan_of(tmp_path, "", earlier=before)
    with pytest.raises(InputError, match=r"the model wide\.cfg has changed"):
        refuse_changes(plan.inputs, before, state_of(plan))


def test_the_caveats_name_untried_params_and_a_winner_at_an_edge(tmp_path):
    search = f"search: {{{ONE_LAYOUT}, {ONE_RATE}, params: {{hue: {{low: 0, high: 0.2}}}}}}\n"
    plan = plan_of(tmp_path, f"{search}goal: {{optimize: map}}\nbudget: {{trials: 7, confirm_seeds: 0}}")
    [caveat] = param_caveats(swept(plan, usual_speed, lambda trial: 0.5 + trial.params.get("hue", 0.1)))
    assert caveat.endswith("may lie beyond: hue.")
    [caveat] = param_caveats(swept(profiled_plan(plan_of(tmp_path, search), usual_speed), usual_speed, lambda _: 0.8))
    assert caveat == "No trial changed these params: hue. To tune for accuracy, set goal.optimize to map."
