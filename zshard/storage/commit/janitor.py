"""Removing what crashed writers left in a folder of outputs."""

from __future__ import annotations

import time

from zshard.storage.commit import lease
from zshard.storage.commit.in_place import delete_in_place
from zshard.storage.commit.protocol import Kind
from zshard.storage.store import Store


class Janitor:
    """Never waits. A lease shows that it is dead by not changing, so it goes on a later visit."""

    def __init__(self, parent: Store, kind: Kind) -> None:
        self._parent, self._kind = parent, kind
        self._first_seen: dict[tuple[str, lease.LeaseState], float] = {}

    def visit(self, unfinished: list[Store]) -> None:
        self._parent.commits.sweep()
        for store in unfinished:
            if state := lease.state_of(store):
                since = self._first_seen.setdefault((store.url, state), time.monotonic())
                if time.monotonic() - since >= lease.DEAD_SECONDS:
                    delete_in_place(store, self._kind, known_dead=state)
                    store.commits.remove_if_empty()
