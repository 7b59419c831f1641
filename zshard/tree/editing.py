"""Adding, replacing and dropping a tree's members by name."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping

from zshard.errors import MismatchError, UnknownNameError, listing, nearest
from zshard.tree import trees
from zshard.tree.trees import Group, Path, Tree, name_of

DROPPED = object()


def paths_of(tree: Tree, changes: Mapping[str, object]) -> dict[Path, object]:
    """Where each name is, or would go. A new name joins the deepest group that it starts with."""
    leaves = [path for path, _ in trees.leaves(tree) if path]
    groups = {name_of(path[:end]): path[:end] for path in leaves for end in range(1, len(path))}
    known = groups | dict(zip(trees.unique_names(leaves), leaves, strict=True))
    found = {}
    for name, change in changes.items():
        if name not in known and change is DROPPED:
            raise UnknownNameError(f"there is no {name!r} to drop{nearest(name, known)}")
        found[known[name] if name in known else _new_path(tree, known, name)] = change
    for path in found:
        if outer := [path[:end] for end in range(1, len(path)) if path[:end] in found]:
            raise MismatchError(
                f"{listing([name_of(outer[0]), name_of(path)])} would both change, and the first "
                "holds the second; change them in two calls"
            )
    return found


def _new_path(tree: Tree, known: Mapping[str, Path], name: str) -> Path:
    levels = name.split("/")
    for end in range(len(levels) - 1, 0, -1):
        if (group := known.get("/".join(levels[:end]))) is not None:
            if (members := trees.children(trees.at(tree, group))) is None:
                raise MismatchError(
                    f"{name!r} would lie inside {name_of(group)!r}, which is one tensor or value, "
                    "or has one for each rank; replace all of that"
                )
            return (*group, _key_among(members, levels[end]), *levels[end + 1 :])
    return (_key_among(trees.children(tree) or (), levels[0]), *levels[1:])


def _key_among(members: Iterable[tuple[Hashable, Tree]], level: str) -> Hashable:
    """The key for a new level: an int if it is a number and the group has int keys.

    An optimizer would ignore the state of parameter 3 if its key were the string "3".
    """
    if level.isdecimal() and str(int(level)) == level:
        return int(level) if any(isinstance(key, int) for key, _ in members) else level
    return level


def edited(tree: Tree, changes: Mapping[Path, object], *, may_shorten: bool = True) -> Tree:
    """A copy with the changes, which shares all else. A group that loses all its members goes too.

    A list with a gap becomes a dict by position. Without `may_shorten`, so does a list that loses
    only its last members.
    """
    result = _edited(tree, changes, may_shorten) if changes else tree
    return Group() if result is DROPPED else result


def _edited(node: Tree, changes: Mapping[Path, object], may_shorten: bool) -> Tree:
    if () in changes:
        return changes[()]
    below: dict[Hashable, dict[Path, object]] = {}
    for path, change in changes.items():
        below.setdefault(path[0], {})[path[1:]] = change
    before = dict(trees.children(node) or ())
    after = before | {k: _edited(before.get(k), own, may_shorten) for k, own in below.items()}
    kept = {key: member for key, member in after.items() if member is not DROPPED}
    if not kept:
        return DROPPED
    length = len(kept if may_shorten else after)
    is_whole_list = type(node) in trees.SEQUENCES and list(kept) == list(range(length))
    if is_whole_list or type(node) in trees.DICTS:
        return trees.rebuild(node, kept.items())
    # A list with a gap becomes a dict by position, so that the names of its other members stay.
    return Group((trees.plain_key(key), member) for key, member in kept.items())
