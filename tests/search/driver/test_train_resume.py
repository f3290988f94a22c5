"""A real training is cut off in this process, and the command finishes it on Ray."""

from contextlib import closing
from pathlib import Path

import pytest
from mlflow import MlflowClient

from search._mlflow.location import Store
from search._mlflow.sync import MlflowSync
from search._mlflow.writers import TrainingWriter
from tests.search.builders import plan_of, trial
from tests.search.commands import result_of, started, yolosweep
from tests.search.trainings import TRAINING, store_finished, training, update_state
from tests.support import demo_text
from trainers._api.messages import Checkpoint, Evaluated
from trainers._datasets.staging import Manifest
from trainers._engine.loop import train

pytestmark = pytest.mark.slow
SWEEP = "budget: {images: 160}\ncpus_per_gpu: 1\nrecovery: {checkpoint_interval: 0s}"


def test_a_training_that_was_cut_off_ends_with_the_undisturbed_weights_in_one_run(tmp_path, monkeypatch, alone):
    monkeypatch.chdir(tmp_path)
    plan = plan_of(tmp_path, SWEEP, gpus=0, cpus=1, cfg=demo_text(max_batches=30, burn_in=5, steps="20,25"))
    project, store = plan.trainer.project, Store.named("sqlite:///store/mlflow.db")
    manifest = Manifest.of(project.dataset)
    winner = trial("t000", 0.8, layout=(1, 16, 2), role="baseline", device="cpu", map50_95=0.4, learning_rate=0.004)
    store_finished(plan, [winner], manifest)
    update_state(mlflow={"tracking_uri": store.public_uri})
    with training(every=240, gpus=0, cpus=1, manifest=manifest) as run:
        with closing(train(project, run.controller.spec_of(run.started), alone())) as trained:
            reports = list(trained)
        # It dies after an evaluation, with a checkpoint from before that.
        for report in reports:
            if not (isinstance(report, Checkpoint) and report.images_seen > 160):
                run.controller.receive("t000", report)
            if isinstance(report, Evaluated):
                break
        assert MlflowSync(store, run.database, pytest.fail, TrainingWriter).catch_up()
        run_id = run.database.trial("t000").mlflow_run_id

    with started(yolosweep("train", "out"), tmp_path) as command:
        output = command.finish()
    assert "t000 train    goes on from 160 images: 1 CPU rank" in output
    result = result_of(TRAINING)
    assert [(each["map50"], (TRAINING / each["file"]).read_bytes()) for each in result["snapshots"]] == [
        (report.score.map50, report.weights) for report in reports if isinstance(report, Evaluated)
    ]
    assert (TRAINING / "last.weights").read_bytes() == reports[-1].weights

    client = MlflowClient(store.uri)
    [tracked] = client.search_runs([result["mlflow"]["experiment_id"]], run_view_type=3)
    assert (tracked.info.run_id, tracked.info.status, tracked.data.tags["role"]) == (run_id, "FINISHED", "train")
    assert sorted(metric.step for metric in client.get_metric_history(run_id, "loss")) == list(range(16, 481, 16))
    assert tracked.data.metrics["time_s"] == result["time_s"]
    assert result["mlflow"]["model_uri"] == f"models:/{tracked.outputs.model_outputs[0].model_id}"
    scores = client.get_logged_model(tracked.outputs.model_outputs[0].model_id).metrics
    assert [(each.step, each.value) for each in scores if each.key == "map50"] == [
        (result["best"]["images_seen"], result["best"]["map50"])
    ]
    assert Path(client.download_artifacts(run_id, "last.weights", tmp_path)).read_bytes() == reports[-1].weights
