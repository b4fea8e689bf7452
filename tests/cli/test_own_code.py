"""Runs of a user's method from before and after an edit of its code are never mixed."""

import importlib
import json
import sys
from pathlib import Path

import pytest
from support import results_of

FILES = {
    "own_model.py": """
import torch
from crwn_avalanche import ContinualModel
from own_parts import scale

class Mine(ContinualModel):
    def make_task(self, generator):
        return torch.nn.ParameterDict({"weight": torch.zeros(self.in_features, self.num_classes)})

    def forward_task(self, features, task):
        from own_parts.late import SHIFT
        return scale.SCALE * features @ task["weight"] + SHIFT
""",
    "own_parts/__init__.py": "",
    "own_parts/scale.py": "from .base import BASE\nSCALE = BASE\n",
    "own_parts/base.py": "BASE = 1\n",
    "own_parts/late.py": "SHIFT = 0\n",
    "own_parts/unused.py": "UNUSED = 0\n",
    "own_strategy_.py": "from crwn_avalanche import CRWN\nclass Mine(CRWN): pass\n",
    "own_plugin.py": "from avalanche.core import SupervisedPlugin\nclass Mine(SupervisedPlugin): pass\n",
    "own_data.py": "from crwn_avalanche import NpzTasks\ndef tasks(): return NpzTasks('tasks.npz')\n",
}
NAMES = ["own_strategy_.Mine", "own_model.Mine", "own_data.tasks", "own_plugin.Mine"]


def forget_modules():
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]
    importlib.invalidate_caches()


def edit(file, text):
    Path(file).write_text(text + FILES[file])
    forget_modules()  # as the next command would


@pytest.fixture(autouse=True)
def project(crwn, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("own_parts").mkdir()
    for file in FILES:
        edit(file, "")
    config = json.loads(Path("exp.yaml").read_text())
    config |= {"strategy": {"name": NAMES[0], "plugins": [NAMES[3]]}, "model": NAMES[1], "data": NAMES[2]}
    Path("exp.yaml").write_text(json.dumps(config))
    yield
    forget_modules()


def test_a_run_resumes_only_with_the_code_that_began_it(crwn):
    status, printed = crwn("run", "exp.yaml", "--out", "r", "--tasks", 1)
    assert status == 0, printed
    assert list(results_of(Path("r"))["code"]) == NAMES
    for file, name in [
        *((f"{name.partition('.')[0]}.py", name) for name in NAMES),
        *((f"own_parts/{part}.py", "own_model.Mine") for part in ("__init__", "scale", "base", "late")),
    ]:
        edit(file, "EDITED = 1\n")
        status, printed = crwn("run", "exp.yaml", "--out", "r", "--resume")
        assert status == 1 and f"before an edit of the code of {name}\n" in printed, file
        edit(file, "")
    edit("own_model.py", '"""A docstring."""\n\n\n# A comment.\n')
    edit("own_parts/unused.py", "EDITED = 1\n")
    assert crwn("run", "exp.yaml", "--out", "r", "--resume", "--tasks", 2)[0] == 0
    Path("r/results.json").unlink()  # the checkpoint knows too
    edit("own_model.py", "EDITED = 1\n")
    assert "before an edit" in crwn("run", "exp.yaml", "--out", "r", "--resume")[1]


def test_a_comparison_neither_reuses_nor_averages_a_run_from_before_an_edit(crwn):
    words = ["compare", "exp.yaml", "--out", "c", "--tasks", 1, "--jobs", 1, "--seeds"]
    assert crwn(*words, 0)[0] == 0
    before = results_of(Path("c/exp/seed-0"))["code"]
    edit("own_parts/base.py", "EDITED = 1\n")
    for more in ([0], [1], [1, "--overwrite"]):
        status, printed = crwn(*words, *more)
        assert status == 1 and "before an edit of the code of own_model.Mine" in printed
    assert crwn(*words, 0, 1, "--overwrite")[0] == 0
    assert results_of(Path("c/exp/seed-0"))["code"] == results_of(Path("c/exp/seed-1"))["code"] != before
