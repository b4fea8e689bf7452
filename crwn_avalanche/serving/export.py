"""Exporting a model as one ONNX file, with its preprocessing inside and the task as an input."""

import copy
import importlib.util
import json
import logging
import math
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from crwn_avalanche._utils.errors import CRWNError, without_logs
from crwn_avalanche.data.preprocessing import resize
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.recipe import ruled_out
from crwn_avalanche.models.tasks import TaskState
from crwn_avalanche.storage.new_file import write_new

FORMAT_VERSION = 1
_MAX_BYTES = 2**31 - 2**24  # one protocol buffer holds 2 GiB


class _Graph(nn.Module):
    """The module that is traced. The tasks' states are stacked, so that the graph computes only the chosen one."""

    labels: Tensor
    absent: Tensor

    def __init__(self, model: ContinualModel, routed: bool) -> None:
        super().__init__()
        light = {id(tensor): tensor.new_empty(0) for tensor in model.learning_state()}
        self.model = copy.deepcopy(model, light).cpu().float().eval()
        self.model.router = self.model.router if routed else None
        self.takes_task = self.model.takes_task_labels
        self.preprocessing = model.catalog.inputs
        self.register_buffer("absent", model.catalog.absent(None))
        if not self.takes_task:
            return
        # The task is an input of the graph, so its classes are too, and the model must not bring its own.
        self.masks, self.model.catalog.scenario = model.catalog.masks_by_task, None
        labels = model.task_labels
        for label in labels:
            self.model.finish_task(label)
        states = [self.model.task(label).state_dict() for label in labels]
        self.keys = [f"tasks.{labels[0]}.{key}" for key in states[0]]
        stacks = (_stacked([state[key] for state in states]) for key in states[0])
        self.stacks = TaskState(**{f"stack{i}": stack for i, stack in enumerate(stacks)})
        self.register_buffer("labels", torch.tensor(labels))
        self.absent = torch.stack([model.catalog.absent(label) for label in labels])
        # The first task stays, as the place into which the chosen one is put.
        self.place = labels[0]
        for label in labels[1:]:
            self.model._drop_task(label)

    def forward(self, inputs: Tensor, task: Tensor | None = None) -> tuple[Tensor, Tensor]:
        if self.preprocessing.takes_images:
            inputs = resize(inputs, self.preprocessing.shape[1:])
        inputs = self.preprocessing.normalise(inputs)
        if task is None:
            logits, absent = self.model(inputs), self.absent
        else:
            # An unknown label gives a row past the end, which the runtime refuses.
            count = len(self.labels)
            row = torch.where(self.labels == task, torch.arange(count), count).min().reshape(1)
            stacks = zip(self.keys, self.stacks.buffers(), strict=True)
            state = {key: stack.index_select(0, row)[0] for key, stack in stacks}
            logits = torch.func.functional_call(self.model, state, (inputs, self.place))
            absent = self.absent.index_select(0, row)
            logits = ruled_out(logits, absent) if self.masks else logits
        return logits, self.model.catalog.probabilities(logits.masked_fill(absent, -math.inf))


def _stacked(tensors: list[Tensor]) -> Tensor:
    """Stack the tasks' tensors. A shorter head is padded with rows that none of its classes uses."""
    return pad_sequence(tensors, batch_first=True) if tensors[0].ndim else torch.stack(tensors)


def export_onnx(
    model: ContinualModel, path: Path | str, *, routed: bool = False, overwrite: bool = False
) -> None:
    """Write a graph from ``inputs`` and ``task`` to ``logits`` and ``probabilities``.

    ``inputs`` is a float32 batch of any length. Images are ``(batch, channels, height, width)`` in [0, 1], of
    any height and width. ``task`` is one int64 label for the batch; a model that ignores tasks lacks it.

    Args:
        model: A trained model.
        path: The ``.onnx`` file.
        routed: Put the model's router in the place of the ``task`` input.
        overwrite: Replace a file that is there.
    """
    if not all(importlib.util.find_spec(name) for name in ("onnx", "onnxscript")):
        raise CRWNError("export needs ONNX: pip install onnx onnxscript onnxruntime")
    if torch.__version__ < "2.7":
        raise CRWNError(f"export needs torch 2.7 or later, not {torch.__version__}")
    if (model.needs_task_labels or model.takes_task_labels) and not model.tasks:
        raise CRWNError("the model has learned no task, so there is nothing to export")
    if routed and not (model.router is not None and model.router.tasks and model.catalog.shares_classes):
        raise CRWNError("routed needs a model with a router, whose tasks share one list of class names")
    size = sum(tensor.nbytes for tensor in model.state_dict().values())
    size -= sum(tensor.nbytes for tensor in model.learning_state())
    if size > _MAX_BYTES:
        raise CRWNError(f"the model has {size / 2**30:.1f} GiB, and an ONNX file holds 2. Remove some tasks.")
    write_new(Path(path), lambda: _convert(model, routed).SerializeToString(), overwrite=overwrite)


def _convert(model: ContinualModel, routed: bool) -> Any:
    graph = _Graph(model, routed).eval().requires_grad_(False)
    shape = graph.preprocessing.shape
    free = {0: "batch"}
    if graph.preprocessing.takes_images:
        free |= {2: "height", 3: "width"}
        shape = (shape[0], shape[1] + 3, shape[2] + 5)  # equal sizes would be traced as always equal
    examples: dict[str, Tensor] = {"inputs": torch.zeros(3, *shape)}
    if graph.takes_task:
        examples["task"] = torch.tensor(model.task_labels[0])
    # The exporter reports on its own internals, about which a user can do nothing.
    with without_logs(logging.WARNING), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program: Any = torch.onnx.export(
            graph,
            tuple(examples.values()),
            input_names=list(examples),
            output_names=["logits", "probabilities"],
            dynamic_shapes={name: free if name == "inputs" else None for name in examples},
            opset_version=18,
            dynamo=True,
            verbose=False,
        )
    proto = program.model_proto
    for part in (proto.graph, *proto.graph.node):
        del part.metadata_props[:]  # names of tensors that were left out, and stack traces with local paths
    tasks = [
        {"label": label, "name": model.catalog.name(label), "class_names": model.catalog.class_names(label)}
        for label in model.task_labels
    ]
    calibration = model.catalog.calibration
    description = {
        "format_version": FORMAT_VERSION,
        "tasks": tasks,
        "class_names": model.catalog.class_names(next(iter(model.task_labels), None))
        if model.catalog.shares_classes
        else None,
        "unknown_below": calibration.floor if calibration and calibration.flags and not routed else None,
        "preprocessing": graph.preprocessing.to_json(),
    }
    proto.metadata_props.add(key="crwn", value=json.dumps(description))
    return proto
