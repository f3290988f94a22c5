"""Records the learning curves and timings that `benchmarks.search` replays. It needs one GPU to itself.

python -m benchmarks.search.record CFG DATA FOLDER --seconds 550
python -m benchmarks.search FOLDER

Repeat the first command until it says that the replay can run. It goes on where it stopped, and any further time makes
the truth more exact. A recording can be widened later by --batches or --full.
"""

import argparse
import math
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import median, median_low

from benchmarks.large_batch.bench import Bench, bench_of
from benchmarks.large_batch.table import Row
from benchmarks.search import grid
from benchmarks.search.planning import plan_of
from benchmarks.search.recording import Point, Recording, Share, Task, final_map50
from benchmarks.search.world import Incomplete, World
from search._core.config import Goal
from search._core.trial import MEMORY_SHARE
from search._plan.plan import Plan
from search._policy.space import Candidate
from trainers._api.messages import EXECUTIONS, Diverged, Evaluated, Layout, Profiled, Progress, Started, TrialSpec
from trainers._api.settings import Settings
from trainers._io.errors import OutOfMemory

_CFG = "network.cfg"
_MAY_CHANGE = ("points", "max_map_drop")


def spec_of(bench: Bench, plan: Plan, point: Point, seed: int) -> TrialSpec:
    """Returns the search's own trial for this point, on one device."""
    role = "baseline" if point == Point.of(plan.controls[0][1]) else "search"
    trial = plan.trial("t000", role, Candidate(bench.layout(point.global_batch), point.lr_factor, point.settings))
    return _local(bench, plan.spec(replace(trial, seed=seed)))


def _local(bench: Bench, spec: TrialSpec) -> TrialSpec:
    """Takes this machine's cores and execution, and saves neither checkpoints nor weights."""
    return replace(spec, execution=bench.execution, cpus=bench.cpus, checkpoint_s=math.inf, snapshots=False)


def curve(bench: Bench, spec: TrialSpec, deadline: float) -> Row | None:
    """Returns the run's measurements, or None if it was still training at `deadline`, by `time.monotonic`."""
    row: Row = {"diverged": False}
    evaluations: list[Evaluated] = []
    with closing(bench.trainer.train(spec, bench.context)) as reports:
        for report in reports:
            match report:
                case Started():
                    row |= {"device_name": report.device_name, "execution": report.execution}
                case Progress():
                    row["images_seen"] = report.images_seen
                    if report.images_seen < spec.schedule.images and time.monotonic() > deadline:
                        return None
                case Diverged():
                    row["diverged"] = True
                case Evaluated():
                    evaluations.append(report)
                    if report.images_seen >= spec.schedule.images:
                        break
    return row | {
        "map50": [[each.images_seen, round(each.score.map50, 5)] for each in evaluations],
        "gradient_noise": [list(vars(each.gradient_noise).values()) for each in evaluations if each.gradient_noise],
        "eval_s": median_low(each.eval_s for each in evaluations) if evaluations else None,
    }


def timing(bench: Bench, plan: Plan, share: Share) -> Row:
    """Profiles one GPU's share in the search's execution mode. If it does not fit in memory, it has no speed."""
    layout, settings = Layout(1, share.global_batch, share.subdivisions), Settings(optimizer=share.optimizer)
    spec = _local(bench, plan.spec_for(layout, 0, 0, settings))
    spec = replace(spec, execution=min(bench.execution, plan.execution, key=EXECUTIONS.index))
    try:
        # Only a process's first start with a layout selects kernels, and the replay charges no search for that.
        with closing(bench.trainer.profile(spec, bench.context, "memory")) as reports:
            next(report for report in reports if isinstance(report, Started))
        began = time.perf_counter()
        with closing(bench.trainer.profile(spec, bench.context, "memory")) as reports:
            started = next(report for report in reports if isinstance(report, Started))
            start_up_s = time.perf_counter() - began
            profiled = next(report for report in reports if isinstance(report, Profiled))
    except OutOfMemory:
        return {"images_per_s": None}
    if profiled.busy_neighbour and started.card_memory_mib:
        raise SystemExit("Another process is using the GPU or the cores, so timings would be wrong. End it, and repeat")
    fits = (profiled.peak_memory_mib or 0) <= MEMORY_SHARE * (started.card_memory_mib or math.inf)
    return {
        "device_name": started.device_name,
        "execution": started.execution,
        "images_per_s": median(profiled.images_per_s) if fits else None,
        "peak_memory_mib": profiled.peak_memory_mib,
        "card_memory_mib": started.card_memory_mib,
        "start_up_s": start_up_s,
    }


def opened(bench: Bench, given: argparse.Namespace) -> Recording:
    """Returns the recording in the given folder, which is begun if need be. Its grid only ever grows."""
    folder, trainer = given.folder, bench.trainer
    task = Task(
        cfg=_CFG,
        data=given.data.name,
        classes=len(trainer.dataset.classes),
        evaluations=trainer.evaluations,
        micro_batch=bench.micro_batch,
        max_map_drop=given.max_map_drop,
    )
    earlier = Task.read(folder) if (folder / "task.json").exists() else None
    if earlier:
        changed = [key for key, value in vars(task).items() if key not in _MAY_CHANGE and value != vars(earlier)[key]]
        changed += ["cfg"] * ((folder / earlier.cfg).read_bytes() != given.cfg.read_bytes())
        if changed:
            raise SystemExit(f"{folder} was recorded with another {changed[0]}. Use the same, or name another folder")
    space = plan_of(replace(task, cfg=str(given.cfg.resolve())), folder).space
    known = earlier.points if earlier else ()
    usual = {point.global_batch for point in known} or grid.default_batches(space)
    batches = sorted({space.recipe_batch, *(given.batches or usual)})
    if odd := [batch for batch in batches if batch < 1 or batch % min(batch, bench.micro_batch)]:
        raise SystemExit(f"The batch {odd[0]} is not a positive multiple of --micro-batch {bench.micro_batch}")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / _CFG).write_bytes(given.cfg.read_bytes())
    replace(task, points=tuple(dict.fromkeys([*known, *grid.points_of(space, batches, full=given.full)]))).write(folder)
    return Recording(folder)


def record(bench: Bench, recording: Recording, deadline: float) -> str:
    """Measures what the recording lacks until `deadline`, the most needed first, and returns what is left to do."""
    plan, points, curves = plan_of(recording.task, recording.folder), recording.task.points, recording.curves
    for share in grid.shares_of(plan):
        if share not in recording.timings:
            if time.monotonic() > deadline:
                return "Timings are missing. Repeat the command to go on."
            recording.add_timing(share, timing(bench, plan, share))
    while runs := grid.needed_runs(plan, points, curves) or grid.spare_runs(plan, points, curves):
        point, seed = runs[0]
        if time.monotonic() > deadline or not (row := curve(bench, spec_of(bench, plan, point, seed), deadline)):
            break
        recording.add_curve(point, seed, row)
        print(f"{point.row}, seed {seed}: mAP@0.5 {final_map50(row):.3f}", flush=True)
    if grid.needed_runs(plan, points, curves):
        try:
            World(recording.folder)  # It does without the truth of points that cost too much to win.
        except Incomplete as error:
            return f"At least {error.lacking} runs are missing. Repeat the command to go on."
    spare = f", though {len(runs)} more runs would make its truth more exact" * bool(runs)
    return f"The replay can run{spare}: python -m benchmarks.search {recording.folder}"


def main(arguments: Sequence[str] | None = None) -> None:
    began = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cfg", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after this long")
    parser.add_argument("--batches", type=int, nargs="+", help="default: the search's, without twice the recipe's")
    parser.add_argument("--full", action="store_true", help="record every length at both rates with both optimizers")
    parser.add_argument("--max-map-drop", type=float, default=Goal().max_map_drop)
    parser.add_argument("--micro-batch", type=int, default=64, help="of the curves, which then compile only once")
    parser.add_argument("--execution", choices=EXECUTIONS, default="compiled", help="of the curves")
    given = parser.parse_args(arguments)
    with bench_of(given.cfg, given.data, None, given.micro_batch, given.execution) as bench:
        print(record(bench, opened(bench, given), began + given.seconds))


if __name__ == "__main__":
    main()
