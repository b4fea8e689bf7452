"""A new method is one file, and no edit elsewhere."""

import sys

import crwn_avalanche.models
from crwn_avalanche import load
from crwn_avalanche._utils import registry
from crwn_avalanche.cli import main

METHOD = """
import torch
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche._utils.registry import register

@register("model")
class Heads(ContinualModel):
    def make_task(self, generator):
        return torch.nn.ParameterDict({"weight": torch.zeros(self.in_features, self.num_classes)})

    def forward_task(self, features, task):
        return features @ task["weight"]
"""


def test_a_file_in_models_is_listed_run_and_loaded(tiny_root, tmp_path, monkeypatch, capsys, undrawn):
    (tmp_path / "heads.py").write_text(METHOD)
    (tmp_path / "heads.yaml").write_text("model: Heads")
    monkeypatch.setattr(crwn_avalanche.models, "__path__", [*crwn_avalanche.models.__path__, str(tmp_path)])
    monkeypatch.setitem(registry._ENTRIES, "model", registry.registered("model"))
    registry._import_all.cache_clear()
    try:
        assert main(["list"]) == 0 and "Heads" in capsys.readouterr().out
        words = ["--tasks=1", "--recipe.steps=2", "--report=false", f"--data_root={tiny_root}"]
        assert main(["run", str(tmp_path / "heads.yaml"), *words, f"--out={tmp_path / 'run'}"]) == 0
        assert type(load(tmp_path / "run")).__name__ == "Heads"
    finally:
        sys.modules.pop("crwn_avalanche.models.heads", None)
