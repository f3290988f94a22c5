"""`train` up to the start of Ray, and then driven by made-up reports."""

import json
import shutil
import signal
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from search._cli.main import main
from search._core.errors import SweepError
from search._core.trial import Lost
from search._driver.retrain.claim import judge
from search._driver.retrain.display import outlook, plan_lines, summary
from search._driver.retrain.results import TrainingResults, measured_time_s
from search._driver.retrain.winner import inputs_of, read_winner
from search._store.folder import claimed
from search._store.remote import lease
from tests.search.builders import plan_of, trial
from tests.search.commands import result_of, write_sweep
from tests.search.emulated import SPACE, muon_trials
from tests.search.reports import evaluated, progress
from tests.search.trainings import TRAINING, store_finished, training, update_state
from tests.support import demo_text
from trainers._api.messages import Checkpoint, Diverged, Finished, Layout, Started
from trainers._io.errors import InputError

SHORT = "budget: {images: 3200}\nstorage: store"


@pytest.fixture(autouse=True)
def swept(tmp_path, monkeypatch):
    """A sweep of shortened trials in `out`, which t002 has won on 2 GPUs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(lease, "_WATCH_S", 0)
    plan = plan_of(tmp_path, SHORT)
    trials = [
        trial("t000", 0.8, 100, (1, 16, 2), role="baseline", at=3200),
        trial(
            "t002", 0.8, 400, (2, 64, 1), at=3200, images_seen=3200, map50_95=0.4, learning_rate=0.008, lr_factor=0.5
        ),
    ]
    store_finished(plan, trials)


def score(run, *scores, attempt="first"):
    """Reports evaluations whose weights name their attempt and image count."""
    for images, map50 in scores:
        run.controller.receive("t002", progress(images))
        run.controller.receive("t002", replace(evaluated(images, map50), weights=f"{attempt} {images}".encode()))


def weights(folder=TRAINING):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*.weights")}


def test_the_winner_gets_the_whole_schedule_and_as_many_evaluations_as_were_predicted():
    with training() as run:
        spec = run.plan.spec(run.started)
    assert (run.started.id, spec.layout, spec.learning_rate) == ("t002", Layout(2, 64, 1), 0.008)
    assert (spec.schedule.images, spec.schedule.warmup, spec.schedule.milestones) == (12800, 1280, (10240, 11520))
    assert spec.evaluate_at == (2176, 4288, 6400, 8576, 10688, 12800)
    long = replace(run.plan, workload=replace(run.plan.workload, evaluations=25))
    assert sorted(long.snapshots) == list(range(512, 12801, 1536))


def test_the_first_line_names_the_warm_up_of_the_whole_training(tmp_path):
    shutil.rmtree("out")
    winner = trial("t001", 0.8, 400, (2, 32, 1), at=3200, warmup_updates=25)
    store_finished(plan_of(tmp_path, SHORT), [trial("t000", 0.8, 100, (1, 16, 2), role="baseline", at=3200), winner])
    with training() as run:
        assert run.started.warmup_updates == 100
        assert "warm-up of 100 updates" in plan_lines(run.plan)


def test_a_winner_with_muon_trains_at_its_own_length_and_leaves_a_cfg_for_darknet(tmp_path):
    shutil.rmtree("out")
    plan = plan_of(tmp_path, SPACE)
    store_finished(plan, muon_trials(plan))
    winner = read_winner(Path("out")).trial
    with training(gpus=4, cpus=16) as run:
        spec = run.plan.spec(run.started)
        assert (run.plan.space.optimizers, run.plan.space.lengths) == (("recipe",), (1,))
        assert "Muon, length ×0.5" in plan_lines(run.plan)
        assert "\n6,400 images, in a predicted 25 s; 3 evaluations and 3 snapshots" in plan_lines(run.plan)
        run.controller.receive("t005", Checkpoint(1024, b"state"))
    assert (spec.settings, spec.learning_rate) == (winner.settings, winner.learning_rate)
    assert (spec.schedule, spec.evaluate_at) == (plan.spec(winner).schedule, (2176, 4288, 6400))
    with training(gpus=4, cpus=16) as run:
        assert (run.started.images_seen, run.plan.spec(run.started)) == (1024, spec)
        for report in (progress(6400), replace(evaluated(6400, 0.8), weights=b"last"), Finished(b"last")):
            run.controller.receive("t005", report)
        assert (run.controller.start_next(), run.controller.exhausted) == (None, True)
        run.results.conclude()
    result = result_of(TRAINING)
    assert (result["images"], result["trial"]["optimizer"], result["predicted_time_s"]) == (
        6400,
        "muon",
        pytest.approx(6400 / 300 + 3, rel=1e-3),
    )
    assert (TRAINING / "best.cfg").read_bytes() == Path("out/best.cfg").read_bytes()
    assert "They are those of t002" in result["caveats"][-1]


def test_a_long_training_is_compiled_although_its_sweep_was_not(tmp_path):
    shutil.rmtree("out")
    plan = plan_of(tmp_path, SHORT, cfg=demo_text(max_batches=10**8))
    store_finished(plan, [trial("t000", 0.8, layout=(1, 16, 2), role="baseline")])
    for _ in range(2):
        with training() as run:
            assert (plan.execution, run.plan.execution) == ("graphed", "compiled")


def test_a_finished_training_has_its_snapshots_and_leaves_the_sweep_as_it_was():
    before = {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}
    with training(every=5000) as run:
        score(run, (2176, 0.5), (5056, 0.6), (6400, 0.9), (10048, 0.7), (12800, 0.8))
        run.controller.receive("t002", Finished(b"first 12800"))
        run.controller.check_outcome()
        run.results.conclude()
        text = summary(run.plan, run.database.trial("t002"), 9)
    snapshots = {f"snapshots/{images:012}.weights": f"first {images}" for images in (5056, 10048, 12800)}
    named = {"best.weights": "first 6400", "last.weights": "first 12800"}
    assert weights() == snapshots | named | {"scored/000000006400.weights": "first 6400"}
    result = result_of(TRAINING)
    assert [(each["file"], each["map50"]) for each in result["snapshots"]] == [
        *zip(snapshots, (0.6, 0.7, 0.8), strict=True)
    ]
    assert (result["status"], result["time_s"], result["predicted_time_s"]) == ("finished", 1 + 5, 12800 / 400 + 6)
    assert [line.split() for line in text.splitlines()[1:3]] == [
        *(["final", "12,800", "0.800", "0.400"], ["best", "6,400", "0.900", "0.450"])
    ]
    assert "took a measured 6.0 s.\nThe sweep predicted 38.0 s, with 6 evaluations." in text
    assert (TRAINING / "best.cfg").read_bytes() == before[Path("out/best.cfg")]
    assert {path: path.read_bytes() for path in before} == before
    with training() as run:
        assert (run.started, run.controller.exhausted, run.plan.snapshot_every) == (None, True, 5000)


def test_weights_stay_those_that_were_scored_wherever_the_driver_dies(monkeypatch):
    with training() as run:
        run.controller.receive("t002", Checkpoint(1024, b"state"))
        score(run, (2176, 0.5))
        with monkeypatch.context() as dying:
            dying.setattr(TrainingResults, "write", lambda self: None)
            score(run, (4288, 0.7))
        run.results.keep_scored(replace(evaluated(6400, 0.9), weights=b"never recorded"))
    with training() as run:
        assert run.started.images_seen == 1024
        score(run, (2176, 0.95), (4288, 0.1), attempt="second")
        assert set(weights().values()) == {"first 2176", "first 4288"}
        score(run, (6400, 0.6), attempt="second")
    assert (weights()["best.weights"], weights()["last.weights"]) == ("first 4288", "second 6400")
    assert [each["map50"] for each in result_of(TRAINING)["snapshots"]] == [0.5, 0.7, 0.6]


def test_another_machine_goes_on_from_storage():
    shutil.copytree("out", "elsewhere")
    with training(every=4288) as run:
        for point in ((2176, 0.9), (4288, 0.5), (6400, 0.6), (8576, 0.7)):
            score(run, point)
            run.controller.receive("t002", Checkpoint(point[0], b"state"))
            run.backup.save_now("t002")
    [stored] = Path("store/sweep").glob("*.train/*/")
    assert set(weights(stored).values()) == {"first 2176", "first 4288", "first 8576"}
    (stored / "snapshots/000000012800.weights").write_text("its score was lost")
    with training("elsewhere") as run:
        assert run.started.images_seen == 8576
        assert weights(Path("elsewhere/train")) == weights()
        score(run, (12800, 0.8), attempt="second")
        run.controller.receive("t002", Finished(b""))
    assert set(weights(stored).values()) == {"first 2176", "first 4288", "first 8576", "second 12800"}


def test_divergence_is_final_and_keeps_the_snapshots():
    with training() as run:
        score(run, (2176, 0.5))
        run.controller.receive("t002", Diverged("the loss became NaN"))
    with training() as run, pytest.raises(SweepError, match=r"diverged: .* search.lr_factor.high below 0.5 "):
        run.controller.check_outcome()
    assert weights() == dict.fromkeys(("best.weights", "last.weights", "snapshots/000000002176.weights"), "first 2176")
    assert (run.started, result_of(TRAINING)["status"]) == (None, "diverged")


def status(capsys, folder="out"):
    capsys.readouterr()
    assert main(["status", folder, "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert main(["status", folder]) == 0
    return document, capsys.readouterr().out


def test_status_shows_a_training_while_it_runs_after_a_kill_and_at_its_end(capsys):
    assert status(capsys)[0]["training"] is None
    with training() as run:
        score(run, (2176, 0.6), (4288, 0.5))
        run.controller.receive("t002", progress(4800))
        document, text = status(capsys)
        assert outlook(run.plan, run.database.trials)[0] in text
    assert (document["status"], document["training"]["status"]) == ("finished", "running")
    assert document["training"]["predicted_time_left_s"] == pytest.approx(8000 / 100 + 4 * 1)
    assert text.endswith(
        "4,800 of 12,800 images, a predicted 85 s left\n"
        "Latest mAP@0.5 0.500, at 4,288 images\nBest mAP@0.5 0.600, at 2,176 images\n"
    )
    document, text = status(capsys, "out/train")
    assert text.startswith("Training of t002: interrupted\n2 GPUs, global batch 64") and "`yolosweep train`" in text
    assert document == status(capsys)[0]["training"]
    with training() as run:
        score(run, (12800, 0.8))
        run.controller.receive("t002", Finished(b"first 12800"))
        run.results.conclude()
    document, text = status(capsys, "out/train")
    assert (document["status"], document["predicted_time_left_s"]) == ("finished", None)
    assert document["last"] == result_of(TRAINING)["last"] and result_of(TRAINING)["claim"]["text"] in text


def test_status_reads_a_training_that_names_only_the_recipes_length(capsys):
    with training() as run:
        score(run, (12800, 0.8))
        run.results.conclude()
    stored = {key: value for key, value in result_of(TRAINING).items() if key not in ("images", "evaluate_at")}
    (TRAINING / "result.json").write_text(json.dumps(stored))
    assert status(capsys)[0]["training"]["images"] == 12800


def test_status_does_not_offer_to_resume_a_diverged_training(capsys):
    with training() as run:
        run.controller.receive("t002", Diverged("the loss became NaN"))
    document, text = status(capsys, "out/train")
    assert (document["status"], document["reason"]) == ("diverged", "the loss became NaN") and "resume" not in text


def test_a_lack_of_memory_costs_no_checkpoint_and_a_crash_is_retried():
    with training() as run:
        run.controller.receive("t002", Checkpoint(1024, b"state"))
        run.controller.receive("t002", Lost("oom", "CUDA out of memory"))
        with pytest.raises(SweepError, match=r"t002 ran out of memory: .* run the same command again"):
            run.controller.check_outcome()
    with training() as run:
        assert (run.started.images_seen, run.started.restarts) == (1024, 1)
        run.controller.receive("t002", Lost("failed", "the node died"))
        assert run.controller.start_next().restarts == 2


def test_a_new_winner_is_refused_until_fresh_sets_the_training_aside():
    with training() as run:
        score(run, (2176, 0.5))
    before = weights()
    update_state(best="t000")
    with pytest.raises(InputError, match=r"winner is t000, and this trains t002\. Add --fresh"), training():
        pass
    with training(fresh=True) as run:
        assert (run.started.id, run.started.restarts) == ("t000", 0)
    assert (weights(Path("out/train.old1")), weights()) == (before, {})


def test_a_training_goes_on_only_in_its_own_precision():
    with training() as run:
        run.controller.receive("t002", Started("a GPU", "bf16", "nccl", {}))
    with training() as run, pytest.raises(InputError, match=r"precision is fp16 .* set the training aside"):
        run.controller.receive("t002", Started("a GPU", "fp16", "nccl", {}))


@pytest.mark.parametrize(
    ("text", "cfg", "options", "words"),
    [
        (SHORT, demo_text(max_batches=900), {}, r"net.cfg:16: max_batches is 900, and was 800\. t002 did not win"),
        ("seed: 1", None, {}, "seed is 1, and was 0"),
        (SHORT, None, {"gpus": 0}, "t002 needs 2 GPUs, and there is room for 2 CPU ranks"),
        (SHORT, None, {"cpus": 4}, "needs 2 GPUs of 4 cores each, .* Set a lower cpus_per_gpu"),
        (SHORT, None, {"every": 10}, "less than one update of batch 64"),
    ],
    ids=["cfg", "seed", "device", "cores", "interval"],
)
def test_what_does_not_fit_the_winner_is_refused_by_name(tmp_path, text, cfg, options, words):
    write_sweep(tmp_path, text, cfg)
    with pytest.raises(InputError, match=words), training(**options):
        pass
    assert not TRAINING.exists()


def test_snapshots_that_would_fill_the_disk_are_refused(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100 * len(b"short")))
    with pytest.raises(InputError, match="200 snapshots need"), training(every=64):
        pass


def test_the_sweep_file_is_found_after_a_move_or_else_asked_for(tmp_path):
    (moved := tmp_path / "project").mkdir()
    for name in ("out", "sweep.yaml", "net.cfg"):
        Path(name).rename(moved / name)
    assert inputs_of(read_winner(moved / "out"), None).file.path == moved / "sweep.yaml"
    (moved / "out").rename("out")
    with pytest.raises(InputError, match="Give its path as --sweep"), training():
        pass
    with training(sweep_file=write_sweep(moved, "cpus_per_gpu: 1"), cpus=2) as run:
        assert "The prediction was for other conditions: cpus_per_gpu 4." in run.results.caveats()


def test_a_training_is_never_taken_for_a_sweep(capsys):
    with training():
        pass
    assert main(["train", str(TRAINING)]) == main(["run", "sweep.yaml", "--out", str(TRAINING)]) == 2
    assert capsys.readouterr().err.count("holds a training, and not a sweep") == 2


def test_a_folder_without_a_winner_to_train_exits_2(capsys):
    def refusal(folder="out"):
        assert main(["train", folder]) == 2
        return capsys.readouterr().err

    assert "nowhere: holds no sweep" in refusal("nowhere")
    with claimed(Path("out")):
        assert "another process is running this sweep or its training" in refusal()
    update_state(best=None, reason="No winner: no trial finished.")
    assert "out: there is nothing to train. No winner: no trial finished." in refusal()
    update_state(status="interrupted")
    assert "out: the sweep has not finished" in refusal()
    assert not any(path.exists() for path in (Path("nowhere"), TRAINING))


@pytest.mark.parametrize(
    ("images", "map50", "train_s", "held", "words"),
    [
        (12800, 0.795, 30, True, "claim held: the final mAP@0.5 is 0.795, and the goal needs 0.790"),
        (12800, 0.7, 30, False, "Keep your recipe, or sweep again with search.global_batch below 64"),
        (12800, 0.785, 30, False, "may be the seed's luck"),
        (12800, 0.8, 90, False, "it took 91.0 s, against a predicted 38.0 s"),
        (3200, 0.9, 30, None, "Compare that with a whole training of your own recipe"),
        (3200, 0.7, 30, False, "did not hold"),
    ],
)
def test_a_training_ends_by_saying_whether_the_claim_held(images, map50, train_s, held, words):
    winner = read_winner(Path("out"))
    winner.state["sweep"]["budget"]["images"] = images
    ended = trial("t002", map50, role="train", train_s=train_s)
    claim = judge(winner, ended, measured_time_s(ended))
    assert (claim.held, words in claim.text) == (held, True), claim.text
