"""Removing what crashed writers left in place."""

from __future__ import annotations

import time

from zshard.storage.commit import lease
from zshard.storage.commit.in_place import delete_in_place
from zshard.storage.commit.protocol import Kind
from zshard.storage.store import Store


class Janitor:
    """Never waits. A lease shows that it is dead by not changing, so it goes on a later visit."""

    def __init__(self, kind: Kind) -> None:
        self._kind = kind
        self._first_seen: dict[tuple[str, lease.LeaseState], float] = {}

    def visit(self, store: Store) -> bool:
        """Look at a folder with no committed output. Returns whether it needs another visit."""
        if (state := lease.state_of(store)) is None:
            return False
        since = self._first_seen.setdefault((store.url, state), time.monotonic())
        # No heartbeat gets through an outage, so silence counts only from its end.
        if time.monotonic() - max(since, store.last_outage()) < lease.DEAD_SECONDS:
            return True
        delete_in_place(store, self._kind, known_dead=state)
        store.commits.remove_if_empty()
        return False
