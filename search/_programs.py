"""Looks for the other programs that can train, for `doctor`."""

from search._checkup import Check
from trainers._adapters import KINDS
from trainers._errors import InputError
from trainers._yaml import YamlFile


def outside_programs(chosen: str | None, file: YamlFile | None) -> list[Check]:
    """One that is absent is a failure only if it is the sweep file's trainer."""
    checks = []
    for name, kind in KINDS.items():
        try:
            if found := kind.describe(file if name == chosen else None):
                checks.append(Check(name, "ok", found))
        except InputError as error:
            checks.append(Check(name, "failed" if name == chosen else "skipped", str(error).removeprefix(f"{name}: ")))
    return checks
