"""Resuming a large file that has no checksums of its own.

A temporary file beside it, its journal, lists running checksums of what was written. Neither need
be synced for that: a later attempt keeps only the bytes that it reads back and finds to match.
"""

from __future__ import annotations

import os
import secrets
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import NamedTuple

from zshard.spec.chunk import crc32c
from zshard.storage import cancellation, posix
from zshard.storage.commit.resuming import Attempt
from zshard.storage.failures import failing_as
from zshard.storage.store import TEMPORARY, Store

# Makes a file's bytes from an offset on. A piece is valid until the next is asked for.
ProduceFrom = Callable[[int], Iterable[bytes | memoryview]]

_MARK = struct.Struct("<QI")  # a length, and the checksum of that many of the file's first bytes
_MARK_BYTES = 1 << 20  # the least between two marks
_JOURNAL_BYTES = 1 << 30


class JournaledFile(NamedTuple):
    store: Store
    key: str
    size: int
    journal: str  # its key, which no other job uses
    leftover: str | None  # the key of what an earlier attempt wrote, whole or not

    @staticmethod
    def of(attempt: Attempt, job: str, key: str, size: int) -> JournaledFile:
        """`job` is a fingerprint, in hex."""
        journal, sizes = f"{key}.tmp-{job[:12]}", attempt.temporary
        parts = (name for name in sizes if TEMPORARY.sub("", name) == key and name != journal)
        is_whole = attempt.leftovers.get(key) == size
        leftover = key if is_whole else max(parts, key=sizes.__getitem__, default=None)
        return JournaledFile(attempt.store, key, size, journal, leftover)

    def write(self, produce: ProduceFrom) -> bool:
        """Write what is missing, durably. False if nothing was. Only a whole file has the key."""
        marks = self._sound_marks()
        if self.leftover == self.key and _last(marks)[0] == self.size:
            return False
        if marks and (path := self._take_leftover()):
            self._append(path, _last(marks)[0], self._journaled(produce, marks))
        else:
            with self.store.batch(may_repeat=True) as write:
                write(self.key, partial(self._journaled, produce, b""), self.size)
        return True

    def _sound_marks(self) -> bytes:
        """As much of the journal as the leftover agrees with."""
        if self.leftover is None:
            return b""
        marks = self.store.get(self.journal, _JOURNAL_BYTES) or b""
        buffer, sound, at, checksum = memoryview(bytearray(self.store.step_bytes)), 0, 0, 0
        with suppress(FileNotFoundError, EOFError), closing(self.store.open(self.leftover)) as blob:
            for end, expected in _MARK.iter_unpack(marks[: len(marks) - len(marks) % _MARK.size]):
                for start in range(at, min(end, self.size), len(buffer)):
                    cancellation.check()
                    blob.read([(start, piece := buffer[: end - start])])
                    checksum = crc32c(piece, checksum)
                if not at < end <= self.size or checksum != expected:
                    break
                sound, at = sound + _MARK.size, end
        return marks[:sound]

    def _take_leftover(self) -> str | None:
        """Give it a new name, so that a task which a cluster runs twice cannot get it too."""
        if self.store.is_folder and self.leftover != self.key:
            path = f"{self.store.url}/{self.key}.tmp-{secrets.token_hex(6)}"
            with suppress(OSError):
                os.rename(f"{self.store.url}/{self.leftover}", path)
                return path
        return None

    def _append(self, path: str, start: int, pieces: Iterator[bytes | memoryview]) -> None:
        with failing_as("write", final := f"{self.store.url}/{self.key}"):
            with open(path, "r+b") as file:
                file.seek(start)
                file.writelines(pieces)
                file.truncate()
                os.fsync(file.fileno())
            os.rename(path, final)
            posix.sync_folder(self.store.url)

    def _journaled(self, produce: ProduceFrom, marks: bytes) -> Iterator[bytes | memoryview]:
        """The bytes that come after these marks, each piece noted once it has been taken."""
        at, checksum = _last(marks)
        with self._open_journal() as note:
            note(marks)
            marked = at
            for piece in produce(at):
                at, checksum = at + len(piece), crc32c(piece, checksum)
                yield piece
                if at - marked >= _MARK_BYTES or marked < at == self.size:
                    note(_MARK.pack(marked := at, checksum))

    @contextmanager
    def _open_journal(self) -> Iterator[Callable[[bytes], object]]:
        if self.store.is_folder:
            with open(f"{self.store.url}/{self.journal}", "wb", buffering=0) as file:
                yield file.write
        else:  # an object cannot be continued, so its journal waits for the end
            marks = bytearray()
            yield marks.extend
            self.store.put(self.journal, bytes(marks))


def _last(marks: bytes) -> tuple[int, int]:
    return _MARK.unpack(marks[-_MARK.size :]) if marks else (0, 0)
