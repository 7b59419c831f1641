"""The ranks of one save, and what they can say to each other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from zshard.coordination.messages import M


class Coordinator:
    """One process that saves alone. `StoreCoordinator` is the same for several."""

    rank = 0

    def __init__(self, members: list[int]) -> None:
        self.members = members  # global ranks

    @property
    def size(self) -> int:
        return len(self.members)

    def gather(self, message: M) -> list[M]:
        """Rank 0 gets every rank's message, and the others get none.

        Equal messages are given as the same object.
        """
        return [message]

    def broadcast(self, kind: type[M], message: M | None) -> M:
        """Rank 0's message. What the others pass is ignored."""
        assert message is not None
        return message

    def heartbeat(self) -> None:
        """Tell the others that this rank makes progress. Raises if one of them has failed."""

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Keep the other ranks from timing out during work that reports no progress."""
        yield

    def fail(self, error: BaseException) -> bool:
        """Make every rank raise. On rank 0, return whether they have all stopped."""
        return True

    def part(self) -> None:
        """End a save that succeeded."""


def with_senders(gathered: Sequence[M]) -> list[tuple[M, list[int]]]:
    """Each distinct message of a `gather`, with the ranks that sent it."""
    found: dict[int, tuple[M, list[int]]] = {}
    for rank, message in enumerate(gathered):
        found.setdefault(id(message), (message, []))[1].append(rank)
    return list(found.values())
