"""`yolosweep run`."""

import hashlib
import os
import signal
import time
import uuid
from contextlib import ExitStack, closing
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from search import _terminal as terminal
from search._errors import SweepError
from search._folder import check_folder, claimed, default_folder
from search._hardware import local_hardware
from search._mlflow.location import Store, ui_command
from search._plan import Plan, make_plan, read_inputs
from search._ray import cluster
from search._record import Record
from search._results import BEST_CFG, BEST_WEIGHTS, RESULT, Results, predicted_values
from search._verdict import caveats
from trainers._errors import InputError

if TYPE_CHECKING:
    from search._conductor import Conductor


_LIBRARIES = ("yolosweep", "ray", "optuna", "mlflow", "faster-coco-eval", "opencv-python-headless", "numpy")


def main(sweep_file: Path, out: Path | None, address: str | None, fresh: bool) -> None:
    """Everything that can be wrong with the input is found before Ray starts or a folder changes."""
    _interrupt_on_signals()
    inputs = read_inputs(sweep_file)
    sweep = inputs.sweep
    folder = out or default_folder(sweep.name)
    check_folder(folder, fresh)
    address = address or os.environ.get("RAY_ADDRESS")
    with ExitStack() as resources, ExitStack() as ray:
        own_ray = address in (None, "", "local")
        if own_ray:
            hardware = local_hardware(sweep.devices, inputs.file)
        elif sweep.devices is not None:
            cause = "devices chooses this machine's GPUs, and a cluster's are Ray's to choose"
            raise inputs.file.error(["devices"], cause, "Remove it, or run without --address and RAY_ADDRESS")
        else:
            hardware = ray.enter_context(cluster.joined(str(address)))
        plan = make_plan(inputs, hardware)
        for warning in plan.warnings:
            terminal.warn(warning)
        terminal.show_plan(plan)

        # These imports take seconds, which bad input should not wait for.
        from search._conductor import Conductor
        from search._mlflow.mirror import Mirror, open_experiment

        store = Store.named(sweep.tracking_uri)
        client, experiment_id = open_experiment(store, sweep.name)
        if aside := resources.enter_context(claimed(folder, fresh)):
            terminal.say(f"The earlier sweep is now in {os.path.relpath(aside)}")
        record = resources.enter_context(closing(Record(folder, _facts(plan, store, experiment_id))))
        results = Results(plan, record, folder)
        mirror = Mirror(client, store, record, terminal.warn)
        display = terminal.ProgressDisplay(plan, record)
        conductor = Conductor(plan, record, results, display.notify)
        try:
            results.write()
            if own_ray:
                ray.enter_context(cluster.started(hardware))
            # Ray is left first, since the display and the mirror outlive the trials.
            with mirror.following(), display.shown(), ray:
                _interrupt_on_signals()  # Ray has replaced the handler.
                _run_trials(plan, record, conductor)
            results.conclude()
        except BaseException as error:
            conductor.interrupt()
            record.set_facts(status="interrupted", best=None, reason=_why(error))
            raise
        finally:
            mirror.catch_up()
            results.write()  # With every run id.
            projections = results.ranking().projections
            summaries = {t.id: predicted_values(t, projections.get(t.layout)) for t in record.trials}
            files = [folder / name for name in (RESULT, BEST_CFG, BEST_WEIGHTS)]
            tracked = mirror.close(summaries, [path for path in files if path.exists()])
        _show_result(plan, record, results, folder)
        if not tracked:
            raise SweepError(f"the sweep finished and {folder} is whole, but MLflow lacks part of it.")


def _run_trials(plan: Plan, record: Record, conductor: "Conductor") -> None:
    from search._ray.tuning import run_trials

    run_trials(plan, conductor)
    failed = [trial for trial in record.trials if trial.status == "failed"]
    if failed and not any(trial.status == "finished" for trial in record.trials):
        raise SweepError(f"no trial finished. {failed[0].id} failed with:\n{failed[0].reason}")


def _interrupt_on_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)


def _why(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt):
        return "The sweep was interrupted."
    return str(error) if isinstance(error, InputError | SweepError) else f"{type(error).__name__}: {error}"


def _facts(plan: Plan, store: Store, experiment_id: str) -> dict[str, Any]:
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
        "fingerprints": fingerprints,
        "versions": {name: library.version for name, library in installed.items() if library},
        "mlflow": {"tracking_uri": store.public_uri, "experiment_id": experiment_id},
    }


def _show_result(plan: Plan, record: Record, results: Results, folder: Path) -> None:
    ranking = results.ranking()
    terminal.say(f"\n{terminal.result_table(plan, record.trials, ranking)}\n\n{record.facts['reason']}")
    if ranking.best:
        terminal.say("\n".join(caveats(plan)))
    names = [RESULT, *([BEST_CFG, BEST_WEIGHTS] if ranking.best else [])]
    terminal.say(f"\nIn {folder}: {', '.join(names)}\nOpen MLflow: {ui_command(folder)}")
