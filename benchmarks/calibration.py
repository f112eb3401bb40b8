"""Coverage and size, by simulation: `python benchmarks/calibration.py [--quick] [case ...]`."""

import argparse
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from calibration_cases import CASES, run

HEADER = "| Case | Procedure | Datasets | Errs, % | Allowed, % | Holds |\n|---|---|---|---|---|---|"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(CASES))
    parser.add_argument("--quick", action="store_true", help="use the tests' numbers of datasets")
    options = parser.parse_args()
    print(HEADER, flush=True)
    failed = False
    for name in options.names or CASES:
        for check in run(name, "quick" if options.quick else "long"):
            low, high = check.allowed
            print(
                f"| {name.replace('_', ' ')} | {check.name} | {len(check.erred):,} "
                f"| {100 * check.erred.mean():.1f} | {100 * low:.1f} to {100 * high:.1f} "
                f"| {'yes' if check.holds else 'NO'} |",
                flush=True,
            )
            failed |= not check.holds
    sys.exit(failed)


if __name__ == "__main__":
    main()
