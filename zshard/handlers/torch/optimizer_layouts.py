"""The layouts in which zshard, DCP and torch.save store an optimizer, read as one."""

from __future__ import annotations

from typing import Any, NamedTuple

from zshard.handlers.stored import ABSENT, Dict, lookup
from zshard.handlers.torch.optimizers import Member
from zshard.tree.trees import Group


class ByParameter(NamedTuple):
    """Two stored trees, each with a member for each parameter's name."""

    states: object
    settings: object


def by_parameter(stored: Dict, members: list[Member]) -> ByParameter:
    # New dicts take the stored one's type, since a Group says that select= has pruned it.
    new_dict = type(stored)
    if "param_groups" not in stored and "state" not in stored:
        # DCP's flatten_optimizer_state_dict: "state.<parameter>.<field>"
        flat: dict[str, dict[object, Any]] = {"state": new_dict(), "param_groups": new_dict()}
        for key, value in stored.items():
            section, _, rest = str(key).partition(".")
            name, _, field = rest.rpartition(".")
            flat.get(section, {}).setdefault(name, new_dict())[field] = value
        return ByParameter(flat["state"], flat["param_groups"])
    states, groups = stored.get("state", new_dict()), stored.get("param_groups", Group())
    if type(groups) is not list:
        return ByParameter(states, groups)
    listed = [
        (key, group)
        for group in groups
        if isinstance(group, dict)
        for key in group.get("params", ())
    ]
    if all(isinstance(key, str) for key, _ in listed):
        return ByParameter(states, dict(listed))
    # Optimizer.state_dict() numbers the parameters, so they can only be taken in order.
    names = [member.parameter.names[0] for member in members]
    pairs = list(zip(names, listed, strict=True)) if len(names) == len(listed) else []
    return ByParameter(
        {name: lookup(states, key) for name, (key, _) in pairs},
        {name: group for name, (_, group) in pairs},
    )


def find(stored: object, member: Member) -> object:
    """What is stored under any of a parameter's names, or ABSENT."""
    found = (lookup(stored, name) for name in member.parameter.names)
    return next((value for value in found if value is not ABSENT), ABSENT)
