"""What the stores behind HTTP share: their files are read by range, and nothing is written."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NoReturn

from zshard.storage.read_ahead import ReadAhead
from zshard.storage.store import Blob, Range, Store, read_bytes


class ReadOnlyStore(Store):
    is_writable = False
    # As for an object store.
    read_threads = 12
    write_threads = 8
    streams = 1
    task_bytes = 2 << 20
    step_bytes = 8 << 20

    @abstractmethod
    def size(self, key: str) -> int: ...

    @abstractmethod
    def version(self, key: str, *, just_read: bool) -> str:
        """With `just_read`, the last reply has shown it, and there is no need to ask."""

    @abstractmethod
    def fetch(self, key: str, ranges: list[Range]) -> list[memoryview]:
        """A range comes back shorter if the file ends in it."""

    def open(self, key: str) -> Blob:
        return _File(self, key)

    def files(self) -> Iterator[str]:
        return (status.key for status in self.statuses())

    @property
    def commits(self) -> _NoCommits:
        return _NoCommits(self)

    def can_link(self, source: Store) -> bool:
        return False

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise self.read_only_error()

    batch = create = link = delete = _refuse


class _NoCommits:
    """The `CommitProtocol` of a store that is only read."""

    def __init__(self, target: ReadOnlyStore) -> None:
        self._target = target

    def places_to_read(self) -> list[Store]:
        return [self._target]

    def child_names(self) -> set[str]:
        return set(self._target.entries()[0])

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise self._target.read_only_error()

    begin = recover = join = delete = remove_if_empty = sweep = _refuse


def _fetch_in_full(store: ReadOnlyStore, key: str, ranges: list[Range]) -> list[memoryview]:
    wanted = [span for span in ranges if span[1]]  # HTTP has no empty range
    replies = dict(zip(wanted, store.fetch(key, wanted), strict=True))
    if any(len(data) != length for (_, length), data in replies.items()):
        raise EOFError
    return [replies.get(span, memoryview(b"")) for span in ranges]


class _File:
    def __init__(self, store: ReadOnlyStore, key: str) -> None:
        self._store, self._key, self._was_read = store, key, False
        most = store.step_bytes * 9 // 8  # with room for checksums, and a chunk's tail
        self._ahead = ReadAhead(partial(_fetch_in_full, store, key), most)

    def size(self) -> int:
        return self._store.size(self._key)

    def version(self) -> str:
        return self._store.version(self._key, just_read=self._was_read)

    def tail(self, length: int) -> bytes:
        size = self.size()
        return read_bytes(self, max(size - length, 0), min(length, size))

    def expect(self, ranges: Iterable[Range]) -> None:
        self._ahead.expect(ranges)

    def read(self, ranges: Sequence[tuple[int, memoryview]]) -> None:
        self._ahead.read(ranges)
        self._was_read = True

    def close(self) -> None:
        """There is no handle to release."""
