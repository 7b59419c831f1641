"""Epochs: the stretches of a job in which the ranks are known to be in step.

One key in the store holds the current epoch's random token. Any failure replaces it, and a job
that restarts replaces it too, so nothing that was said before can be taken for a reply.
"""

from __future__ import annotations

import secrets
from typing import NamedTuple

from zshard.coordination.key_value_store import KeyValueStore

_KEY = "epoch"


class Turn(NamedTuple):
    """One save's place: its epoch, and how many saves of that epoch came before it."""

    epoch: str
    number: int


def current_epoch(store: KeyValueStore) -> str:
    return store.compare_set(_KEY, "", secrets.token_hex(16)).decode()


def end_epoch(store: KeyValueStore, epoch: str) -> None:
    """Does nothing if another rank has ended it already."""
    store.compare_set(_KEY, epoch, secrets.token_hex(16))
