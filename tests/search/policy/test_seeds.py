"""The default verdict, which adds seeds until it is decided, and how often it is wrong."""

from dataclasses import replace
from statistics import fmean

import pytest

from search._report.summary_text import explain
from tests.search.builders import plan_of
from tests.search.simulated import AMPLE, RATES_ONLY, RIVALS, profiled_plan, swept, verdict_rates

SWEEPS = 300
ONE_RIVAL = f"search: {{gpus: 1, {RIVALS['one rival']}}}"
TWO_RIVALS = f"search: {{gpus: 1, global_batch: [32, 64], subdivisions: 2, {RATES_ONLY}}}"


@pytest.mark.parametrize(
    ("gain", "delta", "deviation", "recommended", "confirmed"),
    [
        pytest.param(1.5, -0.02, 0.01, (0, 0.05), (0, 0.05), id="worse"),
        pytest.param(1.5, -0.02, 0.02, (0, 0.05), (0, 0.05), id="worse and noisy"),
        pytest.param(1.5, -0.01, 0.01, (0, 0.3), (0, 0.05), id="at the limit"),
        pytest.param(1.5, 0, 0.01, (0.8, 1), (0, 1), id="equal"),
        pytest.param(1.5, 0.02, 0.01, (0.95, 1), (0.8, 1), id="better"),
        pytest.param(1, 0.02, 0.01, (0, 1), (0, 0.05), id="no faster"),
    ],
)
def test_how_often_a_rival_is_recommended_and_confirmed(tmp_path, gain, delta, deviation, recommended, confirmed):
    rates = verdict_rates(tmp_path, "one rival", gain, delta, deviation, SWEEPS)
    assert (recommended[0] <= rates[0] <= recommended[1], confirmed[0] <= rates[1] <= confirmed[1]) == (True, True), (
        rates
    )


def sweep(tmp_path, scores, search=ONE_RIVAL, speeds=None):
    """`scores` has each batch's mAP by seed, starting with the search's. Speed is by default the batch size."""

    def speed(layout):
        return (speeds or {}).get(layout.global_batch, layout.global_batch)

    def map50(trial):
        return (scores.get(trial.global_batch, (0.8, 0.801, 0.799)) * 9)[trial.seed]

    return swept(profiled_plan(plan_of(tmp_path, f"{search}\nbudget: {{{AMPLE}}}"), speed), speed, map50)


def reruns_of(summary):
    return [(each.global_batch, each.seed) for each in summary.trials if each.rerun_of]


def test_a_clear_winner_takes_three_seeds_and_the_baselines_first_run_counts(tmp_path):
    summary = sweep(tmp_path, {16: (0.803, 0.8, 0.8), 32: (0.9, 0.82, 0.821, 0.822)})
    assert reruns_of(summary) == [(32, 1), (32, 2), (16, 1), (16, 2), (32, 3)]
    verdict = summary.figures()["verdict"]
    assert (verdict["status"], verdict["metric"]) == ("confirmed", "map50")
    assert verdict["metric_delta"] == verdict["map50_delta"] == pytest.approx(0.02)


@pytest.mark.parametrize(("spread", "seeds", "outcome"), [(0.004, 5, "confirmed"), (0.015, 8, "inconclusive")])
def test_seeds_are_added_by_looks_until_it_is_decided(tmp_path, spread, seeds, outcome):
    summary = sweep(tmp_path, {32: (0.8, 0.8 + spread, 0.8 - spread)})
    assert (summary.verdict.deciding.seeds, summary.verdict.deciding.outcome) == (seeds, outcome)
    assert (summary.ranking.best.global_batch, summary.has_reruns_due) == (32, False)


def test_a_finalist_that_is_probably_worse_gets_no_more_seeds(tmp_path):
    summary = sweep(tmp_path, {32: (0.8, 0.76, 0.77, 0.785)})
    deciding = summary.verdict.deciding
    assert (deciding.seeds, deciding.outcome, summary.ranking.best.role) == (3, "inconclusive", "baseline")


def test_a_mean_that_barely_meets_the_limit_is_not_recommended(tmp_path):
    summary = sweep(tmp_path, {32: (0.792, 0.812, 0.772)})
    assert summary.ranking.best.role == "baseline"
    assert "met the goal, but so narrowly that it may be luck" in explain(summary)


@pytest.mark.parametrize(("score", "speed", "is_rerun"), [(0.77, 32, True), (0.7, 32, False), (0.8, 16.2, False)])
def test_nothing_is_rerun_that_is_out_of_reach(tmp_path, score, speed, is_rerun):
    search = f"{ONE_RIVAL[:-1].replace('{low: 1}', '{low: 1, high: 2}')}}}" if speed < 17 else ONE_RIVAL
    assert bool(reruns_of(sweep(tmp_path, {32: (score,)}, search, {32: speed}))) == is_rerun


def test_a_finalist_with_a_margin_goes_before_one_that_is_a_little_cheaper(tmp_path):
    scores = {32: (0.83, 0.831), 64: (0.791,)}
    plan_text = TWO_RIVALS.replace("subdivisions: 2", "subdivisions: 2, lr_factor: {low: 1, high: 1}")
    first = sweep(tmp_path, scores | {64: (0.7,)}, plan_text, {32: 60})
    searched = [replace(t, map50=0.791) if t.global_batch == 64 else t for t in first.trials if not t.rerun_of]
    assert first.plan.confirmation(searched)[0].best.global_batch == 64
    assert [each.global_batch for each, _ in first.plan.next_reruns(searched)] == [32]


def test_no_interval_reaches_beyond_what_map_can_be(tmp_path):
    summary = sweep(tmp_path, {16: (0.9, 0.1, 0.95), 32: (0.95, 0.1, 0.99)})
    first_look = summary.plan.confirmation(summary.trials[:7])[1].verdict().deciding
    assert first_look.metric_delta.interval() == pytest.approx((-0.65, 0.35))


def test_the_search_is_held_to_the_mean_of_the_baselines_runs(tmp_path):
    summary = sweep(tmp_path, {16: (0.83, 0.8, 0.8), 32: (0.9, 0.901)})
    assert summary.ranking.needed() == pytest.approx(
        fmean(t.map50 for t in summary.trials if t.global_batch == 16) - 0.01
    )
