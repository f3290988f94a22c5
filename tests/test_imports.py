"""Who may import whom."""

import ast
import subprocess
import sys

import pytest

from tests.support import ROOT

HOMES = {
    "ray": ("search/_ray/",),
    "optuna": ("search/_policy/proposals.py",),
    "mlflow": ("search/_mlflow/",),
    "search": ("search/",),
    "torch": ("trainers/", "search/_ray/rank.py"),
    "ultralytics": ("trainers/_adapters/ultralytics/inside/",),
    "pynvml": ("trainers/_meters/",),
}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


@pytest.mark.parametrize("package", HOMES)
def test_a_package_is_imported_in_its_home_alone(package):
    sources = [*ROOT.glob("search/**/*.py"), *ROOT.glob("trainers/**/*.py")]
    users = [path.relative_to(ROOT).as_posix() for path in sources if package in imported_by(path)]
    assert users
    assert [user for user in users if not user.startswith(HOMES[package])] == []


def test_reading_input_and_the_arithmetic_need_no_framework():
    script = (
        "import sys, search._commands.run, search._results, search._policy.pruning\n"
        "print(*{'torch', 'ray', 'mlflow', 'optuna'} & set(sys.modules))"
    )
    loaded = subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, capture_output=True, text=True)
    assert loaded.stdout.split() == []


@pytest.mark.parametrize("below", ["_darknet", "_data", "_network", "_evaluation", "_meters", "_loop", "_export"])
def test_what_the_adapters_build_on_does_not_import_them(below):
    trees = [ast.parse(path.read_text()) for path in ROOT.glob(f"trainers/{below}/**/*.py")]
    imports = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    modules = {f"{node.module}.{alias.name}" for node in imports for alias in node.names}
    assert modules
    assert [name for name in modules if name.startswith(("trainers._adapters", "trainers._interface"))] == []
