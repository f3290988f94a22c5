"""`plan`, and a real sweep that must fit a time budget."""

import json
import time
from dataclasses import replace

import pytest
import yaml

from search._cli.main import main
from search._driver.dry_run.evaluation_time import evaluation_s, scoring_s
from search._driver.dry_run.forecast import forecast
from search._driver.dry_run.text import as_text
from search._driver.dry_run.what_if import imagined, what_if
from search._policy.perf_model import PerfModel, Profile
from tests.search.builders import plan_of
from tests.search.commands import result_of, started, write_sweep, yolosweep
from tests.search.simulated import profiled_plan, usual_speed
from tests.support import quick_text


@pytest.fixture
def plan(tmp_path):
    text = "search: {global_batch: [16, 32, 64]}\ngoal: {price_per_gpu_hour: 3600}"
    return profiled_plan(plan_of(tmp_path, text, gpus=1), usual_speed, lambda x: 160 * x.micro_batch, everywhere=True)


def test_a_forecast_labels_each_layout_and_adds_up_the_cost(plan):
    document = forecast(plan, 0)
    rows = {(row["global_batch"], row["subdivisions"]): row for row in document["layouts"]}
    assert [(rows[key]["fate"], rows[key]["source"]) for key in ((16, 2), (32, 1), (32, 4))] == [
        *(("baseline", "measured"), ("shortlisted", "measured"), ("cannot_win", "predicted"))
    ]
    assert (rows[64, 1]["fate"], rows[64, 1]["predicted_time_s"], document["largest_micro_batch"]) == (
        "too_large",
        None,
        32,
    )
    evaluations_s = 6 * (0.01 + scoring_s(plan))
    assert rows[16, 2]["predicted_cost"] == pytest.approx(12800 / usual_speed(plan.baseline.layout) + evaluations_s)
    times = [row["predicted_time_s"] for row in rows.values() if row["fate"] not in ("too_large", "cannot_win")]
    assert (document["sweep"]["trials"], document["sweep"]["reruns"]) == (9, 5)
    assert 14 * min(times) < document["sweep"]["predicted_cost"] < 14 * 1.1 * max(times)
    assert "Micro-batches from 64 up need over 90% of a GPU" in as_text(document)


def test_more_gpus_are_predicted_from_the_bandwidth_and_labelled_so(plan):
    slow, fast = (what_if(imagined(plan, 8, rate), rate, None) for rate in (1e6, 1e11))
    assert [row["gpus"] for row in slow["layouts"]] == [1], "over that link no layout gains"
    best = fast["layouts"][0]
    assert (best["gpus"], best["source"], best["one_gpu_subdivisions"]) == (8, "predicted", 8 * best["subdivisions"])
    assert 1 < best["predicted_speedup"] < 8 * 1.5
    assert "Predicted for 8 GPUs at 100 GB/s" in as_text(forecast(plan, 0) | {"what_if": fast})


def test_more_gpus_share_an_evaluation_except_for_its_scoring(plan):
    labels = len(plan.trainer.dataset.val.boxes)
    assert scoring_s(plan) == pytest.approx(150 * 100e-6 + labels * 10e-6)
    best = what_if(imagined(plan, 8, 1e11), 1e11, None)["layouts"][0]
    assert best["predicted_time_s"] == pytest.approx(12800 / best["images_per_s"] + 6 * (0.01 / 8 + scoring_s(plan)))


def test_a_profiled_count_has_its_own_evaluation_time_and_only_the_native_trainers_is_split(plan):
    def with_profiles(plan, seconds):
        profiles = [
            Profile(gpus=gpus, global_batch=16, subdivisions=1, images_per_s=100, predicted_eval_s=each)
            for gpus, each in seconds.items()
        ]
        return replace(plan, perf_model=PerfModel(profiles))

    native = with_profiles(plan, {1: 8, 2: 5, 4: None})
    assert [evaluation_s(native, gpus) - scoring_s(plan) for gpus in (1, 2, 4, 8)] == pytest.approx([8, 5, 2.5, 1.25])
    other = replace(native, inputs=replace(plan.inputs, trainer=replace(plan.trainer, gradient_bytes=None)))
    assert [evaluation_s(other, gpus) for gpus in (1, 2, 4)] == [8, 5, 5]
    assert evaluation_s(with_profiles(plan, {1: None}), 2) == 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--gpus", "8"], "--gpus: needs the bandwidth"),
        (["--emulate"], "--emulate: is for --gpus"),
        (["--fresh"], "--fresh: is for --emulate"),
        (["--gpus", "1", "--bandwidth", "10Gbit/s"], "already goes up to"),
    ],
)
def test_a_question_that_cannot_be_answered_is_refused_before_ray_starts(tmp_path, capsys, flags, words):
    assert main(["plan", str(write_sweep(tmp_path, "")), *flags]) == 2
    assert words in capsys.readouterr().err


@pytest.mark.parametrize("rate", ["25", "25Gb/s", "0GB/s", "2,5GB/s"])
def test_a_bandwidth_needs_a_clear_unit(capsys, rate):
    with pytest.raises(SystemExit):
        main(["plan", "sweep.yaml", "--gpus", "8", "--bandwidth", rate])
    assert "such as 25GB/s or 10Gbit/s" in capsys.readouterr().err


@pytest.mark.slow
def test_plan_profiles_and_emulates_on_a_real_rank(tmp_path):
    search = "search: {gpus: 1, global_batch: 16, subdivisions: 2}"
    write_sweep(tmp_path, f"{search}\nbudget: {{trials: 2, images: 1600}}\ncpus_per_gpu: 1")
    flags = "--gpus", 2, "--bandwidth", "8Gbit/s", "--emulate", "--json"
    with started(yolosweep("plan", "sweep.yaml", *flags), tmp_path) as command:
        output = command.finish()
    document = json.loads(output[output.index("{") :])
    [row], answer = document["layouts"], document["what_if"]
    assert (row["source"], row["predicted_gpu_hours"], answer["bandwidth_bytes_per_s"]) == ("measured", None, 1e9)
    assert [(each["gpus"], each["emulated_map50"] > 0) for each in answer["emulated_trials"]] == [(1, True), (2, True)]
    assert "GPU" not in as_text(document)
    assert not (tmp_path / "sweeps").exists()


@pytest.mark.slow
def test_a_long_recipe_is_shortened_and_only_the_baselines_reruns_need_new_processes(tmp_path, demo_data):
    """The baseline alone would overrun the budget, so trials get the minimum length. More time then adds the reruns."""
    val = sorted(map(str, demo_data.parent.glob("val/*.jpg")))
    for name, images in (("val", val[:30]), ("test", val[30:50])):
        (tmp_path / f"{name}.txt").write_text("\n".join(images))
    data = yaml.safe_load(demo_data.read_text()) | {"train": str(demo_data.parent / "train")}
    (tmp_path / "data.yaml").write_text(yaml.safe_dump(data | {"val": "val.txt", "test": "test.txt"}))
    results, ranks = [], set()
    for limit in ("1s", "1h"):
        text = "search: {gpus: 1, global_batch: 8, subdivisions: 1}\n"
        text += f"budget: {{time: {limit}, trials: 2, confirm_seeds: 2}}"
        cfg = quick_text(batch=4, subdivisions=1, max_batches=500_500, steps="400000,450000")
        path = write_sweep(tmp_path, f"{text}\ncpus_per_gpu: 1", cfg)
        path.write_text(path.read_text().replace("data: demo", "data: data.yaml"))
        with started(yolosweep("run", "sweep.yaml", "--out", "out"), tmp_path) as command:
            while command.process.poll() is None:
                ranks |= {
                    (limit, p.pid) for p in command.processes() if "ray::Worker" in " ".join(p.info["cmdline"] or [])
                }
                time.sleep(0.5)
            command.finish()
        results.append(result_of(tmp_path / "out"))
    short, whole = results
    assert (short["trial_images"], short["recipe_images"], short["verdict"]) == (800, 2_002_000, None)
    assert all(words in " ".join(short["caveats"]) for words in ("Some reruns did not run", "overran its budget.time"))
    assert (whole["trial_images"], whole["profiles"]) == (800, short["profiles"])
    assert [each["test_map50"] is None for each in whole["trials"]] == [True] * 2 + [False] * 4
    assert sum(limit == "1h" for limit, _ in ranks) == 2  # In the order A B B A, only the last A needs another.
