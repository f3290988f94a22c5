"""Tests the package as it is installed outside the checkout."""

import re
import site
import subprocess
import sys
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import cv2
import pytest
from packaging.requirements import Requirement

from tests.search.commands import result_of, started
from tests.support import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("install")]


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    """The site-packages of a new environment, with our wheel installed."""
    folder = tmp_path_factory.mktemp("install")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    venv.create(folder / "venv")
    pip = [sys.executable, "-m", "pip", "--python", folder / "venv/bin/python", "install", "--no-index"]
    subprocess.run([*pip, "--no-deps", "--ignore-installed", "--no-compile", *folder.glob("*.whl")], check=True)
    [packages] = folder.glob("venv/lib/*/site-packages")
    # The environment gets our dependencies as `pip install .` would leave them: no OpenCV and no editable checkout.
    for entry in (entry for place in site.getsitepackages() for entry in Path(place).glob("*")):
        if not re.search("cv2|opencv|yolosweep|__pycache__", entry.name) and not (packages / entry.name).exists():
            (packages / entry.name).symlink_to(entry)
    return packages


def program_of(packages, name="yolosweep"):
    return packages.parents[2] / "bin" / name


def opencv_of(packages, imports, path=""):
    """The folder and the version of the `cv2` that a program gets."""
    script = f"import {imports}; print(cv2.__path__[0], cv2.__version__, sep='\\n')"
    with started([program_of(packages, "python"), "-c", script], packages.parents[3], {"PYTHONPATH": path}) as command:
        folder, version = command.finish().splitlines()
    return Path(folder), version


def test_installing_leaves_a_users_opencv_alone(packages, tmp_path):
    [ours] = metadata.distributions(name="yolosweep", path=[str(packages)])
    assert [line for line in ours.requires if "opencv" in line and "extra ==" not in line] == []
    assert [file for file in ours.files if file.parts[0] == "cv2"] == []

    (tmp_path / "cv2").mkdir()
    (tmp_path / "cv2/__init__.py").write_text("__version__ = 'theirs'")
    assert opencv_of(packages, "cv2", str(tmp_path)) == (tmp_path / "cv2", "theirs")
    assert opencv_of(packages, "search._cli.main, cv2", str(tmp_path))[0] == packages / "yolosweep_opencv/cv2"


def test_users_get_the_opencv_that_the_tests_run(packages):
    # Without an OpenCV of the user's, a program that loads our MLflow model finds ours.
    assert opencv_of(packages, "cv2") == (packages / "yolosweep_opencv/cv2", cv2.__version__)
    build = tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]
    assert f"opencv-python-headless=={cv2.version.opencv_version}" in build["requires"]


def test_installing_keeps_what_an_ngc_container_has():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ranges = {each.name: each.specifier for each in map(Requirement, project["dependencies"])}
    for name, version in {"torch": "2.11.0a0+eb65b36.nv26.2", "numpy": "2.1.0", "pandas": "2.2.3"}.items():
        assert ranges[name].contains(version, prereleases=True)


def test_installing_brings_what_ray_job_submit_needs(packages):
    [ours] = metadata.distributions(name="yolosweep", path=[str(packages)])
    assert [line for line in ours.requires if re.fullmatch(r"ray\[.*default.*\][^;]*", line)]
    script = "import ray.dashboard.optional_deps"  # Ray serves and submits jobs only if this works.
    with started([program_of(packages, "python"), "-c", script], packages.parents[3], {"PYTHONPATH": ""}) as command:
        command.finish()


@pytest.mark.parametrize("file", ["search/__init__.py", "search.py", "trainers/__init__.py", "trainers.py"])
def test_a_users_module_that_hides_ours_is_named_and_not_run(packages, tmp_path, file):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_text("raise SystemExit('not ours')")
    start = f"error: {tmp_path / file.partition('/')[0]}: this hides yolosweep's own package"
    with started([program_of(packages), "init"], tmp_path, {"PYTHONPATH": str(tmp_path)}) as command:
        [line] = command.finish(2).splitlines()
    assert line.startswith(start)
    assert f"Take {tmp_path} off PYTHONPATH" in line

    if "trainers" in file:  # With a user's `search` in the working directory, Python would start none of our code.
        with started([program_of(packages, "python"), "-m", "search.run"], tmp_path, {"PYTHONPATH": ""}) as command:
            [line] = command.finish(2).splitlines()
        assert line.startswith(start)
        assert "Use the `yolosweep` command" in line


def test_the_python_api_is_typed_and_works_beside_a_users_modules_of_our_names(packages, tmp_path):
    assert (packages / "yolosweep/py.typed").is_file()
    for name in ("search.py", "trainers.py"):
        (tmp_path / name).write_text("raise SystemExit('not ours')")
    script = "import yolosweep; yolosweep.run({'cfg': 'net.cfg', 'data': 'demo', 'seed': -1})"
    with started([program_of(packages, "python"), "-c", script], tmp_path, {"PYTHONPATH": ""}) as command:
        assert command.finish(1).splitlines()[-1].startswith("yolosweep.InputError: sweep['seed']: seed should be")


def test_a_wheel_runs_the_demo_that_init_writes(packages, tmp_path):
    work, program = tmp_path / "work", program_of(packages)
    work.mkdir()
    with started([program, "init", "--demo"], work, {"PYTHONPATH": ""}) as command:
        command.finish()
    sweep = work / "sweep.yaml"
    assert sweep.read_text() == (ROOT / "sweep.yaml").read_text()
    sweep.write_text(
        sweep.read_text().replace("trials: 4", "trials: 2").replace("4800", "1600").replace("seeds: 3", "seeds: 0")
    )
    with started([program, "run", "sweep.yaml"], work, {"PYTHONPATH": ""}) as command:
        command.finish()
    assert [trial["status"] for trial in result_of(work / "sweeps" / "demo")["trials"]] == ["finished"] * 2
