"""Words the caveats of a sweep's verdict: what was left untried, and what casts doubt on the result."""

from collections.abc import Iterator, Sequence

from search._core.formatting import counted, duration, in_trainings, last_line, layout_of, rounded, some_of
from search._core.hardware import NCCL_HINT, count_ranks
from search._core.trial import MEMORY_SHARE, Trial
from search._plan.choices import LEAST_SHARE_FOR_OPTIMIZERS
from search._plan.plan import Plan
from search._policy.ranking import on_one_path, timed_apart
from search._policy.shortlist import broken_counts
from search._policy.space import FEWEST_UPDATES, LITTLE_CLIPPING, NEAR
from search._report.param_caveats import param_caveats, param_profile_caveats
from search._report.summary import SweepSummary

_TOLERATED_OVERRUN = 1.1
_MOST_LAYOUTS_NAMED = 2
# A short trial is always somewhat slower than its profile, since it pauses to report.
_LEAST_SHARE_OF_PROFILE = 0.5


class _Minor(str):
    """Marks a caveat that changes no decision about the result, or that the verdict itself states."""


class _Unsearched(str):
    """Marks a caveat on what the search left out. It bears on keeping the recipe, but not on a proven gain."""


def minor_caveats(summary: SweepSummary, notes: Sequence[str]) -> list[str]:
    """Returns those of `notes` that would not change what the user does next."""
    has_gain = summary.verdict is not None and summary.verdict.deciding.is_likely
    return [note for note in notes if isinstance(note, _Minor) or (has_gain and isinstance(note, _Unsearched))]


def caveats(summary: SweepSummary, cut_short: str | None) -> list[str]:
    plan, is_trained = summary.plan, any(trial.status != "profiled" for trial in summary.trials)
    notes = [
        *_missing_trials(summary, cut_short),
        *profile_caveats(plan),
        *_edges_of_space(summary),
        *param_caveats(summary),
        *_contradicted_timings(summary),
        *_slowed_baseline(summary),
        *_clipping(summary),
        *_batch_norm_lag(summary),
        *(_reruns(summary) if is_trained else ()),
    ]
    capabilities = plan.trainer.capabilities
    if plan.schedule.images != plan.workload.images and is_trained:
        why = "" if plan.sweep.budget.images else f", to keep {plan.limiting_key}"
        weights = f" and {capabilities.weights_file}" * capabilities.has_model
        notes.append(
            f"Trials{weights} trained on {plan.schedule.images:,} images{why}; "
            f"{capabilities.recipe_file} has the recipe's {plan.workload.images:,}."
        )
    notes += _short_trials(plan) if is_trained else ()
    allowance, spent = plan.allowance(summary.trials), summary.spent_trainings
    if allowance and spent and spent > _TOLERATED_OVERRUN * allowance.trainings:
        budget = in_trainings(allowance.trainings)
        notes.append(_Minor(f"The sweep overran its budget of {budget}: profiles and begun trials end first."))
    if (limit := plan.sweep.budget.time) is not None and summary.cost.time > limit:
        budget = duration(limit)
        notes.append(_Minor(f"The sweep overran its budget.time of {budget}: controls and begun trials always end."))
    if plan.hardware.device == "cpu":
        notes.append("The ranks were CPU processes: their timings say nothing about GPUs.")
    return [*notes, *map(_Minor, plan.trainer.caveats)]


def _short_trials(plan: Plan) -> Iterator[str]:
    """Says what trials that are much shorter than the recipe cannot show, and how to get longer ones."""
    share, length = plan.schedule.images / plan.workload.images, plan.space.usual_length(plan.sweep.goal)
    if share < LEAST_SHARE_FOR_OPTIMIZERS and plan.space.optimizers != ("recipe",):
        yield "Trials this short overstate an optimizer that starts fast. Check the winner with a whole training."
    elif share < 1 and not plan.sweep.budget.images:
        target = "weights that you have trained" if plan.trainer.capabilities.has_model else "the value that you need"
        untried = "another optimizer or " * bool(share < LEAST_SHARE_FOR_OPTIMIZERS and plan.trainer.other_optimizers)
        yield _Unsearched(
            f"Against a shortened baseline, {untried}a shorter training cannot be judged. To search that too, raise "
            f"{plan.limiting_key} or set goal.target to {target}, and add --fresh."
        )
    elif plan.space.affordable_length and length < min(1, plan.space.lengths[0]):
        yield _Unsearched(
            f"To keep {plan.limiting_key}, layouts were searched at {length:g} of the recipe's length. "
            "For longer trials, raise that and add --fresh."
        )


def _missing_trials(summary: SweepSummary, cut_short: str | None) -> Iterator[str]:
    """Names the trials that did not run, and those that could not be compared."""
    plan, trials = summary.plan, summary.trials
    if cut_short:
        count = sum(trial.role != "confirm" for trial in trials)
        limit = plan.sweep.budget.trials
        yield _Unsearched(f"Only {count}{f' of {limit}' * (count < limit)} trials ran: {cut_short}.")
    if plan.rescoring and (outdated := [trial.id for trial in trials if plan.is_outdated(trial)]):
        yield (
            f"An earlier yolosweep began these trials, and this one {plan.rescoring.changes}. So their mAP cannot be "
            f"compared with that of later trials, and only new reruns count in the verdict: {some_of(outdated)}."
        )
    roles = {trial.role for trial in trials}
    unfit = [trial.id for trial in trials if trial.status == "interrupted" and trial.gpus > plan.capacity]
    unfit += [role for role, control in plan.controls if role not in roles and control.layout.gpus > plan.capacity]
    if unfit:
        room = count_ranks(plan.capacity, plan.hardware.device)
        yield f"These need more than the {room} that were left, and wait for a later run: {', '.join(unfit)}."
    if crashed := [trial for trial in trials if trial.status == "failed"]:
        names = ", ".join(f"{trial.id} on {count_ranks(trial.gpus, trial.device)}" for trial in crashed)
        yield f"These crashed and were not compared; result.json says why: {names}."
    if apart := timed_apart(trials):
        yield _Unsearched(
            f"These ran other code or had another cache than {on_one_path(trials)[0].id}, "
            f"so their timings were left out; see fallbacks in result.json: {some_of(apart)}."
        )


def _edges_of_space(summary: SweepSummary) -> Iterator[str]:
    """Warns if the winner lies at an edge of the search space, or made very few updates."""
    plan, best = summary.plan, summary.ranking.best
    if best is None or best.role == "baseline":
        return
    rates = plan.space.rates_for(best.global_batch, best.optimizer)
    low, high = rates.low, rates.high
    if low < high and not NEAR * low < best.lr_factor < high / NEAR:
        end = "low" if best.lr_factor**2 < low * high else "high"
        yield f"The winner's rate lies at the edge of the range, so a better one may lie past search.lr_factor.{end}."
    batches = {layout.global_batch for layout in plan.space.layouts}
    if plan.sweep.goal.optimize != "map" and len(batches) > 1 and best.global_batch >= max(batches):
        yield "The winner has the largest batch that was searched, so a larger search.global_batch may do better."
    lengths, wants_accuracy = plan.space.lengths, plan.sweep.goal.optimize == "map"
    if len(lengths) > 1 and not wants_accuracy and best.length_factor <= min(lengths):
        yield "The winner has the shortest length that was searched, so a lower search.length.low may do better."
    if len(lengths) > 1 and wants_accuracy and best.length_factor >= max(lengths):
        yield "The winner has the longest length that was searched, so a higher search.length.high may do better."
    if best.updates and best.updates < FEWEST_UPDATES:
        remedy = "Raise search.length.low." if best.length_factor < 1 else _how_to_lengthen(plan)
        yield f"The winner made only {counted(best.updates, 'update')}, which says little. {remedy}"


def _contradicted_timings(summary: SweepSummary) -> Iterator[str]:
    if names := [trial.id for trial in summary.trials if summary.timings.is_contradicted(trial)]:
        yield _Unsearched(
            f"Reruns contradicted the search's timing of {some_of(names)}, and replace it. Trials that were not rerun "
            "may be mistimed too: sweep on an idle machine, or lower max_concurrent."
        )


def _slowed_baseline(summary: SweepSummary) -> Iterator[str]:
    """Warns if the speed-up rests on a single run of the baseline that its own profile contradicts."""
    baseline = summary.ranking.reference
    if not baseline or baseline.role != "baseline" or summary.timings.reruns_for(baseline):
        return
    profile, speed = summary.plan.perf_model.measured.get(baseline.layout), baseline.images_per_s
    if profile and speed and speed < _LEAST_SHARE_OF_PROFILE * (profile.images_per_s or 0):
        yield (
            f"The baseline ran at {rounded(speed)} images/s, and its profile at {rounded(profile.images_per_s)}, so "
            "any saving may be overstated. Raise budget.confirm_seeds to time it again, on an idle machine."
        )


def _clipping(summary: SweepSummary) -> Iterator[str]:
    best, space = summary.ranking.best, summary.plan.space
    if best and best.clip_factor is not None and best.clip_factor < LITTLE_CLIPPING:
        text = f"Clipping cut the winner's updates to a mean {100 * best.clip_factor:.2g}% of what its rate says."
        if (needed := max(layout.global_batch for layout in space.layouts) / space.recipe_batch) > space.lr_factor.high:
            text += (
                " A clipped step does not grow with the batch, so the largest batch may need an lr_factor of "
                f"{needed:.3g}, which search.lr_factor does not reach."
            )
        yield text


def _batch_norm_lag(summary: SweepSummary) -> Iterator[str]:
    """Names the trials that were scored before the running statistics of batch norm had settled."""
    plan, reference, trainer = summary.plan, summary.ranking.reference, summary.plan.trainer
    finished = [trial for trial in summary.trials if trial.role != "confirm" and trial.status == "finished"]
    passes = {t.id: trainer.scored_passes(t.layout, plan.images_of(t), t.length_factor) for t in finished}
    if not (early := {name: count for name, count in passes.items() if count < trainer.settling_passes}):
        return
    names = some_of([f"{name} ({count:,})" for name, count in early.items()])
    flatters = reference and reference.id in early
    lagging = [trial for trial in finished if trial.id in early]
    is_whole = all(
        passes[t.id] >= trainer.passes(t.layout, trainer.schedule_with(t.settings, t.layout).images) for t in lagging
    )
    is_short = any(trial.length_factor < 1 for trial in lagging)
    whole = "a whole training of their length" if is_short else "the whole recipe"
    remedy = "Lengthen the recipe, or raise search.length." if is_short else "Lengthen the recipe."
    yield (
        f"In {trainer.capabilities.program}, batch norm needs about {trainer.settling_passes} passes to settle. "
        f"These {f'make fewer even in {whole}' if is_whole else 'made fewer'}, "
        f"so their mAP may be far below what they learned: {names}. "
        f"{'That may flatter whatever is held against them. ' if flatters else ''}"
        f"{remedy if is_whole else _how_to_lengthen(plan)}"
    )


def _how_to_lengthen(plan: Plan) -> str:
    return "Raise budget.images." if plan.schedule.images < plan.workload.images else "Lengthen the recipe."


def _reruns(summary: SweepSummary) -> Iterator[str]:
    verdict = summary.verdict
    if verdict is None:
        yield _Minor("Nothing was confirmed on fresh seeds, so small differences may be noise.")
    if summary.has_reruns_due:
        limit = summary.plan.limiting_key
        yield f"Some reruns did not run, for lack of {limit} or of devices. Run again with more to add them."
    if summary.plan.inputs.params:  # Its winner may cost less than any layout does with the recipe's params.
        return
    plan, best, tried = summary.plan, summary.ranking.best, {trial.layout for trial in summary.trials}
    shortlist = plan.shortlist(summary.trials)
    cheaper = shortlist[: shortlist.index(best.layout)] if best and best.layout in shortlist else []
    if plan.perf_model.measured and (
        untried := [f"({layout_of(x, plan.hardware.device)})" for x in cheaper if x not in tried]
    ):
        yield _Unsearched(
            f"These were predicted to cost less than the winner, and were not trained: {some_of(untried)}."
        )


def profile_caveats(plan: Plan) -> list[str]:
    """Says which layouts the profiles ruled out, and what casts doubt on their timings."""
    perf_model, device, notes = plan.perf_model, plan.hardware.device, list[str]()
    if shared := [f"({layout_of(each.layout, device)})" for each in perf_model.profiles if each.busy_neighbour]:
        doubt = "so a fast layout may have been passed over"
        text = f"{len(shared):,} layouts were profiled, {doubt}. Sweep on an idle machine"
        if len(shared) <= _MOST_LAYOUTS_NAMED:
            text = f"these were profiled, {doubt}: {some_of(shared)}"
        notes.append(_Unsearched(f"Another process was busy while {text}."))
    if crashed := [f"({layout_of(each.layout, device)})" for each in perf_model.profiles if each.status == "failed"]:
        notes.append(_Unsearched(f"These profiles crashed; result.json says why: {some_of(crashed)}."))
    if too_large := [layout.micro_batch for layout in plan.space.layouts if not perf_model.fits(layout)]:
        room = f"over {MEMORY_SHARE:.0%} of a GPU" if device == "cuda" else "more memory than there is"
        largest = f"; {perf_model.largest_micro_batch} was seen to fit" if perf_model.largest_micro_batch else ""
        notes.append(_Minor(f"Micro-batches from {min(too_large)} up need {room}, and were left out{largest}."))
    return [*notes, *param_profile_caveats(plan)]


def dropped_counts(plan: Plan, trials: Sequence[Trial] = ()) -> list[str]:
    """Returns a sentence for each GPU count that could not be searched.

    A count whose layouts are all too large for the memory is left to `profile_caveats`.
    """
    sentences, device = [], plan.hardware.device
    for count, reason in broken_counts(plan.perf_model, trials).items():
        if any(layout.gpus == count and plan.perf_model.fits(layout) for layout in plan.layouts):
            hint = f" {NCCL_HINT}." if device == "cuda" and count > 1 else ""
            if (profile := plan.perf_model.failed_counts.get(count)) and profile.status == "oom":
                hint = " See whether another process holds the memory."
            cause = (last_line(reason) or "").rstrip(".")
            sentences.append(
                f"Nothing could be trained on {count_ranks(count, device)}, so the search left that count out: {cause}."
                f"{hint} `yolosweep doctor` checks the machine, and the next run tries that count again."
            )
    return sentences
