"""Reading back a part of each reused array at each save, so that bit rot cannot spread far."""

from __future__ import annotations

from zshard.formats.native.writer import ChunkWrite
from zshard.spec.chunk import crc32c

SCRUB_SAVES = 8  # each reused byte is read back once in this many saves
_CHECKPOINTS_REMEMBERED = 16

# For each array's folder: how many saves have read a part of it since it was written or read whole.
Turns = dict[str, int]


def windows_to_read(chunk: ChunkWrite, turn: int | None) -> slice:
    if turn is None:
        return slice(None)
    # The start comes from the chunk's key, which does not change when other arrays come or go.
    start = crc32c(chunk.entry.files(chunk.position)[0].encode()) + turn
    return slice(start % SCRUB_SAVES, None, SCRUB_SAVES)


class Scrubbing:
    """The checkpoints that this process has lately saved or used as a base.

    `damage_met` counts the damage that the ranks have found, in any read. Checkpoints share files,
    so once that count has grown, no checkpoint from before is trusted.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[str, int], Turns] = {}

    def turns(self, save_id: str, damage_met: int) -> Turns:
        """The turns of a checkpoint's arrays. An array that has none must be read whole."""
        return self._known.get((save_id, damage_met), {})

    def remember(self, save_id: str, damage_met: int, turns: Turns) -> None:
        self._known[save_id, damage_met] = self._known.pop((save_id, damage_met), {}) | turns
        if len(self._known) > _CHECKPOINTS_REMEMBERED:
            del self._known[next(iter(self._known))]
