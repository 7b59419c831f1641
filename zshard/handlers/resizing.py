"""`resize=`: the targets whose shapes may differ from the stored ones."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from operator import gt

from zshard.engine.array import Array
from zshard.handlers.shards import LocalShards
from zshard.tree.selection import Select, Selection


class Resizing:
    def __init__(self, resize: Select) -> None:
        self._selection = Selection(resize, option="resize")
        self.is_on = resize is not None
        self._taken: list[tuple[str, Array, LocalShards]] = []

    def names(self, name: str) -> bool:
        return self.is_on and self._selection.covers(name)

    def takes(self, name: str, stored: Array, shards: LocalShards) -> bool:
        """Whether to load the common corner.

        `misfits` later checks that resize= names the tensor, since any of its tied names will do.
        """
        if not self.is_on or len(stored.shape) != len(shards.shape):
            return False
        # Part of a packed or quantized tensor may be meaningless.
        if stored.dtype.family == "opaque":
            return False
        self._taken.append((name, stored, shards))
        return True

    def misfits(self, absent: Iterable[tuple[str, LocalShards]]) -> Iterator[str]:
        """`absent` are the targets that have nothing stored under their own names."""
        targets = (*absent, *((name, shards) for name, _, shards in self._taken))
        allowed: set[Hashable] = {shards.memory for name, shards in targets if self.names(name)}
        for name, stored, shards in self._taken:
            start = f"{name!r} is stored with shape {stored.shape}, not {shards.shape}"
            if shards.memory not in allowed:
                yield f"{start}, and resize= does not name it"
            elif shards.meta and any(map(gt, shards.shape, stored.shape)):
                yield f"{start}, and on the meta device it has no values to keep; initialise it"

    @contextmanager
    def off(self) -> Iterator[None]:
        was_on, self.is_on = self.is_on, False
        try:
            yield
        finally:
            self.is_on = was_on
