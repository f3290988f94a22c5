"""Reads the winner of a finished sweep, and finds its input. It never writes to the sweep's database."""

from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from search._core.config import Goal
from search._core.state import SweepState, WinnerId
from search._core.trial import Trial
from search._driver.retrain.growth import Growth, growth_of
from search._plan.inputs import Inputs
from search._plan.resumed_inputs import stored_inputs
from search._policy.ranking import Ranking, Workload, choose
from search._report.handover import Handover
from search._report.scores import Scores
from search._report.timings import Timings
from search._store.database import FILE_NAME, SweepDatabase
from search._store.folder import weights_path
from trainers._io.errors import bad_input
from trainers._io.files import is_file


@dataclass(frozen=True)
class Winner:
    """The winning trial, with the folder and the state of its sweep."""

    folder: Path
    state: SweepState
    handover: Handover
    predicted_time_s: float | None
    ranking: Ranking
    weights_suffix: str
    timings: Timings
    scores: Scores
    growth: Growth | None = None

    @property
    def trial(self) -> Trial:
        return self.handover.best

    @property
    def weights_bytes(self) -> int | None:
        """The size of the winning trial's weights, or None if the user has deleted them."""
        path = weights_path(self.folder, self.trial.id, self.weights_suffix)
        return path.stat().st_size if is_file(path) else None

    @property
    def identity(self) -> WinnerId:
        return {"sweep_id": self.state["sweep_id"], "trial": self.trial.id}


def read_winner(folder: Path) -> Winner:
    if not is_file(folder / FILE_NAME):
        remedy = "Give the folder of a finished sweep. `yolosweep run` makes one, or fetches it from storage"
        raise bad_input(folder, None, "holds no sweep", remedy)
    with closing(SweepDatabase(folder)) as database:
        state, trials, capabilities = database.state, database.trials, database.capabilities
        handover = None if "winner" in state else Handover.stored(database)
    if "winner" in state:
        raise bad_input(folder, None, "holds a training, and not a sweep", "Give the sweep's folder, above it")
    if state["status"] != "finished":
        raise bad_input(folder, None, "the sweep has not finished", "Wait for it, or resume it with `yolosweep run`")
    if handover is None:
        cause = f"there is nothing to train. {str(state['reason']).rstrip('.')}"
        raise bad_input(folder, None, cause, "Change the sweep, and run it again")
    if not capabilities.trains_the_winner:
        cause = f"the verdict holds for {capabilities.program}, and `train` runs the native trainer"
        raise bad_input(folder, None, cause, f"Run the {capabilities.program_key}_command of its result.json")
    goal = Goal.of(state)
    workload, timings = Workload(**state["workload"]), Timings.stored(trials, state)
    projections, scores = timings.projections(workload, goal), Scores.stored(timings, state)
    ranking = scores.quoted(choose(trials, projections, goal))
    time = known.time if (known := projections.get(handover.best.id)) else None
    return Winner(folder, state, handover, time, ranking, capabilities.weights_suffix, timings, scores)


def inputs_of(winner: Winner, sweep_file: Path | None) -> Inputs:
    return stored_inputs(winner.folder, winner.state, sweep_file)


def on_present_dataset(winner: Winner, inputs: Inputs) -> Winner:
    """Returns the winner with the dataset's growth, if there is any, and with the time that is then predicted."""
    if not (growth := growth_of(winner.state, inputs.trainer)):
        return winner
    inputs.trainer.dataset.require_scorable()

    def time_with(evaluations: int) -> float:
        workload, goal = Workload(growth.recipe_images_now, evaluations), winner.ranking.goal
        return winner.timings.projections(workload, goal)[winner.trial.id].time

    time = None
    if winner.predicted_time_s:
        updates, whole = time_with(0), time_with(inputs.trainer.evaluations)
        time = updates + (whole - updates) * growth.images_now["val"] / growth.images_before["val"]
    return replace(winner, growth=growth, predicted_time_s=time)
