"""Parses the command line, and turns failures into messages and exit statuses."""

import argparse
import importlib
import io
import sys
from collections.abc import Sequence
from pathlib import Path

from search._errors import SweepError
from trainers._errors import InputError


def main(argv: Sequence[str] | None = None) -> int:
    arguments = vars(_parser().parse_args(argv))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name that the locale lacks must not end a sweep.
    try:
        importlib.import_module(f"search._commands.{arguments.pop('command')}").main(**arguments)
    except (InputError, SweepError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="yolosweep",
        description="Find the GPU count, batch, subdivisions and learning rate that train a YOLO recipe soonest.",
        allow_abbrev=False,
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, text: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=text, description=text, allow_abbrev=False)

    run = command("run", "run a sweep")
    run.add_argument("sweep_file", type=Path, metavar="SWEEP")
    run.add_argument("--out", type=Path, metavar="DIR", help="where results go (default: sweeps/<name>)")
    run.add_argument("--address", metavar="RAY", help="join this Ray cluster (default: RAY_ADDRESS, else start one)")
    run.add_argument("--fresh", action="store_true", help="set aside the sweep in DIR, deleting nothing")

    init = command("init", "write a starter sweep.yaml here")
    init.add_argument("--demo", action="store_true", help="write one that runs as it is")

    evaluate = command("eval", "score weights on a dataset's validation images")
    evaluate.add_argument("cfg", type=Path, metavar="CFG")
    evaluate.add_argument("weights", type=Path, metavar="WEIGHTS")
    evaluate.add_argument("data", metavar="DATA", help="a Darknet .data file, a data.yaml or the word demo")
    evaluate.add_argument("--json", dest="as_json", action="store_true", help="print one JSON document")

    ui = command("ui", "open the MLflow UI")
    ui.add_argument("folder", type=Path, nargs="?", metavar="DIR", help="use the store of the sweep in this folder")
    ui.add_argument("--port", type=int, default=5000, help="default: 5000")
    return parser
