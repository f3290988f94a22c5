"""From a sweep file to what will be tried."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from search._core.config import Sweep, read_sweep
from search._core.hardware import Hardware, Node
from tests.search.builders import plan_of, trial
from tests.support import ROOT, demo_text
from trainers._api.messages import Layout
from trainers._io.errors import InputError


@pytest.mark.parametrize("path", [ROOT / "sweep.yaml", *ROOT.glob("configs/*.yaml")], ids=lambda path: path.name)
def test_the_example_sweeps_are_valid(path):
    sweep = read_sweep(path)[0]
    assert sweep.cfg.endswith(".yaml" if sweep.trainer == "ultralytics" else ".cfg")


def test_defaults_suit_the_machine(tmp_path):
    plan = plan_of(tmp_path, "search:\nbudget:", gpus=6, cpus=50)
    assert (plan.sweep.name, plan.cpus_per_gpu, plan.capacity, plan.warnings) == ("sweep", 8, 6, ())
    assert {layout.gpus for layout in plan.space.layouts} == {1, 2, 4, 6}
    assert {layout.global_batch for layout in plan.space.layouts} == {16, 32, 64, 96, 128, 192}
    assert {layout.subdivisions for layout in plan.space.layouts} == {1, 2, 4}


@pytest.mark.parametrize(
    ("text", "baseline", "rate", "linear"),
    [
        ("search: {gpus: [1, 2, 4], global_batch: [16]}", (1, 16, 2), 0.004, (4, 64, 2)),
        ("search: {gpus: 1, global_batch: [16, 48], subdivisions: [1]}", (1, 16, 2), 0.004, None),
        (
            "search: {gpus: 1, global_batch: [16, 48], subdivisions: [1]}\nbudget: {time: 1h}",
            (1, 16, 2),
            0.004,
            (1, 48, 2),
        ),
        (
            "search: {gpus: [1], global_batch: [16, 33], subdivisions: [1, 3]}\nbudget: {trials: 4}",
            (1, 16, 2),
            0.004,
            (1, 33, 3),
        ),
        ("search: {gpus: [1], global_batch: [16]}", (1, 16, 2), 0.004, None),
        ("recipe: {gpus: 2}", (2, 32, 2), 0.008, (4, 64, 2)),
        ("recipe: {gpus: 2, fork: hank}", (2, 32, 2), 0.004, (4, 64, 2)),
    ],
)
def test_the_controls(tmp_path, text, baseline, rate, linear):
    plan = plan_of(tmp_path, text)
    expected = [("baseline", Layout(*baseline), 1), *([("linear", Layout(*linear), 1)] if linear else [])]
    assert [(role, c.layout, c.lr_factor) for role, c in plan.controls] == expected
    assert plan.baseline.scaled_rate(2 * baseline[1], 0.25) == rate / 2


def test_a_shortened_trial_is_counted_in_images(tmp_path):
    plan = plan_of(tmp_path, "budget: {images: 03200, time: 1h30m}")
    spec = plan.spec(trial("a", layout=(2, 64, 1)))
    assert (spec.schedule.images, spec.schedule.warmup, spec.schedule.milestones) == (3200, 640, (2560, 2880))
    assert (spec.evaluate_at, plan.workload.images, plan.sweep.budget.time) == ((800, 1600, 2400), 12800, 5400)


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("search: {gpus: [1, 8]}", "there is room for 4 GPUs, not for 8"),
        ("search: {gpus: [1, 4]}\ncpus_per_gpu: 8", "there is room for 2 GPUs of 8 cores each, not for 4"),
        ("search: {gpus: [1, 3], global_batch: [16]}", "gpus 3 gives no layout"),
        ("budget: {images: 20000}", "more images than the recipe's 12,800"),
        ("goal: {max_map_drop: 1}", "allows 100 points of mAP"),
        ("budget: {confirm_seeds: 1}", "one seed gives no interval"),
    ],
)
def test_what_is_left_out_is_reported(tmp_path, text, warning):
    [given_warning] = plan_of(tmp_path, text).warnings
    assert "sweep.yaml:3: " in given_warning
    assert warning in given_warning


@pytest.mark.parametrize(
    ("text", "line", "message"),
    [
        ("serach: {}", 3, "unknown key 'serach' (did you mean 'search'?)"),
        ("goal:\n  optimise: time", 4, "did you mean 'optimize'"),
        ("goal:\n  optimize: speed", 4, "goal.optimize should be 'time', 'gpu_hours'"),
        ("goal: {optimize: cost}", 3, "needs price_per_gpu_hour"),
        ("goal: {optimize: energy}", 3, "there is no GPU"),
        ("goal:\n  max_map_drop: 0,01", 4, "should be a valid number, not '0,01'"),
        ("search:\n  gpus:\n  - 1\n  - 0", 6, "search.gpus should be greater than or equal to 1, not 0"),
        ("search: {gpus: []}", 3, "at least one value"),
        ("search: {gpus: [4, 8]}", 3, "there is room for 2 CPU ranks, not for 4"),
        ("search: {lr_factor: [0.5, 2]}", 3, "Write {low: 0.25, high: 2}"),
        ("search: {lr_factor: {low: 3}}", 3, "low 3 above high 2"),
        ("search: {global_batch: [7], subdivisions: [2]}", 3, "never rounded"),
        ("recipe: {gpus: 4}", 3, "the baseline cannot run"),
        ("cpus_per_gpu: 3", 3, "Lower cpus_per_gpu"),
        ("budget: {trials: 1}", 3, "alone take 2 trials"),
        ("budget: {trials: yes}", 3, "must be a number"),
        ("budget: {images: 8}", 3, "less than one update"),
        ("budget: {time: 90}", 3, "duration with its unit"),
        ("weights: gone.weights", 3, "which is no file"),
        ("trainer: darnket", 3, "did you mean 'darknet'"),
        ("darknet: ./darknet", 3, "darknet has no effect with trainer: native"),
        ("trainer: darknet\ndarknet: ./absent", 4, "is no program"),
        ("cfg: other.cfg", 3, "already set on line 1"),
        ("seed: 0\n\tname: a", 4, "not valid YAML"),
        ("search:\n  lr_factor:\n\tgpus: 1", 5, "depends on a tab's width"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, text, line, message):
    with pytest.raises(InputError) as error:
        plan_of(tmp_path, text, gpus=0, cpus=2)
    assert str(error.value).startswith(f"{tmp_path / 'sweep.yaml'}:{line}: ")
    assert message in str(error.value)


def test_a_sweep_may_be_pasted_with_its_fence_tabs_and_capitals(tmp_path):
    (path := tmp_path / "a.yaml").write_text("```yaml\ncfg: a\ndata: b\nrecipe:\n\tgpus: 2\n\tfork: Hank\n```\n")
    assert read_sweep(path)[0].recipe.model_dump() == {"gpus": 2, "fork": "hank"}


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz") / "sweep.yaml"


KEYS = st.sampled_from([*Sweep.model_fields, "gpus", "low", "time", "trials", "lr_factor", "1", "[1]"])
SCALARS = st.sampled_from(["1", "-1", "1e400", ".nan", "~", "no", "2h", "2026-13-01", "*a", "&a [*a]", "!!int x"])
VALUES = st.recursive(
    SCALARS | st.text(max_size=5),
    lambda inner: st.builds("[{}]".format, inner) | st.builds("{{{}: {}}}".format, KEYS, inner),
)


@given(st.dictionaries(KEYS, VALUES, max_size=2))
def test_any_sweep_file_raises_only_our_error(scratch, keys):
    scratch.write_text("".join(f"{key}: {value}\n" for key, value in ({"cfg": "a", "data": "b"} | keys).items()))
    with suppress(InputError):
        assert read_sweep(scratch)[0].budget.trials >= 1


@pytest.mark.parametrize(
    ("nodes", "most_ranks", "share", "capacity"),
    [
        ([(192, 1)], 1, 16, 1),
        ([(16, 0)], 2, 8, 2),
        ([(3, 0), (5, 0)], 4, 1, 8),
        ([(8, 0), (32, 4), (12, 4)], 2, 3, 8),
        ([(2, 4)], 4, 1, 2),
    ],
)
def test_a_rank_must_fit_on_one_node(nodes, most_ranks, share, capacity):
    hardware = Hardware(tuple(Node(*node) for node in nodes))
    assert (hardware.even_share(most_ranks), hardware.ranks(share)) == (share, capacity)


def test_a_trial_spans_nodes_only_if_it_must():
    hardware = Hardware((Node(64, 0), Node(16, 4), Node(16, 4)))
    assert [hardware.fits_one_node(ranks, 4) for ranks in (4, 5)] == [True, False]


@pytest.mark.parametrize(("compilations", "execution"), [(2, "graphed"), (10, "compiled")])
def test_one_training_must_pay_for_compiling_every_micro_batch(tmp_path, compilations, execution):
    def planned(updates, text):
        return plan_of(tmp_path, text, cfg=demo_text(max_batches=updates, policy="constant"), gpus=1)

    alone = "search: {global_batch: 16, subdivisions: 2}"
    paying_for_one = next(2**power for power in range(10, 30) if planned(2**power, alone).execution == "compiled")
    plan = planned(compilations * paying_for_one, "")
    assert (len({layout.micro_batch for layout in plan.layouts}), plan.execution) == (5, execution)
