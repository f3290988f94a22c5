"""The benchmark of mAP against the batch."""

import math
from dataclasses import replace

from benchmarks.large_batch.bench import Run, bench_of
from benchmarks.large_batch.quality import record
from benchmarks.large_batch.table import read_rows, tables
from tests.support import DEMO_CFG, with_few_validation_images
from trainers._api.messages import Layout
from trainers._api.settings import Settings
from trainers._engine import validation

TASK = {"cfg": "a.cfg", "data": "a.data", "weights": None, "images": 32, "micro_batch": 8}


def test_runs_follow_the_products_rules_and_are_recorded_once(demo_data, tmp_path, monkeypatch):
    monkeypatch.setattr(validation, "CALIBRATION_IMAGES", 8)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0})
    out, runs = tmp_path / "runs.jsonl", [Run("muon", 16), Run("plain", 8, 1e30)]
    with bench_of(DEMO_CFG, demo_data, None, 8, "eager") as bench:
        plain, muon = (bench.spec(Run(method, 256), 256_000) for method in ("plain", "muon"))
        assert (plain.settings, plain.learning_rate, plain.schedule.power) == (Settings(), 0.064, 4)
        assert (muon.layout, muon.learning_rate, muon.schedule.power) == (Layout(1, 256, 32), 0.016, 1)
        assert muon.settings == Settings(optimizer="muon", warmup_updates=40, head_prior=True)
        bench = replace(bench, trainer=with_few_validation_images(bench.trainer))
        record(bench, runs, TASK, out, deadline=0)
        assert read_rows(out) == []
        record(bench, runs[:1], TASK, out, math.inf)
        record(bench, runs, TASK, out, math.inf)
    assert [(row["method"], row["map50"] is None) for row in read_rows(out)] == [("muon", False), ("plain", True)]


def test_a_mean_says_how_many_seeds_it_has_and_how_many_diverged():
    scores = {
        Run("muon", 64, 1, 0): 0.6,
        Run("muon", 64, 1, 1): 0.7,
        Run("muon", 64, 1, 2): None,
        Run("sgd", 8, 2): 0.5,
    }
    *_, head, _, muon, sgd = tables([TASK | run._asdict() | {"map50": score} for run, score in scores.items()])
    assert head == "| Batch | 8 | 64 |"
    assert muon == "| muon |  | 0.650 (0.600 to 0.700; 2), NaN in 1 of 3 |"
    assert sgd == "| sgd, rate × 2 | 0.500 (1) |  |"
