"""This process's place among the ranks, found without importing torch."""

import hashlib
import itertools
from contextlib import suppress
from typing import cast
from weakref import WeakKeyDictionary

from zshard.coordination.key_value_store import KeyValueStore, in_contact
from zshard.errors import UnsupportedValueError
from zshard.handlers import optional


def process_place(group: object) -> tuple[list[int], int]:
    """The global ranks of a group, and this process's rank in it."""
    if optional.is_imported():
        from zshard.handlers.torch import groups

        if groups.is_initialized():
            members = groups.members(group)
            return members, members.index(groups.global_rank())
    if group is not None:
        raise UnsupportedValueError("group= needs torch.distributed to be initialised")
    return [0], 0


def store_of(members: tuple[int, ...], prefix: str) -> KeyValueStore:
    """Keys that only these ranks use, in the store that all ranks met through."""
    from zshard.handlers.torch import groups

    digest = hashlib.sha256(repr(members).encode()).hexdigest()[:16]
    with in_contact():
        # torch's annotations promise less than its stores do.
        return cast(KeyValueStore, groups.key_value_store(f"{prefix}/{digest}"))


def connection_to(members: tuple[int, ...], prefix: str) -> KeyValueStore:
    """Like `store_of`, but on its own connection, which another thread's wait cannot block."""
    store = store_of(members, prefix)
    with suppress(AttributeError, RuntimeError):  # older versions of torch, and custom stores
        return cast(KeyValueStore, store.clone())  # type: ignore[attr-defined]
    return store


class World:
    """Stands for the default process group, from its start until it is destroyed."""

    def __init__(self) -> None:
        # For numbering the objects that all ranks make in the same order.
        self.serials = itertools.count()

    def is_current(self) -> bool:
        return current_world() is self


_worlds: WeakKeyDictionary[object, World] = WeakKeyDictionary()  # by the group's store


def current_world() -> World | None:
    if optional.is_imported():
        from zshard.handlers.torch import compat, groups

        with suppress(KeyError, ValueError):  # another thread is destroying it
            if groups.is_initialized():
                store = compat.default_store()
                return _worlds.get(store) or _worlds.setdefault(store, World())
    return None
