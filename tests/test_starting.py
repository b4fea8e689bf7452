"""The other ranks of a command start before its imports, and never outlive a run that they have not joined."""

import os
import sys
import types
from unittest import mock

import pytest

from crwn_avalanche._utils import starting


@pytest.fixture
def popen(monkeypatch):
    """A fresh command, whose processes are stand-ins."""
    main = types.SimpleNamespace(__spec__=types.SimpleNamespace(name="crwn_avalanche.__main__"))
    fresh = types.SimpleNamespace(modules={"__main__": main}, argv=["crwn", "run"], executable=sys.executable)
    monkeypatch.setattr(starting, "sys", fresh)
    with mock.patch.dict(os.environ, clear=True), mock.patch.object(starting.subprocess, "Popen") as popen:
        yield popen


def test_lightning_takes_over_the_ranks_that_are_under_way(popen):
    launcher = types.SimpleNamespace(procs=[])
    with starting.other_ranks_started(3):
        assert popen.call_args.args == ([sys.executable, "-m", "crwn_avalanche.__main__", "run"],)
        starting.hand_over(launcher)
        launcher._call_children_scripts()
    environments = [dict(os.environ), *(call.kwargs["env"] for call in popen.call_args_list)]
    assert [each.pop("LOCAL_RANK") for each in environments] == ["0", "1", "2"]
    assert environments[0] == environments[1] == environments[2] and os.environ["WORLD_SIZE"] == "3"
    assert len(launcher.procs) == 2 and not popen.return_value.kill.called


def test_a_refused_run_stops_them(popen):
    with pytest.raises(ValueError, match="bad config"), starting.other_ranks_started(2):
        raise ValueError("bad config")
    assert popen.return_value.kill.call_count == 1 and not os.environ.keys() - {"PYTEST_CURRENT_TEST"}


@pytest.mark.parametrize("variable", ["LOCAL_RANK", "SLURM_NTASKS", "MASTER_PORT"])
def test_under_a_launcher_nothing_is_started(popen, variable):
    os.environ[variable] = "1"
    with starting.other_ranks_started(2):
        assert not popen.called
