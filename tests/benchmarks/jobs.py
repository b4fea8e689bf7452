"""``crwn compare`` of four runs, on two jobs against one: python jobs.py --data_root data [--tasks 8]

Each time is that of the whole command. With two jobs the workers import the libraries after the command has, so
the ratio rises with the length of the runs. The time with nothing left to run shows how much is not shared out.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def timed(arguments, jobs, out):
    command = [
        sys.executable,
        "-m",
        "crwn_avalanche",
        "compare",
        arguments.config,
        "--seeds",
        "0",
        "1",
        "2",
        "3",
    ]
    command += [
        f"--data_root={arguments.data_root}",
        f"--tasks={arguments.tasks}",
        f"--jobs={jobs}",
        f"--out={out}",
    ]
    start = time.perf_counter()
    subprocess.run([*command, *arguments.flags], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def matrices(folder):
    return [
        json.loads(path.read_bytes())["accuracy_matrix"] for path in sorted(folder.glob("*/*/results.json"))
    ]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__.splitlines()[0], epilog="Other flags go to crwn compare."
    )
    parser.add_argument("--data_root", required=True)
    parser.add_argument("--config", default="paper/flynet-10d")
    parser.add_argument("--tasks", type=int, default=8)
    arguments, arguments.flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        one, two = Path(scratch, "one"), Path(scratch, "two")
        at_once = timed(arguments, 2, two)  # first, so that cold caches count against it
        in_turn = timed(arguments, 1, one)
        idle = timed(arguments, 2, two)
        assert len(matrices(one)) == 4 and matrices(one) == matrices(two), "the results differ"
    print(f"four runs of {arguments.config}, {arguments.tasks} tasks each, with equal results")
    print(f"one job {in_turn:.1f} s, two jobs {at_once:.1f} s: {in_turn / at_once:.2f} times as fast")
    print(f"with all four complete: {idle:.1f} s")


if __name__ == "__main__":
    main()
