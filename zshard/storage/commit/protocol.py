"""What a commit protocol does. `S` is always `Store`, which imports this file."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

S = TypeVar("S", covariant=True)

# Whether the file with this key is part of an output.
Owns = Callable[[str], bool]


class Kind(NamedTuple):
    """A kind of output: a checkpoint, or an exported folder."""

    root: str  # the file whose presence commits it
    owner: Callable[[bytes, str], Owns | None]  # from the root and its location; None if not ours
    other_roots: tuple[str, ...] = ()  # what may commit an earlier output that this one replaces
    keeps_foreign_files: bool = False  # otherwise they stop an overwrite
    # From a store and its damaged or missing root, the keys that are ours for certain all the same.
    recognise: Callable[[Any, bytes | None], list[str]] | None = None
    # From a store, the checkpoint that it lies in, whose files would look like someone else's.
    enclosing: Callable[[Any], Any] | None = None


class Ticket(NamedTuple):
    """What lets another process find an attempt, and write to it."""

    token: str  # random, and new for each attempt
    lease_generation: int | None = None  # None for a commit by rename, which takes no lease


class Commit(Protocol[S]):
    """One attempt to write an output, held by the process that will commit it."""

    @property
    def store(self) -> S:
        """Where the files go."""

    @property
    def ticket(self) -> Ticket: ...

    def commit(self, root: bytes) -> None: ...

    def suspend(self, *, writers_stopped: bool = True) -> None:
        """Like `abort`, but the files stay for the next attempt at the same job."""

    def abort(self, *, writers_stopped: bool = True) -> None:
        """Clean up as far as is safe, even after a failed `commit` or in cancelled work.

        It never raises, and does not wait for a store that is down.
        """


class CommitProtocol(Protocol[S]):
    """How outputs appear at one store's path, and vanish from it."""

    def begin(self, kind: Kind, overwrite: bool, draft: bytes, job: str = "") -> Commit[S]:
        """Start an attempt. `draft` lists the same files as the root that will commit it.

        With a `job`, its store starts with what earlier attempts at that job wrote, and with no
        other job's files. `resumable` is the way to use that.
        """

    def recover(self, kind: Kind) -> None:
        """Clear away what crashed writers left beside this path."""

    def join(self, ticket: Ticket, *, same_path: bool = False) -> S | None:
        """Where another writer's files go. None if the attempt did not begin at this path.

        With `same_path`, the attempt began at a path spelled like this one, so it is worth a wait.
        """

    def places_to_read(self) -> Sequence[S]:
        """Where to look for a committed output, in order, while an overwrite may be moving it."""

    def delete(self, kind: Kind) -> list[str] | None:
        """Delete an output, whole or not, and what crashes left. None if there was neither.

        Files that zshard did not write stay, and are returned.
        """

    def remove_if_empty(self) -> None:
        """Remove the folder itself, on a store that has folders."""

    def child_names(self) -> set[str]:
        """The names directly below this path that may hold a committed output."""

    def sweep(self) -> None:
        """Remove the temporary folders that dead writers left directly below this path."""
