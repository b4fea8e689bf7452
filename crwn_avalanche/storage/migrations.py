"""Upgrade what earlier releases stored to today's format. Each reader calls one function here, once.

Two releases wrote format 1, and the first left out keys that the second has. No other module knows of either.
Importing this needs no torch.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from crwn_avalanche.training.accuracy import AccuracyMatrix

# Of checkpoints, Lightning checkpoints, task files, configs, results and searches.
FORMAT_VERSION = 2

Document = dict[str, Any]

# The values under which data is read, and a ClosedFormNet solved, as before these arguments existed.
_DATA_DEFAULTS = {"duplicates": "keep", "infer_splits": False, "check_names": False, "prefer_folders": True}
_MODEL_DEFAULTS: dict[str, Document] = {"ClosedFormNet": {"balance": 0.0, "blend": False}}
# The first release stretched images bilinearly, whatever the network's config said.
_STRETCH = {"interpolation": "bilinear", "crop": None, "squash": False, "antialias": False, "bgr": False}
_MOVED_MODULES = {
    r"seam\.mended_plugins": "avalanche.plugin_fixes",
    r"seam\.mended_strategies": "avalanche.strategy_fixes",
    r"seam\b": "avalanche",
    r"strategies\b": "avalanche.strategies",
    r"benchmarks\b": "avalanche.benchmarks",
}


def upgrade_checkpoint(document: Document, version: int) -> Document:
    """Upgrade the document of a checkpoint folder."""
    if version == FORMAT_VERSION:
        return document
    document = {**document, "model": upgrade_model(document["model"])}
    if "state" in document:
        document["settings"] = {**document["settings"], "model": upgrade_model(document["settings"]["model"])}
        document["state"] = {
            "unfinished": {"$": "dict", "value": {}},
            **_with_moved_modules(document["state"]),
        }
        # Other data could go on with a task, and a stream that began so must end so.
        document["extend_tasks"] = True
    return document


def upgrade_tensors(tensors: Document, version: int) -> Document:
    """Upgrade one file of a checkpoint's tensors."""
    if version == FORMAT_VERSION:
        return tensors
    import torch

    from crwn_avalanche.data.digests import UNLABELLED

    if tensors.keys() == {"digests"}:
        return {**tensors, "labels": torch.full_like(tensors["digests"], UNLABELLED, dtype=torch.int32)}
    # A closed-form model chose its ridge on held-out sums, where it now keeps a sample.
    tensors = {key: tensor for key, tensor in tensors.items() if key not in ("held_gram", "held_by_class")}
    if "sums.counts" in tensors:
        tensors |= {"counts": tensors["sums.counts"], "sample.features": torch.zeros(0)}
        tensors |= {f"sample.{key}": torch.zeros(0).long() for key in ("labels", "digests", "copies")}
        if "whitening" in tensors:  # SLDA
            tensors["origin"] = tensors["whitening"].new_zeros(len(tensors["whitening"]))
    return tensors


def upgrade_model(description: Document) -> Document:
    """Upgrade a model's description, or leave one of today's as it is.

    Lightning hands this part of its checkpoint to a constructor, without the version.
    """
    arguments = {**_MODEL_DEFAULTS.get(description["class"], {}), **description["arguments"]}
    description = {**description, "arguments": arguments}
    name = arguments.get("backbone")
    if "network" not in description and isinstance(name, str) and not name.startswith("("):
        description["network"] = _first_network(name)
    return {**description, "network": _with_pooling(description.get("network"))}


def upgrade_lightning(checkpoint: Document) -> Document:
    """Return the upgraded entry ``crwn`` of a Lightning checkpoint."""
    stored = checkpoint["crwn"]
    if stored["format_version"] == FORMAT_VERSION:
        return stored
    # The first release stored only which tasks the model had, so the rest comes from Lightning's own counters.
    progress = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.batch_progress")
    return {
        "training": stored["tasks"][-1:],
        "position": None,
        "batches": progress["total"]["processed"] if progress else 0,
        "stopped": False,
        "steps": checkpoint.get("global_step", 0),
        "accuracy": {},
        "extend_tasks": True,
        **stored,
    }


def upgrade_task(about: Document) -> Document:
    """Upgrade the header of a task file."""
    if about["format_version"] == FORMAT_VERSION:
        return about
    network = _with_pooling(about.get("network")) or {"view": _STRETCH, "precision": "float32"}
    return {"scenario": None, "signatures": None, **about, "network": network}


def upgrade_config(values: Document) -> Document:
    """Upgrade the ``config.yaml`` of a run that is to be continued."""
    if values.get("format_version") == FORMAT_VERSION:
        return values
    sections = {name: values.get(name) or {} for name in ("model", "data")}
    flat = {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}
    return {**values, "kept_defaults": _kept_defaults(flat)}


def upgrade_search(document: Document) -> Document:
    """Upgrade ``search.json``."""
    if document["format_version"] == FORMAT_VERSION:
        return document
    kept = _kept_defaults(document["experiment"])
    return {**document, "code": {}, "measure": "mean_unless_class", "kept_defaults": kept}


def upgrade_results(results: Document, model_section: Callable[[], Mapping[str, Any] | None]) -> Document:
    """Upgrade ``results.json``, with the measures that follow from its accuracy matrix.

    Outside the class scenario, ``final_accuracy`` was the mean over tasks. Where the tasks' sizes were not
    recorded it cannot be computed again, and is None.

    Args:
        model_section: Reads that part of the run's config, or returns None if it is gone.
    """
    if results["format_version"] == FORMAT_VERSION:
        return results
    tasks = len(results["task_names"])
    # Each task of these two benchmarks transforms the same test images.
    is_even = tasks == 1 or results["data"]["name"].startswith(("RotationMNIST", "AugmentMNIST"))
    sizes = results.get("test_sizes") or ([1] * tasks if is_even else [])
    measures = AccuracyMatrix.from_lists(results["accuracy_matrix"], sizes).measures()
    derived = ("final_accuracy", "average_incremental_accuracy", "seen_accuracy", "max_forgetting")
    results = {"code": {}, **results, **{key: measures[key] for key in derived}}
    if results.get("backbone") and (model := model_section()) is not None:
        results["backbone"] = {"output": model.get("backbone_output", "pooled"), **results["backbone"]}
    return results


def _kept_defaults(flat: Mapping[str, Any]) -> Document:
    """Return, for the dotted keys that a stored experiment lacks, the values that give its behaviour."""
    defaults = {
        f"model.{key}": value for key, value in _MODEL_DEFAULTS.get(flat.get("model.name", ""), {}).items()
    }
    if "." not in flat.get("data.name", ""):  # one of our benchmarks
        defaults |= {f"data.{key}": value for key, value in _DATA_DEFAULTS.items()}
    return {key: value for key, value in defaults.items() if key not in flat}


def _first_network(name: str) -> Document:
    """Describe a backbone of the first release, which took timm's names alone and stored nothing about them."""
    from crwn_avalanche.features.backbones.from_timm import data_config
    from crwn_avalanche.features.backbones.hub import timm_name

    config = data_config(name := timm_name(name))
    view = {"shape": config["input_size"], "mean": config["mean"], "std": config["std"], **_STRETCH}
    architecture = {"name": name, "arguments": {}}
    return {"library": "timm", "architecture": architecture, "view": view, "precision": "float32"}


def _with_pooling(network: Document | None) -> Document | None:
    """Add the pooling of format 1, which took a transformer's class token even where it had a pooler."""
    if network is None:
        return None
    first = "token" if network["library"] == "transformers" else "pooler"
    view = {"round_margin": False, "bgr": False, **network["view"]}
    return {"pooling": {"first": first, "second": "mean"}, "revision": None, **network, "view": view}


def _with_moved_modules(stored: Any) -> Any:
    """Return stored objects with the modules of their classes under today's names."""
    if isinstance(stored, list):
        return [*map(_with_moved_modules, stored)]
    if not isinstance(stored, dict):
        return stored
    stored = {key: _with_moved_modules(value) for key, value in stored.items()}
    if stored.get("$") == "object":
        for old, new in _MOVED_MODULES.items():
            module = stored["value"]["module"]
            stored["value"]["module"] = re.sub(rf"^crwn_avalanche\.{old}", f"crwn_avalanche.{new}", module)
    return stored
