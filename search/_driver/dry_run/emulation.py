"""Runs the search of a larger machine on one device, and keeps each trial's outcome so that it can be resumed."""

import hashlib
import json
import shutil
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cache
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

from search._core.errors import SweepError
from search._core.formatting import configuration, outcome
from search._core.trial import Lost, Role, Trial, score_fields
from search._driver.dry_run.evaluation_time import evaluation_s
from search._plan.metadata import describe
from search._plan.plan import Plan
from search._plan.proposals import recipe_proposals
from search._policy.space import Candidate
from search._store.checkpoints import Checkpoints, images_of
from search._store.folder import reporting_a_full_disk
from trainers._api import messages
from trainers._api.messages import Checkpoint, Diverged, Evaluated, Finished, Layout, TrialSpec
from trainers._api.settings import Optimizer, Settings
from trainers._datasets.staging import Manifest
from trainers._io.errors import bad_input
from trainers._io.files import cache_folder, is_file, read_bytes, write_atomically

if TYPE_CHECKING:
    from search._ray.profiling import Profiler


def on_one_gpu(layout: Layout) -> Layout:
    """Returns the layout that computes the same gradients on one GPU, by accumulation."""
    return Layout(1, layout.global_batch, layout.gpus * layout.subdivisions)


def emulation_folder(plan: Plan, manifest: Manifest, *, fresh: bool) -> Path:
    """Returns the cache folder for this recipe, dataset, device and training code. `fresh` empties it."""
    code = [path.read_bytes() for path in sorted(Path(messages.__file__).parents[1].rglob("*.py"))]
    versions = hashlib.sha256(b"".join(code)).hexdigest(), metadata.version("torch")
    key = describe(plan, manifest)["fingerprints"], plan.hardware.device, plan.hardware.model, versions
    folder = cache_folder("emulations") / _digest(key)
    try:
        if fresh and folder.exists():
            shutil.rmtree(folder)
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        cause = f"cannot hold the emulated trials: {error.strerror}"
        raise bad_input(folder, None, cause, "Set XDG_CACHE_HOME to a folder that you can write to") from error
    return folder


def emulate(plan: Plan, profiler: "Profiler", folder: Path, say: Callable[[str], None]) -> list[Trial]:
    """Runs the search of an `imagined` plan, one trial after another. Nothing is pruned or rerun."""
    trials: list[Trial] = []

    @cache
    def update_s(optimizer: Optimizer) -> float:
        """Times an update of one pass. The plan's own profiles have only the recipe's optimizer."""
        layout = Layout(1, plan.baseline.layout.micro_batch, 1)
        timing = profiler.profile(plan.spec_for(layout, 0.0, plan.sweep.seed, Settings(optimizer=optimizer)), "speed")
        if isinstance(timing, Lost):
            raise SweepError(f"timing the optimizer failed with:\n{timing.reason}")
        return layout.global_batch / median(timing.profiled.images_per_s)

    def train(role: Role, candidate: Candidate) -> None:
        trial = plan.trial(f"e{len(trials):03}", role, candidate)
        if (speed := plan.perf_model.images_per_s(trial.layout)) and trial.optimizer != "recipe":
            extra_s = max(0, update_s(trial.optimizer) - update_s("recipe"))
            speed = trial.global_batch / (trial.global_batch / speed + extra_s)
        spec = replace(plan.spec(trial), layout=on_one_gpu(trial.layout), evaluate_at=(), gradient_noise=False)
        evaluations = [{"eval_s": evaluation_s(plan, trial.gpus)}]
        with reporting_a_full_disk(folder):
            trial = replace(trial, images_per_s=speed, evaluations=evaluations, **_outcome(spec, profiler, folder, say))
        trials.append(trial)
        result = f"mAP@0.5 {trial.map50:.3f}" if trial.status == "finished" else outcome(trial)
        say(f"{trial.id} emulated {configuration(trial)}: {result}")
        if trial.status == "failed":
            raise SweepError(f"{trial.id} crashed with:\n{trial.reason}")

    for role, candidate in plan.controls:
        train(role, candidate)
    while len(trials) < plan.sweep.budget.trials and (
        proposed := next(recipe_proposals(plan, trials, thorough=False), None)
    ):
        train("search", proposed)
    return trials


def _outcome(spec: TrialSpec, profiler: "Profiler", folder: Path, say: Callable[[str], None]) -> dict[str, Any]:
    """Returns the status and the mAP of a trial, and trains only what no earlier command has trained."""
    deciding = ("layout", "learning_rate", "schedule", "settings", "seed", "precision")
    name = _digest([asdict(spec)[key] for key in deciding])
    if is_file(path := folder / f"{name}.json"):
        say("The next trial was trained by an earlier command. --fresh would train it again.")
        return dict(json.loads(read_bytes(path)))
    checkpoints, fields = Checkpoints(folder / name), dict[str, Any]()
    if checkpoint := checkpoints.newest(name, say):
        say(f"The next trial resumes after {images_of(checkpoint):,} images.")
    for report in profiler.train(spec, checkpoint):
        match report:
            case Checkpoint():
                checkpoints.keep(name, report.images_seen, report.content)
            case Evaluated():
                fields |= score_fields(report.score)
            case Finished() | Diverged():
                fields["status"] = "finished" if isinstance(report, Finished) else "diverged"
                write_atomically(path, json.dumps(fields).encode())
                shutil.rmtree(folder / name, ignore_errors=True)
            case Lost():
                fields |= {"status": report.status, "reason": report.reason}
    return fields


def _digest(value: object) -> str:
    # Whole numbers are read back as floats, so that a setting of 1 and one of 1.0 get the same name.
    plain = json.loads(json.dumps(value), parse_int=float)
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()[:24]
