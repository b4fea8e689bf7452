"""The parts of a page, and the files that each figure leaves beside it."""

import base64
import csv
import dataclasses
import gc
import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

from crwn_avalanche.errors import NotApplicable
from crwn_avalanche.report import style
from crwn_avalanche.text import spreadsheet_safe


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
    """A run has ``tiles``; a comparison has a ``table``, and a page of each method as its ``parts``."""

    title: str
    subtitle: str
    tiles: list[Tile] = dataclasses.field(default_factory=list)
    table: list[list[str]] = dataclasses.field(default_factory=list)
    warnings: list[str] = dataclasses.field(default_factory=list)
    sections: list[Section] = dataclasses.field(default_factory=list)
    parts: list["Page"] = dataclasses.field(default_factory=list)
    facts: dict[str, str] = dataclasses.field(default_factory=dict)


class Gallery:
    """Saves figures in ``subfolder`` of the page's folder."""

    def __init__(self, page_folder: Path, subfolder: str = "figures") -> None:
        self.page_folder, self.subfolder = page_folder, subfolder

    def card(
        self,
        name: str,
        figure: Figure,
        numbers: Iterable[Sequence[Any]],
        guide: str,
        finding: str = "",
        newick: str | None = None,
    ) -> Card:
        """Write ``name.png``, ``.pdf`` and ``.csv``. The first row of ``numbers`` is the header."""
        folder = self.page_folder / self.subfolder
        folder.mkdir(parents=True, exist_ok=True)
        png = style.render(figure, "png")
        (folder / f"{name}.png").write_bytes(png)
        (folder / f"{name}.pdf").write_bytes(style.render(figure, "pdf"))
        with (folder / f"{name}.csv").open("w", newline="", encoding="utf-8-sig") as file:
            csv.writer(file).writerows([_cell(value) for value in row] for row in numbers)
        endings = {"PNG": "png", "PDF": "pdf", "CSV": "csv"}
        if newick is not None:
            (folder / f"{name}.nwk").write_text(newick + "\n", encoding="utf-8")
            endings["Newick"] = "nwk"
        title = figure.get_suptitle()
        figure.clear()
        gc.collect(1)  # a figure is full of cycles, which would otherwise pile up with their images
        files = {kind: f"{self.subfolder}/{name}.{ending}" for kind, ending in endings.items()}
        size = struct.unpack(">II", png[16:24])
        return Card(title, guide, finding, base64.b64encode(png).decode(), size, files)


def matrix_rows(corner: str, names: Sequence[str], values: Iterable[Any]) -> Iterator[Sequence[Any]]:
    yield [corner, *names]
    for name, row in zip(names, values, strict=False):
        yield [name, *row]


def _cell(value: Any) -> str:
    if isinstance(value, str):
        return spreadsheet_safe(value)
    if value is None or not math.isfinite(value):
        return ""
    return str(value) if isinstance(value, int) else f"{value:.6g}"
