"""Loading the settings of an optimizer's groups, such as lr, which are stored by parameter."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from zshard.errors import listing
from zshard.formats.contents import RankValues
from zshard.handlers.context import LoadContext
from zshard.handlers.reads import read_now
from zshard.handlers.retyping import retype
from zshard.handlers.stored import ABSENT, is_dict, lookup
from zshard.handlers.torch import compat
from zshard.handlers.torch.optimizer_adapter import (
    GROUP_INDEX,
    OptimizerAdapter,
    ParamGroup,
    settings_of,
)
from zshard.handlers.torch.optimizer_layouts import StoredOptimizer, find
from zshard.handlers.torch.optimizers import EMPTY_GROUPS, Member, settings_by_group
from zshard.tree import trees
from zshard.tree.trees import Path, name_of


class _Source(NamedTuple):
    """Stored settings for one of the target's groups."""

    group_index: int
    where: Path
    stored: object
    saved_index: object


def load_settings(
    adapters: list[OptimizerAdapter],
    members: list[Member],
    stored: StoredOptimizer,
    path: Path,
    context: LoadContext,
) -> list[ParamGroup]:
    """The new settings of each group. They are small, so they are read at once, to be checked."""
    own = settings_by_group(adapters)
    sources = _of_members(members, own, stored, path, context)
    sources += _of_empty_groups(members, sources, len(own), stored, path, context)
    # One read keeps a tensor that several groups shared as one tensor.
    values = read_now([context.take(source.stored, source.where) for source in sources])
    by_group: dict[int, list[tuple[_Source, ParamGroup]]] = {}
    for source, value in zip(sources, values, strict=True):
        by_group.setdefault(source.group_index, []).append((source, settings_of(value)))
    owners = [adapter for adapter in adapters for _ in adapter.groups]
    loaded, order = list(own), []
    for index, found in sorted(by_group.items()):
        first, settings = found[0][0], _agreed(found, path, context)
        if "initial_lr" in settings:  # only a scheduler depends on the order, and it sets this key
            order.append(first.saved_index)
        unselected = {k: v for k, v in own[index].items() if not _covers(context, first.where, k)}
        loaded[index] = unselected | {
            key: retype(own[index].get(key), value, (*first.where, key), context)()
            for key, value in settings.items()
        }
        if type(lr := loaded[index].get("lr")) is float and compat.low_bit(owners[index].stepper):
            # torchao's step needs lr as a tensor.
            loaded[index]["lr"] = torch.tensor(lr, dtype=torch.float32)
        if lacking := owners[index].lacking_settings(loaded[index]):
            context.problems.misfits.append(
                f"{name_of(path)!r} was saved by another kind of optimizer, which has no "
                f"{listing(sorted(lacking))}; leave it out with select="
            )
    known = [index for index in order if isinstance(index, int)]
    if len(adapters) == 1 and known != sorted(known):
        context.problems.regrouped.append(name_of(path))
    for index, names in stored.param_names.items():
        loaded[index] = loaded[index] | {"param_names": names}
    return loaded


def _of_members(
    members: list[Member],
    own: list[ParamGroup],
    stored: StoredOptimizer,
    path: Path,
    context: LoadContext,
) -> list[_Source]:
    sources: list[_Source] = []
    for member in members:
        index, where = member.group_index, (*path, "param_groups", member.parameter.names[0])
        settings = find(stored.settings, member)
        if type(settings) is RankValues:
            settings = context.for_this_rank(settings, where)
        if settings is ABSENT:
            if any(_covers(context, where, key) for key in own[index] or [GROUP_INDEX]):
                context.problems.missing.append(name_of(where))
        elif not is_dict(settings):
            context.misfit(where, settings, "a dict")
        elif not sources or (sources[-1].group_index, sources[-1].stored) != (index, settings):
            sources.append(_Source(index, where, settings, settings.get(GROUP_INDEX)))
    return sources


def _of_empty_groups(
    members: list[Member],
    found: list[_Source],
    count: int,
    stored: StoredOptimizer,
    path: Path,
    context: LoadContext,
) -> list[_Source]:
    empty = sorted(set(range(count)) - {member.group_index for member in members})
    if not empty:
        return []
    moves = [(s.group_index, s.saved_index) for s in found if isinstance(s.saved_index, int)]
    # A group that is empty here, as on a pipeline stage, may have had parameters in the save.
    by_name = stored.settings.values() if is_dict(stored.settings) else ()
    saved = {lookup(each, GROUP_INDEX): each for each in by_name} | stored.empty_groups
    sources = []
    for index, origin in origins_of_empty_groups(empty, moves, stored.empty_groups).items():
        where = (*path, EMPTY_GROUPS, origin)
        if type(settings := saved.get(origin)) is RankValues:
            settings = context.for_this_rank(settings, where)
        if is_dict(settings):
            sources.append(_Source(index, where, settings, origin))
    return sources


def origins_of_empty_groups(
    empty: Sequence[int], moves: Iterable[tuple[int, int]], saved_empty: Iterable[int]
) -> dict[int, int]:
    """The saved index of each empty group, which cannot be found by its parameters' names.

    `moves` has the index of each other group, here and in the save. If those have kept their
    places, so have the empty ones. Otherwise the empty ones are paired in order.
    """
    shifts = {saved - here for here, saved in moves} or {0}
    saved = sorted(saved_empty)
    if len(shifts) == 1:  # one part of a Merged has all its groups shifted alike
        origins = {index: index + shift for shift in shifts for index in empty}
        if shifts == {0} or set(origins.values()) <= set(saved):
            return origins
    return dict(zip(empty, saved, strict=True)) if len(empty) == len(saved) else {}


def _agreed(
    found: list[tuple[_Source, ParamGroup]], path: Path, context: LoadContext
) -> ParamGroup:
    """The settings that all the parameters of one group were saved with."""
    (first, settings), *others = found
    for source, other in others:
        for key, value in other.items():
            if not are_same_setting(value, settings.setdefault(key, value)):
                context.problems.misfits.append(
                    f"{first.where[-1]!r} and {source.where[-1]!r} share a group of "
                    f"{name_of(path)!r} here, but were saved with different {key!r}; "
                    "group them as they were saved"
                )
                return settings
    return settings


def are_same_setting(first: object, second: object) -> bool:
    """Whether two settings have the same value, to the last digit of any tensor in them."""

    def plain(_: Path, leaf: object) -> object:
        return leaf.tolist() if isinstance(leaf, torch.Tensor | np.ndarray) else leaf

    return repr(trees.map_leaves(plain, first)) == repr(trees.map_leaves(plain, second))


def _covers(context: LoadContext, where: Path, key: str) -> bool:
    return context.selection.covers(name_of((*where, key)))
