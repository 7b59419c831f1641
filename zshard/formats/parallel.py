"""Reading many small files at once, which matters on an object store."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from zshard.engine.scheduler import Advance, Work, run

T = TypeVar("T")
R = TypeVar("R")


def on_threads(function: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    def one(item: T, advance: Advance) -> R:
        return function(item)

    work = [Work(partial(one, item), 0) for item in items]
    return run("open", work, threads=min(len(work), threads))
