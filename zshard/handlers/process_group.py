"""This process's place among the ranks, found without importing torch."""

import hashlib
from typing import cast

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
