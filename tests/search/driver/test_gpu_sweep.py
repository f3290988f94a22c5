"""A real sweep on a GPU meets a layout that fits no GPU's memory, and is killed."""

import pytest
import torch
from mlflow import MlflowClient

from tests.search.commands import result_of, started, wait_for, write_sweep, yolosweep
from tests.search.folders import checkpointed, recorded
from tests.support import demo_text

pytestmark = [pytest.mark.gpu, pytest.mark.slow]
ONE_CARD = {"CUDA_VISIBLE_DEVICES": "0"}
FILTERS = 2048


def test_a_trial_follows_an_out_of_memory_and_resumes_after_a_kill(tmp_path):
    """The first layer's output alone exceeds the GPU's memory, so that other users of the GPU lose nothing."""
    too_many = 2 ** (torch.cuda.get_device_properties(0).total_memory // (FILTERS * 32 * 32 * 2)).bit_length()
    keys = (
        f"search: {{gpus: 1, global_batch: [64, {too_many}], subdivisions: 1}}\n"
        f"budget: {{trials: 3, images: {too_many}, confirm_seeds: 0}}\nrecovery: {{checkpoint_interval: 1s}}\n"
        "goal: {max_map_drop: 1}  # So nothing is pruned."
    )
    write_sweep(tmp_path, keys, demo_text(filters=FILTERS, batch=64, subdivisions=1, learning_rate=0.0002))
    folder, run = tmp_path / "out", yolosweep("run", "sweep.yaml", "--out", "out")
    with started(run, tmp_path, ONE_CARD) as command:
        wait_for(lambda: command.process.poll() is not None or checkpointed(folder, "t002"), 600)
        assert command.process.poll() is None, command.output
        command.process.kill()
        wait_for(lambda: all("Agent" in " ".join(each.info["cmdline"]) for each in command.processes()), 30)
    killed, saved = recorded(folder), checkpointed(folder, "t002")
    assert [(trial.status, trial.restarts) for trial in killed] == [("finished", 0), ("oom", 0), ("running", 0)]
    assert "CUDA out of memory" in killed[1].reason
    assert killed[0].noise_scale > 0

    with started(run, tmp_path, ONE_CARD) as command:
        output = command.finish()
    print(killed[1].reason, output, sep="\n")
    assert f"t002 search   goes on from {saved:,} images" in output
    *earlier, resumed = recorded(folder)
    assert [trial.ended_at for trial in earlier] == [trial.ended_at for trial in killed[:2]]
    assert (resumed.status, resumed.restarts, resumed.images_seen) == ("finished", 1, too_many)
    assert [resumed.environment[key] for key in ("execution", "layers", "augmentation")] == ["graphed", "fused", "cuda"]
    assert resumed.has_code_path_of(earlier[0])
    assert [each["status"] for each in result_of(folder)["profiles"]] == ["finished", "oom"]
    tracking = result_of(folder)["mlflow"]
    client = MlflowClient(tracking["tracking_uri"])
    runs = client.search_runs([tracking["experiment_id"]])
    assert sorted(run.data.tags.get("trial_id", "") for run in runs) == ["", "t000", "t001", "t002"]
    for key in ("loss", "map50", "system/gpu_0_power_usage_watts"):
        steps = [metric.step for metric in client.get_metric_history(resumed.mlflow_run_id, key)]
        assert 0 < len(steps) == len(set(steps)), key
