"""What may stand at the top of a state."""

from collections.abc import Mapping

from zshard.errors import UnsupportedValueError
from zshard.handlers import table
from zshard.handlers.stored import is_dict, is_sequence
from zshard.tree.structs import is_struct


def as_state(state: object) -> object:
    """The state itself, or a dict in place of a mapping that no handler knows."""
    if is_dict(state) or is_sequence(state):
        return state
    if not (table.is_tensor(state) or table.handler_for(state).is_composite):
        if table.is_loaded_in_place(state) or is_struct(state):
            return state
        if isinstance(state, Mapping):
            return dict(state)
    raise UnsupportedValueError(
        f"a state is a dict, a list or a module, not a {type(state).__name__}; "
        "give it a name, as in {'weights': ...}"
    )
