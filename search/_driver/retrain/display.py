"""The text that is printed before, during and after a training."""

from collections.abc import Sequence
from statistics import fmean

from search._core.formatting import configuration, counted, duration, rough_duration
from search._core.trial import Trial
from search._driver.retrain.plan import TrainingPlan
from search._driver.retrain.results import measured_time_s
from search._driver.retrain.time_left import evaluation_s, time_left
from search._driver.retrain.weights import best_and_last
from search._report.terminal import format_table

_BYTES_PER_MIB = 2**20


def plan_lines(plan: TrainingPlan) -> str:
    winner, trial = plan.winner, plan.trial(plan.winner.trial.id, *plan.controls[0])
    took = f", in a predicted {rough_duration(winner.predicted_time_s)}" if winner.predicted_time_s else ""
    size = f" of {winner.weights_bytes / _BYTES_PER_MIB:,.1f} MiB each" if winner.weights_bytes else ""
    grown = f"\n{winner.growth.text}" if winner.growth else ""
    return (
        f"Training {trial.id} of sweep {plan.sweep.name}: {configuration(trial)}\n"
        f"{plan.images:,} images{took}; {counted(len(plan.evaluations), 'evaluation')} and "
        f"{counted(len(plan.snapshots), 'snapshot')}{size}{grown}"
    )


def summary(plan: TrainingPlan, trial: Trial, elapsed_s: float) -> str:
    """Describes a finished training, and compares it with the trial that won the sweep."""
    evaluated, winner = best_and_last(trial.evaluations), plan.winner
    scores = {"final": evaluated["last"], "best": evaluated["best"]}
    if winner.trial.status != "profiled" and not (winner.growth and winner.growth.validation_changed):
        runs = winner.scores.runs_of(winner.trial)
        means = {key: fmean(getattr(run, key) for run in runs) for key in ("map50", "map50_95")}
        scores["in the sweep"] = {"images_seen": winner.trial.images_seen, **means}
    rows = [["", "images", "mAP@0.5", "mAP@0.5:0.95"]]
    rows += [[k, f"{x['images_seen']:,}", f"{x['map50']:.3f}", f"{x['map50_95']:.3f}"] for k, x in scores.items()]
    lines = [format_table(rows, left=1, min_widths=(12, 13))]
    evaluations = counted(len(trial.evaluations), "evaluation")
    lines.append(f"\nTraining and {evaluations} took a measured {duration(measured_time_s(trial) or 0)}.")
    if winner.predicted_time_s:
        assumed = counted(plan.predicted_evaluations, "evaluation")
        scaled = ", scaled to the grown dataset" if winner.growth else ""
        lines.append(f"The sweep predicted {duration(winner.predicted_time_s)}, with {assumed}{scaled}.")
    lines.append(f"With start-up, saving and any repeated work it ran for {duration(elapsed_s)}.")
    return "\n".join(lines)


def outlook(plan: TrainingPlan, trials: Sequence[Trial]) -> tuple[str, str | None] | None:
    """Returns a line on the progress and one on the best evaluation so far, or None unless the trial is running."""
    trial = next(iter(trials), None)
    if trial is None or trial.status != "running":
        return None
    progress = f"{trial.images_seen:,} of {plan.images:,} images"
    if left := time_left(trial, plan.images, plan.evaluations, evaluation_s(plan.winner.trial)):
        progress += f", a predicted {rough_duration(left)} left"
    best = best_and_last(trial.evaluations).get("best")
    return progress, f"best so far mAP@0.5 {best['map50']:.3f}, at {best['images_seen']:,} images" if best else None
