"""How the other ranks wait for a background save that only the first rank knows of.

A barrier would hang whenever one rank fails, or tests a model alone, so they watch a key instead.
"""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from zshard.coordination.key_value_store import KeyValueStore
from zshard.errors import RankTimeoutError
from zshard.handlers.process_group import process_place, store_of
from zshard.saving.report import SaveReport

_KEY, _IDLE = "saving", "no"
_PATIENCE_SECONDS = 1800  # as long as a barrier in Lightning waits


def announce(save: Future[SaveReport]) -> None:
    """Say that a save is in flight. Call it before the barrier that follows Lightning's saves."""
    if _is_first_rank():
        token = secrets.token_hex(8)
        _with_store(lambda store: store.set(_KEY, token.encode()))
        save.add_done_callback(lambda _: _with_store(lambda s: s.compare_set(_KEY, token, _IDLE)))


def wait() -> None:
    """Wait until no save is in flight. The first rank calls it too, once its save has ended."""
    if _is_first_rank():  # the key may be left from before a restart
        _with_store(lambda store: store.set(_KEY, _IDLE.encode()))
    else:
        _with_store(_watch)


def _watch(store: KeyValueStore) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while store.check([_KEY]) and store.get(_KEY).decode() != _IDLE:
        if time.monotonic() > deadline:
            raise RankTimeoutError(
                f"the first rank's background save has not ended after {_PATIENCE_SECONDS} s"
            )
        time.sleep(0.1)


def _is_first_rank() -> bool:
    return process_place(None)[1] == 0


def _with_store(use: Callable[[KeyValueStore], object]) -> None:
    """Losing the store is no error: the first rank may host it, and exit once it has saved."""
    members, _ = process_place(None)
    if len(members) > 1:
        try:
            store = store_of(tuple(members), "zshard/lightning")
        except RankTimeoutError:
            return
        with suppress(RuntimeError):
            use(store)
