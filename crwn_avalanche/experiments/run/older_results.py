"""Upgrading a ``results.json`` of an earlier release, as it is read, to today's keys and definitions."""

import contextlib
from pathlib import Path
from typing import Any

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.experiments.config.yaml_file import read_yaml
from crwn_avalanche.training.accuracy import AccuracyMatrix

_EQUAL_TASKS = ("RotationMNIST", "AugmentMNIST")  # each of their tasks transforms the same test images
_DERIVED = ("final_accuracy", "average_incremental_accuracy", "seen_accuracy", "max_forgetting")


def upgraded(results: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return the results with the measures that follow from their accuracy matrix.

    Outside the class scenario, ``final_accuracy`` used to be the mean over tasks. Where the tasks' sizes were not
    recorded it cannot be recomputed, and is None.
    """
    if "seen_accuracy" in results:
        return results
    tasks = len(results["task_names"])
    is_even = tasks == 1 or results["data"]["name"].startswith(_EQUAL_TASKS)
    sizes = results.get("test_sizes") or ([1] * tasks if is_even else [])
    measures = AccuracyMatrix.from_lists(results["accuracy_matrix"], sizes).measures()
    results = {"code": {}, **results, **{key: measures[key] for key in _DERIVED}}
    if results.get("backbone"):
        with contextlib.suppress(
            CRWNError, OSError, KeyError, AttributeError
        ):  # the config is gone, or edited
            output = read_yaml(folder / "config.yaml")["model"].get("backbone_output", "pooled")
            results["backbone"] = {"output": output, **results["backbone"]}
    return results
