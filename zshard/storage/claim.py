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
    BOOKKEEPING,
    ROOT_BYTES,
    Kind,
    Owns,
    already_exists,
    is_ours,
    owner_of,
    refuse_foreign_files,
)
from zshard.storage.store import Store

PULSE_SECONDS = 4.0
DEAD_SECONDS = 40.0

_CLAIM = BOOKKEEPING + "claim."
_PULSE = BOOKKEEPING + "pulse"
_TOMBSTONE = BOOKKEEPING + "deleted"  # the root of an output that is being deleted
_SMALL = 1024


class Signs(NamedTuple):
    """All that shows whether a claim's holder lives."""

    generation: int
    nonce: bytes | None
    pulse: bytes | None


def _generations(store: Store) -> list[int]:
    suffixes = (name.removeprefix(_CLAIM) for name in store.entries()[1] if name.startswith(_CLAIM))
    return [int(suffix) for suffix in suffixes if suffix.isdecimal()]


def signs_of(store: Store) -> Signs | None:
    """None if the prefix is unclaimed."""
    generation = max(_generations(store), default=None)
    if generation is None:
        return None
    return Signs(generation, store.get(f"{_CLAIM}{generation}", _SMALL), store.get(_PULSE, _SMALL))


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
        self.took_over = signs is not None
        self._generation = 0 if signs is None else signs.generation + 1
        self._key, self._nonce = f"{_CLAIM}{self._generation}", secrets.token_hex(16)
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
                self.store.put(_PULSE, f"{self._nonce} {count}".encode())

    def is_held(self) -> bool:
        signs = signs_of(self.store)
        return signs is not None and signs[:2] == (self._generation, self._nonce.encode())

    def stop(self) -> None:
        """Let the claim die, so that the next writer waits it out and cleans up."""
        self._stopped.set()
        if self._heart.is_alive():
            self._heart.join()

    def clear(self, owns: Owns) -> None:
        """Delete an unfinished output, or the rest of a deleted one."""
        ours = [key for key in self.store.files() if is_ours(key, owns)]
        self.store.delete([key for key in ours if not key.startswith(BOOKKEEPING)])
        self.store.delete([key for key in ours if key.startswith(BOOKKEEPING) and key != self._key])

    def release(self) -> None:
        self.stop()
        names = self.store.entries()[1]
        self.store.delete([n for n in names if n.startswith(BOOKKEEPING) and n != self._key])
        self.store.delete([self._key])


def is_claimed_by(store: Store, ticket: str) -> bool:
    key, nonce = ticket.split()
    return store.get(key, _SMALL) == nonce.encode()


def _remains(store: Store, kind: Kind, claimed: bool) -> Owns:
    """Which files of a prefix with no root are zshard's."""
    return owner_of(store, kind, _TOMBSTONE) or (kind.might_write if claimed else lambda _: False)


class ClaimedCommit:
    def __init__(self, store: Store, kind: Kind) -> None:
        refuse_foreign_files(store, _remains(store, kind, signs_of(store) is not None))
        self.store, self._kind, self._claim = store, kind, Claim(store)
        self.ticket = self._claim.ticket
        self._root: bytes | None = None
        try:
            if owner_of(store, kind) is not None:
                self._claim.release()
                raise already_exists(store)
            self._claim.clear(_remains(store, kind, self._claim.took_over))
        except BaseException:
            self._claim.stop()
            raise

    def commit(self, root: bytes) -> None:
        self._require_claim()
        self._root = root
        try:
            self.store.create(self._kind.root, root)
        except FileExistsError:
            raise already_exists(self.store) from None
        # A successor claims and then looks for a root, so one of us sees the other.
        try:
            self._require_claim()
        except CheckpointExistsError:
            self.store.delete([self._kind.root])
            raise
        self._claim.release()

    def _require_claim(self) -> None:
        if not self._claim.is_held():
            raise CheckpointExistsError(
                f"another job took over {self.store.where()} after this one went silent for "
                f"{DEAD_SECONDS:.0f} s; save again to another path"
            )

    def abort(self, *, writers_stopped: bool = True) -> None:
        self._claim.stop()
        # Once the root has been sent it may yet land, so nothing may be deleted.
        with suppress(ZshardError):
            if self._root is None and self._claim.is_held():
                self._claim.clear(self._kind.might_write)
                if writers_stopped:
                    self._claim.release()


def delete_in_place(store: Store, kind: Kind, known_dead: Signs | None = None) -> None:
    """Delete an output, root first. With `known_dead`, delete only what a crash left."""
    claim = Claim(store, known_dead)
    try:
        root = store.get(kind.root, ROOT_BYTES)
        if root is not None and known_dead is None:
            store.delete([_TOMBSTONE])
            store.create(_TOMBSTONE, root)
            store.delete([kind.root])
        if root is None or known_dead is None:
            claim.clear(_remains(store, kind, claim.took_over))
        claim.release()
    finally:
        claim.stop()
