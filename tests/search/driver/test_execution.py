"""Which code the trials run, and that only timings of the same code are ranked together."""

import json
from dataclasses import replace

import pytest

from search._core.hardware import Hardware, Node
from search._plan.build import make_plan
from search._plan.compatibility import refuse_changes
from search._policy.ranking import rank
from search._report.caveats import caveats
from search._report.summary import SweepSummary
from search._report.summary_text import explain
from tests.search.builders import plan_of, state_of, trial
from tests.search.commands import result_of, started, write_sweep, yolosweep
from tests.search.reports import THOROUGH, finish
from trainers._api.messages import Started
from trainers._io.errors import InputError

LONG = "budget: {images: 1000000000}"
GRAPHED = {"execution": "graphed", "augmentation": "cuda"}


@pytest.mark.parametrize(
    ("keys", "gpus", "expected"),
    [("", 4, "graphed"), (LONG, 4, "compiled"), (f"{LONG}\nexecution: eager", 4, "eager"), (LONG, 0, "eager")],
)
def test_only_a_long_sweep_on_gpus_compiles(tmp_path, keys, gpus, expected):
    plan = plan_of(tmp_path, keys, gpus)
    assert plan.spec(trial("t000")).execution == expected


def test_a_raised_budget_keeps_the_execution_and_a_stated_change_is_refused(tmp_path):
    first = plan_of(tmp_path, "budget: {trials: 2}")
    longer = plan_of(tmp_path, "budget: {trials: 10000000}")
    resumed = make_plan(longer.inputs, Hardware((Node(16, 4),)), state_of(first))
    assert (first.execution, longer.execution, resumed.execution) == ("graphed", "compiled", "graphed")
    changed = plan_of(tmp_path, "execution: compiled\ncache: 1MB")
    with pytest.raises(InputError, match=r"execution is compiled, and was graphed; .*cache is 1000000, and was not"):
        refuse_changes(changed.inputs, state_of(first), state_of(changed))


@pytest.mark.parametrize(("text", "size"), [("0", 0), ("500MiB", 500 * 2**20), ("1.5 gb", 1_500_000_000)])
def test_the_cache_takes_a_size(tmp_path, text, size):
    assert plan_of(tmp_path, f"cache: {text}").spec(trial("t000")).cache_bytes == size


@pytest.mark.parametrize("text", ["16", "16G", "-1GiB", "off", "1,5GiB"])
def test_a_size_without_a_clear_unit_is_refused(tmp_path, text):
    with pytest.raises(InputError, match=r"sweep\.yaml:3: cache must be 0, or a size with its unit"):
        plan_of(tmp_path, f"cache: {text}")


@pytest.mark.parametrize(
    "other",
    [
        {"environment": GRAPHED | {"execution": "compiled"}},
        {"environment": GRAPHED | {"augmentation": "cpu"}},
        {"environment": GRAPHED | {"decoding": "cuda"}},
        {"environment": GRAPHED | {"layers": "fused"}},
        {"cached_share": 0.5},
    ],
    ids=str,
)
def test_a_timing_from_other_code_is_not_ranked_and_the_verdict_says_so(tmp_path, other):
    plan, same = plan_of(tmp_path, ""), {"environment": GRAPHED, "cached_share": 1.0}
    baseline, rival = trial("t000", 0.8, role="baseline", **same), trial("t001", 0.8, 400, (4, 64, 1), **same)
    assert rank([baseline, rival], plan.workload, plan.sweep.goal).best == rival
    trials = [baseline, replace(rival, **other)]
    ranking = rank(trials, plan.workload, plan.sweep.goal)
    assert list(ranking.projections) == [baseline.id]
    assert explain(SweepSummary.of(plan, trials)).endswith("settles little: the timings of t001 could not be compared.")
    assert any(note.endswith("result.json: t001.") for note in caveats(SweepSummary.of(plan, trials), None))


def test_an_older_trial_without_layers_and_decoding_ran_plain_layers_and_decoded_on_the_cpu():
    older, newer = (trial("t000", environment=GRAPHED | more) for more in ({}, {"decoding": "cpu"}))
    assert older.conditions == newer.conditions == GRAPHED | {"layers": "plain", "decoding": "cpu"}
    assert older.has_code_path_of(newer)
    assert trial("t000", environment={"device_name": "H200"}).conditions == {"device_name": "H200"}


def test_a_fallback_is_said_once_recorded_and_followed(sweep_of, capsys):
    sweep = sweep_of(f"{THOROUGH}\nexecution: compiled")
    controller, fallback = sweep.controller, "execution: compiled failed (no compiler)"
    trials = [controller.start_next() for _ in range(2)]
    assert [controller.spec_of(each).execution for each in trials] == ["compiled"] * 2
    for each in trials:
        controller.receive(each.id, Started("H200", "bf16", "nccl", {}, execution="graphed", fallbacks=(fallback,)))
    assert capsys.readouterr().err.count(fallback) == 1
    assert [controller.spec_of(each).execution for each in (trials[0], controller.start_next())] == ["graphed"] * 2
    finish(controller, trials[0], 0.8)
    recorded = result_of(sweep.results.folder)["trials"][1]
    assert (recorded["fallbacks"], recorded["environment"]["execution"]) == ([fallback], "graphed")


@pytest.mark.parametrize(
    ("first", "fused_layers", "gpu_decoding"),
    [
        ({"fused_layers": True, "cached_share": 1.0}, True, True),
        ({"fused_layers": True, "cached_share": 0.1, "decoding": "cuda"}, True, True),
        ({"cached_share": 0.1}, False, False),
    ],
)
def test_later_trials_use_only_the_kernels_that_the_first_had(sweep_of, first, fused_layers, gpu_decoding):
    controller = sweep_of(f"{THOROUGH}\nexecution: compiled").controller
    controller.receive(controller.start_next().id, Started("H200", "bf16", "nccl", {}, execution="compiled", **first))
    spec = controller.spec_of(controller.start_next())
    assert (spec.execution, spec.fused_layers, spec.gpu_decoding) == ("compiled", fused_layers, gpu_decoding)


def test_later_trials_follow_the_first_that_started(sweep_of):
    controller = sweep_of(f"{THOROUGH}\nexecution: compiled").controller
    never_started, second = controller.start_next(), controller.start_next()
    controller.receive(second.id, Started("H200", "bf16", "nccl", {}, execution="graphed"))
    spec = controller.spec_of(never_started)
    assert (spec.execution, spec.fused_layers) == ("graphed", False)


def test_a_sweep_that_began_without_our_kernels_profiles_and_trains_without_them(tmp_path):
    first = plan_of(tmp_path, "budget: {trials: 2}")
    stored = state_of(first)
    older = {key: value for key, value in stored.items() if key != "allows_kernels"}
    for state, allowed in ((stored, True), (older, False)):
        once = make_plan(first.inputs, first.hardware, state)
        for plan in (once, make_plan(first.inputs, first.hardware, state_of(once))):
            spec = plan.spec_for(plan.baseline.layout, 0, 0)
            assert (spec.fused_layers, spec.gpu_decoding) == (allowed, allowed)


@pytest.mark.slow
def test_profile_times_a_layout_on_real_ranks(tmp_path):
    write_sweep(tmp_path, "search: {gpus: 1, global_batch: 16, subdivisions: 2}\ncpus_per_gpu: 1")
    with started(yolosweep("profile", "sweep.yaml", "--json"), tmp_path) as command:
        output = command.finish()
    document = json.loads(output[output.index("{") :])
    [row] = document["layouts"]
    assert (document["device"], row["execution"], row["cached_share"]) == ("cpu", "eager", 1)
    assert (row["gpus"], row["global_batch"], row["subdivisions"], row["status"]) == (1, 16, 2, "finished")
    assert row["images_per_s_range"][0] <= row["images_per_s"] <= row["images_per_s_range"][1]
    assert min(row["images_per_s"], row["network_only_images_per_s"], row["peak_memory_mib"]) > 0
