"""The ranks that load together, and what they agree on. A rank that loads alone has no others."""

from __future__ import annotations

import hashlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from dask.utils import format_bytes

from zshard.coordination.calls import Call
from zshard.coordination.coordinator_thread import CoordinatorThread, agree, announce, commit
from zshard.coordination.messages import M
from zshard.coordination.rendezvous import Rendezvous
from zshard.coordination.store_coordinator import StoreCoordinator
from zshard.engine import planner
from zshard.engine.array import Array
from zshard.engine.planner import Request
from zshard.engine.scheduler import Advance
from zshard.engine.views.base import View
from zshard.errors import MismatchError, UnsupportedValueError
from zshard.formats.contents import Contents
from zshard.handlers.process_group import process_place, store_of
from zshard.handlers.reads import counting_reads
from zshard.loading import sharing
from zshard.loading.relay import Relay
from zshard.loading.schedule import Schedule
from zshard.storage import cancellation
from zshard.tree import trees

if TYPE_CHECKING:
    from zshard.handlers.torch.links import Link

T = TypeVar("T")

_log = logging.getLogger("zshard")

TIMEOUT_SECONDS = 600.0  # without progress on any rank
_OPENINGS = 3  # a checkpoint may be replaced between two ranks' opens


class Peers:
    """A rank that loads alone. `_Group` is the same for several."""

    rank, size = 0, 1
    _url = ""  # for the log

    def run(self, load: Callable[[], T]) -> T:
        """Run a load, which makes the calls below in the same order on every rank."""
        began = time.perf_counter()
        with counting_reads() as sizes:
            loaded = self._run(load)
        if self.rank == 0:
            whose = f" on the first of {self.size:,} ranks" if self.size > 1 else ""
            amount, seconds = format_bytes(sum(sizes)) + whose, time.perf_counter() - began
            _log.info("loaded %r: %s in %.2f s", self._url, amount, seconds)
        return loaded

    def _run(self, load: Callable[[], T]) -> T:
        return load()

    def require_same_step(self, step: int | None, *, fallback: bool) -> None:
        wanted = "wants the latest step" if step is None else f"wants step {step}"
        if difference := self.differ(wanted + " or a fallback" * fallback):
            raise MismatchError(f"{difference}; give every rank the same step= and fallback=")

    def differ(self, words: str) -> str:
        """A sentence about the first rank whose `words` differ from rank 0's, or else ""."""
        return ""

    def from_first_rank(self, kind: type[M], decide: Callable[[], M]) -> M:
        return decide()

    def first_finding(self, own: M) -> M:
        """The lowest rank's message whose fields are not all empty, if there is one."""
        return own

    def open(self, contents_now: Callable[[], Contents]) -> Contents:
        contents = self._open(contents_now)
        self._url = contents.store.url
        return contents

    def _open(self, contents_now: Callable[[], Contents]) -> Contents:
        return contents_now()

    def agree(self) -> None:
        """Return once every rank has come this far. Raise if one has failed."""

    def read(self, contents: Contents, requests: list[Request], advance: Advance) -> None:
        planner.read(requests, advance)


def peers_in(group: object, collective: bool) -> Peers:
    if collective:
        members, rank = process_place(group)
        if len(members) > 1:
            return _Group(group, tuple(members), rank)
    return Peers()


class _Choice(NamedTuple):
    """Something that must be the same on all ranks."""

    identity: str
    in_words: str


class _Verdict(NamedTuple):
    difference: str  # empty if there is none


class _Order(NamedTuple):
    identities: list[str]


# For each group: this process's place in its loads, and a lock that is held during one.
_places: dict[tuple[tuple[int, ...], int], tuple[Rendezvous, threading.Lock]] = {}


@contextmanager
def _joining(members: tuple[int, ...], rank: int) -> Iterator[StoreCoordinator]:
    """Loads meet apart from saves, so a background save can go on meanwhile."""
    new = Rendezvous(list(members), rank), threading.Lock()
    rendezvous, lock = _places.setdefault((members, rank), new)
    if not lock.acquire(blocking=False):
        raise UnsupportedValueError(
            "these ranks are already in a collective load; a load from inside it, or from another "
            "thread, needs collective=False"
        )
    try:
        store = store_of(members, "zshard/load")
        yield rendezvous.join(store, Call(is_load=True), TIMEOUT_SECONDS, wait=True)
    finally:
        lock.release()


class _Group(Peers):
    def __init__(self, group: object, members: tuple[int, ...], rank: int) -> None:
        self._group, self._members = group, members
        self.rank, self.size = rank, len(members)
        self._thread = CoordinatorThread(_joining(members, rank), "zshard-load")

    def _run(self, load: Callable[[], T]) -> T:
        try:
            return self._thread.run(load)
        except Exception as error:
            error.add_note(f"This is rank {self._members[self.rank]} of a collective load.")
            raise

    def differ(self, words: str) -> str:
        return self._thread.call(partial(_compare, _Choice(words, words)))

    def from_first_rank(self, kind: type[M], decide: Callable[[], M]) -> M:
        return self._thread.call(partial(announce, kind, None if self.rank else decide()))

    def first_finding(self, own: M) -> M:
        return self._thread.call(partial(_first, own))

    def _open(self, contents_now: Callable[[], Contents]) -> Contents:
        for _ in range(_OPENINGS):
            contents = contents_now()
            opened = _Choice(_identity(contents), f"opened {contents.store.where()}")
            if not (difference := self._thread.call(partial(_compare, opened))):
                return contents
        raise MismatchError(
            f"{difference}, and those are not the same save. All ranks of a collective load need "
            "one checkpoint. Copies of zshard's own count as one; other formats must be the very "
            "same files, at one path. Views must be the same on every rank"
        )

    def agree(self) -> None:
        self._thread.call(agree)

    def read(self, contents: Contents, requests: list[Request], advance: Advance) -> None:
        from zshard.handlers.torch.links import link_for

        arrays = [leaf for _, leaf in trees.leaves(contents.tree) if isinstance(leaf, Array)]
        # Binding may make views, such as stacked experts. All ranks number those in rank 0's order.
        stored = set(arrays)
        wanted = (request.array for request in requests if request.array not in stored)
        made = {array.identity: array for array in wanted if isinstance(array, View)}
        order = self.from_first_rank(_Order, lambda: _Order(list(made))).identities
        schedule = Schedule([*arrays, *map(made.get, order)], requests)
        link = link_for(self._group, TIMEOUT_SECONDS)
        self._thread.call(partial(_read, schedule, link, advance))


def _first(own: M, coordinator: StoreCoordinator) -> M:
    return coordinator.broadcast(type(own), next(filter(any, coordinator.gather(own)), own))


def _compare(own: _Choice, coordinator: StoreCoordinator) -> str:
    """A sentence about the first rank that differs from rank 0, or else ""."""
    choices, members, difference = coordinator.gather(own), coordinator.members, ""
    for member, other in zip(members, choices, strict=False):
        if other.identity != own.identity:
            difference = f"rank {members[0]} {own.in_words}, but rank {member} {other.in_words}"
            break
    return coordinator.broadcast(_Verdict, _Verdict(difference)).difference


def _identity(contents: Contents) -> str:
    """The save's id. Other formats have none, so their files' paths and versions stand in."""
    if contents.save_id is not None and not contents.is_derived:
        return contents.save_id
    digest = hashlib.sha256(ascii(contents.save_id or contents.store.url).encode())
    for path, leaf in trees.leaves(contents.tree):
        digest.update(ascii((trees.name_of(path), _mark(leaf))).encode())
    return digest.hexdigest()


def _mark(leaf: object) -> object:
    """A summary of a leaf that is the same in every process."""
    if isinstance(leaf, Array):
        return leaf.identity
    if isinstance(leaf, list | tuple):
        return list(map(_mark, leaf))
    if isinstance(leaf, int):
        return hex(leaf)  # Python refuses to print a huge one in decimal
    return leaf if isinstance(leaf, float | str | bytes) else None


def _read(schedule: Schedule, link: Link, advance: Advance, coordinator: StoreCoordinator) -> None:
    def check() -> None:
        cancellation.check()
        coordinator.heartbeat()

    def report(nbytes: int) -> None:
        check()
        advance(nbytes)

    if _divide(schedule, coordinator):
        relay = Relay(schedule.batches, link, report, check)
        commit(coordinator)
        if not relay.run():
            agree(coordinator)  # this raises the cause, since the rank that failed never agrees
            raise AssertionError("a rank stopped the load, and gave no cause")
    # Unshared reads come last. A rank that waits in a transfer hears no heartbeats, and would time
    # out while another did these.
    planner.read(schedule.alone, report)


def _divide(schedule: Schedule, coordinator: StoreCoordinator) -> bool:
    """Learn what this rank shares with others. Returns whether any rank shares anything."""
    of_ranks = coordinator.gather(sharing.own_kinds(schedule.wanted))
    kinds = coordinator.broadcast(sharing.Kinds, sharing.common_kinds(of_ranks))
    wants = coordinator.gather(sharing.own_wants(schedule.wanted, kinds))
    shares = coordinator.scatter(sharing.Shares, sharing.shares_of(wants))
    with coordinator.busy():
        schedule.divide(kinds, shares, coordinator.rank)
    return shares.any_shared
