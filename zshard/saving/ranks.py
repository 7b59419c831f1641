"""The ranks that take part in a save."""

from __future__ import annotations

from numbers import Real
from typing import NamedTuple

from zshard.coordination.key_value_store import KeyValueStore
from zshard.errors import UnsupportedValueError
from zshard.handlers.process_group import process_place, store_of


class Participants(NamedTuple):
    members: tuple[int, ...]  # global ranks
    rank: int  # this process's place among them
    timeout: float

    @staticmethod
    def of(group: object, collective: bool, timeout: object) -> Participants:
        seconds = timeout.total_seconds() if hasattr(timeout, "total_seconds") else timeout
        if not isinstance(seconds, Real) or not float(seconds) > 0:
            raise UnsupportedValueError(
                f"timeout= takes a positive number of seconds, not {timeout!r}"
            )
        members, rank = process_place(group)
        if not collective:
            members, rank = [members[rank]], 0
        return Participants(tuple(members), rank, float(seconds))

    def key_value_store(self) -> KeyValueStore:
        return store_of(self.members, "zshard")
