"""A table with groups of columns and ranked cells, as plain text, Markdown and LaTeX."""

import dataclasses
import itertools
from collections.abc import Sequence

from crwn_avalanche._utils.text import latex_safe, markdown_safe


@dataclasses.dataclass
class Column:
    """Cells under a title, and perhaps under the title of a ``group`` of columns.

    Attributes:
        merits: For each cell, a number that is larger the better it is, or None if it does not compete.
    """

    title: str
    cells: list[str]
    merits: Sequence[float | None] = ()
    group: str = ""
    is_text: bool = False

    @property
    def ranks(self) -> list[int]:
        """1 for the best cells, 2 for the second best, and otherwise 0. Equals share a rank, and the last has none."""
        best = sorted({merit for merit in self.merits if merit is not None}, reverse=True)[:-1][:2]
        merits = self.merits or [None] * len(self.cells)
        return [1 + best.index(merit) if merit is not None and merit in best else 0 for merit in merits]


@dataclasses.dataclass
class Table:
    columns: list[Column]

    @property
    def header(self) -> list[str]:
        return [
            f"{column.group}: {column.title}" if column.group else column.title for column in self.columns
        ]

    @property
    def body(self) -> list[list[str]]:
        return [[cell for cell, _ in row] for row in self.ranked]

    @property
    def ranked(self) -> list[tuple[tuple[str, int], ...]]:
        """The rows, as pairs of a cell and its rank."""
        return list(zip(*(zip(each.cells, each.ranks, strict=True) for each in self.columns), strict=True))

    @property
    def groups(self) -> list[tuple[str, int]]:
        """The title and the number of columns of each group. Empty if no column is in one."""
        spans = [
            (title, len([*own])) for title, own in itertools.groupby(each.group for each in self.columns)
        ]
        return spans if any(title for title, _ in spans) else []

    def markdown(self, notes: Sequence[str]) -> str:
        marks = ("{}", "**{}**", "<u>{}</u>")
        rows = [
            map(markdown_safe, self.header),
            ("---" if column.is_text else "---:" for column in self.columns),
            *([marks[rank].format(markdown_safe(cell)) for cell, rank in row] for row in self.ranked),
        ]
        table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
        return "\n\n".join([table, *map(markdown_safe, notes)]) + "\n"

    def latex(self, notes: Sequence[str]) -> str:
        """Return a ``tabular`` that shrinks to the width of a line if it must, with the notes below it."""
        top, rules, end = [], "", 0
        for title, count in self.groups:
            top.append(rf"\multicolumn{{{count}}}{{c}}{{{latex_safe(title)}}}")
            rules += rf"\cmidrule(lr){{{end + 1}-{end + count}}}" if title else ""
            end += count
        titles = [_stacked(column.title, "l" if column.is_text else "r") for column in self.columns]
        lines = [
            r"% Needs \usepackage{booktabs,graphicx}. Put it into a table or a table* environment.",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{''.join('l' if column.is_text else 'r' for column in self.columns)}}}",
            r"\toprule",
            *([" & ".join(top) + r" \\", rules] if top else []),
            " & ".join(titles) + r" \\",
            r"\midrule{}%",  # without the braces, it would take a name's bracket for its argument
            *(" & ".join(_latex_cell(*cell) for cell in row) + r" \\" for row in self.ranked),
            r"\bottomrule",
            r"\end{tabular}}",
            *(rf"\par\smallskip{{\footnotesize\raggedright {latex_safe(note)}\par}}" for note in notes),
        ]
        return "\n".join(lines) + "\n"


def _stacked(title: str, side: str) -> str:
    """Break a long title after its first word, so that the numbers decide the column's width."""
    if len(title) < 13:
        return latex_safe(title)
    lines = r"\\".join(map(latex_safe, title.split(" ", 1)))
    return rf"\begin{{tabular}}[b]{{@{{}}{side}@{{}}}}{lines}\end{{tabular}}"


def _latex_cell(cell: str, rank: int) -> str:
    mean, _, deviation = map(latex_safe, cell.partition(" ± "))
    mean = ("{}", r"\textbf{{{}}}", r"\underline{{{}}}")[rank].format(mean)
    return rf"{mean}\,{{\scriptsize$\pm${deviation}}}" if deviation else mean
