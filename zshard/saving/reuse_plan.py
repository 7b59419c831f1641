"""Rank 0's side of an incremental save: which arrays are reused, and how closely checked."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from zshard.errors import CorruptCheckpointError, ZshardError
from zshard.formats.native.base import Base
from zshard.formats.native.output import Output
from zshard.saving.hashes import array_hashes
from zshard.saving.messages import BaseArray, BasePlan, Hashes, Linked, Reused, ToLink
from zshard.saving.request import BaseChoice
from zshard.spec.chunk import Identity

_log = logging.getLogger("zshard")
_BASES_REMEMBERED = 64


class Scrubbing:
    """Which checkpoints this process has saved, and which part of each was last read back."""

    def __init__(self) -> None:
        self._turns: dict[str, int] = {}

    def next_turn(self, save_id: str) -> int | None:
        """None for a base that nothing is known about, all of which must be read."""
        if (turn := self._turns.pop(save_id, None)) is not None:
            self.remember(save_id, turn := turn + 1)  # the same base may be given again and again
        return turn

    def remember(self, save_id: str, turn: int) -> None:
        self._turns[save_id] = turn
        if len(self._turns) > _BASES_REMEMBERED:
            del self._turns[next(iter(self._turns))]

    def forget(self, save_id: str) -> None:
        self._turns.pop(save_id, None)


class ReusePlanner:
    """Its methods answer the ranks' messages, in the order in which they stand here."""

    def __init__(self, output: Output, choice: BaseChoice, scrubbing: Scrubbing) -> None:
        self._manifest, self._url, self._scrubbing = output.manifest, output.url, scrubbing
        self._base: Base | None = None
        self._turn: int | None = None
        self._linking: list[int] = []
        self.plan = BasePlan()
        with self._only_writing_more():
            if (name := choice.choose()) is not None:
                self._open(output, choice, name)

    def _open(self, output: Output, choice: BaseChoice, name: str) -> None:
        store = choice.store(name)
        base = Base.open(store, self._manifest.catalog)
        if base is None or base.manifest.packed != self._manifest.packed:
            return
        if output.destination.store.can_link(store):
            self._base, save_id = base, base.manifest.save_id
            self._turn = self._scrubbing.next_turn(save_id)
            arrays = [
                BaseArray(number, entry.first, entry.reused, number in base.hashes)
                for number, entry in base.entries.items()
            ]
            self.plan = BasePlan(name, save_id, tuple(arrays), self._turn is not None)

    def to_link(self, replies: Sequence[Hashes]) -> ToLink:
        parts = (part for reply in replies for part in reply.parts)
        self._manifest.hashes = hashes = array_hashes(self._manifest.catalog, parts)
        if (base := self._base) is None:
            return ToLink()
        self._report([reply.damage for reply in replies])
        differing = {number for reply in replies for number in reply.differing}
        unchanged = tuple(
            number
            for number in base.entries
            if (new := hashes[number])
            and base.hashes.get(number, new) == new
            and number not in differing
        )
        with self._only_writing_more():
            if linking := base.worth_linking(list(unchanged)):
                in_full = linking if self._turn is None else sorted(base.modified(linking))
                packs, turn, self._linking = base.packs_of(linking), self._turn or 0, linking
                return ToLink(unchanged, tuple(linking), tuple(in_full), tuple(packs), turn)
        return ToLink(unchanged)

    def reused(self, replies: Sequence[Linked]) -> Reused:
        base = self._base
        assert base is not None
        self._report([reply.damage for reply in replies])
        refused = {number for reply in replies for number in reply.refused_arrays}
        packs = (pack for reply in replies for pack in reply.refused_packs)
        numbers = base.outside((n for n in self._linking if n not in refused), packs)
        with self._only_writing_more():
            if base.is_still_there():
                save_id, entries = base.manifest.save_id, base.entries
                self._manifest.catalog = self._manifest.catalog.reusing(
                    {
                        n: entries[n].reused or Identity(save_id, 0, entries[n].first)
                        for n in numbers
                    }
                )
                return Reused(tuple(numbers), tuple(base.packs_of(numbers)))
        return Reused()

    def committed(self) -> None:
        self._scrubbing.remember(self._manifest.save_id, self._turn or 0)

    @contextmanager
    def _only_writing_more(self) -> Iterator[None]:
        try:
            yield
        except CorruptCheckpointError as error:
            self._report([str(error)])
        except ZshardError as error:
            _log.warning("the save to %r cannot use its base: %s", self._url, error)

    def _report(self, damage: list[str | None]) -> None:
        """Not with `warn`, which a filter could turn into an error that fails a sound save."""
        if (first := next(filter(None, damage), None)) is None:
            return
        if self._base is not None:
            self._scrubbing.forget(self._base.manifest.save_id)
        _log.warning(
            "the save to %r writes again what is damaged in its base. Verify the earlier "
            "checkpoints, which may share the file. The damage: %s",
            self._url,
            first,
        )
