"""Checks a finished training against what its sweep promised: the accuracy and the time."""

from dataclasses import dataclass

from search._core.formatting import duration
from search._core.trial import Trial
from search._driver.retrain.winner import Winner
from search._policy.verdict import USUAL_DEVIATION

_TOLERATED_DELAY = 1.15
_ON_GROWN = "To compare with your recipe on the grown dataset, sweep again."


@dataclass(frozen=True)
class Claim:
    """The `claim` of a training's result.json."""

    held: bool | None
    """None if the time held, and no reference of the recipe's length and on this dataset can show the same for mAP."""
    metric: str
    score: float
    """The final score. The best one was picked on the validation set, and reads high."""
    needed: float
    text: str


def judge(winner: Winner, trial: Trial, time_s: float | None) -> Claim | None:
    """Returns None until the training has finished, and where the sweep has no score to hold it to."""
    ranking, goal = winner.ranking, winner.ranking.goal
    if trial.status != "finished" or not ranking.level:
        return None
    # Where the baseline was too slow to compete, the claim is the winner's own score.
    is_unrivalled = goal.optimize == "map" and ranking.reference and ranking.is_late(ranking.reference)
    must_exceed = goal.optimize == "map" and winner.trial.role != "baseline"
    needed = ranking.level - (0 if must_exceed else ranking.allowed_drop)
    needed = (winner.scores.mean(winner.trial, goal.score) or 0) - goal.max_map_drop if is_unrivalled else needed
    score, is_whole = goal.score(trial), winner.state["sweep"]["budget"]["images"] >= winner.state["workload"]["images"]
    figures = f"the final {goal.score.label} is {score:.3f}, and the goal needs {needed:.3f}"
    reference = ranking.reference.id if ranking.reference and ranking.reference.role != "baseline" else "baseline"
    faults = []
    is_comparable = not (winner.growth and winner.growth.validation_changed)
    if is_comparable and score < needed - 1e-9:
        faults.append(f"{figures}. {_remedy(winner, needed - score)}")
    if time_s and (predicted := winner.predicted_time_s) and time_s > _TOLERATED_DELAY * predicted:
        faults.append(
            f"it took {duration(time_s)}, against a predicted {duration(predicted)}. "
            "See whether another process shared the machine, or whether extra snapshots added evaluations."
        )
    if faults:
        held, text = False, f"The sweep's claim did not hold: {' Also, '.join(faults)}"
    elif not is_comparable:
        held = None
        text = (
            f"The sweep's claim of accuracy cannot be checked: the final {goal.score.label} is {score:.3f}, and the "
            f"goal needed {needed:.3f} on another validation set. {_ON_GROWN}"
        )
    elif winner.growth:
        held, text = None, f"The sweep's claim held as far as it can be checked: {figures}. {_ON_GROWN}"
    elif ranking.stand_in and ranking.stand_in.id == winner.trial.id:
        held = None
        text = (
            f"The sweep's claim held as far as it can be checked: the final {goal.score.label} is {score:.3f}. This "
            "training was its own reference, so compare that with a whole training of your own recipe."
        )
    elif is_whole:
        held, text = True, f"The sweep's claim held: {figures}."
        if winner.trial.status == "finished":
            text += " This repeated the winner's trial on its own seed, so it says nothing new about other seeds."
    else:
        held = None
        text = (
            f"The sweep's claim held as far as it can be checked: the final {goal.score.label} is {score:.3f}, and its "
            f"shortened {reference} had {ranking.level:.3f}."
        )
        text += " Compare that with a whole training of your own recipe." * (winner.trial.role != "baseline")
    return Claim(held, goal.metric, score, needed, text)


def _remedy(winner: Winner, gap: float) -> str:
    luck = "A gap this small may be the seed's luck. " * (gap < 2 * USUAL_DEVIATION)
    if winner.growth:
        return f"{luck}The winner was chosen before the dataset grew. {_ON_GROWN}"
    if winner.trial.role == "baseline":
        return f"{luck}This is your own recipe, so check that the reference was trained with it and on this dataset."
    return f"{luck}Keep your recipe, or sweep again with {_safer_search(winner.trial)} and a higher budget.trainings."


def _safer_search(trial: Trial) -> str:
    if trial.params:
        return f"values of {', '.join(trial.params)} nearer to the recipe's"
    if trial.length_factor < 1:
        return f"search.length.low above {trial.length_factor:g}"
    return f"search.global_batch below {trial.global_batch}" if trial.is_portable else "search.optimizer: recipe"
