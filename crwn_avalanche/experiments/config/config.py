"""Reading and writing the config of a run. Needs no torch."""

import copy
import dataclasses
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from crwn_avalanche._utils.errors import CRWNError, check_choice, check_int, suggest
from crwn_avalanche._utils.paths import user_path
from crwn_avalanche.experiments.config.arguments import Flag, Location, checked
from crwn_avalanche.experiments.config.measures import MEASURES
from crwn_avalanche.experiments.config.overrides import (
    SCENARIOS,
    SECTIONS,
    leftover_keys,
    lift_scenario,
    override,
    rivals_of,
)
from crwn_avalanche.experiments.config.protocol import apply_protocol, read_protocol
from crwn_avalanche.experiments.config.signatures import parameters_of
from crwn_avalanche.experiments.config.space import read_space
from crwn_avalanche.experiments.config.yaml_file import dump_yaml, read_yaml
from crwn_avalanche.storage.files import check_version, write_atomically
from crwn_avalanche.storage.migrations import FORMAT_VERSION, upgrade_config

# Keys that people expect at the top.
_MISPLACED = {
    **{key: f"recipe.{key}" for key in ("epochs", "steps", "lr", "batch_size", "optimizer")},
    "router": "strategy.router",
    "backbone": "model.backbone",
    "encoder": "model.encoder",
}

_OPTIONAL = ("search", "kept_defaults")  # stored only if they hold something
_PACKAGE = Path(__file__).parents[2]
# Inside the package once it is installed, beside it in a checkout.
SHIPPED = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


@dataclasses.dataclass(kw_only=True)
class Config:
    """The settings of one run, as docs/config.md describes them. ``sections.complete`` checks the four sections.

    A key that a stored config lacks takes its default here, so a new key's default must change nothing.

    Attributes:
        kept_defaults: By dotted key, the defaults that a run began with and that have changed since. They
            count only when that run is continued.
        folder: Not a key. Where relative paths start from.
        leftovers: Not a key. The dotted keys that the file meant for a class which a flag has replaced.
    """

    format_version: int = FORMAT_VERSION
    name: str = "run"
    seed: int = 0
    data_root: Path | str | None = None
    tasks: int | None = None
    evaluate: str = "seen"
    online: bool = False
    evaluate_every: int = 1000
    protocol_name: str | None = None
    measures: list[str] | None = None
    split: str = "test"
    scenario: str | None = None
    strategy: dict[str, Any] = dataclasses.field(default_factory=dict)
    model: dict[str, Any] = dataclasses.field(default_factory=dict)
    data: dict[str, Any] = dataclasses.field(default_factory=dict)
    recipe: dict[str, Any] = dataclasses.field(default_factory=dict)
    search: dict[str, Any] = dataclasses.field(default_factory=dict)
    accelerator: str = "cpu"
    devices: int | list[int] | str = 1
    num_nodes: int = 1
    precision: str | int = "32-true"
    parallel: str = "auto"
    threads: int = 1
    report: bool = True
    published: float | None = None
    published_deviation: float | None = None
    kept_defaults: dict[str, Any] = dataclasses.field(default_factory=dict)
    folder: Path = dataclasses.field(default_factory=Path.cwd)
    leftovers: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not self.name.strip():
            raise CRWNError("name must not be empty")
        check_int("seed", self.seed, 0, maximum=2**64 - 1)
        for name in ("tasks", "num_nodes", "threads", "devices", "evaluate_every"):
            if isinstance(getattr(self, name), int):
                check_int(name, getattr(self, name), maximum=2**31 - 1)
        check_choice("evaluate", self.evaluate, ("all", "seen", "current", "final"))
        if self.scenario is not None:
            check_choice("scenario", self.scenario, SCENARIOS)
        for measure in self.measures or ():
            check_choice("each of measures", measure, MEASURES)
        check_choice("split", self.split, ("test", "valid"))
        check_choice("parallel", self.parallel, ("auto", "task", "data"))
        read_space(self.search)

    def flat(self) -> dict[str, Any]:
        """Return every value under its dotted key, but for the search space, which is nothing to a run."""
        inner = {f"{name}.{key}": value for name in SECTIONS for key, value in getattr(self, name).items()}
        return {key: getattr(self, key) for key in KEYS if key not in (*SECTIONS, *_OPTIONAL)} | inner


KEYS = {
    key: parameter for key, parameter in parameters_of(Config).items() if key not in ("folder", "leftovers")
}


def shipped_names() -> list[str]:
    return [path.relative_to(SHIPPED).with_suffix("").as_posix() for path in _in_order(SHIPPED, "**/*.yaml")]


def find_configs(name: str) -> list[Path]:
    """Return the file or shipped config of this name, or those of a folder."""
    own = user_path(name)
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
    """Read a config file, and apply ``overrides``: text by dotted key, as the command line gives it."""
    values = read_yaml(path)
    if (
        path.parent.parent == SHIPPED
        and (SHIPPED / path.name).exists()
        and "name" not in {*values, *(overrides or ())}
    ):
        values["name"] = f"{path.parent.name}-{path.stem}"
    values.setdefault("name", path.stem)
    if values.get("search") is None:
        values["search"] = {}
    if isinstance(values.get("format_version"), int):
        check_version(path, values["format_version"], FORMAT_VERSION)
    for section in SECTIONS:
        given = values.get(section)
        values[section] = {"name": given} if isinstance(given, str) else {} if given is None else given
    folder, overrides = (
        Path.cwd() if path.is_relative_to(SHIPPED) else path.absolute().parent,
        dict(overrides or {}),
    )
    start = Path.cwd() if "protocol" in overrides else folder
    if (protocol := overrides.pop("protocol", values.pop("protocol", None))) is not None:
        apply_protocol(values, read_protocol(str(protocol), start))
    leftovers = leftover_keys(values, overrides)
    for key, text in overrides.items():
        override(values, key, Flag(text))
    lift_scenario(values)
    if key := next((key for key in _MISPLACED if key in values), ""):
        raise CRWNError(f"unknown key {key}. Did you mean '{_MISPLACED[key]}'?")
    config = Config(**checked(values, KEYS, "", folder), folder=folder, leftovers=leftovers)
    if protocol is not None and config.data.get("name") != "SplitClasses":
        raise CRWNError(
            f"the protocol {config.protocol_name} splits a data set by class, but the data of {config.name} is "
            f"{config.data.get('name', 'RotationMNIST')}: add --data SplitClasses --data.source PATH"
        )
    return config


def read_stored_config(folder: Path) -> Config:
    """Read the config of a run that is to be continued or shown."""
    config = read_config(folder / "config.yaml")
    return Config(**upgrade_config(vars(config)))


def value_of(config: Config, key: str) -> Any:
    """Return what a dotted key holds, or None. A number in the key is a place in a list."""
    value: Any = vars(config)
    for part in key.split("."):
        value = {str(i): item for i, item in enumerate(value)} if isinstance(value, list) else value
        value = value.get(part) if isinstance(value, dict) else None
    return value


def with_values(config: Config, values: Mapping[str, Any]) -> Config:
    """Return a copy in which these dotted keys of the sections have these values."""
    sections = {name: copy.deepcopy(getattr(config, name)) for name in SECTIONS}
    for key, value in values.items():
        for rival in rivals_of(key):
            if rival not in values:
                sections[rival.split(".")[0]].pop(rival.split(".")[1], None)
        _put(sections, key.split("."), value)
    return dataclasses.replace(config, **sections, leftovers=tuple(set(config.leftovers) - values.keys()))


def _put(holder: Any, parts: list[str], value: Any) -> Any:
    if not parts:
        return value
    first, *rest = parts
    if isinstance(holder, list):
        if not (first.isdecimal() and int(first) < len(holder)):
            raise CRWNError(f"{first!r} is no place in a list of {len(holder)}, whose first is 0")
        holder[int(first)] = _put(holder[int(first)], rest, value)
        return holder
    if not isinstance(holder, dict):  # a short form: a plugin's name, or `router: true`
        holder = {"name": holder} if isinstance(holder, str) else {}
    holder[first] = _put(holder.get(first), rest, value)
    return holder


def write_config(config: Config, folder: Path) -> None:
    write_atomically(folder / "config.yaml", config_text(config, folder))


def config_text(config: Config, folder: Path) -> str:
    """Return the YAML of a complete config, for a file in ``folder``."""

    def stored(value: Any) -> Any:
        if isinstance(value, Location):
            return os.path.relpath(value, folder.resolve()) if value.movable else str(value)
        if isinstance(value, list):
            return [stored(item) for item in value]
        return {key: stored(item) for key, item in value.items()} if isinstance(value, dict) else value

    return dump_yaml(
        {key: stored(getattr(config, key)) for key in KEYS if key not in _OPTIONAL or getattr(config, key)}
    )
