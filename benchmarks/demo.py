"""Times the demo, and follows the memory of all its processes together.

    python -m benchmarks.demo

It runs in a new folder with an empty cache, so generating the dataset and the MLflow store count too.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

SWEEP = Path(__file__).parent.parent / "sweep.yaml"


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        began, peak = time.monotonic(), 0
        command = [sys.executable, "-m", "search.run", str(SWEEP)]
        driver = psutil.Popen(command, cwd=folder, env=os.environ | {"XDG_CACHE_HOME": folder})
        while driver.poll() is None:
            # Shared libraries count once per process, so the sum overstates.
            resident = 0
            with suppress(psutil.Error):
                for process in [driver, *driver.children(recursive=True)]:
                    with suppress(psutil.Error):
                        resident += process.memory_info().rss
            peak = max(peak, resident)
            time.sleep(0.5)
        seconds = time.monotonic() - began
        if driver.returncode:
            raise subprocess.CalledProcessError(driver.returncode, command)
        result = json.loads(Path(folder, "sweeps/demo/result.json").read_text())
    [best] = [trial for trial in result["trials"] if trial["id"] == result["best"]]
    print(f"\n{seconds:.0f} s, {peak / 2**30:.2f} GiB resident at the peak, winner's mAP@0.5 {best['map50']:.3f}")


if __name__ == "__main__":
    main()
