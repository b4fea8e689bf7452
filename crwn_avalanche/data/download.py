"""Fetching MNIST. A file gets its real name only when all four have arrived whole."""

import gzip
import hashlib
import http.client
import os
import tempfile
import urllib.request
import zlib
from pathlib import Path

import platformdirs

from crwn_avalanche.data.idx import FILES

MIRROR = "https://ossci-datasets.s3.amazonaws.com/mnist"
# Of the unpacked files, so that a mirror may compress them as it likes.
MD5 = {
    "train-images-idx3-ubyte": "6bbc9ace898e44ae57da46a324031adb",
    "train-labels-idx1-ubyte": "a25bea736e30d166cdddb491f175f624",
    "t10k-images-idx3-ubyte": "2646ac647ad5339dbf082846283269ea",
    "t10k-labels-idx1-ubyte": "27ae3e4e09519cfbb04c329615203637",
}


def cache_folder() -> Path:
    return Path(os.environ.get("CRWN_CACHE") or platformdirs.user_cache_dir("crwn-avalanche")).expanduser()


def download_mnist(folder: Path) -> None:
    """Put the four gzipped files in ``folder``. Raises ``OSError`` with the cause if that fails."""
    mirror = os.environ.get("CRWN_MNIST_URL", MIRROR).rstrip("/")
    contents = {f"{name}.gz": _fetch(f"{mirror}/{name}.gz", MD5[name]) for name in FILES}
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as staging:
        for name, content in contents.items():
            Path(staging, name).write_bytes(content)
        for name in contents:
            Path(staging, name).replace(folder / name)


def _fetch(url: str, md5: str) -> bytes:
    try:
        with urllib.request.urlopen(url, timeout=20) as response:
            content = response.read()
        unpacked = gzip.decompress(content)
    except (OSError, EOFError, ValueError, zlib.error, http.client.HTTPException) as error:
        raise OSError(f"{url}: {error}") from None
    if hashlib.md5(unpacked, usedforsecurity=False).hexdigest() != md5:
        raise OSError(f"{url}: the checksum is not MNIST's")
    return content
