"""Predicts how long a sweep still needs. It reads no clock, so time in which nothing ran cannot distort it."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from search._core.config import Budget, Goal
from search._core.trial import Trial
from search._policy.duration import Pace, has_ended, usual_search_trials
from search._policy.ranking import Ranking, choose
from search._policy.seeds import Seeds


def time_left(
    trials: Sequence[Trial],
    images: int,
    budget: Budget,
    ranks: int,
    max_concurrent: int | None,
    reruns_due: int,
    optimizers: int = 1,
    second: Trial | None = None,
    has_params: bool = False,
) -> float | None:
    """Returns the seconds left on `ranks` devices, or None until a speed is known. The baseline has `images` images.

    Search trials that have not started are assumed to last as long as those so far, of which some were pruned.
    `optimizers` counts those that are searched, and `second` is the `second_finalist`.
    """
    searched = [trial for trial in trials if trial.role != "confirm"]
    reruns = [trial for trial in trials if trial.role == "confirm"]
    expected = (
        budget.trials if budget.is_thorough or has_params else min(budget.trials, usual_search_trials(optimizers) + 2)
    )
    unstarted = 0 if reruns else max(0, expected - len(searched))
    reruns_due = reruns_due if len(searched) > 1 else 0
    if not unstarted and not reruns_due and all(map(has_ended, trials)):
        return 0.0
    if not any(trial.images_per_s for trial in trials if trial.status != "profiled"):
        return None
    pace = Pace.observed(trials)
    left = _search_left(trials, images, unstarted, pace, budget, ranks, max_concurrent)
    if not reruns_due and not (second and reruns):
        return left
    # The baseline and the finalist are rerun in turns, one at a time. The fastest trial is the likely finalist.
    lengths = [pace.repeat_s(trial, planned_images(trial, images)) for trial in reruns[-2:] or searched]
    left += reruns_due * fmean(lengths if len(reruns) > 1 else [pace.repeat_s(searched[0], images), min(lengths)])
    if second:
        left += Seeds.of(0, budget.confirm_seeds).looks[0] * pace.repeat_s(second, planned_images(second, images))
    return left if budget.time is None else min(left, max(0, budget.time - _busy_s(trials, pace)) + max(lengths))


def second_finalist(trials: Sequence[Trial], ranking: Ranking, goal: Goal) -> Trial | None:
    """Returns the portable trial whose reruns will follow those of a best trial that is not portable, if any."""
    if ranking.best is None or ranking.best.is_portable:
        return None
    portable = choose([trial for trial in trials if trial.is_portable], ranking.projections, goal)
    if portable.best is None or portable.best is portable.reference:
        return None
    return None if any(trial.rerun_of == portable.best.id for trial in trials) else portable.best


def planned_images(trial: Trial, baseline_images: int) -> int:
    """Returns the images that `trial` is to train on, before they are rounded up to whole updates or epochs."""
    return max(1, round(baseline_images * trial.length_factor))


def count_reruns_due(trials: Sequence[Trial], seeds: Seeds) -> int:
    """Returns how many reruns of the baseline and of the current finalist have not started, up to the next look."""
    counts = Counter(trial.rerun_of for trial in trials if trial.role == "confirm")
    baseline = counts.pop(trials[0].id, 0) if trials else 0
    finalist = next(reversed(counts.values()), 0)
    look = seeds.look_at(finalist)
    is_trained = not trials or trials[0].status != "profiled"
    return max(0, look - finalist) + is_trained * max(0, seeds.baseline_reruns(look) - baseline)


def _search_left(
    trials: Sequence[Trial],
    images: int,
    unstarted: int,
    pace: Pace,
    budget: Budget,
    ranks: int,
    max_concurrent: int | None,
) -> float:
    """Returns the seconds until the trials under way and `unstarted` more search trials have ended."""

    def share(trial: Trial) -> float:
        """Returns the fraction of the hardware that the trial occupies while it runs."""
        return 1 / max(1, min(ranks // trial.gpus, max_concurrent or ranks))

    def remaining_s(trial: Trial) -> float:
        return pace.remaining_s(trial, planned_images(trial, images))

    open_trials = [trial for trial in trials if not has_ended(trial)]
    longest = max(map(remaining_s, open_trials), default=0.0)
    work = sum(remaining_s(trial) * share(trial) for trial in open_trials)
    if not unstarted:
        return max(longest, work)
    searched = [trial for trial in trials if trial.role == "search"]
    examples = searched if any(map(has_ended, searched)) else trials
    lengths = [pace.elapsed_s(trial) + remaining_s(trial) for trial in examples]
    typical = fmean(lengths)
    work += unstarted * fmean(length * share(trial) for length, trial in zip(lengths, examples, strict=True))
    left = max(longest, work, typical)
    if budget.time is None:
        return left
    # No trial starts after the limit, and those under way run to their end.
    allowed = budget.time - _busy_s(trials, pace)
    return min(left, max(longest, allowed + typical / 2 if allowed > 0 else 0))


def _busy_s(trials: Sequence[Trial], pace: Pace) -> float:
    """Returns the seconds during which at least one trial was running."""
    total, reached = 0.0, -float("inf")
    for start, length in sorted((trial.started_at, pace.elapsed_s(trial)) for trial in trials):
        total += max(0, start + length - max(start, reached))
        reached = max(reached, start + length)
    return total
