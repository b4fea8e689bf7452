"""Content hashes of tensors."""

import hashlib
import json
from collections.abc import Mapping

import torch
from torch import Tensor


def tensors_digest(tensors: Mapping[str, Tensor], about: object) -> str:
    """Return the SHA-256 of named tensors and of the JSON values ``about``.

    Task files store the result, so the algorithm must never change.
    """
    digest = hashlib.sha256(json.dumps(about, sort_keys=True).encode())
    for key, tensor in sorted(tensors.items()):
        if tensor.numel():
            digest.update(f"{key} {tensor.dtype} {list(tensor.shape)}".encode())
            digest.update(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
