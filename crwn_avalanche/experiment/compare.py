"""Several configs over several seeds."""

import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from crwn_avalanche.errors import CRWNError
from crwn_avalanche.experiment.runner import OtherExperiment, Run
from crwn_avalanche.experiment.terminal import print_table, say
from crwn_avalanche.records import tables
from crwn_avalanche.records.comparison import read_comparison, summarize, write_comparison
from crwn_avalanche.records.config import Config, write_config
from crwn_avalanche.records.folder import check_free, clear, folder_name, locked
from crwn_avalanche.records.outputs import inside, own_outputs, write_outputs
from crwn_avalanche.records.results import learned_from, read_results
from crwn_avalanche.records.sections import complete


def compare(configs: Sequence[Config], folder: Path, overwrite: bool = False) -> bool:
    """Run what is not complete yet, and write the table of all that the folder holds. True if none failed."""
    with locked(folder):
        entries = read_comparison(folder) if (folder / "comparison.json").exists() else []
        if not entries:
            check_free(folder)
        own_outputs(folder, tables.TABLES)
        write_outputs(folder, {})  # the ledger, without which any later table would count as ours
        for config in {config.name: config for config in configs}.values():
            try:
                complete(config)
            except CRWNError as error:  # said now, while there is still time to stop and mend it
                say(f"{config.name} will fail: {error}")
        before = list(entries)
        jobs = [(config, _entry(entries, config.name, config.seed)) for config in configs]
        places = {(entry["name"], entry["seed"]): inside(folder, entry["folder"]) for entry in entries}
        write_comparison(folder, entries)
        for number, (config, entry) in enumerate(jobs):
            say(f"{config.name}, seed {config.seed}")
            row = {seed: place for (name, seed), place in places.items() if name == config.name}
            replaced = [other.seed for other in configs[number:] if overwrite and other.name == config.name]
            try:
                _run(config, row, replaced)
                entry["error"] = None
            except OtherExperiment as error:  # no failure of this run: the results stay as they are
                write_comparison(
                    folder, [e for e in entries if e in before or (folder / e["folder"]).exists()]
                )
                advice = (
                    "Choose another --out or name, or pass --overwrite with that run's seed among --seeds."
                )
                raise CRWNError(f"{error}. {advice}") from None
            except Exception as error:
                entry["error"] = (
                    str(error) if isinstance(error, CRWNError) else f"{type(error).__name__}: {error}"
                )
                say(f"failed: {entry['error']}")
            write_comparison(folder, entries)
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


def _run(config: Config, row: dict[int, Path], replaced: list[int]) -> None:
    """``row`` has the folder of each seed of this name."""
    folder = row[config.seed]
    kept = [
        other for seed, other in row.items() if seed not in replaced and (other / "results.json").exists()
    ]
    run = Run(config, next(iter(kept), None))
    for other in kept:
        run.check_config(other, "seed")
    if kept and folder not in kept:
        run.check_other_seed(kept[0])  # the others were checked against it in their turn
    for seed in replaced:  # all at once, so that a row never mixes two configs
        if row[seed].exists():
            with locked(row[seed]):
                clear(row[seed])
    if folder in kept:
        results = read_results(folder)
        learned, fingerprint = learned_from(results)
        run.check_data(fingerprint, learned, folder)
        if results["complete"] and len(learned) == run.tasks:
            say("already complete")
            return
    if config.devices == 1 and config.num_nodes == 1:
        run.execute(folder, resume=True, overwrite=folder not in kept)
    else:
        _in_own_process(run.config, folder, "--resume" if folder in kept else "--overwrite")


def _in_own_process(config: Config, folder: Path, mode: str) -> None:
    """Lightning starts its other ranks by running the command again, so that must be one run's command."""
    with tempfile.TemporaryDirectory() as scratch:
        write_config(config, Path(scratch))
        start = f"import sys; sys.path += {sys.path!r}; from crwn_avalanche.cli import main; sys.exit(main())"
        Path(scratch, "crwn.py").write_text(start, encoding="utf-8")
        command = [
            sys.executable,
            f"{scratch}/crwn.py",
            "run",
            f"{scratch}/config.yaml",
            f"--out={folder}",
            mode,
        ]
        with subprocess.Popen(command, stderr=subprocess.PIPE) as child:
            try:
                messages = child.communicate()[1].decode(errors="replace")
            finally:
                child.terminate()
    sys.stderr.write(messages)
    if child.returncode:
        raise CRWNError((messages.strip().splitlines() or [f"exit status {child.returncode}"])[-1])


def _show(folder: Path) -> None:
    rows = summarize(folder)
    tables.write_tables(folder, rows)
    header, body = tables.table_cells(rows)
    print_table([title.replace(" ", "\n", 1) for title in header], body, 1 + ("data" in header))
    say(*tables.table_notes(rows), *tables.legend(rows))
    quoted = shlex.quote(str(folder))
    say(f"Tables: {folder / 'table'}.csv, .md, .tex, and seeds.csv. Curves: tensorboard --logdir {quoted}")
    say(f"Figures: crwn report {quoted}")
