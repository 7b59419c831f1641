"""A process group's ranks, and its key-value store."""

from __future__ import annotations

import torch.distributed as dist

from zshard.errors import MismatchError, UnsupportedValueError
from zshard.handlers.torch import compat


def is_initialized() -> bool:
    return dist.is_available() and dist.is_initialized()


def global_rank() -> int:
    return dist.get_rank()


def members(group: object) -> list[int]:
    """The global ranks of a group, in its own order."""
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise MismatchError(f"rank {dist.get_rank()} is not in group=; only its members may call")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise UnsupportedValueError(f"group= takes a ProcessGroup, not a {type(group).__name__}")
    return dist.get_process_group_ranks(group or dist.group.WORLD)


def key_value_store(prefix: str) -> compat.Store:
    """The store that the ranks met through. It works whatever the backend, and runs on no GPU."""
    store: compat.Store = dist.PrefixStore(prefix, compat.default_store())  # type: ignore[attr-defined]
    try:
        store.check(["epoch"])
    except RuntimeError as error:
        if "pure virtual" not in str(error):
            raise
        raise UnsupportedValueError(
            "the ranks meet through the process group's key-value store, and this group has "
            "none, as with the MPI backend. Give init_process_group the 'gloo' or 'nccl' backend, "
            "with MPI's rank and size; or, to load, or to save a state that one process holds "
            "whole, pass collective=False"
        ) from None
    return store
