"""What may stand at the top of a state."""

from collections.abc import Mapping
from typing import Any

from zshard.errors import UnsupportedValueError
from zshard.handlers import leaves
from zshard.tree import trees


def as_state(state: Any) -> Any:
    if leaves.is_tensor(state) or not (
        isinstance(state, Mapping)
        or type(state) in trees.SEQUENCES
        or leaves.is_filled_in_place(state)
    ):
        raise UnsupportedValueError(
            f"a state is a dict, a list or a module, not a {type(state).__name__}; "
            "give it a name, as in {'weights': ...}"
        )
    custom = isinstance(state, Mapping) and type(state) not in trees.DICTS
    return dict(state) if custom and not leaves.is_stateful(state) else state
