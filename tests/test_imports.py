"""Who may import whom. The order of the packages is read from the maps in the two top-level `__init__.py` files."""

import ast
import graphlib
import re
import subprocess
import sys
import tomllib
from importlib import metadata
from itertools import chain

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import search
import trainers
from tests.support import ROOT

ORDER = [f"{top.__name__}.{name}" for top in (search, trainers) for name in re.findall(r"^_\w+", top.__doc__, re.M)]
ENTRY_POINTS = {"search", "search.__main__", "search.run", "trainers"}
INDEPENDENT = {"search._ray", "search._mlflow", "search._report"}
OPEN_TO_SEARCH = {"trainers._api", "trainers._datasets", "trainers._io"}
ALSO_OPEN_TO = {
    "search._cli": set(ORDER),
    "search._ray": {"trainers._monitor"},
    "search._mlflow": {"trainers._darknet", "trainers._evaluation"},
    "search._plan": {"trainers._backends", "trainers._monitor", "trainers._ultralytics"},
    "search._core": {"trainers._backends"},
}
HOMES = {
    "ray": ("search._ray.",),
    "optuna": ("search._policy.",),
    "mlflow": ("search._mlflow.",),
    "torch": ("trainers.", "search._ray.worker"),
    "ultralytics": ("trainers._backends.ultralytics.inside.", "trainers._model.ultralytics_network"),
    "tensorflow": ("trainers._export.tensorflow_",),
    "pynvml": ("trainers._monitor.",),
}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for top in ("search", "trainers")
    for path in (ROOT / top).rglob("*.py")
}


def imported_by(path):
    """Also the modules that are imported inside a function, or only for type checking."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)


IMPORTS = {name: set(imported_by(path)) for name, path in MODULES.items()}


def package_of(module):
    return ".".join(module.split(".")[:2])


def may_import(package, other):
    if package == other:
        return True
    if package.startswith("search.") and other.startswith("trainers."):
        return other in OPEN_TO_SEARCH | ALSO_OPEN_TO.get(package, set())
    return ORDER.index(package) < ORDER.index(other) and not {package, other} <= INDEPENDENT


def test_every_module_lies_in_a_package_that_the_map_lists():
    assert {package_of(name) for name in MODULES} - ENTRY_POINTS == set(ORDER)
    assert [package for package in ORDER if MODULES[package].name != "__init__.py"] == []
    assert [name for name in MODULES if any(re.match("_[a-z]", part) for part in name.split(".")[2:])] == []


def test_a_package_imports_only_those_below_it():
    ours = [(name, other) for name in MODULES.keys() - ENTRY_POINTS for other in IMPORTS[name] & MODULES.keys()]
    assert len(ours) > len(MODULES)
    assert [(name, other) for name, other in ours if not may_import(package_of(name), package_of(other))] == []


def test_no_modules_import_each_other_in_a_cycle():
    graph = {name: IMPORTS[name] & MODULES.keys() for name in MODULES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == MODULES.keys()


@pytest.mark.parametrize("library", HOMES)
def test_a_library_is_imported_in_its_home_alone(library):
    users = [name for name, imports in IMPORTS.items() if any(each.partition(".")[0] == library for each in imports)]
    assert users
    assert [user for user in users if not user.startswith(HOMES[library])] == []


@pytest.mark.parametrize(
    ("sources", "with_dev"),
    [(["search", "trainers", "yolosweep", "yolosweep_start"], False), (["benchmarks", "bundling", "tests"], True)],
    ids=["product", "development"],
)
def test_every_imported_library_is_declared(sources, with_dev):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [lines for name, lines in project["optional-dependencies"].items() if with_dev or name != "dev"]
    lines = chain(project["dependencies"], *extras)
    declared = {canonicalize_name(Requirement(line).name) for line in lines}
    paths = [path for name in sources for path in (*ROOT.glob(f"{name}.py"), *ROOT.glob(f"{name}/**/*.py"))]
    imported = {name.partition(".")[0] for path in paths for name in imported_by(path)}
    libraries = imported - sys.stdlib_module_names - {"search", "trainers", "yolosweep", "yolosweep_start", *sources}
    assert "torch" in libraries
    providers = metadata.packages_distributions()  # A library that is not installed goes by its module's name.
    undeclared = {
        name for name in libraries if declared.isdisjoint(map(canonicalize_name, providers.get(name, [name])))
    }
    # Our wheel holds OpenCV, and each CUDA build of PyTorch brings the one Triton that works with it.
    assert undeclared - {"cv2", "triton"} == set()


def test_the_tests_mirror_the_packages():
    folders = {path.parent.relative_to(ROOT / "tests").parts for path in ROOT.glob("tests/*/**/test_*.py")}
    assert {"._".join(parts) for parts in folders} <= set(ORDER)


def test_the_python_api_leaves_our_packages_and_the_frameworks_to_its_child_process():
    imports = {
        path.name: {name.partition(".")[0] for name in imported_by(path)} for path in ROOT.glob("yolosweep/*.py")
    }
    assert [name for name, tops in imports.items() if tops & {"search", "trainers", *HOMES} - {"optuna"}] == [
        "_child.py"
    ]
    assert [name for name, others in IMPORTS.items() if any(each.split(".")[0] == "yolosweep" for each in others)] == []
    script = (
        "import sys; from yolosweep import *\n"
        "print(*{'search', 'trainers', 'cv2', 'numpy', 'pandas', 'optuna'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split() == []


def test_reading_input_and_the_arithmetic_need_no_framework():
    script = (
        "import sys, search._cli.run, search._report.result_files, search._policy.pruner\n"
        "print(*{'torch', 'ray', 'mlflow', 'optuna'} & set(sys.modules))"
    )
    loaded = subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, capture_output=True, text=True)
    assert loaded.stdout.split() == []
