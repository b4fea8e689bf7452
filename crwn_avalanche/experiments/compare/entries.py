"""The list of runs in ``comparison.json``, updated while a command runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from crwn_avalanche.experiments.compare.comparison import Method, read_comparison, write_comparison
from crwn_avalanche.experiments.run.folder import folder_name
from crwn_avalanche.experiments.run.outputs import inside


class Entries:
    """The runs of a comparison, each with its folder. The caller holds the lock.

    Attributes:
        failed: Whether a run of this command has failed.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.failed = folder, False
        self.runs = read_comparison(folder) if (folder / "comparison.json").exists() else []
        self._stored = len(self.runs)

    def enter(self, method: Method) -> Path:
        """Add the method's new seeds, and return the folder that holds all its seeds."""
        name = method.config.name
        homes = {entry["name"]: entry["folder"].split("/")[0] for entry in self.runs}
        home = homes.get(name) or folder_name(name)
        while name not in homes and home.lower() in {"figures", *(taken.lower() for taken in homes.values())}:
            home += "_"
        known = self.folders(name)
        for seed in method.seeds:
            if seed not in known:
                entry = {"name": name, "seed": seed, "folder": f"{home}/seed-{seed}", "error": None}
                self.runs.append(entry | ({"swept": method.swept} if method.swept else {}))
        return inside(self.folder, home)

    def folders(self, name: str) -> dict[int, Path]:
        return {entry["seed"]: inside(self.folder, entry["folder"]) for entry in self._named(name)}

    def record(self, method: Method, seeds: Sequence[int], error: Exception | None) -> None:
        self.failed |= error is not None
        for entry in self._named(method.config.name):
            if entry["seed"] in seeds:
                entry["error"] = error and str(error)
                if method.tuning and not error:
                    entry["tuning"] = method.tuning
        self.write()

    def forget_tuning(self, method: Method) -> None:
        """Drop the tuned values of seeds whose runs were removed, since the next runs may have others."""
        for entry in self._named(method.config.name):
            if entry["seed"] in method.seeds:
                entry.pop("tuning", None)
        self.write()

    def forget_unstarted(self) -> None:
        """Drop the entries that this command added, unless their runs have begun."""
        self.runs[self._stored :] = [
            e for e in self.runs[self._stored :] if (self.folder / e["folder"]).exists()
        ]
        self.write()

    def write(self) -> None:
        write_comparison(self.folder, self.runs)

    def _named(self, name: str) -> list[dict[str, Any]]:
        return [entry for entry in self.runs if entry["name"] == name]
