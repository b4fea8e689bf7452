"""Several runs at once give what they give in turn, whatever befalls their processes."""

import contextlib
import json
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import joblib
import psutil
import pytest
from processes import TIMEOUT, finished, started
from support import results_of, same_state

from crwn_avalanche import load
from crwn_avalanche.experiments import jobs
from crwn_avalanche.experiments.config.config import Config

MISHAPS = """
import os, signal, time, warnings
from pathlib import Path
import avalanche
from avalanche.core import SupervisedPlugin

class Mishap(SupervisedPlugin):
    '''Acts before the second task, for as long as a file of that name exists.'''

    def before_training_exp(self, strategy, **kwargs):
        with open(f"seed-{strategy.seed}.log", "a") as log:
            print(strategy.clock.train_exp_counter, file=log)
        if strategy.clock.train_exp_counter != 1:
            return
        while Path("wait").exists():
            Path(f"waiting-{os.getpid()}").touch()
            time.sleep(0.05)
        if strategy.seed == 0 and Path("kill-once").exists():
            Path("kill-once").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        if strategy.seed == 0 and Path("exit").exists():
            os._exit(3)
        warnings.warn("mind the gap")
        warnings.warn_explicit("nothing to mend", UserWarning, avalanche.__file__, 1)
"""
# An export to ONNX traces with fake tensors, after which the first backward pass starts autograd's threads.
AFTER_AN_EXPORT = """
import sys, torch
from crwn_avalanche.cli import main
from crwn_avalanche.experiments.worker import a_copy_can_train

assert a_copy_can_train()
with torch._subclasses.FakeTensorMode():
    torch.ones(1)
torch.ones((), requires_grad=True).backward()
sys.exit(main(sys.argv[1:]))
"""
WORDS = ["compare", "mishap.yaml", "--seeds", 0, 1, 2]
posix = pytest.mark.skipif(sys.platform == "win32", reason="it sends signals")


@pytest.fixture
def as_in_turn(crwn, monkeypatch):
    """Whether a folder holds the results and weights of the same runs on one job."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    monkeypatch.delitem(sys.modules, "mishaps", raising=False)
    Path("mishaps.py").write_text(MISHAPS)
    config = json.loads(Path("exp.yaml").read_text()) | {"strategy": {"plugins": ["mishaps.Mishap"]}}
    Path("mishap.yaml").write_text(json.dumps(config))
    assert crwn(*WORDS, "--jobs", 1, "--out", "turn")[0] == 0
    for log in Path().glob("*.log"):
        log.unlink()

    def check(folder):
        pairs = [(Path(folder, "mishap", f"seed-{s}"), Path("turn", "mishap", f"seed-{s}")) for s in range(3)]
        return not multiprocessing.active_children() and all(
            results_of(ours, timings=False) == results_of(theirs, timings=False)
            and same_state(load(ours), load(theirs))
            for ours, theirs in pairs
        )

    return check


def tasks_begun(seed):
    return "".join(Path(f"seed-{seed}.log").read_text().split())


@pytest.mark.slow
@pytest.mark.filterwarnings("always:mind the gap")
@pytest.mark.parametrize("start", ["as the system allows", "spawn"])
def test_two_jobs_give_the_results_of_one(crwn, as_in_turn, monkeypatch, start):
    if start == "spawn":
        monkeypatch.setattr(jobs.Pool, "_may_fork", lambda *arguments: False)
    status, printed = crwn(*WORDS, "--jobs", 2, "--out", "c")
    assert status == 0 and as_in_turn("c")
    assert "mishap, seed 2: task 3/3" in printed and printed.count("crwn: warning: mind the gap") == 1
    assert "nothing to mend" not in printed
    assert Path("c/comparison.json").read_text() == Path("turn/comparison.json").read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="jobs are forked only there")
@pytest.mark.slow
def test_jobs_train_after_autograd_has_started_threads_in_the_calling_program(as_in_turn):
    with started("-c", AFTER_AN_EXPORT, *WORDS, "--jobs", 2, "--out", "c") as program:
        finished(program)
    assert as_in_turn("c")


@posix
@pytest.mark.slow
def test_a_killed_worker_is_replaced_and_its_run_goes_on_from_its_checkpoint(crwn, as_in_turn):
    Path("kill-once").touch()
    status, printed = crwn(*WORDS, "--jobs", 2, "--out", "c")
    assert status == 0 and "seed 0 was killed" in printed and as_in_turn("c")
    assert [tasks_begun(seed) for seed in range(3)] == ["0112", "012", "012"]


@pytest.mark.slow
def test_a_run_that_ends_its_process_fails_alone(crwn, as_in_turn):
    Path("exit").touch()
    status, printed = crwn(*WORDS, "--jobs", 2, "--out", "c")
    assert status == 1 and "mishap failed, seed 0: its process ended with status 3" in printed
    Path("exit").unlink()
    assert crwn(*WORDS, "--jobs", 2, "--out", "c")[1].count("already complete") == 2 and as_in_turn("c")


@pytest.mark.slow
def test_a_run_waits_when_memory_is_short(crwn, as_in_turn, monkeypatch):
    monkeypatch.setattr(jobs, "_free_bytes", lambda workers: 0)
    status, printed = crwn(*WORDS, "--jobs", 3, "--out", "c")
    assert status == 0 and printed.count("since memory is short") == 2 and as_in_turn("c")


@posix
@pytest.mark.slow
@pytest.mark.parametrize("event", ["ctrl-c", "the command is killed"])
def test_a_stopped_comparison_leaves_no_process_and_loses_no_task(crwn, as_in_turn, event):
    Path("wait").touch()
    with started("-m", "crwn_avalanche", *WORDS, "--jobs", 2, "--out", "c") as command:
        deadline = time.monotonic() + TIMEOUT
        while len(marks := list(Path().glob("waiting-*"))) < 2:
            assert command.poll() is None and time.monotonic() < deadline
            time.sleep(0.05)
        if event == "ctrl-c":
            os.killpg(command.pid, signal.SIGINT)
        else:
            command.kill()
        printed = command.communicate(timeout=TIMEOUT)[0]  # which ends only once no worker holds the pipe
        for mark in marks:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker = psutil.Process(int(mark.name.split("-")[1]))
                while worker.status() != psutil.STATUS_ZOMBIE:
                    assert time.monotonic() < deadline
    assert "Traceback" not in printed
    assert event != "ctrl-c" or (command.returncode == 130 and "To continue: crwn compare" in printed)
    Path("wait").unlink()
    assert crwn(*WORDS, "--jobs", 2, "--out", "c")[0] == 0 and as_in_turn("c")
    assert [tasks_begun(seed) for seed in range(3)] == ["0112", "0112", "012"]


@pytest.mark.parametrize(
    ("asked", "free_gib", "keys", "expected"),
    [
        (None, 64, {}, 8),
        (None, 7, {}, 3),
        (None, 1, {}, 1),
        (None, 64, {"threads": 3}, 2),
        (None, 64, {"accelerator": "gpu"}, 1),
        (3, 1, {"accelerator": "gpu"}, 3),
        (3, 64, {"devices": 2}, 1),
        (99, 64, {}, 20),
    ],
)
def test_how_many_run_at_once(monkeypatch, asked, free_gib, keys, expected):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 8)
    monkeypatch.setattr(jobs, "_free_bytes", lambda workers: free_gib * 2**30)
    assert jobs.Pool(asked)._how_many([Config(), Config(**keys)], 20) == expected


@pytest.mark.parametrize("keys", [{"model": {"backbone": "a/net"}}, {"data": {"source": "CIFAR100"}}])
def test_what_one_run_fetches_for_all_is_fetched_once(keys):
    first, second, other = (
        jobs.Job(config=Config(**given), order=(place,), work=int, done=lambda outcome: [])
        for place, given in enumerate([keys, keys, {}])
    )
    pool = jobs.Pool(3)
    pool._waiting = [second, other]
    assert pool._take([first]) is other and pool._take([first, other]) is None
    pool._finish(first, None)
    assert pool._take([first]) is second
