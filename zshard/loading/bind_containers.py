"""Binding dicts, lists and tuples: whose members the result has, the target's or the stored."""

from __future__ import annotations

from typing import Any

from zshard.handlers import leaves
from zshard.loading.binding import ABSENT, Binder, Finish, constant, lookup
from zshard.spec import values
from zshard.tree import trees
from zshard.tree.trees import Group, Path, name_of


def bind_container(binder: Binder, target: Any, stored: Any, path: Path, loose: bool) -> Finish:
    is_dict, stored_is_dict = type(target) in trees.DICTS, type(stored) in trees.DICTS
    has_targets = trees.holds(target, leaves.is_filled_in_place)
    says_what_is_wanted = (is_dict or has_targets) if not path else is_dict and has_targets
    # select= leaves a Group of a container's members, and a list saved so is a dict by position.
    in_part = type(stored) is Group or (has_targets and stored_is_dict and not is_dict)
    if (says_what_is_wanted and not loose) or in_part:
        return _key_by_key(binder, target, stored, path, add_stored=not has_targets and bool(path))
    if binder.text_keys and is_dict and stored_is_dict:
        return _as_stored(binder, target, _with_keys_like(target, stored), path, loose)
    if has_targets:
        return _as_stored(binder, target, stored, path, loose)
    values.encode(target, path)  # an unknown object may hold tensors that would go unloaded
    return constant(binder.fresh(stored, path))


def _members(container: Any) -> dict[Any, Any]:
    return dict(container.items() if type(container) in trees.DICTS else enumerate(container))


def _key_by_key(binder: Binder, target: Any, stored: Any, path: Path, add_stored: bool) -> Finish:
    if type(stored) not in trees.DICTS | trees.SEQUENCES:
        binder.misfit(path, stored, "a dict or list")
        return constant(target)
    wanted = _members(target)
    spellings = {str(key).partition("/")[0] for key in wanted}
    spare = [key for key in _members(stored) if str(key).partition("/")[0] not in spellings]
    if add_stored and type(target) in trees.DICTS:
        wanted |= dict.fromkeys(spare)
    elif binder.inside_object:
        binder.problems.unread += [name_of((*path, key)) for key in spare]
    bound = {
        key: binder.bind(member, lookup(stored, key), trees.descend(path, key))
        for key, member in wanted.items()
    }
    return lambda: _updated(target, target, bound)


def _as_stored(binder: Binder, target: Any, stored: Any, path: Path, loose: bool) -> Finish:
    offered, is_dict = _members(target), type(target) in trees.DICTS
    same_kind = type(stored) in (trees.DICTS if is_dict else trees.SEQUENCES)
    members = _members(stored) if same_kind else {}
    kept = [key for key in offered if key not in members and trees.holds(offered[key], _is_needed)]
    if not same_kind and not kept:
        return constant(binder.fresh(stored, path))
    if not same_kind:
        binder.misfit(path, stored, f"a {type(target).__name__}")
        return constant(target)
    bound = {}
    for key, member in (members | dict.fromkeys(kept, ABSENT)).items():
        old, below = offered.get(key), trees.descend(path, key)
        bound[key] = binder.bind(old, member, below, loose=loose or leaves.is_tensor(old))
    return lambda: _updated(target, stored, bound)


def _is_needed(value: Any) -> bool:
    """Whether leaving this out of the result would leave something unloaded behind our back."""
    if leaves.is_tensor(value):
        return leaves.is_parameter(value) or leaves.is_sharded(value)
    return leaves.is_filled_in_place(value)


def _with_keys_like(target: Any, stored: Any) -> Any:
    """Undo what DCP does to a dict: it makes keys strings, and drops its type and empty dicts.

    MultiStepLR, for one, would never again reach a milestone of "30".
    """
    keys = {str(key): key for key in target}
    if target and all(type(key) is int for key in target):
        keys |= {key: int(key) for key in stored if str(key).removeprefix("-").isdecimal()}
    members = {keys.get(key, key): member for key, member in stored.items()}
    empty = {k: m for k, m in target.items() if type(m) in trees.DICTS and not m}
    return trees.rebuild(target, (empty | members).items())


def _updated(target: Any, like: Any, bound: dict[Any, Finish]) -> Any:
    """The target with new members, changed in place if it can be."""
    items = [(key, finish()) for key, finish in bound.items()]
    if type(target) in trees.DICTS:
        target.clear()
        for key, member in items:
            target[key] = member
    elif type(target) is type(like) is list:
        target[:] = [member for _, member in items]
    else:
        return trees.rebuild(like, items)
    return target
