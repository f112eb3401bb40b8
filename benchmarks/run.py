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

ON_GPU = ["textbook", "engine.w1", "engine.w2", "engine.w4", "studies"]
HEADER = (
    "| Workload | Tool | Warm | jaxest is faster by | First call | Peak memory | Agreement |\n"
    "|---|---|---|---|---|---|---|"
)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument(
        "--gpu", action="store_true", help="test a GPU, and time the JAX tools on it"
    )
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    os.environ["JAX_PLATFORMS"] = "cuda,cpu" if options.gpu else "cpu"
    if options.here:
        topic, name = options.names[0].split(".", 1)
        return measure(importlib.import_module(topic).WORKLOADS[name]())
    here = Path(__file__)
    topics = sorted(p.stem for p in here.parent.glob("*.py") if "\nWORKLOADS" in p.read_text())
    failed = False
    if options.gpu:
        tests = here.parent.parent / "tests" / "runtime" / "test_gpu.py"
        failed, topics = (
            subprocess.run([sys.executable, "-m", "pytest", "-q", tests]).returncode != 0,
            ON_GPU,
        )
    print(HEADER, flush=True)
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
