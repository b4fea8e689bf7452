"""Several runs at once give what they give in turn, whatever befalls their processes."""

import contextlib
import functools
import json
import logging
import os
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import joblib
import psutil
import pytest
import torch
from processes import TIMEOUT, started
from support import results_of, same_state

from crwn_avalanche import CRWNError, load
from crwn_avalanche.experiments.compare import compare
from crwn_avalanche.experiments.config.config import Config
from crwn_avalanche.experiments.jobs import pool as pools
from crwn_avalanche.experiments.jobs import worker
from crwn_avalanche.experiments.jobs.pool import Job, Pool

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
        warnings.warn_explicit("nothing to fix", UserWarning, avalanche.__file__, 1)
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
        workers = [child for child in psutil.Process().children() if "LokyProcess" in str(child.cmdline())]
        return not workers and all(
            results_of(ours, timings=False) == results_of(theirs, timings=False)
            and same_state(load(ours), load(theirs))
            for ours, theirs in pairs
        )

    return check


def tasks_begun(seed):
    return "".join(Path(f"seed-{seed}.log").read_text().split())


def wait_for(condition):
    deadline = time.monotonic() + TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def waiting_workers(count):
    """The processes of the runs that wait before their second task, once there are so many."""
    wait_for(lambda: len(list(Path().glob("waiting-*"))) >= count)
    return [psutil.Process(int(mark.name.split("-")[1])) for mark in Path().glob("waiting-*")]


def have_ended(processes):
    def has_ended(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(has_ended, processes))


@posix
@pytest.mark.slow
@pytest.mark.filterwarnings("always:mind the gap")
def test_a_killed_worker_leaves_the_others_alone_and_its_run_goes_on(crwn, as_in_turn):
    Path("kill-once").touch()
    for module in ("joblib", "multiprocessing", "yaml"):  # as a folder from a stranger might hold
        Path(f"{module}.py").write_text("open('ran', 'w')\nraise ImportError\n")
    status, printed = crwn(*WORDS, "--jobs", 2, "--out", "c")
    assert status == 0 and "seed 0: its process was killed" in printed and as_in_turn("c")
    assert [tasks_begun(seed) for seed in range(3)] == ["0112", "012", "012"]
    assert "mishap, seed 2: task 3/3" in printed and printed.count("crwn: warning: mind the gap") == 1
    assert "nothing to fix" not in printed and not Path("ran").exists()
    assert Path("c/comparison.json").read_text() == Path("turn/comparison.json").read_text()


@pytest.mark.slow
def test_a_run_that_ends_its_process_fails_alone(crwn, as_in_turn):
    Path("exit").touch()
    status, printed = crwn(*WORDS[:-1], "--jobs", 2, "--out", "c")
    assert status == 1 and "mishap, seed 0 failed: its process crashed" in printed
    assert [tasks_begun(seed) for seed in range(2)] == ["01", "012"]
    Path("exit").unlink()
    assert crwn(*WORDS, "--out", "c")[1].count("already complete") == 1 and as_in_turn("c")


@posix
@pytest.mark.slow
@pytest.mark.parametrize("event", ["ctrl-c", "the command is killed"])
def test_a_stopped_comparison_leaves_no_process_and_loses_no_task(crwn, as_in_turn, event):
    Path("wait").touch()
    with started("-m", "crwn_avalanche", *WORDS, "--jobs", 2, "--out", "c") as command:
        workers = waiting_workers(2)
        if event == "ctrl-c":
            os.killpg(command.pid, signal.SIGINT)
        else:
            command.kill()
        printed = command.communicate(timeout=TIMEOUT)[0]  # which ends only once no worker holds the pipe
        wait_for(lambda: have_ended(workers))
    assert "Traceback" not in printed
    assert event != "ctrl-c" or (command.returncode == 130 and "To continue: crwn compare" in printed)
    Path("wait").unlink()
    assert crwn(*WORDS, "--out", "c")[0] == 0 and as_in_turn("c")
    assert [tasks_begun(seed) for seed in range(3)] == ["0112", "0112", "012"]


@pytest.fixture
def start_cluster(tmp_path, monkeypatch):
    """Starts a Dask cluster on the loopback, whose workers have another working folder than the project."""
    distributed = pytest.importorskip("distributed")

    def start(workers, threads):
        with monkeypatch.context() as patch:
            patch.chdir(tmp_path)
            cluster = distributed.LocalCluster(
                n_workers=workers,
                threads_per_worker=threads,
                host="127.0.0.1",
                dashboard_address=None,
                scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
                local_directory=str(tmp_path),
                silence_logs=logging.CRITICAL,
            )
        return clusters.enter_context(cluster)

    with contextlib.ExitStack() as clusters:
        yield start


@posix
@pytest.mark.slow
@pytest.mark.filterwarnings("always:mind the gap")
def test_a_cluster_that_loses_a_worker_gives_the_results_of_one_job(crwn, as_in_turn, start_cluster):
    def kill_a_dask_worker():
        try:
            victim = waiting_workers(1)[0]
            victim.parent().kill()
            wait_for(lambda: have_ended([victim]))
        finally:
            Path("wait").unlink()

    cluster = start_cluster(workers=2, threads=2)
    Path("wait").touch()
    with ThreadPoolExecutor() as thread:
        killing = thread.submit(kill_a_dask_worker)
        status, printed = crwn(*WORDS, "--scheduler", cluster.scheduler_address, "--out", "c")
    killing.result()
    assert status == 0 and as_in_turn("c"), printed
    # The Dask worker's other thread may have had a run that was still in its first task.
    assert {"0112"} <= {tasks_begun(seed) for seed in range(3)} <= {"0112", "0012", "012"}
    assert "mishap, seed 2: task 3/3" in printed and printed.count("crwn: warning: mind the gap") == 1


@posix
@pytest.mark.slow
def test_a_killed_search_ends_its_trial_on_the_cluster_and_goes_on_there(crwn, as_in_turn, start_cluster):
    words = ["tune", "mishap.yaml", "--trials", 5, "--out"]
    remote = ["--scheduler", start_cluster(workers=1, threads=1).scheduler_address]
    assert crwn(*words, "here")[0] == 0
    Path("wait").touch()
    with started("-m", "crwn_avalanche", *words, "there", *remote) as command:
        workers = waiting_workers(1)
        command.kill()
        wait_for(lambda: have_ended(workers))
    Path("wait").unlink()
    assert crwn(*words, "there", *remote)[0] == 0
    here, there = (json.loads(Path(out, "search.json").read_text())["trials"] for out in ("here", "there"))
    assert [trial | {"seconds": 0} for trial in here] == [trial | {"seconds": 0} for trial in there]


def test_a_lost_scheduler_ends_the_command(crwn, start_cluster):
    empty = start_cluster(workers=0, threads=1)
    with ThreadPoolExecutor() as thread:
        closing = thread.submit(lambda: (wait_for(lambda: empty.scheduler.tasks), empty.close()))
        status, printed = crwn("compare", "exp.yaml", "--scheduler", empty.scheduler_address)
    closing.result()
    assert status == 1 and "Waiting for the cluster's first worker" in printed
    assert "lost the scheduler" in printed


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["compare", "--scheduler", "CLOSED"], "cannot reach a Dask scheduler at tcp://127.0.0.1"),
        (["tune", "--scheduler", "tpc://127.0.0.1:1"], "give its address as tcp://HOST:PORT"),
        (["tune", "--scheduler", ""], "--scheduler is empty"),
        (["compare", "--scheduler", "CLOSED", "--devices", 2], "gives each job one device"),
    ],
)
def test_a_cluster_that_cannot_be_used_is_refused_before_anything_is_written(crwn, words, cause):
    pytest.importorskip("distributed")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # bound, so nothing else can listen there
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        status, printed = crwn(*(address if word == "CLOSED" else word for word in words), "exp.yaml")
    assert status == 1 and cause in printed and printed.count("\n") == 1 and not Path("runs").exists()


def test_a_worker_that_does_not_see_the_comparison_says_so(tmp_path):
    with pytest.raises(CRWNError, match="an --out that all machines share"):
        compare._run(Config(), {0: tmp_path / "exp" / "seed-0"})


@pytest.mark.slow
def test_a_worker_that_was_idle_for_long_exits_and_is_replaced(monkeypatch):
    monkeypatch.setattr(worker, "_IDLE_SECONDS", 0.1)
    pids = []

    def done(pid):
        pids.append(pid)
        wait_for(lambda: not psutil.pid_exists(pid))
        return [job] if len(pids) == 1 else []

    job = Job(config=Config(), order=(0,), work=os.getpid, done=done)
    with Pool(2) as pool:
        pool.run([job], 2)
    assert len({*pids, os.getpid()}) == 3


@pytest.mark.slow
def test_each_job_gets_a_gpu_of_its_own(crwn, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,GPU-7")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(joblib, "cpu_count", lambda: 8)
    monkeypatch.setattr(pools, "_BYTES_A_JOB", 1)
    seen, work = {}, functools.partial(os.getenv, "CUDA_VISIBLE_DEVICES")

    def job(number):
        def done(outcome):
            seen[number] = outcome
            return []

        return Job(config=Config(accelerator="cuda"), order=(number,), work=work, done=done)

    with Pool() as pool:
        pool.run(map(job, range(5)), 5)
    assert {seen[0], seen[1]} == {*seen.values()} == {"5", "GPU-7"} and len(seen) == 5


@pytest.mark.parametrize(
    ("asked", "free_gib", "keys", "expected"),
    [
        (None, 64, {}, 8),
        (None, 7, {}, 3),
        (None, 1, {}, 1),
        (None, 64, {"threads": 3}, 2),
        (None, 64, {"accelerator": "gpu"}, 4),
        (None, 64, {"accelerator": "mps"}, 1),
        (6, 1, {"accelerator": "gpu"}, 6),
        (3, 64, {"devices": 2}, 1),
        (99, 64, {}, 20),
    ],
)
def test_how_many_run_at_once(monkeypatch, asked, free_gib, keys, expected):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(joblib, "cpu_count", lambda: 8)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=free_gib * 2**30))
    monkeypatch.setattr(pools, "machine_memory", lambda: 2**40)
    assert Pool(asked).width([Config(), Config(**keys)], 20) == expected


@pytest.mark.parametrize("keys", [{"model": {"backbone": "a/net"}}, {"data": {"source": "CIFAR100"}}])
def test_what_one_run_fetches_for_all_is_fetched_once(keys):
    first, second, third, other = waiting = [
        Job(config=Config(**given), order=(place,), work=int, done=lambda outcome: [])
        for place, given in enumerate([keys, keys, keys, {}])
    ]
    pool = Pool()
    assert pool._take(waiting, [], 4) == [first, other] and not pool._take(waiting, [first], 4)
    pool._finish(first, None)
    assert pool._take(waiting, [], 4) == [second, third]
