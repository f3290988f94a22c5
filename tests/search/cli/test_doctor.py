"""Tests `doctor` and the choice of GPUs. Only the hardware is faked: the ranks really compute and all-reduce."""

import json
import os
import shutil
import signal
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace

import psutil
import pynvml
import pytest
import torch

from search._cli import doctor_checks
from search._cli.doctor_programs import external_trainers
from search._cli.main import main
from search._core.config import read_sweep
from search._plan.local_hardware import local_hardware
from tests.search.commands import write_sweep
from tests.search.fake_gpus import Machine, uuid_of
from tests.support import CPU, ROOT
from trainers._api.distributed import Group
from trainers._backends import BACKENDS
from trainers._engine.selftest import steps
from trainers._engine.selftest.children import Outcome, probe_listing, probe_ranks
from trainers._io.errors import InputError
from trainers._io.yaml import read_yaml
from trainers._monitor import inventory
from trainers._monitor.usability import has_kernels

SOUND = {"fp32": 1e-6, "fp16": 1e-3, "bf16": 1e-2, "cudnn": "9.1.0", "nccl": "2.27.3", "all_reduce": "nccl"}


@pytest.fixture(autouse=True)
def environment(tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(inventory, "_PCI_DEVICES", tmp_path / "bus")
    if not request.node.get_closest_marker("gpu"):
        for variable in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
            monkeypatch.setenv(variable, "")  # So that whatever the product sets is undone as well.
            monkeypatch.delenv(variable)


@pytest.fixture
def in_children(tmp_path, monkeypatch):
    """Returns a function that makes each child process run some code first."""

    def arrange(code):
        (tmp_path / "sitecustomize.py").write_text(code)
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), str(ROOT)]))

    return arrange


@pytest.fixture
def judged(monkeypatch, capsys):
    """Returns a function that runs `doctor` without child processes. Ranks report SOUND, except for `faults`."""

    def judge(machine, *arguments, faults=None):
        def ranks(uuids):
            sound = {step: Outcome(value) for step, value in SOUND.items()}
            return [sound | (faults or {}).get(rank, {}) for rank in range(len(uuids) or 2)]

        machine.install(monkeypatch.setattr)
        monkeypatch.setattr(doctor_checks, "probe_listing", lambda: Outcome(steps.listing()))
        monkeypatch.setattr(doctor_checks, "probe_ranks", ranks)
        return doctor(capsys, *arguments)

    return judge


def doctor(capsys, *arguments):
    status = main(["doctor", *map(str, arguments), "--json"])
    document = json.loads(capsys.readouterr().out)
    assert status == (0 if document["ok"] else 1)
    assert document["ok"] == (not found(document, "failed"))
    return document


def found(document, status):
    return "\n".join(f"{c['name']}: {c['detail']}" for c in document["checks"] if c["status"] == status)


def chosen(document):
    return [gpu["id"] for gpu in document["gpus"] if gpu["chosen"]]


def test_without_a_driver_two_cpu_ranks_compute_and_all_reduce(monkeypatch, capsys):
    Machine(driver_error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND).install(monkeypatch.setattr)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    Path("torch.py").write_text("raise SystemExit('a module of the user stood in for ours')")
    document = doctor(capsys)
    assert (document["ok"], document["device"], document["gpus"]) == (True, "cpu", [])
    assert "all_reduce: exact over gloo on CPU rank 0, CPU rank 1" in found(document, "ok")
    assert "of decoded images" in found(document, "ok")
    assert "GPU" not in found(document, "ok").partition("darknet:")[0]
    assert {"fp32", "fp16", "bf16"} < {check["name"] for check in document["checks"] if check["status"] == "ok"}


def test_ranks_compute_on_the_chosen_gpus_and_on_no_other(tmp_path, monkeypatch, capsys, in_children):
    machine = Machine(tenants=[(1, os.getpid(), 5 * 2**20)])
    machine.install(monkeypatch.setattr)
    arguments = json.dumps(asdict(machine)), str(tmp_path)
    in_children(f"from tests.search.fake_gpus import install_in_child\ninstall_in_child{arguments!r}")
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "FASTEST_FIRST")
    assert main(["doctor", str(write_sweep(tmp_path, "devices: [0, 2, 3]"))]) == 0
    assert sorted(path.name for path in tmp_path.glob("rank*")) == ["rank0-card0", "rank1-card2", "rank2-card3"]
    lines = capsys.readouterr().out.splitlines()
    me = psutil.Process()
    assert lines[:3] == [
        f"GPU 0: H100, 81,920 of 81,920 MiB free, no other user, chosen ({uuid_of(0)})",
        f"GPU 1: H100, 80,896 of 81,920 MiB free, in use, not chosen ({uuid_of(1)})",
        f"  process {me.pid}, {me.name()[:15]}, {me.username()}, 5 MiB",
    ]
    assert lines[-2].split(None, 2) == ["ok", "all_reduce", "exact over gloo on GPU 0, GPU 2, GPU 3"]
    assert lines[-1].split()[:2] == ["ok", "cache"]


@pytest.mark.gpu
def test_real_gpus_pass_over_nccl(capsys):
    document = doctor(capsys)
    assert (document["ok"], document["device"]) == (True, "cuda")
    assert len(chosen(document)) == torch.cuda.device_count()
    assert "all_reduce: exact over nccl on GPU" in found(document, "ok")
    assert {"driver", "cuda", "cudnn", "nccl", "fp16"} < {c["name"] for c in document["checks"] if c["status"] == "ok"}


@pytest.mark.parametrize(
    ("environment", "devices", "gpus"),
    [
        ({}, None, [0, 1, 2, 3]),
        ({}, [0, 2, 3], [0, 2, 3]),
        ({"CUDA_DEVICE_ORDER": "FASTEST_FIRST"}, [0, 2], [0, 2]),
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, None, [0, 1]),
        ({"CUDA_VISIBLE_DEVICES": "3,1"}, [1], [1]),
        ({"CUDA_VISIBLE_DEVICES": "0,1", "CUDA_DEVICE_ORDER": "FASTEST_FIRST"}, None, [2, 3]),
        ({"CUDA_VISIBLE_DEVICES": f"{uuid_of(2)},{uuid_of(0)[:12]}"}, None, [0, 2]),
        ({"CUDA_VISIBLE_DEVICES": ""}, None, []),
        ({"CUDA_VISIBLE_DEVICES": "-1"}, None, []),
    ],
)
def test_doctor_and_a_sweep_choose_the_gpus_that_the_user_means(
    tmp_path, monkeypatch, judged, environment, devices, gpus
):
    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    sweep = write_sweep(tmp_path, f"devices: {devices}" if devices else "")
    Machine().install(monkeypatch.setattr)
    hardware = local_hardware(devices, read_sweep(sweep)[1])
    assert (sorted(hardware.gpu_uuids), hardware.nodes[0].gpus) == (list(map(uuid_of, gpus)), len(gpus))
    assert bool(hardware.notes) == (not gpus)
    document = judged(Machine(), sweep)
    assert (document["ok"], chosen(document)) == (True, gpus)


@pytest.mark.parametrize(
    ("machine", "visible", "devices", "message"),
    [
        (Machine(), None, [4], "sweep.yaml:3: devices names GPU 4, but this machine has 4 GPUs"),
        (Machine(), "2,3", [0, 1], "GPU 0, which PyTorch cannot see. CUDA_VISIBLE_DEVICES leaves [2, 3]"),
        (Machine(lost=[1]), None, [1], "GPU 1, which PyTorch cannot see"),
        (Machine(torch_cuda=None), None, [0], "CPU-only build, so it cannot use this machine's 4 GPUs. Install"),
        (Machine(torch_cuda=None), None, None, "+cu130, as pytorch.org"),
        (Machine(driver_cuda=12040), None, None, "only up to 12.4. Install the wheel torch==2."),
        (Machine(driver_cuda=12040), None, None, "+cu126, as pytorch.org"),
        (Machine(driver_cuda=12080, capability=(12, 0)), None, None, "Update the driver to 580 or later"),
        (Machine(["V100"], capability=(7, 0)), None, None, "no kernels for the V100 (compute capability 7.0)"),
        (Machine(["GTX 1080"], capability=(6, 1)), None, None, "+cu126, as pytorch.org"),
        (Machine(["K80"], capability=(3, 7)), None, None, "No wheel of the PyTorch versions"),
        (Machine(driver_error=pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH), None, None, "restart the machine"),
        (Machine(), "7", None, "CUDA_VISIBLE_DEVICES='7' gives 0 GPUs"),
        (Machine(split=True), None, [0], "choose MIG instances by their UUIDs"),
        (Machine(models=["T4", "H100"]), None, None, "different GPU models (H100, T4)"),
    ],
)
def test_what_a_sweep_refuses_fails_the_doctor(tmp_path, monkeypatch, judged, machine, visible, devices, message):
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    sweep = write_sweep(tmp_path, f"devices: {devices}" if devices else "")
    assert message in found(judged(machine, sweep), "failed")
    with pytest.raises(InputError) as error:
        local_hardware(devices, read_sweep(sweep)[1])
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("machine", "visible", "status", "message"),
    [
        (Machine(torch_cuda=None), "-1", "failed", "CPU-only build"),
        (Machine(driver_error=pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH), "", "failed", "restart the machine"),
        (Machine(), "0,7,1", "warning", "CUDA_VISIBLE_DEVICES='0,7,1' gives 1 GPU, which is fewer than it names"),
        (Machine(), "", "warning", "CUDA_VISIBLE_DEVICES hides"),
    ],
)
def test_gpus_that_go_unused_are_explained(tmp_path, monkeypatch, judged, machine, visible, status, message):
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert message in found(judged(machine), status)
    assert len(local_hardware(None, read_sweep(write_sweep(tmp_path, ""))[1]).notes) == 1


@pytest.mark.parametrize("visible", [None, "MIG-00000001-0000-0000-0000-00000000cafe"])
def test_a_mig_instance_goes_by_a_name_that_cuda_knows(tmp_path, monkeypatch, visible):
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    (machine := Machine(["A100"] * 2, capability=(8, 0), split=True)).install(monkeypatch.setattr)
    hardware = local_hardware(None, read_sweep(write_sweep(tmp_path, ""))[1])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(hardware.gpu_uuids))
    assert machine.seen_by_cuda() == ([1] if visible else [0, 1])


@pytest.mark.parametrize(
    ("built", "capability", "runs"),
    [("sm_80 sm_86", 89, True), ("sm_86", 80, False), ("sm_90", 100, False), ("sm_90 compute_90", 120, True)],
)
def test_kernels_run_within_their_major_version_and_ptx_beyond(built, capability, runs):
    assert has_kernels(built.split(), capability) == runs


def test_another_trainer_is_shown_and_is_missed_only_if_chosen(tmp_path, monkeypatch, judged):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "darknet: 'darknet' is no program on the PATH" in found(judged(Machine()), "skipped")
    sweep, file = read_sweep(write_sweep(tmp_path, "trainer: darknet"))
    assert [check.status for check in external_trainers(sweep, file)] == ["failed"]
    (tmp_path / "darknet").write_text("#!/bin/sh\necho ' CUDA-version: 12020 (12020), cuDNN: 8.9.7, GPU count: 4'\n")
    (tmp_path / "darknet").chmod(0o755)
    assert "is AlexeyAB's fork, built with GPU and cuDNN" in found(judged(Machine()), "ok")


def test_a_healthy_machine_draws_no_warning_and_a_busy_or_nearly_full_one_does(monkeypatch, judged):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**33))
    checks = judged(Machine(driver_cuda=12020, torch_cuda="12.8"))["checks"]
    assert {check["status"] for check in checks if check["name"] not in BACKENDS} == {"ok"}
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=2**26))
    document = judged(Machine(tenants=[(2, 2**30, None)]))
    assert document["gpus"][2]["processes"] == [{"pid": 2**30, "memory_mib": None, "user": None, "program": None}]
    assert "other processes on GPU 2" in found(document, "warning")
    assert "has 64 MiB free. Start this container with --shm-size" in found(document, "warning")


def test_a_lost_gpu_keeps_its_number_and_can_be_left_out(tmp_path, judged):
    assert "GPU 1 does not answer" in found(judged(Machine(lost=[1])), "failed")
    document = judged(Machine(lost=[1]), write_sweep(tmp_path, "devices: [0, 2, 3]"))
    assert (document["ok"], chosen(document)) == (True, [0, 2, 3])


def test_a_gpu_without_a_driver_is_found_on_the_bus(tmp_path, monkeypatch, judged):
    for name, kind in [("gpu", "0x030200"), ("its-audio", "0x040300")]:
        (tmp_path / "bus" / name).mkdir(parents=True)
        (tmp_path / "bus" / name / "vendor").write_text("0x10de\n")
        (tmp_path / "bus" / name / "class").write_text(kind)
    document = judged(Machine(driver_error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    assert "no NVIDIA driver, though the PCI bus has 1 GPU" in found(document, "warning")
    file = read_yaml(write_sweep(tmp_path, ""))
    with pytest.raises(InputError, match=r"no NVIDIA driver .* --gpus all.* CUDA_VISIBLE_DEVICES=-1"):
        local_hardware(None, file)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    assert local_hardware(None, file).device == "cpu"


def test_a_fault_is_put_down_to_the_gpu_that_has_it(tmp_path, judged):
    sweep = write_sweep(tmp_path, "devices: [0, 2, 3]")
    document = judged(Machine(), sweep, faults={1: {"fp16": Outcome(error="no kernel image")}, 2: {"bf16": Outcome()}})
    assert found(document, "failed") == "fp16: GPU 2: no kernel image"
    assert "bf16: not in the hardware of GPU 3" in found(document, "skipped")
    document = judged(Machine(), sweep, faults={2: {"all_reduce": Outcome(error="no answer")}})
    assert found(document, "failed").startswith("all_reduce: GPU 3: no answer. Run again with NCCL_P2P_DISABLE=1")
    assert "all_reduce" not in found(document, "ok")


def test_cpu_ranks_need_no_nccl(judged):
    machine = Machine(driver_error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, torch_cuda=None)
    assert judged(machine, faults={0: {"nccl": Outcome(error="this PyTorch has no NCCL")}})["ok"]
    assert not judged(machine, faults={0: {"fp32": Outcome(error="off")}})["ok"]


@pytest.mark.parametrize("factor", [1.1, float("nan")])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_a_wrong_convolution_is_noticed(monkeypatch, precision, factor):
    convolve = torch.nn.functional.conv2d
    monkeypatch.setattr(torch.nn.functional, "conv2d", lambda *given, **more: convolve(*given, **more) * factor)
    with pytest.raises(ArithmeticError, match="a convolution is off"):
        steps.convolution_error(CPU, precision)


def test_a_wrong_sum_is_noticed(tmp_path, monkeypatch):
    monkeypatch.setattr(Group, "all_reduce", lambda _, values: values[-3:].add_(1))
    with pytest.raises(ArithmeticError, match="3 of 1,048,576 sums are wrong"):
        steps.all_reduce(tmp_path / "meeting", 0, 1, CPU)


def test_a_rank_that_dies_is_named_and_its_peer_is_not_waited_for(in_children):
    in_children("import os, sys\nif sys.orig_argv[-3] == '1':\n    os.write(2, b'Xid 79')\n    os.kill(os.getpid(), 9)")
    before = set(psutil.Process().children())
    survivor, dead = probe_ranks([], timeout_s=600)
    assert dead == {"fp32": Outcome(error="the process died (signal 9, Killed): Xid 79")}
    assert list(survivor) == ["fp32", "fp16", "bf16", "cudnn", "nccl"]
    assert set(psutil.Process().children()) <= before


def test_a_child_that_hangs_is_ended(in_children):
    in_children("import time\ntime.sleep(60)")
    before = set(psutil.Process().children())
    assert probe_listing(timeout_s=0.2) == Outcome(error="no answer in 0.2 s")
    assert set(psutil.Process().children()) <= before
