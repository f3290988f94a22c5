"""A real sweep against weights that were trained before."""

import shutil

import pytest
from mlflow import MlflowClient

from tests.search.commands import result_of, started, write_sweep, yolosweep

pytestmark = pytest.mark.slow


def test_the_targets_weights_are_scored_once_and_the_baseline_is_never_trained(demo, tmp_path):
    shutil.copy(demo.folder / "best.weights", tmp_path / "mine.weights")
    search = "search: {gpus: 1, global_batch: 16, subdivisions: 2, optimizer: muon, length: {low: 0.125, high: 0.125}}"
    write_sweep(
        tmp_path,
        f"{search}\ngoal: {{target: mine.weights, max_map_drop: 0.9}}\nbudget: {{trials: 2, confirm_seeds: 1}}",
    )
    with started(yolosweep("run", "sweep.yaml", "--out", "out"), tmp_path) as command:
        output = command.finish()
    result = result_of(tmp_path / "out")
    baseline, *others = result["trials"]
    assert (baseline["status"], baseline["images_seen"]) == ("profiled", 0)
    assert baseline["map50"] == pytest.approx(demo.best["map50"], abs=1e-4)
    assert [(each["role"], each["rerun_of"]) for each in others] == [("search", None), ("confirm", "t001")]
    assert result["verdict"]["metric_delta"] == pytest.approx(others[1]["map50"] - baseline["map50"])
    assert (result["verdict"]["speedup"] is None) == result["profiles"][0]["busy_neighbour"]
    assert "The reference is one model" in " ".join(output.split())
    run = MlflowClient(result["mlflow"]["tracking_uri"]).get_run(baseline["mlflow_run_id"])
    assert (run.info.status, run.data.tags["status"]) == ("FINISHED", "profiled")
