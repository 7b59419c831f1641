"""State trees: nested built-in containers, and the names of their leaves."""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeAlias, TypeGuard

from zshard.errors import MismatchError, UnsupportedValueError

Path = tuple[Hashable, ...]
Tree: TypeAlias = Any  # nested containers, with leaves of any type
NESTING = 64  # the deepest that a state may be
SUBCLASS = "__subclass__"  # the key of a tensor subclass's description, beside its inner tensors


class Group(dict[Any, Tree]):
    """A dict whose members are always saved and loaded one by one, even if none is a tensor.

    Modules, optimizers and containers that `select` has pruned are groups.
    """


class Indivisible(ABC):
    """A leaf that has names inside it, but can only be selected whole."""

    @abstractmethod
    def outline(self) -> Tree:
        """A tree with those names."""


class Index(int):
    """A key that is a position in a list."""

    sequence: type = list


class TupleIndex(Index):
    sequence = tuple


DICTS = frozenset({dict, Group, OrderedDict, Counter, defaultdict})
SEQUENCES = frozenset({list, tuple, deque})
CONTAINERS = DICTS | SEQUENCES
SCALARS = frozenset({int, float, str, bool, bytes, type(None)})


def children(node: Tree) -> Iterable[tuple[Hashable, Tree]] | None:
    """A container's keys and members, or None for a leaf. A sequence of scalars is one leaf."""
    if type(node) in DICTS:
        items: Iterable[tuple[Hashable, Tree]] = node.items()
        return items
    if type(node) in SEQUENCES and not SCALARS.issuperset(map(type, node)):
        key = TupleIndex if type(node) is tuple else Index
        return [(key(index), member) for index, member in enumerate(node)]
    return None


def is_subclass(node: Tree) -> bool:
    """Whether it is the dict that a tensor subclass is stored as."""
    return type(node) in DICTS and SUBCLASS in node


def is_flat_dict(node: Tree) -> TypeGuard[dict[object, object]]:
    """Whether it is a dict of only scalars and tuples of scalars, like an optimizer's settings."""
    return type(node) is dict and all(
        type(member) in SCALARS or (type(member) is tuple and children(member) is None)
        for member in node.values()
    )


def rebuild(like: Tree, items: Iterable[tuple[Hashable, Tree]]) -> Tree:
    """A new container of the same type as `like`."""
    if type(like) in (dict, Group):
        return type(like)(items)
    if type(like) in DICTS:
        new = copy.copy(like)  # keeps a default factory, and a state dict's _metadata
        new.clear()
        for key, member in items:
            new[key] = member
        return new
    members = [member for _, member in items]
    return deque(members, like.maxlen) if type(like) is deque else type(like)(members)


def name_of(path: Path) -> str:
    return "/".join(map(str, path))


def require_room_below(path: Path) -> None:
    if len(path) >= NESTING:
        raise UnsupportedValueError(
            f"{name_of(path[:4])!r} is nested over {NESTING} levels deep, or contains itself"
        )


def descend(path: Path, key: Hashable) -> Path:
    require_room_below(path)
    return (*path, key)


def leaves(node: Tree, path: Path = ()) -> Iterator[tuple[Path, Tree]]:
    """Every leaf in order, with its path. An empty container is a leaf."""
    members = children(node)
    if not members:
        yield path, node
        return
    require_room_below(path)
    for key, member in members:
        if type(member) in CONTAINERS:
            yield from leaves(member, (*path, key))
        else:
            yield (*path, key), member


def leaves_and_subclasses(node: Tree, path: Path = ()) -> Iterator[tuple[Path, Tree]]:
    """As `leaves`, but a stored tensor subclass is one leaf."""
    if is_subclass(node) or not (members := children(node)):
        yield path, node
        return
    for key, member in members:
        yield from leaves_and_subclasses(member, descend(path, key))


def map_leaves(
    function: Callable[[Path, Tree], Tree], tree: Tree, *, keep_groups: bool = False
) -> Tree:
    """Copy a tree with each leaf replaced. Groups become plain dicts, unless they are kept."""

    def mapped(node: Tree, path: Path) -> Tree:
        members = children(node)
        if members is None:
            return function(path, node)
        if members:
            require_room_below(path)
        items = [
            (key, mapped(m, (*path, key)) if type(m) in CONTAINERS else function((*path, key), m))
            for key, m in members
        ]
        return rebuild({} if type(node) is Group and not keep_groups else node, items)

    return mapped(tree, ())


def holds(node: Tree, wanted: Callable[[Tree], bool]) -> bool:
    return any(wanted(leaf) for _, leaf in leaves(node))


def at(node: Tree, path: Path) -> Tree:
    for key in path:
        node = node[key]
    return node


def nest(entries: Iterable[tuple[Path, Tree]]) -> Tree:
    """Build a tree from paths. A level whose keys are all positions becomes a list or tuple."""
    root = Group()
    for path, leaf in entries:
        level: Tree = root
        for depth, key in enumerate(path, 1):
            if key in level and (depth == len(path) or type(level[key]) is not Group):
                raise MismatchError(f"two entries would both be named {name_of(path[:depth])!r}")
            level = level.setdefault(key, leaf if depth == len(path) else Group())

    def settle(level: Tree) -> Tree:
        if type(level) is not Group:
            return level
        if level and all(isinstance(key, Index) and key < len(level) for key in level):
            return next(iter(level)).sequence(settle(level[key]) for key in sorted(level))
        return {plain_key(key): settle(member) for key, member in level.items()}

    return settle(root)


def with_indices(path: Iterable[Hashable]) -> Path:
    """A path from DCP, in which every int is a position in a list."""
    return tuple(Index(key) if type(key) is int else key for key in path)


def plain_key(key: Hashable) -> Hashable:
    return int(key) if isinstance(key, Index) else key


def unique_names(paths: Iterable[Path]) -> list[str]:
    """Name each path. Keys such as 7 and "7" spell the same name: later ones get ~2, ~3."""
    names = [name_of(path) for path in paths]
    taken, seen = set(names), set()
    for index, name in enumerate(names):
        if name in seen:
            count = 2
            while f"{name}~{count}" in taken:
                count += 1
            names[index] = f"{name}~{count}"
            taken.add(names[index])
        seen.add(name)
    return names
