"""Simulates whole sweeps with normal noise, and prints how often a rival is recommended and confirmed.

    python -m benchmarks.verdict [--sweeps N]

Profiling, the search, the reruns and the verdict are the real ones. Formulas stand in for the trainer.
"""

import argparse
import tempfile
from pathlib import Path

from tests.search.simulated import RIVALS, stand_in_rates, verdict_rates

_CASES = ((-0.02, 0.01), (-0.02, 0.02), (-0.01, 0.01), (0, 0.01), (0.02, 0.01))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sweeps", type=int, default=1000, help="for each case")
    sweeps = parser.parse_args().sweeps
    print("search\tmAP difference\tdeviation\trecommended\tconfirmed")
    with tempfile.TemporaryDirectory() as folder:
        for search in RIVALS:
            for delta, deviation in _CASES:
                recommended, confirmed = verdict_rates(Path(folder), search, 1.5, delta, deviation, sweeps)
                print(f"{search}\t{delta:+g}\t{deviation:g}\t{recommended:.1%}\t{confirmed:.1%}", flush=True)
        for delta, deviation in _CASES:
            recommended, confirmed = stand_in_rates(Path(folder), delta, deviation, sweeps)
            print(f"stand-in\t{delta:+g}\t{deviation:g}\t{recommended:.1%}\t{confirmed:.1%}", flush=True)


if __name__ == "__main__":
    main()
