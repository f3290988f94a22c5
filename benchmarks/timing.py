"""Times one of our commands as a whole process."""

import os
import subprocess
import sys
import time
from typing import NamedTuple


class Timing(NamedTuple):
    seconds: float
    peak_mib: float
    status: int


def timed(*arguments: object) -> Timing:
    began = time.perf_counter()
    command = [sys.executable, "-m", "search", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    return Timing(time.perf_counter() - began, usage.ru_maxrss / 1024, process.returncode)
