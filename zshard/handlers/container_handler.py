"""Dicts, lists and tuples. A load keeps either the target's keys or the stored ones."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from enum import Enum
from string import digits

from zshard.handlers import retyping, table
from zshard.handlers.base import Handler
from zshard.handlers.context import LoadContext, SaveContext
from zshard.handlers.finish import Constant, Finish
from zshard.handlers.stored import ABSENT, Dict, is_dict, is_sequence, lookup, unclaimed
from zshard.handlers.value_handler import replace
from zshard.spec.values import require_plain_keys, without_enum
from zshard.tree import structs, trees
from zshard.tree.trees import Group, Path, name_of

Container = Dict | Sequence[object]


class ContainerHandler(Handler[Container]):
    def accepts(self, value: object) -> bool:
        return type(value) in trees.CONTAINERS  # a subclass may have state besides its members

    def expand(self, value: Container, path: Path, context: SaveContext) -> object:
        if is_dict(value) and any(isinstance(key, Enum) for key in value):
            if not context.may_select(path):
                return value
            require_plain_keys(value, path)
            value = trees.rebuild(value, [(without_enum(k), member) for k, member in value.items()])
        if trees.is_flat_dict(value):
            return dict(value)
        if (members := trees.children(value)) is None:
            return value
        expanded = [(key, context.expand(m, trees.descend(path, key))) for key, m in members]
        return trees.rebuild(value, expanded)

    def bind(
        self, target: Container, stored: object, path: Path, context: LoadContext, loose: bool
    ) -> Finish:
        if is_dict(target) and is_dict(stored):
            stored = retyping.with_keys_like(target, stored)
        has_targets = trees.holds(target, table.is_loaded_in_place)
        if has_targets and _is_keyed_by_rank(target, stored, context):
            says_what_is_wanted = False
        elif path:
            says_what_is_wanted = (
                is_dict(target) and has_targets and trees.holds(target, _is_target)
            )
        else:
            says_what_is_wanted = is_dict(target) or has_targets
        # select= turns a container that it has pruned into a Group. If that was a list and it
        # was saved, it comes back as a dict by position.
        pruned = type(stored) is Group or (has_targets and is_dict(stored) and not is_dict(target))
        if (says_what_is_wanted and not loose) or pruned:
            add_stored = bool(path) and not trees.holds(target, _is_target)
            return _with_target_keys(target, stored, path, context, add_stored)
        if context.text_keys and is_dict(target) and is_dict(stored):
            return _with_stored_keys(target, _with_keys_like(target, stored), path, context, loose)
        if has_targets:
            return _with_stored_keys(target, stored, path, context, loose)
        return replace(target, stored, path, context)

    def loads_in_place(self, value: Container) -> bool:
        return False  # callers look at its members instead

    def has_members(self, value: Container) -> bool:
        return bool(trees.children(value))


def _is_target(leaf: object) -> bool:
    """Whether a leaf is filled in place, and so narrows a load to the keys of its dict.

    A struct of plain values counts as data, and does not.
    """
    if not structs.is_struct(leaf):
        return table.is_loaded_in_place(leaf)
    inside = (each for _, each in structs.leaves_inside(leaf) if not structs.is_struct(each))
    return any(map(table.is_loaded_in_place, inside))


def _is_keyed_by_rank(target: Container, stored: object, context: LoadContext) -> bool:
    """Whether an object's dict differs from the stored one only in a rank's key, such as `dp_3`.

    This applies at another world size. A save merges the ranks' dicts if they hold tensors, so only
    the keys show that each rank had its own.
    """
    is_resized = context.saved_rank is None and context.saved_world_size > 1
    if not (is_resized and context.inside_object and is_dict(target) and is_dict(stored)):
        return False
    ours, theirs = set(map(str, target)), set(map(str, stored))
    stems = {key.rstrip(digits) for key in ours ^ theirs}
    own, saved = (Counter(key.rstrip(digits) for key in keys) for keys in (ours, theirs))
    return bool(stems) and all(
        own[stem] == 1 and 1 <= saved[stem] <= context.saved_world_size for stem in stems
    )


def _members(container: Container) -> Dict:
    return dict(container.items() if isinstance(container, dict) else enumerate(container))


def _with_target_keys(
    target: Container, stored: object, path: Path, context: LoadContext, add_stored: bool
) -> Finish:
    """Bind each of the target's members. With `add_stored`, a dict gains the other stored keys."""
    if not (is_dict(stored) or is_sequence(stored)):
        context.misfit(path, stored, "a dict or list")
        return Constant(target)
    wanted = _members(target)
    spare = unclaimed(_members(stored), wanted)
    if add_stored and is_dict(target):
        wanted |= dict.fromkeys(spare)
    elif context.inside_object:
        context.problems.unread += [name_of((*path, key)) for key in spare]
    bound = {
        key: context.bind(member, lookup(stored, key), trees.descend(path, without_enum(key)))
        for key, member in wanted.items()
    }
    return lambda: _updated(target, target, bound)


def _with_stored_keys(
    target: Container, stored: object, path: Path, context: LoadContext, loose: bool
) -> Finish:
    """Bind each stored member, to the target's member of that key if there is one."""
    offered, members = _members(target), None
    if (is_dict(stored) or is_sequence(stored)) and is_dict(stored) == is_dict(target):
        members = _members(stored)
    required = [
        key
        for key, member in offered.items()
        if key not in (members or ()) and trees.holds(member, table.is_required)
    ]
    if members is None and not required:
        return Constant(context.fresh(stored, path))
    if members is None:
        context.misfit(path, stored, f"a {type(target).__name__}")
        return Constant(target)
    bound: dict[object, Finish] = {}
    typical = retyping.typical(offered.values())
    for key, member in (members | dict.fromkeys(required, ABSENT)).items():
        old, below = offered.get(key), trees.descend(path, without_enum(key))
        is_new = key not in offered and retyping.is_typed(typical)
        if is_new and retyping.stands_for(typical, key, member):
            loaded = context.fresh(member, below)
            bound[key] = retyping.retype(typical, loaded, below, context, is_example=True)
        else:
            bound[key] = context.bind(old, member, below, loose=loose or table.is_tensor(old))
    return lambda: _updated(target, stored, bound)


def _with_keys_like(target: Dict, stored: Dict) -> object:
    """Undo what DCP does to a dict: it makes keys strings, and drops its type and empty dicts.

    Without this, MultiStepLR would get a milestone of "30", which no step is equal to.
    """
    keys: Dict = {str(key): key for key in target}
    if target and all(type(key) is int for key in target):
        keys |= {key: int(str(key)) for key in stored if str(key).removeprefix("-").isdecimal()}
    members = {keys.get(key, key): member for key, member in stored.items()}
    empty: Dict = {key: member for key, member in target.items() if is_dict(member) and not member}
    return trees.rebuild(target, (empty | members).items())


def _updated(target: Container, like: object, bound: dict[object, Finish]) -> object:
    """The target with new members, changed in place if it can be."""
    items = [(key, finish()) for key, finish in bound.items()]
    if isinstance(target, dict):
        target.clear()
        for key, member in items:
            target[key] = member
    elif isinstance(target, list) and type(like) is list:
        target[:] = [member for _, member in items]
    else:
        return trees.rebuild(like, items)
    return target


table.register(ContainerHandler(), *trees.CONTAINERS)
