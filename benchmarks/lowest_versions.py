"""Runs tests with the lowest version of every dependency that pyproject.toml allows.

    python -m benchmarks.lowest_versions /tmp/lowest
    python -m benchmarks.lowest_versions /tmp/lowest -- tests/trainers/export
    python -m benchmarks.lowest_versions /tmp/newest --newest

It makes a virtual environment in the given folder, or reuses it, and needs uv and Python 3.11 or 3.12. Arguments after
`--` go to pytest, in the place of a selection that uses each library. Fails if the versions cannot be installed
together, or if a test fails.
"""

import argparse
import re
import subprocess
import sys
import tomllib
from pathlib import Path

_ROOT = Path(__file__).parent.parent
_EXTRAS = ("onnx", "tensorflow", "ultralytics-headless")
_TEST_TOOLS = ("pytest", "pytest-xdist", "hypothesis", "pycocotools")
_SELECTION = (
    "tests/search/cli/test_check.py",
    "tests/search/cli/test_export_commands.py",
    "tests/search/cli/test_predict.py",
    "tests/search/cli/test_schema.py",
    "tests/search/driver/test_demo.py",
    "tests/search/policy/test_params.py",
    "tests/trainers/datasets/test_dataset_depth.py",
    "tests/trainers/engine/test_checkpoint.py",
    "tests/trainers/engine/test_optimizers.py",
    "tests/trainers/evaluation",
    "tests/trainers/export/test_export_pt.py",
    "tests/trainers/io/test_text.py",
    "tests/trainers/loader/test_augment_kernel.py",
    "tests/trainers/model/test_oracle.py",
)


def requirements(*, newest: bool) -> list[str]:
    """Returns our requirements, each pinned to its lower bound unless `newest`."""
    project = tomllib.loads((_ROOT / "pyproject.toml").read_text())["project"]
    ranges = project["dependencies"] + [each for extra in _EXTRAS for each in project["optional-dependencies"][extra]]
    return ranges if newest else [re.sub(r">=([^,]+).*", r"==\1", each) for each in ranges]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where the virtual environment goes")
    parser.add_argument("--newest", action="store_true", help="test the upper ends of the ranges instead")
    parser.add_argument("tests", nargs="*", default=_SELECTION, help="arguments for pytest")
    arguments = parser.parse_intermixed_args()
    python = arguments.folder.absolute() / "bin" / "python"
    wanted = requirements(newest=arguments.newest)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", arguments.folder], check=True)
    install = ["uv", "pip", "install", "--quiet", "--python", python, *["--upgrade"] * arguments.newest]
    subprocess.run([*install, "--editable", _ROOT, *wanted, *_TEST_TOOLS], check=True)
    names = {re.split(r"[^\w-]", each)[0] for each in wanted}
    installed = subprocess.check_output(["uv", "pip", "freeze", "--quiet", "--python", python], text=True).splitlines()
    print(*(each for each in installed if each.partition("==")[0] in names), flush=True)
    return subprocess.run([python, "-m", "pytest", "-q", *arguments.tests], cwd=_ROOT).returncode


if __name__ == "__main__":
    sys.exit(main())
