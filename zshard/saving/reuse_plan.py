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
from zshard.saving.scrubbing import Scrubbing, Turns
from zshard.spec.chunk import Identity

_log = logging.getLogger("zshard")


class ReusePlanner:
    """Its public methods answer the ranks' messages, and are called in the order written here."""

    def __init__(self, output: Output, choice: BaseChoice, scrubbing: Scrubbing) -> None:
        self._manifest, self._url, self._scrubbing = output.manifest, output.url, scrubbing
        self._base: Base | None = None
        self._damage_met = 0
        self._turns: Turns = {}  # of the arrays that this save checks
        self._linking: list[int] = []
        self.plan = BasePlan()
        with self._only_writing_more():
            if (name := choice.choose()) is not None:
                self._open(output, choice, name)

    def _open(self, output: Output, choice: BaseChoice, name: str) -> None:
        if not output.destination.store.can_link(store := choice.store(name)):
            return
        base = Base.open(store, self._manifest.catalog)
        if base is not None and base.manifest.packed == self._manifest.packed:
            arrays = (
                BaseArray(number, entry.first, entry.reused, number in base.hashes)
                for number, entry in base.entries.items()
            )
            self._base, self.plan = base, BasePlan(name, base.manifest.save_id, tuple(arrays))

    def to_link(self, replies: Sequence[Hashes]) -> ToLink:
        parts = (part for reply in replies for part in reply.parts)
        self._manifest.hashes = hashes = array_hashes(self._manifest.catalog, parts)
        self._damage_met = sum(reply.damage_met for reply in replies)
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
                return self._checks(base, linking)._replace(unchanged=unchanged)
        return ToLink(unchanged)

    def _checks(self, base: Base, linking: list[int]) -> ToLink:
        known = self._scrubbing.turns(base.manifest.save_id, self._damage_met)
        folders = {number: base.entries[number].folder for number in linking}
        trusted = [number for number in linking if folders[number] in known]
        modified = base.modified(trusted) if trusted else set()
        turns = {n: known[folders[n]] + 1 for n in trusted if n not in modified}
        self._linking, self._turns = linking, {folders[n]: turns.get(n, 0) for n in linking}
        return ToLink(
            arrays=tuple(linking),
            turns=tuple(map(turns.get, linking)),
            packs=tuple(base.packs_of(linking)),
            are_synced=trusted == linking,
        )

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
        catalog, remember = self._manifest.catalog, self._scrubbing.remember
        checked = {e.folder: self._turns[e.folder] for e in catalog.entries if e.reused}
        if checked:  # the base is remembered too, since it may be given again
            remember(self.plan.save_id, self._damage_met, checked)
        remember(
            self._manifest.save_id, self._damage_met, dict.fromkeys(catalog.folders, 0) | checked
        )

    @contextmanager
    def _only_writing_more(self) -> Iterator[None]:
        try:
            yield
        except CorruptCheckpointError as error:
            self._report([str(error)])
        except ZshardError as error:
            _log.warning("the save to %r cannot use its base: %s", self._url, error)

    def _report(self, damage: list[str | None]) -> None:
        """Log the first damage. A filter could make a warning an error, and fail a sound save."""
        if (first := next(filter(None, damage), None)) is None:
            return
        _log.warning(
            "the save to %r writes again what is damaged in its base. Verify the earlier "
            "checkpoints, which may share the file. The damage: %s",
            self._url,
            first,
        )
