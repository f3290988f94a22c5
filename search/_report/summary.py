"""Works out from a sweep's trials who won, how surely, and what the sweep cost."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from search._core.formatting import COSTS
from search._core.trial import UNSETTLED, Trial
from search._plan.plan import Plan
from search._plan.untrained import reason_to_train_nothing
from search._policy.confirmation import Confirmation
from search._policy.cost import front, payback, spent, spent_gpu_s
from search._policy.gains import Gain, gains
from search._policy.ranking import Projection, Ranking, prediction_for
from search._policy.verdict import Verdict
from search._report.scores import Scores
from search._report.timings import Timings


@dataclass(frozen=True)
class SweepSummary:
    plan: Plan
    trials: Sequence[Trial]
    ranking: Ranking
    """If reruns gave a verdict, `ranking.best` is that verdict's winner and not the search's."""
    verdict: Verdict | None
    confirmation: Confirmation
    cost: Projection

    @classmethod
    def of(cls, plan: Plan, trials: Sequence[Trial], elapsed_s: float = 0) -> "SweepSummary":
        ranking, confirmation = plan.confirmation(trials)
        if verdict := confirmation.verdict():
            ranking = replace(ranking, best=verdict.winner)
        else:
            ranking = replace(ranking, best=_best_without_reruns(plan, ranking, confirmation))
        cost = spent(trials, plan.perf_model.every, elapsed_s, plan.sweep.goal)
        return cls(plan, trials, ranking, verdict, confirmation, cost)

    @cached_property
    def timings(self) -> Timings:
        return Timings(self.trials, self.plan.rescoring)

    @cached_property
    def retimed(self) -> Ranking:
        """The ranking with the predictions that are published: the reruns' replace the search's."""
        projections = self.timings.projections(self.plan.workload, self.plan.sweep.goal)
        return replace(self.ranking, projections=projections)

    @cached_property
    def quoted(self) -> Ranking:
        """`retimed`, with the reference's score as it is shown."""
        return Scores(self.timings.sound_reruns, self.plan.seeds.is_fixed, self.ranking.stand_in).quoted(self.retimed)

    @cached_property
    def has_reruns_due(self) -> bool:
        return bool(self.plan.next_reruns(self.trials))

    @property
    def unsettled(self) -> str | None:
        """The verdict's first sentence, if the reference stands only because nothing could be judged against it."""
        plan, best = self.plan, self.ranking.best
        if reason := self.trials and reason_to_train_nothing(plan, self.trials):
            return reason
        if plan.has_stand_in and not self.ranking.stand_in:
            remedy = "gave no usable score. Raise budget.trainings or set goal.target, and add --fresh"
            if all(trial.status in ("profiled", "oom", *UNSETTLED) for trial in self.trials):
                remedy = "has not finished. Run again, with the GPUs and the budget.trainings that it needs"
            return f"Unsettled, so the baseline stands: the trial that was to train in its place {remedy}."
        if self.verdict or not best:
            return None
        if plan.rescoring and self.has_reruns_due:
            return (
                f"Unsettled, so {best.id} stands: the scoring has been corrected since the trials ran, and there was "
                "no room for new reruns."
            )
        passed = plan.confirmation(self.trials)[0].best
        if best not in (self.ranking.reference, self.ranking.stand_in) or not passed or passed is best:
            return None
        if self.has_reruns_due:
            return (
                f"Unsettled, so {best.id} stands: {passed.id} passed too narrowly, and there was no room to rerun it."
            )
        return f"{best.id} stands: the predicted gain of {passed.id} is too small to tell from the noise of timing."

    @cached_property
    def verdict_figures(self) -> dict[str, Any] | None:
        """The `verdict` field of result.json."""
        return self.verdict.figures() if self.verdict else None

    @property
    def portable(self) -> Trial | None:
        """The best trial that the user's own program can repeat. It may be the winner, or the baseline."""
        if (best := self.ranking.best) is None or best.is_portable:
            return best
        verdict = self.portable_verdict
        return (
            verdict.winner
            if verdict
            else _best_without_reruns(self.plan, *self.plan.portable_confirmation(self.trials))
        )

    @cached_property
    def portable_verdict(self) -> Verdict | None:
        """What the reruns of portable finalists showed, if the winner is not portable."""
        if (best := self.ranking.best) is None or best.is_portable:
            return None
        return self.plan.portable_confirmation(self.trials)[1].verdict()

    @cached_property
    def gains(self) -> list[Gain] | None:
        if self.plan.space.usual_length(self.plan.sweep.goal) != 1:  # No trial changed the layout alone.
            return None
        if (reference := self.ranking.reference) and reference.has_disturbed_profile:
            return None
        failed = {trial.id for trial in self.confirmation.failed()}
        return gains(self.trials, self.retimed, failed, self.plan.sweep.goal)

    @property
    def spent_trainings(self) -> float | None:
        """The sweep's GPU time, in whole trainings of the baseline, by the predicted time that is shown for one."""
        plan, baseline = self.plan, next((each for each in self.trials if each.role == "baseline"), None)
        shown = baseline and prediction_for(baseline, self.retimed.projections, plan.workload, plan.sweep.goal)
        seconds = shown.time if shown else plan.training_s(self.trials)
        return seconds and spent_gpu_s(self.trials, plan.perf_model.every) / (seconds * plan.baseline.layout.gpus)

    @property
    def payback_trainings(self) -> int | None:
        return payback(self.cost, self.ranking, self.verdict, self.plan.sweep.goal)

    def figures(self, *, finished: bool = True) -> dict[str, Any]:
        """Returns result.json's `stand_in`, verdicts, `gains`, `pareto` and `spent`. CPU ranks use no GPU-hours."""
        cost, on_gpus = self.cost, self.plan.hardware.device == "cuda"
        sign = self.plan.sweep.goal.score.sign if self.plan.sweep.goal.optimize == "map" else 1
        fronts = {
            measure: front(self.trials, self.retimed.projections, measure, self.plan.sweep.goal.score)
            for measure in COSTS
        }
        return {
            "stand_in": self.ranking.stand_in and self.ranking.stand_in.id,
            "verdict": self.verdict_figures if finished else None,
            "portable_verdict": self.portable_verdict.figures() if finished and self.portable_verdict else None,
            "gains": {each.source: {"trial": each.trial.id, "gain": sign * each.value or 0.0} for each in self.gains}
            if finished and self.gains
            else None,
            "pareto": {measure: [trial.id for trial in trials] for measure, trials in fronts.items()},
            "spent": {
                "time_s": cost.time,
                "gpu_hours": cost.gpu_hours if on_gpus else None,
                "trainings": self.spent_trainings,
                "energy_j": cost.energy,
                "cost": cost.cost,
                "payback_trainings": self.payback_trainings,
            },
        }


def _best_without_reruns(plan: Plan, ranking: Ranking, confirmation: Confirmation) -> Trial | None:
    """Returns the search's best trial, or the reference if that trial's one run is too little to recommend it."""
    if not ranking.best or not plan.seeds.fresh:
        return ranking.best
    if not confirmation.next_round():  # With the default seeds, a trial that is not worth a rerun does not win.
        return ranking.best if plan.seeds.is_fixed and not ranking.stand_in else confirmation.clear_winner()
    if plan.rescoring:  # The scores of an earlier release must not name a challenger.
        return ranking.reference
    return confirmation.clear_winner() if plan.allowance() or plan.sweep.budget.time is not None else ranking.best
