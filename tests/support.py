"""Helpers that several test files share."""

import json
import struct
from collections import defaultdict

import torch

from crwn_avalanche.data.idx import FILES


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
    varying = ("train_seconds", "eval_seconds", "hardware")
    return results if timings else {key: value for key, value in results.items() if key not in varying}
