"""Giving loaded plain data the enum, dataclass and namespace types that its target has."""

from __future__ import annotations

import dataclasses
import types
import typing
from collections import deque
from collections.abc import Collection, Iterable
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from typing import Any, Protocol

from zshard.errors import UnsupportedValueError
from zshard.handlers.finish import Constant, Finish
from zshard.handlers.problems import Problems
from zshard.handlers.stored import Dict, is_dict
from zshard.spec import values
from zshard.tree import structs, trees
from zshard.tree.selection import Selection
from zshard.tree.trees import Path, name_of

_COLLECTIONS = (list, tuple, deque, set, frozenset)


class Checks(Protocol):
    """The part of a `LoadContext` that says what is wrong, and takes the report."""

    strict: bool
    selection: Selection
    problems: Problems


def is_typed(value: object) -> bool:
    """Whether it is stored as plain data of another type."""
    return isinstance(value, Enum) or structs.is_struct(value)


def has_types(value: Any) -> bool:
    if is_dict(value):
        value = [*value, *value.values()]
    if type(value) in _COLLECTIONS:
        return not trees.SCALARS.issuperset(map(type, value)) and any(map(has_types, value))
    return is_typed(value)


def names_types(hint: object) -> bool:
    """Whether an annotation mentions an enum, a dataclass or a namespace."""
    return _typed_class(hint) is not None or any(map(names_types, typing.get_args(hint)))


def _typed_class(hint: object) -> type | None:
    kind = typing.get_origin(hint) or hint
    if not isinstance(kind, type) or hasattr(kind, "load_state_dict"):
        return None
    found: type = kind
    return found if issubclass(kind, Enum) or structs.is_struct_type(found) else None


@lru_cache(maxsize=256)
def hints_of(kind: type) -> dict[str, object]:
    """The annotations of a dataclass's fields, without those that cannot be resolved."""
    with suppress(NameError, TypeError, AttributeError):
        return typing.get_type_hints(kind)
    found: dict[str, object] = {}
    for base in reversed(kind.__mro__):
        for name, hint in getattr(base, "__annotations__", {}).items():
            alone = type(
                "Field", (), {"__annotations__": {name: hint}, "__module__": base.__module__}
            )
            with suppress(NameError, TypeError, AttributeError):
                found |= typing.get_type_hints(alone)
    return found


def typical(members: Collection[object]) -> object:
    """A member to serve as an example for new ones, if all the members have the same type."""
    return next(iter(members)) if len(set(map(type, members))) == 1 else None


def stands_for(example: object, key: object, value: object) -> bool:
    """Whether the value under a new key should get the example's type.

    Under a text key it must have the example's fields, since named settings need not be alike.
    """
    if type(key) is not str:
        return True
    if not (structs.is_struct(example) and is_dict(value)):
        return False
    return structs.fields_of(example).keys() == value.keys()


def with_keys_like(target: Iterable[object], stored: Dict) -> Dict:
    """A stored dict, with its keys turned back into enums where the target's keys are enums."""
    kinds = dict.fromkeys(type(key) for key in target if isinstance(key, Enum))
    if not kinds:
        return stored
    plain = {key for key in target if not isinstance(key, Enum)}

    def typed(key: object) -> object:
        members = (_member(kind, key) for kind in kinds if key not in plain)
        return next((member for member in members if member is not None), key)

    rebuilt: Dict = trees.rebuild(stored, [(typed(key), each) for key, each in stored.items()])
    return rebuilt


def _member(kind: type[Enum], value: object) -> Enum | None:
    """The enum member that is stored as this value. The class's own look-up may give a default."""
    with suppress(UnsupportedValueError, ValueError, TypeError):
        wanted = values.encode(value)
        for member in kind.__members__.values():
            if _is_stored_as(member, wanted):
                return member
        if _is_stored_as(member := kind(value), wanted):  # a combination of flags
            return member
    return None


def _is_stored_as(member: Enum, encoded: object) -> bool:
    try:
        return bool(values.encode(member) == encoded)
    except UnsupportedValueError:
        return False


def check_fields(
    kind: type, own: Collection[str], stored: Dict, path: Path, context: Checks
) -> list[str]:
    """The stored fields that the struct lacks and may be given. Any others are reported."""
    declared, gained = structs.declared_names(kind), []
    for name in (name for name in stored if name not in own):
        if isinstance(name, str) and (declared is None or name in declared):
            gained.append(name)
        elif context.strict:
            context.problems.misfits.append(
                f"{name_of((*path, name))!r} is stored, but {kind.__name__} has no such field; "
                "pass strict=False to skip it"
            )
        else:
            context.problems.unknown.append(name_of((*path, name)))
    return gained


def retype(
    like: object,
    value: object,
    path: Path,
    context: Checks,
    hint: object = None,
    *,
    is_example: bool = False,
) -> Finish:
    """Give a loaded value the types in `like`, or else those in `hint`. Neither is changed.

    With `is_example`, `like` is not the value's own target, and only its types are used.
    """
    if not (has_types(like) or names_types(hint)):
        return Constant(value)
    retyping = _Retyping(context)
    typed = retyping.value(like, value, path, hint, is_example)

    def finish() -> object:
        for struct, fields in retyping.new_structs:  # a constructor may use the loaded tensors
            _construct(struct, fields)
        return typed

    return finish


class _Retyping:
    def __init__(self, context: Checks) -> None:
        self._context = context
        self.new_structs: list[tuple[object, dict[str, object]]] = []  # innermost first

    def value(self, like: Any, value: Any, path: Path, hint: object, is_example: bool) -> object:
        """None stays None, since an optional value may have been unset."""
        if value is None or not (has_types(like) or names_types(hint)):
            return value
        if is_typed(like):
            kind: type | None = type(like)
        else:
            hint = self._option(value, path, hint)
            kind = _typed_class(hint)
        if kind is not None and issubclass(kind, Enum):
            if (member := _member(kind, value)) is None:
                self._misfit(path, f"is stored as {value!r:.100}, which is no {kind.__name__}")
            return member
        if kind is not None:
            return self._struct(kind, like if is_typed(like) else None, value, path, is_example)
        if is_dict(value):
            return self._dict(like if is_dict(like) else {}, value, path, hint, is_example)
        if type(value) not in _COLLECTIONS:
            return value
        likes = list(like) if type(like) in _COLLECTIONS else []
        return self._collection(likes, value, path, hint, is_example)

    def _misfit(self, path: Path, reason: str) -> None:
        self._context.problems.misfits.append(f"{name_of(path)!r} {reason}")

    def _option(self, value: object, path: Path, hint: object) -> object:
        """The member of a union that a stored value fits."""
        if typing.get_origin(hint) not in (typing.Union, types.UnionType):
            return hint
        options = [option for option in typing.get_args(hint) if option is not type(None)]
        for option in options:  # one that needs no conversion comes first
            if (typing.get_origin(option) or option) is type(value):
                return option
        fitting = [option for option in options if _fits(value, option)]
        if len(kinds := [kind.__name__ for kind in map(_typed_class, fitting) if kind]) > 1:
            self._misfit(path, f"could be a {' or a '.join(kinds)}; give the target one of them")
        return next(iter(fitting or (options if len(options) == 1 else ())), None)

    def _collection(
        self, likes: list[object], value: Any, path: Path, hint: object, is_example: bool
    ) -> object:
        hints, other = typing.get_args(hint), typical(likes)
        if isinstance(value, set | frozenset):
            likes = []
        if typing.get_origin(hint) is not tuple or len(hints) != len(value) or Ellipsis in hints:
            hints = (hints[0] if hints else None,) * len(value)
        members = []
        for at, each in enumerate(value):
            like, is_new = (likes[at], is_example) if at < len(likes) else (other, True)
            members.append((at, self.value(like, each, (*path, at), hints[at], is_new)))
        return trees.rebuild(value, members)

    def _dict(self, like: Dict, value: Dict, path: Path, hint: object, is_example: bool) -> object:
        key_hint, hint = hints if len(hints := typing.get_args(hint)) == 2 else (None, None)
        other_key, other, members = typical(like), typical(like.values()), []
        for key, member in with_keys_like(like, value).items():
            below = (*path, key)
            if not is_typed(key):
                key_like = other_key if type(key) is tuple else None
                key = self.value(key_like, key, below, key_hint, True)
            own = like.get(key, other if stands_for(other, key, member) else None)
            is_new = is_example or key not in like
            members.append((key, self.value(own, member, below, hint, is_new)))
        return trees.rebuild(value, members)

    def _struct(
        self, kind: type, like: object, value: object, path: Path, is_example: bool
    ) -> object:
        if not is_dict(value):
            self._misfit(path, f"is stored as a {type(value).__name__}, not as a {kind.__name__}")
            return like
        context, is_new = self._context, like is None or is_example
        own = {} if like is None else structs.fields_of(like)
        required = _init_names(kind) if is_new else own
        absent = (name_of((*path, name)) for name in required if name not in value)
        context.problems.missing += filter(context.selection.covers, absent)
        hints = hints_of(kind)
        fields = {
            name: self.value(own.get(name), value[name], (*path, name), hints.get(name), is_example)
            for name in (*own, *check_fields(kind, own, value, path, context))
            if name in value
        }
        if not is_new:
            return structs.with_fields(like, fields)
        made: object = structs.set_fields(structs.blank(kind), fields)
        self.new_structs.append((made, fields))
        return made


def _fits(value: object, option: object) -> bool:
    if (kind := _typed_class(option)) is None:
        return isinstance(origin := typing.get_origin(option), type) and isinstance(value, origin)
    if issubclass(kind, Enum):
        return _member(kind, value) is not None
    return is_dict(value) and set(structs.declared_names(kind) or value) == set(value)


def _init_names(kind: type) -> list[str]:
    if not dataclasses.is_dataclass(kind):
        return []
    return [field.name for field in dataclasses.fields(kind) if field.init]


def _construct(struct: object, fields: dict[str, object]) -> None:
    """Run the constructor for its defaults and derived attributes, then set the fields again."""
    arguments = {name: fields[name] for name in _init_names(type(struct)) if name in fields}
    with suppress(TypeError, ValueError):  # it takes other arguments than its fields
        type(struct).__init__(struct, **arguments)
    structs.set_fields(struct, fields)
