"""The right to write in place under a prefix.

A writer takes the lease with an exclusive create, and keeps a heartbeat while it works. A lease
whose heartbeat stays unchanged is dead, and is taken over by creating the next generation.
"""

from __future__ import annotations

import itertools
import math
import secrets
import threading
from contextlib import suppress
from typing import NamedTuple

from zshard.errors import StorageError
from zshard.storage import waiting
from zshard.storage.cancellation import Cancelled
from zshard.storage.commit.ownership import (
    HEARTBEAT,
    INVENTORY,
    LEASE,
    busy,
    inventories,
    is_bookkeeping,
    listed_in,
    owner_of,
)
from zshard.storage.commit.protocol import Kind, Ticket
from zshard.storage.store import Store

HEARTBEAT_SECONDS = 4.0
DEAD_SECONDS = 40.0

_SMALL = 1024
# A holder that leaves its lease behind ends it with a next generation that starts with this.
_ENDED = b"ended "


class LeaseState(NamedTuple):
    """All that shows whether a lease's holder lives."""

    generation: int
    token: bytes | None
    heartbeat: bytes | None

    @property
    def ended(self) -> bool:
        return self.token is not None and self.token.startswith(_ENDED)

    def is_for(self, job: str) -> bool:
        return self.token is not None and self.token.removeprefix(_ENDED).startswith(job.encode())


def _generations(store: Store) -> list[int]:
    suffixes = (name.removeprefix(LEASE) for name in store.entries()[1] if name.startswith(LEASE))
    return [int(suffix) for suffix in suffixes if suffix.isdecimal()]


def state_of(store: Store) -> LeaseState | None:
    """None if the prefix has no lease."""
    generation = max(_generations(store), default=None)
    if generation is None:
        return None
    return LeaseState(
        generation, store.get(f"{LEASE}{generation}", _SMALL), store.get(HEARTBEAT, _SMALL)
    )


def _wait_out(store: Store, state: LeaseState) -> LeaseState | None:
    """Watch a lease until it is known to be dead, or is released. Raise if it is alive."""
    # Count looks, and not the clock, since a look can last for a whole outage with no heartbeat.
    interval = HEARTBEAT_SECONDS / 4
    for _ in range(math.ceil(DEAD_SECONDS / interval)):
        waiting.wait(interval)
        if (now := state_of(store)) is None or now.ended:
            return now
        if now != state:
            raise busy(store)
    return state


class Lease:
    def __init__(self, store: Store, known_dead: LeaseState | None = None, job: str = "") -> None:
        state = state_of(store)
        if state is not None and state != known_dead and not state.ended:
            state = _wait_out(store, state)
        self.store = store
        self._generation = 0 if state is None else state.generation + 1
        self._key = f"{LEASE}{self._generation}"
        self._token = job + secrets.token_hex(16)[len(job) :]  # so it shows which job this is
        self.inventory = INVENTORY + self._token
        self.ticket = Ticket(self._token, self._generation)
        self._stopped = threading.Event()
        self._heartbeat = threading.Thread(target=self._beat, name="zshard-heartbeat", daemon=True)
        try:
            store.create(self._key, self._token.encode())
        except FileExistsError:
            raise busy(store) from None
        with suppress(RuntimeError):  # Python 3.12.0 to 3.12.2 start no threads while exiting
            self._heartbeat.start()

    def _beat(self) -> None:
        interval = HEARTBEAT_SECONDS
        for count in itertools.count():
            if self._stopped.wait(interval):
                return
            try:
                with waiting.at_most(0):  # the next beat is the retry, and `stop` waits for this
                    self.store.put(HEARTBEAT, f"{self._token} {count}".encode())
                interval = HEARTBEAT_SECONDS
            except (StorageError, Cancelled):  # if the lease is lost by it, the commit says so
                interval = HEARTBEAT_SECONDS / 4

    def is_held(self) -> bool:
        state = state_of(self.store)
        ours = self._generation, self._token.encode()
        return state is not None and (state.generation, state.token) == ours

    def stop(self) -> None:
        """Let the lease die, so that the next writer waits it out and cleans up."""
        self._stopped.set()
        if self._heartbeat.is_alive():
            self._heartbeat.join()

    def end(self) -> None:
        """Spare the next writer its wait, where the lease cannot be deleted, or has to stay."""
        self.stop()
        with waiting.best_effort(), suppress(FileExistsError):
            if self.is_held():
                self.store.create(f"{LEASE}{self._generation + 1}", _ENDED + self._token.encode())

    def clear(self, kind: Kind, names: list[str]) -> bool:
        """Delete what these inventories list and no output uses. False if the lease is lost."""
        listed, files = listed_in(self.store, kind, names), list(self.store.files())
        # Check after listing: then the list has none of a successor's files, even if we stall now.
        if not self.is_held():
            return False
        in_use = owner_of(self.store, kind) or (lambda _: False)
        self.store.delete([key for key in files if listed(key) and not in_use(key)])
        return True

    def release(self, names: list[str]) -> None:
        """Remove these inventories, our lease, and what dead leases left."""
        self.stop()
        present = filter(is_bookkeeping, self.store.entries()[1])
        others = set(inventories(self.store)) - set(names)
        stale = [name for name in present if name != self._key and name not in others]
        if self.is_held():
            self.store.delete(stale)
            self.store.delete([self._key])


def require_deletion(store: Store) -> None:
    """Fail before adding yet another lease, where the last could not be deleted and still can't."""
    if (state := state_of(store)) is not None and state.ended:
        store.delete([f"{LEASE}{state.generation - 1}"])


def is_issued_for(store: Store, ticket: Ticket) -> bool:
    """Whether the lease that this ticket names was taken in this store."""
    if ticket.lease_generation is None:
        return False
    return store.get(f"{LEASE}{ticket.lease_generation}", _SMALL) == ticket.token.encode()
