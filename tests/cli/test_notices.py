"""A command shows warnings as one line each, and keeps the libraries' own notices to itself."""

import logging
import os
import subprocess
import sys
import warnings

import avalanche
import pytest

from crwn_avalanche import CRWNWarning, cli
from crwn_avalanche.cli import list as list_command


@pytest.fixture
def stderr_of(monkeypatch, capsys):
    monkeypatch.setattr(sys, "warnoptions", [])

    def run(action):
        monkeypatch.setattr(list_command, "execute", lambda args: action())
        with warnings.catch_warnings():
            warnings.simplefilter("always")
            assert cli.main(["list"]) == 0
        return capsys.readouterr().err

    return run


def warn_of_everything():
    for _ in range(2):
        warnings.warn_explicit("ours,\nin two lines", CRWNWarning, avalanche.__file__, 1)
    warnings.warn_explicit("of a user's plugin", UserWarning, "avalanche/plugin.py", 1)
    warnings.warn_explicit("internal", UserWarning, avalanche.__file__, 1)
    warnings.warn_explicit("outdated", FutureWarning, "other.py", 1)


def test_only_warnings_that_concern_the_user_are_shown_and_each_once(stderr_of):
    expected = "crwn: warning: ours, in two lines\ncrwn: warning: of a user's plugin\n"
    assert stderr_of(warn_of_everything) == expected


def test_whoever_asks_python_for_warnings_gets_them_all(stderr_of):
    sys.warnoptions.append("default")
    assert stderr_of(warn_of_everything).splitlines()[2:] == [
        "crwn: warning: internal",
        "crwn: warning: outdated",
    ]


def test_the_libraries_are_quiet_only_during_the_command_and_a_users_setting_holds(stderr_of, monkeypatch):
    monkeypatch.setenv("HF_HUB_VERBOSITY", "info")
    monkeypatch.delenv("HF_HUB_DISABLE_PROGRESS_BARS", raising=False)
    logger, seen = logging.getLogger("lightning.fabric.utilities.distributed"), []

    def look():
        hub = [os.environ.get(name) for name in ("HF_HUB_VERBOSITY", "HF_HUB_DISABLE_PROGRESS_BARS")]
        seen.append([logger.isEnabledFor(logging.WARNING), *hub])

    stderr_of(look)
    look()
    assert seen == [[False, "info", "1"], [True, "info", None]]


@pytest.mark.slow
def test_a_first_run_prints_nothing_from_the_libraries(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONWARNINGS", raising=False)
    # Lightning announces mixed precision, if it is let.
    flags = (
        "--tasks=1",
        "--recipe.steps=2",
        "--precision=bf16-mixed",
        "--report=false",
        f"--out={tmp_path}/run",
    )
    done = subprocess.run([sys.executable, "-m", "crwn_avalanche", "run", *flags], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert done.stdout.startswith(b"This is a sample of MNIST")


def test_an_idle_gpu_is_mentioned_unless_the_cpu_was_asked_for(crwn, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("crwn_avalanche.experiments.run.runner.Run.execute", lambda *given, **named: None)
    said = [
        crwn("run", "exp.yaml", *flags)[1].count("--accelerator gpu") for flags in ([], ["--accelerator=cpu"])
    ]
    assert said == [1, 0]
