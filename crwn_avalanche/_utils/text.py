"""Formatting of numbers and tables, and escaping of users' text for terminals, CSV, Markdown and LaTeX."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

MISSING = "–"
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_ACCENTS = dict(
    zip(
        "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327",
        "`'^~=u.\"rHvc",
        strict=True,
    )
)
_LATEX = {
    "\0": "{}",  # between two hyphens, which would become a dash
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a row's \\ it would open an optional argument
    "*": "{*}",
    '"': "''",
    "`": r"\textasciigrave{}",
    "ß": r"\ss{}",
    "×": r"$\times$",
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


def latex_safe(text: str) -> str:
    """Escape text for pdflatex without further packages. A character that it has no glyph for goes by its code."""
    signs = unicodedata.normalize("NFC", printable(" ".join(text.split()))).replace("--", "-\0-")
    return "".join(_LATEX.get(sign) or _latex_letter(sign) for sign in signs)


def _latex_letter(sign: str) -> str:
    letter, *accents = list(unicodedata.normalize("NFD", sign))
    if sign.isascii() or sign in "æÆœŒøØłŁ":
        return sign
    if letter.isascii() and letter.isalpha() and len(accents) == 1 and accents[0] in _ACCENTS:
        return f"\\{_ACCENTS[accents[0]]}{{{letter}}}"
    if greek := re.fullmatch(r"GREEK SMALL LETTER ((?!OMICRON)[A-Z]+)", unicodedata.name(sign, "")):
        return f"$\\{greek[1].lower().replace('lamda', 'lambda')}$"
    return f"{{[}}U+{ord(sign):04X}]"


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def percent(value: float | None, deviation: float | None = None) -> str:
    spread = "" if deviation is None else f" ± {100 * deviation:.2f}"
    return MISSING if value is None else f"{100 * value:.2f}{spread}"


def amount(value: float | None) -> str:
    return MISSING if value is None else f"{value:,.0f}"
