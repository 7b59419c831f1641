"""The layouts in which zshard, DCP and torch.save store an optimizer, read as one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from itertools import accumulate
from typing import NamedTuple

from zshard.handlers.stored import ABSENT, Dict, is_dict, is_sequence, lookup
from zshard.handlers.torch import compat
from zshard.handlers.torch.optimizer_adapter import GROUP_INDEX, SECTIONS
from zshard.handlers.torch.optimizers import EMPTY_GROUPS, Member
from zshard.tree import trees
from zshard.tree.trees import Group


class StoredOptimizer(NamedTuple):
    states: object  # by parameter name
    settings: object  # by parameter name
    empty_groups: dict[int, object]  # the settings of each, by its index in the save
    extras: object  # by the optimizer's index in a Merged
    param_names: dict[int, object]  # stored names that replace a group's own, by its index here


class NotByParameter(NamedTuple):
    """Why a stored state dict cannot be taken parameter by parameter."""

    reason: str


class _Entry(NamedTuple):
    """A parameter in a stored list of groups."""

    key: Hashable  # of its state
    name: str | None  # from param_names
    group_index: int


def by_parameter(
    stored: Dict, members: list[Member], adapts: bool, section: Callable[[str], object]
) -> StoredOptimizer | NotByParameter:
    """A stored optimizer by parameter name, whichever layout it has.

    `section` gives this rank's value for a stored key. `adapts` says that the optimizer has its own
    loader, which may be able to take a state that does not match.
    """
    if not any(key in stored for key in (*SECTIONS, EMPTY_GROUPS, "extra")):
        is_flat = any(str(key).partition(".")[0] in SECTIONS for key in stored)
        if adapts and stored and not is_flat:
            return NotByParameter("has neither 'state' nor 'param_groups'")
        return _from_flattened(stored, members)
    states, groups = section("state"), section("param_groups")
    if is_dict(groups) and groups and all(type(key) is int for key in groups):  # pruned by select=
        groups = [groups.get(index) for index in range(max(map(int, map(str, groups))) + 1)]
    if is_sequence(groups):
        return _from_list(stored, states, list(groups), members, adapts)
    if groups is ABSENT and is_dict(states) and _are_numbers(states, members):
        return NotByParameter(_NO_MEMBERS)
    empty = section(EMPTY_GROUPS)
    by_index = {int(str(key)): each for key, each in empty.items()} if is_dict(empty) else {}
    return StoredOptimizer(states, groups, by_index, section("extra"), {})


def find(stored: object, member: Member) -> object:
    """What is stored under any of a parameter's names, or ABSENT."""
    found = (lookup(stored, name) for name in member.parameter.names)
    return next((value for value in found if value is not ABSENT), ABSENT)


_NO_MEMBERS = "lacks the 'params' that say whose state is whose; select all its 'param_groups'"


def _are_numbers(keys: Iterable[object], members: list[Member]) -> bool:
    names = {name for member in members for name in member.parameter.names}
    return any(str(key).isdecimal() and key not in names for key in keys)


def _from_flattened(stored: Dict, members: list[Member]) -> StoredOptimizer:
    """DCP's flatten_optimizer_state_dict: "state.<parameter>.<field>", with dots in both."""
    names = {name for member in members for name in member.parameter.names}
    # New dicts take the stored one's type, since a Group says that select= has pruned it.
    new_dict = type(stored)
    sections: dict[str, trees.Tree] = {section: new_dict() for section in SECTIONS}
    for key, value in stored.items():
        section, *levels = str(key).split(".")
        prefixes = accumulate(levels[:-1], "{}.{}".format)
        depth = next((n for n, prefix in enumerate(prefixes, 1) if prefix in names), None)
        if depth is not None and section in sections:
            node = sections[section]
            for level in (".".join(levels[:depth]), *levels[depth:-1]):
                node = node.setdefault(level, new_dict())
            node[levels[-1]] = value
    return StoredOptimizer(sections["state"], sections["param_groups"], {}, ABSENT, {})


def _from_list(
    stored: Dict, states: object, groups: list[object], members: list[Member], adapts: bool
) -> StoredOptimizer | NotByParameter:
    """A list of groups, whose "params" are names in DCP's layout and numbers in torch's own."""
    entries: list[_Entry] = []
    settings: list[Dict] = []
    for index, group in enumerate(groups):
        keys, names = lookup(group, "params"), lookup(group, "param_names")
        if not is_dict(group) or not is_sequence(keys):
            return NotByParameter(_NO_MEMBERS)
        if not is_sequence(names) or len(names) != len(keys):
            names = [None] * len(keys)
        pairs = zip(keys, names, strict=True)
        entries += [_Entry(key, n if isinstance(n, str) else None, index) for key, n in pairs]
        settings.append({**group, GROUP_INDEX: index})
    if all(isinstance(entry.key, str) for entry in entries):
        matched = _by_key(entries, members, adapts)
    else:
        matched = _by_number(entries, members, adapts)
    if isinstance(matched, NotByParameter):
        return matched
    pairs_by_name = {
        member.parameter.names[0]: entry
        for member, entry in zip(members, matched, strict=True)
        if entry is not None
    }
    filled = {entry.group_index for entry in entries}
    # As in torch, stored names replace a group's own, but only if it has the same members.
    keeps_order = matched == entries and _sizes(entries) == _sizes(members)
    return StoredOptimizer(
        {name: lookup(states, entry.key) for name, entry in pairs_by_name.items()},
        {name: settings[entry.group_index] for name, entry in pairs_by_name.items()},
        {index: each for index, each in enumerate(settings) if index not in filled},
        [extra] if (extra := _extra(stored, states, entries, adapts)) else ABSENT,
        {
            member.group_index: settings[entry.group_index]["param_names"]
            for member, entry in (zip(members, entries, strict=True) if keeps_order else ())
            if entry.name is not None and _has_own_tensors(member, entry, settings)
        },
    )


def _has_own_tensors(member: Member, entry: _Entry, settings: list[Dict]) -> bool:
    """False where a group's tensors are not the stored parameters, or are spread over ranks."""
    keys = settings[entry.group_index]["params"]
    is_local = member.optimizer.optimizer is member.optimizer.stepper
    return is_local and is_sequence(keys) and len(keys) == len(member.group["params"])


def _extra(stored: Dict, states: object, entries: list[_Entry], adapts: bool) -> Dict:
    """What belongs to no parameter. Only an optimizer's own loader can use other top-level keys."""
    extra = type(stored)({k: v for k, v in stored.items() if adapts and k not in SECTIONS})
    claimed = {str(entry.key) for entry in entries}
    if is_dict(states) and (shared := {k: v for k, v in states.items() if str(k) not in claimed}):
        extra["state"] = Group(shared) if type(states) is Group else shared
    return extra


def _by_key(
    entries: list[_Entry], members: list[Member], adapts: bool
) -> list[_Entry | None] | NotByParameter:
    keyed: Dict = {entry.key: entry for entry in entries}
    found = [find(keyed, member) for member in members]
    if adapts and members and all(entry is ABSENT for entry in found):
        return NotByParameter("has keys that are not the names of these parameters")
    return [entry if isinstance(entry, _Entry) else None for entry in found]


def _by_number(
    entries: list[_Entry], members: list[Member], adapts: bool
) -> list[_Entry | None] | NotByParameter:
    """Each member's entry. They pair by position, unless param_names contradict that."""
    places = _places_by_name(entries, members)
    if _sizes(entries) == _sizes(members):
        if all(not found or index in found for index, found in enumerate(places)):
            return list(entries)
    elif not any(places):
        return NotByParameter(
            f"numbers its parameters, in groups of {_sizes(entries)}, but the groups here have "
            f"{_sizes(members)}; make the optimizer as it was saved, or leave it out with select="
        )
    claims = Counter(place for found in places for place in found)
    is_ambiguous = any(len(found) > 1 for found in places) or max(claims.values()) > 1
    if is_ambiguous or (adapts and not all(places)):
        return NotByParameter(
            "has param_names that repeat or differ from those here, in another order; make the "
            "optimizer as it was saved, or leave it out with select="
        )
    return [entries[found[0]] if found else None for found in places]


def _places_by_name(entries: list[_Entry], members: list[Member]) -> list[list[int]]:
    """For each member, the entries of its name, in whichever way of naming finds the most."""
    given = {
        id(tensor): [name]
        for group in {id(member.group): member.group for member in members}.values()
        for tensor, name in zip(group["params"], group.get("param_names", ()), strict=False)
    }
    namings = (
        [given.get(id(member.tensor), []) for member in members],
        [member.parameter.names for member in members],
        # An optimizer that spans modules has the module's key before each name.
        [[name.rpartition("/")[2] for name in member.parameter.names] for member in members],
    )
    attempts = []
    for spelling in (str, compat.without_wrappers):
        known: dict[str, list[int]] = {}
        for index, entry in enumerate(entries):
            if entry.name is not None:
                known.setdefault(spelling(entry.name), []).append(index)
        attempts += [
            [[place for name in names for place in known.get(spelling(name), ())] for names in each]
            for each in namings
        ]
    return max(attempts, key=lambda places: sum(map(bool, places)))


def _sizes(parameters: Iterable[_Entry | Member]) -> list[int]:
    """How many parameters each group has, without the empty groups."""
    return list(Counter(parameter.group_index for parameter in parameters).values())
