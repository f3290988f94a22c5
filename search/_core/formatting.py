"""Formats numbers and trials, so that they read the same in the terminal and in the report."""

from collections.abc import Callable, Sequence

from search._core.hardware import count_ranks
from search._core.setting_names import changes_of
from search._core.trial import Trial
from trainers._api.messages import Device, Layout

_MOST_NAMES = 5
_LONGEST_LINE = 300


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or f'{noun}s'}"


def rounded(value: float | None) -> str:
    return "-" if value is None else f"{value:,.{0 if value >= 100 else 1}f}"


def in_trainings(count: float) -> str:
    number = f"{count:,.0f}" if count >= 10 else f"{count:.2g}"
    return f"{number} training{'s' * (number != '1')}"


def duration(seconds: float) -> str:
    if seconds < 600:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def rough_duration(seconds: float) -> str:
    """Formats a predicted duration, rounded so that it does not suggest a false precision."""
    if seconds < 87.5:
        return f"{max(5, 5 * round(seconds / 5))} s"
    if seconds < 5400:
        return f"{max(2, round(seconds / 60))} min"
    return f"{seconds / 3600:.1f} h" if seconds < 48 * 3600 else f"{seconds / 86400:.1f} days"


COSTS: dict[str, Callable[[float], str]] = {
    "time": duration,
    "gpu_hours": lambda hours: duration(3600 * hours),
    "energy": lambda joules: f"{rounded(joules / 3600)} Wh",
    "cost": lambda cost: f"{cost:,.2f}",
}
"""Maps each cost that `goal.optimize` can name to the function that formats it."""


def cost_of(optimize: str, device: Device) -> tuple[str, str]:
    """Returns the key in `COSTS` for a goal, and the name under which that cost is shown."""
    key = "time" if optimize == "map" else optimize
    return key, {"gpu_hours": "GPU time" if device == "cuda" else "total worker time"}.get(key, key)


def layout_of(layout: Layout, device: Device) -> str:
    return f"{count_ranks(layout.gpus, device)}, global batch {layout.global_batch}, subdivisions {layout.subdivisions}"


def configuration(trial: Trial) -> str:
    rerun = f"{trial.rerun_of} on seed {trial.seed}: " if trial.rerun_of else ""
    return f"{rerun}{layout_of(trial.layout, trial.device)}, {rate_and_changes(trial)}"


def ultralytics_terms(trial: Trial) -> dict[str, str]:
    """Returns the trial's settings as Ultralytics' arguments, or nothing unless it has trained one of its models."""
    keys = ("batch", "nbs", "lr0", "epochs") if "nbs" in trial.arguments else ()
    return {key: f"{float(trial.arguments[key]):.6g}" for key in keys if key in trial.arguments}


def rate_and_changes(trial: Trial) -> str:
    return ", ".join([f"rate {trial.learning_rate:.3g}", *changes_of(trial)])


def outcome(trial: Trial) -> str:
    return outcome_of(trial.status)


def outcome_of(status: str) -> str:
    return {"oom": "out of memory", "failed": "crashed"}.get(status, status)


def last_line(reason: str | None) -> str | None:
    """Returns the last line of a failure's reason, which for a traceback is the error itself."""
    lines = (reason or "").strip().splitlines()
    return lines[-1][:_LONGEST_LINE] if lines else None


def some_of(names: Sequence[str]) -> str:
    """Joins the first few names, and says how many more there are."""
    if len(names) <= _MOST_NAMES + 1:
        return ", ".join(names)
    return f"{', '.join(names[:_MOST_NAMES])} and {len(names) - _MOST_NAMES:,} more"
