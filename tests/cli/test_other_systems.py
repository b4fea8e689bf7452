"""SLURM and Windows, as far as they can be played on this system."""

import importlib.machinery
import json
import os
import sys
import types
from pathlib import Path

import pytest
import torch
from lightning.fabric.strategies.launchers.subprocess_script import _basic_subprocess_cmd


@pytest.mark.parametrize(
    ("rank", "joined", "speaks"), [("0", True, True), ("1", True, False), ("1", False, True)]
)
def test_under_slurm_one_process_of_a_run_speaks(crwn, monkeypatch, rank, joined, speaks):
    exits = []
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    monkeypatch.setenv("SLURM_LOCALID", rank)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: joined)
    monkeypatch.setattr(os, "_exit", exits.append)
    status, printed = crwn("run", "absent.yaml")
    assert (status, "crwn: error" in printed, exits) == (1, speaks, [1] * joined)


@pytest.mark.parametrize(
    ("program", "name", "again"),
    [
        ("Scripts/crwn", "__main__", ["-m", "crwn_avalanche.__main__"]),
        ("Scripts/crwn.exe", "__main__", ["-m", "crwn_avalanche.__main__"]),
        ("mine.py", "mine", ["-m", "mine"]),
    ],
)
def test_other_processes_can_be_started_from_the_windows_launcher(crwn, monkeypatch, program, name, again):
    module = types.ModuleType("__main__")
    module.__spec__ = importlib.machinery.ModuleSpec(name, None)
    monkeypatch.setitem(sys.modules, "__main__", module)
    monkeypatch.setattr(sys, "argv", [program, "run"])
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    crwn("run", "absent.yaml")
    assert _basic_subprocess_cmd() == [sys.executable, *again, "run"]


def test_a_csv_that_is_open_in_a_spreadsheet_does_not_end_the_run(crwn, monkeypatch):
    replace = Path.replace

    def locked(partial, path):
        if path.suffix == ".csv" and path.exists():
            raise PermissionError(13, "Access is denied")
        return replace(partial, path)

    monkeypatch.setattr(Path, "replace", locked)
    status, printed = crwn("run", "exp.yaml", "--out=run")
    assert status == 0 and "accuracy.csv is open in another program" in printed
    assert json.loads(Path("run/results.json").read_text())["complete"]
    assert len(Path("run/accuracy.csv").read_text().splitlines()) == 2 and not [
        *Path("run").glob(".*partial")
    ]
