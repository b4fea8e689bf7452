import dataclasses
import subprocess
import sys

import pytest

from crwn_avalanche import CRWNError
from crwn_avalanche.experiment import build
from crwn_avalanche.experiment.config import SHIPPED, find_configs, read_config, shipped_names
from crwn_avalanche.experiment.runner import Run

CLEAN = "name: é\nseed: 10\ndata_root: {root}\nrecipe:\n  lr: 0.001\n  epochs: 2\nmodel:\n  name: FlyNet\n"


def read(tmp_path, content, **overrides):
    path = tmp_path / "config.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return dataclasses.asdict(build.complete(read_config(path, overrides)))


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("0.001", "1e-3"),
        lambda text: text.replace("0.001", "1.0E-3"),
        lambda text: text.replace("seed: 10", "seed: 010"),
        lambda text: text.replace("model:\n  name:", "model:"),
        lambda text: f"---\n# a comment\n{text}data:\n\n",
    ],
)
def test_a_file_as_people_save_it(tmp_path, save):
    clean = CLEAN.format(root=tmp_path / "data")
    assert read(tmp_path, save(clean)) == read(tmp_path, clean)
    assert read(tmp_path, clean)["recipe"] == {"lr": 0.001, "epochs": 2}


def test_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path.parent)
    for root in ("~/data", "data", "./other/../data"):
        assert read(tmp_path, CLEAN.format(root=root))["data_root"] == str(tmp_path / "data")
    assert read(tmp_path, "seed: 1", data_root="data")["data_root"] == str(tmp_path.parent / "data")


def test_flags_take_their_keys_types(tmp_path):
    flags = {
        "recipe.steps": "5",
        "recipe.lr": "1e-2",
        "name": "123",
        "data.angles": "[0, 7.5]",
        "devices": "2",
    }
    config = read(
        tmp_path,
        CLEAN.format(root="data") + "published: 90",
        **flags,
        **{"strategy.router": "true", "model.units": "null"},
    )
    assert (config["recipe"], config["name"], config["devices"]) == ({"lr": 0.01, "steps": 5}, "123", 2)
    assert (config["data"]["angles"], config["strategy"]["router"]) == ([0, 7.5], True)
    assert config["published"] is config["model"]["units"] is None


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("seed: 1\nseed: 2", "'seed' is given twice, on lines 1 and 2"),
        ("recipe: {lr: 1, lr: 2}", "'lr' is given twice"),
        ("sead: 1", "unknown key sead. Did you mean 'seed'"),
        ("model: {expansoin: 1}", "model.expansoin for FlyNet. Did you mean 'expansion'"),
        ("epochs: 1", "Did you mean 'recipe.epochs'"),
        ("model: mlp", "Did you mean 'MLP'"),
        ("recipe: {lr:1}", "space after the colon"),
        ("seed:1", "with the space"),
        ("data: photos", r"^(?!.*DatasetTasks).*name: FolderTasks, path"),
        ("model: FlyNett", "Did you mean 'FlyNet'"),
        ("model: os.system", "not a ContinualModel"),
        ("strategy: EWC", "strategy.ewc_lambda is missing"),
        ("seed: 1.5", "seed must be a whole number, not 1.5"),
        ("seed: true", "seed must be a whole number, not True"),
        ("seed:", "seed must be a whole number"),
        ("recipe: {lr: fast}", "recipe.lr must be a number, not 'fast'"),
        ("recipe: [1]", "recipe must be lines of"),
        ("tasks: 0", "tasks must be a whole number of at least 1"),
        ("evaluate: some", "all, seen, current"),
        ("format_version: 2", "newer"),
        ("seed: [", "not valid YAML: line 1"),
        ("seed: !!python/object/apply:len [[]]", "not valid YAML"),
        (b"name: \xe9", "not UTF-8"),
        ("", "empty"),
        ("- 1", "key: value"),
        pytest.param("#" * 300_000, "larger than", id="large"),
        pytest.param("a: " + "[" * 5000, "nested", id="deep"),
        ("a: &a [*a]", "aliases"),
    ],
)
def test_errors_name_the_cause(tmp_path, content, cause):
    with pytest.raises(CRWNError, match=cause):
        read(tmp_path, content)


@pytest.mark.parametrize("name", shipped_names())
def test_every_shipped_config_builds(name, tiny_root):
    config = read_config(SHIPPED / f"{name}.yaml", {} if name == "sample" else {"data_root": str(tiny_root)})
    run = Run(config)
    assert build.build_strategy(run.config, run.model).model is run.model
    assert bool(run.config.data["sample"]) == (name == "sample")


def test_the_papers_table_has_13_rows():
    assert sum(read_config(path).published > 89 for path in find_configs("paper")) == 13


def test_help_does_not_import_torch():
    command = [sys.executable, "-X", "importtime", "-m", "crwn_avalanche", "run", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--data_root" in done.stdout
    assert "crwn_avalanche.cli" in done.stderr and "torch" not in done.stderr


def test_the_subpackages_come_with_the_package():
    code = "import crwn_avalanche as crwn; print(crwn.analysis.phylogeny.__name__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "phylogeny"
