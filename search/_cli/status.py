"""`yolosweep status` shows how far a sweep and its winner's training have come, while it runs or afterwards."""

import json
from collections import Counter
from contextlib import closing
from pathlib import Path

from search._cli.training_status import training_status
from search._core.config import Budget, Goal
from search._core.published import published
from search._driver.relocation import try_to_follow_folder
from search._plan.rescoring import Rescoring, reruns_due
from search._policy.cost import spent_gpu_s
from search._policy.duration import has_ended
from search._policy.perf_model import Profile
from search._policy.ranking import Workload, rank
from search._policy.time_left import second_finalist, time_left
from search._report import terminal
from search._store.database import FILE_NAME, SweepDatabase
from search._store.folder import TRAINING, has_driver, standing
from trainers._io.files import is_file


def main(folder: Path, as_json: bool) -> None:
    """Reads sweep.db, which is more up to date than result.json while trials run."""
    try_to_follow_folder(folder)
    alive = has_driver(folder)
    with closing(SweepDatabase(folder)) as database:
        sweep = (state := database.state)["sweep"]
        status, trials = (state["status"], database.trials) if alive else standing(folder, database)
    if "winner" in state:
        document, text = training_status(folder)
        terminal.say(json.dumps(document, indent=2) if as_json else text)
        return
    training = training_status(folder / TRAINING) if is_file(folder / TRAINING / FILE_NAME) else None
    reason = state.get("reason") if status == state["status"] else "Its driver ended without a word."
    goal = Goal.of(state)
    budget = Budget.model_construct({"trials"} if state["thorough"] else set(), **sweep["budget"])
    images, ranks = sweep["budget"]["images"], state["hardware"]["ranks"]
    due = reruns_due(trials, budget, Rescoring(**stored) if (stored := state.get("rescoring")) else None)
    ranking, left = rank(trials, Workload(**state["workload"]), goal), None
    if status != "finished":
        optimizers, second = len(sweep["search"].get("optimizer", ["recipe"])), second_finalist(trials, ranking, goal)
        left = time_left(
            trials, images, budget, ranks, sweep["max_concurrent"], due, optimizers, second, "params" in sweep["search"]
        )
        if left and (allowed := state.get("allowed_gpu_s")):
            profiles = [Profile(**each) for each in state.get("profiles", [])]
            left = min(left, max(0, allowed - spent_gpu_s(trials, profiles)))
    if as_json:
        document = {
            "name": sweep["name"],
            "status": status,
            "reason": reason,
            "best": state.get("best"),
            "portable": state.get("portable", state.get("best")),
            "verdict": state.get("verdict"),
            "best_so_far": ranking.best and ranking.best.id,
            "budget_trials": budget.trials,
            "trial_images": images,
            "predicted_time_left_s": left,
            "mlflow": state["mlflow"],
            "trials": [published(trial, state) for trial in trials],
            "training": training and training[0],
        }
        terminal.say(json.dumps(document, indent=2))
        return
    terminal.say(f"Sweep {sweep['name']}: {status}")
    counts = ", ".join(f"{count:,} {name}" for name, count in Counter(t.status for t in trials).most_common())
    terminal.say(terminal.progress_line(trials, budget.trials, left) + (f" ({counts})" if counts else ""))
    if unfinished := [trial for trial in trials if not has_ended(trial)]:
        terminal.show_trials(unfinished, images, goal.score)
    if status != "finished" and (best := terminal.best_line(trials, ranking, goal)):
        terminal.say(best[0].upper() + best[1:])
    if reason:
        terminal.say(reason)
    if status == "interrupted":
        terminal.say("Run the same command again to resume it.")
    if training:
        terminal.say(f"\n{training[1]}")
