"""The finalists and the verdict, with a stated number of seeds."""

import csv
from dataclasses import replace
from statistics import geometric_mean

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from search._core.metric import Metric
from search._policy.cost import front
from search._policy.intervals import Difference
from search._policy.ranking import Projection
from search._report.caveats import caveats
from search._report.html import write_report
from search._report.summary import SweepSummary
from search._report.summary_text import cost_line, explain
from tests.search.builders import plan_of, trial
from tests.search.commands import result_of
from tests.search.emulated import judged_sweep
from tests.search.reports import evaluated, finish, progress
from tests.search.simulated import RATES_ONLY, profiled_plan, swept
from trainers._api.messages import Finished, Score

SEARCH = f"search: {{gpus: [1], global_batch: [16, 32, 64], subdivisions: [2], {RATES_ONLY}}}"
SAMPLES = st.lists(st.integers(0, 1000).map(lambda n: n / 1000), min_size=2, max_size=9, unique=True)


@given(SAMPLES, SAMPLES)
def test_the_interval_is_welchs(first, second):
    expected = stats.ttest_ind(first, second, equal_var=False).confidence_interval(0.95)
    assert Difference.of(first, second).interval() == pytest.approx(tuple(expected), abs=1e-9)


def sweep_with_reruns(tmp_path, reruns, text="", searched=(0.8, 0.8, 0.8), earlier=()):
    """Batches of 16, 32 and 64 run at 100, 200 and 400 images/s. `reruns` has each batch's mAP by fresh seed."""

    def speed(layout):
        return 100 * layout.global_batch / 16

    def map50(trial):
        if trial.rerun_of:
            return reruns.get(trial.global_batch, (0.799, 0.8, 0.801) * 9)[trial.seed - 1]
        return dict(zip((16, 32, 64), searched, strict=True))[trial.global_batch]

    keys = yaml.safe_load(f"{SEARCH}\n{text}")
    keys["budget"] = {"trainings": 1000, "confirm_seeds": 3} | keys.get("budget", {})
    return swept(profiled_plan(plan_of(tmp_path, yaml.safe_dump(keys)), speed), speed, map50, earlier)


def test_the_figures_come_from_the_reruns_alone(tmp_path):
    summary = sweep_with_reruns(tmp_path, {64: (0.797, 0.798, 0.799)}, searched=(0.7, 0.9, 0.9))
    verdict = summary.figures()["verdict"]
    assert (verdict["status"], verdict["winner"], verdict["seeds"]) == ("confirmed", "t001", 3)
    assert [verdict["speedup"], *verdict["speedup_interval"]] == pytest.approx([4] * 3, rel=0.01)
    assert [verdict["map50_delta"], *verdict["map50_delta_interval"]] == pytest.approx(
        [-0.002, -0.00427, 0.00027], abs=1e-5
    )
    assert [(each.rerun_of, each.seed) for each in summary.trials if each.role == "confirm"] == [
        *(("t000", 1), ("t001", 1), ("t001", 2), ("t000", 2), ("t000", 3), ("t001", 3))
    ]
    assert explain(summary).startswith("Confirmed: t001 wins. t001 on 3 fresh seeds, with 95% intervals: 3.99×")


def test_an_inconclusive_verdict_names_the_seeds_that_then_settle_it(tmp_path):
    reruns = {64: (0.79, 0.8, 0.81) * 9}
    summary = sweep_with_reruns(tmp_path, reruns)
    seeds = summary.verdict.deciding.seeds_to_settle
    assert explain(summary).startswith("Inconclusive: t001 is the likeliest winner.")
    assert f"A predicted {seeds} seeds would settle it" in explain(summary)
    longer = sweep_with_reruns(tmp_path, reruns, f"budget: {{confirm_seeds: {seeds}}}", earlier=summary.trials)
    assert (longer.verdict.deciding.outcome, len(longer.trials) - len(summary.trials)) == (
        "confirmed",
        2 * (seeds - 3),
    )


@pytest.mark.parametrize(("scores", "words"), [((0.7, 0.71, 0.72), "mAP@0.5 -0.090"), ((0.8, None), "it diverged")])
def test_a_lucky_trial_loses_to_the_baseline_whatever_becomes_of_the_budget(tmp_path, scores, words):
    first = sweep_with_reruns(tmp_path, {64: scores}, "budget: {trials: 2}")
    for summary in (
        first,
        sweep_with_reruns(tmp_path, {}, "budget: {trials: 2, confirm_seeds: 0}", earlier=first.trials),
    ):
        assert (summary.ranking.best.id, summary.verdict.deciding.outcome) == ("t000", "refuted")
        assert explain(summary).startswith("The baseline wins over its best challenger, t001.")
        assert words in explain(summary)
        assert summary.payback_trainings is None
    untried = "not trained: (1 GPU, global batch 32, subdivisions 2)."
    assert any(note.endswith(untried) for note in caveats(first, None))


@pytest.mark.parametrize(("speed", "seeds", "is_doubted"), [(40, 0, True), (80, 0, False), (40, 3, False)])
def test_a_baseline_far_slower_than_its_profile_is_doubted_until_it_is_rerun(tmp_path, speed, seeds, is_doubted):
    plan = profiled_plan(plan_of(tmp_path, f"{SEARCH}\nbudget: {{trials: 2, confirm_seeds: {seeds}}}"), lambda _: 100)
    summary = swept(plan, lambda layout: speed if layout.global_batch == 16 else 100, lambda _: 0.8)
    assert any("and its profile at 100, so any saving" in note for note in caveats(summary, None)) == is_doubted


def test_the_search_goes_on_when_its_finalist_does_not_hold_up(tmp_path):
    summary = sweep_with_reruns(tmp_path, {64: (0.7, 0.71, 0.72)})
    assert (summary.ranking.best.id, summary.ranking.best.global_batch) == ("t008", 32)
    assert explain(summary).startswith("Confirmed")
    assert explain(summary).endswith("t001 did not hold up in its reruns.")
    assert sum(each.rerun_of == "t000" for each in summary.trials) == 3


@pytest.mark.parametrize(("scores", "words"), [((0.7, 0.71, 0.72), "did not hold up"), ((0.8, 0.81, 0.82), "may be")])
def test_a_confirmed_winner_outlasts_a_lucky_newcomer(tmp_path, scores, words):
    first = sweep_with_reruns(tmp_path, {}, searched=(0.8, 0.8, 0.5))
    later = sweep_with_reruns(tmp_path, {64: scores}, "budget: {trials: 9}", earlier=first.trials)
    assert (later.ranking.best, later.verdict.deciding.outcome) == (first.ranking.best, "confirmed")
    assert words in explain(later)


def test_a_baseline_that_diverged_on_a_fresh_seed_loses_to_a_finalist_that_never_did(tmp_path):
    summary = sweep_with_reruns(tmp_path, {16: (None, 0.8), 64: (0.72, 0.82)}, "budget: {trials: 2, confirm_seeds: 2}")
    assert (summary.ranking.best.id, summary.verdict.deciding.outcome) == ("t001", "inconclusive")
    assert "On 1 fresh seed the baseline diverged (t002)" in explain(summary)
    assert "its mean mAP@0.5 is 0.533, against 0.770 for t001" in explain(summary)


def test_a_baseline_that_diverged_still_beats_a_refuted_finalist_and_the_verdict_says_both(tmp_path):
    summary = sweep_with_reruns(tmp_path, {16: (None, 0.8, 0.801), 64: (0.7, 0.701, 0.702)}, "budget: {trials: 2}")
    assert (summary.ranking.best.id, summary.verdict.deciding.outcome) == ("t000", "refuted")
    assert "On 1 fresh seed the baseline diverged (t002)" in explain(summary)


@pytest.mark.parametrize(("score", "winner"), [(0.1, "t000"), (0.5, "t001")])
def test_a_baseline_whose_reruns_all_diverged_is_held_to_the_mean_of_its_four_runs(tmp_path, score, winner):
    summary = sweep_with_reruns(tmp_path, {16: (None,) * 3, 64: (score,) * 3}, "budget: {trials: 2}")
    assert (summary.ranking.best.id, summary.verdict.deciding.outcome) == (winner, "inconclusive")
    assert f"mAP@0.5 {score:.3f}, with no rerun of the baseline" in explain(summary)


def extended(tmp_path, budgets, map50, batches="[16, 32, 64]"):
    """Returns the sweep's summary after running it to each of these values of budget.trials."""

    def speed(layout):
        return 100 * layout.global_batch / 16

    trials, search = (), f"search: {{gpus: [1], global_batch: {batches}, subdivisions: [2], {RATES_ONLY}}}"
    for count in budgets:
        plan = profiled_plan(plan_of(tmp_path, f"{search}\nbudget: {{trials: {count}, confirm_seeds: 3}}"), speed)
        trials = (summary := swept(plan, speed, map50, trials)).trials
        yield summary


@pytest.mark.parametrize("lucky_baseline", [0.4, 0.5])
def test_better_trials_of_an_extended_sweep_are_rerun_and_change_its_verdict(tmp_path, lucky_baseline):
    def map50(trial):
        original = trial.rerun_of or trial.id
        if original == "t000":
            return 0.39 + trial.seed / 1000 if trial.rerun_of else lucky_baseline
        return (0.296 if int(original[1:]) < 3 else 0.41) + trial.seed / 1000

    short, long = extended(tmp_path, (3, 7), map50)
    assert (short.ranking.best.id, short.verdict.deciding.outcome) == ("t000", "refuted")
    assert (long.ranking.best.map50, long.verdict.deciding.outcome) == (0.41, "confirmed")


def test_an_extension_gets_finalists_of_its_own_after_three_have_failed(tmp_path):
    sound_from = [1000]

    def map50(trial):
        original = int((trial.rerun_of or trial.id)[1:])
        lucky = trial.rerun_of and 0 < original < sound_from[0]
        return (0.6 if lucky else 0.8 + original / 10_000) + trial.seed / 1000

    sweeps = extended(tmp_path, (3, 4, 5, 6, 7, 8), map50, "[16, 32, 64, 128, 256]")
    closed = next(each for each in sweeps if len(each.verdict.comparisons) == 3)
    assert closed.ranking.best.id == "t000"
    sound_from[0] = len(closed.trials)
    later = next(sweeps)
    assert (later.ranking.best.number, later.verdict.deciding.outcome) == (sound_from[0], "confirmed")


def test_each_rerun_has_its_own_predicted_time_wherever_that_is_shown(tmp_path):
    folder = judged_sweep(tmp_path, lambda original, seed: {"images_per_s": original.images_per_s / (1 + seed)})
    write_report(folder)
    result, rows = result_of(folder), list(csv.DictReader((folder / "trials.csv").read_text().splitlines()))
    for each, row in zip(result["trials"], rows, strict=True):
        runs = [rerun for rerun in result["trials"] if rerun["rerun_of"] == each["id"]] or [each]
        expected = pytest.approx(geometric_mean(12800 / run["images_per_s"] + 6 for run in runs))
        assert (each["predicted_time_s"], float(row["predicted_time_s"])) == (expected, expected)
    assert len({each["predicted_time_s"] for each in result["trials"] if each["rerun_of"] == "t002"}) == 3


def test_a_baseline_without_a_rival_is_not_recommended(tmp_path):
    plan = plan_of(tmp_path, "")
    assert explain(SweepSummary.of(plan, [trial("t000", 0.8, role="baseline")])).endswith(
        "nothing was compared with it."
    )


def test_a_winning_baseline_is_rerun_against_its_most_accurate_challenger(tmp_path):
    summary = sweep_with_reruns(tmp_path, {32: (0.76, 0.761, 0.762)}, searched=(0.8, 0.76, 0.5))
    deciding = summary.verdict.deciding
    assert (summary.ranking.best.id, deciding.finalist.global_batch, deciding.outcome) == ("t000", 32, "refuted")


def test_for_the_best_map_the_difference_itself_must_be_confirmed(tmp_path):
    for scores, outcome in (((0.8, 0.803, 0.806), "inconclusive"), ((0.82, 0.821, 0.822), "confirmed")):
        summary = sweep_with_reruns(tmp_path, {32: scores}, "goal: {optimize: map}", searched=(0.8, 0.85, 0.7))
        assert (summary.ranking.best.global_batch, summary.verdict.deciding.outcome) == (32, outcome)


@pytest.mark.parametrize(("seeds", "status"), [(0, None), (1, "inconclusive")])
def test_without_two_seeds_nothing_is_confirmed(tmp_path, seeds, status):
    summary = sweep_with_reruns(tmp_path, {}, f"budget: {{confirm_seeds: {seeds}}}")
    verdict = summary.figures()["verdict"] or {}
    assert (verdict.get("status"), verdict.get("speedup_interval")) == (status, None)
    assert any(note.startswith("Nothing was confirmed") for note in caveats(summary, None)) == (not seeds)


def test_the_sweep_says_what_it_cost_and_when_that_is_repaid(tmp_path):
    summary = sweep_with_reruns(tmp_path, {}, "goal: {optimize: cost, price_per_gpu_hour: 36}")
    spent = summary.figures()["spent"]
    # The baseline takes 128 s and the winner 32 s. Each runs four times, and a training saves 96 s.
    assert [spent["gpu_hours"], spent["cost"]] == pytest.approx([640 / 3600, 6.4], rel=0.001)
    assert (spent["trainings"], spent["payback_trainings"]) == (pytest.approx(5, rel=0.001), 7)
    assert cost_line(summary).endswith(
        "a price of 6.40. That is a predicted 5 trainings of the baseline. "
        "The winner repays that cost in a predicted 7 trainings."
    )


def test_the_payback_comes_from_the_reruns_alone(tmp_path):
    summary = sweep_with_reruns(tmp_path, {})

    def payback(speeds):
        trials = [replace(each, images_per_s=speeds(each) or each.images_per_s) for each in summary.trials]
        anew = SweepSummary.of(summary.plan, trials)
        return replace(anew, cost=Projection(1000, 1, None, None)).payback_trainings

    assert payback(lambda each: None) == payback(lambda each: 10 * (each.id == "t000")) == 11
    assert payback(lambda each: each.rerun_of == "t001" and (50, 200, 800)[each.seed - 1]) is None


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 9)), max_size=12, unique=True))
def test_the_front_holds_those_that_nothing_beats_in_both(points):
    trials = [trial(str(point), point[1] / 10, layout=(1, point[0], 1)) for point in points]
    projections = {each.id: Projection(1, 1, each.global_batch, None) for each in trials}
    unbeaten = [p for p in points if not any(q != p and q[0] <= p[0] and q[1] >= p[1] for q in points)]
    lucky = [replace(each, role="confirm", map50=1) for each in trials]
    assert [each.id for each in front([*trials, *lucky], projections, "energy", Metric())] == list(
        map(str, sorted(unbeaten))
    )
    assert front(trials, projections, "cost", Metric()) == []


def test_reruns_have_the_machine_to_themselves_and_alone_score_the_test_split(sweep_of, tmp_path):
    sweep = sweep_of("search: {gpus: [1], global_batch: [32]}\nbudget: {trials: 2}")
    controller = sweep.controller
    for each in list(iter(controller.start_next, None)):
        assert (controller.spec_of(each).score_test, controller.spec_of(each).gradient_noise) == (
            False,
            each.id == "t000",
        )
        finish(controller, each, 0.8, each.global_batch)
    while rerun := controller.start_next():
        assert (controller.start_next(), controller.spec_of(rerun).score_test) == (None, True)
        test = Score(0.7 + rerun.global_batch / 1600, 0.4, ())
        for report in (progress(12800, rerun.global_batch), evaluated(12800, 0.8), Finished(b"", test=test)):
            controller.receive(rerun.id, report)
        assert result_of(tmp_path)["verdict"] is None
    sweep.results.conclude()
    result = result_of(tmp_path)
    assert (result["best"], result["verdict"]["test_map50_delta"]) == ("t001", pytest.approx(0.01))
    assert (tmp_path / "best.weights").read_text() == "t001"
