"""Making an output appear whole, and vanish whole, by whichever way its store allows."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from typing import Protocol

from zshard.errors import CheckpointExistsError
from zshard.storage import claim, posix, staging
from zshard.storage.local import LocalStore, failing_as
from zshard.storage.ownership import (
    Kind,
    already_exists,
    cannot_overwrite,
    foreign_files,
    owner_of,
    refuse_foreign_files,
)
from zshard.storage.store import Store


class Commit(Protocol):
    """One attempt to write an output, held by the coordinator."""

    @property
    def store(self) -> Store:
        """Where the files go."""

    @property
    def ticket(self) -> str:
        """What other writers give to `join`."""

    def commit(self, root: bytes) -> None: ...

    def abort(self, *, writers_stopped: bool = True) -> None:
        """Clean up as far as is safe. It may follow a failed `commit`, and never raises."""


def begin(target: Store, kind: Kind, overwrite: bool, draft: bytes) -> Commit:
    """`draft` is like the root to come, at least in which files it lists."""
    if isinstance(target, LocalStore):
        staging.recover(target, kind)
        if os.path.isfile(target.url):
            raise CheckpointExistsError(f"{target.where()} is a file; choose a path for a folder")
    renamable = isinstance(target, LocalStore) and (
        not os.path.exists(target.url) or staging.can_rename(target.url)
    )
    owns = owner_of(target, kind)
    if owns is not None:
        if not renamable:
            raise cannot_overwrite(target)
        if not overwrite:
            raise already_exists(target)
        refuse_foreign_files(target, kind, owns)
    if isinstance(target, LocalStore):
        if owns is not None or not os.path.exists(target.url):
            if staged := staging.StagedCommit.begin(target, kind, overwrite):
                return staged
            if owns is not None:
                raise cannot_overwrite(target)
        with failing_as("save to", target.url):
            posix.make_folders(target.url)
    return claim.ClaimedCommit(target, kind, draft)


def join(target: Store, ticket: str) -> Store | None:
    """Where another writer's files go. None if its path is not the coordinator's."""
    if ticket.isalnum():
        folder = staging.staging_folder(target.url, ticket)
        return LocalStore(folder) if os.path.isdir(folder) else None
    return target if claim.is_claimed_by(target, ticket) else None


def places_to_read(target: Store) -> list[Store]:
    """Where to look for a committed output, in order, while an overwrite may be moving it."""
    if isinstance(target, LocalStore):
        return [target, LocalStore(staging.aside(target.url)), target]
    return [target]


def folder_names(parent: Store) -> set[str]:
    """The names in a folder that may hold a committed output."""
    names = parent.entries()[0]
    return {match[1] if (match := staging.ASIDE.fullmatch(name)) else name for name in names}


def delete(target: Store, kind: Kind) -> list[str]:
    """Delete a committed output. Files that zshard did not write stay, and are returned."""
    if isinstance(target, LocalStore):
        staging.recover(target, kind)
    owns = owner_of(target, kind)
    if owns is None:
        return []
    movable = isinstance(target, LocalStore) and staging.can_rename(target.url)
    if (
        not movable
        or any(foreign_files(target, kind, owns))
        or not staging.discard(target, kind, owns)
    ):
        claim.delete_in_place(target, kind)
        _remove_if_empty(target)
    return list(foreign_files(target, kind, None))


def _remove_if_empty(target: Store) -> None:
    if isinstance(target, LocalStore):
        with suppress(OSError):
            os.rmdir(target.url)


class Janitor:
    """Removes what crashed writers left in a folder of outputs, without ever waiting.

    A claim shows that it is dead by not changing, so it goes on a later visit.
    """

    def __init__(self, parent: Store, kind: Kind) -> None:
        self._parent, self._kind = parent, kind
        self._first_seen: dict[tuple[str, claim.Signs], float] = {}

    def visit(self, unfinished: list[Store]) -> None:
        if isinstance(self._parent, LocalStore):
            with failing_as("clean up", self._parent.url):
                staging.sweep(self._parent.url)
        for store in unfinished:
            if signs := claim.signs_of(store):
                since = self._first_seen.setdefault((store.url, signs), time.monotonic())
                if time.monotonic() - since >= claim.DEAD_SECONDS:
                    claim.delete_in_place(store, self._kind, known_dead=signs)
                    _remove_if_empty(store)
