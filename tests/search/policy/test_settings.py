"""The search over optimizers and lengths, on a formula with the shape of the results on HIT-UAV."""

import math
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from search._core.config import Goal, Length
from search._driver.queue import TrialQueue
from search._plan.build import make_plan
from search._policy.lengths import length_factors
from search._policy.ranking import Workload, project
from search._report.caveats import caveats
from search._report.handover import Handover
from search._report.summary_text import explain
from tests.search.builders import plan_of, state_of, trial
from tests.search.simulated import AMPLE, profiled_plan, swept, usual_speed
from tests.support import demo_text
from trainers._api.messages import Layout
from trainers._api.settings import Settings
from trainers._io.errors import InputError

CFG = demo_text(batch=64, subdivisions=1, max_batches=2400, burn_in=400, steps="1920,2160")
_BY_BATCH = {
    "recipe": {64: 0.625, 128: 0.625, 256: 0.62, 512: 0.54, 1024: 0.4},
    "muon": {64: 0.69, 128: 0.69, 256: 0.69, 512: 0.665, 1024: 0.62},
}


def map50(each):
    if each.global_batch > 128 and not each.head_prior:
        return None
    score = _BY_BATCH[each.optimizer][each.global_batch] + 0.06 * math.log2(each.length_factor)
    return score - 0.01 * abs(math.log2(each.lr_factor)) + 0.001 * (each.seed % 2)


def plan_for(tmp_path, text="", gpus=8):
    return plan_of(tmp_path, text, cfg=CFG, gpus=gpus)


def sweep(tmp_path, text="", score=map50, **more):
    text += "" if "budget" in text else f"\nbudget: {{{AMPLE}, confirm_seeds: 3}}"
    return swept(profiled_plan(plan_for(tmp_path, text, **more), usual_speed), usual_speed, score)


def point(each):
    return each.gpus, each.global_batch, each.optimizer, each.length_factor


def test_by_default_muon_wins_on_all_gpus_and_the_best_sgd_trial_is_confirmed_for_darknet(tmp_path):
    summary = sweep(tmp_path)
    assert {layout.global_batch for layout in summary.plan.space.layouts} == {64, 128, 256, 512, 1024}
    assert point(summary.ranking.best) == (8, 256, "muon", 0.71), "batch 512 at that length has little margin"
    assert point(summary.portable) == (8, 256, "recipe", 1)
    assert (summary.verdict.deciding.outcome, summary.portable_verdict.deciding.outcome) == ("confirmed", "confirmed")
    assert len([each for each in summary.trials if each.role == "confirm"]) == 9, "the baseline's reruns serve both"
    assert not summary.has_reruns_due
    assert [each.settings for each in summary.trials[:2]] == [Settings(), Settings()]


def test_the_gains_name_their_trials_and_multiply_to_the_whole(tmp_path):
    summary = sweep(tmp_path, "budget: {trials: 20, confirm_seeds: 3}")
    layout, optimizer, length = summary.gains
    assert (layout.trial, length.trial) == (summary.portable, summary.ranking.best)
    assert point(optimizer.trial) == (8, 1024, "muon", 1)
    times = [summary.ranking.projections[each.id].time for each in (summary.trials[0], summary.ranking.best)]
    assert layout.value * optimizer.value * length.value == pytest.approx(times[0] / times[1])
    assert min(each.value for each in summary.gains) > 1


def test_an_optimizer_that_only_trained_shorter_gets_the_credit_for_that(tmp_path):
    summary = sweep(tmp_path, score=lambda each: map50(each) + 0.02 * (each.optimizer == "muon"), gpus=1)
    _, optimizer, length = summary.gains
    assert (optimizer.trial, optimizer.value > 1.5, length.value) == (summary.ranking.best, True, 1)


def test_for_the_best_map_the_gains_are_differences_and_no_length_is_cut(tmp_path):
    summary = sweep(tmp_path, "goal: {optimize: map}")
    assert {each.length_factor for each in summary.trials} == {1}
    assert [each.value for each in summary.gains] == pytest.approx([0, 0.065, 0])


def test_on_one_gpu_the_gain_is_a_shorter_training(tmp_path):
    best = sweep(tmp_path, gpus=1).ranking.best
    assert (best.optimizer, best.length_factor) == ("muon", 0.5)


def test_a_recipe_that_is_far_too_long_is_cut_and_keeps_its_optimizer(tmp_path):
    summary = sweep(tmp_path, "search: {global_batch: 64, subdivisions: 1}", lambda each: 0.8, gpus=1)
    assert (point(summary.ranking.best), summary.portable) == ((1, 64, "recipe", 0.25), summary.ranking.best)


def test_a_longer_training_rescues_a_large_batch(tmp_path):
    text = "search: {gpus: 8, global_batch: 512, optimizer: sgd, length: {low: 1, high: 4}}"
    assert point(sweep(tmp_path, text).ranking.best) == (8, 512, "recipe", 2.8)


def test_equal_ends_fix_the_length_of_all_but_the_controls(tmp_path):
    summary = sweep(tmp_path, "search: {length: {low: 0.5, high: 0.5}}")
    assert [{t.length_factor for t in summary.trials if t.role == role} for role in ("linear", "search")] == [
        {1},
        {0.5},
    ]
    assert point(summary.ranking.best) == (8, 256, "muon", 0.5)
    spec = summary.plan.spec(summary.ranking.best)
    assert (spec.schedule.images, spec.schedule.warmup, spec.evaluate_at) == (76_800, 3072, (19_200, 38_400, 57_600))
    rates = [spec.schedule.learning_rate(spec.learning_rate, images) for images in (1536, 19_200, 57_600, 76_800)]
    assert rates == pytest.approx([0.008, 0.012, 0.004, 0]), "Muon warms up and decays linearly"
    sgd = summary.plan.schedule_for(spec.layout, Settings(length_factor=0.5))
    assert sgd.milestones == (61_440, 69_120)


def test_where_muon_was_only_lucky_the_portable_trial_still_wins(tmp_path):
    summary = sweep(tmp_path, score=lambda each: 0.3 if each.optimizer == "muon" and each.seed else map50(each))
    assert (point(summary.ranking.best), summary.verdict.deciding.outcome) == ((8, 256, "recipe", 1), "confirmed")


def test_a_confirmed_portable_trial_does_not_displace_a_likely_winner_that_is_faster(tmp_path):
    summary = sweep(
        tmp_path, score=lambda t: map50(t) + 0.02 * (t.seed - 2) if t.optimizer == "muon" and t.seed else map50(t)
    )
    assert (summary.ranking.best.optimizer, summary.verdict.deciding.outcome) == ("muon", "inconclusive")
    assert summary.portable_verdict.deciding.outcome == "confirmed"


def test_a_portable_trial_that_fails_its_reruns_is_not_handed_over(tmp_path):
    summary = sweep(tmp_path, score=lambda t: 0.3 if t.is_portable and t.seed and t.gpus > 1 else map50(t))
    assert (summary.ranking.best.optimizer, summary.portable.role) == ("muon", "baseline")


def test_a_stated_budget_is_spent_without_repeating_a_trial(tmp_path):
    trials = sweep(tmp_path, "budget: {trials: 40, confirm_seeds: 0}").trials
    assert len({(each.layout, each.settings, each.lr_factor) for each in trials}) == 40


def test_timings_are_pooled_within_an_optimizer_and_scaled_by_the_length():
    evaluations = [{"eval_s": 1}]
    trials = [
        trial("a", 0.8, 100, evaluations=evaluations),
        trial("b", 0.8, 300, evaluations=evaluations, length_factor=0.5),
        trial("c", 0.8, 50, evaluations=evaluations, optimizer="muon"),
    ]
    times = {name: each.time for name, each in project(trials, Workload(10_000, 10), Goal()).items()}
    assert times == {"a": 60, "b": 30, "c": 210}


@pytest.mark.parametrize("budget", ["images: 64000", "time: 2m"])
def test_no_shorter_training_is_tried_against_a_shortened_baseline(tmp_path, budget):
    assert profiled_plan(plan_for(tmp_path, f"budget: {{{budget}}}"), usual_speed).space.lengths == (1,)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("search: {length: {low: 0.5}}\nbudget: {images: 64000}", "Remove either search.length or budget.images"),
        ("search: {length: 0.5}", r"Write \{low: 0.25, high: 1\}"),
        ("search: {length: {lo: 0.5}}", "The keys here are: low, high"),
        ("search: {length: {low: 2}}", "low 2 above high 1"),
        ("search: {optimizer: [muon, lion]}", "'adamw' or 'muon', not 'lion'"),
        ("search: {optimizer: []}", "at least one"),
    ],
)
def test_a_wrong_optimizer_or_length_is_explained(tmp_path, text, words):
    with pytest.raises(InputError, match=words):
        plan_for(tmp_path, text)


def test_an_optimizer_that_the_trainer_lacks_is_refused_and_left_out_of_the_default(tmp_path):
    def planned(text):
        plan = plan_for(tmp_path, text)
        return make_plan(replace(plan.inputs, trainer=replace(plan.trainer, other_optimizers=())), plan.hardware)

    assert planned("").space.optimizers == planned("search: {optimizer: SGD}").space.optimizers == ("recipe",)
    with pytest.raises(InputError, match="only with the recipe's optimizer, sgd, and not with muon"):
        planned("search: {optimizer: [recipe, muon]}")


def test_a_sweep_of_the_first_release_keeps_its_search_over_any_number_of_runs(tmp_path):
    plan = plan_for(tmp_path)
    state = state_of(plan)
    assert make_plan(plan.inputs, plan.hardware, state).space == plan.space
    del state["recipe_only"]
    for _ in range(2):
        state = state_of(resumed := make_plan(plan.inputs, plan.hardware, state))
        assert (resumed.space.optimizers, resumed.space.lengths, resumed.space.start) == (("recipe",), (1,), None)
        assert max(resumed.space.layouts) == Layout(8, 512, 2)


@given(st.lists(st.floats(0.001, 1000), min_size=2, max_size=2).map(sorted))
def test_the_lengths_fall_from_one_end_to_the_other_in_small_steps(ends):
    lengths = length_factors(Length(low=ends[0], high=ends[1]))
    assert [lengths[-1], lengths[0]] == ends
    assert all(1 < longer / shorter < 1.8 for longer, shorter in pairwise(lengths))
    assert (1 in lengths) == (ends[0] <= 1 <= ends[1])


@pytest.mark.parametrize(("loss", "length"), [(0, 0.5), (0.004, 1)])
def test_an_unconfirmed_shorter_training_needs_a_margin(tmp_path, loss, length):
    def score(each):
        return 0.8 + (each.seed and 0.01 * (each.seed - 2) - loss * (each.length_factor < 1))

    text = "search: {global_batch: 64, subdivisions: 1, optimizer: recipe, length: {low: 0.5, high: 0.5}}"
    summary = sweep(tmp_path, text, score, gpus=1)
    assert (summary.ranking.best.length_factor, "may be luck" in explain(summary)) == (length, length == 1)


def test_a_batch_that_is_far_off_with_a_sound_start_gets_one_try(tmp_path):
    tries = [each.global_batch for each in sweep(tmp_path).trials if each.role == "search" and each.is_portable]
    assert (tries.count(1024), tries.count(512)) == (1, 2)


@pytest.mark.parametrize(
    ("text", "trials", "is_spent"),
    [("", 24, False), ("search: {optimizer: muon}", 16, False), ("budget: {trials: 16}", 16, True)],
)
def test_several_optimizers_raise_only_the_default_limit_on_trials(tmp_path, text, trials, is_spent):
    budget = plan_for(tmp_path, text).sweep.budget
    assert (budget.trials, budget.is_thorough) == (trials, is_spent)


def queue_after(plan, trials):
    return TrialQueue(plan, SimpleNamespace(trials=trials, state={}, trial=None))


def test_idle_gpus_do_not_spend_a_stated_budget_while_the_wide_trials_wait(tmp_path):
    running = []
    queue = queue_after(profiled_plan(plan_for(tmp_path, "budget: {trials: 8}"), usual_speed), running)
    while started := queue.take(running):
        running.append(started)
    assert [each.role for each in running] == ["baseline"]


def test_lucky_short_trials_leave_the_last_place_to_one_of_full_length(tmp_path):
    def score(each):
        return 0.7 if each.seed and each.length_factor < 1 else 0.8 + 0.001 * each.length_factor

    summary = sweep(tmp_path, "search: {gpus: 8, global_batch: 512, subdivisions: 1, optimizer: recipe}", score)
    assert (point(summary.ranking.best), len(summary.verdict.comparisons)) == ((8, 512, "recipe", 1), 3)


def test_an_optimizer_that_trails_the_recipes_waits_for_it(tmp_path):
    def score(each):
        return 0.8 - 0.02 * math.log2(each.global_batch / 64) - 0.05 * (each.optimizer == "muon")

    summary = sweep(tmp_path, score=score)
    assert [each.optimizer for each in summary.trials[2:12]].count("muon") == 2, "at half the length, and at the whole"


def test_a_search_that_the_default_limit_ends_says_so(tmp_path):
    summary = sweep(
        tmp_path, f"budget: {{{AMPLE}, confirm_seeds: 0}}", lambda each: 0.8 if each.role == "baseline" else 0.785
    )
    queue = queue_after(summary.plan, list(summary.trials))
    assert queue.empty
    assert caveats(summary, queue.cut_short)[0].startswith("Only 24 trials ran: that is the default limit")


def test_no_gain_is_credited_to_a_length_at_which_all_trials_ran(tmp_path):
    summary = sweep(tmp_path, "search: {length: {low: 1.5, high: 2}}")
    assert (summary.ranking.best.gpus, summary.gains) == (8, None)


def test_a_failed_baseline_is_replaced_by_a_trial_with_its_optimizer_and_length(tmp_path):
    summary = sweep(tmp_path, score=lambda each: None if each.role == "baseline" else map50(each))
    assert point(summary.ranking.reference)[2:] == ("recipe", 1)
    assert (summary.ranking.best.optimizer, summary.portable.global_batch) == ("muon", 256)


def test_a_whole_training_gets_the_warm_up_that_a_shortened_trial_had_no_room_for(tmp_path):
    summary = sweep(tmp_path, "budget: {images: 25600}\nsearch: {optimizer: recipe}")
    best = summary.ranking.best
    handed = Handover(best, best, None).config(summary.plan)
    assert (best.global_batch, best.warmup_updates, handed.settings.warmup_updates) == (256, 25, 150)
