"""The manual's examples run, and its links lead somewhere."""

import dataclasses
import re
import shlex
import sys
import types
from pathlib import Path

import pytest

import crwn_avalanche
from crwn_avalanche import CRWNError, Recipe, cli
from crwn_avalanche.cli._program import parse
from crwn_avalanche.experiments.config.config import KEYS, find_configs, read_config, shipped_names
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


def expanded(word):
    """What a shell makes of braces."""
    if not (found := re.search(r"\{([^{} ]*,[^{} ]*)\}", word)):
        return [word]
    return [each for part in found[1].split(",") for each in expanded(word.replace(found[0], part, 1))]


def check_command(line, own_config="seed: 0"):
    """Parse a command, and check its flags against each config that it names, without running anything."""
    args = parse([each for word in shlex.split(line, comments=True)[1:] for each in expanded(word)])
    if args.command not in ("run", "compare", "tune"):
        return
    Path("own.yaml").write_text(own_config, encoding="utf-8")
    sweeps = dict(sweep.split("=", 1) for sweep in getattr(args, "sweep", ()))
    flags = args.overrides | {key: values.split(",")[0] for key, values in sweeps.items()}
    for name in getattr(args, "configs", None) or [args.config or "sample"]:
        for path in find_configs("own.yaml" if name.endswith(".yaml") else name):
            complete(read_config(path, flags))


@each_page
def test_configs_and_commands_name_real_keys(page):
    configs = blocks(page, "yaml") if page.name != "new-method.md" else []  # those have own tests
    for text in configs:
        check_command("crwn run example.yaml", text)
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        if line.startswith("crwn "):
            check_command(line, *configs[:1])


@pytest.mark.parametrize(
    "line",
    [
        "crwn run local-10d --recipe.lrr 0.1",
        "crwn run --model.widht 8",
        "crwn run my.yaml --recipe.lr fast",
        "crwn compare paper/flynet-{10,15}d",
        "crwn compare naive replay --strategy.mem_size 5",
        "crwn compare replay --sweep strategy.memory=1,2",
        "crwn predict DIR digit.png --tsak 1",
        "crwn train local-10d",
    ],
)
def test_a_wrong_command_would_be_noticed(line):
    with pytest.raises((CRWNError, SystemExit)):
        check_command(line)


@each_page
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_every_key_config_and_public_name_is_documented():
    keys = (ROOT / "docs" / "config.md").read_text(encoding="utf-8")
    fields = [*KEYS, *(field.name for field in dataclasses.fields(Recipe))]
    assert [
        name for name in fields + shipped_names() if f"`{name}`" not in keys and "paper/" not in name
    ] == []
    names = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    for package in (crwn_avalanche, crwn_avalanche.analysis, crwn_avalanche.report, crwn_avalanche.testing):
        assert [name for name in package.__all__ if f"`{name}`" not in names] == []
