"""This process's place among the ranks, found without importing torch."""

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
