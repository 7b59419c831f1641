"""Opening the chunk that a record names, and reading its footer."""

from __future__ import annotations

from contextlib import ExitStack, closing, suppress
from weakref import WeakKeyDictionary

from zshard.engine.records import Extent, Footer
from zshard.engine.scratch import WINDOW
from zshard.errors import CorruptCheckpointError
from zshard.spec.chunk import Damage, Tail, decode_tail
from zshard.storage.store import Blob, Section, Store

# A large chunk takes many reads, which should fetch its footer once. Each opened checkpoint has
# a store of its own, so the cache ends with it.
_recent_tails: WeakKeyDictionary[Store, dict[Footer, Tail]] = WeakKeyDictionary()
_TAILS_CACHED = 16


class blaming:
    """Reports missing or damaged bytes as an error that names the tensor and the file."""

    damage_met = 0  # how often in this process, so that an incremental save stops trusting its base

    def __init__(self, what: str, store: Store, key: str) -> None:
        self._what, self._store, self._key = what, store, key

    def __enter__(self) -> None: ...

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None or not isinstance(error, FileNotFoundError | EOFError | Damage):
            return
        blaming.damage_met += 1
        reason = "it is missing" if isinstance(error, FileNotFoundError) else "it is cut short"
        raise CorruptCheckpointError(
            f"cannot read {self._what!r} from {self._store.where(self._key)}: "
            f"{error if isinstance(error, Damage) else reason}. If the checkpoint was being "
            "replaced, open it again; otherwise restore the file, or load the rest with select="
        ) from None


def require_version(blob: Blob, version: str) -> None:
    """With no checksums, old offsets into a new file would give garbage unnoticed."""
    if blob.version() != version:
        raise Damage("it has changed since it was opened")


def _is_large(footer: Footer) -> bool:
    return footer.tiling.tiles * footer.tiling.tile_bytes > WINDOW


class OpenChunk:
    """A chunk's bytes, open until `stack` ends. Read them inside `with chunk.blame`."""

    def __init__(self, name: str, extent: Extent, stack: ExitStack) -> None:
        self._name, self._store = name, extent.store
        self.blame = blaming(name, extent.store, extent.key)
        with self.blame:
            stack.push(closing(blob := extent.store.open(extent.key)))
        self.blob: Blob = blob if extent.size is None else Section(blob, extent.offset, extent.size)

    def read_tail(self, footer: Footer, likely_offset: int | None = None) -> Tail:
        """The chunk's checksums and the places of its tiles, as they are in the store now."""
        tiling, identity, key = footer
        if key is not None:
            with blaming(self._name, self._store, key), closing(self._store.open(key)) as blob:
                return decode_tail(tiling, identity, blob.tail(tiling.tail_bytes))
        if likely_offset is not None:
            with suppress(EOFError, Damage):  # the format lets another writer leave gaps
                self.blob.read([(likely_offset, data := memoryview(bytearray(tiling.tail_bytes)))])
                return decode_tail(tiling, identity, data)
        return decode_tail(tiling, identity, self.blob.tail(tiling.tail_bytes))

    def cached_tail(self, footer: Footer) -> Tail | None:
        return _recent_tails.get(self._store, {}).get(footer) if _is_large(footer) else None

    def tail(self, footer: Footer, likely_offset: int | None = None) -> Tail:
        """Like `read_tail`, but it may come from an earlier read of the same chunk."""
        if not _is_large(footer):
            return self.read_tail(footer, likely_offset)
        if (tail := self.cached_tail(footer)) is None:
            tail = self.read_tail(footer, likely_offset)
            # A new dict, since other threads may be looking at the old one.
            others = list(_recent_tails.get(self._store, {}).items())[1 - _TAILS_CACHED :]
            _recent_tails[self._store] = dict([*others, (footer, tail)])
        return tail
