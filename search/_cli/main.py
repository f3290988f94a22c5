"""Parses the command line, and turns failures into messages and exit statuses."""

import argparse
import importlib
import io
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from search._core.errors import SweepError
from trainers._io.errors import InputError, without_addresses

_DATA = "a dataset file or the word demo"
_READ_THE_WEBHOOK = ("run", "check", "plan")
_FORMATS = ("torchscript", "onnx", "onnx-fp16", "onnx-int8", "tensorrt", "savedmodel", "graphdef")


def main(argv: Sequence[str] | None = None) -> int:
    try:
        execute(argv)
    except (InputError, SweepError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    return 0


def execute(argv: Sequence[str] | None) -> object:
    """Runs a command, and returns what its `main` does."""
    arguments = vars(_parser().parse_args(argv))
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A character that the locale cannot encode must not end a sweep.
        sys.stdout.reconfigure(errors="backslashreplace")
    module = arguments.pop("command").replace("-", "_")
    # No process that a command starts may inherit the webhook's address, which is a secret.
    address = os.environ.pop("YOLOSWEEP_NOTIFY", "")
    if module in _READ_THE_WEBHOOK:
        from search._report.webhook import keep_variable

        keep_variable(address)
    return importlib.import_module(f"search._cli.{module}").main(**arguments)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(without_addresses(message))  # It quotes a `notify=URL` that lacks its --set.


class _Version(argparse.Action):
    """Looks the version up only when it is asked for, so that no other command waits for that."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object) -> NoReturn:
        from importlib import metadata

        installed = next(iter(metadata.distributions(name="yolosweep")), None)
        print(f"yolosweep {installed.version if installed else '(not installed, so of no known version)'}")
        parser.exit()


def _count(text: str) -> int:
    if not (text.isascii() and text.isdecimal() and len(text) < 10 and int(text)):
        raise argparse.ArgumentTypeError(f"must be a whole number from 1 up, not '{text}'")
    return int(text)


def _score(text: str) -> float:
    if not (re.fullmatch(r"[0-9]*\.?[0-9]+", text) and float(text) <= 1):
        raise argparse.ArgumentTypeError(f"must be a number from 0 to 1, not '{text}'")
    return float(text)


def _bandwidth(text: str) -> float:
    """Parses a rate such as 25GB/s or 10Gbit/s into bytes per second."""
    match = re.fullmatch(r"([0-9]{1,6}(?:\.[0-9]{1,6})?) ?([MGT])(B|bit)/s", text)
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"must be a rate with its unit, such as 25GB/s or 10Gbit/s, not '{text}'")
    return float(match[1]) * 1000 ** (2 + "MGT".index(match[2])) / (8 if match[3] == "bit" else 1)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="yolosweep",
        description="Find the GPU count, batch, subdivisions and learning rate that train a YOLO recipe soonest.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_Version, nargs=0, default=argparse.SUPPRESS, help="print the version")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text, allow_abbrev=False)

    def json_flag(target: argparse.ArgumentParser) -> None:
        target.add_argument("--json", dest="as_json", action="store_true", help="print one JSON document")

    def set_flag(target: argparse.ArgumentParser) -> None:
        text = "override a key of the sweep file, such as budget.trials=8; repeatable"
        target.add_argument("--set", dest="overrides", action="append", default=[], metavar="KEY=VALUE", help=text)

    def output_flag(target: argparse.ArgumentParser, text: str = "the file to write") -> None:
        target.add_argument("-o", "--out", type=Path, required=True, metavar="OUT", help=text)

    def network(target: argparse.ArgumentParser) -> None:
        target.add_argument("cfg", type=Path, metavar="CFG")
        target.add_argument("weights", type=Path, metavar="WEIGHTS")

    def model(target: argparse.ArgumentParser) -> None:
        text = "a cfg and its weights, or the .pt file of an Ultralytics model"
        target.add_argument("files", type=Path, nargs="+", metavar="MODEL", help=text)

    def tracking_flags(target: argparse.ArgumentParser, experiment: str) -> None:
        text = "default: MLFLOW_TRACKING_URI, else sqlite:///mlruns/mlflow.db"
        target.add_argument("--tracking-uri", metavar="URI", help=text)
        target.add_argument("--experiment", default=experiment, metavar="NAME", help=f"default: {experiment}")

    def cluster_flags(target: argparse.ArgumentParser) -> None:
        text = "join this Ray cluster (default: RAY_ADDRESS, else start one)"
        target.add_argument("--address", metavar="RAY", help=text)
        wanted = target.add_mutually_exclusive_group()
        text = "first wait until the cluster has N GPUs"
        wanted.add_argument("--wait-for-gpus", type=_count, metavar="N", help=text)
        wanted.add_argument("--wait-for-cpus", type=_count, metavar="N", help="the same for N CPU ranks")

    run = command("run", "run a sweep, or resume it")
    run.add_argument("sweep_file", type=Path, metavar="SWEEP")
    run.add_argument("--out", type=Path, metavar="DIR", help="where results go (default: sweeps/<name>)")
    set_flag(run)
    cluster_flags(run)
    run.add_argument("--fresh", action="store_true", help="set aside the sweep in DIR, deleting nothing")

    train = command("train", "train a sweep's winner to its full length, or resume that")
    train.add_argument("folder", type=Path, metavar="DIR")
    text = "keep the weights after every so many images (default: at most 10 times)"
    train.add_argument("--snapshot-every", type=_count, metavar="IMAGES", help=text)
    train.add_argument("--sweep", dest="sweep_file", type=Path, metavar="SWEEP", help="the sweep file, if it has moved")
    cluster_flags(train)
    train.add_argument("--fresh", action="store_true", help="set aside the training in DIR, deleting nothing")

    add = command("add", "queue one trial, in a running sweep or for its next run")
    add.add_argument("folder", type=Path, metavar="DIR")
    text = "how it differs from the recipe, such as global_batch=128 or momentum=0.95"
    add.add_argument("assignments", nargs="+", metavar="KEY=VALUE", help=text)
    add.add_argument("--sweep", dest="sweep_file", type=Path, metavar="SWEEP", help="the sweep file, if it has moved")

    stop = command("stop", "end one trial for good")
    stop.add_argument("folder", type=Path, metavar="DIR")
    stop.add_argument("trial_id", metavar="TRIAL", help="such as t007")

    init = command("init", "write a sweep.yaml for the project in this folder")
    init.add_argument("--demo", action="store_true", help="write one that runs as it is")

    command("schema", "print the sweep file's JSON Schema, for editors")

    check = command("check", "read all of a sweep's input, and train nothing")
    check.add_argument("sweep_file", type=Path, metavar="SWEEP")
    set_flag(check)
    json_flag(check)

    profile = command("profile", "measure the speed and memory of each layout")
    profile.add_argument("sweep_file", type=Path, metavar="SWEEP")
    cluster_flags(profile)
    json_flag(profile)

    plan = command("plan", "profile briefly, and predict what a sweep would try and cost")
    plan.add_argument("sweep_file", type=Path, metavar="SWEEP")
    plan.add_argument("--gpus", type=_count, metavar="N", help="also predict for N GPUs, which this machine lacks")
    plan.add_argument("--bandwidth", type=_bandwidth, metavar="RATE", help="between those GPUs, such as 25GB/s")
    text = "train their search here by accumulation, to learn its mAP"
    plan.add_argument("--emulate", dest="emulating", action="store_true", help=text)
    plan.add_argument("--fresh", action="store_true", help="train again what an earlier --emulate has trained")
    set_flag(plan)
    cluster_flags(plan)
    json_flag(plan)

    doctor = command("doctor", "verify the driver, CUDA, cuDNN, NCCL and each GPU")
    doctor.add_argument("sweep_file", type=Path, nargs="?", metavar="SWEEP", help="test the devices that it chooses")
    json_flag(doctor)

    status = command("status", "show how far a sweep and its winner's training have come")
    status.add_argument("folder", type=Path, metavar="DIR")
    json_flag(status)

    compare = command("compare", "show sweeps side by side")
    compare.add_argument("folders", type=Path, nargs="+", metavar="DIR")
    json_flag(compare)

    report = command("report", "write a sweep's report.html and trials.csv")
    report.add_argument("folder", type=Path, metavar="DIR")

    ui = command("ui", "open the MLflow UI")
    ui.add_argument("folder", type=Path, nargs="?", metavar="DIR", help="use the store of the sweep in this folder")
    ui.add_argument("--port", type=int, default=5000, help="default: 5000")
    text = "serve a team on this address, such as 0.0.0.0: read-only, and behind a login"
    ui.add_argument("--host", metavar="ADDRESS", help=text)

    scale = command("scale", "apply the linear rule alone to a cfg")
    scale.add_argument("cfg", type=Path, metavar="CFG")
    scale.add_argument("--gpus", type=_count, required=True, metavar="N")
    scale.add_argument("--from-gpus", type=_count, default=1, metavar="M", help="what CFG runs on now (default: 1)")
    scale.add_argument("--fork", choices=("alexeyab", "hank"), default="alexeyab", help="default: alexeyab")
    output_flag(scale)

    partial = command("partial", "cut a backbone from weights")
    network(partial)
    partial.add_argument("layers", type=_count, metavar="LAYERS", help="how many leading layers to keep")
    output_flag(partial)

    evaluate = command("eval", "score weights on a dataset's validation images")
    model(evaluate)
    evaluate.add_argument("data", metavar="DATA", help=_DATA)
    json_flag(evaluate)

    predict = command("predict", "draw the objects that weights find in an image")
    model(predict)
    predict.add_argument("image", type=Path, metavar="IMAGE")
    output_flag(predict)
    predict.add_argument("--data", metavar="DATA", help=f"{_DATA}, for the class names that a cfg lacks")
    predict.add_argument("--min-score", type=_score, default=0.25, metavar="SCORE", help="default: 0.25")
    json_flag(predict)

    export = command("export", "write weights in another format, and check it against PyTorch")
    model(export)
    export.add_argument("--format", dest="kind", required=True, choices=_FORMATS)
    export.add_argument("--data", metavar="DATA", help=f"{_DATA}; onnx-int8 is calibrated on its training images")
    output_flag(export, "the file to write, or the folder for savedmodel")

    latency = command("latency", "measure the latency, size and mAP of each format")
    model(latency)
    latency.add_argument("data", metavar="DATA", help=_DATA)
    latency.add_argument("--format", dest="kinds", action="append", choices=_FORMATS, help="repeatable; default: all")
    latency.add_argument("--runs", type=_count, default=500, metavar="N", help="timed calls per format (default: 500)")
    tracking_flags(latency, "latency")
    json_flag(latency)

    log = command("import-log", "turn a Darknet training log into an MLflow run")
    log.add_argument("log", type=Path, metavar="LOG")
    log.add_argument("--gpus", type=_count, metavar="N", help="the run's GPU count, if the log does not show it")
    log.add_argument("--batch", type=_count, metavar="B", help="the cfg's batch, if the log does not show it")
    tracking_flags(log, "darknet")
    json_flag(log)
    return parser
