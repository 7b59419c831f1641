"""Optimizers, whose state is stored by parameter name."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import cast

from torch.optim import Optimizer

from zshard.errors import UnsupportedValueError
from zshard.formats.contents import RankValues
from zshard.handlers import table
from zshard.handlers.base import MergeableHandler
from zshard.handlers.context import LoadContext, SaveContext, StateIndex, inside_object
from zshard.handlers.finish import Constant, Finish, restoring
from zshard.handlers.markers import Merged
from zshard.handlers.state_dict_handler import STATE_DICTS
from zshard.handlers.stored import ABSENT, Dict, lookup
from zshard.handlers.torch import optimizers, tensors
from zshard.handlers.torch.module_handler import modules_by_name, wait_before_collectives
from zshard.handlers.torch.optimizer_adapter import OptimizerAdapter, StateDict, load_state_dict
from zshard.handlers.torch.optimizer_groups import load_settings
from zshard.handlers.torch.optimizer_layouts import NotByParameter, by_parameter, find
from zshard.handlers.torch.optimizer_states import StateBinding
from zshard.handlers.torch.optimizers import Member
from zshard.tree.trees import Path, name_of


class OptimizerHandler(MergeableHandler[Optimizer]):
    """An optimizer whose state is not by parameter is treated as any object with a state dict."""

    def expand(self, value: Optimizer, path: Path, context: SaveContext) -> object:
        if not context.index.adapter(OptimizerAdapter, value).goes_by_parameter:
            return STATE_DICTS.expand(value, path, context)
        return super().expand(value, path, context)

    def bind(
        self, target: Optimizer, stored: object, path: Path, context: LoadContext, loose: bool
    ) -> Finish:
        if context.index.adapter(OptimizerAdapter, target).goes_by_parameter:
            return super().bind(target, stored, path, context, loose)
        # The stored structure decides, since a new optimizer has no state until it steps.
        own = context.index.include(path, target.state_dict())
        with inside_object(context):
            loaded = context.bind(own, stored, path, loose=True)
        return restoring(target, partial(load_state_dict, target), loaded)

    def is_learned(self, value: Optimizer) -> bool:
        return OptimizerAdapter(value).goes_by_parameter

    def has_members(self, value: Optimizer) -> bool:
        return OptimizerAdapter(value).goes_by_parameter

    def check_merged(self, merged: Merged) -> None:
        if not all(OptimizerAdapter(part).goes_by_parameter for part in merged.parts):
            raise UnsupportedValueError(
                f"{merged} has an optimizer whose state is not by parameter"
            )

    def expand_parts(self, parts: list[Optimizer], path: Path, context: SaveContext) -> object:
        modules = modules_by_name(context.index)
        wait_before_collectives([each for found in modules.values() for each in found], context)
        tree = optimizers.to_tree(name_of(path), _adapters(context.index, parts), modules)
        return context.expand(tree, path)

    def bind_parts(
        self, parts: list[Optimizer], stored: Dict, path: Path, context: LoadContext
    ) -> Callable[[], None]:
        context.has_objects = True
        adapters = _adapters(context.index, parts)
        modules = modules_by_name(context.index)
        members = optimizers.members_of(name_of(path), adapters, modules)

        def section(key: str) -> object:
            value = stored.get(key, ABSENT)
            if type(value) is RankValues:
                return context.for_this_rank(value, (*path, key), learned=key == "state")
            return value

        adapts = len(adapters) == 1 and adapters[0].adapts
        found = by_parameter(stored, members, adapts, section)
        if isinstance(found, NotByParameter):
            if adapts and all(map(_is_unsharded, members)):
                with inside_object(context):
                    whole = cast(StateDict, context.fresh(stored, path))
                return partial(load_state_dict, adapters[0].optimizer, whole)
            context.problems.misfits.append(f"the stored {name_of(path)!r} {found.reason}")
            return lambda: None
        settings = load_settings(adapters, members, found, path, context)
        states = StateBinding(context, path, settings, list(modules))
        for member in members:
            states.add(member, find(found.states, member))
        extras = [
            _bind_extra(adapter, lookup(found.extras, index), (*path, "extra", index), context)
            for index, adapter in enumerate(adapters)
        ]

        def restore() -> None:
            if not stored:  # select= left it out, so its hooks must not run
                return
            states.restore()
            remaining = iter(settings)
            for adapter, extra in zip(adapters, extras, strict=True):
                own = list(islice(remaining, len(adapter.groups)))
                adapter.apply(own, cast(StateDict, extra()))

        return restore


def _adapters(index: StateIndex, parts: list[Optimizer]) -> list[OptimizerAdapter]:
    return [index.adapter(OptimizerAdapter, part) for part in parts]


def _bind_extra(
    adapter: OptimizerAdapter, stored: object, where: Path, context: LoadContext
) -> Finish:
    if stored is not ABSENT:
        return context.bind(dict(adapter.extra), stored, where, loose=True)
    covers = context.selection.covers
    return Constant({k: v for k, v in adapter.extra.items() if not covers(name_of((*where, k)))})


def _is_unsharded(member: Member) -> bool:
    """Whether this rank steps the whole parameter, so that its state is whole tensors."""
    is_local = member.optimizer.optimizer is member.optimizer.stepper
    return is_local and member.is_whole() and not tensors.is_distributed(member.tensor)


table.register(OptimizerHandler(), Optimizer)
