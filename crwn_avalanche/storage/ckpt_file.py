"""The model in a Lightning checkpoint of ``CRWNModule``, read without Lightning."""

import pickle
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.storage.files import check_version
from crwn_avalanche.storage.migrations import FORMAT_VERSION, upgrade_model


def read_ckpt(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the model's description, with its tasks and metadata, and its ``state_dict``."""
    if not path.exists():
        raise CRWNError(f"{path} does not exist")
    try:
        # `weights_only` builds nothing but tensors and plain values. `mmap` rules out torch's older formats,
        # in which that could be evaded, and leaves the optimiser's state unread.
        content = torch.load(str(path), map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise CRWNError(
            f"{path} is damaged, or holds Python objects, which could run code and are not loaded. A callback "
            "may have put them there: save with save_weights_only=True."
        ) from None
    except (RuntimeError, OSError, EOFError):
        raise CRWNError(f"{path} cannot be read: it is damaged, or is no Lightning checkpoint") from None
    if not isinstance(content, dict) or "crwn" not in content:
        raise CRWNError(f"{path} is not the checkpoint of a CRWNModule")
    check_version(path, content["crwn"]["format_version"], FORMAT_VERSION)
    state = {
        key.removeprefix("model."): tensor.clone()  # training may go on to replace the file
        for key, tensor in content["state_dict"].items()
        if key.startswith("model.")
    }
    return {**upgrade_model(content["hyper_parameters"]["model"]), **content["crwn"]}, state
