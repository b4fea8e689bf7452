"""Continual learning with fixed random weights and one small context per task.

Names are imported on first use, so that ``crwn --help`` needs no torch and ``load`` no Avalanche.
"""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "CRWNError": "errors",
    "Recipe": "recipes",
    "ContinualModel": "models.base",
    "FlyNet": "models.flynet",
    "NeuroModNet": "models.neuromodnet",
    "GSH": "models.gsh",
    "TGSH": "models.gsh",
    "SupSupNet": "models.supsup",
    "PSPNet": "models.psp",
    "BatchEnsembleNet": "models.batch_ensemble",
    "MTLNet": "models.mtl",
    "MLP": "models.mtl",
    "RotationMNIST": "benchmarks.mnist",
    "AugmentMNIST": "benchmarks.mnist",
    "SplitDigits": "benchmarks.mnist",
    "FolderTasks": "benchmarks.own",
    "NpzTasks": "benchmarks.own",
    "DatasetTasks": "benchmarks.own",
    "TransformTasks": "benchmarks.own",
    "CRWN": "strategies.methods",
    "SupSup": "strategies.methods",
    "PSP": "strategies.methods",
    "BatchEnsemble": "strategies.methods",
    "MTL": "strategies.methods",
    "ClosedFormNet": "models.closed_form",
    "ClosedForm": "strategies.closed_form",
    "Router": "models.router",
    "add_blend": "inference.transfer",
    "fit_blend": "inference.transfer",
    "BlendPlugin": "strategies.transfer",
    "TaskMetrics": "strategies.metrics",
    "CRWNModule": "lit.module",
    "StreamDataModule": "lit.datamodule",
    "fit_stream": "lit.stream",
    "load": "storage.model",
    "save_task": "storage.task_file",
    "load_task": "storage.task_file",
    "predict": "inference.predict",
    "export_onnx": "export",
    "save": "storage.model",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
