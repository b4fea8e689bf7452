"""Writing pages, figures and tables without replacing a user's file: a ledger of digests tells ours apart."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.storage.files import read_json, unless_damaged, write_atomically, write_json

FORMAT_VERSION = 1
LEDGER = ".crwn-outputs.json"


def inside(folder: Path, name: str | Path) -> Path:
    """Return ``folder / name``, unless a symbolic link or ``..`` would take a write to some other place."""
    path = folder / name
    if Path(name).is_absolute() or Path(os.path.realpath(path)) != folder.resolve() / name:
        raise CRWNError(
            f"{path} leads elsewhere through a link or `..`, and a run writes only its own folder"
        )
    return path


def own_outputs(folder: Path, wanted: Iterable[str] = ()) -> dict[str, str]:
    """Return the digest of each file that is as we wrote it. Refuses if another file has a ``wanted`` name."""
    with unless_damaged(folder / LEDGER):
        ledger = read_json(folder / LEDGER, FORMAT_VERSION)["files"] if (folder / LEDGER).exists() else None
        names = _before_ledgers(folder) if ledger is None else ledger
        found = {
            name: _digest(path.read_bytes()) for name in names if (path := inside(folder, name)).is_file()
        }
        own = {name: digest for name, digest in found.items() if ledger is None or digest in ledger[name]}
    for name in wanted:
        if inside(folder, name).exists() and name not in own:
            raise CRWNError(
                f"{folder / name} is in the way, and is not as crwn wrote it: move it or rename it"
            )
    return own


def write_outputs(folder: Path, files: Mapping[str, bytes]) -> None:
    """Write the files. The ledger comes first and keeps the old digests too, so that a crash disowns no file."""
    ledger = {name: [digest] for name, digest in own_outputs(folder, files).items()}
    for name, content in files.items():
        ledger.setdefault(name, []).append(_digest(content))
    write_json(folder / LEDGER, {"format_version": FORMAT_VERSION, "files": ledger})
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(folder / name, content)


def _before_ledgers(folder: Path) -> list[str]:
    """Return what release 0.1 wrote: a comparison's tables, and a page that names its maker, with its figures."""
    names = ["table.csv", "table.md", "table.tex"] if (folder / "comparison.json").exists() else []
    page = (folder / "report.html").read_text("latin-1") if (folder / "report.html").is_file() else ""
    if '<meta name="generator" content="crwn-avalanche' in page:
        names += ["report.html", *re.findall(r'<a href="(figures/[^"]+)">', page)]
    return names


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
