"""The package, installed outside the checkout."""

import shutil
import site
import subprocess
import sys
import venv

import pytest

from tests.search.commands import result_of, started
from tests.support import ROOT

pytestmark = pytest.mark.slow


def test_a_wheel_runs_the_demo_that_init_writes(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    venv.create(tmp_path / "venv")
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    # Lends it our dependencies. The .pth files there, and so the editable checkout, are not followed.
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    pip = [sys.executable, "-m", "pip", "--python", tmp_path / "venv/bin/python", "install", "--no-index"]
    subprocess.run([*pip, "--no-deps", "--ignore-installed", *tmp_path.glob("*.whl")], check=True)

    work, program = tmp_path / "work", shutil.which("yolosweep", path=tmp_path / "venv/bin")
    work.mkdir()
    with started([program, "init", "--demo"], work, {"PYTHONPATH": ""}) as command:
        command.finish()
    sweep = work / "sweep.yaml"
    assert sweep.read_text() == (ROOT / "sweep.yaml").read_text()
    sweep.write_text(
        sweep.read_text().replace("trials: 4", "trials: 2").replace("9600", "1600").replace("seeds: 3", "seeds: 0")
    )
    with started([program, "run", "sweep.yaml"], work, {"PYTHONPATH": ""}) as command:
        command.finish()
    assert [trial["status"] for trial in result_of(work / "sweeps" / "demo")["trials"]] == ["finished"] * 2
