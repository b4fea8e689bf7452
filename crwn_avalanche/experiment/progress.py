"""What a run shows in the terminal."""

import contextlib
import datetime
from collections.abc import Callable, Iterator
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from crwn_avalanche.experiment.tables import amount, percent
from crwn_avalanche.text import counted


def plain_console() -> Console:
    """Names are printed as they are, never read as markup."""
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextlib.contextmanager
def progress_bar(name: str, tasks: int, done: int) -> Iterator[Callable[[int, float, float | None], None]]:
    """Yields what to call with the tasks done, the seconds left and the last task's accuracy."""
    console = plain_console()
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    status = TextColumn("{task.fields[status]}", markup=False)
    with Progress(
        *columns, status, console=console, disable=not console.is_terminal, refresh_per_second=2
    ) as bar:
        row = bar.add_task(name, total=tasks, completed=done, status=f"task {done}/{tasks}")

        def update(learned: int, seconds_left: float, accuracy: float | None) -> None:
            left = datetime.timedelta(seconds=round(seconds_left))
            text = f"task {learned}/{tasks}, {percent(accuracy)}% on it, {left} left"
            bar.update(row, completed=learned, status=text)
            if not console.is_terminal:
                console.print(f"{name}: {text}")

        yield update


def print_results(results: dict[str, Any]) -> None:
    table = Table(show_header=False)
    table.add_column()
    table.add_column(justify="right")
    data = results["data"]
    for row in (
        ("run", results["name"]),
        ("data", f"{data['name']}, {counted(data['tasks'], 'task')}, {data['split']} split"),
        ("mean accuracy, %", percent(results["mean_accuracy"])),
        ("learning accuracy, %", percent(results["learning_accuracy"])),
        ("forgetting, points", percent(results["forgetting"])),
        *([("published, %", f"{results['published']:.2f}")] if results["published"] else []),
        ("parameters a task", amount(results["parameters_per_task"])),
        ("bytes a task", amount(results["bytes_per_task"])),
        ("training, s", f"{results['train_seconds']:.1f}"),
        ("evaluation, s", f"{results['eval_seconds']:.1f}"),
    ):
        table.add_row(*row)
    plain_console().print(table)
