"""Inspect Avalanche's streams: slices, lazy ones, and online ones, which cut experiences into pieces."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from avalanche.benchmarks.scenarios import OnlineCLExperience
from avalanche.benchmarks.scenarios.generic_scenario import SequenceCLStream

from crwn_avalanche._utils.errors import CRWNError
from crwn_avalanche.avalanche.datasets import rows_in_source
from crwn_avalanche.avalanche.internals import whole_stream, with_dataset


def unsliced(stream: Any) -> Any:
    """Return the whole stream, of which this may be a slice. None if it is lazy, so that a look would use it up."""
    if isinstance(stream, SequenceCLStream):
        return stream if stream.slice_ids is None else whole_stream(stream)
    return stream if isinstance(getattr(stream, "exps_iter", None), Sequence) else None


def length_of(stream: Any) -> int | None:
    whole = unsliced(stream)
    return None if whole is None else len(whole.exps_iter)


@dataclasses.dataclass(frozen=True)
class Piece:
    """One experience of an online stream, and its place in the experience that it was cut from.

    Attributes:
        whole: That experience. None in a stream without boundaries, all of which counts as one.
        positions: The places in the benchmark of the experiences that this piece has examples of.
        tasks: How many experiences of the benchmark all the pieces stand for.
        count: How many pieces there are, if that is known.
    """

    whole: Any
    positions: list[int]
    tasks: int
    size: int
    whole_size: int | None
    count: int | None
    first: bool
    said_last: bool

    @property
    def key(self) -> str:
        """A name that all pieces of one experience share, also in another process."""
        return "without boundaries" if self.whole is None else f"{self.positions[0]} of {self.whole_size}"

    def left(self, pieces: int, examples: int) -> int | None:
        """Return the examples from this piece on, when so many came before it. None if that is unknown.

        Avalanche marks no piece as the last when their size divides the experience's, so they are counted.
        """
        bounds = [self.size] if self.said_last else []
        bounds += [] if self.count is None else [(self.count - pieces) * self.size]
        bounds += [] if self.whole_size is None else [self.whole_size - examples]
        return max(min(bounds), self.size) if bounds else None


def is_piece(experience: Any) -> bool:
    return isinstance(experience, OnlineCLExperience)


def whole_of(experience: Any) -> Any:
    """Return the experience of the benchmark that this one was cut from, or else itself."""
    while is_piece(experience) and experience.origin_experience is not None:
        experience = experience.origin_experience
    return experience


def piece_of(experience: Any) -> Piece | None:
    if not is_piece(experience):
        return None
    size, count = experience.subexp_size, experience.sub_stream_length
    first, last, whole = experience.is_first_subexp, experience.is_last_subexp, experience.origin_experience
    while is_piece(whole):  # pieces were cut again, and each count is of one piece's parts alone
        count, first, last, whole = None, first and whole.is_first_subexp, False, whole.origin_experience
    if whole is not None:
        return Piece(whole, [whole.current_experience], 1, size, len(whole.dataset), count, first, last)
    shares = getattr(experience, "n_samples_from_each_exp", [size])
    positions = [position for position, share in enumerate(shares) if share]
    return Piece(None, positions, len(shares), size, None, count, first, last)


def cut_from(whole: Any, piece: Any) -> Any:
    """Return the piece with its examples taken from ``whole``, which has them under other class numbers."""
    if (rows := rows_in_source(piece.dataset)) is None:
        raise CRWNError(
            "the model numbers these classes otherwise than the benchmark, and pieces with transforms of "
            "their own cannot be renumbered: give the benchmark the model's classes, in its order"
        )
    return with_dataset(piece, whole.dataset.subset(rows.tolist()))
