"""What the trainers of a Darknet cfg have in common."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from trainers._adapters import Sources
from trainers._contract import Baseline, Project
from trainers._darknet.cfg import Cfg, parse_cfg
from trainers._darknet.forks import Fork
from trainers._darknet.layers import Convolution
from trainers._darknet.scaling import baseline_of, scaled_cfg, scaled_for, scaling_note
from trainers._darknet.weights import read_weights
from trainers._errors import changed, located
from trainers._interface import Choice, Trainer


@dataclass(frozen=True, kw_only=True)
class CfgTrainer(Trainer):
    cfg: Cfg
    project: Project
    """Its dataset is at the driver's paths. A rank reads `dataset`."""
    read_as: Fork
    written_for: Fork
    data_path: Path
    weights_path: Path | None

    def baseline(self, gpus: int) -> Baseline:
        return baseline_of(self.project.recipe, gpus, self.read_as)

    def detect(self, weights: Path, paths: Sequence[str]) -> list[np.ndarray]:
        from trainers._evaluation.detection import detect  # Reading input should not wait for PyTorch.
        from trainers._network.network import Network

        network = Network(self.project.architecture)
        network.load(read_weights(weights, self.project.architecture, whole=True))
        return detect(network, paths, 1, 1)

    def recipe_of(self, winner: Choice) -> str:
        recipe, layout, rate, fork = self.project.recipe, winner.layout, winner.learning_rate, self.written_for
        note = scaling_note(layout, rate, fork, winner.origin)
        return scaled_cfg(self.cfg, recipe, layout, rate, fork, note, recipe.schedule.warmed(winner.warmup_factor))

    def changes_from(self, text: str) -> Iterator[str]:
        """Comments, spacing and the order of keys do not count."""
        before, now = parse_cfg(text, self.cfg.path), self.cfg
        for old, new in zip_longest((before.net, *before.layers), (now.net, *now.layers)):
            if old is None or new is None or old.kind != new.kind:
                yield located(now.path, new.line if new else None, "the layers are not those that the sweep began with")
                return
            for key in old.entries | new.entries:
                was, value = (section.entries[key].value if key in section.entries else None for section in (old, new))
                if was != value:
                    yield located(now.path, new.line_of(key), changed(key, was, value))


def shared_fields(
    sources: Sources, cfg: Cfg, project: Project, read_as: Fork, *more: tuple[str, str]
) -> dict[str, Any]:
    """Of a `CfgTrainer`. `more` goes on with its description."""
    architecture, weights, warnings = project.architecture, project.weights, list(cfg.warnings)
    if (scaled := scaled_for(cfg)) and scaled != (sources.gpus, read_as):
        text = f"the cfg's first line says that it was scaled for {{gpus: {scaled[0]}, fork: {scaled[1]}}}"
        remedy = "If that is how it is run, give those as recipe"
        warnings.append(located(sources.file.path, sources.file.line("recipe"), f"{text}. {remedy}"))
    channels, height, width = architecture.input
    convolutions = sum(isinstance(layer, Convolution) for layer in architecture.layers)
    return {
        "dataset": project.dataset,
        "schedule": project.recipe.schedule,
        "text": cfg.text,
        "fingerprints": {"weights_sha256": hashlib.sha256(weights.to_bytes()).hexdigest()} if weights else {},
        "warnings": tuple(warnings),
        "description": (
            ("Network", f"{len(architecture.layers)} layers, input {width}×{height}×{channels}"),
            ("Weights", f"for {len(weights.layers)} of {convolutions} convolutions" if weights else "random"),
            *more,
        ),
        "cfg": cfg,
        "project": project,
        "read_as": read_as,
        "data_path": sources.data,
        "weights_path": sources.weights,
    }
