"""A run resumes in another place, and under a later release."""

import os
from pathlib import Path

import pytest
import yaml
from support import results_of


def edit_stored(change):
    config = yaml.safe_load(Path("r/config.yaml").read_text())
    change(config)
    Path("r/config.yaml").write_text(yaml.safe_dump(config))


@pytest.mark.parametrize("config", [[], ["exp.yaml"]])
def test_a_moved_project_resumes_and_reports(crwn, config):
    crwn("run", "exp.yaml", "--out", "r", "--tasks", 1)
    if config:  # as the first release stored it
        edit_stored(lambda stored: stored["data"].update(path=str(Path("tasks.npz").absolute())))
    os.chdir(Path.cwd().rename(Path.cwd().with_name("moved")))
    assert crwn("run", *config, "--out", "r", "--resume", "--tasks", 2)[0] == 0
    assert len(results_of(Path("r"))["accuracy_matrix"]) == 2
    os.chdir(Path.cwd().rename(Path.cwd().with_name("again")).parent)
    assert crwn("report", "again/r")[0] == 0
    assert "cannot be read" not in Path("again/r/report.html").read_text(encoding="utf-8")


def test_a_key_that_a_stored_config_lacks_has_its_default(crwn):
    crwn("run", "exp.yaml", "--out", "r", "--tasks", 1)

    def forget(stored):
        del (
            stored["threads"],
            stored["recipe"]["loss"],
            stored["model"]["encoder"],
            stored["data"]["test_size"],
        )

    edit_stored(forget)
    refusal = crwn("run", "exp.yaml", "--out", "r", "--resume", "--data.test_size", 0.5)[1]
    assert "data.test_size was 0.2 and is now 0.5" in refusal
    assert crwn("run", "exp.yaml", "--out", "r", "--resume")[0] == 0


@pytest.mark.parametrize("config", [[], ["exp.yaml"]])
def test_a_run_keeps_a_default_that_has_changed_since(crwn, config):
    crwn("run", "exp.yaml", "--out", "r", "--tasks", 1, "--model.encoder", "gaussian")
    edit_stored(lambda stored: stored["model"].pop("encoder"))
    edit_stored(lambda stored: stored.update(kept_defaults={"model.encoder": "gaussian"}))
    assert crwn("run", *config, "--out", "r", "--resume", "--tasks", 2)[0] == 0
    assert "encoder: gaussian" in Path("r/config.yaml").read_text()
