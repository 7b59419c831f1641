"""The coordinator of several ranks, which talk through the process group's key-value store.

They never use its collectives. So a save needs no GPU and no gloo group, can run beside training,
and can wait for as long as anyone makes progress.
"""

from __future__ import annotations

import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from zshard.coordination import messages
from zshard.coordination.calls import ABANDONED, Abandoned, Call, Failure, Superseded
from zshard.coordination.coordinator import Coordinator
from zshard.coordination.epoch import Turn, current_epoch, end_epoch
from zshard.coordination.key_value_store import KeyValueStore, Prefixed, in_contact
from zshard.coordination.messages import M
from zshard.errors import RankTimeoutError, ZshardError, listing
from zshard.storage import cancellation

_PART_BYTES = 4 << 20  # TCPStore refuses values over 8 MB
# A TCPStore serves about 84,000 requests a second, so each rank asks less often as ranks grow.
_POLLS_A_SECOND, _HEARTBEATS_A_SECOND = 16_000, 2_000  # by all ranks together
_POLLS_PER_LOOK = 8  # checking for failures and progress costs three more requests
_HEARTBEAT_SECONDS = 0.25
_PARTING_SECONDS = 5.0
_LATECOMER_SECONDS = 60.0  # well under the ten minutes after which NCCL ends a job


def _keys_of(store: KeyValueStore, turn: Turn) -> KeyValueStore:
    return Prefixed(store, f"{turn.epoch}/{turn.number}/")


class StoreCoordinator(Coordinator):
    """One rank's coordinator for one turn, which `Rendezvous` chooses."""

    def __init__(
        self,
        store: KeyValueStore,
        members: list[int],
        rank: int,
        timeout: float,
        call: Call,
        turn: Turn,
    ) -> None:
        super().__init__(members)
        self.rank, self.call, self.turn = rank, call, turn
        self.succeeded = False
        self.displaced: Call | None = None  # the other ranks' call, if this one superseded it
        self._group, self._store = store, _keys_of(store, turn)
        self._timeout = timeout
        self._round = 0
        self._entered = False
        self._sent: list[str] = []
        self._last_heartbeat = time.monotonic()
        pace = min(self.size / _HEARTBEATS_A_SECOND, timeout / 4)
        self._heartbeat_seconds = max(pace, _HEARTBEAT_SECONDS)

    def enter(self) -> None:
        """Join the turn without waiting. Raises `Superseded` if the ranks must meet again."""
        with in_contact():
            # The epoch is read first, since a rank that fails posts its failure before it ends the
            # epoch.
            is_over, failure = self._epoch_is_over(), self._failure()
            if failure is not None and self.turn.number and failure.dooms(self.call):
                self._entered = True
                if failure.kind == RankTimeoutError.__name__:
                    self._warn_the_next_meeting()
                raise failure.error()
            if is_over or failure is not None or not self._take_place():
                raise Superseded("the ranks have to meet again")
            first = messages.decode(
                Call, self._store.compare_set("call", "", messages.encode(self.call))
            )
            if first.differs_from(self.call):
                self.displaced = first
                self._post(Failure(self.members[self.rank], first, ABANDONED, "", self.call))
                raise Superseded("the ranks have to meet again")
            self._entered = True
            self._count("arrived")

    def _warn_the_next_meeting(self) -> None:
        """Tell the next meeting not to wait long for this rank.

        This rank is about to raise the time-out of an earlier save. If it had skipped that save,
        its present call is the one for which the others now wait at the next meeting.
        """
        end_epoch(self._group, self.turn.epoch)
        meeting = _keys_of(self._group, Turn(current_epoch(self._group), 0))
        meeting.add("heartbeat", 1)
        meeting.set("latecomer", b"1")

    def _take_place(self) -> bool:
        """False if this rank has entered the turn before, as a restarted process finds."""
        key = f"arrived/{self.rank}"
        if self._store.add(key, 1) > 1 or self._store.check(["all arrived"]):
            return False
        self._sent.append(key)
        return True

    def have_arrived(self, seconds: float) -> bool:
        """Wait until every rank has entered. False if `seconds` pass with no progress."""
        with in_contact():
            return self._poll("all arrived", min(seconds, self._timeout))

    def wait_for_arrivals(self) -> None:
        with in_contact():
            self._wait("all arrived", lambda: self._absent("arrived"))

    def confirm(self) -> None:
        """After all have arrived, wait until each says that it is still there."""
        with in_contact():
            self._store.set(key := f"confirmed/{self.rank}", b"1")
            self._sent.append(key)
            self._count("confirmed")
            self._wait("all confirmed", lambda: self._absent("confirmed"))

    def anyone_left(self) -> bool:
        with in_contact():
            return self._store.check(["left"])

    def gather(self, message: M) -> list[M]:
        self._round += 1
        name = str(self._round)
        with in_contact():
            self._send(f"{name}/{self.rank}", message)
            self._count(name)
            if self.rank:
                return []
            self._wait(f"all {name}", lambda: self._absent(name))
            return self._receive(type(message), [f"{name}/{rank}" for rank in range(self.size)])

    def broadcast(self, kind: type[M], message: M | None) -> M:
        name = str(self._round)
        with in_contact():
            if self.rank == 0:
                assert message is not None
                self._send(f"reply {name}", message)
                return message
            self._wait(f"reply {name}", lambda: self._absent(name) or [0])
            return self._receive(kind, [f"reply {name}"])[0]

    def scatter(self, kind: type[M], replies: list[M]) -> M:
        """Rank 0 gives a reply to the last `gather` for each rank, and each gets its own."""
        name = str(self._round)
        with in_contact():
            if self.rank == 0:
                for rank in range(1, self.size):
                    self._send(f"reply {name}/{rank}", replies[rank])
                return replies[0]
            self._wait(key := f"reply {name}/{self.rank}", lambda: self._absent(name) or [0])
            return self._receive(kind, [key])[0]

    def _count(self, name: str) -> None:
        self._store.add("heartbeat", 1)
        if self._store.add(name, 1) == self.size:
            self._store.set(f"all {name}", b"1")

    def _absent(self, name: str) -> list[int]:
        return [rank for rank in range(self.size) if not self._store.check([f"{name}/{rank}"])]

    def _send(self, key: str, message: tuple[object, ...]) -> None:
        data = zlib.compress(messages.encode(message).encode(), 1)
        parts = [data[at : at + _PART_BYTES] for at in range(0, len(data), _PART_BYTES)]
        for index, part in enumerate(parts[1:], 1):
            self._store.set(f"{key}+{index}", part)
        self._store.set(key, len(parts).to_bytes(4, "little") + parts[0])
        self._sent += [key, *(f"{key}+{index}" for index in range(1, len(parts)))]

    def _receive(self, kind: type[M], keys: list[str]) -> list[M]:
        decoded: dict[bytes, M] = {}
        received = []
        for key, first in zip(keys, self._store.multi_get(keys), strict=True):
            rest = [f"{key}+{index}" for index in range(1, int.from_bytes(first[:4], "little"))]
            data = b"".join([first[4:], *map(self._store.get, rest)])
            if data not in decoded:
                decoded[data] = messages.decode(kind, zlib.decompress(data))
            received.append(decoded[data])
        return received

    def _wait(self, key: str, absent: Callable[[], list[int]]) -> None:
        if self._poll(key, self._timeout):
            return
        # Finding the absent ranks takes a request for each, so only the first to time out does it.
        is_first = self._store.add("timed out", 1) == 1
        if not is_first and self._poll(key, min(self._timeout, 10 * _PARTING_SECONDS)):
            return
        missing = [self.members[rank] for rank in absent()] if is_first else []
        raise RankTimeoutError(
            f"the {self.call.verb} made no progress for {self._timeout:g} s, waiting for "
            f"{f'rank {listing(missing)}' if missing else 'another rank'}. "
            + self.call.advice_on_absence
        )

    def _poll(self, key: str, seconds: float) -> bool:
        """Wait for a key. False if no rank makes progress for `seconds`."""
        # It polls, since the store's own wait would block other threads that share its connection.
        longest = 0.002 + self.size / _POLLS_A_SECOND
        delay, heartbeats = max(0.0002, (longest - 0.002) / 2), None
        looked = changed = time.monotonic()
        while not self._store.check([key]):
            if not cancellation.pause(delay):
                raise cancellation.Cancelled
            delay = min(delay * 1.5, longest)
            if (now := time.monotonic()) - looked < _POLLS_PER_LOOK * longest:
                continue
            looked = now
            if (error := self._trouble()) and not self._store.check([key]):
                raise error
            if heartbeats != (heartbeats := self._store.add("heartbeat", 0)):
                changed = now
            elif now - changed > seconds:
                return False
            elif now - changed > _LATECOMER_SECONDS and self._awaits_a_latecomer(key):
                raise RankTimeoutError(
                    f"{self.call.in_words} was not made, since another rank took it for an earlier "
                    f"one that had timed out. The ranks meet again at the next {self.call.verb}"
                )
        return True

    def _awaits_a_latecomer(self, key: str) -> bool:
        return key == "all arrived" and self._store.check(["latecomer"])

    def _epoch_is_over(self) -> bool:
        return current_epoch(self._group) != self.turn.epoch

    def _failure(self) -> Failure | None:
        if not self._store.check(["failure"]):
            return None
        return messages.decode(Failure, self._store.get("failure"))

    def _trouble(self) -> ZshardError | None:
        """The error to raise, if this save can no longer succeed."""
        is_over, failure = self._epoch_is_over(), self._failure()
        if failure is None and is_over:
            return Superseded(
                f"{self.call.in_words} was not made, since another rank was interrupted, "
                f"was restarted, or has gone on to a later {self.call.verb}"
            )
        return None if failure is None else failure.error()

    def heartbeat(self) -> None:
        if (now := time.monotonic()) - self._last_heartbeat >= self._heartbeat_seconds:
            self._last_heartbeat = now
            with in_contact():
                self._store.add("heartbeat", 1)
                if error := self._trouble():
                    raise error

    @contextmanager
    def busy(self) -> Iterator[None]:
        done = threading.Event()

        def beat() -> None:
            with suppress(ZshardError):
                while not done.wait(_HEARTBEAT_SECONDS):
                    self.heartbeat()

        with suppress(RuntimeError):  # Python 3.12.0 to 3.12.2 start no threads while exiting
            threading.Thread(target=beat, name="zshard-heartbeat", daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def _post(self, failure: Failure) -> None:
        self._store.compare_set("failure", "", messages.encode(failure))

    def fail(self, error: BaseException) -> bool:
        with suppress(RuntimeError):
            # The cause of an Abandoned is in the store already.
            if not isinstance(error, Abandoned):
                self._post(Failure.of(error, self.members[self.rank], self.call))
            end_epoch(self._group, self.turn.epoch)
            if self._entered:
                # After an error, rank 0 waits until every rank has read it. After an interrupt or a
                # change of save, it waits only for the ranks that have arrived.
                turned_away = isinstance(error, Abandoned) or not isinstance(error, Exception)
                ranks = self._store.add("arrived", 0) if turned_away else self.size
                return self._leave(ranks, min(_PARTING_SECONDS, self._timeout))
        return False

    def part(self) -> None:
        self.succeeded = True
        with suppress(RuntimeError):  # the save has committed, whatever happens now
            if self.rank:  # rank 0 has read all that this rank sent
                self._delete(self._sent)
            if self._leave(self.size, min(10 * _PARTING_SECONDS, self._timeout)):
                counted = ["confirmed", *map(str, range(1, self._round + 1))]
                shared = [
                    "call",
                    "heartbeat",
                    "timed out",
                    "latecomer",
                    "left",
                    "arrived",
                    *counted,
                ]
                # A meeting's "all arrived" stays, to turn away a rank that is restarted.
                complete = [*counted, "arrived"] if self.turn.number else counted
                self._delete([*self._sent, *shared, *(f"all {name}" for name in complete)])

    def _delete(self, keys: list[str]) -> None:
        for key in keys:
            self._store.delete_key(key)

    def _leave(self, ranks: int, patience: float) -> bool:
        """Rank 0 leaves last: it may host the store, which must not vanish under the others."""
        left, began = self._store.add("left", 1), time.monotonic()
        while self.rank == 0 and left < ranks and time.monotonic() - began < patience:
            if cancellation.is_requested():
                patience = min(patience, _PARTING_SECONDS)
            time.sleep(0.001)
            left = self._store.add("left", 0)
        return self.rank == 0 and left >= ranks
