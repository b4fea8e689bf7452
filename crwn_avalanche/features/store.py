"""An on-disk cache of frozen encoders' features, so that no image is encoded twice.

Each encoder has one SQLite file, named by the encoder's digest, with a row under the digest of each image.
SQLite's transactions are what makes a killed run lose only its last few images, and two runs safe at once.
"""

import contextlib
import dataclasses
import json
import re
import sqlite3
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche._utils.paths import cache_folder
from crwn_avalanche.data.digests import image_keys

FORMAT_VERSION = 2
_NAME = re.compile(r"[0-9a-f]{32}\.sqlite")
_WAIT_SECONDS = 600


@dataclasses.dataclass(frozen=True)
class FeatureStore:
    """The features of one encoder."""

    path: Path

    @classmethod
    def of(cls, digest: str) -> "FeatureStore":
        # Another format gets other files, so that two releases can share one cache folder.
        return cls(cache_folder() / f"features-{FORMAT_VERSION}" / f"{digest[:32]}.sqlite")

    def through(
        self,
        x: Tensor,
        encode: Callable[[Tensor], Tensor],
        about: Mapping[str, Any] | None,
        keys: Sequence[bytes] | None = None,
    ) -> Tensor:
        """Return ``encode(x)``, computed only for images that are not stored. With ``about`` those are added."""
        keys = image_keys(x) if keys is None else keys
        known = self.get(keys)
        missing = {key: row for row, key in enumerate(keys) if key not in known}
        if missing:
            new = dict(zip(missing, encode(x[list(missing.values())]).cpu(), strict=True))
            if about is not None:
                self.put(new, about)
                # Another run may have come first, with other rounding from a batch of another size.
                new |= self.get(list(new))
            known.update(new)
        return torch.stack([known[key] for key in keys]).to(x.device, x.dtype)

    def get(self, keys: Sequence[bytes]) -> dict[bytes, Tensor]:
        """Return the features of those images that are stored. A damaged entry is dropped, to be computed again."""
        if not self.path.exists():
            return {}
        with self._opened() as database:
            rows = (database.execute("SELECT * FROM features WHERE image = ?", [key]) for key in keys)
            found = {}
            for key, values, checksum in [row for cursor in rows for row in cursor]:
                if isinstance(values, bytes) and zlib.crc32(key + values) == checksum:
                    found[key] = torch.frombuffer(bytearray(values), dtype=torch.float32)
                else:
                    database.execute("DELETE FROM features WHERE image = ?", [key])
        return found

    def put(self, features: Mapping[bytes, Tensor], about: Mapping[str, Any]) -> None:
        """``about`` describes the encoder to whoever lists the store."""
        blobs = {key: values.float().numpy(force=True).tobytes() for key, values in features.items()}
        rows = [(key, values, zlib.crc32(key + values)) for key, values in blobs.items()]
        with self._opened() as database:
            database.execute("INSERT OR IGNORE INTO about VALUES (?, ?)", [FORMAT_VERSION, json.dumps(about)])
            database.executemany("INSERT OR IGNORE INTO features VALUES (?, ?, ?)", rows)

    def remove(self, digests: Tensor) -> None:
        """Delete the features of the images with these ``image_digests``, and overwrite their bytes in the file."""
        starts = [digest.to_bytes(8, "little", signed=True) for digest in digests.tolist()]
        with self._opened() as database:
            database.execute("PRAGMA secure_delete = ON")
            database.executemany(
                "DELETE FROM features WHERE image BETWEEN ? AND ?",
                [(start, start + b"\xff" * 8) for start in starts],
            )

    def summary(self) -> dict[str, Any]:
        with self._opened() as database:
            (about,) = database.execute("SELECT encoder FROM about").fetchone() or ["{}"]
            (images,) = database.execute("SELECT count(*) FROM features").fetchone()
        return {
            "id": self.path.stem[:8],
            "images": images,
            **json.loads(about),
            "bytes": self.path.stat().st_size,
        }

    def clear(self) -> None:
        self.path.unlink(missing_ok=True)
        self.path.with_suffix(".sqlite-journal").unlink(missing_ok=True)

    @contextlib.contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with contextlib.closing(sqlite3.connect(self.path, timeout=_WAIT_SECONDS)) as database, database:
                database.execute("CREATE TABLE IF NOT EXISTS about (format_version PRIMARY KEY, encoder)")
                database.execute(
                    "CREATE TABLE IF NOT EXISTS features (image BLOB PRIMARY KEY, value BLOB, checksum)"
                )
                yield database
        except (sqlite3.Error, OSError) as error:
            raise CRWNError(
                f"cannot use the feature store {self.path}: {error}. If it is damaged, remove it with "
                f"`crwn features --clear {self.path.stem[:8]}`. CRWN_CACHE names another folder."
            ) from None


def feature_stores() -> list[FeatureStore]:
    """Return all files of the store, those of other formats too, so that they can be listed and cleared."""
    paths = sorted(cache_folder().glob("features-*/*"))
    return [FeatureStore(path) for path in paths if _NAME.fullmatch(path.name)]


def remove_from_stores(digests: Tensor) -> None:
    """Delete the features that any encoder has stored for these images."""
    for store in feature_stores():
        if len(digests) and store.path.parent == FeatureStore.of("").path.parent:
            store.remove(digests)
