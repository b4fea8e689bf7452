"""A checkpoint: a JSON document and the tensors it names, written in proportion to what changed.

``tensors/`` holds safetensors files named by their digest. ``journal-*.jsonl`` has a line of changes to
the document for each save. Neither is ever rewritten, and a save takes effect only when ``checkpoint.json``
is replaced by one that covers its line, so a crash at any moment leaves the save before it.
"""

import contextlib
import hashlib
import json
import os
import re
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import safetensors.torch
import torch
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.storage.files import read_json, write_atomically, write_json
from crwn_avalanche.storage.lock import checkpoint_folder
from crwn_avalanche.storage.migrations import FORMAT_VERSION, upgrade_checkpoint, upgrade_tensors

T = TypeVar("T")
_OWN_FILE = re.compile(r"journal-[0-9a-f]+\.jsonl|[0-9a-f]{32}\.safetensors")
_UNFINISHED = re.compile(rf"\.(checkpoint\.json|{_OWN_FILE.pattern})\.partial")


class Checkpoint:
    """The checkpoint of ``folder``. To save, ``put`` the tensors and ``commit`` a document that names them."""

    def __init__(self, folder: str | Path) -> None:
        self.folder = checkpoint_folder(folder)
        self._head = self.folder / "checkpoint.json"
        self._journal = self.folder / f"journal-{uuid.uuid4().hex[:8]}.jsonl"
        self._length, self._digest = 0, hashlib.sha256()
        self._document: Any = None
        self._version = FORMAT_VERSION  # of what is on disk
        self._known: dict[str, tuple[list, str]] = {}
        self._in_use: set[str] = set()

    def exists(self) -> bool:
        return self._head.exists()

    @property
    def digest(self) -> str:
        """The digest of the document, with its history, as it was last read or written."""
        return self._digest.hexdigest()

    @property
    def is_current(self) -> bool:
        """Whether what was last read has today's format."""
        return self._version == FORMAT_VERSION

    def is_foreign(self) -> bool:
        """Whether the folder holds a checkpoint other than the one this object last read or wrote."""
        return self.exists() and read_json(self._head, FORMAT_VERSION) != self._summary(
            self._length, self._digest, self._version
        )

    def read(self) -> dict[str, Any]:
        if not self.folder.parent.exists():
            raise CRWNError(f"there is no checkpoint in {self.folder.parent}: that folder does not exist")
        if not self.exists():
            raise CRWNError(f"there is no checkpoint in {self.folder.parent}: {self._head} does not exist")
        head = read_json(self._head, FORMAT_VERSION)
        if not isinstance(head.get("bytes"), int):
            raise CRWNError(f"{self._head} is damaged: it does not say how long the journal is")
        self._journal = self._own(self.folder, head.get("journal"))
        content = _read(self._journal)[: head["bytes"]]
        self._length, self._digest = len(content), hashlib.sha256(content)
        if self._digest.hexdigest() != head.get("sha256"):
            raise CRWNError(f"{self._journal} is damaged: it does not match the digest in {self._head.name}")
        root: list[Any] = [None]
        for line in content.splitlines():
            for path, value in json.loads(line):
                _assign(root, path, value)
        self._document, self._version = root[0], int(head["format_version"])
        return upgrade_checkpoint(json.loads(json.dumps(self._document)), self._version)

    def read_with(self, fetch: Callable[[dict[str, Any]], T]) -> tuple[dict[str, Any], T]:
        """Return the document and what ``fetch`` reads for it, both of one save, without taking the lock.

        A writer removes the files of the save before. A read that this cuts short starts again.
        """
        while True:
            head = self._head_bytes()
            try:
                document = self.read()
                return document, fetch(document)
            except CRWNError:
                if self._head_bytes() == head:
                    raise

    def _head_bytes(self) -> bytes | None:
        return self._head.read_bytes() if self.exists() else None

    def get(self, name: str) -> dict[str, Tensor]:
        path = self._own(self.folder / "tensors", f"{name}.safetensors")
        content = _read(path)
        if _name_of(content) != name:
            raise CRWNError(f"{path} is damaged: its content does not match the digest in its name")
        return upgrade_tensors(safetensors.torch.load(content), self._version)

    def put(self, role: str, tensors: Mapping[str, Tensor]) -> str:
        """Store tensors unless they are stored already, and return the name to ``get`` them by."""
        tensors = {key: tensor.detach().cpu().contiguous() for key, tensor in tensors.items()}
        # A checksum in place costs far less than serialising, and misses no edit, as version counters do.
        sums = [(key, t.dtype, t.shape, _checksum(t)) for key, t in tensors.items()]
        known_sums, name = self._known.get(role, (None, ""))
        if sums != known_sums or not self._tensor_file(name).exists():
            # safetensors refuses tensors that share memory, which one alone cannot.
            content = safetensors.torch.save(
                {k: t.clone() if len(tensors) > 1 else t for k, t in tensors.items()}
            )
            name = _name_of(content)
            path = self._tensor_file(name)
            if not path.exists() or path.read_bytes() != content:
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, content)
            self._known[role] = sums, name
        self._in_use.add(name)
        return name

    def commit(self, document: dict[str, Any]) -> None:
        document = json.loads(json.dumps(document, allow_nan=False))
        line = (
            json.dumps(list(_changes([0], self._document, document)), separators=(",", ":")).encode() + b"\n"
        )
        self.folder.mkdir(parents=True, exist_ok=True)
        with self._journal.open("ab") as journal:
            journal.truncate(self._length)  # drops the line of a save that never took effect
            journal.write(line)
            journal.flush()
            os.fsync(journal.fileno())
        digest = self._digest.copy()
        digest.update(line)
        write_json(self._head, self._summary(self._length + len(line), digest, FORMAT_VERSION))
        self._version = FORMAT_VERSION
        self._length, self._digest, self._document = self._length + len(line), digest, document
        self.sweep()

    def keep(self, names: Iterable[str]) -> None:
        """Count these stored files as in use, as ``put`` does its own."""
        self._in_use.update(names)

    def sweep(self) -> None:
        """Remove all other journals, and the tensors that were not ``put`` or kept since the last sweep."""
        keep = {self._journal.name, *(f"{name}.safetensors" for name in self._in_use)}
        self._in_use = set()
        for folder in filter(Path.is_dir, (self.folder, self.folder / "tensors")):
            for name in set(os.listdir(folder)) - keep:  # noqa: PTH208, as a Path for each task takes long
                if _OWN_FILE.fullmatch(name) or _UNFINISHED.fullmatch(name):
                    (folder / name).unlink()

    def _summary(self, length: int, digest: Any, version: int) -> dict[str, Any]:
        journal = {"journal": self._journal.name, "bytes": length, "sha256": digest.hexdigest()}
        return {"format_version": version, **journal}

    def _tensor_file(self, name: str) -> Path:
        return self.folder / "tensors" / f"{name}.safetensors"

    def _own(self, folder: Path, name: object) -> Path:
        if not _OWN_FILE.fullmatch(str(name)):
            raise CRWNError(f"{self._head} is damaged: it names the file {name!r}")
        return folder / str(name)


def _read(path: Path) -> bytes:
    with contextlib.suppress(FileNotFoundError):  # a writer may remove it at any moment
        if path.is_file():
            return path.read_bytes()
    raise CRWNError(f"the checkpoint is damaged: {path} is missing")


def _name_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def _checksum(tensor: Tensor) -> int:
    return zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data) if tensor.numel() else 0


def _changes(path: list, old: Any, new: Any) -> Iterator[tuple[list, Any]]:
    """Yield the assignments that turn ``old`` into ``new``. What only grew is not written again."""
    if isinstance(old, dict) and isinstance(new, dict) and list(new)[: len(old)] == list(old):
        for key, value in new.items():
            yield from _changes([*path, key], old[key], value) if key in old else [([*path, key], value)]
    elif isinstance(old, list) and isinstance(new, list) and 0 < len(old) <= len(new):
        if old != new[: len(old)]:
            for i, value in enumerate(old):
                yield from _changes([*path, i], value, new[i])
        yield from (([*path, i], new[i]) for i in range(len(old), len(new)))
    elif old != new or type(old) is not type(new):
        yield path, new


def _assign(root: Any, path: list, value: Any) -> None:
    *parents, last = path
    for key in parents:
        root = root[key]
    if isinstance(root, list) and last == len(root):
        root.append(value)
    else:
        root[last] = value
