"""A framework's run: a folder for each step, written by zshard or by the framework itself."""

from __future__ import annotations

import os
import re
from collections.abc import Callable

from zshard.handlers.process_group import process_place
from zshard.integrations import _paths
from zshard.storage.commit.ownership import is_bookkeeping
from zshard.storage.locate import locate
from zshard.storage.store import Store


class Steps:
    """`is_finished` says whether a folder holds all of a checkpoint in the framework's format."""

    def __init__(self, folder: str, prefix: str, is_finished: Callable[[Store], bool]) -> None:
        self._folder, self._prefix, self._is_finished = folder, prefix, is_finished

    def path(self, step: int) -> str:
        return os.path.join(self._folder, f"{self._prefix}{step}")

    def numbers(self) -> list[int]:
        """The folders that are named like steps, in order, whatever they hold."""
        pattern = re.compile(rf"{re.escape(self._prefix)}(0|[1-9][0-9]*)")
        matches = map(pattern.fullmatch, locate(self._folder).commits.child_names())
        return sorted(int(match[1]) for match in matches if match)

    def is_whole(self, step: int) -> bool:
        if _paths.is_committed(self.path(step)):
            return True
        # An unfinished zshard save may already have written the file that marks the framework's own
        # checkpoints as finished.
        return self._is_finished(locate(self.path(step))) and not self._is_begun_by_zshard(step)

    def _is_begun_by_zshard(self, step: int) -> bool:
        return any(map(is_bookkeeping, locate(self.path(step)).entries()[1]))

    def make_way(self, step: int) -> bool:
        """Clear a half-written step. True if a whole one is there, for a hidden save to replace."""
        if self.is_whole(step):
            return os.path.lexists(self.path(step))
        # zshard's own leftovers stay. The save takes them over once it knows that their writer is
        # dead.
        if process_place(None)[1] == 0 and not self._is_begun_by_zshard(step):
            _paths.remove(self.path(step))
        return False

    def keep_last(self, count: int, order: list[int], protected: set[int]) -> None:
        """Keep `count` steps: the protected ones, then the newest whole ones. Delete older steps.

        `order` has the steps, oldest first.
        """
        others = [step for step in order if step not in protected]
        room = count - len(protected.intersection(order))
        while others and room > 0:
            room -= self.is_whole(others.pop())
        for step in others:
            _paths.remove(self.path(step))
