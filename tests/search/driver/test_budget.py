"""`budget.trainings` and the keys of `goal`, on a formula with the shape of the results on HIT-UAV."""

import math
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from search._cli.main import main
from search._driver.dry_run.forecast import forecast
from search._driver.queue import TrialQueue
from search._plan.build import make_plan
from search._plan.compatibility import refuse_changes
from search._policy.perf_model import PerfModel
from search._report.caveats import caveats
from search._report.html import write_report
from search._report.summary_text import explain
from tests.search.builders import plan_of, state_of, trial
from tests.search.commands import result_of, write_sweep
from tests.search.emulated import store_sweep
from tests.search.simulated import AMPLE, RATES_ONLY, profiled_plan, swept, usual_speed
from tests.support import demo_text
from trainers._api.messages import Layout
from trainers._io.errors import InputError

LONG = demo_text(batch=64, subdivisions=8, max_batches=48_000, burn_in=400, steps="38400,43200")
"""It trains for about 85 minutes."""
SHORT = demo_text(batch=64, subdivisions=8, max_batches=400, burn_in=40, steps="320,360")


def map50(each):
    loss = 0.03 * max(0, math.log2(each.global_batch / 256)) - 0.06 * math.log2(each.length_factor)
    return 0.62 + 0.07 * (each.optimizer == "muon") - loss + 0.001 * (each.seed % 3)


def sweep(tmp_path, text="", cfg=LONG, gpus=8, score=map50, speed=usual_speed):
    return swept(profiled_plan(plan_of(tmp_path, text, cfg=cfg, gpus=gpus), speed), speed, score)


def report_of(tmp_path, summary):
    folder = store_sweep(tmp_path / "out", summary.plan, [(each, []) for each in summary.trials])
    write_report(folder)
    return result_of(folder), (folder / "report.html").read_text()


@pytest.mark.parametrize("gpus", [1, 8])
@pytest.mark.parametrize(
    ("text", "trainings"), [("", 1), ("budget: {trainings: 0.5}", 0.5), ("budget: {trainings: 9}", 9)]
)
def test_the_budget_is_kept_and_buys_a_confirmed_winner(tmp_path, gpus, text, trainings):
    summary = sweep(tmp_path, text, gpus=gpus)
    plan = summary.plan
    whole_s = 48_000 * 64 / usual_speed(plan.baseline.layout)
    spent = sum(each.gpus * each.busy_s for each in summary.trials) / whole_s
    assert 0.3 * trainings < spent <= trainings
    assert summary.figures()["spent"]["trainings"] == pytest.approx(spent, rel=0.01)
    assert 0.3 * trainings < forecast(plan, 0)["sweep"]["predicted_trainings"] <= trainings
    assert summary.verdict.deciding.outcome == "confirmed"


def test_noise_that_asks_for_more_seeds_does_not_break_the_budget(tmp_path):
    summary = sweep(tmp_path, "budget: {trainings: 9}", gpus=1, score=lambda each: 0.62 + 0.02 * (each.seed % 3))
    assert 8 < summary.spent_trainings <= 9
    assert any("for lack of budget.trainings" in note for note in caveats(summary, None))


@pytest.mark.parametrize(
    ("layout", "reruns", "expected"),
    [
        pytest.param((1, 64, 8), 0, "t002", id="a finalist with the baseline's layout"),
        pytest.param((1, 64, 1), 0, "t002", id="a finalist with another layout"),
        pytest.param((2, 64, 1), 0, None, id="a finalist on more GPUs"),
        pytest.param((1, 64, 8), 1, None, id="a round with the baseline"),
    ],
)
def test_only_a_rerun_that_needs_new_workers_must_have_time_to_start_them(tmp_path, layout, reruns, expected):
    plan = plan_of(tmp_path, "budget: {time: 1h, trials: 2, images: 6400}", cfg=SHORT, gpus=2)
    finalist = trial("t002", 0.8, 4000, layout, length_factor=0.5, start_up_s=1)
    trials = [
        trial("t000", 0.8, 1000, (1, 64, 8), role="baseline", start_up_s=1000),
        trial("t001", 0.1, 1000, (2, 128, 8), role="linear", start_up_s=1),
        finalist,
        *[replace(finalist, id="t003", role="confirm", rerun_of="t002", seed=1)] * reruns,
    ]

    def next_rerun(left_s):
        taken = TrialQueue(plan, SimpleNamespace(trials=trials, state={"elapsed_s": 3600 - left_s}, trial=None)).take(
            []
        )
        return taken and taken.rerun_of

    assert (next_rerun(500), next_rerun(1500)) == (expected, "t002")


def test_a_short_recipe_gets_ten_minutes_and_whole_trials(tmp_path):
    plan = sweep(tmp_path, cfg=SHORT).plan
    assert (plan.allowance().gpu_s, plan.schedule.images) == (pytest.approx(600), 400 * 64)
    assert (plan.space.optimizers, plan.space.lengths[-1]) == (("recipe", "muon"), 0.25)


@pytest.mark.parametrize("budget", ["trials: 4", "images: 6400", "time: 2h"])
def test_another_stated_limit_lifts_the_default(tmp_path, budget):
    assert profiled_plan(plan_of(tmp_path, f"budget: {{{budget}}}", cfg=LONG), usual_speed).allowance() is None


def test_a_sweep_of_the_first_release_gets_no_default_budget_and_keeps_three_seeds(tmp_path):
    plan = plan_of(tmp_path, "", cfg=LONG)
    state = state_of(plan) | {"provisional": False}
    del state["recipe_only"]
    resumed = profiled_plan(make_plan(plan.inputs, plan.hardware, state), usual_speed)
    assert (resumed.allowance(), resumed.schedule.images, resumed.seeds.looks) == (None, 48_000 * 64, (3,))


def test_short_trials_judge_no_other_optimizer_or_length_and_the_result_says_how_to(tmp_path):
    summary = sweep(tmp_path)
    assert {(each.optimizer, each.length_factor) for each in summary.trials} == {("recipe", 1)}
    assert any("set goal.target" in note for note in caveats(summary, None))


def test_the_sure_gain_comes_right_after_the_baseline(tmp_path):
    trials = sorted(sweep(tmp_path, "budget: {time: 1h}", gpus=1).trials, key=lambda each: each.started_at)
    assert [each.role for each in trials[:3]] == ["baseline", "search", "linear"]
    assert (trials[1].layout, trials[1].learning_rate) == (Layout(1, 64, 1), trials[0].learning_rate)


@pytest.mark.parametrize(("gpus", "least"), [(1, 0.6), (8, 0.85)])
def test_lucky_large_batches_do_not_cost_the_sure_gain_its_win(tmp_path, gpus, least):
    plan, rng = profiled_plan(plan_of(tmp_path, "", cfg=LONG, gpus=gpus), usual_speed), random.Random(0)
    sweeps = [
        swept(plan, usual_speed, lambda t: rng.gauss(0.62 - 0.02 * (t.global_batch > 64), 0.01)) for _ in range(60)
    ]
    assert sum(each.ranking.best.global_batch > 64 for each in sweeps) <= 3
    assert sum(each.ranking.best.role != "baseline" for each in sweeps) >= least * len(sweeps)


def test_a_gain_too_small_to_rerun_does_not_win_on_its_one_run(tmp_path):
    summary = sweep(
        tmp_path,
        "budget: {trials: 2}",
        cfg=SHORT,
        gpus=1,
        speed=lambda layout: 500 * (1.02 if layout.global_batch > 64 else 1),
        score=lambda each: 0.62 - 0.009 * (each.role != "baseline") + 0.1 * math.log2(each.length_factor),
    )
    assert (summary.ranking.best.role, "too small to tell" in explain(summary)) == ("baseline", True)


def test_a_stated_number_of_trials_does_not_spend_the_trainings_on_the_baseline_alone(tmp_path):
    summary = sweep(tmp_path, "budget: {trials: 5, trainings: 2}", SHORT, gpus=1)
    assert explain(summary).startswith("The budget has no room")


def test_where_only_a_shorter_training_could_win_the_verdict_names_the_budget_for_that(tmp_path):
    text = explain(sweep(tmp_path, "goal: {max_train_time: 30m}", gpus=1))
    assert text.startswith("Nothing can win within this budget")
    needed = text.partition("raise budget.trainings to ")[2].split()[0]
    summary = sweep(tmp_path, f"goal: {{max_train_time: 30m}}\nbudget: {{trainings: {needed}}}", gpus=1)
    assert summary.ranking.best.length_factor == 0.5


def test_where_nothing_can_win_nothing_is_trained_until_trials_are_stated(tmp_path):
    summary = sweep(tmp_path, gpus=1, speed=lambda layout: 500)
    assert [each.status for each in summary.trials] == ["profiled"]
    planned = forecast(summary.plan, 0)
    assert (planned["sweep"]["trials"], planned["sweep"]["reruns"]) == (0, 0)
    result, page = report_of(tmp_path, summary)
    for text in (result["reason"], planned["caveats"][0], page):
        assert "Nothing can win" in text
    assert (result["best"], (tmp_path / "out/best.weights").exists()) == ("t000", False)
    plan = profiled_plan(plan_of(tmp_path, "budget: {trials: 2, confirm_seeds: 0}", cfg=LONG, gpus=1), lambda x: 500)
    assert [each.status for each in swept(plan, lambda x: 500, map50, summary.trials).trials] == ["finished"] * 2


def test_a_budget_that_can_judge_nothing_is_not_spent_and_names_one_that_can(tmp_path):
    summary = sweep(tmp_path, "budget: {trainings: 0.5}", SHORT, gpus=1)
    assert [each.status for each in summary.trials] == ["profiled"]
    needed = explain(summary).partition("raise budget.trainings to ")[2].split()[0]
    assert sweep(tmp_path, f"budget: {{trainings: {needed}}}", SHORT, gpus=1).verdict.deciding.outcome == "confirmed"


def test_against_a_number_the_baseline_is_never_trained_and_the_number_is_the_limit(tmp_path):
    summary = sweep(tmp_path, f"goal: {{target: 0.635}}\nbudget: {{{AMPLE}}}")
    assert [each.status for each in summary.trials if "t000" in (each.id, each.rerun_of)] == ["profiled"]
    assert (summary.ranking.best.optimizer, summary.ranking.best.global_batch) == ("muon", 512), "1,024 reaches 0.63"
    result, page = report_of(tmp_path, summary)
    assert result["verdict"]["metric_delta"] == pytest.approx(map50(summary.ranking.best) + 0.001 - 0.635)
    assert "The reference is a stated number" in result["reason"]
    assert "mAP@0.5 at least 0.635" in page


def test_against_weights_the_drop_applies_below_their_score(tmp_path):
    plan = plan_of(tmp_path, f"goal: {{target: 0.5}}\nbudget: {{{AMPLE}}}", cfg=LONG)
    goal = plan.sweep.goal.model_copy(update={"target": "best.weights"})
    plan = replace(plan, inputs=replace(plan.inputs, sweep=plan.sweep.model_copy(update={"goal": goal})))
    summary = swept(profiled_plan(plan, usual_speed), usual_speed, map50, target=0.633)
    assert (summary.ranking.needed(), summary.verdict.deciding.outcome) == (pytest.approx(0.623), "confirmed")
    assert summary.verdict.deciding.metric_delta.value == pytest.approx(map50(summary.ranking.best) + 0.001 - 0.633)
    assert "The reference is one model: goal.target, with mAP@0.5 0.633" in report_of(tmp_path, summary)[0]["reason"]


@pytest.mark.parametrize("search", ["", "search: {optimizer: recipe}"])
def test_a_target_and_one_training_still_buy_the_sure_gain(tmp_path, search):
    summary = sweep(tmp_path, f"goal: {{target: 0.61}}\n{search}", gpus=1)
    best = summary.ranking.best
    assert (best.layout, best.images_seen, summary.spent_trainings <= 1) == (Layout(1, 64, 1), 48_000 * 64, True)


def test_without_a_sure_gain_a_target_and_one_training_buy_a_shorter_training(tmp_path):
    summary = sweep(tmp_path, "goal: {target: 0.53}", gpus=1, speed=lambda layout: 500)
    assert (summary.plan.schedule.images, summary.ranking.best.optimizer) == (48_000 * 64, "muon")
    assert (summary.spent_trainings <= 1, summary.ranking.best.length_factor < 1) == (True, True)


@pytest.mark.parametrize(("score", "wins"), [(0.63, False), (0.66, True)])
def test_one_run_without_room_for_a_rerun_wins_only_by_a_wide_margin(tmp_path, score, wins):
    text = f"goal: {{target: 0.62}}\nsearch: {{global_batch: 128, {RATES_ONLY}}}"
    summary = sweep(tmp_path, text, gpus=1, score=lambda each: score)
    assert (len(summary.trials), summary.ranking.best.role == "search") == (2, wins)
    assert explain(summary).startswith("Unsettled, so t000 stands") != wins


def disturbed(plan):
    return replace(
        plan, perf_model=PerfModel([replace(x, busy_neighbour=True, takes=2) for x in plan.perf_model.profiles])
    )


def test_disturbed_profiles_do_not_show_that_nothing_can_win(tmp_path):
    plan = profiled_plan(plan_of(tmp_path, "", cfg=LONG, gpus=1), lambda layout: 500)
    assert (plan.has_no_contender(), disturbed(plan).has_no_contender()) == (True, False)


def test_without_reruns_a_disturbed_profile_gives_no_ratio_either(tmp_path):
    text = f"goal: {{target: 0.6}}\nbudget: {{{AMPLE}, confirm_seeds: 0}}"
    sound = profiled_plan(plan_of(tmp_path, text, cfg=LONG), usual_speed)
    for plan, is_stated in ((sound, True), (disturbed(sound), False)):
        summary = swept(plan, usual_speed, map50)
        summary = replace(summary, cost=replace(summary.cost, time=1000))
        ratios = "of the baseline's time" in explain(summary), bool(summary.gains), bool(summary.payback_trainings)
        assert ratios == (is_stated,) * 3
        assert ("The gain is unknown" in explain(summary)) != is_stated


def test_a_disturbed_profile_gives_no_speed_up_over_a_target_and_is_taken_again(tmp_path):
    plan = disturbed(
        profiled_plan(plan_of(tmp_path, f"goal: {{target: 0.6}}\nbudget: {{{AMPLE}}}", cfg=LONG), usual_speed)
    )
    summary = swept(plan, usual_speed, map50)
    verdict = summary.figures()["verdict"]
    assert (verdict["status"], verdict["speedup"], verdict["seeds"]) == ("inconclusive", None, 3)
    assert "The gain is unknown" in report_of(tmp_path, summary)[0]["reason"]
    again = make_plan(
        plan.inputs, plan.hardware, state_of(plan) | {"profiles": list(map(vars, plan.perf_model.profiles))}
    )
    assert again.next_to_profile(again.perf_model) == plan.baseline.layout


def test_a_target_that_nothing_reaches_keeps_the_baseline(tmp_path):
    result, _ = report_of(tmp_path, sweep(tmp_path, f"goal: {{target: 0.9}}\nbudget: {{{AMPLE}}}"))
    assert (result["best"], result["reason"].startswith("The baseline wins")) == ("t000", True)


def test_only_a_numbers_value_may_change_in_a_running_sweep(tmp_path):
    def resume(before, now):
        plans = [plan_of(tmp_path, f"goal: {{{text}}}") for text in (before, now)]
        refuse_changes(plans[1].inputs, *map(state_of, plans))

    resume("target: 0.5", "target: '0.6'")
    with pytest.raises(InputError, match=r"goal\.target has changed"):
        resume("target: 0.5", "")


@pytest.mark.parametrize("metric", ["map50_95", "ap50/{}"])
def test_the_goals_metric_decides(tmp_path, metric):
    """Larger batches keep mAP@0.5, and lose in the other metrics."""
    metric = metric.format(plan_of(tmp_path, "").trainer.dataset.classes[1])
    plan = plan_of(tmp_path, f"goal: {{metric: {metric}}}\nsearch: {{{RATES_ONLY}}}\nbudget: {{{AMPLE}}}", cfg=LONG)

    def more(each):
        score = 0.4 - 0.1 * (each.global_batch > 64) + 0.001 * (each.seed % 3)
        return {"map50_95": score} if metric == "map50_95" else {"ap_per_class": [[0.8, 0.4], [score, 0.4], None]}

    summary = swept(profiled_plan(plan, usual_speed), usual_speed, lambda each: 0.8, more=more)
    assert (summary.ranking.best.layout, summary.verdict.deciding.outcome) == (Layout(4, 64, 1), "confirmed")
    result, page = report_of(tmp_path, summary)
    assert (result["verdict"]["metric"], result["goal"]["metric"]) == (metric, metric)
    assert f"{plan.sweep.goal.score.label} difference" in page


def test_the_best_map_within_a_time_may_be_below_a_baseline_that_is_too_slow(tmp_path):
    text = f"goal: {{optimize: map, max_train_time: 30m}}\nsearch: {{optimizer: recipe}}\nbudget: {{{AMPLE}}}"
    summary = sweep(tmp_path, text, gpus=1)
    result, page = report_of(tmp_path, summary)
    best = next(each for each in result["trials"] if each["id"] == result["best"])
    assert (best["length_factor"], best["map50"] < 0.6, best["predicted_time_s"] <= 1800) == (0.5, True, True)
    assert (result["verdict"]["status"], "over max_train_time" in page) == ("confirmed", True)


def test_the_fewest_gpu_hours_within_a_time_take_more_gpus(tmp_path):
    keys = f"search: {{{RATES_ONLY}}}\nbudget: {{{AMPLE}}}\ngoal: {{optimize: gpu_hours"
    assert [sweep(tmp_path, f"{keys}{more}}}").ranking.best.gpus for more in ("", ", max_train_time: 20m")] == [1, 4]


@pytest.mark.parametrize(("limit", "words"), [("1m", "Nothing can win"), ("30m", "No winner: no trial both ends")])
def test_without_an_accurate_trial_in_time_there_is_no_winner(tmp_path, limit, words):
    text = f"goal: {{max_train_time: {limit}}}\nsearch: {{optimizer: recipe}}\nbudget: {{{AMPLE}}}"
    result, _ = report_of(tmp_path, sweep(tmp_path, text, gpus=1))
    assert (result["best"], result["reason"].startswith(words)) == (None, True)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("goal: {target: 62}", "a score above 0 and at most 1"),
        ("goal: {target: 62%}", "a score above 0 and at most 1"),
        ("goal: {target: true}", "a score above 0 and at most 1"),
        ("goal: {target: lost.weights}", "lost.weights', which is no file"),
        ("goal: {target: 0.5}\nbudget: {images: 6400}", "Remove budget.images"),
        ("goal: {metric: map_50}", "map50"),
        ("goal: {metric: ap50/unicorn}", "no class 'unicorn'"),
        ("goal: {max_train_time: 2}", "a duration with its unit"),
        ("budget: {trainings: 0}", "greater than 0"),
    ],
)
def test_a_wrong_goal_or_budget_is_explained_with_its_line(tmp_path, text, words):
    with pytest.raises(InputError, match=rf"sweep\.yaml:\d+: .*{words}"):
        plan_of(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "at most 1 training of the baseline, or 10 minutes if that is more"),
        ("budget: {trainings: 2.5}", "at most 2.5 trainings of the baseline (budget.trainings)"),
        ("budget: {trials: 2, images: 6400, confirm_seeds: 3}", "about 51,200 images of training (8 runs"),
    ],
)
def test_check_says_what_the_sweep_will_cost(tmp_path, capsys, text, words):
    assert main(["check", str(write_sweep(tmp_path, text))]) == 0
    assert words in capsys.readouterr().out
