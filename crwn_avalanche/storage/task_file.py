"""One task as a small file that another model with the same fixed matrices can take in."""

import copy
import json
import math
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from crwn_avalanche._utils.digests import tensors_digest
from crwn_avalanche._utils.errors import CRWNError, NotApplicable, check_int
from crwn_avalanche._utils.paths import user_path
from crwn_avalanche.data.preprocessing import Preprocessing
from crwn_avalanche.features.backbones.base import agree
from crwn_avalanche.models.adapters.base import NetworkModel
from crwn_avalanche.models.base import ContinualModel
from crwn_avalanche.models.catalog import Task
from crwn_avalanche.models.phases import evaluating
from crwn_avalanche.models.routing.router import Router
from crwn_avalanche.storage.files import check_version
from crwn_avalanche.storage.migrations import FORMAT_VERSION, upgrade_task
from crwn_avalanche.storage.new_file import write_new

_HEADER = "crwn-task"
_FRESH = "Load it into a model that has no task yet, which takes on the task's settings."


def save_task(model: ContinualModel, task: str | int, path: Path | str, *, overwrite: bool = False) -> None:
    """Write a task with its name, its classes and what the router knows of it.

    Args:
        model: One with a state for each task.
        task: A name or a label.
        path: The file, in safetensors' format.
        overwrite: Replace a file that is there.

    Examples:
        >>> model = crwn.FlyNet(units=100)
        >>> model.add_task(3)
        >>> crwn.save_task(model, 3, "three.safetensors")
        >>> crwn.load_task(crwn.FlyNet(units=100), "three.safetensors")
        3
    """
    if not model.needs_task_labels:
        raise NotApplicable(f"{type(model).__name__} keeps nothing for a single task: save the whole model")
    label = model.catalog.find(task)
    router = model.router if model.router is not None and model.router.has_task(label) else None
    parts = {"task": model.task(label)} | ({"router": router.task(label)} if router else {})
    tensors = {
        f"{part}.{key}": tensor.cpu().contiguous().clone()
        for part, module in parts.items()
        for key, tensor in module.state_dict().items()
    }
    tensors["probe"] = _probe(model, label)
    about = {
        "format_version": FORMAT_VERSION,
        "label": label,
        "name": model.catalog[label].name,
        "classes": model.catalog[label].classes,
        "class_names": model.catalog.class_names(label),
        "signatures": model.catalog[label].signatures,
        "preprocessing": _preprocessing(model),
        "model": _called(model),
        "fixed": _fixed_digest(model),
        "router": router and router.arguments,
        "scenario": model.catalog.scenario,
        "network": _network(model),
    }
    header = {_HEADER: json.dumps({**about, "sha256": tensors_digest(tensors, about)})}
    write_new(Path(path), lambda: safetensors.torch.save(tensors, header), overwrite=overwrite)


def load_task(
    model: ContinualModel, path: Path | str, *, name: str | None = None, label: int | None = None
) -> int:
    """Add the task of a file to a model, and return its label.

    The task answers as it did in its own model. If it would not, it is refused and the model is left as it was.

    Args:
        model: One with the same fixed matrices, or the same network, as the task's own.
        path: What ``save_task`` wrote.
        name: In place of the task's own.
        label: By default the task's own, or if that is taken the next free one.
    """
    path = user_path(path)
    about, tensors = _read(path)
    metadata, router, restore_backbone = copy.deepcopy(model.metadata), model.router, _backbone_keeper(model)
    added = None
    try:
        _fit_fixed_part(model, about, path)
        name = about["name"] if name is None else unicodedata.normalize("NFC", name)
        added = _free_label(model, about["label"], name, label)
        model.catalog.enter(Task(added, name, about["classes"], about["class_names"], about["signatures"]))
        if not model.tasks:
            _follow(model, about)
        _check_conditions(model, added, about, path)
        _insert(model, added, tensors, about, path)
    except BaseException:
        if added is not None and model.has_task(added):
            model._drop_task(added)
        model.metadata, model.router = metadata, router
        restore_backbone()
        raise
    return added


def _follow(model: ContinualModel, about: dict[str, Any]) -> None:
    """Give a model that has no task yet the conditions under which this one was learned."""
    if about["preprocessing"] and model.catalog.preprocessing is None:
        model.catalog.preprocessing = Preprocessing.from_json(about["preprocessing"])
    if about["router"] and model.router is None:
        model.router = Router(**about["router"])
    scenario = about["scenario"]
    model.catalog.scenario = "class" if scenario == "task" and model.router is not None else scenario


def _fit_fixed_part(model: ContinualModel, about: dict[str, Any], path: Path) -> None:
    """Check the shared weights, and give the backbone the task's settings unless the model depends on its own."""
    restore_backbone, ours = _backbone_keeper(model), None
    if model.backbone is not None and model.backbone.describe() is not None:
        asked = ("backbone_size", "backbone_crop", "network_size")
        if model.tasks or any(model.arguments.get(key) is not None for key in asked):
            ours = _backbone_features(model)
        # This comes first, since the pooling decides which weights a network has.
        model.backbone.restore(about["network"])
    if about["fixed"] != _fixed_digest(model):
        restore_backbone()
        raise _other_weights(model, about, path)
    if ours is not None:
        if not agree(ours, _backbone_features(model)):
            raise CRWNError(
                f"{path} was learned with other settings of the network (its size, crop, normalisation or "
                f"pooling) than this model has. {_FRESH}"
            )
        restore_backbone()


def _backbone_keeper(model: ContinualModel) -> Callable[[], None]:
    """Return a function that puts the model's backbone back as it is now."""
    if (backbone := model.backbone) is None:
        return lambda: None
    source, precision = backbone.source, backbone.wanted_precision

    def restore() -> None:
        backbone.use(source)
        backbone.wanted_precision = precision

    return restore


def _backbone_features(model: ContinualModel) -> Tensor:
    """Return the backbone's features of the probe in float32, since equal settings can be spelled in two ways."""
    assert model.backbone is not None
    restore, model.backbone.wanted_precision = _backbone_keeper(model), "float32"
    features = model.backbone(_probe_inputs(model).abs(), Preprocessing(model.input_shape, (0.0,), (1.0,)))
    restore()
    return features


def _check_conditions(model: ContinualModel, label: int, about: dict[str, Any], path: Path) -> None:
    """Refuse a task that would get other inputs here, answer among other classes, or be found in another way."""
    theirs, ours = about["preprocessing"], _preprocessing(model)
    # A model without preprocessing reads no files, and only a backbone would treat its tensors differently.
    if theirs != ours and (ours or model.backbone is not None):
        raise CRWNError(
            f"{path} was learned with the preprocessing {theirs}, but this model has {ours}. {_FRESH}"
        )
    masked = about["scenario"] in ("task", "class")
    if masked != model.catalog.masks_by_task and model.catalog.absent(label).any():
        rules = {True: "a task answers among its own classes", False: "every output may answer"}
        raise CRWNError(
            f"{path} is from a model in which {rules[masked]}, but in this one {rules[not masked]}. {_FRESH}"
        )
    if about["router"] and model.router is None:
        raise CRWNError(
            f"{path} is from a model with a router, and this one has none to find the task. To use it by name "
            "alone, set its own model's router to None and save it again."
        )
    if model.router is not None and not about["router"]:
        raise CRWNError(
            f"{path} was saved without a router, so this model's router would give its images to other tasks. "
            "Save it from a model with a router, or set this model's router to None."
        )
    if model.router is not None and about["router"]["size"] != model.router.size:
        raise CRWNError(
            f"{path} comes from a router of size {about['router']['size']}, whose likelihoods do not compare "
            f"with those of this model's (size {model.router.size})"
        )


def _read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            about = json.loads(file.metadata()[_HEADER])
            version = int(about["format_version"])
            tensors = {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118 (no dict)
    except (OSError, safetensors.SafetensorError) as error:
        raise CRWNError(f"cannot read {path} as a task file: {error}") from None
    except (KeyError, TypeError, ValueError):
        raise CRWNError(f"{path} was not written by save_task, or is damaged") from None
    check_version(path, version, FORMAT_VERSION)
    if about.pop("sha256", None) != tensors_digest(tensors, about):
        raise CRWNError(f"{path} is damaged: its content does not match its digest")
    return upgrade_task(about), tensors


def _other_weights(model: ContinualModel, about: dict[str, Any], path: Path) -> CRWNError:
    if isinstance(model, NetworkModel):
        return CRWNError(
            f"{path} was learned by a {about['model']}, but this is a {_called(model)}. Both need the same "
            "network with the same weights, and the same input shape and number of classes."
        )
    return CRWNError(
        f"{path} was learned on other fixed matrices (of a {about['model']}) than those of this "
        f"{type(model).__name__} with seed {model.seed}. Both need the same seed, encoder, input shape, "
        "number of classes and size, and shared weights must not have trained since."
    )


def _free_label(model: ContinualModel, own: int, name: str | None, wanted: int | None) -> int:
    if name in [model.catalog.name(label) for label in model.task_labels]:
        raise CRWNError(f"the model already has a task called {name!r}: remove it, or pass another name")
    if wanted is not None:
        check_int("label", wanted, 0)
        if model.has_task(wanted):
            raise CRWNError(
                f"the model already has a task with the label {wanted}: remove it, or pass another"
            )
        return int(wanted)
    # Tasks that the model's stream has yet to bring keep their labels.
    planned = model.catalog.named
    taken = {*model.task_labels, *planned.values()}
    return planned.get(name or "", max(taken) + 1 if own in taken else own)


def _insert(
    model: ContinualModel, label: int, tensors: dict[str, Tensor], about: dict[str, Any], path: Path
) -> None:
    homes = {"task": f"tasks.{label}", "router": f"router.tasks.{label}"}
    state = {
        f"{homes[part]}.{key.removeprefix(f'{part}.')}": tensor.to(model.device)
        for key, tensor in tensors.items()
        if (part := key.partition(".")[0]) in homes
    }
    try:
        model.load_state_dict(state, strict=False)
        # Equal matrices can still be used in another way, by another class or with other arguments.
        error = (_probe(model, label) - tensors["probe"]).abs().max()
        fits = model.task_state(label).keys() == state.keys() and error <= 0.02 * tensors["probe"].abs().max()
    except RuntimeError:  # tensors of other shapes
        fits = False
    if not fits:
        raise CRWNError(f"{path} is from a {about['model']} that is built unlike this {_called(model)}")


def _probe(model: ContinualModel, label: int) -> Tensor:
    """Return the task's logits for two inputs that are the same on every machine."""
    with evaluating(model):
        features = model.encode(_probe_inputs(model))
        return model.forward_task(features, model.task(label)).float().cpu().contiguous()  # in any scenario


def _probe_inputs(model: ContinualModel) -> Tensor:
    values = torch.arange(2 * math.prod(model.input_shape), dtype=torch.float64).square().sin().float()
    return values.reshape(2, *model.input_shape).to(model.device)


def _called(model: ContinualModel) -> str:
    """Describe the model well enough for a user to see why a file does not fit it."""
    name = type(model).__name__
    if not isinstance(model, NetworkModel):
        return f"{name} with seed {model.seed}"
    weights = model.backbone.network.state_dict()
    network = (
        f"{sum(map(torch.numel, weights.values())):,} weights, digest {tensors_digest(weights, None)[:8]}"
    )
    transform = model.backbone.source.transform
    inputs = f"inputs of shape {model.input_shape}"
    if transform is not None:
        inputs += f" shown at {transform.shape[-1]} px"
    head = f", a head scaled by {model.head_scale:g}" * (model.head_scale != 1)
    return (
        f"{name} on {model.backbone.name} ({network}) with {model.describe_changes()}{head}, {inputs} and "
        f"{model.num_classes} classes"
    )


def _preprocessing(model: ContinualModel) -> dict[str, Any] | None:
    return known.to_json() if (known := model.catalog.preprocessing) else None


def _network(model: ContinualModel) -> dict[str, Any] | None:
    return None if model.backbone is None else model.backbone.describe()


def _fixed_digest(model: ContinualModel) -> str:
    shared = {key: tensor for key, tensor in model.task_state(None).items() if not key.startswith("router.")}
    return tensors_digest(shared, [list(map(int, model.input_shape)), int(model.num_classes)])
