"""Real sweeps of two trials through Darknet and through Ultralytics, on the CPU and offline."""

import shlex
import subprocess

import pytest
import yaml
from mlflow import MlflowClient

from search._cli.main import main
from tests.backends import DARKNET, SIZES, needs_darknet, needs_ultralytics, run_yolo, spied, spying, write_project
from tests.search.commands import result_of, started, wait_for, yolosweep
from tests.search.folders import checkpointed, recorded
from trainers._darknet.architecture import read_architecture
from trainers._darknet.cfg import read_cfg
from trainers._darknet.weights import read_weights

pytestmark = pytest.mark.slow
TWO_TRIALS = "budget: {trials: 2, confirm_seeds: 0}\ngoal: {max_map_drop: 1}\ncpus_per_gpu: 1\nmax_concurrent: 1\n"
RUN = yolosweep("run", "sweep.yaml", "--out", "out")


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def runs_of(result):
    client = MlflowClient(result["mlflow"]["tracking_uri"])
    assert {each.name for each in client.search_experiments()} <= {"Default", result["name"]}
    assert len(client.search_runs([result["mlflow"]["experiment_id"]])) == 1 + len(result["trials"])
    return [client.get_run(trial["mlflow_run_id"]) for trial in result["trials"]]


@needs_darknet
def test_a_sweep_through_darknet_survives_a_kill_and_hands_over_a_command_that_trains(tmp_path, capsys):
    (
        home := tmp_path / "raw images; $(x)"
    ).mkdir()  # Darknet would garble each part of this name if it saw it in a path.
    keys = "search: {global_batch: [4, 8], subdivisions: 1}\nrecovery: {checkpoint_interval: 0s}"
    write_project(home, "darknet", TWO_TRIALS + keys, batch=4, max_batches=400, steps="320,360", learning_rate=0.001)
    data, out = files_of(home / "data"), home / "out"
    with started(RUN, home) as command:
        wait_for(lambda: command.process.poll() is not None or checkpointed(out, "t000"))
        assert command.process.poll() is None, command.output
        command.process.kill()
        wait_for(lambda: not any("detector" in each.info["cmdline"] for each in command.processes()), 30)
    saved = checkpointed(out, "t000")
    with started(RUN, home) as command:
        assert f"t000 baseline goes on from {saved:,} images" in command.finish()

    result, (baseline, linear) = result_of(out), recorded(out)
    assert [(each.status, each.images_seen) for each in (baseline, linear)] == [("finished", 1600)] * 2
    assert (linear.global_batch, linear.learning_rate, linear.updates) == (8, 0.002, 200)
    assert baseline.map50 > 0.05
    first, second = ((out / "trials" / "t000" / name).read_text() for name in ("log.1.txt", "log.txt"))
    assert (" 8 images" in first, " 8 images" in second) == (True, False)
    assert "\nbatch=8\n" in (out / "trials" / "t001" / "net.cfg").read_text()
    assert [run.data.params["arguments.max_batches"] for run in runs_of(result)] == ["400", "200"]
    assert files_of(home / "data") == data
    assert "Darknet draws its random numbers" in (out / "report.html").read_text()

    assert main(["eval", str(out / "best.cfg"), str(out / "best.weights"), str(home / "data" / "data.yaml")]) == 0
    best = next(each for each in (baseline, linear) if each.id == result["best"])
    assert f"{best.map50:.4f}" in capsys.readouterr().out
    # Debian's build may crash as it exits.
    subprocess.run(result["darknet_command"], shell=True, input=b"yes\n", capture_output=True, timeout=300)
    architecture = read_architecture(read_cfg(out / "best.cfg"))
    assert read_weights(out / "backup" / "best_final.weights", architecture, whole=True).seen == 1600

    (other := home / "other").write_text('#!/bin/sh\necho "GPU isn\'t used"\n')
    other.chmod(0o755)
    (home / "sweep.yaml").write_text((home / "sweep.yaml").read_text().replace(f"darknet: {DARKNET}", "darknet: other"))
    with started(RUN, home) as command:
        assert "the program is darknet alexeyab" in command.finish(2)


def test_a_program_that_fails_is_quoted(tmp_path):
    program = tmp_path / "darknet"
    program.write_text("#!/bin/sh\necho \"GPU isn't used\"\necho 'the disk is full'\nexit 3\n")
    program.chmod(0o755)
    keys = "darknet: ./darknet\nsearch: {global_batch: 8, subdivisions: 1}\nrecovery: {retries: 0}"
    keys += "\nbudget: {trials: 1}"  # Under the default budget, the sweep would end with its failed profile.
    path = write_project(tmp_path, "native", keys)
    path.write_text(path.read_text().replace("native", "darknet"))
    with started(RUN, tmp_path) as command:
        assert "Darknet ended with status 3" in command.finish(1)
    assert "the disk is full" in recorded(tmp_path / "out")[0].reason
    assert "the disk is full" in (tmp_path / "out" / "trials" / "t000" / "log.txt").read_text()


@needs_ultralytics
def test_a_sweep_through_ultralytics_records_what_its_optimizer_did(tmp_path, capsys):
    # Two batches of 8 are the nearest to nbs, so Ultralytics steps on 16 images and takes 16/20 of the decay.
    recipe = {"optimizer": "SGD", "batch": 8, "nbs": 20, "lr0": "1e-2", "lrf": 1, "epochs": 3, "warmup_epochs": 0}
    write_project(tmp_path, "ultralytics", TWO_TRIALS + "search: {global_batch: [16, 32], subdivisions: 2}", **recipe)
    data, out = files_of(tmp_path / "data"), tmp_path / "out"
    with started(RUN, tmp_path, spying(tmp_path)) as command:
        output = command.finish()
    result, notes = result_of(out), spied(tmp_path)
    trials = result["trials"]
    assert [note for process in notes for note in process if "network" in note] == []
    assert [(each["status"], each["global_batch"], each["learning_rate"]) for each in trials] == [
        ("finished", 16, 0.16),
        ("finished", 32, 0.32),
    ]
    trainings = [steps for steps in notes if steps[0]["lr"] > 1e-6]  # The others are profiles.
    for trial, steps, run, decay in zip(trials, trainings, runs_of(result), (0.0004, 0.0008), strict=True):
        assert len(steps) == trial["updates"] == 3 * SIZES["train"] // trial["global_batch"]
        for step in steps:
            assert step["passes"] == [trial["micro_batch"]] * trial["subdivisions"]
            # Its loss is the sum over the images, and our rate is for their mean.
            assert step["lr"] * sum(step["passes"]) == pytest.approx(trial["learning_rate"])
            assert step["decay"] == pytest.approx(decay)
        assert float(trial["arguments"]["weight_decay"]) == float(run.data.params["arguments.weight_decay"]) == decay
    assert 0 < trials[1]["clip_factor"] < trials[0]["clip_factor"] < 0.9  # A sum over more images is longer.
    assert "Clipping cut the winner's updates" in output
    assert any("about 233 passes" in each and ": t000 (36), t001 (18). " in each for each in result["caveats"])
    assert files_of(tmp_path / "data") == data
    assert "alexeyab" not in str([run.data for run in runs_of(result)])
    assert not [*tmp_path.glob("runs"), *tmp_path.glob("yolo*")]

    winner = [each["id"] for each in trials].index(result["best"])
    assert (out / "best.pt").read_bytes() == (out / "trials" / f"{result['best']}.pt").read_bytes()
    assert yaml.safe_load((out / "best.yaml").read_text())["nbs"] == trials[winner]["global_batch"]
    assert "the command that trains best.yaml in Ultralytics" in " ".join(output.split())
    assert run_yolo(tmp_path, shlex.split(result["ultralytics_command"])) == trainings[winner]
    assert len(result["ultralytics_command"].split()) == 6
    assert result["mlflow"]["model_uri"]

    with started(yolosweep("train", "out"), tmp_path, spying(tmp_path)) as command:
        command.finish()
    training = result_of(out / "train")
    assert spied(tmp_path) == [trainings[winner]]
    assert training["mlflow"]["tracking_uri"] == result["mlflow"]["tracking_uri"]
    assert [each["file"] for each in training["snapshots"]] == [f"snapshots/{n:012}.pt" for n in (96, 192, 288)]
    assert main(["eval", str(out / "train" / "last.pt"), str(tmp_path / "data" / "data.yaml")]) == 0
    assert "all classes" in capsys.readouterr().out
    (path := tmp_path / "sweep.yaml").write_text(path.read_text().replace("small.yaml", "other.yaml"))
    (tmp_path / "small.yaml").rename(tmp_path / "other.yaml")  # A name may choose the model's scale.
    with started(RUN, tmp_path) as command:
        assert "the model has changed" in command.finish(2)
