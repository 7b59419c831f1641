"""The packed layout's table: one fixed-size entry for each chunk, so it is read by range."""

import struct
from typing import NamedTuple

from zshard.format.chunk import CHECKSUM, seal, unseal

_ENTRY = struct.Struct("<QQQ")
ENTRY_BYTES = _ENTRY.size + CHECKSUM.size


class Entry(NamedTuple):
    pack: int
    offset: int
    size: int

    def encode(self) -> bytes:
        return seal(_ENTRY.pack(*self))

    @staticmethod
    def decode(data: bytes | memoryview) -> "Entry":
        return Entry(*_ENTRY.unpack(unseal(data, "its entry in the pack table")))
