"""Reading back a part of each reused array at each save, so that bit rot cannot spread far."""

from __future__ import annotations

from zshard.formats.native.writer import ChunkWrite
from zshard.spec.chunk import crc32c

SCRUB_SAVES = 8  # each reused byte is read back once in so many saves
_CHECKPOINTS_REMEMBERED = 16

# By array folder: how many saves have each read a part of it since it was written or read whole.
Turns = dict[str, int]


def windows_to_read(chunk: ChunkWrite, turn: int | None) -> slice:
    if turn is None:
        return slice(None)
    # From the name, which stays when other arrays come or go.
    start = crc32c(chunk.entry.files(chunk.position)[0].encode()) + turn
    return slice(start % SCRUB_SAVES, None, SCRUB_SAVES)


class Scrubbing:
    """The checkpoints that this process has lately saved or used as a base.

    `damage_met` counts the damage that the ranks have met, in any read. Checkpoints share files,
    so once it has grown, none that was known before is trusted.
    """

    def __init__(self) -> None:
        self._known: dict[tuple[str, int], Turns] = {}

    def turns(self, save_id: str, damage_met: int) -> Turns:
        """An array that has no turn must be read whole."""
        return self._known.get((save_id, damage_met), {})

    def remember(self, save_id: str, damage_met: int, turns: Turns) -> None:
        self._known[save_id, damage_met] = self._known.pop((save_id, damage_met), {}) | turns
        if len(self._known) > _CHECKPOINTS_REMEMBERED:
            del self._known[next(iter(self._known))]
