"""Helpers that several test files share."""

import json
import struct
from collections import defaultdict

import torch

from crwn_avalanche.data.sources.idx import FILES


def idx_bytes(tensor):
    header = bytes([0, 0, 8, tensor.ndim]) + struct.pack(f">{tensor.ndim}I", *tensor.shape)
    return header + tensor.to(torch.uint8).numpy().tobytes()


def write_mnist(root, *tensors):
    raw = root / "MNIST" / "raw"
    raw.mkdir(parents=True, exist_ok=True)
    for name, tensor in zip(FILES, tensors, strict=True):
        (raw / name).write_bytes(idx_bytes(tensor))
    return raw


def same_state(one, other):
    one, other = (part if isinstance(part, dict) else part.state_dict() for part in (one, other))
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)


def largest_difference(one, other):
    assert one.keys() == other.keys()
    return max(float((one[key].float() - other[key].float()).abs().max()) for key in one if one[key].numel())


def evaluator(*metrics):
    from avalanche.training.plugins import EvaluationPlugin

    from crwn_avalanche import TaskMetrics

    return EvaluationPlugin(TaskMetrics(), *metrics, loggers=[])


def learn(strategy, benchmark, start=0, stop=None):
    """The usual loop. Returns what ``TaskMetrics`` measured."""
    for experience in benchmark.train_stream[start:stop]:
        strategy.train(experience)
        strategy.eval(benchmark.test_stream)
    return strategy.evaluator.metrics[0].result()


def scalars(folder):
    """Every point in the folder's event files, doubled ones included, as {tag: [(step, value)]}."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    points = defaultdict(list)
    for path in sorted(folder.rglob("events.out.tfevents.*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                points[value.tag].append((event.step, value.simple_value))
    return dict(points)


def results_of(folder, timings=True):
    results = json.loads((folder / "results.json").read_text(encoding="utf-8"))
    varying = ("train_seconds", "eval_seconds", "encode_seconds", "hardware")
    return results if timings else {key: value for key, value in results.items() if key not in varying}


def blobs(**options):
    """Three tasks of two classes, each a cloud of 30 vectors of 12 numbers."""
    from crwn_avalanche import DatasetTasks

    draws, y = torch.Generator().manual_seed(0), torch.arange(180) % 6
    x = torch.randn(6, 12, generator=draws)[y] + 0.7 * torch.randn(180, 12, generator=draws)
    return DatasetTasks({str(i): (x[y // 2 == i], y[y // 2 == i]) for i in range(3)}, **options)


# Twenty places for six classes leave a remainder, which must go to the same classes after resuming.
BASELINES = {
    "Naive": {},
    "Cumulative": {},
    "Replay": {"mem_size": 20},
    "EWC": {"ewc_lambda": 100.0},
    "SynapticIntelligence": {"si_lambda": 100.0},
    "LwF": {"alpha": 1.0, "temperature": 2.0},
    "DER": {"mem_size": 20},
    "AGEM": {"patterns_per_exp": 10},
    "MIR": {"mem_size": 20, "subsample": 10, "batch_size_mem": 8},
    "GDumb": {"mem_size": 20},
    "MAS": {"verbose": False},
    "ER_ACE": {"mem_size": 20},
    "FromScratchTraining": {},
}


def adopted(name, recipe=None, model=None, **arguments):
    """One of Avalanche's strategies as a config builds it, by default on a small network for ``blobs``."""
    from avalanche.training import supervised

    from crwn_avalanche import MLP, Recipe
    from crwn_avalanche.avalanche.strategies.adopted import build_adopted

    parts = {"model": model or MLP(12, 6, width=16), "recipe": recipe or Recipe(steps=5, batch_size=8)}
    return build_adopted(getattr(supervised, name), arguments, evaluator=evaluator(), **parts)
