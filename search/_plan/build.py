"""Builds the `Plan` of what a sweep may try, from its inputs and the hardware."""

import math
from collections.abc import Collection
from dataclasses import replace
from functools import partial

from search._core.hardware import Hardware, count_ranks
from search._core.state import SweepState
from search._core.trial import Role
from search._plan import choices
from search._plan.inputs import Inputs
from search._plan.params import model_fingerprints, refuse_ignored
from search._plan.plan import Plan
from search._plan.rescoring import rescoring_of
from search._plan.warm_start import hints_of
from search._policy import space as spaces
from search._policy.perf_model import PerfModel, Profile
from search._policy.ranking import Workload
from search._policy.space import Candidate, Space
from trainers._api.messages import Execution, Layout
from trainers._io.errors import located

# More CPU ranks than this teach nothing about GPUs, so the default range stops here.
_MOST_DEFAULT_CPU_RANKS = 4
_LARGEST_USUAL_DROP = 0.2


def make_plan(inputs: Inputs, hardware: Hardware, earlier: SweepState | None = None) -> Plan:
    """Builds the plan. With the `earlier` state of a resumed sweep, the choices that depended on hardware are kept."""
    if earlier and inputs.sweep.cpus_per_gpu is None:
        inputs = replace(
            inputs, sweep=inputs.sweep.model_copy(update={"cpus_per_gpu": earlier["sweep"]["cpus_per_gpu"]})
        )
    recipe_only = choices.searches_recipe_only(earlier)
    budget, whole = inputs.sweep.budget, inputs.trainer.schedule
    counts_trainings = choices.counts_trainings(budget, recipe_only)
    fitted_images = earlier["fitted_images"] if earlier else None
    # A limit that is added to a running sweep must not change the length of its trials.
    if earlier and not earlier["provisional"] and (budget.time is not None or counts_trainings):
        fitted_images = fitted_images or earlier["sweep"]["budget"]["images"]
    schedule = inputs.trainer.resized(budget.images or fitted_images or whole.images)
    optimizers = choices.optimizers_of(inputs, schedule.images, recipe_only)
    inputs = choices.with_default_budget(inputs, optimizers, recipe_only)
    sweep, file, trainer = inputs.sweep, inputs.file, inputs.trainer
    warnings = [*inputs.warnings, *hardware.notes]
    if hardware.device not in trainer.capabilities.devices:
        cause = f"this {trainer.capabilities.program} needs a GPU, and there is none"
        raise file.error(["trainer"], cause, "Run `yolosweep doctor`, or use a build for the CPU")

    def warn(keys: list[str], text: str) -> None:
        warnings.append(located(file.path, file.line(*keys), text))

    baseline = trainer.baseline(sweep.recipe.gpus)
    gpus, oversized = _gpu_counts(inputs, hardware, baseline.layout)
    if oversized:
        warn(["search", "gpus"], f"{oversized}; those layouts are left out")
    if sweep.goal.optimize == "energy" and hardware.device == "cpu":
        cause = "energy is measured through NVML, and there is no GPU"
        raise file.error(["goal", "optimize"], cause, "Optimize time instead")
    if schedule.images > whole.images:
        text = f"trials train on more images than the recipe's {whole.images:,}, to which the winner returns"
        warn(["budget", "images"], f"{text}. Lengthen the recipe instead")
    if (drop := sweep.goal.max_map_drop) > _LARGEST_USUAL_DROP:
        warn(["goal", "max_map_drop"], f"max_map_drop {drop:g} allows {100 * drop:g} points of mAP; one point is 0.01")
    if sweep.goal.target is not None and schedule.images != whole.images:
        cause = (
            f"goal.target comes from the recipe's {whole.images:,} images, and trials would have {schedule.images:,}"
        )
        raise file.error(["budget", "images"], cause, "Remove budget.images. To train less, set search.length")
    if sweep.budget.confirm_seeds == 1:
        warn(["budget", "confirm_seeds"], "one seed gives no interval, so no gain can be confirmed. Use 3 or more")

    if sweep.execution not in ("auto", "eager") and hardware.device == "cpu":
        warn(["execution"], f"execution: {sweep.execution} is for GPUs; CPU ranks run eagerly")

    layouts = _layouts(inputs, baseline.layout, gpus, schedule.images, recipe_only)
    for key in ("gpus", "global_batch", "subdivisions"):
        searched = gpus if key == "gpus" else getattr(sweep.search, key) or ()
        for value in sorted(set(searched) - {getattr(layout, key) for layout in layouts}):
            warn(["search", key], f"{key} {value} gives no layout with a whole micro-batch, and is left out")
    for refusal in dict.fromkeys(filter(None, map(trainer.refusal, layouts))):
        warn(["search"], f"{refusal}; those layouts are left out")
    layouts = tuple(layout for layout in layouts if not trainer.refusal(layout)) or (baseline.layout,)
    controls: list[tuple[Role, Candidate]] = [("baseline", Candidate(baseline.layout, 1.0))]
    linear = spaces.linear_layout(baseline.layout, layouts)
    if linear and not choices.wants_linear_control(sweep, recipe_only, more_gpus=linear.gpus > baseline.layout.gpus):
        linear = None
    if earlier:
        linear = Layout(**earlier["controls"]["linear"]) if "linear" in earlier["controls"] else None
    if linear and not trainer.refusal(linear):
        controls.append(("linear", Candidate(linear, 1.0)))
    if sweep.budget.trials < len(controls):
        cause = "the baseline and the linear rule alone take 2 trials"
        raise file.error(["budget", "trials"], cause, "Raise budget.trials")
    largest = max(layout.global_batch for layout in (*layouts, *(c.layout for _, c in controls)))
    if largest > schedule.images:
        cause = f"a trial of {schedule.images:,} images is less than one update of batch {largest:,}"
        raise file.error(["budget", "images"], cause, "Raise budget.images, or search smaller batches")
    batches = [layout.global_batch for layout in layouts]
    rates = spaces.covering_the_rules(sweep.search.lr_factor, baseline, batches)
    fewest = spaces.FEWEST_UPDATES * baseline.layout.global_batch
    space = Space(
        layouts,
        rates,
        baseline.layout.global_batch,
        spaces.longest_warmup([schedule, whole]),
        baseline.exponent,
        baseline.clipped,
        optimizers,
        choices.lengths_of(inputs, schedule.images, fewest, recipe_only, partial(warn, ["search", "length"])),
        choices.start_of(inputs, schedule, recipe_only),
        earlier.get("fitted_length") if earlier else None,
        spaces.rates_by_batch(sweep.search.lr_factor, baseline, batches),
    )
    refuse_ignored(inputs.file, inputs.params, trainer, space)
    # Compiling can pay off only on as many images as the budget allows, however many layouts share them.
    trials = sweep.budget.trials
    images = math.ceil(schedule.images * (min(1, (budget.trainings or 1) / trials) if counts_trainings else 1))
    return Plan(
        inputs=inputs,
        hardware=hardware,
        cpus_per_gpu=sweep.cpus_per_gpu or hardware.even_share(max(*gpus, baseline.layout.gpus)),
        baseline=baseline,
        controls=tuple(controls),
        space=space,
        schedule=schedule,
        workload=Workload(whole.images, trainer.evaluations),
        execution=execution_of(inputs, hardware, earlier, {*layouts, baseline.layout}, trials, images),
        warnings=tuple(warnings),
        perf_model=PerfModel(_profiles_of(earlier) if earlier else []),
        fitted_images=fitted_images,
        rescoring=rescoring_of(trainer, earlier),
        recipe_only=recipe_only,
        counts_trainings=counts_trainings,
        allows_kernels=allows_kernels(earlier),
        has_stand_in=bool(earlier and earlier.get("has_stand_in")),
        recipe_params=(earlier.get("recipe_params", {}) if earlier else {})
        | {name: param.tunable.recipe_value for name, param in inputs.params.items()},
        model_fingerprints=model_fingerprints(trainer, inputs.params["cfg"].ends if "cfg" in inputs.params else ())
        | (earlier.get("model_fingerprints", {}) if earlier else {}),
        hints=hints_of(inputs, earlier),
    ).with_lengths_in_time()


def _profiles_of(earlier: SweepState) -> list[Profile]:
    """Returns the stored profiles that need not be taken again.

    A profile that crashed is repeated if the length of the trials depends on it, or if its GPU count never worked. So
    is one that ran out of memory while another process was using the GPU, and a disturbed one that stands for the
    baseline's training.
    """
    profiles = [Profile(**each) for each in earlier.get("profiles", [])]
    working = set() if earlier["provisional"] else {each.gpus for each in profiles if each.images_per_s}
    profiles = [each for each in profiles if not (each.status == "oom" and each.busy_neighbour)]
    if earlier["sweep"].get("goal", {}).get("target") or earlier.get("has_stand_in"):
        baseline = Layout(**earlier["controls"]["baseline"]) if earlier["controls"] else None
        profiles = [each for each in profiles if not (each.busy_neighbour and each.layout == baseline)]
    return [each for each in profiles if each.status != "failed" or each.gpus in working]


def allows_kernels(earlier: SweepState | None) -> bool:
    return not earlier or earlier.get("allows_kernels", False)


def execution_of(
    inputs: Inputs,
    hardware: Hardware,
    earlier: SweepState | None,
    layouts: Collection[Layout],
    trials: int,
    images: int,
) -> Execution:
    """Resolves the execution mode. A resumed sweep keeps what `auto` first chose, even if its budget has changed."""
    if hardware.device == "cpu":
        return "eager"
    if inputs.sweep.execution != "auto":
        return inputs.sweep.execution
    if earlier:
        return earlier["sweep"]["execution"]
    return inputs.trainer.execution(layouts, trials, images)


def _gpu_counts(inputs: Inputs, hardware: Hardware, baseline: Layout) -> tuple[list[int], str | None]:
    """Returns the searched GPU counts that fit the hardware, and a warning about those that do not."""
    sweep = inputs.sweep
    cpus, trainer = sweep.cpus_per_gpu or 1, inputs.trainer
    each = f" of {sweep.cpus_per_gpu} cores each" if sweep.cpus_per_gpu else ""
    limits = [(room := hardware.ranks(cpus), f"there is room for {count_ranks(room, hardware.device)}{each}")]
    if trainer.capabilities.outside:
        room = hardware.ranks_on_one_node(cpus)
        why = f"{trainer.capabilities.program} trains on one machine, where there is room for"
        limits.append((room, f"{why} {count_ranks(room, hardware.device)}{each}"))
        if any(uuid.startswith("MIG-") for uuid in hardware.gpu_uuids):
            limits.append((1, f"{trainer.capabilities.program} cannot join MIG instances, so there is room for 1"))
    most, why = min(filter(None, [*limits, trainer.rank_limit(hardware.device)]), key=lambda limit: limit[0])

    def beyond(count: int) -> str:
        return f"{why}, not for {count}"

    if baseline.gpus > most:
        short_of_cores = hardware.ranks(cpus) < baseline.gpus <= hardware.ranks(1)
        keys = ["cpus_per_gpu"] if short_of_cores else ["recipe", "gpus"]
        remedy = f"Lower {'.'.join(keys)}, or use a larger machine"
        raise inputs.file.error(keys, f"the baseline cannot run: {beyond(baseline.gpus)}", remedy)
    usual = most if hardware.device == "cuda" else min(most, _MOST_DEFAULT_CPU_RANKS)
    counts = sweep.search.gpus or spaces.default_gpus(baseline, usual)
    fitting = [count for count in counts if count <= most]
    if not fitting:
        raise inputs.file.error(["search", "gpus"], beyond(counts[0]), f"Search counts up to {most}")
    if len(fitting) < len(counts):
        return fitting, f"{beyond(counts[len(fitting)])} or more"
    leaves_gpus_idle = hardware.device == "cuda" and not sweep.search.gpus and most < hardware.ranks_on_one_node(cpus)
    return fitting, f"{beyond(most + 1)} or more" if leaves_gpus_idle else None


def _layouts(inputs: Inputs, baseline: Layout, gpus: list[int], images: int, recipe_only: bool) -> tuple[Layout, ...]:
    search = inputs.sweep.search
    batches = search.global_batch or spaces.default_batches(baseline, gpus, images, doubled=not recipe_only)
    subdivisions = search.subdivisions or spaces.default_subdivisions(baseline)
    layouts = spaces.valid_layouts(gpus, batches, subdivisions)
    if not layouts:
        cause = f"no global_batch in {list(batches)} is a multiple of gpus {gpus} × subdivisions {list(subdivisions)}"
        raise inputs.file.error(["search"], cause, "Add one that is; a batch is never rounded")
    return layouts
