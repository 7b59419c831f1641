"""The files that a job writes beside its tensors. Their digests are needed before it begins."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from zshard.errors import CorruptCheckpointError
from zshard.spec.files import FileEntry
from zshard.storage.store import Store

_HELD_BYTES = 64 << 20  # what does not fit is read a second time


class CarriedFiles:
    def __init__(
        self, read: Callable[[list[str]], Iterator[tuple[str, bytes]]], names: list[str]
    ) -> None:
        """`read` gives the names and bytes of those files that can come along."""
        self.entries: list[FileEntry] = []
        self._read, room = read, _HELD_BYTES
        self._held: dict[str, bytes] = {}
        for name, data in read(names):
            self.entries.append(FileEntry.of(name, data))
            if len(data) <= room:
                self._held[name], room = data, room - len(data)

    def write_to(self, store: Store) -> None:
        for entry in self.entries:
            if (data := self._held.pop(entry.name, None)) is None:
                data = dict(self._read([entry.name])).get(entry.name, b"")
                if FileEntry.of(entry.name, data) != entry:
                    raise CorruptCheckpointError(
                        f"the source's file {entry.name!r} changed while it was read"
                    )
            store.put(entry.name, data)
