"""Finding a target's counterpart in a stored tree."""

from collections.abc import Iterable, Sequence
from functools import reduce
from typing import TypeGuard

from zshard.tree import trees

ABSENT = object()  # nothing is stored under this name

Dict = dict[object, object]


def is_dict(node: object) -> TypeGuard[Dict]:
    return type(node) in trees.DICTS


def is_sequence(node: object) -> TypeGuard[Sequence[object]]:
    return type(node) in trees.SEQUENCES


def lookup(stored: object, key: object) -> object:
    """A stored container's member. Other formats spell keys as strings, and `/` as nesting."""
    if not is_dict(stored):
        if is_sequence(stored) and isinstance(key, int) and 0 <= key < len(stored):
            return stored[key]
        return ABSENT
    for spelling in (key, str(key)):
        if spelling in stored:
            return stored[spelling]
    if not isinstance(key, str | int):
        return next((member for other, member in stored.items() if str(other) == str(key)), ABSENT)
    first, slash, rest = str(key).partition("/")
    return lookup(lookup(stored, first), rest) if slash else ABSENT


def stored_at(stored: object, path: trees.Path) -> object:
    """`lookup`, for each key of a path in turn."""
    return reduce(lookup, path, stored)


def unclaimed(stored_keys: Iterable[object], target_keys: Iterable[object]) -> list[object]:
    """The stored keys that `lookup` would not reach from any of the target's."""
    claimed = {str(key).partition("/")[0] for key in target_keys}
    return [key for key in stored_keys if str(key).partition("/")[0] not in claimed]
