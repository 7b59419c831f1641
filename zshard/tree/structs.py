"""Structs: dataclasses and namespaces, whose fields are stored as a dict."""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import lru_cache
from types import SimpleNamespace
from typing import TypeVar

from zshard.tree import trees
from zshard.tree.trees import Path

_Struct = TypeVar("_Struct")


@lru_cache(maxsize=1024)
def is_struct_type(kind: type) -> bool:
    """Whether it is a dataclass or a namespace. zshard's own dataclasses are markers, not data."""
    if issubclass(kind, (Enum, Mapping, list, tuple, set)):  # these hold more than their fields
        return False
    if dataclasses.is_dataclass(kind):
        return not kind.__module__.startswith("zshard.")
    namespace = getattr(sys.modules.get("argparse"), "Namespace", SimpleNamespace)
    return issubclass(kind, (namespace, SimpleNamespace))


def is_struct(value: object) -> bool:
    """False for an object with a state dict, which is saved through that and not by its fields."""
    kind: type = type(value)
    return is_struct_type(kind) and not is_stateful(value)


def is_stateful(value: object) -> bool:
    return (
        not isinstance(value, type)
        and callable(getattr(value, "state_dict", None))
        and callable(getattr(value, "load_state_dict", None))
    )


def is_frozen(struct: object) -> bool:
    return bool(getattr(getattr(type(struct), "__dataclass_params__", None), "frozen", False))


def declared_names(kind: type) -> list[str] | None:
    """The fields of a dataclass. None for a namespace, which may have any."""
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return None


def fields_of(struct: object) -> dict[str, object]:
    """A struct's fields by name. One with `init=False` may be unset, and is then left out."""
    if (names := declared_names(type(struct))) is None:
        return dict(vars(struct))
    return {name: getattr(struct, name) for name in names if hasattr(struct, name)}


def leaves_inside(struct: object, path: Path = ()) -> Iterator[tuple[Path, object]]:
    """The leaves of its fields, and of any struct among those. Each struct is entered once."""
    waiting, seen = [(path, struct)], {id(struct)}
    for above, outer in waiting:  # the list grows as it is walked
        for below, leaf in trees.leaves(fields_of(outer), above):
            yield below, leaf
            if is_struct(leaf) and id(leaf) not in seen:
                seen.add(id(leaf))
                waiting.append((below, leaf))


def contains_itself(struct: object) -> bool:
    return any(leaf is struct for _, leaf in leaves_inside(struct))


def blank(kind: type[_Struct]) -> _Struct:
    """An instance whose constructor has not run."""
    return kind.__new__(kind)


def other_attributes(struct: object) -> dict[str, object]:
    """A dataclass's attributes that are not fields, and so are not stored."""
    if (names := declared_names(type(struct))) is None:
        return {}
    return {k: value for k, value in getattr(struct, "__dict__", {}).items() if k not in names}


def with_fields(struct: _Struct, fields: Mapping[str, object]) -> _Struct:
    """A copy with these fields set. `dataclasses.replace` would run `__post_init__` again."""
    return set_fields(copy.copy(struct), fields)


def set_fields(struct: _Struct, fields: Mapping[str, object]) -> _Struct:
    assign = object.__setattr__ if is_frozen(struct) else setattr
    for name, value in fields.items():
        assign(struct, name, value)
    return struct
