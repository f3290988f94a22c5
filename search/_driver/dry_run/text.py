"""Formats the forecast of `yolosweep plan` for the terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

from search._core.formatting import COSTS, counted, duration, in_trainings, outcome_of, rough_duration, rounded
from search._core.hardware import count_ranks
from search._report.terminal import format_table

_FATES = {"too_large": "too large", "cannot_win": "cannot win"}


def as_text(document: Mapping[str, Any]) -> str:
    device, sweep = document["device"], document["sweep"]
    rows = _head(device, ["", ""], ["speed is", "fate"])
    rows += [[*_cells(row), row["source"], _FATES.get(row["fate"], row["fate"])] for row in document["layouts"]]
    costs = [rough_duration(sweep["predicted_time_s"])]
    costs += (
        [f"{rough_duration(3600 * sweep['predicted_gpu_hours'])} of GPU time"] if sweep["predicted_gpu_hours"] else []
    )
    costs += [f"a price of {COSTS['cost'](sweep['predicted_cost'])}"] if sweep["predicted_cost"] else []
    costs += [f"as much as {in_trainings(count)} of the baseline"] if (count := sweep["predicted_trainings"]) else []
    limits = f"{counted(sweep['most_trials'], 'trial')} beside the reruns"
    limits += f", within a budget of {in_trainings(most)}" if (most := sweep["most_trainings"]) else ""
    lines = [
        format_table(rows),
        f"The time is that of the recipe's {document['recipe_images']:,} images, with the evaluations that were timed.",
        "",
        f"About {counted(sweep['trials'], 'trial')} and {counted(sweep['reruns'], 'rerun')} of "
        f"{document['trial_images']:,} images would take a predicted {', '.join(costs)}.",
        "That is if no two run side by side, and none is stopped early.",
        *[f"The scores decide the real count, so it may cost more. It runs at most {limits}."] * bool(sweep["trials"]),
        *document["caveats"],
    ]
    if document["what_if"]:
        lines += _what_if(document["what_if"], device)
    return "\n".join(lines)


def _head(device: str, upper: list[str], lower: list[str]) -> list[list[str]]:
    on_gpus = device == "cuda"
    return [
        ["" if on_gpus else "CPU", "global", "", "images", "peak", "predicted", *upper],
        ["GPUs" if on_gpus else "ranks", "batch", "subdiv", "/s", "MiB", "time", *lower],
    ]


def _cells(row: Mapping[str, Any]) -> list[str]:
    time = duration(row["predicted_time_s"]) if row["predicted_time_s"] else "-"
    layout = [str(row[key]) for key in ("gpus", "global_batch", "subdivisions")]
    return [*layout, rounded(row["images_per_s"]), rounded(row["peak_memory_mib"]), time]


def _what_if(answer: Mapping[str, Any], device: Any) -> Iterator[str]:
    trials, ranks = answer["emulated_trials"], count_ranks(answer["gpus"], device)
    yield f"\nPredicted for {ranks} at {answer['bandwidth_bytes_per_s'] / 1e9:g} GB/s, if loading keeps up:"
    rows = _head(device, ["predicted"], ["speed-up"])
    yield format_table(rows + [[*_cells(row), _times(row["predicted_speedup"])] for row in answer["layouts"]])
    if trials is None:
        yield "Whether these keep the recipe's mAP is not known. Add --emulate to train them here, by accumulation."
        return
    rows = [
        ["", "" if device == "cuda" else "CPU", "global", "", "", "", "", "emulated", "predicted"],
        ["trial", "GPUs" if device == "cuda" else "ranks", "batch", "subdiv", "optimizer", "length", "rate"],
    ]
    rows[1] += ["mAP@0.5", "speed-up"]
    yield f"\n{format_table(rows + list(map(_emulated_cells, trials)))}"
    best, portable = (
        next((t for t in trials if t["id"] == answer[f"emulated_{key}"]), None) for key in ("best", "portable")
    )
    if best is None:
        yield "No emulated trial learned enough to compare."
        return
    sooner = f" Without evaluations, it is predicted to train {_times(best['predicted_training_speedup'])} as fast."
    named = f"The emulated best is {best['id']}, on {count_ranks(best['gpus'], device)}."
    yield named + sooner * (best["role"] != "baseline")
    if portable and portable is not best:
        yield f"It needs the native trainer. The best that Darknet could repeat is {portable['id']}."
    yield "Each trial ran once, and only a sweep on such a machine can make one a winner."


def _emulated_cells(trial: Mapping[str, Any]) -> list[str]:
    score = f"{trial['emulated_map50']:.3f}" if trial["status"] == "finished" else outcome_of(trial["status"])
    named = [str(trial[key]) for key in ("id", "gpus", "global_batch", "subdivisions", "optimizer")]
    return [
        *named,
        f"×{trial['length_factor']:.3g}",
        f"{trial['learning_rate']:.3g}",
        score,
        _times(trial["predicted_speedup"]),
    ]


def _times(speedup: float | None) -> str:
    return f"{speedup:.2f}×" if speedup else "-"
