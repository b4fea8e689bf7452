"""Text for people: counts, and users' text made safe where a program would read it as code."""

import re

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
    """One line for a terminal, with control characters and bytes that are no text written as escapes."""
    return re.sub("[\0-\x1f\x7f-\x9f\ud800-\udfff]", lambda sign: repr(sign[0])[1:-1], str(text))


def spreadsheet_safe(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    formula = text.startswith(("\t", "\r")) or text.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{text}" if formula else text


def markdown_safe(text: str) -> str:
    text = re.sub(r"([\\`*_\[\]|$~])", r"\\\1", " ".join(text.split()))
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def latex_safe(text: str) -> str:
    return "".join(_LATEX.get(sign, sign) for sign in " ".join(text.split()))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
