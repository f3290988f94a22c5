"""`yolosweep profile` measures the speed and peak memory of every layout of a sweep."""

import json
import math
import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from search._core.errors import SweepError
from search._core.formatting import counted, outcome_of, rounded
from search._core.signals import raise_on_signals
from search._core.trial import Lost, Timing
from search._driver.profiling import CONDITIONS, measurements_of
from search._driver.resources import plan_for_profiling, start_profiler
from search._plan.inputs import read_inputs
from search._plan.plan import Plan
from search._report import terminal
from trainers._api.messages import Layout, TrialSpec

_MEASURES = ("images_per_s", "network_only_images_per_s", "peak_memory_mib")
_CONDITIONS = (*CONDITIONS, "card_cache_mib")


def main(
    sweep_file: Path, as_json: bool, address: str | None, wait_for_gpus: int | None, wait_for_cpus: int | None
) -> None:
    raise_on_signals()
    inputs = read_inputs(sweep_file, require_scorable=False)
    note = partial(print, file=sys.stderr, flush=True)
    with ExitStack() as stack:
        plan, resources = plan_for_profiling(stack, inputs, address, wait_for_gpus, wait_for_cpus, note)
        specs = _specs(plan)
        compiling = ", each new micro-batch after compiling for it" * (specs[0].execution == "compiled")
        note(f"Timing {counted(len(specs), 'layout')} in turn{compiling}")
        profiler = start_profiler(stack, resources, plan)
        rows: list[dict[str, Any]] = []
        for spec in specs:
            row = _row(spec.layout, profiler.profile(spec, "ceiling"))
            for fallback in row["fallbacks"]:
                if not any(fallback in earlier["fallbacks"] for earlier in rows):
                    terminal.warn(fallback)
            rows.append(row)
            note(f"{len(rows)} of {len(specs)} done")
    if as_json:
        print(json.dumps({"device": plan.hardware.device, "layouts": rows}, indent=2))
    else:
        terminal.say(_table(plan, rows))
    if failed := [row["reason"] for row in rows if row["status"] == "failed"]:
        raise SweepError(f"{counted(len(failed), 'layout')} crashed, the first with:\n{failed[0]}")


def _specs(plan: Plan) -> list[TrialSpec]:
    """Returns a spec for each layout. With `execution: auto`, they use the mode that a long training would use."""
    if plan.sweep.execution == "auto" and plan.hardware.device == "cuda":
        plan = replace(plan, execution=plan.trainer.execution(plan.layouts, 1, math.inf))
    return [plan.spec_for(layout, 0.0, plan.sweep.seed) for layout in sorted(plan.layouts)]


def _row(layout: Layout, outcome: Timing | Lost) -> dict[str, Any]:
    row: dict[str, Any] = vars(layout) | {
        "micro_batch": layout.micro_batch,
        "status": "finished",
        "reason": None,
        "fallbacks": [],
        "busy_neighbour": False,
    }
    row |= dict.fromkeys((*_MEASURES, "images_per_s_range", *_CONDITIONS))
    if isinstance(outcome, Lost):
        return row | {"status": outcome.status, "reason": outcome.reason, "busy_neighbour": outcome.busy_neighbour}
    started, profiled, _ = outcome
    return row | {
        "fallbacks": list(started.fallbacks),
        **measurements_of(outcome),
        "images_per_s_range": [min(profiled.images_per_s), max(profiled.images_per_s)],
        "network_only_images_per_s": median(alone) if (alone := profiled.network_only_images_per_s) else None,
        **{key: getattr(started, key) for key in _CONDITIONS},
    }


def _table(plan: Plan, rows: list[dict[str, Any]]) -> str:
    on_gpus = plan.hardware.device == "cuda"
    lines = [
        ["" if on_gpus else "CPU", "global", "", "micro", "images", "network", "share of", "peak", ""],
        ["GPUs" if on_gpus else "ranks", "batch", "subdiv", "batch", "/s", "only /s", "that", "MiB", "execution"],
    ]
    for row in rows:
        speed, ceiling, memory = (row[key] for key in _MEASURES)
        layout = [str(row[key]) for key in ("gpus", "global_batch", "subdivisions", "micro_batch")]
        execution = row["execution"] or outcome_of(row["status"])
        share = f"{speed / ceiling:.0%}" if speed and ceiling else "-"
        lines.append([*layout, rounded(speed), rounded(ceiling), share, rounded(memory), execution])
    notes = []
    if timed := [row for row in rows if row["execution"]]:
        precision = f", in {timed[0]['precision']}" * plan.trainer.capabilities.has_model
        notes.append(f"Measured on {timed[0]['device_name']}{precision}.")
        if shared := sum(row["busy_neighbour"] for row in timed):
            notes.append(f"Something else was busy on the machine during {counted(shared, 'profile')}: time it again.")
        if cache := max(row["card_cache_mib"] or 0 for row in timed):
            notes.append(
                f"Images took up to {rounded(cache)} MiB more on each GPU, which is freed if a layout needs it."
            )
        if on_gpus and any(row["execution"] != "compiled" and row["network_only_images_per_s"] for row in timed):
            notes.append("The network alone ran by the same execution. With execution: compiled, both may be faster.")
        if on_gpus and plan.execution != timed[0]["execution"] and not timed[0]["fallbacks"]:
            notes.append(f"The sweep's trials will use execution: {plan.execution}, unless the file sets that key.")
    return "\n".join([terminal.format_table(lines), *notes])
