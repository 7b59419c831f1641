"""Fetching the ranges expected of an object together, so that they take one round trip."""

from __future__ import annotations

from bisect import bisect
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from operator import itemgetter

from zshard.storage.store import Range


class ReadAhead:
    def __init__(self, fetch: Callable[[list[Range]], list[memoryview]], most: int) -> None:
        self._fetch, self._most = fetch, most
        self._expected: list[Range] = []
        self._early: list[tuple[int, memoryview]] = []  # by offset
        self._unread = 0  # bytes expected, and not yet asked for

    def expect(self, ranges: Iterable[Range]) -> None:
        """They come with the first read, unless they are too large to hold."""
        expected = sorted(ranges)
        if (nbytes := sum(length for _, length in expected)) <= self._most:
            self._expected, self._unread = expected, nbytes

    def read(self, ranges: Sequence[tuple[int, memoryview]]) -> None:
        if expected := self._expected:
            self._expected = []
            with suppress(EOFError):  # it was only a hint
                replies = zip(expected, self._fetch(expected), strict=True)
                self._early = [(start, reply) for (start, _), reply in replies]
        late = [(start, buffer) for start, buffer in ranges if not self._fill(start, buffer)]
        self._unread -= sum(len(buffer) for _, buffer in ranges)
        if self._unread <= 0:
            self._early = []  # at once, since a task keeps several objects open
        if late:
            wanted = [(start, len(buffer)) for start, buffer in late]
            for (_, buffer), reply in zip(late, self._fetch(wanted), strict=True):
                buffer[:] = reply

    def _fill(self, start: int, buffer: memoryview) -> bool:
        if after := bisect(self._early, start, key=itemgetter(0)):
            at, data = self._early[after - 1]
            if start + len(buffer) <= at + len(data):
                buffer[:] = data[start - at :][: len(buffer)]
                return True
        return False
