"""Profiles as many layouts as the plan needs, before anything is trained."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from statistics import median
from typing import TYPE_CHECKING, Any

from search._core.errors import SweepError
from search._core.formatting import layout_of, outcome_of, rounded
from search._core.setting_names import changes_of
from search._core.trial import Lost, Timing
from search._plan.plan import Plan
from search._policy.perf_model import PerfModel, Profile
from search._policy.ranking import LEAST_MAP50
from trainers._api.messages import Layout, Scope, Score
from trainers._api.settings import Settings
from trainers._datasets.staging import Manifest

if TYPE_CHECKING:
    from search._ray.profiling import Profiler

CONDITIONS = ("device_name", "precision", "execution", "fused_layers", "augmentation", "decoding", "cached_share")
"""The fields of `Started` that must agree for two timings to be comparable."""


def open_profiler(plan: Plan, manifest: Manifest | None) -> "closing[Profiler]":
    """Returns a context that holds a profiler and frees its devices on exit. Ray must have been started."""
    from search._ray.profiling import Profiler  # Starting Ray has set variables that this import reads.

    return closing(Profiler(plan, manifest))


def measurements_of(timing: Timing) -> dict[str, Any]:
    """Returns the figures that both a stored `Profile` and a row of `yolosweep profile` hold."""
    return {
        "images_per_s": median(timing.profiled.images_per_s),
        "peak_memory_mib": timing.profiled.peak_memory_mib,
        "busy_neighbour": timing.profiled.busy_neighbour,
    }


def profile_layouts(
    plan: Plan, profiler: "Profiler", say: Callable[[str], None], everywhere: bool = False
) -> Iterator[PerfModel]:
    """Profiles layouts until the plan needs no more, and yields the performance model after each.

    With `everywhere`, the model must also be right about layouts that cannot win, and every profile measures memory.
    """
    perf_model = plan.perf_model
    while layout := plan.next_to_profile(perf_model, everywhere):
        surely_fits = layout.micro_batch <= (perf_model.largest_micro_batch or 0)
        repeats_memory = (earlier := perf_model.measured.get(layout)) and earlier.peak_memory_mib
        scope: Scope = "memory" if everywhere or repeats_memory or not surely_fits else "speed"
        profile = _profile(plan, profiler, layout, scope, Settings())
        say(f"profile       {layout_of(layout, plan.hardware.device)}: {_summary(profile)}")
        yield (perf_model := perf_model.with_profile(profile))
    while wanted := plan.next_params_to_profile(perf_model):
        layout, settings = wanted[0], Settings(params=wanted[1])
        profile = _profile(plan, profiler, layout, "memory", settings)
        what = ", ".join([layout_of(layout, plan.hardware.device), *changes_of(settings)])
        say(f"profile       {what}: {_summary(profile)}")
        yield (perf_model := perf_model.with_profile(profile))


def score_target(plan: Plan, profiler: "Profiler", say: Callable[[str], None]) -> Score | None:
    """Scores the weights that `goal.target` names, if it names any."""
    if (weights := plan.inputs.target_weights) is None:
        return None
    score = profiler.score(plan.spec_for(plan.baseline.layout, 0.0, plan.sweep.seed), weights)
    if isinstance(score, Lost):
        raise SweepError(f"the weights of goal.target could not be scored:\n{score.reason}")
    if score.map50 < LEAST_MAP50:
        cause = f"these weights score mAP@0.5 {score.map50:.3f} on the validation set, so any trial would match them"
        raise plan.inputs.file.error(["goal", "target"], cause, "Name weights that were trained on this dataset")
    say(f"goal.target   mAP@0.5 {score.map50:.3f}, mAP@0.5:0.95 {score.map50_95:.3f}")
    return score


def _profile(plan: Plan, profiler: "Profiler", layout: Layout, scope: Scope, settings: Settings) -> Profile:
    began, spec = time.monotonic(), plan.spec_for(layout, 0.0, plan.sweep.seed, settings)
    timing = profiler.profile(spec, scope)
    if isinstance(timing, Lost) and timing.status == "failed" and not timing.raised and plan.sweep.recovery.retries:
        timing = profiler.profile(spec, scope)
    known: dict[str, Any] = vars(layout) | {"wall_s": time.monotonic() - began, "params": dict(settings.params)}
    if isinstance(timing, Lost):
        return Profile(**known, status=timing.status, reason=timing.reason, busy_neighbour=timing.busy_neighbour)
    started, profiled, start_up_s = timing
    return Profile(
        **known,
        **measurements_of(timing),
        card_memory_mib=started.card_memory_mib,
        power_w=profiled.power_w,
        predicted_eval_s=profiled.predicted_eval_s,
        start_up_s=start_up_s,
    )


def _summary(profile: Profile) -> str:
    neighbour = ", while another process was busy" * profile.busy_neighbour
    if profile.status != "finished":
        return outcome_of(profile.status) + neighbour
    memory = f", {rounded(profile.peak_memory_mib)} MiB" if profile.peak_memory_mib else ""
    return f"{rounded(profile.images_per_s)} images/s{memory}{neighbour}"
