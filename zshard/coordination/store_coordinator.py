"""The coordinator of several ranks, which talk through the process group's key-value store.

They never use its collectives. So a save needs no GPU and no gloo group, can run beside training,
and can wait for as long as anyone makes progress.
"""

from __future__ import annotations

import hashlib
import threading
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from zshard import errors
from zshard.coordination import messages
from zshard.coordination.coordinator import Coordinator
from zshard.coordination.key_value_store import KeyValueStore
from zshard.coordination.messages import M
from zshard.errors import (
    RankTimeoutError,
    StorageError,
    ZshardError,
    listing,
)

_PART_BYTES = 4 << 20  # TCPStore refuses values over 8 MB
_HEARTBEAT_SECONDS = 0.25
_PARTING_SECONDS = 5.0


class Failure(NamedTuple):
    """The first error of a save, which every other rank then raises too."""

    rank: int  # global
    kind: str  # the name of a class in zshard.errors
    message: str
    label: str  # of the call that failed


@contextmanager
def in_contact() -> Iterator[None]:
    """Report the loss of the key-value store as the loss of a rank."""
    try:
        yield
    except RuntimeError as error:
        raise RankTimeoutError(
            f"lost the process group's store, so the rank that hosts it has died: {error}"
        ) from error


class StoreCoordinator(Coordinator):
    def __init__(
        self, store: KeyValueStore, members: list[int], rank: int, timeout: float, label: str
    ) -> None:
        super().__init__(members)
        self.rank = rank
        self._store, self._timeout = store, timeout
        self._label = hashlib.sha256(label.encode(errors="replace")).hexdigest()
        self._round = 0
        self._last_heartbeat = time.monotonic()
        self._used = ["heartbeat", "left", "all left", "arrived", "all arrived"]

    def gather(self, message: M) -> list[M]:
        self._round += 1
        keys = [f"{self._round}/{rank}" for rank in range(self.size)]
        count, complete = f"{self._round}/count", f"{self._round}/complete"
        with in_contact():
            self._send(keys[self.rank], message)
            self._store.add("heartbeat", 1)
            if self._store.add(count, 1) == self.size:
                self._store.set(complete, b"1")
            if self.rank:
                return []
            self._wait(complete, lambda: self._absent(keys))
            self._used += [count, complete]
            return self._receive(type(message), keys)

    def broadcast(self, kind: type[M], message: M | None) -> M:
        gathered = [f"{self._round}/{rank}" for rank in range(self.size)]
        self._round += 1
        key = f"{self._round}/broadcast"
        with in_contact():
            if self.rank == 0:
                assert message is not None
                self._send(key, message)
                return message
            self._wait(key, lambda: self._absent(gathered) or [0])
            return self._receive(kind, [key])[0]

    def arrive(self) -> None:
        with in_contact():
            self._store.set(f"arrived/{self.rank}", b"1")
            if self._store.add("arrived", 1) == self.size:
                self._store.set("all arrived", b"1")

    def wait_for_arrivals(self) -> None:
        with in_contact():
            keys = [f"arrived/{rank}" for rank in range(self.size)]
            self._wait("all arrived", lambda: self._absent(keys))

    def _absent(self, keys: list[str]) -> list[int]:
        return [rank for rank, key in enumerate(keys) if not self._store.check([key])]

    def _send(self, key: str, message: tuple[object, ...]) -> None:
        data = zlib.compress(messages.encode(message).encode(), 1)
        parts = [data[at : at + _PART_BYTES] for at in range(0, len(data), _PART_BYTES)]
        for index, part in enumerate(parts[1:], 1):
            self._store.set(f"{key}+{index}", part)
        self._store.set(key, len(parts).to_bytes(4, "little") + parts[0])
        self._used += [key, *(f"{key}+{index}" for index in range(1, len(parts)))]

    def _receive(self, kind: type[M], keys: list[str]) -> list[M]:
        decoded: dict[bytes, M] = {}
        received = []
        for key, first in zip(keys, self._store.multi_get(keys), strict=True):
            rest = [f"{key}+{index}" for index in range(1, int.from_bytes(first[:4], "little"))]
            data = b"".join([first[4:], *map(self._store.get, rest)])
            if data not in decoded:
                decoded[data] = messages.decode(kind, zlib.decompress(data))
            received.append(decoded[data])
            self._used += [key, *rest]
        return received

    def _wait(self, key: str, absent: Callable[[], list[int]]) -> None:
        # Poll, since a blocking wait would hold the store's connection against other threads.
        delay, longest = 0.0002, min(0.002 + self.size / 5000, _HEARTBEAT_SECONDS)
        looked = changed = time.monotonic()
        heartbeats = None
        while not self._store.check([key]):
            time.sleep(delay)
            delay = min(delay * 1.5, longest)
            if (now := time.monotonic()) - looked < 20 * longest:
                continue
            looked = now
            self._raise_any_failure()
            if heartbeats != (heartbeats := self._store.add("heartbeat", 0)):
                changed = now
            elif now - changed > self._timeout:
                missing = [self.members[rank] for rank in absent()]
                raise RankTimeoutError(
                    f"the save made no progress for {self._timeout:g} s, waiting for rank "
                    f"{listing(missing)}. Every rank must call it; to save from one process "
                    "alone, pass collective=False, and to wait longer, timeout="
                )

    def is_for_an_abandoned_save(self) -> bool:
        """Whether others timed out on a call that this rank never made, and have moved on."""
        if (failure := self._failure()) is None:
            return False
        return failure.kind == RankTimeoutError.__name__ and failure.label != self._label

    def _failure(self) -> Failure | None:
        if not self._store.check(["failure"]):
            return None
        return messages.decode(Failure, self._store.get("failure"))

    def _raise_any_failure(self) -> None:
        if (failure := self._failure()) is not None:
            raise getattr(errors, failure.kind)(f"rank {failure.rank} failed: {failure.message}")

    def heartbeat(self) -> None:
        if (now := time.monotonic()) - self._last_heartbeat >= _HEARTBEAT_SECONDS:
            self._last_heartbeat = now
            with in_contact():
                self._store.add("heartbeat", 1)
                self._raise_any_failure()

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

    def fail(self, error: BaseException) -> bool:
        if isinstance(error, ZshardError):
            kind, message = type(error), str(error)
        else:
            kind = StorageError if isinstance(error, OSError) else ZshardError
            message = f"{type(error).__name__}: {error}"
        with suppress(RuntimeError):
            failure = Failure(self.members[self.rank], kind.__name__, message[:10_000], self._label)
            self._store.compare_set("failure", "", messages.encode(failure))
            return self._leave(min(_PARTING_SECONDS, self._timeout))
        return False

    def part(self) -> None:
        with suppress(RuntimeError):  # the save has committed, whatever happens now
            self._store.delete_key(f"arrived/{self.rank}")
            if self._leave(min(10 * _PARTING_SECONDS, self._timeout)):
                for key in dict.fromkeys(self._used):
                    self._store.delete_key(key)

    def _leave(self, patience: float) -> bool:
        """Rank 0 leaves last: it may host the store, which must not vanish under the others."""
        if self._store.add("left", 1) == self.size:
            self._store.set("all left", b"1")
        deadline = time.monotonic() + patience
        while self.rank == 0 and time.monotonic() < deadline:
            if self._store.check(["all left"]):
                return True
            time.sleep(0.001)
        return False
