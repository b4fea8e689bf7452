"""Lines, tables and progress bars for the terminal. Names are never read as markup or as control sequences."""

import contextlib
import datetime
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from crwn_avalanche._utils.text import amount, counted, percent, printable
from crwn_avalanche.experiments.config.measures import OF_PROTOCOLS, TITLES


def say(*lines: object) -> None:
    """Print these lines with one write, so that those of two threads never mix."""
    print("".join(f"{printable(line)}\n" for line in lines), end="", flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], texts: int = 1, **style: Any) -> None:
    """Print a table whose first ``texts`` columns are aligned left, and the others right."""
    columns = (
        Column(Text(title), justify="left" if i < texts else "right") for i, title in enumerate(header)
    )
    table = Table(*columns, **style)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=10_000).print(table)  # nothing is cut short to fit the window


@contextlib.contextmanager
def progress_bar(name: str, tasks: int, done: int) -> Iterator[Callable[[int, float, float | None], None]]:
    """Show a run's progress. Yields a function of the tasks done, the seconds left and the last accuracy."""
    console = Console()
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    status = TextColumn("{task.fields[status]}")
    with Progress(
        *columns, status, console=console, disable=not console.is_terminal, refresh_per_second=2
    ) as bar:
        row = bar.add_task(printable(name), total=tasks, completed=done, status=f"task {done}/{tasks}")

        def update(learned: int, seconds_left: float, accuracy: float | None) -> None:
            left = datetime.timedelta(seconds=round(seconds_left))
            text = f"task {learned}/{tasks}, {percent(accuracy)}% on it, {left} left"
            bar.update(row, completed=learned, status=text)
            if not console.is_terminal:
                say(f"{name}: {text}")

        yield update


def print_results(results: dict[str, Any]) -> None:
    data = results["data"]
    by_task = [
        ("parameters a task", amount(results["parameters_per_task"])),
        ("bytes a task", amount(results["bytes_per_task"])),
    ]
    rows = [
        ("data", f"{data['name']}, {counted(data['tasks'], 'task')}, {data['split']} split"),
        ("scenario", results["scenario"]),
        ("final accuracy, %", percent(results["final_accuracy"])),
        ("mean accuracy, %", percent(results["mean_accuracy"])),
        ("average incremental, %", percent(results["average_incremental_accuracy"])),
        *(
            (TITLES[key].replace(" %", " accuracy, %"), percent(results[key]))
            for key in OF_PROTOCOLS
            if key in results
        ),
        ("learning accuracy, %", percent(results["learning_accuracy"])),
        ("max forgetting, points", percent(results["max_forgetting"])),
        ("backward transfer, points", percent(results["backward_transfer"])),
        *([("published, %", f"{results['published']:.2f}")] if results["published"] else []),
        *(by_task if results["bytes_per_task"] else []),
        ("memory, bytes", amount(results["memory_bytes"])),
        *([("encoding, s", f"{results['encode_seconds']:.1f}")] if results["backbone"] else []),
        ("training, s", f"{results['train_seconds']:.1f}"),
        ("evaluation, s", f"{results['eval_seconds']:.1f}"),
    ]
    print_table(["", ""], [("run", results["name"]), *rows], show_header=False)
