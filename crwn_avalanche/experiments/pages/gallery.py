"""The parts of a page, and the files that each figure leaves beside it."""

import base64
import dataclasses
import gc
import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from crwn_avalanche._utils.errors import NotApplicable
from crwn_avalanche._utils.text import csv_bytes
from crwn_avalanche.experiments.compare.layout import Table
from crwn_avalanche.report import style

_KINDS = {"png": "PNG", "pdf": "PDF", "csv": "CSV", "nwk": "Newick"}


@dataclasses.dataclass
class Card:
    """A figure with how to read it (``guide``), what it shows in this run (``finding``), and its files."""

    title: str
    guide: str
    finding: str
    png: str
    size: tuple[int, int]
    files: dict[str, str]


@dataclasses.dataclass
class Section:
    title: str
    lead: str = ""
    cards: list[Card] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    @contextmanager
    def unless_inapplicable(self, what: str) -> Iterator[None]:
        try:
            yield
        except NotApplicable as reason:
            self.notes.append(f"{what}: {str(reason).rstrip('.')}.")


class Tile(NamedTuple):
    name: str
    value: str
    detail: str


@dataclasses.dataclass
class Page:
    """A report's content. A run has ``tiles``; a comparison has a ``table``, and each method's page in ``parts``."""

    title: str
    subtitle: str
    tiles: list[Tile] = dataclasses.field(default_factory=list)
    table: Table | None = None
    warnings: list[str] = dataclasses.field(default_factory=list)
    sections: list[Section] = dataclasses.field(default_factory=list)
    parts: list["Page"] = dataclasses.field(default_factory=list)
    facts: dict[str, str] = dataclasses.field(default_factory=dict)


class Gallery:
    """Collects ``files`` by their path from the page's folder, with its own in ``subfolder``."""

    def __init__(self, files: dict[str, bytes], subfolder: str = "figures") -> None:
        self.files, self.subfolder = files, subfolder

    def card(
        self,
        name: str,
        figure: Figure,
        numbers: Iterable[Sequence[Any]],
        guide: str,
        finding: str = "",
        newick: str | None = None,
    ) -> Card:
        """Add ``name.png``, ``.pdf`` and ``.csv``. The first row of ``numbers`` is the header."""
        title, png = figure.get_suptitle(), style.render(figure, "png")
        contents = {"png": png, "pdf": style.render(figure, "pdf"), "csv": csv_bytes(numbers, _number)}
        if newick is not None:
            contents["nwk"] = f"{newick}\n".encode(errors="backslashreplace")
        self.files |= {f"{self.subfolder}/{name}.{ending}": content for ending, content in contents.items()}
        figure.clear()
        gc.collect(1)  # a figure is full of cycles, which would otherwise pile up with their images
        files = {_KINDS[ending]: f"{self.subfolder}/{name}.{ending}" for ending in contents}
        size = struct.unpack(">II", png[16:24])
        return Card(title, guide, finding, base64.b64encode(png).decode(), size, files)


def _number(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.6g}" if math.isfinite(value) else ""
