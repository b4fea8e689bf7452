"""An experiment, built from its config, and the checks that a folder holds the same one."""

import dataclasses
from pathlib import Path

from crwn_avalanche._utils.errors import CRWNError, differences
from crwn_avalanche.experiments.config import sections
from crwn_avalanche.experiments.config.arguments import Location
from crwn_avalanche.experiments.config.config import Config, read_stored_config
from crwn_avalanche.experiments.run import build
from crwn_avalanche.experiments.run.folder import run_name
from crwn_avalanche.experiments.run.results import learned_from, read_results

# These change where or how far a run goes, but not what it learns.
_FREE = (
    *("format_version", "name", "tasks", "data_root", "report", "published", "published_deviation"),
    *("protocol_name", "measures"),
    *("accelerator", "devices", "num_nodes", "parallel", "strategy.extend_tasks"),
)


class OtherExperiment(CRWNError):
    """The folder holds a run with another config, other data or other code."""


class Experiment:
    """A complete config with its benchmark and its untrained model. Building it checks them, and writes nothing.

    Args:
        continues: The folder of a run whose defaults to keep, if it holds one.

    Attributes:
        code: By name, a digest of each of the user's own classes and functions that the config names.
    """

    def __init__(self, config: Config, continues: Path | None = None) -> None:
        stored = read_stored_config(continues) if continues and run_name(continues) else None
        config = sections.complete(config, stored)
        self.benchmark = build.build_benchmark(config)
        self.model = build.build_untrained_model(config, self.benchmark)
        self.config = build.with_recipe(config, self.model)
        self.tasks = self.benchmark.n_experiences
        self.code = sections.own_code(self.config)

    @property
    def test_sizes(self) -> list[int]:
        return [len(task) for task in getattr(self.benchmark.data, self.config.split)]

    def check_config(self, folder: Path, *free: str) -> None:
        """Refuse to continue another experiment. Paths are not compared: data is known by its digest."""
        stored, new = read_stored_config(folder), self.config.flat()
        defaults = sections.default_keys(self.config) | stored.kept_defaults
        old = {key: value for key, value in defaults.items() if key in new} | stored.flat()
        moved = [key for key, value in new.items() if isinstance(value, Location) and old.get(key)]
        old |= {key: new[key] for key in (*_FREE, *free, *moved) if key in new}
        if changed := differences(old, new):
            raise OtherExperiment(f"{folder} holds a run with another config: {'; '.join(changed)}")
        try:
            code = read_results(folder)["code"]
        except CRWNError:  # without readable results nothing is averaged, and resuming checks the checkpoint
            return
        self.check_code(code, folder)

    def check_code(self, stored: dict[str, str], folder: Path) -> None:
        """Refuse to continue a run of the user's own code as it was before an edit."""
        if edited := [name for name, digest in stored.items() if self.code.get(name) != digest]:
            raise OtherExperiment(
                f"{folder} holds a run from before an edit of the code of {', '.join(edited)}"
            )

    def check_data(self, fingerprint: str, task_names: list[str], folder: Path) -> None:
        """Refuse to continue a run that has learned these tasks, unless our stream begins with them."""
        if (count := len(task_names)) > self.tasks:
            raise OtherExperiment(
                f"{folder} has learned {count} tasks already, and tasks is now {self.tasks}"
            )
        if self.benchmark.data.begins_with(task_names, fingerprint):
            return
        cause = "the examples, the classes or the image size have changed"
        for old, new in zip(task_names, self.benchmark.task_names, strict=False):
            if old != new:
                cause = f"the task {new!r} stands where it learned {old!r}. New tasks must come last"
                break
        raise OtherExperiment(f"{folder} holds a run on other data: {cause}")

    def check_other_seed(self, folder: Path) -> None:
        """Refuse data other than that of the run in ``folder``, beyond what the two seeds decide."""
        results = read_results(folder)
        learned, fingerprint = learned_from(results)
        if not self.benchmark.data.begins_with(learned, fingerprint):
            theirs = dataclasses.replace(self.config, seed=results["seed"], tasks=len(learned))
            if not build.build_benchmark(theirs).data.begins_with(learned, fingerprint):
                raise OtherExperiment(
                    f"{folder} holds a run on other data, which cannot be averaged with this one"
                )
