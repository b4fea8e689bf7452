"""Protocols: named ways to cut a data set into tasks, to evaluate on it and to report. Needs no torch."""

from pathlib import Path
from typing import Any

from crwn_avalanche._utils.errors import CRWNError, check_choice, suggest
from crwn_avalanche._utils.paths import user_path
from crwn_avalanche.experiments.config.overrides import rivals_of
from crwn_avalanche.experiments.config.yaml_file import read_yaml

_SHIPPED = Path(__file__).parent / "protocols"
# A protocol owns these keys of the data and of the run, so what it leaves out takes its default.
_CUT = (
    *("n_experiences", "increment", "first_task", "class_order", "order_seed", "return_task_id"),
    *("shots", "imbalance", "shuffle_ranks", "blurry", "disjoint", "draw_seed"),
)
_RUN = ("scenario", "evaluate", "online", "evaluate_every", "measures")
_KEYS = ("name", *_CUT, "train_per_class", "test_per_class", *_RUN, "recipe")


def protocol_names() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.yaml"))


def read_protocol(name: str, folder: Path) -> dict[str, Any]:
    """Return the keys of a shipped protocol, or of a file whose path starts from ``folder``."""
    if not (path := folder / user_path(name)).is_file():
        if name not in protocol_names():
            raise CRWNError(
                f"{name} is neither a file nor a shipped protocol. {suggest(name, protocol_names())}"
            )
        path = _SHIPPED / f"{name}.yaml"
    keys = read_yaml(path)
    if isinstance(keys.get("data"), dict):  # written as in a config
        if twice := keys.keys() & (data := keys.pop("data")).keys():
            raise CRWNError(f"{path} gives {min(map(str, twice))} twice, with and without data")
        keys |= data
    for key in keys:
        check_choice(f"a key of the protocol {path.name}", key, _KEYS)
    if not isinstance(keys.get("recipe", {}), dict):
        raise CRWNError(f"recipe in {path} must be lines of `key: value`")
    return {**keys, "name": str(keys.get("name") or path.stem)}


def apply_protocol(values: dict[str, Any], protocol: dict[str, Any]) -> None:
    """Put a protocol's keys in the place of a config's own."""
    data, recipe, keys = values["data"], values["recipe"], {"scenario": "class", **protocol}
    if not (isinstance(data, dict) and isinstance(recipe, dict)):
        return  # which is refused with the other faults of the config
    for key in (*_CUT, "scenario"):
        data.pop(key, None)
    for key in _RUN:
        values.pop(key, None)
    for key, value in keys.pop("recipe", {}).items():
        for rival in rivals_of(f"recipe.{key}"):
            recipe.pop(rival.removeprefix("recipe."), None)
        recipe[key] = value
    values.update(protocol_name=keys.pop("name"), published=None, published_deviation=None)
    for key, value in keys.items():
        (values if key in _RUN else data)[key] = value
