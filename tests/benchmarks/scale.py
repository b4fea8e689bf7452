"""How ``crwn run`` scales: python tests/benchmarks/scale.py WHAT [--data_root data] [--release 9065777]

processes: six tasks on one process and on two.
tasks: the time for 100 tasks and for 1,000, without the program's start and with one step a task.
memory: the peak with 36 and with 360 tasks.
"""

import argparse
import contextlib
import time
from pathlib import Path

from released import ROOT, checkout, crwn_run, whole_run

PAPER = ("paper/flynet-10d", "--evaluate=current")


def processes(tree, args):
    flags = [f"--data_root={args.data_root}", f"--recipe.steps={args.steps}", "--report=false"]
    one, two = (
        whole_run(tree, *PAPER, *flags, f"--tasks={args.tasks or 6}", f"--devices={n}") for n in (1, 2)
    )
    for name, key in (("training", "train_seconds"), ("evaluation", "eval_seconds"), ("the command", "wall")):
        print(
            f"{name}: one process {one[key]:.1f} s, two {two[key]:.1f} s, {one[key] / two[key]:.2f} times as fast"
        )


def seconds_a_task(tree, count, patience):
    """Return the mean over the tasks that end in time, but for the first and the last, which evaluates them all."""
    flags, ends = (
        ["--data.sample=true", f"--data.step={360 / count}", "--recipe.steps=1", "--report=false"],
        [],
    )
    with crwn_run(tree, *PAPER, *flags) as (process, _):
        for line in process.stdout:
            ends += [time.perf_counter()] if b"% on it" in line else []
            if len(ends) == count - 1 or (ends and ends[-1] - ends[0] > patience):
                break
        process.kill()
    mean = (ends[-1] - ends[0]) / (len(ends) - 1)
    print(f"of {count:,} tasks, 2 to {len(ends):,}: {1000 * mean:.1f} ms each")
    return mean


def tasks(tree, args):
    many = args.tasks or 1000
    short, long = (
        seconds_a_task(tree, n, 600 if tree == ROOT else args.patience) for n in (many // 10, many)
    )
    print(f"ten times the tasks cost {10 * long / short:.1f} times as much; more if a run was stopped early")


def memory(tree, args):
    flags = [f"--data_root={args.data_root}", f"--recipe.steps={args.steps}"]
    few, many = (whole_run(tree, *PAPER, *flags, f"--data.step={step}")["peak"] for step in (10, 1))
    print(
        f"peak memory, report included: 36 tasks {few:.0f} MiB, 360 tasks {many:.0f} MiB, ratio {many / few:.3f}"
    )


def main():
    measures = {"processes": processes, "tasks": tasks, "memory": memory}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=measures)
    parser.add_argument("--data_root", type=lambda path: Path(path).absolute(), default="data")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--tasks", type=int, help="in place of 6 or of 1,000")
    parser.add_argument("--release", help="a commit to measure too")
    parser.add_argument(
        "--patience", type=float, default=30, help="the seconds that the release gets for a stream"
    )
    args = parser.parse_args()
    with checkout(args.release) if args.release else contextlib.nullcontext() as release:
        for name, tree in (("this checkout", ROOT), (args.release, release)):
            if tree:
                print(f"{name}:", flush=True)
                measures[args.what](tree, args)


if __name__ == "__main__":
    main()
