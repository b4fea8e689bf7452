"""A hook for MkDocs that fills docs/reference.md from the table of public names at its top."""

import re
from typing import Any

_ROW = re.compile(r"^\| ([^|]+) \| (`.*) \|$", re.MULTILINE)
_NAME = re.compile(r"`(\w+)`")
_SUBPACKAGES = ("analysis", "report", "testing")
# These have no public name, but they describe the arguments and methods that the classes of a row inherit.
_BASES = {
    "strategies": ["avalanche.strategies.base.ContinualStrategy"],
    "models": [
        "models.encoded.EncodedModel",
        "models.closed_form.summed.SummedModel",
        "models.adapters.base.NetworkModel",
    ],
}


def on_page_markdown(markdown: str, page: Any, **others: Any) -> str:
    """Link each name in the table, and add a section of docstrings for each row."""
    if page.file.src_uri != "reference.md":
        return markdown
    sections = []
    for kind, cell in _ROW.findall(markdown):
        package = f"crwn_avalanche.{kind.strip('`')}" if kind.strip("`") in _SUBPACKAGES else "crwn_avalanche"
        markdown = markdown.replace(f"| {cell} |", "| " + _NAME.sub(rf"[`\1`][{package}.\1]", cell) + " |")
        sections += [f"## {kind[0].upper()}{kind[1:]}", *(f"::: {package}.{n}" for n in _NAME.findall(cell))]
        sections += [f"::: crwn_avalanche.{base}" for base in _BASES.get(kind, ())]
    return "\n\n".join([markdown, *sections])
