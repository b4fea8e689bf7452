"""Formatting of numbers and tables, and escaping of users' text for terminals, CSV, Markdown and LaTeX."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

MISSING = "–"
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a row's \\ it would open an optional argument
    "*": "{*}",
    "±": r"$\pm$",
    "°": r"$^\circ$",
    "–": "--",
    **{sign: f"\\{sign}" for sign in "&%$#_{}"},
}


def printable(text: object) -> str:
    """Escape control characters and undecodable bytes, so that the text prints as one line in a terminal."""
    return _UNPRINTABLE.sub(lambda sign: repr(sign[0])[1:-1], str(text))


def spreadsheet_safe(text: str) -> str:
    """Prefix an apostrophe to a cell that a spreadsheet would run as a formula."""
    formula = text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if formula else text


def csv_bytes(rows: Iterable[Iterable[Any]], number: Callable[[Any], str] = str) -> bytes:
    """Encode rows as CSV in UTF-8. None becomes an empty cell.

    The result starts with a byte-order mark, without which spreadsheets misread anything but ASCII.
    """

    def formatted(cell: Any) -> str:
        if cell is None:
            return ""
        return spreadsheet_safe(cell) if isinstance(cell, str) else number(cell)

    text = io.StringIO()
    for row in rows:
        csv.writer(text).writerow(map(formatted, row))
    return text.getvalue().encode("utf-8-sig", "backslashreplace")


def matrix_rows(corner: str, names: Sequence[str], values: Iterable[Any]) -> list[list[Any]]:
    return [[corner, *names], *([name, *row] for name, row in zip(names, values, strict=False))]


def markdown_safe(text: str) -> str:
    text = re.sub(r"([\\`*_\[\]|$~])", r"\\\1", printable(" ".join(text.split())))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def markdown_table(header: Sequence[str], body: Iterable[Sequence[str]], texts: int) -> str:
    """Format a Markdown table. The first ``texts`` columns are left-aligned, and the others right-aligned."""
    lines = [f"| {' | '.join(map(markdown_safe, cells))} |" for cells in (header, *body)]
    lines.insert(1, "|" + " --- |" * texts + " ---: |" * (len(header) - texts))
    return "\n".join(lines)


def latex_safe(text: str) -> str:
    return "".join(_LATEX.get(sign, sign) for sign in printable(" ".join(text.split())))


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def percent(value: float | None, deviation: float | None = None) -> str:
    spread = "" if deviation is None else f" ± {100 * deviation:.2f}"
    return MISSING if value is None else f"{100 * value:.2f}{spread}"


def amount(value: float | None) -> str:
    return MISSING if value is None else f"{value:,.0f}"
