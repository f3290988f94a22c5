"""`yolosweep report`."""

from pathlib import Path

from search._report import write_report
from search._terminal import say


def main(folder: Path) -> None:
    say(f"Wrote {' and '.join(map(str, write_report(folder)))}")
