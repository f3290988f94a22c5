"""Darknet's pitfalls. A script stands in for the GPU builds; the contract tests and a sweep run a real Darknet."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import psutil
import pynvml
import pytest
import torch

from search._plan.inputs import read_inputs
from tests.backends import needs_darknet, only, spec_for, trainer_of, write_project
from tests.search.commands import wait_for
from tests.search.fake_gpus import Machine, uuid_of
from tests.support import ROOT
from trainers._api.checkpoint import unpack
from trainers._api.messages import Checkpoint, Diverged, Evaluated, Finished, Layout, Progress
from trainers._api.settings import Settings
from trainers._api.trainer import WinnerConfig, WorkerContext
from trainers._backends.darknet.build import inspect
from trainers._backends.darknet.snapshots import valid_weights
from trainers._backends.external import batch_norm
from trainers._evaluation import standalone
from trainers._evaluation.standalone import evaluate
from trainers._io.errors import InputError, OutOfMemory
from trainers._monitor.cuda import gpu_uuid

GPU_BANNER = " CUDA-version: 13000 (13000), cuDNN: 9.19.0, GPU count: 2  \n OpenCV isn't used \nNot an option: version"
RATE = "Learning Rate: 0.002, Momentum: 0.9, Decay: 0.0005"


def script(folder, banner, training=""):
    """Writes a fake Darknet that prints `training` and exits, whatever it is asked to train."""
    (folder / "banner").write_text(f"{banner}\n")
    (folder / "training").write_text(f"{training}\n")
    path = folder / "program"
    path.write_text(f'#!/bin/sh\n[ "$1" = version ] && exec cat {folder}/banner\nexec cat {folder}/training\n')
    path.chmod(0o755)
    return path


def scripted(folder, training="", banner=GPU_BANNER, **recipe):
    path = write_project(folder, "native", f"darknet: {script(folder, banner, training).name}", **recipe)
    path.write_text(path.read_text().replace("native", "darknet"))
    return read_inputs(path).trainer


def rounds(*losses):
    lines = (f" {n}: {x}, {x} avg loss, 0.002 rate, 0.01 seconds, {8 * n} images, -1 hours left" for n, x in losses)
    return "\n".join([RATE, *lines])


@pytest.mark.parametrize(
    ("banner", "found"),
    [
        (GPU_BANNER, ("alexeyab", True, True)),
        (" CUDA-version: 11080 (12020), GPU count: 1  \n OpenCV version: 4.6.0", ("alexeyab", True, False)),
        (" GPU isn't used \n OpenCV isn't used - data augmentation will be slow ", ("alexeyab", False, False)),
        ('Darknet V5 "Moonlit" \x1b[1;37mv5.1-4\x1b[0m\nDarknet is compiled to use the CPU.', ("hank", False, False)),
        ('Darknet V3 "Jazz" v3.0-1\nCUDA runtime version 12000 (v12.0)\ncuDNN version 12020', ("hank", True, True)),
        ("Not an option: version", ("original", False, False)),
    ],
)
def test_a_build_is_identified_by_its_banner(tmp_path, banner, found):
    build = inspect(str(script(tmp_path, banner)))
    assert (build.lineage, build.gpu, build.cudnn) == found


def test_another_program_is_refused_with_what_it_said(tmp_path):
    with pytest.raises(InputError, match=r"does not answer as Darknet does: it printed libcudnn\.so\.8: not found"):
        scripted(tmp_path, banner="libcudnn.so.8: not found")


def test_the_original_is_not_given_a_cfg_that_it_would_misread(tmp_path):
    with pytest.raises(InputError, match=r"net.cfg:\d+: the original Darknet does not know scale_x_y=1.05"):
        scripted(tmp_path, banner="Not an option: version", scale_x_y=1.05)


@pytest.mark.parametrize(
    ("training", "error", "said"),
    [
        (" CUDA Error: out of memory", OutOfMemory, "GPU memory"),
        (f"{RATE}\nSaving weights to ./net_final.weights", RuntimeError, "trained nothing"),
        (rounds((1, 5.0)) + "\nSaving weights to ./net_final.weights", RuntimeError, "stopped at 8 of 960 images"),
        (rounds((1, 5.0)), RuntimeError, "ended with status 0 before it had finished"),
        (RATE.replace("0.002", "0.004"), RuntimeError, "would apply a rate of 0.004, and not 0.002"),
        (f"{RATE}\nCan't open label file. (This can be normal only if you use MSCOCO)", RuntimeError, "its labels"),
    ],
)
def test_a_run_that_did_not_do_its_work_gives_no_result(tmp_path, training, error, said):
    trainer = scripted(tmp_path, training)
    reports = []
    with pytest.raises(error, match=said):
        reports.extend(trainer.train(spec_for(trainer), WorkerContext((), tmp_path / "scratch")))
    assert training.splitlines()[0].encode() in reports[-1].contents["log.txt"]


@needs_darknet
def test_the_original_darknet_gets_the_prepared_copy_even_of_a_darknet_dataset(tmp_path):
    """The original Darknet would look under labels/ for the labels of any image under images/."""
    trainer = trainer_of(tmp_path, "darknet")
    trainer = replace(trainer, dataset=replace(trainer.dataset, darknet_gaps=()))
    winner = WinnerConfig(
        layout=Layout(1, 8, 1), learning_rate=0.001, settings=Settings(), origin="", device="cpu", cpus=1, seed=0
    )
    for lineage in ("original", "alexeyab"):
        train_command = replace(trainer, build=replace(trainer.build, lineage=lineage)).train_command(
            winner, tmp_path, None
        )
        assert (" net.data " in train_command.command) == (lineage == "original")
        assert any("-map" in caveat for caveat in train_command.caveats) == (lineage != "original")


def test_one_nan_loss_is_tolerated_and_three_are_not(tmp_path):
    trainer = scripted(tmp_path, rounds(*enumerate([5.0, "-nan", 4.0, "inf", "-nan", "nan", 1.0], 1)))
    reports = list(trainer.train(spec_for(trainer), WorkerContext((), tmp_path / "scratch")))
    assert reports[-1] == Diverged("the loss became NaN or infinite by 48 images")
    assert only(reports, Progress)[-1].updates == 6


@pytest.mark.parametrize(("loaded", "is_known"), [("", False), ("\nLoaded: 0.001 seconds", True)])
def test_a_wait_that_darknet_does_not_print_is_unknown(tmp_path, loaded, is_known):
    trainer = scripted(tmp_path, rounds(*((n, 5.0) for n in range(1, 9))).replace("\n", f"{loaded}\n"))
    reports = []
    with pytest.raises(RuntimeError, match="before it had finished"):
        reports.extend(trainer.train(spec_for(trainer), WorkerContext((), tmp_path / "scratch")))
    assert (only(reports, Progress)[-1].data_wait_share is not None) == is_known


def test_mosaic_is_refused_for_a_build_without_opencv(tmp_path):
    with pytest.raises(InputError, match=r"net.cfg:\d+: this Darknet has no OpenCV"):
        scripted(tmp_path, net="mosaic=1")


def test_a_layout_whose_size_darknet_would_miscount_is_refused(tmp_path):
    trainer = scripted(tmp_path, width=1024, height=1024, filters=32)  # 2**23 values for each image.
    assert trainer.refusal(Layout(1, 510, 2)) is None
    assert "above a micro-batch of 255" in trainer.refusal(Layout(1, 512, 2))


def test_on_two_gpus_the_cfg_and_the_command_undo_darknets_own_scaling(tmp_path):
    trainer = scripted(tmp_path)
    winner = WinnerConfig(
        layout=Layout(2, 32, 2), learning_rate=0.008, settings=Settings(), origin="", device="cuda", cpus=1, seed=0
    )
    assert {"batch=16", "learning_rate=0.004", "max_batches=60"} <= set(trainer.recipe_of(winner).split())
    command = trainer.train_command(winner, tmp_path, [4, 6]).command
    assert command.endswith(f"=4,6 {tmp_path}/program detector train net.data best.cfg -gpus 0,1 -dont_show")


@pytest.mark.parametrize(
    ("max_batches", "micro_batch", "images", "passes"),
    [
        (2000, 8, 960, 2000),  # Settled in the whole recipe.
        (2000, 64, 960, 250),  # The real training would lag too, but far less.
        (2000, 8, 8000, 1000),  # Settled already.
        (120, 8, 960, 120),  # The trial is the whole recipe.
        (120, 8, 1920, 240),
    ],
)
def test_a_score_has_the_lag_of_the_whole_recipe(tmp_path, max_batches, micro_batch, images, passes):
    trainer, layout = scripted(tmp_path, max_batches=max_batches), Layout(1, micro_batch, 1)
    assert trainer.scored_passes(layout, images) == passes
    assert trainer.kept_statistics(layout, images) == pytest.approx(0.99 ** (passes - images // micro_batch))


@pytest.mark.parametrize(("length", "images", "passes"), [(0.5, 8000, 125), (0.5, 3200, 125), (2, 3200, 500)])
def test_a_score_at_another_length_has_the_lag_of_that_length(tmp_path, length, images, passes):
    trainer, layout = scripted(tmp_path, max_batches=2000), Layout(1, 64, 1)
    assert trainer.scored_passes(layout, images, length) == passes
    assert trainer.kept_statistics(layout, images, length) == pytest.approx(0.99 ** (passes - images // 64))


def test_advancing_batch_norm_equals_that_many_more_passes():
    torch.manual_seed(0)
    passed, advanced, batch = torch.nn.BatchNorm2d(3), torch.nn.BatchNorm2d(3), 5 * torch.rand(4, 3, 8, 8)
    for _ in range(12):
        passed(batch)
    batch_norm.advance(advanced, [advanced], [batch, batch], 0.9**12)
    torch.testing.assert_close(batch_norm.statistics_of([advanced]), batch_norm.statistics_of([passed]))


@needs_darknet
@pytest.mark.slow
def test_a_short_trial_of_a_long_recipe_is_scored_without_batch_norms_lag(tmp_path, monkeypatch):
    """The checkpoint has the weights as Darknet saved them, after 100 of the 700 passes that batch norm needs.

    Darknet seeds from the clock, and what the lag costs in mAP differs from run to run. So this checks variances.
    """
    trainer = trainer_of(tmp_path, "darknet", max_batches=1200, steps="1000,1100", burn_in=200)
    if trainer.batch_norm_momentum != 0.01:
        pytest.skip("this build's batch norm settles in 70 passes")
    scored, scores = [], []

    def recorded(trained, *others):
        scored.append(trained.weights)
        scores.append(evaluate(trained, *others))
        return scores[-1]

    monkeypatch.setattr(standalone, "evaluate", recorded)
    spec = spec_for(trainer, images=960, evaluate_at=(800,), checkpoint_s=0)
    reports = list(
        trainer.train(spec, WorkerContext((gpu_uuid(0),) if trainer.build.gpu else (), tmp_path / "scratch"))
    )
    first, last = scored
    assert [report.score for report in only(reports, Evaluated)] == scores
    assert reports[-1].weights == last.to_bytes()

    content = unpack(only(reports, Checkpoint)[0].content)[0]["saved"].tobytes()
    saved = valid_weights(content, trainer.project.architecture, tmp_path)
    assert all(np.array_equal(saved.layers[index][-1], arrays[-1]) for index, arrays in first.layers.items())
    # A running variance starts at 0, so 100 passes bring it to 1 - 0.99^100 = 0.63 of a constant true one. Training
    # changes the true ones, which leaves about 0.53.
    variances = {index: arrays[3] for index, arrays in saved.layers.items() if len(arrays) == 5}
    for settled in (first, last):
        assert 0.4 < np.mean([np.median(own / settled.layers[index][3]) for index, own in variances.items()]) < 0.7


@needs_darknet
@pytest.mark.parametrize(
    ("gpu", "mode", "error", "devices"),
    [
        (uuid_of(0), pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS, "", ["cpu"]),
        (uuid_of(0), pynvml.NVML_COMPUTEMODE_DEFAULT, "CUDA out of memory", ["cuda", "cpu"]),
        ("MIG-1234", None, "CUDA error: CUDA-capable device(s) is/are busy or unavailable", ["cuda", "cpu"]),
    ],
)
def test_the_cpu_scores_where_the_gpu_takes_no_second_process(tmp_path, monkeypatch, gpu, mode, error, devices):
    """A real Darknet trains on the CPU, behind a script that passes for a GPU build and notes its GPU."""
    trainer = trainer_of(tmp_path, "darknet", max_batches=4, steps="2,3", burn_in=1)
    program = script(tmp_path, "")
    program.write_text(f'#!/bin/sh\necho $CUDA_VISIBLE_DEVICES > {tmp_path}/gpu\nexec {trainer.build.path} "$@"\n')
    trainer, asked = replace(trainer, build=replace(trainer.build, gpu=True, path=str(program))), []

    def compute_mode(handle):
        if mode is None:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return mode

    def on_an_absent_gpu(*arguments):
        asked.append(arguments[-1])
        if arguments[-1] == "cuda":
            raise RuntimeError(error)
        return evaluate(*arguments)

    Machine(models=[]).install(monkeypatch.setattr)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", str)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeMode", compute_mode)
    monkeypatch.setattr(standalone, "evaluate", on_an_absent_gpu)
    assert isinstance(list(trainer.train(spec_for(trainer), WorkerContext((gpu,), tmp_path / "scratch")))[-1], Finished)
    assert (asked, (tmp_path / "gpu").read_text().strip()) == (devices, gpu)


_HOLDER = """
import queue, sys, time
from trainers._backends.external.child import Child
lines = queue.SimpleQueue()
Child(["sh", "-c", "sleep 600 & echo $!; wait"], ".", {}, lines)
print(lines.get().text, flush=True)
time.sleep(600)
"""


def test_a_program_and_its_children_do_not_outlive_a_killed_rank():
    with subprocess.Popen([sys.executable, "-c", _HOLDER], cwd=ROOT, stdout=subprocess.PIPE, text=True) as holder:
        grandchild = psutil.Process(int(holder.stdout.readline()))
        holder.kill()
    assert wait_for(lambda: not grandchild.is_running() or grandchild.status() == psutil.STATUS_ZOMBIE, 30)


@needs_darknet
@pytest.mark.gpu
def test_a_real_out_of_memory_is_recognised(tmp_path):
    """Each added layer has three arrays of 4 GiB. Darknet never touches their copies in host memory."""
    layers = torch.cuda.get_device_properties(0).total_memory // 2**33
    path = write_project(tmp_path, "darknet", width=512, height=512)
    wide = "[convolutional]\nbatch_normalize=1\nfilters=32\nsize=1\nactivation=leaky\n" * layers
    cfg = tmp_path / "net.cfg"
    cfg.write_text(cfg.read_text().replace("[convolutional]", f"{wide}[convolutional]", 1))
    if not (trainer := read_inputs(path).trainer).build.gpu:
        pytest.skip("needs a GPU build of Darknet")
    with pytest.raises(OutOfMemory):
        list(
            trainer.profile(
                spec_for(trainer, (1, 128, 1)), WorkerContext((gpu_uuid(0),), tmp_path / "scratch"), "speed"
            )
        )
