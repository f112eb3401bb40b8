"""Run jaxest beside its peers: `python benchmarks/run.py [--gpu] [topic | topic.workload ...]`.

Each module here with a `WORKLOADS` dict is a topic. Each workload runs in a new process.
"""

import argparse
import importlib
import os
import subprocess
import sys
from pathlib import Path

from harness import measure

HEADER = (
    "| Workload | Tool | Warm | jaxest is faster by | First call | Peak memory | Agreement |\n"
    "|---|---|---|---|---|---|---|"
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--gpu", action="store_true", help="run the JAX contenders on a GPU")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cuda,cpu" if options.gpu else "cpu"
    if options.here:
        topic, name = options.names[0].split(".", 1)
        return measure(importlib.import_module(topic).WORKLOADS[name]())
    here = Path(__file__)
    topics = sorted(p.stem for p in here.parent.glob("*.py") if "\nWORKLOADS" in p.read_text())
    print(HEADER, flush=True)
    failed = False
    for choice in options.names or topics:
        names = [choice]
        if "." not in choice:
            names = [f"{choice}.{name}" for name in importlib.import_module(choice).WORKLOADS]
        for name in names:
            command = [sys.executable, str(here), "--here", name, *["--gpu"] * options.gpu]
            failed |= subprocess.run(command).returncode != 0
    sys.exit(failed)


if __name__ == "__main__":
    main()
