"""Times Ultralytics. It runs in a child process, which is kept offline."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from benchmarks.offline_ultralytics import import_offline, offline_environment
from benchmarks.speed import CUDA_DEFAULTS, WINDOWS, copy_split
from benchmarks.speed.turns import Figures, Results
from trainers._datasets.reading import read_dataset

EPOCH_BATCHES = 64
"""The images are repeated to fill this many batches per epoch, so that a small dataset ends no more epochs."""
# Each data-loading worker prefetches four batches while the training waits for its turn, and those must not be timed.
WARM_UP_PER_WORKER = 5
FIRST_BATCHES = 3
"""They include the compiling."""
SECONDS = 5


def speed(name: str, data: Path, options: Mapping[str, Any], wait_for_turn: Callable[[], None]) -> Results:
    """A `Job`, once it has its name, data and options. Those are `_speed`'s, and further training arguments."""
    dataset, batch = read_dataset(data), options["batch"]
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        images = copy_split(dataset.train, root / "train")
        for split, count in ("train", max(len(images) // batch, EPOCH_BATCHES) * batch), ("val", 1):
            (root / f"{split}.txt").write_text("".join(f"{image}\n" for image in islice(cycle(images), count)))
        description = {"path": str(root), "train": "train.txt", "val": "val.txt", "names": dataset.classes}
        (root / "data.yaml").write_text(json.dumps(description))
        figures = _in_child(root, options, wait_for_turn)
    yield name, figures


def _in_child(folder: Path, options: Mapping[str, Any], wait_for_turn: Callable[[], None]) -> Figures:
    search_path = [Path(__file__).parents[2], *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    environment = {
        **os.environ,
        **CUDA_DEFAULTS,
        **offline_environment(folder),
        "PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in search_path),
        "OMP_NUM_THREADS": "1",  # Ultralytics' default, which it would set too late, after NumPy has loaded.
    }
    ours, theirs = socket.socketpair()
    command = [sys.executable, "-m", "benchmarks.speed.ultralytics", json.dumps(options)]
    with (
        (folder / "log").open("wb") as log,
        subprocess.Popen(command, cwd=folder, env=environment, stdin=theirs, stdout=log, stderr=log) as done,
        ours,
    ):
        theirs.close()
        if ours.recv(1):
            wait_for_turn()
            ours.sendall(b".")
    if not (folder / "result.json").exists():
        tail = (folder / "log").read_text(errors="replace")[-3000:]
        raise RuntimeError(f"Ultralytics ended early, with status {done.returncode}:\n{tail}")
    return json.loads((folder / "result.json").read_text())


class _Timed(Exception):
    """Breaks out of Ultralytics' training loop, whose normal exit would validate and save."""


def _speed(model: str, batch: int, size: int, **options: Any) -> Figures:
    """Times training with data loading in consecutive windows. It asks for its turn on its standard input."""
    import torch
    from ultralytics import YOLO, __version__

    cuda = torch.cuda.is_available()
    import_offline()
    torch.backends.cudnn.benchmark = not options.get("deterministic")
    rates: list[float] = []
    batches, start = 0, None

    def after_batch(trainer: Any) -> None:
        nonlocal batches, start
        batches += 1
        if start is None and batches == FIRST_BATCHES:
            torch.cuda.empty_cache()
            os.write(0, b".")
            if not os.read(0, 1):
                sys.exit("The benchmark has ended")
        # The loader's workers deliver in turn and in bursts, so each window covers a whole number of turns.
        workers = max(trainer.train_loader.num_workers, 1)
        if start is None:
            if batches < FIRST_BATCHES + WARM_UP_PER_WORKER * workers:
                return
        elif batches % workers or time.perf_counter() - start < SECONDS / WINDOWS:
            return
        if cuda:
            torch.cuda.synchronize()
        now = time.perf_counter()
        if start is not None:
            rates.append(batches * batch / (now - start))
        batches, start = 0, now
        # Ultralytics gives up any of these with only a warning, so check them.
        kept = {
            "AMP": trainer.amp == cuda,
            "the batch size": trainer.batch_size == batch,
            "the RAM cache": trainer.train_loader.dataset.cache == "ram",
            "compiling": hasattr(trainer.model, "_orig_mod") == bool(options.get("compile")),
            "a finite loss": bool(trainer.loss.isfinite()),
        }
        if lost := [name for name, holds in kept.items() if not holds]:
            raise RuntimeError(f"Ultralytics did not keep {', '.join(lost)}")
        if len(rates) == WINDOWS:
            raise _Timed

    yolo = YOLO(model)
    yolo.add_callback("on_train_batch_end", after_batch)
    try:
        yolo.train(
            **{"data": str(Path("data.yaml").absolute()), "project": str(Path("runs").absolute()), "epochs": 1000},
            **{"batch": batch, "imgsz": size, "device": 0 if cuda else "cpu", "pretrained": False},
            **{"nbs": batch, "amp": True, "cache": "ram", "workers": os.cpu_count(), "deterministic": False} | options,
            # optimizer=auto picks AdamW for a short training, and it is the only one that Ultralytics runs fused.
            **{"optimizer": "AdamW", "lr0": 0.001, "warmup_epochs": 0},
            **{"val": False, "save": False, "plots": False},
        )
    except _Timed:
        return {"images_per_s": rates, "version": __version__, "workers": yolo.trainer.train_loader.num_workers}
    raise RuntimeError("The training ended before the last window")


if __name__ == "__main__":
    Path("result.json").write_text(json.dumps(_speed(**json.loads(sys.argv[1]))))
