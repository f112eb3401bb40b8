"""Simulation-based calibration of every method of `jx.posterior`, as a table.

python benchmarks/posterior_calibration.py [datasets] [case ...]
"""

import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from posterior_cases import CASES, LEVEL, calibrate, holds


def main(count="2000", *names):
    count, failures = int(count), 0
    print(f"{count:,} datasets each. Coverage at {LEVEL:.0%}, of those that passed their checks.\n")
    print("| Case | Method | Passed | Ranks, p | Central | HPD | Predictive | Holds | Seconds |")
    print("|---" * 9 + "|")
    for name in names or CASES:
        for method in CASES[name].methods:
            began = time.perf_counter()
            found = calibrate(CASES[name], method, count, count // 2)
            figures = " | ".join(f"{x:.3f}".replace("nan", "-") for x in found[1:5])
            verdict, seconds = "yes" if holds(found) else "NO", time.perf_counter() - began
            row = f"{name} | {method} | {found.passed} | {figures} | {verdict} | {seconds:.0f}"
            print(f"| {row} |", flush=True)
            failures += not holds(found)
    return failures


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
