"""Kill runs with SIGKILL, resume them, and compare each with an unbroken run.

Usage: kills.py DATA OUT KILLS. Half the kills come at a random time, and half inside a random write.
"""

import multiprocessing
import os
import random
import signal
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

from support import results_of, same_state, scalars

import crwn_avalanche.experiments.run.runner  # noqa: F401  (imported once, before the forks)
from crwn_avalanche import load
from crwn_avalanche.cli import main

RUNS = {
    "crwn": ["paper/flynet-10d", "--model.expansion=1"],
    "psp": ["paper/psp", "--model.width=16", "--model.context=binary", "--recipe.lr=0.01", "--data.step=70"],
}


def start(words, fatal_write=None):
    def run():
        writes, fsync = iter(range(fatal_write or 10**9)), os.fsync
        os.fsync = lambda file: (
            os.kill(os.getpid(), signal.SIGKILL) if next(writes, None) is None else fsync(file)
        )
        sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115
        sys.exit(main(words))

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    return process


def finish(words):
    process = start(words)
    process.join()
    assert process.exitcode == 0


def check(name, root, out, kills):
    words = ["run", *RUNS[name], f"--data_root={root}", "--tasks=4", "--recipe.steps=15", "--report=false"]
    whole, draws, began = out / name, random.Random(name), time.perf_counter()
    finish([*words, f"--out={whole}"])
    seconds = time.perf_counter() - began
    assert (results_of(whole)["forgetting"] > 0) == (name == "psp")
    for kill in range(kills):
        folder = out / f"{name}-{kill}"
        while True:
            process = start(
                [*words, f"--out={folder}", "--overwrite"], draws.randint(1, 20) if kill % 2 else None
            )
            process.join(None if kill % 2 else draws.uniform(0, seconds))
            process.kill()
            process.join()
            if process.exitcode != 0:  # else it had ended before its time came
                break
        assert process.exitcode == -signal.SIGKILL
        finish([*words, f"--out={folder}", "--resume"])
        assert results_of(folder, timings=False) == results_of(whole, timings=False), folder
        assert same_state(load(folder), load(whole)), folder
        assert scalars(folder) == scalars(whole), folder
    print(f"{name}: {kills} kills, all resumed to the unbroken result")


if __name__ == "__main__":
    for name in RUNS:
        check(name, sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
