"""Runs small real programs through `trainer: command`."""

import json
import os
import pickle
import re
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from textwrap import dedent

import psutil
import pytest

from search._plan.inputs import read_inputs
from tests.backends import COMMAND, only, spec_for, write_command
from tests.search.commands import wait_for
from tests.support import ROOT
from trainers._api.messages import (
    Checkpoint,
    Diverged,
    Evaluated,
    Files,
    Finished,
    Layout,
    Paused,
    Profiled,
    Progress,
    Started,
)
from trainers._api.settings import Settings
from trainers._api.trainer import ProgramError, WinnerConfig, WorkerContext
from trainers._backends.command import trial as command_trial
from trainers._io.errors import OutOfMemory

# It starts a process in a session of its own, with no environment, whose parent is gone at once.
ORPHAN = """
import subprocess
inner = "import subprocess as s; print(s.Popen(['/bin/sleep', '600'], start_new_session=True, env={}, stdout=-3).pid)"
open("orphan", "w").write(subprocess.check_output([sys.executable, "-c", inner], text=True))
"""


class Program:
    def __init__(self, folder, program, **keys):
        self.folder = folder
        self.trainer = pickle.loads(pickle.dumps(read_inputs(write_command(folder, program, **keys)).trainer))
        self.context = WorkerContext((), folder / "scratch")

    def train(self, checkpoint=None, params=None, **options):
        trainer = self.trainer.with_params(params or {})
        return trainer.train(spec_for(trainer, **{"folder": self.folder / "t000"} | options), self.context, checkpoint)

    def failure(self, kind=ProgramError, **options):
        with pytest.raises(kind) as raised:
            list(self.train(**options))
        return str(raised.value)


def is_gone(folder):
    return not psutil.pid_exists(int((folder / "orphan").read_text()))


def test_a_trial_reports_its_metrics_and_times_neither_start_up_nor_evaluations(tmp_path):
    program = """
        time.sleep(1)
        report(0)
        time.sleep(0.5)
        for seen in range(250, 1001, 250):
            time.sleep(0.25)
            report(seen, loss=1 / seen, grad_norm=float("inf"))
            time.sleep(0.4)
            report(seen, accuracy=seen / 10)
        print("done")
    """
    reports = list(Program(tmp_path, program).train())
    scores, last = only(reports, Evaluated), only(reports, Progress)[-1]
    assert isinstance(reports[-1], Finished)
    assert [(each.images_seen, each.score.metrics) for each in scores] == [
        (seen, {"accuracy": seen / 10}) for seen in (250, 500, 750, 1000)
    ]
    assert all(each.eval_s > 0.3 for each in scores)
    assert (last.images_seen, last.updates, last.metrics) == (1000, 100, {"loss": 0.001, "accuracy": 100})
    assert 650 < last.images_per_s < 1100
    assert last.peak_memory_mib > 1
    assert only(reports, Files)[-1].contents == {"log.txt": b"done\n"}


def test_values_arrive_as_arguments_and_the_program_sees_none_of_our_other_packages(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("RAY_ADDRESS", "ours")
    monkeypatch.setenv("RANK", "3")
    program = """
        from importlib.util import find_spec
        found = [name for name in ("search", "trainers", "numpy") if find_spec(name)]
        json.dump([sys.argv[1:], trial, found, os.environ.get("RAY_ADDRESS")], open("seen.json", "w"))
        report(0); time.sleep(0.2); report(images, accuracy=1)
    """
    text = "a b; $(touch x) {seed} '"
    command = [sys.executable, "-S", "train.py", "--note={note}", "{micro_batch}", "{amp}", "{{note}}", "${HOME}"]
    recipe = {"global_batch": 10, "learning_rate": 0.1, "images": 1000, "note": "plain", "amp": True}
    subject = Program(tmp_path, program, command=command, recipe=recipe)
    assert isinstance(list(subject.train(params={"note": text}, layout=(1, 20, 2), seed=7))[-1], Finished)
    arguments, trial, found, address = json.loads((tmp_path / "seen.json").read_text())
    assert arguments == [f"--note={text}", "10", "true", "{note}", "${HOME}"]
    assert trial.pop("port") > 1023
    assert trial == recipe | {
        **{"gpus": 1, "global_batch": 20, "subdivisions": 2, "micro_batch": 10, "learning_rate": 0.2, "seed": 7},
        **{"note": text, "folder": str(tmp_path / "t000" / "output")},
    }
    assert (found, address) == ([], None)


def test_several_ranks_may_all_report_and_a_flood_of_lines_is_thinned(tmp_path):
    program = """
        for seen in range(1, 1001):
            time.sleep(0.0003)
            for lag in (0, 0, 3):
                report(max(0, seen - lag), accuracy=max(0, seen - lag))
    """
    reports = list(Program(tmp_path, program).train(evaluate_at=(333,)))
    scores = {each.images_seen: each.score.metrics["accuracy"] for each in only(reports, Evaluated)}
    assert list(scores) == sorted(scores) == list(scores.values())
    assert {333, 1000} <= set(scores)
    assert 150 < len(only(reports, Evaluated)) == len(scores) < 210
    assert len(only(reports, Progress)) < 500


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        ("pass", "ended and reported nothing"),
        ("report(500, accuracy=1)", "ended at 500 of 1,000 images"),
        ("report(2000, accuracy=1)", "went on to 2,000 images, past the trial's 1,000"),
        ("report(1000, acuracy=1)", "never reported accuracy (did you mean 'acuracy'?)"),
        ("report(500, accuracy=1); report(1000, loss=1)", "last reported accuracy at 500 of 1,000 images"),
        (
            "report(0); open(os.environ['YOLOSWEEP_REPORT'], 'a').write('acc 1')",
            "bad line 2 to YOLOSWEEP_REPORT, as it",
        ),
        ("report(1000, accuracy=1); sys.exit(3)", "ended with status 3"),
        ("os.kill(os.getpid(), 9)", "was killed by SIGKILL"),
        ("report(10); time.sleep(600)", "hung and was killed: it neither printed nor reported for 1 s"),
        ("report(10)\nwhile True: print('last words'); time.sleep(0.1)", "did not report for 2 s"),
    ],
)
def test_a_faulty_program_is_named_with_its_last_output(tmp_path, monkeypatch, program, cause):
    monkeypatch.setattr(command_trial, "_TIMEOUTS_WHILE_PRINTING", 2)
    subject = Program(tmp_path, f"print('first words\\nlast words')\n{program}", recovery={"stall_timeout": "1s"})
    *earlier, last = subject.failure().splitlines()
    assert last.startswith("train.py ")
    assert cause in last
    assert last.endswith("Its last output: last words")
    assert "last words" in earlier


def test_a_program_that_never_reads_a_value_without_a_placeholder_is_caught(tmp_path):
    (probe := tmp_path / "probe").write_text("x")
    os.utime(probe, (0, probe.stat().st_mtime))
    if probe.read_text() and not probe.stat().st_atime:
        pytest.skip("needs a disk that keeps access times")
    program = "import time, yolosweep as y\ny.report(0); time.sleep(0.2); y.report(1000, accuracy=1)"
    subject = Program(tmp_path, program, start="")
    assert isinstance(list(subject.train())[-1], Finished)
    assert 'without having read YOLOSWEEP_TRIAL. Read that, or add "{dropout}"' in subject.failure(
        params={"dropout": 0.3}, folder=tmp_path / "t001"
    )
    assert 'add "{micro_batch}"' in subject.failure(layout=(2, 10, 1), folder=tmp_path / "t002")


@pytest.mark.parametrize("name", ["accuracy", "train/loss"])
def test_a_loss_or_the_metric_that_is_not_finite_is_divergence(tmp_path, name):
    *_, last = Program(tmp_path, f"{ORPHAN}report(20, **{{'{name}': float('nan')}}); time.sleep(600)").train()
    assert last == Diverged(f"{name} became NaN or infinite by 20 images")
    assert is_gone(tmp_path)


def test_running_out_of_memory_is_an_outcome(tmp_path):
    assert Program(tmp_path, "bytearray(2**60)").failure(OutOfMemory) == "train.py ran out of memory"


def test_on_a_gpu_only_its_own_memory_counts_as_full(tmp_path):
    program = """
        assert os.environ["CUDA_VISIBLE_DEVICES"] == "GPU-a,GPU-b"
        sys.exit("MemoryError" if trial["seed"] else "torch.OutOfMemoryError: CUDA out of memory")
    """
    subject = Program(tmp_path, program)
    subject.context = replace(subject.context, gpus=("GPU-a", "GPU-b"))
    assert subject.failure(OutOfMemory) == "train.py ran out of GPU memory"
    assert subject.failure(seed=1).endswith("ended with status 1. Its last output: MemoryError")


@pytest.mark.parametrize(
    "end", ["report(0); time.sleep(0.2); report(1000, accuracy=1)", "report(500, accuracy=1); time.sleep(600)"]
)
def test_no_process_outlives_a_trial_that_ends_or_is_pruned(tmp_path, end):
    with closing(Program(tmp_path, ORPHAN + end).train()) as reports:
        assert any(isinstance(report, Evaluated) for report in reports)
    assert is_gone(tmp_path)


def test_no_process_outlives_a_worker_that_is_killed_with_its_children(tmp_path):
    Program(tmp_path, f"{ORPHAN}time.sleep(600)")
    worker = (
        "import os, sys, time; from trainers._backends.command.process import Process\n"
        "kept = Process(sys.argv[2:], sys.argv[1], os.environ | {'YOLOSWEEP_TRIAL': 'trial.json'}); time.sleep(600)"
    )
    (tmp_path / "trial.json").write_text('{"images": 1}')
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen([sys.executable, "-c", worker, tmp_path, *COMMAND], env=variables) as process:
        try:
            wait_for(lambda: (tmp_path / "orphan").read_text(), 60)
            assert not is_gone(tmp_path)
            for child in psutil.Process(process.pid).children():
                child.kill()
        finally:
            process.kill()
    assert wait_for(lambda: is_gone(tmp_path), 10)


RESUMING = """
    import signal
    path = os.path.join(trial["folder"], "seen")
    seen = int(open(path).read()) if os.path.exists(path) else 0
    signal.signal(signal.SIGTERM, lambda *_: (open(path, "w").write(str(seen)), sys.exit(1)))
    print("from", seen)
    while seen < images:
        time.sleep(0.1)
        seen += 100
        report(seen, accuracy=seen)
        time.sleep(600 * (seen == 500 and not os.path.exists(path)))
    open(path, "w").write(str(seen))
"""


def test_an_interrupted_program_may_save_and_goes_on_from_its_own_folder(tmp_path):
    subject, first = Program(tmp_path, RESUMING), []
    for report in subject.train():
        first.append(report)
        if isinstance(report, Evaluated) and report.images_seen == 500:
            subject.context.checkpoint_wanted.set()
    assert isinstance(first[-1], Paused)
    subject.context = replace(subject.context, checkpoint_wanted=threading.Event())
    second = list(subject.train(only(first, Checkpoint)[-1].content))
    assert only(second, Started)[0].images_seen == 500
    assert [each.images_seen for each in only(second, Evaluated)] == [600, 700, 800, 900, 1000]
    assert only(second, Progress)[-1].train_s > only(first, Progress)[-1].train_s

    # The driver may be killed after the program has ended. That then has nothing more to report.
    third = list(subject.train(only(second, Checkpoint)[0].content))
    assert only(third, Files)[-1].contents == {"log.txt": b"from 1000\n"}
    assert [each.score.metrics for each in only(third, Evaluated)] == [{"accuracy": 1000}]
    assert only(third, Progress)[-1].images_per_s


SAVING_AT_THE_END = """
    saved = os.path.join(trial["folder"], "saved")
    start = int(open(saved).read()) if os.path.exists(saved) else 0
    print("from", start)
    for seen in range(start, images + 1, 250):
        time.sleep(0.06)
        report(seen, accuracy=seen)
    open(saved, "w").write(str(images + PAST_THE_END))
"""


@pytest.mark.parametrize("past_the_end", [0, 1], ids=["reports its end again", "reports nothing more"])
def test_a_program_that_ended_before_its_speed_was_saved_starts_again(tmp_path, past_the_end):
    program = SAVING_AT_THE_END.replace("PAST_THE_END", str(past_the_end))
    subject, folder = Program(tmp_path, program), tmp_path / "t000"
    list(subject.train())  # The driver is killed, and saves none of this.
    for number in (1, 2):
        lines = (folder / "report.jsonl").read_text()
        reports = list(subject.train())
        assert isinstance(reports[-1], Finished) and only(reports, Progress)[-1].images_per_s
        assert only(reports, Files)[-1].contents == {"log.txt": b"from 0\n"}
        aside = folder / f"untimed{number}"
        assert (aside / "output" / "saved").exists() and (aside / "report.jsonl").read_text().startswith(lines)
        assert (aside / "log.txt").read_text() == f"from {1000 + past_the_end}\n"


def test_a_program_that_can_never_be_timed_starts_again_only_once_and_earns_no_retry(tmp_path):
    subject, first, second = Program(tmp_path, "report(250, accuracy=1)"), [], []
    with pytest.raises(ProgramError, match="ended at 250"):
        first.extend(subject.train())
    with pytest.raises(ProgramError, match="ended at 250"):
        second.extend(subject.train(only(first, Checkpoint)[-1].content))
    assert (only(second, Checkpoint), len(list(tmp_path.glob("t000/untimed*")))) == ([], 1)


def test_a_profile_is_brief_and_has_an_empty_folder_and_the_recipes_rate(tmp_path, monkeypatch):
    monkeypatch.setattr(command_trial, "_PROFILE_S", 1.0)
    program = """
        assert not os.listdir(trial["folder"]) and trial["learning_rate"] == 0.1
        open(os.path.join(trial["folder"], "checkpoint"), "w")
        time.sleep(1)
        for seen in range(1, images):
            time.sleep(0.1)
            report(seen, loss=float("nan"))
    """
    subject = Program(tmp_path, program)
    (tmp_path / "t000" / "output").mkdir(parents=True)
    (tmp_path / "t000" / "output" / "checkpoint").touch()
    spec = replace(spec_for(subject.trainer, folder=tmp_path / "t000"), learning_rate=0)
    reports = list(subject.trainer.profile(spec, subject.context, "speed"))
    assert len(only(reports, Started)) == 1
    assert isinstance(reports[-1], Profiled)
    assert 6 < reports[-1].images_per_s[0] < 11
    assert list((tmp_path / "scratch").iterdir()) == []


UNFLUSHED = """
    with open(os.environ["YOLOSWEEP_REPORT"], "a") as file:
        for seen in range(0, images + 1, 100):
            time.sleep(0.02)
            print(json.dumps({"images_seen": seen, "accuracy": 1}), file=file)
"""


@pytest.mark.parametrize(
    ("program", "cause"),
    [("report(images, accuracy=1)", "it reports only once"), (UNFLUSHED, "its lines came at once.* after each line")],
)
def test_a_program_that_cannot_be_timed_fails_and_has_no_score(tmp_path, program, cause):
    subject, reports = Program(tmp_path, program), []
    for run in (subject.train(), subject.trainer.profile(spec_for(subject.trainer), subject.context, "speed")):
        with pytest.raises(ProgramError, match=f"cannot be timed, as {cause}"):
            reports.extend(run)
    assert only(reports, Evaluated) == []


def test_the_program_gets_the_users_variables_and_none_of_ours(tmp_path):
    driver = """
        import os, pathlib, yolosweep_start
        yolosweep_start.prepare()
        from trainers._backends.command.environment import Exchange
        import cv2, json, search._mlflow
        os.environ |= {"PYTHONBREAKPOINT": "ray.util.rpdb.set_trace", "SPT_NOENV": "1", "LD_LIBRARY_PATH": "ours:"}
        exchange = Exchange(pathlib.Path(), pathlib.Path("report"), {"port": 1, "gpus": 1}, {})
        print(json.dumps(exchange.variables((), 1, None)))
    """
    own = {"PYTHONBREAKPOINT": "0", "MLFLOW_DISABLE_TELEMETRY": "false", "MLFLOW_HTTP_REQUEST_TIMEOUT": "7", "A": "b"}
    given = own | {"PYTHONPATH": str(ROOT), "YOLOSWEEP_NOTIFY": "secret", "LC_CTYPE": "C.UTF-8"}
    seen = json.loads(subprocess.check_output([sys.executable, "-c", dedent(driver)], cwd=tmp_path, env=given))
    for_trial = r"(PET_|MASTER_).*|.*_IFNAME|YOLOSWEEP_(TRIAL|REPORT)|CUDA_VISIBLE_DEVICES|OMP_.*|PYTHONPATH|LC_CTYPE"
    assert {name: value for name, value in seen.items() if not re.fullmatch(for_trial, name)} == own


def test_a_program_of_whole_epochs_may_drop_each_last_batch(tmp_path):
    program = "for epoch in range(1, trial['epochs'] + 1): time.sleep(0.06); report(epoch * 90, accuracy=epoch)"
    recipe = {"global_batch": 30, "learning_rate": 0.1, "epochs": 10, "images_per_epoch": 100}
    *_, last = only(list(Program(tmp_path, program, recipe=recipe).train(images=450)), Evaluated)
    assert (last.images_seen, last.score.metrics) == (500, {"accuracy": 5})


def test_the_winners_command_runs_in_a_shell_with_its_values(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    (home := tmp_path / "a b; $(x)").mkdir()
    (out := home / "out").mkdir()
    program = "json.dump([sys.argv[1:], trial], open(os.path.join(trial['folder'], 'seen'), 'w')); report(1, a=2)"
    program += "; assert (os.environ['MASTER_ADDR'], os.environ['MASTER_PORT']) == ('127.0.0.1', str(trial['port']))"
    recipe = {"global_batch": 10, "learning_rate": 0.1, "images": 1000, "note": "plain"}
    subject = Program(home, program, command=[sys.executable, "-S", "train.py", "{note}", "{images}"], recipe=recipe)
    trainer = subject.trainer.with_params({"note": "`id` 'x'"})
    settings = {"layout": Layout(1, 40, 1), "learning_rate": 0.3, "settings": Settings(length_factor=0.5)}
    winner = WinnerConfig(**settings, origin="", device="cpu", cpus=1, seed=4, output=out / "full")
    (out / "best.json").write_text(trainer.recipe_of(winner))
    trainer.write_extra_files(out)
    subprocess.run(["sh", "-c", trainer.train_command(winner, out, None).command], cwd=Path.home(), check=True)
    arguments, trial = json.loads((out / "full" / "seen").read_text())
    assert arguments == ["`id` 'x'", "520"]
    assert (trial["global_batch"], trial["learning_rate"], trial["seed"]) == (40, 0.3, 4)
