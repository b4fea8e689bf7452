"""Reading and writing YAML, with limits on size and depth, and without YAML 1.1's surprises."""

import re
from pathlib import Path
from typing import Any

import yaml

from crwn_avalanche._utils.errors import CRWNError

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 2**18, 16, 100_000
_EXPONENT = re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")


class _Loader(yaml.SafeLoader):
    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise CRWNError(f"it is nested more than {MAX_DEPTH} levels deep")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def compose_mapping_node(self, anchor: Any) -> Any:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            line = key.start_mark.line + 1
            if str(key.value) in lines:
                raise CRWNError(
                    f"the key {key.value!r} is given twice, on lines {lines[key.value]} and {line}"
                )
            lines[str(key.value)] = line
        return node


class _Dumper(yaml.SafeDumper):
    pass


for _cls in (_Loader, _Dumper):  # YAML 1.1 takes 1e-3 for text
    _cls.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+0123456789."))


def _integer(loader: Any, node: Any) -> int:
    return int(node.value) if node.value.isdigit() else loader.construct_yaml_int(node)


# It also takes 010 for 8, and a name such as 2026-01-01 for a date.
_Loader.add_constructor("tag:yaml.org,2002:int", _integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a file of keys and values, in UTF-8 or in the encoding of its byte-order mark."""
    with path.open("rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise CRWNError(f"{path} is larger than {MAX_BYTES // 1024} KiB")
    document = parse_yaml(content, path)
    if not isinstance(document, dict):
        fault = "is empty" if document is None else "must hold lines of `key: value`, with the space"
        raise CRWNError(f"{path} {fault}")
    return document


def parse_yaml(content: bytes | str, origin: Path | str) -> Any:
    try:
        loader = _Loader(content)
        node = loader.get_single_node()
        _check_size(node)
        return None if node is None else loader.construct_document(node)
    except yaml.MarkedYAMLError as error:
        where = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise CRWNError(f"{origin} is not valid YAML: {where}{error.problem}") from None
    except yaml.YAMLError as error:
        raise CRWNError(f"{origin} is not UTF-8 text: {str(error).splitlines()[0]}") from None
    except ValueError as error:
        raise CRWNError(f"{origin}: {error}") from None


def _check_size(root: Any) -> None:
    """Refuse aliases that make a short file stand for a huge or endless one."""
    waiting, count = [(root, 1)], 0
    while waiting:
        node, depth = waiting.pop()
        count += 1
        if count > MAX_VALUES or depth > MAX_DEPTH:
            raise CRWNError(f"its aliases expand to more than {MAX_VALUES:,} values or {MAX_DEPTH} levels")
        if isinstance(node, yaml.MappingNode):
            waiting += [(part, depth + 1) for pair in node.value for part in pair]
        elif isinstance(node, yaml.SequenceNode):
            waiting += [(item, depth + 1) for item in node.value]


def dump_yaml(document: dict[str, Any]) -> str:
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
