"""What a run is, as read from a file and the command line. Needs no torch."""

import dataclasses
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from crwn_avalanche.errors import CRWNError, check_choice, check_int, suggest
from crwn_avalanche.experiment.arguments import Flag, checked, parameters_of
from crwn_avalanche.experiment.yaml_file import read_yaml
from crwn_avalanche.storage.files import check_version

FORMAT_VERSION = 1
SECTIONS = ("strategy", "model", "data", "recipe")
# Keys that people expect at the top.
_MISPLACED = {
    **{key: f"recipe.{key}" for key in ("epochs", "steps", "lr", "batch_size", "optimizer")},
    "router": "strategy.router",
    "backbone": "model.backbone",
    "encoder": "model.encoder",
}

_PACKAGE = Path(__file__).parent.parent
# Inside the package once it is installed, beside it in a checkout.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


@dataclasses.dataclass(kw_only=True)
class Config:
    """See docs/config.md. The four sections are checked later, against what they name."""

    format_version: int = FORMAT_VERSION
    name: str = "run"
    seed: int = 0
    data_root: Path | str | None = None
    tasks: int | None = None
    evaluate: str = "seen"
    split: str = "test"
    strategy: dict[str, Any] = dataclasses.field(default_factory=dict)
    model: dict[str, Any] = dataclasses.field(default_factory=dict)
    data: dict[str, Any] = dataclasses.field(default_factory=dict)
    recipe: dict[str, Any] = dataclasses.field(default_factory=dict)
    accelerator: str = "cpu"
    devices: int | list[int] | str = 1
    num_nodes: int = 1
    precision: str | int = "32-true"
    parallel: str = "auto"
    threads: int = 1
    report: bool = True
    published: float | None = None
    published_deviation: float | None = None

    def __post_init__(self) -> None:
        self.folder = Path.cwd()  # what relative paths in the sections start from
        if not self.name.strip():
            raise CRWNError("name must not be empty")
        check_int("seed", self.seed, 0)
        for name in ("tasks", "num_nodes", "threads", "devices"):
            if isinstance(getattr(self, name), int):
                check_int(name, getattr(self, name))
        check_choice("evaluate", self.evaluate, ("all", "seen", "current"))
        check_choice("split", self.split, ("test", "valid"))
        check_choice("parallel", self.parallel, ("auto", "task", "data"))


def shipped_names() -> list[str]:
    return [path.relative_to(SHIPPED).with_suffix("").as_posix() for path in _in_order(SHIPPED, "**/*.yaml")]


def find_configs(name: str) -> list[Path]:
    """The file or shipped config of this name, or those of a folder."""
    own = Path(name).expanduser()
    for path in (own, SHIPPED / f"{name}.yaml", SHIPPED / name):
        if path.is_file():
            return [path]
    for path in (own, SHIPPED / name):
        if files := _in_order(path, "*.y*ml"):
            return files
    raise CRWNError(f"{name} is neither a file nor a shipped config. {suggest(name, shipped_names())}")


def _in_order(folder: Path, pattern: str) -> list[Path]:
    return sorted(folder.glob(pattern), key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(9), str(path)))


def read_config(path: Path, overrides: Mapping[str, str] | None = None) -> Config:
    """``overrides`` are text by dotted key, as the command line gives them."""
    values = {"name": path.stem, **read_yaml(path)}
    if isinstance(values.get("format_version"), int):
        check_version(path, values["format_version"], FORMAT_VERSION)
    for section in SECTIONS:
        given = values.get(section)
        values[section] = {"name": given} if isinstance(given, str) else {} if given is None else given
    for key, text in (overrides or {}).items():
        _override(values, key, Flag(text))
    if key := next((key for key in _MISPLACED if key in values), ""):
        raise CRWNError(f"unknown key {key}. Did you mean '{_MISPLACED[key]}'?")
    folder = Path.cwd() if path.is_relative_to(SHIPPED) else path.absolute().parent
    config = Config(**checked(values, parameters_of(Config), "", folder))
    config.folder = folder
    # So that a config can name a class in a file of the user's.
    sys.path += [str(place) for place in {folder, Path.cwd()} if str(place) not in sys.path]
    return config


def read_run_config(folder: Path) -> Config:
    if not (folder / "config.yaml").is_file():
        raise CRWNError(f"{folder} holds no run: it has no config.yaml")
    return read_config(folder / "config.yaml")


def _override(values: dict[str, Any], key: str, text: Flag) -> None:
    *parents, last = f"{key}.name".split(".") if key in SECTIONS and key != "recipe" else key.split(".")
    if parents and parents[0] not in SECTIONS:
        raise CRWNError(f"unknown key {key}. {suggest(parents[0], SECTIONS)}")
    if parents:  # the published figure belongs to the experiment as it was
        values.update(published=None, published_deviation=None)
    for parent in parents:
        if not isinstance(values.get(parent), dict):
            values[parent] = {}
        values = values[parent]
    if parents == ["recipe"] and last in ("steps", "epochs"):
        other = "steps" if last == "epochs" else "epochs"
        if not isinstance(values.get(other), Flag):
            values.pop(other, None)
    values[last] = text
