"""Writing TensorBoard's event files in the calling thread."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from google.protobuf import text_format  # type: ignore[import-untyped]
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.projector import EmbeddingInfo, ProjectorConfig
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

_LISTING = "projector_config.pbtxt"


class EventWriter:
    """The few methods of a ``SummaryWriter`` that this package calls, safe against Ctrl-C.

    A ``SummaryWriter`` hands each event to a thread through a queue. An interrupt inside the queue can leave its
    lock held, and closing the writer then waits for ever.
    """

    def __init__(self, folder: Path, suffix: str = "") -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        # TensorBoard reads the files in the order of their names.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        name = f"events.out.tfevents.{seconds}.{nanoseconds:09}.{os.getpid()}{suffix}"
        self._records = RecordWriter((folder / name).open("ab"))
        self._write(Event(file_version="brain.Event:2"))

    def get_logdir(self) -> str:
        return str(self._folder)

    def add_summary(self, content: Summary, step: int = 0) -> None:
        self._write(Event(summary=content, step=step))

    def add_values(self, values: Mapping[str, float], step: int) -> None:
        """Write scalars by tag as one event."""
        scalars = [Summary.Value(tag=tag, simple_value=value) for tag, value in values.items()]
        self.add_summary(Summary(value=scalars), step)

    def add_scalar(self, tag: str, value: float, step: int) -> None:
        self.add_values({tag: value}, step)

    def add_image(self, tag: str, pixels: np.ndarray, step: int) -> None:
        self.add_summary(summary.image(tag, pixels, dataformats="CHW"), step)

    def add_text(self, tag: str, text: str, step: int) -> None:
        self.add_summary(summary.text(tag, text), step)

    def add_embedding(self, points: np.ndarray, metadata: Sequence[str], tag: str, global_step: int) -> None:
        """Write named points for the projector. Like a ``SummaryWriter``, it lists only what it has written."""
        place = f"{global_step:05}/{tag}"
        tensors, names = f"{place}/tensors.tsv", f"{place}/metadata.tsv"
        (self._folder / place).mkdir(parents=True, exist_ok=True)
        np.savetxt(self._folder / tensors, points, "%.9g", "\t")
        (self._folder / names).write_bytes(
            "".join(f"{n}\n" for n in metadata).encode(errors="backslashreplace")
        )
        entry = EmbeddingInfo(tensor_name=f"{tag}:{global_step:05}", tensor_path=tensors, metadata_path=names)
        _list_embeddings(self._folder, [entry])

    def flush(self) -> None:
        self._records.flush()

    def close(self) -> None:
        self._records.close()

    def _write(self, event: Event) -> None:
        event.wall_time = time.time()
        self._records.write(event.SerializeToString())
        self.flush()  # so that TensorBoard shows a run while it goes on


@contextmanager
def keeping_embeddings(folder: Path) -> Iterator[None]:
    """Put back in the projector's list the embeddings that a writer drops because another wrote them."""
    before = _listed_embeddings(folder)
    yield
    if before:
        _list_embeddings(folder, (before | _listed_embeddings(folder)).values())


def _listed_embeddings(folder: Path) -> dict[str, EmbeddingInfo]:
    text = (folder / _LISTING).read_bytes() if (folder / _LISTING).exists() else b""
    return {entry.tensor_name: entry for entry in text_format.Parse(text, ProjectorConfig()).embeddings}


def _list_embeddings(folder: Path, entries: Iterable[EmbeddingInfo]) -> None:
    (folder / _LISTING).write_text(text_format.MessageToString(ProjectorConfig(embeddings=entries)), "utf-8")
