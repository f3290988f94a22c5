"""Checks what `plan --gpus` predicts from one GPU against real runs on several.

    python -m benchmarks.scaling SWEEP --bandwidth 25GB/s [--gpus 2 4 8] [--json]

It profiles one GPU and makes every prediction. Only then does it time the counts that this machine has room for.
Without GPUs the ranks are CPU processes, which says nothing about GPUs.
"""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

from search._cli.main import _bandwidth
from search._core.errors import SweepError
from search._core.formatting import layout_of, outcome_of, rounded
from search._core.hardware import Hardware, count_ranks
from search._core.signals import raise_on_signals
from search._core.trial import Lost, Timing
from search._driver.dry_run.evaluation_time import evaluation_s, scoring_s
from search._driver.dry_run.what_if import imagined, profiled_for
from search._driver.profiling import CONDITIONS, profile_layouts
from search._driver.resources import find_resources, start_profiler
from search._plan.build import make_plan
from search._plan.fitting import fitted, require_a_profile
from search._plan.inputs import Inputs, read_inputs
from search._plan.plan import Plan
from search._report.terminal import format_table
from trainers._api.messages import Layout, Scope
from trainers._io.errors import InputError, bad_input

if TYPE_CHECKING:
    from search._ray.profiling import Profiler

Row = dict[str, Any]


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def one_gpu_plan(inputs: Inputs, hardware: Hardware, counts: Sequence[int]) -> Plan:
    """Returns the plan for one GPU, which has as many cores as each will have in the largest run."""
    room = hardware.ranks(inputs.sweep.cpus_per_gpu or 1)
    if min(counts) > room:
        cause = f"there is room for only {count_ranks(room, hardware.device)}, so nothing could be checked"
        raise bad_input("--gpus", None, cause, "Name fewer, or lower cpus_per_gpu")
    cpus = inputs.sweep.cpus_per_gpu or hardware.even_share(max(count for count in counts if count <= room))
    return make_plan(replace(inputs, sweep=inputs.sweep.model_copy(update={"cpus_per_gpu": cpus})), hardware)


def predictions(plan: Plan, gpus: int) -> Iterator[Row]:
    """Predicts the recipe's batch on each GPU, that batch split among them, and the layout that `plan` puts first."""
    batch, passes = plan.baseline.layout.global_batch, plan.baseline.layout.subdivisions
    layouts = [Layout(gpus, gpus * batch, passes)]
    layouts += [x for x in sorted(plan.layouts) if (x.gpus, x.global_batch) == (gpus, batch) and gpus > 1][:1]
    layouts += [x for x in plan.shortlist() if x.gpus == gpus > 1][:1]
    for layout in filter(plan.perf_model.fits, dict.fromkeys(layouts)):
        yield vars(layout) | {
            "predicted_images_per_s": plan.perf_model.images_per_s(layout),
            "predicted_detection_s": evaluation_s(plan, gpus) - scoring_s(plan),
        }


def compared(row: Row, timing: Timing | Lost | None) -> Row:
    """Adds the measurements to a row of `predictions`. `timing` is None if the machine has too few GPUs."""
    row = row | dict.fromkeys(("images_per_s", "images_per_s_range", "error", "profiled_detection_s", "reason"))
    if timing is None:
        return row | {"status": "no room"}
    if isinstance(timing, Lost):
        return row | {"status": timing.status, "reason": timing.reason}
    started, profiled, _ = timing
    speed = median(profiled.images_per_s)
    return row | {
        "status": "finished",
        "images_per_s": speed,
        "images_per_s_range": [min(profiled.images_per_s), max(profiled.images_per_s)],
        "error": row["predicted_images_per_s"] / speed - 1,
        "profiled_detection_s": profiled.predicted_eval_s,
        "busy_neighbour": profiled.busy_neighbour,
        "fallbacks": list(started.fallbacks),
        **{key: getattr(started, key) for key in CONDITIONS},
    }


def check(plan: Plan, profiler: "Profiler", counts: Sequence[int], bytes_per_s: float, scope: Scope) -> dict[str, Any]:
    for perf_model in profile_layouts(plan, profiler, _note, everywhere=True):
        plan = replace(plan, perf_model=perf_model)
    require_a_profile(plan)
    plan = fitted(plan, 0)
    plans = {1: plan} | {gpus: profiled_for(plan, gpus, bytes_per_s, profiler, _note) for gpus in counts}
    rows = []
    for row in [row for gpus, each in plans.items() for row in predictions(each, gpus)]:
        layout, timing = Layout(row["gpus"], row["global_batch"], row["subdivisions"]), None
        if layout.gpus <= plan.capacity:
            _note(f"timing        {layout_of(layout, plan.hardware.device)}")
            timing = profiler.profile(plans[layout.gpus].spec_for(layout, 0.0, plan.sweep.seed), scope)
        rows.append(compared(row, timing))
    return {
        "device": plan.hardware.device,
        "cpus_per_rank": plan.cpus_per_gpu,
        "bandwidth_bytes_per_s": bytes_per_s,
        "disturbed_profiles": any(p.busy_neighbour for each in plans.values() for p in each.perf_model.profiles),
        "layouts": rows,
    }


def as_text(document: dict[str, Any]) -> str:
    device, rows = document["device"], document["layouts"]
    upper, lower = ("", "GPUs") if device == "cuda" else ("CPU", "ranks")
    table = [
        [upper, "global", "", "images/s", "", "", "", "measured", "detection s", ""],
        [lower, "batch", "subdiv", "predicted", "measured", "range", "error", "speed-up", "predicted", "profiled"],
    ]
    one = next((row["images_per_s"] for row in rows if row["gpus"] == 1), None)
    for row in rows:
        cells = [str(row[key]) for key in ("gpus", "global_batch", "subdivisions")]
        cells.append(rounded(row["predicted_images_per_s"]))
        if speed := row["images_per_s"]:
            cells += [rounded(speed), "–".join(map(rounded, row["images_per_s_range"])), f"{row['error']:+.1%}"]
            cells.append(f"{speed / one:.2f}×" if one else "-")
        else:
            cells += [outcome_of(row["status"]), "-", "-", "-"]
        seconds = (row[f"{kind}_detection_s"] for kind in ("predicted", "profiled"))
        table.append(cells + [f"{each:.3g}" if each else "-" for each in seconds])
    timed = [row for row in rows if row["images_per_s"]]
    conditions = dict.fromkeys(", ".join(f"{key} {row[key]}" for key in CONDITIONS) for row in timed)
    lines = [
        format_table(table),
        f"Predicted from {count_ranks(1, device)} at {document['bandwidth_bytes_per_s'] / 1e9:g} GB/s. "
        f"Cores per rank: {document['cpus_per_rank']}. A positive error means that the prediction was too fast.",
        f"The error on {count_ranks(1, device)} is that between two timings of one layout.",
        *(f"Measured with {each}." for each in conditions),
        *dict.fromkeys(fallback for row in timed for fallback in row["fallbacks"]),
        *(f"{count_ranks(row['gpus'], device)}: {row['reason']}" for row in rows if row["reason"]),
    ]
    if document["disturbed_profiles"] or any(row["busy_neighbour"] for row in timed):
        lines.append("Something else was busy on the machine, so these errors are not the model's alone. Run it again.")
    return "\n".join(lines)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sweep", type=Path)
    parser.add_argument("--bandwidth", type=_bandwidth, required=True, help="as for plan, such as 25GB/s")
    parser.add_argument("--gpus", type=int, nargs="+", default=[2, 4, 8], help="the counts to predict and time")
    parser.add_argument("--address", help="a Ray cluster, as for plan")
    parser.add_argument("--brief", action="store_true", help="time three short windows, and not five of a second")
    parser.add_argument("--json", action="store_true")
    given = parser.parse_args(argv)
    if (counts := sorted(set(given.gpus)))[0] < 2:
        parser.error("--gpus takes counts from 2 up. One is always timed")
    try:
        inputs = read_inputs(given.sweep, ["recipe.gpus=1", "search.gpus=1"], require_scorable=False)
        if not inputs.trainer.gradient_bytes:
            raise inputs.file.error(["trainer"], "only the native trainer's scaling is predicted", "Set it to native")
        with ExitStack() as stack:
            resources = find_resources(stack, inputs, None, given.address, None, None, _note)
            plan = one_gpu_plan(inputs, resources.hardware, counts)
            for gpus in counts:
                imagined(plan, gpus, given.bandwidth)  # This raises if no layout suits that many GPUs.
            raise_on_signals()
            profiler = start_profiler(stack, resources, plan)
            document = check(plan, profiler, counts, given.bandwidth, "memory" if given.brief else "ceiling")
    except (InputError, SweepError) as error:
        _note(f"error: {error}")
        return 2 if isinstance(error, InputError) else 1
    print(json.dumps(document, indent=2) if given.json else as_text(document))
    return int(any(row["status"] == "failed" for row in document["layouts"]))


if __name__ == "__main__":
    sys.exit(main())
