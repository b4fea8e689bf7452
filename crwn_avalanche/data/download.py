"""Fetching MNIST. A file gets its real name only when all four have arrived whole."""

import gzip
import hashlib
import http.client
import os
import socket
import tarfile
import tempfile
import urllib.request
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from crwn_avalanche._utils.paths import user_path

# Of the unpacked files, so that a mirror may compress them as it likes.
MD5 = {
    "train-images-idx3-ubyte": "6bbc9ace898e44ae57da46a324031adb",
    "train-labels-idx1-ubyte": "a25bea736e30d166cdddb491f175f624",
    "t10k-images-idx3-ubyte": "2646ac647ad5339dbf082846283269ea",
    "t10k-labels-idx1-ubyte": "27ae3e4e09519cfbb04c329615203637",
}
FAILURES = (
    OSError,
    EOFError,
    ValueError,
    RuntimeError,
    zlib.error,
    tarfile.TarError,
    http.client.HTTPException,
)


def cache_folder() -> Path:
    return user_path(os.environ.get("CRWN_CACHE") or platformdirs.user_cache_dir("crwn-avalanche"))


@contextmanager
def patience(seconds: float = 20) -> Iterator[None]:
    """torchvision would wait for ever on a silent server."""
    before = socket.getdefaulttimeout()
    socket.setdefaulttimeout(before or seconds)
    try:
        yield
    finally:
        socket.setdefaulttimeout(before)


def download_mnist(folder: Path) -> None:
    """Put the four gzipped files in ``folder``. Raises ``OSError`` with the cause if that fails."""
    with patience():
        contents = {f"{name}.gz": _fetch(name) for name in MD5}
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as staging:
        for name, content in contents.items():
            Path(staging, name).write_bytes(content)
        for name in contents:
            Path(staging, name).replace(folder / name)


def _fetch(name: str) -> bytes:
    """Try each mirror twice."""
    from torchvision.datasets import MNIST, utils  # slow to import

    mirror, failures = os.environ.get("CRWN_MNIST_URL"), {}
    for url in [f"{place.rstrip('/')}/{name}.gz" for place in ([mirror] if mirror else MNIST.mirrors)] * 2:
        with tempfile.TemporaryDirectory() as scratch:
            try:
                if url.startswith("file:"):  # which torchvision does not read
                    urllib.request.urlretrieve(url, Path(scratch, name))
                else:
                    utils.download_url(url, scratch, name)
                content = Path(scratch, name).read_bytes()
                if hashlib.md5(gzip.decompress(content), usedforsecurity=False).hexdigest() == MD5[name]:
                    return content
                failures[url] = "the checksum is not MNIST's"
            except FAILURES as error:
                failures[url] = str(error)
    raise OSError("; ".join(f"{url}: {cause}" for url, cause in failures.items()))
