"""FSDP1, which shards parameters flattened and joined.

Saving goes through FSDP1's sharded state dict, whose row shards make a regular grid. Loading reads
straight into the flat shards, so it needs no other rank and no second copy.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import nn

from zshard.geometry.box import boxes_of_flat_range
from zshard.geometry.sharded import Sharded
from zshard.handlers.torch import compat

if TYPE_CHECKING:
    from torch.distributed.fsdp import FullyShardedDataParallel


class FlatPart(NamedTuple):
    """This rank's run of one parameter's elements, inside its shard of a flat parameter."""

    names: list[str]
    handle: compat.FlatParamHandle
    member: compat.FlatMember

    @property
    def requires_grad(self) -> bool:
        original = self.member.original
        return (compat.flat_parameter(self.handle) if original is None else original).requires_grad

    def view(self, at: int, flat: torch.Tensor) -> Sharded:
        """The run as boxes of the parameter, given that it starts at element `at` of `flat`."""
        shape, start = self.member.shape, self.member.start_in_parameter
        shards, elements = {}, flat.detach().view(-1)
        for box in boxes_of_flat_range(shape, start, start + self.member.length):
            shards[box.offset] = elements[at : at + box.volume].view(box.size)
            at += box.volume
        return Sharded(shape, shards)

    def holders(self) -> Iterator[tuple[torch.Tensor, Callable[[torch.Tensor], Sharded]]]:
        """Each tensor that an optimizer may step for this run, and how to find the run in it."""
        yield compat.flat_parameter(self.handle), partial(self.view, self.member.start_in_shard)
        if self.member.original is not None:
            yield self.member.original, partial(self.view, 0)


def flat_parameters(
    wrappers: Iterable[nn.Module], submodules: Mapping[str, nn.Module]
) -> list[FlatPart]:
    handles = dict.fromkeys(filter(None, map(compat.flat_handle, wrappers)))
    prefixes: dict[int, list[str]] = {}
    for prefix, module in submodules.items() if handles else ():
        prefixes.setdefault(id(module), []).append(prefix)
    return [
        FlatPart(
            [
                prefix + owner.name
                for owner in member.owners
                for prefix in prefixes[id(owner.module)]
            ],
            handle,
            member,
        )
        for handle in handles
        for member in compat.flat_members(handle)
    ]


def targets(
    parts: list[FlatPart], submodules: Mapping[str, nn.Module]
) -> tuple[dict[str, object], Callable[[Mapping[str, object]], None]]:
    """The targets by name, and what to call with their values once they are loaded."""
    for handle in dict.fromkeys(part.handle for part in parts):
        # After a forward with no backward, the root still holds gathered copies.
        compat.free_gathered(handle)
    entries: dict[str, object] = {}
    for part in parts:
        target = part.view(part.member.start_in_shard, compat.flat_shard(part.handle))
        entries.update(dict.fromkeys(part.names, target))
    with_extra = {}
    for prefix, module in submodules.items():
        for name, tensor in compat.direct_tensors(module):
            if tensor is not None and compat.is_in_state_dict(module, name):
                entries.setdefault(prefix + name, tensor)
        if module.__class__.get_extra_state is not nn.Module.get_extra_state:
            with_extra[prefix + compat.EXTRA_STATE] = module
            entries[prefix + compat.EXTRA_STATE] = module.get_extra_state()

    def finish(loaded: Mapping[str, object]) -> None:
        for name, module in with_extra.items():
            if name in loaded:
                module.set_extra_state(loaded[name])

    return entries, finish


@contextmanager
def sharded_state(module: nn.Module) -> Iterator[type[FullyShardedDataParallel]]:
    """Within this, the state dicts of a module and its optimizers hold row shards."""
    from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch deprecates this in favour of DCP
        with FullyShardedDataParallel.state_dict_type(module, StateDictType.SHARDED_STATE_DICT):
            yield FullyShardedDataParallel


def optimizer_state(
    module: nn.Module, optimizer: torch.optim.Optimizer
) -> dict[str, dict[str, object]]:
    """Each parameter's state by name, as row shards. Every rank must call it."""
    with sharded_state(module) as fsdp:
        state: dict[str, dict[str, object]] = fsdp.optim_state_dict(module, optimizer)["state"]
    return state
