"""Commit in place, for object stores and folders that cannot be renamed.

A writer claims the prefix with an exclusive create, and keeps a pulse while it works. A claim
whose pulse stays unchanged is dead, and is taken over by creating the next generation.
"""

from __future__ import annotations

import itertools
import secrets
import threading
import time
from contextlib import suppress
from typing import NamedTuple

from zshard.errors import CheckpointExistsError, StorageError, ZshardError
from zshard.storage.ownership import (
    CLAIM,
    INVENTORY,
    PULSE,
    ROOT_BYTES,
    Kind,
    already_exists,
    inventories,
    is_bookkeeping,
    listed_in,
    owner_of,
    refuse_foreign_files,
)
from zshard.storage.store import Store

PULSE_SECONDS = 4.0
DEAD_SECONDS = 40.0

_SMALL = 1024


class Signs(NamedTuple):
    """All that shows whether a claim's holder lives."""

    generation: int
    nonce: bytes | None
    pulse: bytes | None


def _generations(store: Store) -> list[int]:
    suffixes = (name.removeprefix(CLAIM) for name in store.entries()[1] if name.startswith(CLAIM))
    return [int(suffix) for suffix in suffixes if suffix.isdecimal()]


def signs_of(store: Store) -> Signs | None:
    """None if the prefix is unclaimed."""
    generation = max(_generations(store), default=None)
    if generation is None:
        return None
    return Signs(generation, store.get(f"{CLAIM}{generation}", _SMALL), store.get(PULSE, _SMALL))


def _busy(store: Store) -> CheckpointExistsError:
    return CheckpointExistsError(
        f"another job is writing to {store.where()}; wait for it, or choose another path"
    )


def _wait_out(store: Store, signs: Signs) -> Signs | None:
    deadline = time.monotonic() + DEAD_SECONDS
    while time.monotonic() < deadline:
        time.sleep(PULSE_SECONDS / 4)
        if (now := signs_of(store)) is None:
            return None
        if now != signs:
            raise _busy(store)
    return signs


class Claim:
    def __init__(self, store: Store, known_dead: Signs | None = None) -> None:
        signs = signs_of(store)
        if signs is not None and signs != known_dead:
            signs = _wait_out(store, signs)
        self.store = store
        self._generation = 0 if signs is None else signs.generation + 1
        self._key, self._nonce = f"{CLAIM}{self._generation}", secrets.token_hex(16)
        self.inventory = INVENTORY + self._nonce
        self.ticket = f"{self._key} {self._nonce}"
        self._stopped = threading.Event()
        self._heart = threading.Thread(target=self._beat, name="zshard-claim", daemon=True)
        try:
            store.create(self._key, self._nonce.encode())
        except FileExistsError:
            raise _busy(store) from None
        with suppress(RuntimeError):  # Python 3.12.0 to 3.12.2 start no threads while exiting
            self._heart.start()

    def _beat(self) -> None:
        for count in itertools.count():
            if self._stopped.wait(PULSE_SECONDS):
                return
            with suppress(StorageError):  # if this lasts, the claim is lost and the commit says so
                self.store.put(PULSE, f"{self._nonce} {count}".encode())

    def is_held(self) -> bool:
        signs = signs_of(self.store)
        return signs is not None and signs[:2] == (self._generation, self._nonce.encode())

    def stop(self) -> None:
        """Let the claim die, so that the next writer waits it out and cleans up."""
        self._stopped.set()
        if self._heart.is_alive():
            self._heart.join()

    def clear(self, kind: Kind, names: list[str]) -> bool:
        """Delete all that these inventories list and no committed output uses, if we may."""
        listed, files = listed_in(self.store, kind, names), list(self.store.files())
        # Checked after the listing, so that even if we stall now, it holds nothing of a successor.
        if not self.is_held():
            return False
        in_use = owner_of(self.store, kind) or (lambda _: False)
        self.store.delete([key for key in files if listed(key) and not in_use(key)])
        return True

    def release(self, names: list[str]) -> None:
        """Remove these inventories, our claim, and what dead claims left."""
        self.stop()
        present = filter(is_bookkeeping, self.store.entries()[1])
        others = set(inventories(self.store)) - set(names)
        stale = [name for name in present if name != self._key and name not in others]
        if self.is_held():
            self.store.delete(stale)
            self.store.delete([self._key])


def is_claimed_by(store: Store, ticket: str) -> bool:
    key, nonce = ticket.split()
    return store.get(key, _SMALL) == nonce.encode()


class ClaimedCommit:
    def __init__(self, store: Store, kind: Kind, draft: bytes) -> None:
        refuse_foreign_files(store, kind, None)
        self.store, self._kind, self._claim = store, kind, Claim(store)
        self.ticket = self._claim.ticket
        self._root_sent = False
        try:
            if owner_of(store, kind) is not None:
                raise already_exists(store)
            store.create(self._claim.inventory, draft)
        except BaseException:
            self.abort()
            raise

    def commit(self, root: bytes) -> None:
        self._require_claim()
        self._root_sent = True
        try:
            self.store.create(self._kind.root, root)
        except FileExistsError:
            self._root_sent = False
            raise already_exists(self.store) from None
        # A successor claims and then looks for a root, so one of us sees the other.
        try:
            self._require_claim()
        except CheckpointExistsError:
            if self.store.get(self._kind.root, ROOT_BYTES) == root:
                self.store.delete([self._kind.root])
            raise
        # Only now, since a predecessor that seemed dead might have beaten us to the root.
        names = inventories(self.store)
        if names == [self._claim.inventory] or self._claim.clear(self._kind, names):
            self._claim.release(names)
        self._claim.stop()

    def _require_claim(self) -> None:
        if not self._claim.is_held():
            raise CheckpointExistsError(
                f"another job took over {self.store.where()} before this one had finished; "
                "save again to another path"
            )

    def abort(self, *, writers_stopped: bool = True) -> None:
        own = [self._claim.inventory]
        # Once the root has been sent it may yet land, so nothing may be deleted.
        with suppress(ZshardError):
            if not self._root_sent and self._claim.clear(self._kind, own) and writers_stopped:
                self._claim.release(own)
        self._claim.stop()


def delete_in_place(store: Store, kind: Kind, known_dead: Signs | None = None) -> None:
    """Delete an output, root first. With `known_dead`, delete only what a crash left."""
    claim = Claim(store, known_dead)
    try:
        if known_dead is None and (root := store.get(kind.root, ROOT_BYTES)) is not None:
            store.create(claim.inventory, root)
            store.delete([kind.root])
        if claim.clear(kind, names := inventories(store)):
            claim.release(names)
    finally:
        claim.stop()
