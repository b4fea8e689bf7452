"""Two processes on loopback against one."""

import os
import signal
import sys
import time

import psutil
import pytest
from avalanche.training.plugins import ReplayPlugin
from processes import finished, free_port, ranks, started
from scripts import scenarios
from support import largest_difference, results_of, same_state, scalars

from crwn_avalanche import CRWN, PSP, CRWNError, load
from crwn_avalanche.cli import main


def assert_as_one_process(name, folder, root):
    one, mode = scenarios.run(name, root), scenarios.SCENARIOS[name]()[0]
    first, second = (outcomes[name] for outcomes in ranks(folder))
    assert first["mode"] == mode
    assert same_state(first["state"], second["state"])
    assert first["clock"] == one["clock"]
    if mode == "task":
        assert same_state(first["state"], one["state"])
        assert first["curves"] == one["curves"]
    else:
        assert largest_difference(first["state"], one["state"]) < 1e-5
        assert first["curves"].keys() == one["curves"].keys()
        for key, (steps, values) in one["curves"].items():
            assert first["curves"][key] == (steps, pytest.approx(values, abs=1e-5))
    return one, first, second


@pytest.fixture(scope="module")
def script_run(tiny_root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("script")
    with started(scenarios.__file__, tiny_root, folder, "script", *scenarios.SCENARIOS) as process:
        return folder, finished(process)


@pytest.mark.slow
@pytest.mark.parametrize("name", scenarios.SCENARIOS)
def test_two_processes_give_the_results_of_one(script_run, tiny_root, name):
    one, first, second = assert_as_one_process(name, script_run[0], tiny_root)
    if name in ("crwn", "stopping"):
        assert 0 < second["steps here"] == one["steps here"] - first["steps here"]


@pytest.mark.slow
def test_one_set_of_logs_and_the_mode_is_said(script_run):
    folder, printed = script_run
    assert len(list((folder / "events").iterdir())) == 1
    assert [step for step, _ in scalars(folder)["loss/train"]] == [1, 2, 3]
    assert "task-parallel on 2 processes" in printed and "PSPNet share trained weights" in printed


@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["torchrun", "nodes", "notebook"])
def test_other_ways_to_start(tiny_root, tmp_path, launcher):
    command, port = [scenarios.__file__, tiny_root, tmp_path, launcher, "crwn", "psp"], free_port()
    if launcher == "nodes":
        cluster = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        with (
            started(*command, NODE_RANK="0", **cluster) as zero,
            started(*command, NODE_RANK="1", **cluster) as one,
        ):
            finished(zero), finished(one)
    else:
        torchrun = [
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
            f"--master-port={port}",
        ]
        with started(*(torchrun if launcher == "torchrun" else []), *command) as process:
            finished(process)
    assert_as_one_process("crwn", tmp_path, tiny_root)
    assert_as_one_process("psp", tmp_path, tiny_root)


@pytest.mark.slow
def test_the_lightning_module_under_ddp(tiny_root, tmp_path):
    with started(scenarios.__file__, tiny_root, tmp_path, "lightning") as process:
        finished(process)
    for name, one in scenarios.run_lightning(tiny_root).items():
        for outcomes in ranks(tmp_path):
            assert largest_difference(outcomes[name]["state"], one["state"]) < 1e-5
            for key, score in one["scores"].items():
                assert outcomes[name]["scores"][key] == (pytest.approx(score) if "loss" in key else score)


def test_a_mode_that_would_be_wrong_is_refused(monkeypatch):
    with pytest.raises(CRWNError, match="share trained weights"):
        PSP(parallel="task")
    with pytest.raises(CRWNError, match="ReplayPlugin"):
        CRWN(parallel="task", plugins=[ReplayPlugin()])
    monkeypatch.setattr(sys, "ps1", ">>>", raising=False)
    with pytest.raises(CRWNError, match="ddp_notebook"):
        CRWN(devices=2)


@pytest.mark.slow
def test_compare_on_two_devices(tiny_root, tmp_path):
    words = ["compare", "split-mnist", f"--data_root={tiny_root}", "--model.units=200", "--tasks=2"]
    assert main([*words, f"--out={tmp_path / 'two'}", "--devices=2"]) == 0
    assert main([*words, f"--out={tmp_path / 'one'}"]) == 0
    one, two = (tmp_path / name / "split-mnist" / "seed-0" for name in ("one", "two"))
    assert results_of(two)["hardware"]["processes"] == 2
    assert results_of(two)["accuracy_matrix"] == results_of(one)["accuracy_matrix"]


@pytest.mark.slow
@pytest.mark.parametrize("event", ["ctrl-c", "sigterm", "rank 0 dies", "rank 1 dies"])
def test_a_stopped_run_on_two_devices_resumes_on_one(tiny_root, tmp_path, event):
    words = [
        "run",
        "paper/flynet-10d",
        f"--data_root={tiny_root}",
        "--model.expansion=1",
        "--recipe.steps=30",
    ]
    words += ["--report=false", "--tasks=12", "--evaluate=current"]
    out = tmp_path / "stopped"
    with started("-m", "crwn_avalanche", *words, f"--out={out}", "--devices=2") as process:
        while not (out / "results.json").exists():
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.01)
        if event == "ctrl-c":
            os.killpg(process.pid, signal.SIGINT)
        elif event == "rank 1 dies":
            (child,) = psutil.Process(process.pid).children()
            child.kill()
        else:
            process.send_signal(signal.SIGTERM if event == "sigterm" else signal.SIGKILL)
        printed = process.communicate(timeout=60)[0]
    assert process.returncode != 0 and "Traceback" not in printed
    if "dies" not in event:
        assert printed.count(f"To continue: crwn {' '.join(words)} --out={out} --devices=2 --resume") == 1
    assert not results_of(out)["complete"]
    assert main([*words, f"--out={out}", "--resume"]) == main([*words, f"--out={tmp_path / 'whole'}"]) == 0
    assert same_state(load(out), load(tmp_path / "whole"))
    assert results_of(out, timings=False) == results_of(tmp_path / "whole", timings=False)
    assert scalars(out) == scalars(tmp_path / "whole")
