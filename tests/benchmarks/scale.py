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


def run(root, *flags, out=None):
    """Training seconds, and peak memory in MiB."""
    with tempfile.TemporaryDirectory() as scratch:
        out = out or scratch
        command = [sys.executable, "-m", "crwn_avalanche", "run", "paper/flynet-10d", "--evaluate=current"]
        process = subprocess.Popen(
            [*command, f"--data_root={root}", f"--out={out}", *flags], stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        return json.loads(Path(out, "results.json").read_bytes())["train_seconds"], usage.ru_maxrss / 1024


def processes(root, steps):
    """The runs take turns, six tasks at a time, so that a busy minute falls on them alike."""
    flags, apart = (f"--recipe.steps={steps}", "--report=false", "--resume"), 0
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        for tasks in range(6, 37, 6):
            one, two = (
                run(root, *flags, f"--tasks={tasks}", f"--devices={n}", out=Path(scratch, str(n)))[0]
                for n in (1, 2)
            )
            apart += max(pool.map(lambda _: run(root, *flags, "--tasks=3")[0], range(2)))
            print(
                f"{tasks} tasks: one process {one:.1f} s, two {two:.1f} s, separate {apart:.1f} s", flush=True
            )
    print(f"two processes are {one / two:.2f} times as fast as one")
    print(f"this machine's ceiling, two separate runs that never wait for each other: {one / apart:.2f}")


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
