"""The speed and memory models, the choice of profiles, and the shortlist."""

import math
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from search._core.trial import ALL_REDUCE_FAILED
from search._plan.build import make_plan
from search._policy.perf_model import Extended, Profile
from search._policy.shortlist import shortlist
from search._report.caveats import profile_caveats
from search._report.summary_text import explain
from tests.search.builders import plan_of, state_of, trial
from tests.search.simulated import profiled_plan, swept, usual_speed
from trainers._api.messages import Layout

WIDE = "search: {gpus: [1, 2, 4], global_batch: [16, 32, 64, 128, 256], subdivisions: [1, 2, 4]}"
MILLISECONDS = st.floats(0.01, 20)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return plan_of(tmp_path_factory.mktemp("wide"), WIDE)


@settings(max_examples=25)
@given(MILLISECONDS, MILLISECONDS, MILLISECONDS, MILLISECONDS)
def test_a_few_profiles_predict_every_layout(wide, update, each_pass, each_image, link):
    def speed(x):
        own = update + x.subdivisions * (each_pass + each_image * x.micro_batch)
        return 1000 * x.global_batch / (own + link * (x.gpus - 1))

    def memory(layout):
        return 500 + 30 * layout.micro_batch

    perf_model = profiled_plan(wide, speed, memory, everywhere=True).perf_model
    assert len(perf_model.profiles) < len(wide.layouts) / 2
    for layout in wide.layouts:
        assert perf_model.images_per_s(layout) == pytest.approx(speed(layout), rel=0.1)
        assert perf_model.peak_memory_mib(layout) == pytest.approx(memory(layout), rel=0.1)


@pytest.mark.parametrize(("optimize", "gpus"), [("time", 4), ("gpu_hours", 1), ("energy", 1), ("cost", 1)])
def test_each_batch_keeps_its_cheapest_layout_and_that_was_measured(tmp_path, optimize, gpus):
    plan = profiled_plan(
        plan_of(tmp_path, f"{WIDE}\ngoal: {{optimize: {optimize}, price_per_gpu_hour: 1}}"), usual_speed
    )
    shortlist = plan.shortlist()
    assert {Layout(gpus, batch, 1) for batch in (16, 32, 64)} < set(shortlist)
    assert shortlist[-1] == plan.baseline.layout
    assert set(shortlist) <= set(plan.perf_model.measured)
    assert len(shortlist) < len(plan.perf_model.profiles) < 12


def test_a_tiny_micro_batch_does_not_stand_for_its_batch_alone(wide):
    assert {x.micro_batch for x in profiled_plan(wide, usual_speed).shortlist() if x.global_batch == 16} == {4, 8}


def test_a_larger_batch_that_is_no_faster_is_not_trained(tmp_path):
    plan = profiled_plan(plan_of(tmp_path, WIDE, gpus=1), lambda layout: 100 * min(32, layout.micro_batch))
    assert plan.shortlist() == [Layout(1, 32, 1), Layout(1, 16, 1), Layout(1, 16, 2)]


@pytest.mark.parametrize(("each_image", "largest"), [(30, 256), (36, 128), (45, 128), (100, 64)])
def test_no_layout_above_nine_tenths_of_the_gpus_memory_is_trained(tmp_path, each_image, largest):
    plan = plan_of(tmp_path, WIDE, gpus=1)
    plan = profiled_plan(
        plan, lambda layout: layout.micro_batch**0.5, lambda layout: 500 + each_image * layout.micro_batch
    )
    assert plan.perf_model.largest_micro_batch == max(layout.micro_batch for layout in plan.shortlist()) == largest
    assert [f"from {2 * largest} up" in note for note in profile_caveats(plan)] == [True] * (largest < 256)


def test_a_trial_that_runs_out_of_memory_rules_out_every_micro_batch_as_large(wide):
    plan, full = profiled_plan(wide, usual_speed), trial("t002", layout=(4, 128, 1), status="oom")
    assert max(layout.micro_batch for layout in plan.shortlist([full])) == 16
    too_large = replace(full, status="finished", peak_memory_mib=9100, card_memory_mib=10_000)
    assert plan.shortlist([too_large]) == plan.shortlist([full])
    assert plan.shortlist([trial("t001", 0.8, layout=(4, 256, 1)), full]) == plan.shortlist(), "a neighbour held it"


def profiled(plan, outcome):
    """Returns the plan after profiling. `outcome` gives a profile's fields from its layout and attempt number."""
    takes = Counter()
    while layout := plan.next_to_profile(plan.perf_model):
        takes[layout] += 1
        fields = {"images_per_s": usual_speed(layout)} | outcome(layout, takes[layout])
        plan = replace(plan, perf_model=plan.perf_model.with_profile(Profile(**vars(layout), **fields, wall_s=1)))
    return plan


def failure(reason, status="failed"):
    return {"status": status, "reason": reason, "images_per_s": None}


def test_two_crashes_end_the_profiling_if_nothing_works(wide):
    plan = profiled(wide, lambda *_: failure("KeyError"))
    assert len(plan.perf_model.profiles) == 2
    assert "These profiles crashed" in profile_caveats(plan)[0]


@pytest.mark.parametrize(
    ("fault", "most"),
    [(failure(f"{ALL_REDUCE_FAILED}: no answer"), 1), (failure("NCCL error"), 2)],
    ids=["join", "later"],
)
@pytest.mark.parametrize(("broken", "winner"), [(4, 2), (2, 4)])
def test_a_gpu_count_that_fails_is_dropped_and_the_others_are_searched(wide, fault, most, broken, winner):
    plan = profiled(wide, lambda layout, _: fault if layout.gpus == broken else {})
    assert sum(each.gpus == broken for each in plan.perf_model.profiles) == most
    assert plan.perf_model.images_per_s(Layout(broken, 256, 1)) is None
    summary = swept(plan, usual_speed, lambda trial: 0.8 + trial.seed / 1000)
    assert broken not in {each.gpus for each in summary.trials}
    assert summary.ranking.best.gpus == winner
    assert f"Nothing could be trained on {broken} GPUs" in explain(summary)
    assert f"{fault['reason']}. Run again with NCCL_P2P_DISABLE=1" in explain(summary)


def test_a_gpu_count_whose_all_reduce_fails_after_its_profile_is_dropped_too(wide):
    plan = profiled_plan(wide, usual_speed)
    failed = trial("t001", layout=(4, 64, 2), status="failed", reason=f"{ALL_REDUCE_FAILED}: no answer")
    assert (plan.shortlist()[0].gpus, plan.shortlist([failed])[0].gpus) == (4, 2)
    assert plan.shortlist([failed, trial("t002", 0.8, layout=(4, 64, 1))])[0].gpus == 4


@pytest.mark.parametrize("spoiled", [{"images_per_s": 10}, failure("CUDA out of memory", "oom")], ids=["slow", "oom"])
def test_a_profile_beside_another_process_is_taken_again_before_it_excludes_its_layout(wide, spoiled):
    calm = profiled(wide, lambda *_: {})
    fastest = calm.shortlist()[0]
    plan = profiled(wide, lambda x, take: spoiled | {"busy_neighbour": True} if (x, take) == (fastest, 1) else {})
    assert (plan.shortlist()[0], profile_caveats(plan)) == (fastest, [])
    assert (plan.perf_model.measured[fastest].takes, plan.perf_model.measured[fastest].wall_s) == (2, 2)


@pytest.mark.parametrize("busy", [False, True], ids=["alone", "beside a process"])
@pytest.mark.parametrize("status", ["oom", "failed"])
def test_a_layout_that_has_trained_keeps_its_profile_if_the_repeat_gives_no_speed(wide, status, busy):
    calm = profiled(wide, lambda *_: {})
    repeated = (wide.baseline.layout, calm.shortlist()[0])
    takes = {1: {"busy_neighbour": True}, 2: failure("CUDA error", status) | {"busy_neighbour": busy}}
    plan = profiled(wide, lambda layout, take: takes[take] if layout in repeated else {})
    for layout in repeated:
        kept = plan.perf_model.measured[layout]
        assert (kept.images_per_s, kept.takes, plan.perf_model.fits(layout)) == (usual_speed(layout), 2, True)
    assert plan.shortlist()[0] == calm.shortlist()[0]


def test_a_gpu_count_whose_memory_another_process_held_is_profiled_again_by_the_next_run(wide):
    full = {"status": "oom", "reason": "CUDA out of memory", "images_per_s": None, "busy_neighbour": True}
    plan = profiled(wide, lambda layout, _: full if layout.gpus == 4 else {})
    assert "NCCL" not in explain(swept(plan, usual_speed, lambda _: 0.8))
    assert plan.shortlist()[0].gpus == 2
    state = state_of(plan) | {"profiles": list(map(vars, plan.perf_model.profiles))}
    assert profiled(make_plan(plan.inputs, plan.hardware, state), lambda *_: {}).shortlist()[0].gpus == 4


def test_a_layout_that_was_never_profiled_alone_still_gets_its_trial(wide):
    fastest = profiled(wide, lambda *_: {}).shortlist()[0]
    plan = profiled(wide, lambda x, _: {"images_per_s": 10, "busy_neighbour": True} if x == fastest else {})
    assert plan.shortlist()[0] == fastest
    assert profile_caveats(plan)[0].endswith("passed over: (4 GPUs, global batch 256, subdivisions 1).")


@pytest.mark.parametrize(
    ("megabytes", "gigabytes_per_s", "subdivisions", "exposed_s"),
    [
        pytest.param(80, 10, 1, 2 * 7 / 8 * 0.008 + 5 * 14e-5 - 0.005, id="half a pass hides a part"),
        pytest.param(80, 10, 4, 2 * 7 / 8 * 0.008 + 5 * 14e-5 - 0.00125, id="only the last pass hides"),
        pytest.param(80, 100, 1, 2 * 7 / 8 * 0.0008 / 32 + 2 * 14e-5, id="nothing hides the first layers"),
        pytest.param(1, 10, 1, 2 * 7 / 8 * 0.0001 + 14e-5, id="a small network has one bucket"),
    ],
)
def test_absent_gpus_pay_for_the_exposed_all_reduce_and_present_ones_keep_their_measurements(
    megabytes, gigabytes_per_s, subdivisions, exposed_s
):
    one = Profile(gpus=1, global_batch=32, subdivisions=subdivisions, images_per_s=3200)
    perf_model = Extended([one], gradient_bytes=megabytes * 10**6, bytes_per_s=gigabytes_per_s * 1e9)
    assert perf_model.images_per_s(one.layout) == 3200
    assert math.isclose(perf_model.images_per_s(Layout(8, 256, subdivisions)), 256 / (0.01 + exposed_s))


@pytest.mark.parametrize(("fewest", "kept"), [(1, [1, 16]), (4, [1, 4, 16]), (16, [1, 16])])
def test_a_batch_also_keeps_its_cheapest_layout_whose_batch_norm_settles(fewest, kept):
    layouts = [Layout(1, 64, subdivisions) for subdivisions in (1, 2, 4, 8, 16)]
    listed = shortlist(layouts, layouts[-1], lambda x: x.subdivisions, lambda x: x.subdivisions >= fewest)
    assert [layout.subdivisions for layout in listed] == kept


def test_the_plan_shortlists_by_the_trainers_own_count_of_passes(tmp_path):
    """The recipe has 12,800 images, so 2 subdivisions make 400 passes, and 4 make 800."""
    plan = plan_of(tmp_path, "search: {gpus: [1], global_batch: [64], subdivisions: [1, 2, 4, 8]}")
    lagging = replace(plan, inputs=replace(plan.inputs, trainer=replace(plan.trainer, batch_norm_momentum=0.01)))
    added = set(profiled_plan(lagging, usual_speed).shortlist()) - set(profiled_plan(plan, usual_speed).shortlist())
    assert added == {Layout(1, 64, 4)}
    assert replace(plan.trainer, epoch=205).passes(Layout(1, 64, 1), 20 * 205) == 80
