"""Opening torchvision's data sets, which downloads and verifies them."""

import http.client
import os
import socket
import tarfile
import zlib
from pathlib import Path
from typing import Any

_FAILURES = (
    OSError,
    EOFError,
    ValueError,
    RuntimeError,
    zlib.error,
    tarfile.TarError,
    http.client.HTTPException,
)


def open_dataset(name: str, root: Path, **arguments: Any) -> Any:
    """Return ``torchvision.datasets.NAME(root, **arguments)``. Any failure is raised as an ``OSError``."""
    from torchvision import datasets  # slow to import

    kind = getattr(datasets, name)
    if name == "MNIST" and (mirror := os.environ.get("CRWN_MNIST_URL")):
        kind = type(name, (kind,), {"mirrors": [mirror.rstrip("/") + "/"]})
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(before or 20)  # torchvision would wait for ever on a silent server
    try:
        return kind(str(root), **arguments)
    except _FAILURES as error:
        raise OSError(" ".join(str(error).split())) from error
    finally:
        socket.setdefaulttimeout(before)
