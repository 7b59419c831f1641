"""Telling one call to save from another, and the ways in which a call can fail."""

from __future__ import annotations

import re
from typing import NamedTuple

from zshard import errors
from zshard.errors import MismatchError, RankTimeoutError, StorageError, ZshardError


class Call(NamedTuple):
    """One rank's call to save, load or vote.

    Ranks may reach one folder through different mounts, so different URLs do not always mean
    different calls. Where these methods cannot tell, the commit's ticket later shows whether the
    ranks share a folder.
    """

    url: str = ""  # empty if the call's path was invalid
    name: str = ""  # the URL's last level; empty for a mount point, whose name may vary
    previous_url: str = ""  # the URL of this rank's last save that succeeded
    in_lockstep: bool = False  # this call and the last one both wait for all ranks
    after_interrupt: bool = False  # this rank's last call was interrupted
    is_load: bool = False  # a load has no URL here, since the ranks compare what they have opened
    is_vote: bool = False  # on which step is due

    @property
    def in_words(self) -> str:
        return f"the save to {self.url!r}" if self.verb == "save" else f"the {self.verb}"

    @property
    def verb(self) -> str:
        return "load" if self.is_load else "vote on a due step" if self.is_vote else "save"

    @property
    def advice_on_absence(self) -> str:
        if self.is_vote:
            return "Every rank must ask its manager's due() about every step"
        if self.is_load:
            return "Every rank must call it with collective=True"
        return (
            "Every rank must call it; to save from one process alone, pass collective=False, "
            "and to wait longer, timeout="
        )

    def differs_from(self, other: Call) -> bool:
        """Whether the two are certain to be different saves."""
        if self.name and other.name and self.name != other.name:
            return True
        # If the ranks gave the same URL last time, they see the same mounts. Then run/2/x and
        # run/3/x are different steps, though their last levels are equal.
        spell_alike = bool(self.previous_url) and self.previous_url == other.previous_url
        return spell_alike and (_is_later(self.url, other.url) or _is_later(other.url, self.url))

    def follows(self, other: Call) -> bool:
        """Whether this call is the newer: it has a later step, or only it follows an interrupt."""
        ours, theirs = (self.url, other.url) if self.name == other.name else (self.name, other.name)
        if _is_later(theirs, ours):
            return False
        return _is_later(ours, theirs) or (self.after_interrupt and not other.after_interrupt)


def _is_later(first: str, second: str) -> bool:
    """Whether two texts differ only in their numbers, and those of the first are higher."""
    ours, theirs = re.split(r"(\d+)", first), re.split(r"(\d+)", second)
    return ours[::2] == theirs[::2] and [*map(int, ours[1::2])] > [*map(int, theirs[1::2])]


class Abandoned(MismatchError):
    """The save stopped because a rank was interrupted, or went on to another save."""


class Superseded(Abandoned):
    """Another rank has begun a different save, `by`, or an unknown one."""

    def __init__(self, message: str, by: Call | None = None) -> None:
        super().__init__(message)
        self.by = by


def different_paths(ours: Call, theirs: Call) -> str:
    return (
        f"the save to {ours.url!r} was not made, since another rank was saving to {theirs.url!r}; "
        "every rank must save to one path, and make the same saves in the same order"
    )


ABANDONED = "abandoned"  # by an interrupt, or for another save


class Failure(NamedTuple):
    """The first error of a save, which every other rank then raises too."""

    rank: int  # global
    call: Call
    kind: str  # the name of a class in zshard.errors, or ABANDONED
    message: str
    superseded_by: Call | None = None

    @staticmethod
    def of(error: BaseException, rank: int, call: Call) -> Failure:
        if not isinstance(error, Exception):
            return Failure(rank, call, ABANDONED, "it was interrupted")
        message = "\n".join([str(error)[:10_000], *getattr(error, "__notes__", ())])
        if isinstance(error, ZshardError):
            kind = next(k for k in type(error).__mro__ if k.__module__ == errors.__name__)
            return Failure(rank, call, kind.__name__, message)
        kind = StorageError if isinstance(error, OSError) else ZshardError
        return Failure(rank, call, kind.__name__, f"{type(error).__name__}: {message}")

    def error(self) -> ZshardError:
        if self.superseded_by is not None:
            return Superseded(different_paths(self.call, self.superseded_by), self.superseded_by)
        kind: type[ZshardError] = (
            Abandoned if self.kind == ABANDONED else getattr(errors, self.kind)
        )
        return kind(f"rank {self.rank} failed: {self.message}")

    def dooms(self, call: Call) -> bool:
        """Whether a rank that arrives after this failure, with this call, should raise it too.

        It should not after an interrupt, since its call may be the save that every rank makes in
        answer to that interrupt. After a time-out it should only if the ranks were in lockstep.
        Otherwise it may already be a step ahead.
        """
        if self.superseded_by is not None:
            return call.url == self.call.url
        if self.kind == ABANDONED:
            return False
        if self.kind == RankTimeoutError.__name__ and not self.call.in_lockstep:
            return False
        return call.url == self.call.url or not (call.url and self.call.url)
