"""`python -m benchmarks.scaling`, which checks the predictions of `plan --gpus`."""

import json
import sys

import pytest

from benchmarks import scaling
from search._core.trial import Lost, Timing
from search._driver.dry_run.what_if import explore
from tests.search.builders import plan_of
from tests.search.commands import started, write_sweep
from tests.search.simulated import profiled_plan
from trainers._api.messages import Profiled, Started


def on_one(layout):
    return layout.global_batch / layout.gpus / (0.01 + 0.001 * layout.global_batch / layout.gpus)


class SlowLink:
    """Stands for GPUs that scale half as well as they could, and of which four cannot all-reduce."""

    def profile(self, spec, scope):
        layout = spec.layout
        if layout.gpus == 4:
            return Lost("failed", "no answer")
        speed = on_one(layout) * max(1, layout.gpus / 2)
        return Timing(Started("H100", "bf16", "nccl", {}), Profiled((speed,), (), 1000, None, 0.01), 0)


def test_the_predictions_are_those_of_plan_and_no_measurement_enters_them(tmp_path):
    plan = plan_of(tmp_path, "search: {gpus: 1}\ncpus_per_gpu: 1", gpus=4)
    document = scaling.check(plan, SlowLink(), [2, 4, 8], 1e12, "ceiling")
    rows = {(row["gpus"], row["global_batch"], row["subdivisions"]): row for row in document["layouts"]}
    for gpus in (2, 8):
        best = explore(profiled_plan(plan, on_one, everywhere=True), gpus, 1e12, SlowLink(), print, None)["layouts"][0]
        row = rows[gpus, best["global_batch"], best["subdivisions"]]
        assert row["predicted_images_per_s"] == pytest.approx(best["images_per_s"])
    assert [rows[key]["error"] for key in ((1, 16, 2), (2, 32, 2), (2, 16, 1))] == pytest.approx([0, 1, 1], abs=0.02)
    assert [(rows[key]["status"], rows[key]["error"]) for key in ((4, 64, 2), (8, 128, 2))] == [
        ("failed", None),
        ("no room", None),
    ]
    assert all(words in scaling.as_text(document) for words in ("GPUs", "no room", "4 GPUs: no answer"))
    assert "fused_layers False, augmentation cpu, decoding cpu" in scaling.as_text(document)


def test_counts_that_cannot_be_timed_are_refused(tmp_path, capsys):
    assert scaling.main([str(write_sweep(tmp_path, "")), "--bandwidth", "1GB/s", "--gpus", "4096"]) == 2
    assert "so nothing could be checked" in capsys.readouterr().err


@pytest.mark.slow
def test_two_real_cpu_ranks_are_timed_and_never_called_gpus(tmp_path):
    write_sweep(tmp_path, "search: {global_batch: 32, subdivisions: 2}")
    command = [
        sys.executable,
        "-m",
        "benchmarks.scaling",
        "sweep.yaml",
        "--bandwidth",
        "1GB/s",
        "--gpus",
        "2",
        "--brief",
        "--json",
    ]
    with started(command, tmp_path) as running:
        output = running.finish()
    document = json.loads(output[output.index("{") :])
    one, two = document["layouts"]
    assert (document["device"], one["gpus"], two["gpus"]) == ("cpu", 1, 2)
    assert two["error"] == pytest.approx(two["predicted_images_per_s"] / two["images_per_s"] - 1)
    assert two["predicted_images_per_s"] < 2 * one["predicted_images_per_s"]
    assert "GPU" not in output + scaling.as_text(document)
