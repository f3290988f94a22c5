"""Real sweeps in which something goes wrong."""

import os
import resource
import shutil
import signal
import subprocess
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import pytest
from mlflow import MlflowClient

from search._store.database import SweepDatabase
from tests.search.cluster import ray_cluster
from tests.search.commands import result_of, started, wait_for, write_sweep, yolosweep
from tests.search.folders import checkpointed, has_trained, recorded, weights_of, write_demo_sweep
from tests.search.instant import empty_store
from tests.support import ROOT, demo_text, quick_text

pytestmark = pytest.mark.slow
RUN = yolosweep("run", "sweep.yaml", "--out", "out")
ONE_THREAD = "cpus_per_gpu: 1\nmax_concurrent: 1"
ENDLESS = f"search: {{gpus: [1]}}\nbudget: {{trials: 2, images: 10000000}}\n{ONE_THREAD}"
ONE_LAYOUT = f"search: {{gpus: [1], global_batch: [16]}}\n{ONE_THREAD}"


@pytest.fixture(autouse=True)
def ready_store(tmp_path, tmp_path_factory):
    (tmp_path / "mlruns").mkdir()
    shutil.copy(empty_store(tmp_path_factory.getbasetemp()), tmp_path / "mlruns")


def outcomes(result):
    return [(trial["role"], trial["status"]) for trial in result["trials"]]


def run_statuses(result):
    runs = MlflowClient(result["mlflow"]["tracking_uri"]).search_runs([result["mlflow"]["experiment_id"]])
    return sorted(run.info.status for run in runs)


def test_out_of_memory_is_an_outcome_that_rules_out_layouts(tmp_path):
    # A detour of 4 MiB per image, which a micro-batch of 1,024 cannot allocate under the limit below.
    cfg = demo_text(batch=8, subdivisions=1).replace(
        "[shortcut]", "[upsample]\nstride=23\n[route]\nlayers=-2\n[shortcut]"
    )
    sweep = "search: {gpus: [1], global_batch: [8, 1024], subdivisions: [1]}\n"
    sweep += "budget: {trials: 3, images: 1024, confirm_seeds: 0}"
    write_sweep(tmp_path, f"{sweep}\n{ONE_THREAD}", cfg.replace("from=-2", "from=-4"))
    limit = (4 * 2**30,) * 2
    with started(RUN, tmp_path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, limit)) as command:
        command.finish()
    result = result_of(tmp_path / "out")
    assert outcomes(result)[:2] == [("baseline", "finished"), ("linear", "oom")]
    assert "allocate" in result["trials"][1]["reason"]
    assert result["trials"][1]["images_per_s"] is None
    assert [each["status"] for each in result["profiles"]] == ["finished", "oom"]
    assert result["trials"][2]["micro_batch"] == 8
    assert result["trials"][2]["status"] in ("finished", "pruned")


def test_a_sweep_that_diverges_names_no_winner_and_reports_an_oversized_layout(tmp_path):
    sweep = "search: {gpus: [1, 4096], global_batch: [16, 32], subdivisions: [2], optimizer: recipe}\n"
    sweep += "budget: {trials: 4, images: 1600}"
    write_sweep(tmp_path, f"{sweep}\ncpus_per_gpu: 1", demo_text(learning_rate=1000000))
    with started(RUN, tmp_path) as command:
        output = command.finish()
    result = result_of(tmp_path / "out")
    assert "sweep.yaml:3: there is room for" in output.partition("t000")[0]
    assert {trial["status"] for trial in result["trials"]} == {"diverged"}
    assert result["trials"][1]["started_at"] < result["trials"][0]["ended_at"], "they ran side by side"
    assert (result["status"], result["best"]) == ("finished", None)
    assert "diverged" in result["reason"]
    assert not (tmp_path / "out" / "best.cfg").exists()


_BROKEN_ALL_REDUCE = """
import importlib.abc, os, sys

class Breaker(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        dist = sys.modules.get("torch.distributed")
        if name.startswith("trainers.") and hasattr(dist, "all_reduce"):
            sys.meta_path.remove(self)
            real = dist.all_reduce

            def all_reduce(tensor):
                if dist.get_world_size() > 1 and os.environ.get("NCCL_P2P_DISABLE") != "1":
                    raise RuntimeError("the link is down")
                real(tensor)

            dist.all_reduce = all_reduce

sys.meta_path.insert(0, Breaker())
"""


def test_a_rank_count_that_cannot_all_reduce_is_dropped_and_named_until_it_works(tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(_BROKEN_ALL_REDUCE)
    search = "search: {gpus: [1, 2], global_batch: [16], subdivisions: [2]}"
    write_sweep(tmp_path, f"{search}\nbudget: {{trials: 3, images: 320, confirm_seeds: 0}}", quick_text())
    broken = {"PYTHONPATH": f"{site}{os.pathsep}{ROOT}"}
    with started(RUN, tmp_path, broken) as command:
        assert "Unhandled error" not in command.finish()
    result = result_of(tmp_path / "out")
    assert [trial["gpus"] for trial in result["trials"]] == [1, 1]
    assert "on 2 CPU ranks, so the search left that count out" in result["reason"]
    assert "the ranks could not all-reduce: the link is down" in result["reason"]

    with started(RUN, tmp_path, broken | {"NCCL_P2P_DISABLE": "1"}) as command:
        command.finish()
    result = result_of(tmp_path / "out")
    assert (result["trials"][1]["gpus"], result["trials"][1]["status"]) == (2, "finished")
    assert "left that count out" not in result["reason"]


def test_dead_and_frozen_actors_cost_a_trial_nothing_but_time(tmp_path, demo):
    with closing(SweepDatabase(demo.folder)) as database:
        alone = f"search: {{gpus: [1], global_batch: [16]}}\ncpus_per_gpu: {database.state['sweep']['cpus_per_gpu']}"
    write_demo_sweep(tmp_path, trials=1, more=f"{alone}\nrecovery: {{checkpoint_interval: 1s, stall_timeout: 8s}}")
    with started(RUN, tmp_path) as command:
        rank, leader = "ray::Worker", ("ray::TrialTrainable", "ray::_Inner")  # Its title changes during a step.
        faults = [(rank, psutil.Process.kill), (leader, psutil.Process.kill), (rank, psutil.Process.suspend)]
        for restarts, (actor, harm) in enumerate(faults):
            before = wait_for(lambda n=restarts: [t for t in recorded(tmp_path / "out") if t.restarts == n])[0]
            wait_for(lambda t=before: checkpointed(tmp_path / "out", "t000") > t.images_seen)
            [victim] = [p for p in command.processes() if " ".join(p.info["cmdline"]).startswith(actor)]
            harm(victim)
        output = command.finish()
    result = result_of(tmp_path / "out")
    assert (outcomes(result), result["trials"][0]["restarts"]) == ([("baseline", "finished")], 3)
    assert "up to 1 trial of 4,800 images" in output
    assert "t000 will be tried again: a rank was silent for 8 s" in output
    assert " goes on from 0 images" not in output
    assert "raylet" not in output
    assert weights_of(tmp_path / "out", "t000") == weights_of(demo.folder, "t000")
    assert run_statuses(result) == ["FINISHED", "FINISHED"]


def test_a_full_disk_stops_the_sweep_cleanly(tmp_path):
    (tmp_path / "out").mkdir()
    mounted = ["unshare", "--mount", "bash", "-c", 'mount -t tmpfs -o size=16m none out && exec "$@"', "-"]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], cwd=tmp_path).returncode:
        pytest.skip("needs the right to mount a small file system")
    write_sweep(tmp_path, f"{ENDLESS}\nrecovery: {{checkpoint_interval: 1s}}")
    with started([*mounted, *RUN], tmp_path) as command:
        out = Path(f"/proc/{command.process.pid}/cwd/out")
        wait_for(lambda: checkpointed(out, "t000"))
        result, inside = result_of(out), os.open(out, os.O_RDONLY)  # This keeps the file system.
        with (out / "ballast").open("wb", buffering=0) as ballast, pytest.raises(OSError, match="No space"):
            while True:
                ballast.write(bytes(4096))
        output = command.finish(1)
        assert result_of(Path(f"/proc/self/fd/{inside}"))["status"] == "interrupted"
        os.close(inside)
    assert output.endswith("the disk is full. Make room and run the same command again.\n")
    assert "Traceback" not in output
    assert set(run_statuses(result)) == {"KILLED"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP], ids=lambda number: number.name)
def test_an_interrupted_sweep_leaves_nothing_running(tmp_path, number):
    write_sweep(tmp_path, ENDLESS)
    # Under nohup, the driver would inherit an ignored SIGHUP and respect it.
    with started(RUN, tmp_path, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)) as command:
        wait_for(lambda: result_of(tmp_path / "out") and has_trained(tmp_path / "out", "t000"))
        with started([*RUN, "--fresh"], tmp_path) as second:
            assert "another process is running the sweep" in second.finish(2)
        # If the signal reached Ray's daemons too, their end would race the driver's clean-up.
        assert [found.pid for found in command.processes() if os.getpgid(found.pid) == command.process.pid] == [
            command.process.pid
        ]
        # As `timeout` does it: the driver, and then all of its process group.
        command.process.send_signal(number)
        os.killpg(command.process.pid, number)
        assert "Traceback" not in command.finish(130)
    result = result_of(tmp_path / "out")
    assert (result["status"], result["best"]) == ("interrupted", None)
    assert outcomes(result) == [("baseline", "interrupted")]
    assert checkpointed(tmp_path / "out", "t000") >= result["trials"][0]["images_seen"] > 0, "no work is lost"
    assert run_statuses(result) == ["KILLED", "KILLED"]


def test_a_users_modules_a_non_ascii_tmpdir_and_a_closed_pipe_do_no_harm(tmp_path):
    write_sweep(tmp_path, f"{ONE_LAYOUT}\nbudget: {{trials: 1, images: 320}}", quick_text())
    for name in ("search.py", "trainers.py"):
        (tmp_path / name).write_text("raise SystemExit('not ours')")
    # With -P, Python leaves the working directory off the path, as the installed command does.
    piped = ["bash", "-o", "pipefail", "-c", '"$@" | head -n 1', "-", RUN[0], "-P", *RUN[1:]]
    with TemporaryDirectory("ë", dir="/tmp") as short, started(piped, tmp_path, {"TMPDIR": short}) as command:
        assert "Traceback" not in command.finish()
    assert outcomes(result_of(tmp_path / "out")) == [("baseline", "finished")]


def test_validation_images_that_change_in_mid_sweep_stop_it_and_leave_no_false_score(tmp_path, demo_data):
    shutil.copytree(demo_data.parent, tmp_path / "data")
    originals = {path: path.read_bytes() for path in sorted((tmp_path / "data" / "val").glob("*.jpg"))}
    sweep = write_sweep(tmp_path, f"{ONE_LAYOUT}\nbudget: {{trials: 1, images: 3200}}", quick_text())
    sweep.write_text(sweep.read_text().replace("demo", "data/data.yaml"))
    with started(RUN, tmp_path) as command:
        wait_for(lambda: result_of(tmp_path / "out"))
        for path, content in zip(originals, reversed(originals.values()), strict=True):
            path.write_bytes(content)
        output = command.finish(2)
    assert output.splitlines()[-1].startswith(f"error: {next(iter(originals))}: has changed")
    assert "Traceback" not in output
    [trial] = result_of(tmp_path / "out")["trials"]
    assert (trial["status"], trial["map50"]) == ("interrupted", None)


_SHOW_VARIABLES = """
import sys
from tempfile import TemporaryDirectory

def show(event, arguments):
    if event == "os.putenv" and arguments[0].startswith(b"NCCL_"):
        with open({path!r}, "ab") as file:
            file.write(b"=".join(arguments) + b"\\n")

sys.addaudithook(show)
"""


def test_a_trial_spans_the_nodes_of_a_cluster_that_stays_up(tmp_path):
    write_sweep(
        tmp_path,
        "search: {gpus: [1, 2, 3]}\nbudget: {trials: 2, images: 640, confirm_seeds: 0}\n"
        "recovery: {wait_for_devices: 1s}",
        quick_text(),
    )
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(_SHOW_VARIABLES.format(path=str(tmp_path / "variables")))
    node = {"num_cpus": 1}, {"PYTHONPATH": f"{site}{os.pathsep}{ROOT}", "NCCL_DEBUG": "WARN"}
    with ray_cluster(tmp_path, [node, node]) as (nodes, variables):
        address = variables.pop("RAY_ADDRESS")
        with started([*RUN, "--address", address, "--wait-for-gpus", "2"], tmp_path, variables) as command:
            assert "the cluster had no room for 2 GPUs within 1 s" in command.finish(1)
        assert not (tmp_path / "out").exists()
        variables |= {"RAY_ADDRESS": address, "NCCL_P2P_DISABLE": "1", "NCCL_DEBUG": "INFO"}
        with started(RUN, tmp_path, variables) as command:
            assert "there is room for 2 CPU ranks, not for 3" in command.finish()
        assert sum(process.name() == "raylet" for process in nodes.processes()) == 2
    trials = result_of(tmp_path / "out")["trials"]
    assert [(trial["gpus"], trial["status"]) for trial in trials] == [(1, "finished"), (2, "finished")]
    lines = (tmp_path / "variables").read_text().splitlines()
    assert [lines.count(each) for each in ("NCCL_SOCKET_IFNAME==lo", "NCCL_DEBUG=INFO")] == [2, 0]
    assert lines.count("NCCL_P2P_DISABLE=1") == 3, "each rank of both trials"
