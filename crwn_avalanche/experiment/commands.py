"""``crwn run`` and ``crwn compare``. Whatever can be refused without torch is refused before importing it."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from crwn_avalanche.errors import CRWNError, check_int
from crwn_avalanche.experiment.config import find_configs, read_config
from crwn_avalanche.experiment.folder import check_free, default_folder, holds_run


class Stopped(Exception):
    """The user or the system ended the command. Holds the arguments to add in order to resume it."""


def run_command(
    name: str | None, out: Path | None, overrides: dict[str, str], resume: bool, overwrite: bool
) -> int:
    if name is None and resume and out is not None:
        if not (out / "config.yaml").is_file():
            raise CRWNError(f"{out} holds no run to resume: name a config to start one")
        name = str(out / "config.yaml")
    path, *others = find_configs(name or ("local-10d" if "data_root" in overrides else "sample"))
    if others:
        raise CRWNError(f"{name} is a folder of configs: run one of them, or all with `crwn compare {name}`")
    config = read_config(path, overrides)
    folder = out or default_folder(config.name, existing=resume or overwrite)
    if not (resume or overwrite):
        check_free(folder)
    try:
        from crwn_avalanche.experiment.progress import plain_console, print_results
        from crwn_avalanche.experiment.runner import Run

        results = Run(config).execute(folder, resume=resume, overwrite=overwrite)
    except KeyboardInterrupt:
        raise Stopped(*([] if out else ["--out", str(folder)]), *["--resume"] * holds_run(folder)) from None
    if results is not None:
        print_results(results)
        report = f"Report: {folder / 'report.html'}\n" if config.report else ""
        plain_console().print(f"{report}Curves: tensorboard --logdir {shlex.quote(str(folder))}")
    return 0


def compare_command(
    names: Sequence[str],
    seeds: Sequence[int] | None,
    out: Path | None,
    overrides: dict[str, str],
    overwrite: bool,
) -> int:
    for seed in seeds or ():
        check_int("each seed", seed, 0)
    # A page for every run would take longer than many runs do; `crwn report` draws one for them all.
    overrides = {"report": "false", **overrides}
    configs = [read_config(path, overrides) for name in names for path in find_configs(name)]
    try:
        from crwn_avalanche.experiment.compare import compare

        return 0 if compare(configs, seeds, out or Path("runs", "comparison"), overwrite) else 1
    except KeyboardInterrupt:
        raise Stopped("--resume") from None
