"""Describes a sweep for its record."""

import hashlib
import time
import uuid
from importlib import metadata
from typing import Any

from search._mlflow.location import Store
from search._plan import Plan

_LIBRARIES = ("yolosweep", "ray", "optuna", "mlflow", "faster-coco-eval", "opencv-python-headless", "numpy")


def first_facts(plan: Plan, store: Store, experiment_id: str) -> dict[str, Any]:
    """What identifies the sweep, so that its trials can be told from incomparable ones."""
    inputs = plan.inputs
    fingerprints = {
        "cfg_sha256": hashlib.sha256(inputs.cfg.text.encode()).hexdigest(),
        "dataset_sha256": inputs.project.dataset.fingerprint(),
    }
    if weights := inputs.project.weights:
        fingerprints["weights_sha256"] = hashlib.sha256(weights.to_bytes()).hexdigest()
    sweep = plan.sweep.model_dump(mode="json", exclude={"tracking_uri"})
    sweep["cpus_per_gpu"], sweep["budget"]["images"] = plan.cpus_per_gpu, plan.schedule.images
    for key in ("gpus", "global_batch", "subdivisions"):
        sweep["search"][key] = sorted({getattr(layout, key) for layout in plan.space.layouts})
    installed = {name: next(iter(metadata.distributions(name=name)), None) for name in _LIBRARIES}
    return {
        "sweep_id": uuid.uuid4().hex,
        "status": "running",
        "started_at": time.time(),
        "sweep": sweep,
        "cfg": inputs.cfg.text,
        "classes": inputs.project.dataset.classes,
        "fingerprints": fingerprints,
        "versions": {name: library.version for name, library in installed.items() if library},
        "mlflow": {"tracking_uri": store.public_uri, "experiment_id": experiment_id},
    }
