"""Trains the files that a sweep would hand over for SGD at a large batch, in a real Darknet."""

import tempfile
from pathlib import Path

from benchmarks.large_batch.bench import Bench, Run
from benchmarks.speed import darknet
from trainers._api.trainer import START_WEIGHTS, WinnerConfig
from trainers._darknet.architecture import read_architecture
from trainers._darknet.cfg import read_cfg
from trainers._darknet.weights import read_weights
from trainers._evaluation.standalone import evaluate
from trainers._evaluation.trained import TrainedCfg


def train_in_darknet(bench: Bench, binary: Path, data: Path, global_batch: int) -> float:
    """Returns the mAP@0.5 of Darknet's final weights, by our evaluator. It raises if a loss or a weight is NaN."""
    trainer = bench.trainer
    spec = bench.spec(Run("sgd", global_batch), trainer.schedule.images)
    winner = WinnerConfig(
        layout=spec.layout,
        learning_rate=spec.learning_rate,
        settings=spec.settings,
        origin="",
        device="cuda",
        cpus=spec.cpus,
        seed=spec.seed,
    )
    if not (start := trainer.start_weights(winner)):
        raise SystemExit("The weights supply the heads' biases, so there is no prior to hand over.")
    with tempfile.TemporaryDirectory() as scratch:
        cfg, weights = Path(scratch, trainer.capabilities.recipe_file), Path(scratch, START_WEIGHTS)
        cfg.write_text(trainer.recipe_of(winner))
        weights.write_bytes(start)
        final, architecture = (
            darknet.train(binary, cfg, data, weights, Path(scratch), 0),
            read_architecture(read_cfg(cfg)),
        )
        return evaluate(TrainedCfg(architecture, read_weights(final, architecture)), trainer.dataset.val, 2).map50
