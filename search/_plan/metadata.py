"""Describes a plan in the form that is stored in the sweep's database."""

import hashlib
import os
from importlib import metadata
from pathlib import Path

from cv2.version import opencv_version

from search._core.domains import stored
from search._core.state import SweepFilePaths, SweepState
from search._plan.plan import Plan
from trainers._datasets.dataset import Split
from trainers._datasets.staging import Manifest

# The first release stored no such number. `Dataset.reinterpreted` says what it read differently.
_DATASET_READER = 2
_LIBRARIES = ("yolosweep", "ray", "optuna", "mlflow", "numpy")


def describe(plan: Plan, manifest: Manifest) -> SweepState:
    """Returns the part of the state that follows from the inputs and the hardware. Each run stores it again."""
    trainer, dataset = plan.trainer, plan.trainer.dataset
    fingerprints = {
        "cfg_sha256": hashlib.sha256(trainer.text.encode()).hexdigest(),
        "dataset_sha256": dataset.fingerprint(),
        "images_sha256": manifest.digest,
        **trainer.fingerprints,
    }
    if not dataset.splits:
        del fingerprints["images_sha256"]
    installed = {name: next(iter(metadata.distributions(name=name)), None) for name in _LIBRARIES}
    versions = {name: library.version for name, library in installed.items() if library}
    return describe_plan(plan) | {
        "cfg": trainer.text,
        "abilities": vars(trainer.capabilities),
        "rule_exponent": plan.baseline.exponent,
        "recipe_optimizer": trainer.recipe_optimizer,
        "recipe_params": plan.recipe_params,
        "model_fingerprints": plan.model_fingerprints,
        "hints": list(map(vars, plan.hints)),
        "overrides": list(plan.inputs.overrides),
        "classes": list(dataset.classes),
        "dataset": {name: _counts(split) for name, split in dataset.splits.items()},
        "dataset_reader": _DATASET_READER,
        "fingerprints": fingerprints,
        "target_sha256": hashlib.sha256(weights).hexdigest() if (weights := plan.inputs.target_weights) else None,
        "versions": versions | {"opencv-python-headless": opencv_version},
    }


def _counts(split: Split) -> dict[str, int]:
    """Counts the images and boxes in use, and those that were left out because another split has them too."""
    counts = {"images": len(split), "boxes": len(split.boxes)}
    if listed := split.unfiltered:
        counts |= {"images_left_out": len(listed) - len(split), "boxes_left_out": len(listed.boxes) - len(split.boxes)}
    return counts


def describe_plan(plan: Plan) -> SweepState:
    sweep = plan.sweep.model_dump(mode="json", exclude={"tracking_uri"})
    sweep["goal"] = plan.sweep.goal.published()
    sweep["cpus_per_gpu"], sweep["budget"]["images"] = plan.cpus_per_gpu, plan.schedule.images
    sweep["execution"], sweep["recipe"]["fork"] = plan.execution, plan.trainer.read_as
    for key in ("gpus", "global_batch", "subdivisions"):
        sweep["search"][key] = sorted({getattr(layout, key) for layout in plan.space.layouts})
    sweep["search"]["lr_factor"] = plan.space.lr_factor.model_dump()
    sweep["search"]["optimizer"] = list(plan.space.optimizers)
    sweep["search"]["length"] = {"low": plan.space.lengths[-1], "high": plan.space.lengths[0]}
    if params := plan.inputs.params:
        sweep["search"]["params"] = {name: stored(param.domain) for name, param in params.items()}
    return {
        "sweep": sweep,
        "recipe_only": plan.recipe_only,
        "controls": {role: vars(candidate.layout) for role, candidate in plan.controls},
        "hardware": {"device": plan.hardware.device, "model": plan.hardware.model, "ranks": plan.capacity},
        "provisional": plan.is_provisional,
        "fitted_images": plan.fitted_images,
        "fitted_length": plan.space.affordable_length,
        "allows_kernels": plan.allows_kernels,
        "has_stand_in": plan.has_stand_in,
        "allowed_gpu_s": allowance.gpu_s if (allowance := plan.allowance()) else None,
        "rescoring": vars(plan.rescoring) if plan.rescoring else None,
        "thorough": plan.sweep.budget.is_thorough,
        "workload": vars(plan.workload),
    }


def whereabouts(sweep_file: Path, folder: Path) -> SweepFilePaths:
    """Returns three paths to the sweep file, since the file, the sweep's folder or both may be moved."""
    whole = sweep_file.parent.resolve() / sweep_file.name
    return {"from_folder": os.path.relpath(whole, folder.resolve()), "absolute": str(whole), "given": str(sweep_file)}
