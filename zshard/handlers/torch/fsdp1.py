"""FSDP1, which shards parameters flattened and joined.

Saving goes through its own sharded state dict, whose row shards make a tidy grid. Loading reads
straight into the flat shards, so it needs no other rank and no second copy.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from zshard.geometry.box import Shape, boxes_of_flat_range
from zshard.geometry.sharded import Sharded
from zshard.handlers.optional import is_a


class FlatPart(NamedTuple):
    """This rank's run of one parameter's elements, inside its shard of a flat parameter."""

    names: list[str]
    shape: Shape
    handle: Any
    original: torch.Tensor | None  # under use_orig_params: the run, as a parameter of its own
    at: int
    start: int
    length: int

    def view(self, at: int, flat: torch.Tensor) -> Sharded:
        shards, elements = {}, flat.detach().view(-1)
        for box in boxes_of_flat_range(self.shape, self.start, self.start + self.length):
            shards[box.offset] = elements[at : at + box.volume].view(box.size)
            at += box.volume
        return Sharded(self.shape, shards)

    def holders(self) -> Iterator[tuple[torch.Tensor, Callable[[torch.Tensor], Sharded]]]:
        yield self.handle.flat_param, partial(self.view, self.at)
        if self.original is not None:
            yield self.original, partial(self.view, 0)


def flat_parameters(
    wrappers: list[tuple[str, nn.Module]], submodules: dict[str, nn.Module]
) -> list[FlatPart]:
    handles: list[Any] = [
        wrapper._handle
        for _, wrapper in wrappers
        if is_a(wrapper, "torch.distributed.fsdp", "FullyShardedDataParallel") and wrapper._handle
    ]
    prefixes: dict[int, list[str]] = {}
    for prefix, module in submodules.items() if handles else ():
        prefixes.setdefault(id(module), []).append(prefix)
    parts = []
    for handle in dict.fromkeys(handles):
        flat = handle.flat_param
        for index, (info, run) in enumerate(
            zip(flat._param_infos, flat._shard_param_infos, strict=True)
        ):
            tied = [
                shared
                for shared in flat._shared_param_infos
                if shared.prim_module is info.module and shared.prim_param_name == info.param_name
            ]
            names = [
                p + each.param_name for each in (info, *tied) for p in prefixes[id(each.module)]
            ]
            original = flat._params[index] if flat._params else None
            span = (run.offset_in_shard, run.intra_param_start_idx, run.numel_in_shard)
            at, start, length = span if run.in_shard else (0, 0, 0)
            parts.append(
                FlatPart(names, tuple(flat._shapes[index]), handle, original, at, start, length)
            )
    return parts


def targets(
    parts: list[FlatPart], submodules: dict[str, nn.Module]
) -> tuple[dict[str, Any], Callable[[dict[str, Any]], None]]:
    for handle in dict.fromkeys(part.handle for part in parts):
        # After a forward with no backward, the root still holds gathered copies.
        if handle.uses_sharded_strategy and not handle.is_sharded(handle.flat_param):
            handle.reshard(True)
            handle.post_reshard()
    entries: dict[str, Any] = {}
    for part in parts:
        shard = getattr(part.handle.flat_param, "_local_shard", part.handle.flat_param)
        entries.update(dict.fromkeys(part.names, part.view(part.at, shard)))
    with_extra = {}
    for prefix, module in submodules.items():
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            stored = name != "_flat_param" and name not in module._non_persistent_buffers_set
            if tensor is not None and stored:
                entries.setdefault(prefix + name, tensor)
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            with_extra[f"{prefix}_extra_state"] = module
            entries[f"{prefix}_extra_state"] = module.get_extra_state()

    def finish(loaded: dict[str, Any]) -> None:
        for name, module in with_extra.items():
            module.set_extra_state(loaded[name])

    return entries, finish


@contextmanager
def sharded_state(module: nn.Module) -> Iterator[Any]:
    fsdp = sys.modules["torch.distributed.fsdp"]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # torch would have us use DCP instead
        kind = fsdp.StateDictType.SHARDED_STATE_DICT
        with fsdp.FullyShardedDataParallel.state_dict_type(module, kind):
            yield fsdp.FullyShardedDataParallel


def optimizer_state(module: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Each parameter's state by name, as row shards. Every rank must call it."""
    with sharded_state(module) as fsdp:
        state: dict[str, Any] = fsdp.optim_state_dict(module, optimizer)["state"]
    return state
