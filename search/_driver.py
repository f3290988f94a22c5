"""Sees one sweep through, and leaves its folder and MLflow in order however it ends."""

import os
from contextlib import AbstractContextManager, closing
from pathlib import Path

from search import _terminal as terminal
from search._conductor import Conductor
from search._errors import SweepError
from search._folder import claimed
from search._interrupts import raise_on_signals
from search._mlflow.location import Store, ui_command
from search._mlflow.mirror import Mirror, open_experiment
from search._plan import Plan
from search._provenance import first_facts
from search._record import Record
from search._results import Results
from trainers._errors import InputError, bad_input


def drive(plan: Plan, folder: Path, fresh: bool, ray: AbstractContextManager[object]) -> None:
    """Ray is usable inside `ray`, and leaving it ends every rank."""
    store = Store.named(plan.sweep.tracking_uri)
    if store.database and store.database.resolve().is_relative_to(folder.resolve()):
        cause = f"the MLflow store would lie inside the sweep's folder {folder}, which --fresh sets aside"
        raise bad_input(store.database, None, cause, "Choose another tracking_uri or another --out")
    client, experiment_id = open_experiment(store, plan.sweep.name)
    with (
        claimed(folder, fresh) as aside,
        closing(Record.create(folder, first_facts(plan, store, experiment_id))) as record,
    ):
        if aside:
            terminal.say(f"The earlier sweep is now in {os.path.relpath(aside)}")
        results = Results(plan, record, folder)
        mirror = Mirror(client, store, record, terminal.warn)
        display = terminal.ProgressDisplay(plan, record)
        conductor = Conductor(plan, record, results, display.notify)
        try:
            results.write()
            with mirror.following(), display.shown(), ray:
                raise_on_signals()
                from search._ray.tuning import run_trials  # Only now: `ray` sets variables that imports read.

                run_trials(plan, conductor)
            conductor.check_outcome()
            results.conclude()
        except BaseException as error:
            record.set_facts(status="interrupted", best=None, reason=_why(error))
            conductor.interrupt()
            raise
        finally:
            mirror.catch_up()
            results.write()  # Now with every run id.
            tracked = mirror.close(results.predictions(), results.files())

        ranking = results.ranking()
        terminal.say(f"\n{terminal.result_table(plan, record.trials, ranking)}\n\n{record.facts['reason']}")
        if ranking.best:
            terminal.say("\n".join(results.caveats()))
        terminal.say(f"\nIn {folder}: {', '.join(path.name for path in results.files())}")
        terminal.say(f"Open MLflow: {ui_command(folder)}")
    if not tracked:
        raise SweepError(f"the sweep finished and {folder} is whole, but MLflow lacks part of it.")


def _why(error: BaseException) -> str:
    if isinstance(error, KeyboardInterrupt | SystemExit):
        return "The sweep was interrupted."
    return str(error) if isinstance(error, InputError | SweepError) else f"{type(error).__name__}: {error}"
