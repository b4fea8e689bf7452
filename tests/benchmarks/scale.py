"""How ``crwn run`` scales: time on one and two processes, or peak memory with 36 and 360 tasks.

Usage: python tests/benchmarks/scale.py {processes,memory} --data_root data
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def run(root, *flags):
    """Training seconds, and peak memory in MiB."""
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "crwn_avalanche", "run", "paper/flynet-10d", "--evaluate=current"]
        process = subprocess.Popen(
            [*command, f"--data_root={root}", f"--out={out}", *flags], stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        return json.loads(Path(out, "results.json").read_bytes())["train_seconds"], usage.ru_maxrss / 1024


def processes(root, steps):
    flags = f"--recipe.steps={steps}", "--report=false"
    one, two = (run(root, *flags, f"--devices={count}")[0] for count in (1, 2))
    print(f"36 tasks: one process {one:.1f} s, two {two:.1f} s, {one / two:.2f} times as fast")
    with ThreadPoolExecutor() as pool:
        apart = max(seconds for seconds, _ in pool.map(lambda _: run(root, *flags, "--tasks=18"), range(2)))
    print(
        f"this machine's ceiling, two separate runs of 18 tasks: {apart:.1f} s, {one / apart:.2f} times as fast"
    )


def memory(root, steps):
    few, many = (run(root, f"--recipe.steps={steps}", f"--data.step={step}")[1] for step in (10, 1))
    print(
        f"peak memory, report included: 36 tasks {few:.0f} MiB, 360 tasks {many:.0f} MiB, ratio {many / few:.3f}"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("processes", "memory"))
    parser.add_argument("--data_root", required=True)
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()
    {"processes": processes, "memory": memory}[args.what](args.data_root, args.steps)
