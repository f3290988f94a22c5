"""Takes the trials that `yolosweep add` has asked for into sweep.db, and makes candidates of them."""

from dataclasses import replace
from pathlib import Path

from search._plan.plan import Plan
from search._policy.space import Candidate
from search._store.database import SweepDatabase
from search._store.requests import Addition, requested_trials
from trainers._api.messages import Layout
from trainers._api.params import Params
from trainers._api.settings import Settings


def collect_additions(folder: Path, database: SweepDatabase) -> bool:
    """Returns True if there were any. Each is stored by its name before its file goes, so a crash does no harm."""
    requests = requested_trials(folder)
    for path, addition in requests.items():
        database.update_state(
            additions=database.state.get("additions", {}) | {path.stem: vars(addition)},
            added_params=database.state.get("added_params", {}) | addition.recipe_params,
            model_fingerprints=addition.model_fingerprints | database.state.get("model_fingerprints", {}),
        )
        path.unlink()
    return bool(requests)


def candidate_of(addition: Addition, plan: Plan) -> Candidate:
    """The trial warms up as the search's trials of its batch do, unless that would override one of its params."""
    layout, optimizer, length = Layout(**addition.layout), addition.optimizer, addition.length_factor
    settings = replace(plan.space.variants(layout.global_batch, optimizer, length)[0], params=Params(addition.params))
    if any(plan.trainer.ignores(name, settings) for name in addition.params):
        settings = Settings(optimizer=optimizer, length_factor=length, params=settings.params)
    return Candidate(layout, addition.lr_factor, settings, "add")
