"""Reading any range of a deflated zip member in bounded memory."""

from __future__ import annotations

import threading
import zlib
from collections import deque
from functools import lru_cache
from typing import Any, NamedTuple

from zshard.engine.scratch import WINDOW
from zshard.spec.chunk import Damage
from zshard.storage.store import Blob, read_bytes

_STEP_BYTES = 1 << 20  # the most that is fetched, or inflated, at once
_FEED_BYTES = 16 << 10  # an inflater keeps a copy of what it was given and did not use
# A cursor takes about 60 KB. These are kept evenly through a member, and where reads last ended.
_SPREAD, _RECENT = 64, 16


class Deflated(NamedTuple):
    """Where a member's compressed bytes are, and what the zip file says that they expand to."""

    offset: int
    length: int
    size: int
    crc: int


class _Cursor(NamedTuple):
    """A point from which inflating can go on. Its inflater is only ever copied."""

    position: int
    consumed: int
    crc: int
    inflater: Any


class Inflater:
    """A stream can only be inflated from its start, so this remembers points along the way."""

    def __init__(self, member: Deflated) -> None:
        self._member = member
        self._spacing = max(WINDOW, member.size // _SPREAD)
        self._spread = {0: _Cursor(0, 0, 0, zlib.decompressobj(-zlib.MAX_WBITS))}
        self._recent: deque[_Cursor] = deque(maxlen=_RECENT)
        self._lock = threading.Lock()

    def read(self, blob: Blob, start: int, length: int) -> bytearray:
        """Raises Damage. The checksum is tested by a read that reaches the member's end."""
        member, stop, out = self._member, start + length, bytearray()
        with self._lock:
            known = (c for c in (*self._spread.values(), *self._recent) if c.position <= start)
            position, consumed, crc, inflater = max(known, key=lambda cursor: cursor.position)
        inflater, pending = inflater.copy(), memoryview(b"")
        while position < stop:
            if not pending:
                likely = (stop - position) * member.length // member.size + _FEED_BYTES
                count = min(likely, _STEP_BYTES, member.length - consumed)
                pending = memoryview(read_bytes(blob, member.offset + consumed, count))
            wanted = min((start if position < start else stop) - position, _STEP_BYTES)
            try:
                data = inflater.decompress(fed := pending[:_FEED_BYTES], wanted)
            except zlib.error as error:
                raise Damage(f"it does not decompress ({error})") from None
            if not data and (inflater.eof or not pending):
                raise Damage("it is cut short")
            used = len(fed) - len(inflater.unconsumed_tail)
            consumed, pending = consumed + used, pending[used:]
            if position >= start:
                out += data
            position, crc = position + len(data), zlib.crc32(data, crc)
            if (slot := position // self._spacing) not in self._spread:
                with self._lock:
                    self._spread[slot] = _Cursor(position, consumed, crc, inflater.copy())
        if position == member.size and crc != member.crc:
            raise Damage("it fails its checksum")
        with self._lock:
            self._recent.append(_Cursor(position, consumed, crc, inflater))
        return out


@lru_cache(maxsize=16)
def shared_inflater(token: str, member: Deflated) -> Inflater:
    """One for the process, since each task on a worker has its own copy of an array."""
    return Inflater(member)
