"""Several configs over several seeds."""

import contextlib
import dataclasses
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.table import Table

from crwn_avalanche.errors import CRWNError
from crwn_avalanche.experiment import build
from crwn_avalanche.experiment.config import Config
from crwn_avalanche.experiment.folder import check_continues, check_free, clear, folder_name, locked
from crwn_avalanche.experiment.progress import plain_console
from crwn_avalanche.experiment.results import read_results
from crwn_avalanche.experiment.runner import Run
from crwn_avalanche.experiment.tables import (
    FORMAT_VERSION,
    read_comparison,
    summarize,
    table_cells,
    table_notes,
    write_tables,
)
from crwn_avalanche.experiment.yaml_file import dump_yaml
from crwn_avalanche.storage.files import write_json


def compare(
    configs: Sequence[Config], seeds: Sequence[int] | None, folder: Path, overwrite: bool = False
) -> bool:
    """Run what is not complete yet, and write the table of all that the folder holds. True if none failed."""
    names = [config.name for config in configs]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise CRWNError(f"two configs have the name {twice!r}: give each a `name` of its own")
    console = plain_console()
    with locked(folder):
        entries = read_comparison(folder) if (folder / "comparison.json").exists() else []
        if not entries:
            check_free(folder)
        jobs, before = [], list(entries)
        for config in configs:
            try:
                config = build.complete(config)
            except CRWNError as error:  # said now, while there is still time to stop and mend it
                console.print(f"{config.name} will fail: {error}")
            for seed in dict.fromkeys(seeds or [config.seed]):
                jobs.append((dataclasses.replace(config, seed=seed), _entry(entries, config.name, seed)))
        _write_entries(folder, entries)
        for number, (config, entry) in enumerate(jobs):
            console.print(f"{config.name}, seed {config.seed}")
            row = {e["seed"]: folder / e["folder"] for e in entries if e["name"] == config.name}
            replaced = [other.seed for other, _ in jobs[number:] if overwrite and other.name == config.name]
            try:
                entry["error"] = _attempt(config, row, replaced)
            except _OtherExperiment:
                _write_entries(folder, [e for e in entries if e in before or (folder / e["folder"]).exists()])
                raise
            if entry["error"]:
                console.print(f"failed: {entry['error']}")
            _write_entries(folder, entries)
        _show(folder)
    return not any(entry["error"] for _, entry in jobs)


def _entry(entries: list[dict[str, Any]], name: str, seed: int) -> dict[str, Any]:
    homes = {entry["name"]: entry["folder"].split("/")[0] for entry in entries}
    if name not in homes:
        home = folder_name(name)
        while home.lower() in {"figures", *(taken.lower() for taken in homes.values())}:
            home += "_"
        homes[name] = home
    for entry in entries:
        if (entry["name"], entry["seed"]) == (name, seed):
            return entry
    entries.append({"name": name, "seed": seed, "folder": f"{homes[name]}/seed-{seed}", "error": None})
    return entries[-1]


def _write_entries(folder: Path, entries: list[dict[str, Any]]) -> None:
    write_json(folder / "comparison.json", {"format_version": FORMAT_VERSION, "runs": entries})


class _OtherExperiment(CRWNError):
    """Not a failure of this run: the command does not fit the folder, whose results stay as they are."""


@contextlib.contextmanager
def _same_experiment() -> Iterator[None]:
    try:
        yield
    except CRWNError as error:
        advice = "Choose another --out or name, or pass --overwrite with that run's seed among --seeds."
        raise _OtherExperiment(f"{error}. {advice}") from None


def _attempt(config: Config, row: dict[int, Path], replaced: list[int]) -> str | None:
    """Why the run failed, if it did. ``row`` has the folder of each seed of this name."""
    folder = row[config.seed]
    try:
        run = Run(config)
        for seed, other in row.items():
            if seed not in replaced and (other / "results.json").exists():
                with _same_experiment():
                    check_continues(other, dataclasses.replace(run.config, seed=seed))
        for seed in replaced:  # all at once, so that a row never mixes two configs
            if row[seed].exists():
                with locked(row[seed]):
                    clear(row[seed])
        learned_something = (folder / "results.json").exists()
        if learned_something and _is_complete(run, folder):
            plain_console().print("already complete")
        elif config.devices == 1 and config.num_nodes == 1:
            run.execute(folder, resume=True, overwrite=not learned_something)
        else:
            _in_own_process(run.config, folder, not learned_something)
    except _OtherExperiment:
        raise
    except Exception as error:
        return str(error) if isinstance(error, CRWNError) else f"{type(error).__name__}: {error}"
    return None


def _is_complete(run: Run, folder: Path) -> bool:
    results = read_results(folder)
    learned = results["task_names"][: len(results["accuracy_matrix"])]
    with _same_experiment():
        run.check_data(results["data"]["fingerprint"], learned, folder)
    return results["complete"] and len(learned) == run.tasks


def _in_own_process(config: Config, folder: Path, overwrite: bool) -> None:
    """Lightning starts its other ranks by running the command again, so that must be one run's command."""
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "config.yaml")
        path.write_text(dump_yaml(dataclasses.asdict(config)), encoding="utf-8")
        start = f"import sys; sys.path += {sys.path!r}; from crwn_avalanche.cli import main; sys.exit(main())"
        Path(scratch, "crwn.py").write_text(start, encoding="utf-8")
        command = [sys.executable, str(Path(scratch, "crwn.py")), "run", str(path), f"--out={folder}"]
        with subprocess.Popen(
            [*command, "--overwrite" if overwrite else "--resume"], stderr=subprocess.PIPE
        ) as child:
            try:
                messages = child.communicate()[1].decode(errors="replace")
            finally:
                child.terminate()
    sys.stderr.write(messages)
    if child.returncode:
        raise CRWNError((messages.strip().splitlines() or [f"exit status {child.returncode}"])[-1])


def _show(folder: Path) -> None:
    rows = summarize(folder)
    write_tables(folder, rows)
    header, body = table_cells(rows)
    table, console = Table(), plain_console()
    for i, title in enumerate(header):
        table.add_column(title.replace(" ", "\n", 1), justify="right" if i else "left", no_wrap=True)
    for cells in body:
        table.add_row(*cells)
    console.width = 1000  # a figure is never cut short to fit the window
    console.print(table)
    for note in table_notes(rows):
        console.print(note)
    console.print(f"Tables: {folder / 'table'}.csv, .md, .tex. Curves: tensorboard --logdir {folder}")
