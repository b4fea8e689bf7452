"""The manual's examples run, and its links lead somewhere."""

import dataclasses
import re
import shlex
import sys
import types
from pathlib import Path

import pytest

import crwn_avalanche
from crwn_avalanche import Recipe, cli
from crwn_avalanche.cli._program import parse
from crwn_avalanche.experiments.config.config import KEYS, read_config, shipped_names
from crwn_avalanche.experiments.config.sections import complete

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    found = re.findall(
        rf"(<!-- not run -->\n)?```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.S
    )
    return [code for skipped, code in found if not skipped]


@pytest.fixture(autouse=True)
def workplace(tiny_root, tmp_path, monkeypatch):
    """A folder with a tiny MNIST, where the default budget is short."""
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "MNIST").symlink_to(tiny_root / "MNIST")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    for model in (crwn_avalanche.FlyNet, crwn_avalanche.SupSupNet):
        monkeypatch.setattr(model, "default_recipe", model.default_recipe.replace(steps=2))


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_python_examples(page, monkeypatch):
    module = types.ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    for code in blocks(page, "python"):
        if "onnxruntime" in code:
            pytest.importorskip("onnxruntime")
        exec(compile(code, str(page), "exec"), vars(module))


@pytest.mark.slow
def test_a_new_method_joins_a_comparison(capsys):
    page = ROOT / "docs" / "new-method.md"
    Path("low_rank.py").write_text(blocks(page, "python")[0])
    Path("low-rank.yaml").write_text(blocks(page, "yaml")[0])
    assert cli.main([*shlex.split(blocks(page, "sh")[0])[1:], "--tasks=2", "--recipe.steps=30"]) == 0
    assert crwn_avalanche.load("runs/comparison/low-rank/seed-0").task_labels == [0, 1]
    assert re.search(r"low-rank +│ +[4-9]\d\.\d\d", capsys.readouterr().out)


@each_page
def test_configs_commands_and_links(page):
    for text in blocks(page, "yaml") if page.name != "new-method.md" else ():
        Path("example.yaml").write_text(text, encoding="utf-8")
        assert complete(read_config(Path("example.yaml"))).model["name"]
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        if line.startswith("crwn "):
            words = shlex.split(line, comments=True)[1:]
            args = parse(words)
            assert args.command == words[0]
            assert {key.split(".")[0] for key in args.overrides} <= KEYS.keys()
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target


def test_every_key_config_and_public_name_is_documented():
    keys = (ROOT / "docs" / "config.md").read_text(encoding="utf-8")
    fields = [*KEYS, *(field.name for field in dataclasses.fields(Recipe))]
    assert [
        name for name in fields + shipped_names() if f"`{name}`" not in keys and "paper/" not in name
    ] == []
    names = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    for package in (crwn_avalanche, crwn_avalanche.analysis, crwn_avalanche.report, crwn_avalanche.testing):
        assert [name for name in package.__all__ if f"`{name}`" not in names] == []
