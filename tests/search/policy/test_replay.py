"""The replay of the search: on the real curves of the network that it was developed on, and on a formula's."""

import json
import math
import random
import shutil
from argparse import Namespace
from dataclasses import replace
from functools import partial
from itertools import islice
from types import SimpleNamespace
from unittest import mock

import pytest

from benchmarks.large_batch.bench import Bench, Run
from benchmarks.large_batch.table import read_rows
from benchmarks.search import grid, ours, peers, record
from benchmarks.search.__main__ import main
from benchmarks.search.figures import against, of_ours, to_match
from benchmarks.search.planning import plan_of
from benchmarks.search.recording import CURVES, Point, Recording, Task
from benchmarks.search.world import World
from search._policy.space import Candidate
from tests.search.policy.test_frugality import CFG, speed, true_map50
from tests.support import quick_text
from trainers._api.messages import Layout
from trainers._engine import validation

EVAL_S, MUON_S = 0.8, 0.0007


def formula_recording(folder, cfg=CFG, seed=0, full=False):
    """Runs the recorder with formulas in place of the GPU."""
    rng = random.Random(seed)
    (path := folder / "recipe.cfg").write_text(cfg)
    trainer = SimpleNamespace(dataset=SimpleNamespace(classes="abc"), evaluations=17)
    bench = Bench(trainer, None, 64, "compiled")
    given = Namespace(cfg=path, data=folder / "a.data", folder=folder, batches=None, full=full, max_map_drop=0.01)
    recording = record.opened(bench, given)
    baseline = plan_of(recording.task, folder).baseline

    def curve(bench, spec, deadline):
        batch, images = spec.layout.global_batch, spec.schedule.images
        factor = spec.learning_rate / baseline.scaled_rate(batch, 1, spec.settings.optimizer)
        score = true_map50(SimpleNamespace(global_batch=batch, lr_factor=factor, **vars(spec.settings)))
        ends = [math.ceil(point / batch) * batch for point in (*spec.evaluate_at, images)] if score else []
        scores = [[end, rng.gauss(score * (end / images) ** 0.3, 0.007)] for end in ends]
        row = {"diverged": not score, "images_seen": images if score else images // 4, "map50": scores}
        return row | {"gradient_noise": [], "eval_s": EVAL_S}

    def timing(bench, plan, share):
        update_s = share.global_batch / speed(Layout(1, *share[:2])) + MUON_S * (share.optimizer == "muon")
        row = {"images_per_s": share.global_batch / update_s, "peak_memory_mib": 1000, "start_up_s": 0.3}
        return row | {"device_name": "formula"}

    with mock.patch.multiple(record, curve=curve, timing=timing):
        record.record(bench, recording, math.inf)
    return folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory, demo_data):
    return formula_recording(tmp_path_factory.mktemp("formula"))


@pytest.fixture(scope="module")
def world(folder):
    return World(folder)


def test_the_search_finds_the_true_best_for_a_fifth_of_the_grids_cost():
    world = World(CURVES / "plain")
    figures = of_ours(world, range(10))
    assert figures["success_rate"] >= 0.9
    assert figures["gpu_s"] <= 0.2 * peers.grid(world, 0)[0]


def test_a_point_has_the_spec_that_the_search_builds_and_the_large_batch_benchmark_agrees(world):
    plan, trials = world.plan, ours.sweep(world, 0).trials
    bench = Bench(plan.trainer, None, 64, "compiled")
    assert {each.optimizer for each in trials} == {"recipe", "muon"} and min(each.length_factor for each in trials) < 1
    for trial in (each for each in trials if not each.rerun_of):
        wanted, spec = plan.spec(trial), record.spec_of(bench, plan, Point.of(Candidate.of(trial)), trial.seed)
        for name in ("learning_rate", "schedule", "settings", "evaluate_at", "seed"):
            assert getattr(spec, name) == getattr(wanted, name)
    point = Point(512, 1, plan.space.variants(512, "muon", 0.5)[0])
    spec, other = record.spec_of(bench, plan, point, 0), bench.spec(Run("muon", 512), 76_800)
    assert (spec.layout, spec.learning_rate, spec.schedule) == (other.layout, other.learning_rate, other.schedule)


def test_only_points_in_doubt_get_other_seeds_and_those_alone_are_their_truth(folder, world):
    seeds = [row["seed"] for row in read_rows(folder / "curves.jsonl")]
    assert set(seeds[: len(world.curves) + 1]) == set(grid.SEARCH_SEEDS)
    for candidate in world.grid:
        rows = world.curves[Point.of(candidate)]
        formula = true_map50(SimpleNamespace(**vars(candidate.settings) | Point.of(candidate).row))
        if abs(formula - 0.608) < 0.008:
            assert world.true_map50(candidate) == pytest.approx(sum(rows[x]["map50"][-1][1] for x in (2, 3, 4, 5)) / 4)
        elif abs(formula - 0.608) > 0.06:
            assert set(rows) == {0}


def test_a_cost_counts_the_length_and_muons_time_per_update(world):
    layout = Layout(1, 256, 1)
    candidate = Candidate(layout, 1, world.plan.space.variants(256, "muon", 0.5)[0])
    assert world.true_cost(candidate) == pytest.approx(76_800 / speed(layout) + 300 * MUON_S + 9 * EVAL_S)


@pytest.mark.parametrize(("rival", "trials"), [(partial(peers.tpe_asha, first_rung=0.25), 30), (peers.gp, 9)])
def test_rivals_search_optimizers_and_lengths(world, rival, trials):
    with mock.patch.object(world, "reports", wraps=world.reports) as reports:
        *_, (_, pick) = islice(rival(world, 0, wide=False), trials)
    baseline, *tried = (call.args[0] for call in reports.call_args_list)
    assert baseline == world.baseline and set(tried) <= set(world.grid)
    assert {each.settings.optimizer for each in tried} == {"recipe", "muon"}
    assert len({each.settings.length_factor for each in tried}) > 2
    assert (pick.settings.optimizer, pick.settings.length_factor < 1) == ("muon", True)


def test_the_cost_is_compared_with_the_cheaper_rival_at_nine_successes_in_ten(world):
    def rival(seed):
        return ((10 * trials, world.best if trials > seed else None) for trials in range(1, 99))

    search = {"success_rate": 1, "gpu_s": 30}
    whole, stopped = (to_match(world, rival, range(10), search, most) for most in (20, 6))
    assert (whole["gpu_s"], whole["matched"], whole["success_rate_at_our_cost"]) == (90, True, 0.3)
    figures = against(search, {"one": whole, "other": stopped})
    assert (figures["cost_vs_better_rival"], figures["better_rival"], figures["is_upper_bound"]) == (0.5, "other", True)


def test_one_command_replays_a_recording(folder, monkeypatch, capsys):
    monkeypatch.setattr("benchmarks.search.figures._MOST_GP_TRIALS", 6)
    main([str(folder), "--seeds", "1", "--json", "--ablations"])
    shown = json.loads(capsys.readouterr().out)
    cheaper = min(shown["gp"]["gpu_s"], shown["tpe_asha"]["gpu_s"])
    assert shown["cost_vs_better_rival"] == shown["search"]["gpu_s"] / cheaper
    assert (shown["best"]["optimizer"], shown["best"]["length_factor"] < 1) == ("muon", True)


def test_a_run_that_the_limit_cuts_short_is_dropped(world):
    reports = (report for _, report in world.reports(world.baseline, 0, random.Random(0), False))
    bench = Bench(SimpleNamespace(train=lambda *_: reports), None, 64, "compiled")
    assert record.curve(bench, record.spec_of(bench, world.plan, Point.of(world.baseline), 0), deadline=0) is None


def test_a_recording_that_is_incomplete_or_outdated_is_not_replayed(folder):
    with pytest.raises(SystemExit, match=r"lacks at least \d+ runs"):
        World(folder, drop=0.08)
    task = Task.read(folder)
    outdated = task.points[-1]._replace(settings=replace(task.points[-1].settings, warmup_updates=7))
    with (
        mock.patch.object(Task, "read", return_value=replace(task, points=(*task.points, outdated))),
        pytest.raises(SystemExit, match="no longer builds"),
    ):
        World(folder)


def test_the_recorder_reports_missing_runs_only_if_the_replay_needs_them(tmp_path):
    folder = shutil.copytree(CURVES / "hit-uav", tmp_path / "copy")
    (folder / "network.cfg").write_text(CFG.replace("subdivisions=4", "subdivisions=1"))  # The recorded schedule.
    assert record.record(None, Recording(folder), deadline=0).startswith("The replay can run, though")
    assert World(folder).best.settings.optimizer == "muon"
    *rows, _ = (folder / "curves.jsonl").read_text().splitlines(keepends=True)
    (folder / "curves.jsonl").write_text("".join(rows))
    assert record.record(None, Recording(folder), deadline=0).startswith("At least 1 runs are missing")
    with pytest.raises(SystemExit, match="lacks at least 1 runs"):
        World(folder)


def test_the_recorder_trains_stops_and_resumes(demo_data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(validation, "CALIBRATION_IMAGES", 8)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: {0})
    (cfg := tmp_path / "a.cfg").write_text(quick_text(max_batches=8, burn_in=1, steps="6,7"))
    out, shares_of = tmp_path / "out", grid.shares_of
    command = [str(cfg), str(demo_data), str(out), "--micro-batch", "8", "--execution", "eager"]
    record.main([*command, "--seconds", "0"])
    assert "Repeat the command" in capsys.readouterr().out
    monkeypatch.setattr(grid, "shares_of", lambda plan: [x for x in shares_of(plan) if x[:2] == (16, 1)])
    points = Recording(out).task.points
    runs = [(points[0], 0), (points[-1], 1)]
    monkeypatch.setattr(grid, "spare_runs", lambda *_: [])
    for wanted in (runs[:1], runs):
        monkeypatch.setattr(
            grid, "needed_runs", lambda _, __, known, w=wanted: [x for x in w if x[1] not in known[x[0]]]
        )
        record.main(command)
    timings, (first, second) = (read_rows(out / name) for name in ("timings.jsonl", "curves.jsonl"))
    assert [(row["optimizer"], row["images_per_s"] > 0) for row in timings] == [("recipe", True), ("muon", True)]
    assert ([images for images, _ in first["map50"]], len(first["gradient_noise"])) == ([32, 64, 96, 128], 3)
    assert (second["optimizer"], second["head_prior"], second["gradient_noise"]) == ("muon", True, [])
    cfg.write_text(quick_text(max_batches=8, burn_in=2, steps="6,7"))
    with pytest.raises(SystemExit, match="recorded with another cfg"):
        record.main(command)
