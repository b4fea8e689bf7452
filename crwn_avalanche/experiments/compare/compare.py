"""Running a comparison: several configs, each with several seeds."""

import contextlib
import dataclasses
import functools
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.text import printable
from crwn_avalanche.experiments.compare import tables
from crwn_avalanche.experiments.compare.comparison import Method, summarize
from crwn_avalanche.experiments.compare.entries import Entries
from crwn_avalanche.experiments.compare.files import TABLES, write_tables
from crwn_avalanche.experiments.config.config import Config, write_config
from crwn_avalanche.experiments.config.sections import complete
from crwn_avalanche.experiments.jobs.pool import Job, Pool, takes_any_device
from crwn_avalanche.experiments.run.experiment import OtherExperiment
from crwn_avalanche.experiments.run.folder import check_free, clear, locked
from crwn_avalanche.experiments.run.outputs import inside, own_outputs, write_outputs
from crwn_avalanche.experiments.run.results import learned_from, read_results
from crwn_avalanche.experiments.run.runner import Run
from crwn_avalanche.experiments.terminal import print_table, say
from crwn_avalanche.experiments.tune.spaces import space_of


def compare(
    methods: Sequence[Method],
    folder: Path,
    pool: Pool,
    overwrite: bool = False,
    search: dict[str, Any] | None = None,
    columns: Sequence[str] | None = None,
) -> bool:
    """Run what is not complete yet, write the table of all that the folder holds, and return whether none failed.

    Args:
        search: To tune each method first, the ``trials``, ``tasks`` and ``prune`` of its ``Tuning``.
        columns: The measures that the table shows.
    """
    with locked(folder):
        entries = Entries(folder)
        if not entries.runs:
            check_free(folder)
        own_outputs(folder, TABLES)
        # This writes the list of our outputs, without which any later table would count as ours.
        write_outputs(folder, {})
        for method in methods:
            try:
                complete(method.config)
            except CRWNError as error:  # said now, while there is still time to stop and fix it
                say(f"{method.config.name} will fail: {error}")
        try:
            if search:
                methods = _tuned(methods, entries, pool, overwrite, search)
            rows = [_Row(method, place, entries) for place, method in enumerate(methods)]
            entries.write()
            jobs = [job for row in rows for job in row.jobs(overwrite)]
            pool.run(jobs, sum(len(method.seeds) for method in methods))
        except OtherExperiment:  # no failure of a run: the results stay as they are
            entries.forget_unstarted()
            raise
        _show(folder, columns)
    return not entries.failed


def _tuned(
    methods: Sequence[Method], entries: Entries, pool: Pool, overwrite: bool, search: dict[str, Any]
) -> list[Method]:
    """Tune the methods, and return each with its best values. Those whose search failed are left out."""
    from crwn_avalanche.experiments.tune.tuning import Tuning, tuned  # Optuna is an extra

    rows, tunings, jobs = [], {}, []
    for place, method in enumerate(methods):
        if not _has_settings(method):
            rows.append(dataclasses.replace(method, tuning={"trials": 0, "values": {}}))
            entries.enter(method)
            continue
        rows.append(dataclasses.replace(method, config=tuned(method.config, {})))
        home = entries.enter(rows[-1])
        tunings[place] = Tuning(
            config=method.config,
            folder=inside(home, "search"),
            held=tuple(method.swept),
            restart="if other" if overwrite else "never",
            order=place,
            **search,
        )
    if len({row.config.name for row in rows}) < len(rows):
        raise OtherExperiment("a tuned config would have the name of another: give each a `name` of its own")
    entries.write()
    with contextlib.ExitStack() as locks:
        for tuning in tunings.values():
            locks.enter_context(locked(tuning.folder))
            jobs += tuning.first_jobs()
        pool.run(jobs, search["trials"] * len(tunings))
        for place, tuning in tunings.items():
            try:
                best = tuning.finish()
            except CRWNError as error:
                say(f"{rows[place].config.name} failed: {error}")
                entries.record(rows[place], rows[place].seeds, error)
            else:
                about = {"trials": search["trials"], "tasks": search["tasks"], "values": best.values}
                rows[place] = dataclasses.replace(
                    rows[place], config=tuned(tuning.config, best.values), tuning=about
                )
    return [row for row in rows if row.tuning is not None]


def _has_settings(method: Method) -> bool:
    try:
        return bool(space_of(method.config, complete(method.config), method.swept))
    except CRWNError:
        return True  # its search will fail, and say why


class _Row:
    """The jobs of one method."""

    def __init__(self, method: Method, place: int, entries: Entries) -> None:
        self.method, self.place, self.entries = method, place, entries
        entries.enter(method)
        self.folders = entries.folders(method.config.name)

    def jobs(self, overwrite: bool) -> list[Job]:
        seeds, first = self.method.seeds, self.method.runs()[0]
        if not (overwrite and any(self.folders[seed].exists() for seed in seeds)):
            return list(self._runs())
        work = functools.partial(_clear, first, self.folders, seeds)
        # Before any run, so that a stopped command can be continued without --overwrite.
        return [Job(config=first, order=(-1, self.place), work=work, done=self._cleared, trains=False)]

    def _runs(self) -> Iterator[Job]:
        for number, config in enumerate(self.method.runs()):
            yield Job(
                config=config,
                order=(self.place, number),
                work=functools.partial(_run, config, self.folders),
                done=functools.partial(self._record, [config.seed]),
                title=f"{config.name}, seed {config.seed}",
            )

    def _cleared(self, error: CRWNError | None) -> list[Job]:
        if error:
            return self._record(self.method.seeds, error)
        self.entries.forget_tuning(self.method)
        return list(self._runs())

    def _record(self, seeds: list[int], error: CRWNError | None) -> list[Job]:
        if isinstance(error, OtherExperiment):
            advice = "Choose another --out or name, or pass --overwrite with that run's seed among --seeds."
            raise OtherExperiment(f"{error}. {advice}")
        if error:
            say(f"{self.method.config.name}, seed {', '.join(map(str, seeds))} failed: {error}")
        self.entries.record(self.method, seeds, error)
        return []


def _checked(config: Config, row: dict[int, Path], replaced: Sequence[int] = ()) -> tuple[Run, bool]:
    """Build the run, check that it fits the other seeds in ``row``, and say whether it has results already."""
    folder = row[config.seed]
    kept = [
        other for seed, other in row.items() if seed not in replaced and (other / "results.json").exists()
    ]
    run = Run(config, next(iter(kept), None))
    for other in kept:
        run.check_config(other, "seed")
    if kept and folder not in kept:
        run.check_other_seed(kept[0])  # the others were checked against it in their turn
    return run, folder in kept


def _clear(config: Config, row: dict[int, Path], replaced: list[int]) -> None:
    """Remove these seeds' runs if ``config`` can replace them: all at once, so that no row mixes two configs."""
    _checked(config, row, replaced)
    for seed in replaced:
        if row[seed].exists():
            with locked(row[seed]):
                clear(row[seed])


def _run(config: Config, row: dict[int, Path]) -> None:
    """Run or resume one seed. ``row`` has the folder of each seed of this name."""
    if not ((home := row[config.seed].parents[1]) / "comparison.json").exists():
        raise CRWNError(f"its worker does not see {home.absolute()}: choose an --out that all machines share")
    folder, (run, begun) = row[config.seed], _checked(config, row)
    if begun:
        results = read_results(folder)
        learned, fingerprint = learned_from(results)
        run.check_data(fingerprint, learned, folder)
        if results["complete"] and len(learned) == run.tasks:
            say("already complete")
            return
    if takes_any_device(config):
        run.execute(folder, resume=True, overwrite=not begun)
    else:
        _in_own_process(run.config, folder, "--resume" if begun else "--overwrite")


def _in_own_process(config: Config, folder: Path, mode: str) -> None:
    """Start ``crwn run`` for a run on several devices, since Lightning starts each rank by repeating the command."""
    with tempfile.TemporaryDirectory() as scratch:
        write_config(config, Path(scratch))
        start = f"import sys; sys.path += {sys.path!r}; from crwn_avalanche.cli import main; sys.exit(main())"
        script = f"{scratch}/crwn.py"
        Path(script).write_text(start, encoding="utf-8")
        command = [sys.executable, script, "run", f"{scratch}/config.yaml", f"--out={folder}", mode]
        with subprocess.Popen(command, stderr=subprocess.PIPE) as child:
            try:
                messages = child.communicate()[1].decode(errors="replace")
            finally:
                child.terminate()
    sys.stderr.write(messages)
    if child.returncode:
        raise CRWNError((messages.strip().splitlines() or [f"exit status {child.returncode}"])[-1])


def _show(folder: Path, columns: Sequence[str] | None) -> None:
    rows = summarize(folder)
    write_tables(folder, rows, columns)
    table = tables.table_of(rows, columns)
    titles = [printable(title).replace(" ", "\n", 1) for title in table.header]
    print_table(titles, table.body, sum(column.is_text for column in table.columns))
    say(*tables.table_notes(rows), *tables.legend(rows))
    quoted = shlex.quote(str(folder))
    say(f"Tables: {folder / 'table'}.csv, .md, .tex, and seeds.csv. Curves: tensorboard --logdir {quoted}")
    say(f"Figures: crwn report {quoted}")
