"""`import-log`, on logs of our own making. test_real_darknet.py reads one that Darknet wrote."""

import gzip
import json
import math
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from statistics import mean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from search._cli.main import main
from tests.search.darknet_logs import STYLES, Training
from trainers._darknet.log import parse_log, read_log
from trainers._darknet.log_import.curves import past_run
from trainers._io.errors import InputError
from trainers._io.files import split_lines

# These logs are as each fork prints them, on four GPUs with batch=64.
ALEXEYAB = """\
Loaded: 0.250000 seconds - performance bottleneck on CPU or Disk HDD/SSD
Syncing... Done!

 (next mAP calculation at 1204 iterations) \x1b[H\x1b[J1200/6000: loss=2.0 hours left=1.5\x07
 1200: 2.000000, 3.000000 avg loss, 0.010440 rate, 1.000000 seconds, 307200 images, 1.500000 hours left
Loaded: 0.000068 seconds
 1204: 1.000000, 2.800000 avg loss, 0.010440 rate, 1.000000 seconds, 308224 images, 1.500000 hours left
 mean average precision (mAP@0.50) = 0.612000, or 61.20 %
 mean_average_precision (mAP@0.50) = 0.612000
"""
HANK = """\
1200: loss=2.000, avg loss=3.000, last=none, best=none, mAP=1204, rate=0.01044000, load 256=35.2 milliseconds, \
train=1.2 seconds, 307200 images, time remaining=1.6 hours
1204: loss=1.000, avg loss=2.800, last=none, best=none, next=1204, rate=0.01044000, load 256=99.0 microseconds, \
train=1.0 second, 308224 images, time remaining=unknown
-> mean average precision (mAP@0.50)=61.20%
"""


def imported(text, **flags):
    return past_run(parse_log(split_lines(text), Path("train.log")), **flags)


def curve(run, key):
    return {moment.images_seen: moment.values[key] for moment in run.moments if key in moment.values}


def grep(text, every=1):
    return "".join([line for line in split_lines(text) if "avg loss" in line][every - 1 :: every])


@pytest.mark.parametrize("text", [ALEXEYAB, HANK], ids=["alexeyab", "hank"])
def test_the_step_is_the_true_count_of_images_and_not_the_printed_one(text):
    run = imported(text)
    assert (run.gpus, run.global_batch, run.device) == (4, 256, "cuda")
    assert ["begins at 76,544 images" in warning for warning in run.warnings] == [True]
    assert curve(run, "loss") == {76800: 2, 77056: 1}
    assert curve(run, "learning_rate") == {76800: 0.01044, 77056: 0.01044}
    assert curve(run, "map50") == {77056: pytest.approx(0.612)}
    assert run.latest("train_s") is run.latest("images_per_s") is None


TRAININGS = st.builds(
    Training,
    style=st.sampled_from(STYLES),
    gpus=st.integers(1, 8),
    batch=st.integers(1, 64).map(lambda half: 2 * half),
    start=st.sampled_from([0, 1000, 1001]),
    rounds=st.integers(5, 30),
    train_s=st.integers(1, 800).map(lambda ms: ms / 1000),
    wait_s=st.integers(0, 100).map(lambda ms: ms / 1000),
    maps=st.dictionaries(st.integers(1, 5), st.integers(0, 10000).map(lambda points: points / 10000), max_size=2),
    finished=st.booleans(),
    seed=st.integers(0, 999),
)


@given(TRAININGS)
def test_a_log_reads_back_as_the_training_that_printed_it(training):
    run, size = imported(training.text), training.gpus * training.batch
    seen = [training.start * training.batch + row * size for row in range(1, training.rounds + 1)]
    seconds = training.train_s + training.wait_s
    assert (run.fork, run.gpus, run.global_batch) == (training.style.removesuffix("-v3"), training.gpus, size)
    assert (run.status, run.learning_rate) == ("finished" if training.finished else "interrupted", 0.00261)
    assert curve(run, "loss") == dict(zip(seen, training.losses, strict=True))
    assert curve(run, "map50") == pytest.approx({seen[row - 1]: value for row, value in training.maps.items()})
    assert curve(run, "images_per_s") == pytest.approx(dict.fromkeys(seen[3:], size / seconds))
    assert run.latest("data_wait_share") == pytest.approx(training.wait_s / seconds)
    assert run.latest("train_s") == (None if training.start else pytest.approx(training.rounds * seconds))
    assert ["begins at" in warning for warning in run.warnings] == [True] * bool(training.start)
    assert run.subdivisions == (2 if training.style == "alexeyab" else None)


@given(TRAININGS, st.integers(1, 4))
def test_a_filtered_log_gives_the_right_count_or_asks_for_it(training, every):
    text = grep(training.text, every)
    truth = curve(imported(training.text), "loss")
    try:
        runs = [imported(text)]
    except InputError as error:
        assert "Give the run's --gpus or --batch" in str(error)
        assert every > 1
        runs = []
    for run in [*runs, imported(text, gpus=training.gpus), imported(text, batch=training.batch)]:
        assert list(curve(run, "loss").items()) == list(truth.items())[every - 1 :: every]
        assert every == 1 or run.latest("train_s") is None


SCRAPS = st.sampled_from(["", "\n", "\r", "0", "-", "9" * 50, "nan", "inf", "e-99", "unknown", "\x1b[", "٣", ": "])


@given(TRAININGS, TRAININGS, st.data())
def test_a_damaged_log_raises_only_our_error(first, second, data):
    words = re.split(r"([0-9.]+)", first.text + second.text)
    for _ in range(data.draw(st.integers(1, 30))):
        words[data.draw(st.integers(0, len(words) - 1))] = data.draw(SCRAPS | st.integers(0, 9999).map(str))
    flags = {flag: data.draw(st.none() | st.integers(1, 8)) for flag in ("gpus", "batch") if data.draw(st.booleans())}
    with suppress(InputError):
        run = imported("".join(words), **flags)
        steps = [moment.images_seen for moment in run.moments]
        assert steps == sorted(set(steps))
        assert 0 < steps[0] <= steps[-1] < 2**63
        assert all(0 <= value <= 1 for value in curve(run, "map50").values())


RESAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "bom": lambda text: text.encode("utf-8-sig"),
    "latin-1": lambda text: b"caf\xe9\0\0\n" + text.encode(),
    "no-escapes": lambda text: re.sub(r"\x1b\[[0-9;]*[mHJ]", "", text).encode(),
    "timestamps": lambda text: text.replace("\n", "\n2025-01-02T03:04:05.678Z job 7: ").encode(),
    "decimal-comma": lambda text: re.sub(r"([0-9])\.([0-9])", r"\1,\2", text).encode(),
    "tabs": lambda text: text.replace(" ", "\t").encode(),
    "twice": lambda text: "".join(2 * line for line in split_lines(text)).encode(),
    "long-line": lambda text: text.replace("\n", "\n" + "." * (2**16 - 30)).encode(),
}


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("resave", RESAVED.values(), ids=RESAVED)
def test_how_a_log_was_saved_changes_nothing(tmp_path, style, resave):
    text = Training(style, gpus=2, rounds=5, maps={4: 0.5}).text
    (tmp_path / "train.log").write_bytes(resave(text))
    assert past_run(read_log(tmp_path / "train.log")) == imported(text)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("keep", [str, grep], ids=["whole", "filtered"])
def test_one_gpu_through_burn_in_and_then_four_is_one_curve(style, keep):
    first, second = Training(style, rounds=8), Training(style, gpus=4, start=8, rounds=5, train_s=0.7, seed=1)
    run = imported(keep(first.text + second.text))
    assert list(curve(run, "loss")) == [*range(64, 513, 64), *range(768, 1793, 256)]
    assert (run.gpus, run.global_batch) == (4, 256)
    assert run.latest("images_per_s") == pytest.approx(256 / (0.8 if keep is str or style == "hank" else 0.7))
    assert "the GPU count or the batch changes here" in run.warnings[0]
    assert ("may be too high" in run.warnings[-1]) == (keep is grep and style != "hank")


def test_the_rate_that_hank_prints_too_short_on_its_restart_is_not_taken():
    second = Training("hank", gpus=4, start=10).text.replace("Rate: 0.002610", "Rate: 0.01")
    assert imported(Training("hank").text + second).learning_rate == 0.00261
    assert imported(second).learning_rate is None


def test_a_resumed_run_replaces_what_came_after_its_checkpoint():
    crashed, resumed = Training(maps={3: 0.3, 9: 0.9}, finished=False), Training(start=6, rounds=6, seed=1)
    run = imported(crashed.text + resumed.text)
    assert list(curve(run, "loss").values()) == crashed.losses[:6] + resumed.losses
    assert (curve(run, "map50"), run.status, run.latest("train_s")) == ({192: 0.3}, "finished", pytest.approx(7.2))
    assert ["in place of 4 of the iterations above" in warning for warning in run.warnings] == [True]


def test_a_batch_that_varies_with_the_input_size_is_added_up():
    lines = split_lines(grep(Training(rounds=4).text))
    lines[2:] = [lines[2].replace(" 192 images", " 288 images"), lines[3].replace(" 256 images", " 384 images")]
    assert list(curve(imported("".join(lines)), "loss")) == [64, 128, 224, 320]


def test_a_count_of_images_beyond_32_bits_is_restored():
    crossing = Training(gpus=8, batch=512, start=2**19 - 40)
    assert " -2147" in crossing.text
    assert imported(crossing.text).latest("images_seen") == (2**19 + 40) * 512
    beyond = replace(crossing, start=2**19 + 40)
    with pytest.raises(InputError, match="Give the run's --gpus and --batch"):
        imported(beyond.text)
    for run in (imported(beyond.text, gpus=8, batch=512), imported(replace(beyond, style="hank").text)):
        assert run.latest("images_seen") == (2**19 + 120) * 512


def test_the_uneven_counter_of_old_releases_is_not_read_as_one_gpu():
    lines = split_lines(grep(Training(rounds=8).text))
    counters = [1, 2, 3, 16, 17, 18, 19, 32]
    text = "".join(
        re.sub(r"^ \d+(.*) loss(.*) \d+ images.*", rf"{counter}\1\2 {counter * 256} images", line)
        for counter, line in zip(counters, lines, strict=True)
    )
    with pytest.raises(InputError, match="too uneven"):
        imported(text)
    run = imported(text, gpus=4)
    assert (run.fork, run.latest("images_seen")) == ("original", 8 * 256)


@given(gpus=st.integers(2, 8), rounds=st.integers(5, 30))
def test_every_round_of_an_old_release_counts_though_its_counter_jumps(gpus, rounds):
    counter, text = 0, ""
    for line in split_lines(grep(Training(rounds=rounds).text))[:rounds]:
        counter += 1
        counter += 4 * (gpus - 1) * (counter % 4 == 0)
        printed = re.sub(r"^ \d+(.*) \d+ images.*", rf" {counter}\1 {counter * 64 * gpus} images", line)
        text += f"Loaded: 0.100000 seconds\n{printed}"
    run = imported(text, gpus=gpus)
    assert curve(run, "train_s") == pytest.approx({done * 64 * gpus: done * 0.6 for done in range(1, rounds + 1)})


def test_the_time_up_to_a_missing_line_does_not_pass_for_the_runs():
    lines = [line for line in split_lines(Training().text) if not line.startswith(" 6: ")]
    run = imported("".join(lines))
    assert (run.latest("train_s"), run.latest("images_seen")) == (None, 640)


def test_a_compressed_log_is_named(tmp_path):
    (tmp_path / "train.log.gz").write_bytes(gzip.compress(Training().text.encode()))
    with pytest.raises(InputError, match=r"train\.log\.gz: is a gzip archive"):
        read_log(tmp_path / "train.log.gz")


def test_a_long_log_is_averaged_down_and_keeps_every_evaluation():
    training = Training(rounds=3000, maps={1001: 0.4})
    run = imported(training.text)
    assert (len(run.moments), curve(run, "map50")) == (1001, {1001 * 64: 0.4})
    assert run.moments[1].values["loss"] == pytest.approx(mean(training.losses[3:6]))


def test_only_the_trainings_own_map_at_half_overlap_counts():
    text = Training(rounds=5).text
    score = " mean average precision (mAP@0.50) = 0.500000, or 50.00 % \n"
    assert imported(text + score).latest("map50") == 0.5
    other = imported(text + score.replace("@0.50", "@0.75"))
    assert (other.latest("map50"), len(other.warnings)) == (None, 1)
    later_command = "mini_batch = 1, batch = 2, time_steps = 1, train = 0 \n"
    assert imported(text + later_command + score).latest("map50") is None
    cut_by_stderr = " mean average precision (mAP@0.50) = 0.5v3 (iou loss\n"
    assert imported(text + cut_by_stderr + " mean_average_precision (mAP@0.50) = 0.567000\n").latest("map50") == 0.567
    assert curve(imported(grep(Training("hank", maps={4: 0.25}).text)), "map50") == {256: 0.25}


@pytest.mark.parametrize("style", STYLES)
def test_how_a_run_ended(style):
    diverged = imported(Training(style, gpus=2, nan_from=1).text)
    assert (diverged.status, diverged.gpus, diverged.latest("loss")) == ("diverged", 2, None)
    text = Training(style, finished=False).text
    assert imported(text + "CUDA Error Prev: out of memory\n").status == "oom"
    cut = imported(text[: text.rindex(" images, ") - 1])
    assert (cut.status, cut.latest("images_seen")) == ("interrupted", 9 * 64)
    assert "cut off or garbled" in cut.warnings[0]


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        (None, [], "train.log: cannot be read"),
        ("", [], "train.log: has no iteration"),
        ("CUDA Error: out of memory", [], "Raise subdivisions"),
        (grep(Training().text, 4), [], "train.log:1: the iterations from here are too few, too far apart"),
        (ALEXEYAB, ["--gpus", "2"], "train.log:5: shows a GPU count of 4, not --gpus 2"),
        (ALEXEYAB, ["--batch", "256"], "has 256 images per update, which --batch 256 does not give"),
        (grep(Training().text, 4), ["--gpus", "3"], "which --gpus 3 cannot share"),
        (grep(Training().text, 4), ["--batch", "128"], "which --batch 128 does not give"),
    ],
    ids=["absent", "empty", "oom", "thinned", "gpus", "batch", "indivisible", "too-large"],
)
def test_bad_input_exits_2_and_creates_no_store(tmp_path, monkeypatch, capsys, content, flags, message):
    monkeypatch.chdir(tmp_path)
    if content is not None:
        Path("train.log").write_text(content)
    assert main(["import-log", "train.log", *flags]) == 2
    assert message in capsys.readouterr().err
    assert not Path("mlruns").exists()


@pytest.mark.slow
def test_the_run_is_in_mlflow_whole_or_not_at_all(tmp_path, monkeypatch, capsys):
    from search._mlflow.experiment import MlflowClient

    monkeypatch.chdir(tmp_path)
    log = Path("=<b>4 gpus.log")
    training = Training(gpus=4, rounds=400, maps={100: 0.25, 200: 0.5}, nan_from=400)
    log.write_text(training.text)
    assert main(["import-log", str(log), "--json", "--experiment", "cells"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert (document["images_seen"], document["map50"], document["loss"]) == (400 * 256, 0.5, None)
    client = MlflowClient(document["mlflow"]["tracking_uri"])
    run = client.get_run(document["mlflow_run_id"])
    assert (run.info.run_name, client.get_experiment(run.info.experiment_id).name) == (log.name, "cells")
    assert (run.info.status, run.data.tags["status"], run.data.tags["role"]) == ("FAILED", "diverged", "imported")
    layout = {"gpus": "4", "global_batch": "256", "subdivisions": "2", "micro_batch": "32"}
    assert run.data.params == {"device": "cuda", "learning_rate": "0.00261", **layout}
    assert run.data.metrics["images_per_s"] == pytest.approx(256 / 0.6)
    assert {"learning_rate", "scheduled_lr"} & set(run.data.metrics) == {"scheduled_lr"}
    scores = client.get_metric_history(run.info.run_id, "map50")
    assert [(m.step, m.value, m.timestamp - run.info.start_time) for m in scores] == [
        (25600, 0.25, 60_000),
        (51200, 0.5, 120_000),
    ]
    *losses, last = (metric.value for metric in client.get_metric_history(run.info.run_id, "loss"))
    assert (losses, math.isnan(last)) == (training.losses[:-1], True)

    def refuse(*_):
        raise OSError("disk full")

    monkeypatch.setattr(MlflowClient, "log_batch", refuse)
    assert main(["import-log", str(log), "--experiment", "cells"]) == 1
    assert "MLflow did not take the run: disk full" in capsys.readouterr().err
    assert [other.info.run_id for other in client.search_runs([run.info.experiment_id])] == [run.info.run_id]
