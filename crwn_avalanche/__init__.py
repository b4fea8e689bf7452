"""Continual learning with fixed random weights and one small context per task.

Names are imported on first use, so that ``crwn --help`` needs no torch and ``load`` no Avalanche.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from crwn_avalanche.benchmarks.mnist import AugmentMNIST as AugmentMNIST
    from crwn_avalanche.benchmarks.mnist import RotationMNIST as RotationMNIST
    from crwn_avalanche.benchmarks.mnist import SplitDigits as SplitDigits
    from crwn_avalanche.benchmarks.own import DatasetTasks as DatasetTasks
    from crwn_avalanche.benchmarks.own import FolderTasks as FolderTasks
    from crwn_avalanche.benchmarks.own import NpzTasks as NpzTasks
    from crwn_avalanche.benchmarks.own import TransformTasks as TransformTasks
    from crwn_avalanche.benchmarks.stream import Benchmark as Benchmark
    from crwn_avalanche.errors import CRWNError as CRWNError
    from crwn_avalanche.errors import NotApplicable as NotApplicable
    from crwn_avalanche.export import export_onnx as export_onnx
    from crwn_avalanche.inference.predict import predict as predict
    from crwn_avalanche.inference.transfer import add_blend as add_blend
    from crwn_avalanche.inference.transfer import fit_blend as fit_blend
    from crwn_avalanche.lit.datamodule import StreamDataModule as StreamDataModule
    from crwn_avalanche.lit.module import CRWNModule as CRWNModule
    from crwn_avalanche.lit.stream import fit_stream as fit_stream
    from crwn_avalanche.models.base import ContinualModel as ContinualModel
    from crwn_avalanche.models.batch_ensemble import BatchEnsembleNet as BatchEnsembleNet
    from crwn_avalanche.models.closed_form import ClosedFormNet as ClosedFormNet
    from crwn_avalanche.models.flynet import FlyNet as FlyNet
    from crwn_avalanche.models.gsh import GSH as GSH
    from crwn_avalanche.models.gsh import TGSH as TGSH
    from crwn_avalanche.models.mtl import MLP as MLP
    from crwn_avalanche.models.mtl import MTLNet as MTLNet
    from crwn_avalanche.models.neuromodnet import NeuroModNet as NeuroModNet
    from crwn_avalanche.models.psp import PSPNet as PSPNet
    from crwn_avalanche.models.router import Router as Router
    from crwn_avalanche.models.supsup import SupSupNet as SupSupNet
    from crwn_avalanche.recipes import Recipe as Recipe
    from crwn_avalanche.storage.model import load as load
    from crwn_avalanche.storage.model import save as save
    from crwn_avalanche.storage.task_file import load_task as load_task
    from crwn_avalanche.storage.task_file import save_task as save_task
    from crwn_avalanche.strategies.closed_form import ClosedForm as ClosedForm
    from crwn_avalanche.strategies.methods import CRWN as CRWN
    from crwn_avalanche.strategies.methods import MTL as MTL
    from crwn_avalanche.strategies.methods import PSP as PSP
    from crwn_avalanche.strategies.methods import BatchEnsemble as BatchEnsemble
    from crwn_avalanche.strategies.methods import SupSup as SupSup
    from crwn_avalanche.strategies.metrics import TaskMetrics as TaskMetrics
    from crwn_avalanche.strategies.transfer import BlendPlugin as BlendPlugin

__version__ = "0.1.0"

_HOMES = {
    "CRWNError": "errors",
    "NotApplicable": "errors",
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
    "Benchmark": "benchmarks.stream",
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
    if name in ("analysis", "report"):
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
