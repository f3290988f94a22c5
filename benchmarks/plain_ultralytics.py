"""Times a plain `YOLO(model).train(...)`, and tells when it first reached its final mAP.

    python -m benchmarks.plain_ultralytics yolo26n.yaml data.yaml imgsz=320 epochs=30 batch=32 cache=ram

Nothing of ours takes part. Ultralytics validates after each epoch, as it does by default, but draws no plots.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.offline_ultralytics import import_offline, offline_environment
from benchmarks.training_arguments import key_and_value


class Epoch(NamedTuple):
    number: int
    training_s: float
    """The time so far, without start-up, validations and saving."""
    wall_s: float
    map50: float
    map50_95: float


def epochs_of(model: str, arguments: dict[str, Any], began: float) -> list[Epoch]:
    from ultralytics import YOLO

    import_offline()
    starts: list[float] = []
    seconds: list[float] = []
    epochs: list[Epoch] = []

    def after_validation(trainer: Any) -> None:
        if not epochs or epochs[-1].number < len(seconds):  # The last call is for the best weights.
            scores = (trainer.metrics[f"metrics/{name}(B)"] for name in ("mAP50", "mAP50-95"))
            epochs.append(Epoch(len(seconds), sum(seconds), time.perf_counter() - began, *scores))

    yolo = YOLO(model)
    yolo.add_callback("on_train_epoch_start", lambda _: starts.append(time.perf_counter()))
    yolo.add_callback("on_train_epoch_end", lambda _: seconds.append(time.perf_counter() - starts[-1]))
    yolo.add_callback("on_fit_epoch_end", after_validation)
    yolo.train(**arguments, plots=False)
    return epochs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data", type=Path)
    parser.add_argument("recipe", nargs="*", type=key_and_value, metavar="KEY=VALUE")
    given, began = parser.parse_args(), time.perf_counter()
    recipe = dict(given.recipe)
    if "device" in recipe:
        parser.error("it times one GPU: choose that with CUDA_VISIBLE_DEVICES")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= offline_environment(Path(scratch))
        epochs = epochs_of(given.model, recipe | {"data": str(given.data.absolute()), "project": scratch}, began)
    print(*Epoch._fields, sep="\t")
    for epoch in epochs:
        print(*(f"{value:.4g}" for value in epoch), sep="\t")
    first = next(epoch for epoch in epochs if epoch.map50 >= epochs[-1].map50)
    print(f"It first reached its final mAP@0.5 in epoch {first.number}, after {first.training_s:.1f} s of training.")
    print(f"All of it took {time.perf_counter() - began:.1f} s.")


if __name__ == "__main__":
    main()
