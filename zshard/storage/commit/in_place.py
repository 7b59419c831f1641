"""Commit in place, for object stores and for folders that cannot be renamed.

The writer holds a lease while it writes at the final path, and creates the root file last.
"""

from __future__ import annotations

from contextlib import suppress

from zshard.errors import CheckpointExistsError, StorageError, ZshardError
from zshard.storage import posix, waiting
from zshard.storage.cancellation import Cancelled
from zshard.storage.commit.lease import Lease, LeaseState, is_issued_for, require_deletion, state_of
from zshard.storage.commit.ownership import (
    INVENTORY,
    ROOT_BYTES,
    already_exists,
    cannot_overwrite,
    foreign_files,
    holds_unfinished,
    inventories,
    inventory_for,
    is_bookkeeping,
    owner_of,
    refuse_foreign_files,
)
from zshard.storage.commit.protocol import Kind, Ticket
from zshard.storage.store import Store


class InPlace:
    """The `CommitProtocol` of an object store."""

    def __init__(self, target: Store) -> None:
        self._target = target

    def begin(self, kind: Kind, overwrite: bool, draft: bytes, job: str = "") -> LeasedCommit:
        if owner_of(self._target, kind) is not None:
            raise cannot_overwrite(self._target)
        return LeasedCommit(self._target, kind, draft, job)

    def recover(self, kind: Kind) -> None:
        """This protocol writes nothing beside the path."""

    def join(self, ticket: Ticket, *, same_path: bool = False) -> Store | None:
        if same_path:
            self._target.assume_reachable()
        return self._target if is_issued_for(self._target, ticket) else None

    def places_to_read(self) -> list[Store]:
        return [self._target]

    def delete(self, kind: Kind) -> list[str] | None:
        if not holds_unfinished(self._target, kind) and inventory_for(self._target, kind) is None:
            return None
        delete_in_place(self._target, kind)
        return list(foreign_files(self._target, kind, None))

    def remove_if_empty(self) -> None:
        """A prefix vanishes with its last object."""

    def child_names(self) -> set[str]:
        folders, _ = self._target.entries()
        return set(folders)

    def sweep(self) -> None:
        """This protocol makes no temporary folders."""


class LeasedCommit:
    def __init__(self, store: Store, kind: Kind, draft: bytes, job: str = "") -> None:
        refuse_foreign_files(store, kind, None)
        self.store, self._kind, self._lease = store, kind, Lease(store, job=job)
        self._job = job
        self.ticket = self._lease.ticket
        self._root_sent = False
        try:
            if owner_of(store, kind) is not None:
                raise already_exists(store)
            earlier = self._inherit() if job else []
            store.create(self._lease.inventory, draft)
            with suppress(StorageError):  # some mounts delete nothing
                store.delete(earlier)
        except BaseException as error:
            if job and not isinstance(error, CheckpointExistsError):
                self.suspend()
            else:
                self.abort()
            raise

    def _inherit(self) -> list[str]:
        """Keep what is here only if no other job has written. Returns the job's inventories."""
        names = inventories(self.store)
        if all(name.startswith(INVENTORY + self._job) for name in names):
            return names
        if self._lease.clear(self._kind, names):
            self.store.delete(names)
        self._require_lease()
        return []

    def commit(self, root: bytes) -> None:
        files = (
            {key for key in self.store.files() if not is_bookkeeping(key)} if self._job else None
        )
        self._require_lease()
        self._root_sent = True
        try:
            self.store.create(self._kind.root, root)
        except FileExistsError:
            self._root_sent = False
            raise already_exists(self.store) from None
        # A successor takes the lease and then looks for a root, so one of us sees the other.
        try:
            self._require_lease()
        except CheckpointExistsError:
            if self.store.get(self._kind.root, ROOT_BYTES) == root and not self._is_shared(files):
                self.store.delete([self._kind.root])
            raise
        # Clean up only now: until the root was ours, a writer that seemed dead could still commit.
        try:
            names = inventories(self.store)
            if names == [self._lease.inventory] or self._lease.clear(self._kind, names):
                self._lease.release(names)
        except (ZshardError, Cancelled):  # the output has committed, and readers ignore the rest
            self._lease.end()
        self._lease.stop()

    def _is_shared(self, files: set[str] | None) -> bool:
        """Whether the root has to stay, since a successor at this job may have made the same."""
        if files is None:
            return False
        state = state_of(self.store)
        return (state is None or state.is_for(self._job)) and files <= set(self.store.files())

    def _require_lease(self) -> None:
        if not self._lease.is_held():
            raise CheckpointExistsError(
                f"another job took over {self.store.where()} before this one had finished; "
                "save again to another path"
            )

    def suspend(self, *, writers_stopped: bool = True) -> None:
        if writers_stopped and not self._root_sent:
            self._lease.end()
        else:  # the next attempt has to wait for what may yet land
            self._lease.stop()

    def abort(self, *, writers_stopped: bool = True) -> None:
        own = [self._lease.inventory]
        # Once the root has been sent it may yet land, so nothing may be deleted.
        try:
            with waiting.best_effort():
                if not self._root_sent and self._lease.clear(self._kind, own) and writers_stopped:
                    self._lease.release(own)
        finally:
            self._lease.stop()


def delete_in_place(
    store: Store, kind: Kind, known_dead: LeaseState | None = None, *, committed: bool = True
) -> None:
    """Delete an output, root first, and what crashes left.

    With `known_dead`, or without `committed`, delete only what crashes left.
    """
    require_deletion(store)
    lease = Lease(store, known_dead)
    try:
        if committed and known_dead is None and (inventory := inventory_for(store, kind)):
            store.create(lease.inventory, inventory)
            store.delete([kind.root])
        if lease.clear(kind, names := inventories(store)):
            lease.release(names)
    except StorageError as error:
        if error.errno in posix.CANNOT_DELETE:
            lease.end()
        raise
    finally:
        lease.stop()
