"""Reads many files in one call, which releases the GIL once.

Python would release it three times for each file, and those hand-offs between threads take longer than the reading.
"""

import ctypes
import os
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray


def read_files(paths: Sequence[bytes], sizes: Sequence[int], target: NDArray[np.uint8]) -> list[bool]:
    """Fills `target` with the first `sizes` bytes of the files, back to back. Returns for each whether that worked."""
    count = len(paths)
    assert (len(sizes), sum(sizes)) == (count, target.nbytes)
    whole, content = (ctypes.c_bool * count)(), (ctypes.c_char * target.nbytes).from_buffer(target.data)
    _compiled()(count, (ctypes.c_char_p * count)(*paths), (ctypes.c_int64 * count)(*sizes), content, whole)
    return list(whole)


@cache
def _compiled() -> Callable[..., object]:
    """Builds read_files.c with the compiler that Triton needs too."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or "clang"
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_suffix(".c"), f"{folder}/read_files.so"
        subprocess.run([compiler, "-shared", "-fPIC", source, "-o", library], check=True)
        return ctypes.CDLL(library).read_files
