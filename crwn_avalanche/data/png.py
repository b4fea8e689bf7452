"""A short cut for the plainest PNG files, of which a data set may have 60,000.

Opening a small file costs Pillow several times as much as decoding it. A file that holds nothing but 8-bit
pixels needs none of that work, so its one block of data goes straight to Pillow's decoder.
"""

import struct
import zlib

import numpy as np
from PIL import Image

from crwn_avalanche.data.images import MAX_PIXELS

_START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_END = b"\0\0\0\0IEND\xaeB`\x82"
_HEADER = struct.Struct(">16sII5sII4s")  # up to the first byte of the pixels
_CHANNELS = {b"\x08\x00\0\0\0": 1, b"\x08\x02\0\0\0": 3}  # by depth, colour type, and no interlacing


def plain_shape(content: bytes) -> tuple[int, int, int] | None:
    """``(channels, height, width)`` if this is such a file."""
    if len(content) < _HEADER.size or not content.endswith(_END):
        return None
    start, width, height, kind, checksum, length, block = _HEADER.unpack_from(content)
    if (start, block, len(content)) != (_START, b"IDAT", _HEADER.size + length + 4 + len(_END)):
        return None
    sound = kind in _CHANNELS and 0 < width * height <= MAX_PIXELS and zlib.crc32(content[12:29]) == checksum
    return (_CHANNELS[kind], height, width) if sound else None


def plain_pixels(content: bytes, shape: tuple[int, ...]) -> np.ndarray:
    """The bytes of a plain file, channels first. Raises ``ValueError`` for any other, or a damaged one."""
    if plain_shape(content) != shape:
        raise ValueError(f"not a plain PNG of shape {shape}")
    channels, height, width = shape
    mode = "L" if channels == 1 else "RGB"
    image = Image.frombytes(mode, (width, height), content[_HEADER.size : -4 - len(_END)], "zip", mode)
    return np.frombuffer(image.tobytes(), np.uint8).reshape(height, width, channels).transpose(2, 0, 1)
