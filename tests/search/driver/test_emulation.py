"""`plan --emulate`, with the real trainer in this process in the place of Ray's worker."""

from dataclasses import replace

import pytest

from search._core.trial import Timing
from search._driver.dry_run.emulation import emulate, emulation_folder
from search._driver.dry_run.evaluation_time import scoring_s
from search._driver.dry_run.forecast import forecast
from search._driver.dry_run.text import as_text
from search._driver.dry_run.what_if import imagined, what_if
from tests.search.builders import plan_of
from tests.search.simulated import profiled_plan, usual_speed
from tests.support import demo_text
from trainers._api.messages import Checkpoint, Evaluated, Finished, Profiled, Score
from trainers._api.trainer import WorkerContext
from trainers._datasets.staging import Manifest


def larger_plan(tmp_path, text, cfg, gpus):
    plan = profiled_plan(plan_of(tmp_path, text, gpus=1, cpus=1, cfg=cfg), usual_speed, everywhere=True)
    return plan, imagined(plan, gpus, 25e9)


def folder_of(plan, fresh=False):
    return emulation_folder(plan, Manifest.of(plan.trainer.dataset), fresh=fresh)


class InProcess:
    """Trains for real, and is interrupted once it has passed on `checkpoints` checkpoints."""

    def __init__(self, plan, context, checkpoints=-1):
        self.plan, self.context, self.checkpoints, self.began_at = plan, context, checkpoints, []

    def train(self, spec, checkpoint):
        self.began_at.append(int(checkpoint.name[:12]) if checkpoint else 0)
        spec = replace(spec, checkpoint_s=0, heartbeat_s=0, execution="eager")
        for report in self.plan.trainer.train(spec, self.context, checkpoint and checkpoint.read_bytes()):
            yield report
            self.checkpoints -= isinstance(report, Checkpoint) and spec.layout.global_batch == 16
            if self.checkpoints == 0:
                raise KeyboardInterrupt


def test_an_interrupted_emulation_goes_on_from_its_checkpoint_with_the_same_result(tmp_path, alone):
    cfg = demo_text(batch=8, subdivisions=1, max_batches=16, burn_in=2, steps="12,14")
    _, plan = larger_plan(tmp_path, "search: {global_batch: [8, 16]}\nbudget: {trials: 2}", cfg, 2)
    context, lines = WorkerContext((), tmp_path, alone()), []

    def run(worker, fresh=False):
        trials = emulate(plan, worker, folder_of(plan, fresh), lines.append)
        return [(each.status, each.map50) for each in trials], worker.began_at

    with pytest.raises(KeyboardInterrupt):
        run(InProcess(plan, context, checkpoints=1))
    resumed, [images] = run(InProcess(plan, context))
    assert images > 0
    assert f"The next trial resumes after {images} images." in lines
    assert run(InProcess(plan, context)) == (resumed, [])
    assert run(InProcess(plan, context), fresh=True) == (resumed, [0, 0])
    assert [path.suffix for path in folder_of(plan).iterdir()] == [".json", ".json"]


def test_another_recipe_or_seed_does_not_get_the_stored_results(tmp_path):
    worker, cfg = Formula(), demo_text(batch=64, subdivisions=1)
    for text, recipe in (("", cfg), ("", cfg), ("seed: 1", cfg), ("", cfg.replace("momentum=0.9", "momentum=0.8"))):
        _, plan = larger_plan(tmp_path, f"budget: {{trials: 2}}\n{text}", recipe, 8)
        emulate(plan, worker, folder_of(plan), lambda line: None)
    assert worker.trained == 6


class Formula:
    """Stands for a GPU on which only Muon keeps the mAP above batch 128, and costs 7 ms more per update."""

    trained = 0

    def profile(self, spec, scope):
        seconds = 0.07 + 0.007 * (spec.settings.optimizer == "muon")
        return Timing(None, Profiled((spec.layout.global_batch / seconds,), (), None), 0)

    def train(self, spec, checkpoint):
        self.trained += 1
        settings, batch = spec.settings, spec.layout.global_batch
        good = batch <= (512 if settings.optimizer == "muon" else 128) and settings.length_factor >= 0.7
        yield Evaluated(spec.schedule.images, Score(0.8 if good else 0.4, 0, ()), 1)
        yield Finished(b"")


def test_the_prediction_for_muon_includes_its_step_and_its_length(tmp_path):
    cfg = demo_text(batch=64, subdivisions=1, max_batches=2400, steps="1920,2160")
    local, plan = larger_plan(tmp_path, "search: {global_batch: [128, 512], subdivisions: 1}", cfg, 8)
    trials = emulate(plan, Formula(), folder_of(plan), lambda line: None)
    assert {trial.gpus: trial.evaluations[0]["eval_s"] - scoring_s(plan) for trial in trials} == pytest.approx(
        {1: 0.01, 8: 0.01 / 8}
    )
    answer = what_if(plan, 25e9, trials)
    rows = {row["id"]: row for row in answer["emulated_trials"]}
    best, portable = rows[answer["emulated_best"]], rows[answer["emulated_portable"]]
    assert [(x["optimizer"], x["global_batch"], x["length_factor"]) for x in (best, portable)] == [
        ("muon", 512, 0.71),
        ("sgd", 128, 0.71),
    ]
    update_s = 512 / plan.perf_model.images_per_s(plan.controls[1][1].layout) + 0.007
    assert best["predicted_training_speedup"] == pytest.approx(8 * 0.071 / update_s / 0.71, rel=0.01)
    text = as_text(forecast(local, 0) | {"what_if": answer})
    assert f"The best that Darknet could repeat is {portable['id']}." in text
