"""The packed layout's table: one fixed-size entry for each chunk, so it is read by range."""

import struct
from typing import NamedTuple

import numpy as np

from zshard.spec.chunk import CHECKSUM, seal, unseal

_ENTRY = struct.Struct("<QQQ")
ENTRY_BYTES = _ENTRY.size + CHECKSUM.size
ROW = np.dtype([("pack", "<u8"), ("offset", "<u8"), ("size", "<u8"), ("checksum", "<u4")])


class PackEntry(NamedTuple):
    pack: int
    offset: int
    size: int

    def encode(self) -> bytes:
        return seal(_ENTRY.pack(*self))

    @staticmethod
    def decode(data: bytes | memoryview) -> "PackEntry":
        return PackEntry(*_ENTRY.unpack(unseal(data, "its entry in the pack table")))
