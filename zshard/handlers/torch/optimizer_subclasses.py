"""Optimizer state that is a composite tensor. A new optimizer has none to supply the class."""

from __future__ import annotations

import copy
import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch.optim import Optimizer

from zshard.geometry.box import Box
from zshard.geometry.sharded import Sharded
from zshard.handlers.context import LoadContext
from zshard.handlers.finish import Constant, Finish
from zshard.handlers.torch import allocation, compat, subclass_storage, tensors
from zshard.handlers.torch.compat import LowBit
from zshard.handlers.torch.subclass_binding import bind_part, report, stored_array
from zshard.handlers.torch.subclass_handler import stored_composite
from zshard.handlers.torch.subclass_storage import DATA, PLAIN, LocalPart, Misfit, StoredShard
from zshard.spec import dtypes
from zshard.tree.trees import Path, name_of


def to_save(optimizer: Optimizer, name: str, moment: torch.Tensor) -> object:
    """A moment as it is to be saved.

    torchao quantizes only the shards that are large enough, but all must be stored in one way.
    """
    if tensors.is_dtensor(moment) and (low_bit := compat.low_bit(optimizer)):
        part = LocalPart.of(name, moment)
        if not part.is_even and any(map(low_bit.quantizes, part.shard_shapes)):
            return subclass_storage.to_tree(part)
    return moment


def bind_low_bit(
    low_bit: LowBit,
    parameter: torch.Tensor,
    current: object,
    stored: object,
    path: Path,
    context: LoadContext,
) -> Finish:
    """Bind a moment of a torchao optimizer, whose step takes both quantized and plain moments.

    A shard that cannot keep the stored blocks gets their exact dequantized values, as float32.
    """
    context.found += 1
    device = allocation.home_device(parameter, context.reads.device)
    like, is_signed = LocalPart.of(name_of(path), parameter), path[-1] == "exp_avg"

    def quantized(box: Box) -> LocalPart:
        zeros = low_bit.zeros(box.size, parameter.dtype, device, is_signed)
        return like._replace(tensor=zeros, box=box)

    def plain(dtype: dtypes.DType) -> LocalPart:
        return like._replace(tensor=allocation.empty(tuple(like.tensor.shape), dtype, device))

    try:
        composite = stored_composite(stored, like, path, context, learned=True)
        shards = [] if like.box is None else composite.overlapping(like.box)
        _require_block_size(shards, low_bit)
        steps: list[Finish]
        if like.box is not None and _keeps_blocks(like, shards, composite, low_bit):
            if tensors.is_composite(current):
                return context.bind(current, stored, path)
            part = quantized(like.box)
            steps = bind_part(part, shards, path, context, learned=True)
        else:
            is_same = [(s.box, s.description.kind) for s in shards] == [(like.box, PLAIN)]
            dtype = stored_array(shards[0], DATA)[0].dtype if is_same else dtypes.named("float32")
            part = plain(dtype)
            steps = [_bind_values(part, s, quantized, low_bit, path, context) for s in shards]
    except Misfit as misfit:
        report(misfit, path, context)
        return Constant(current)

    def finish() -> torch.Tensor:
        for step in steps:
            step()
        if tensors.is_dtensor(parameter):
            return compat.dtensor_like(parameter, part.tensor)
        return part.tensor

    return finish


def _require_block_size(shards: list[StoredShard], low_bit: LowBit) -> None:
    for shard in shards:
        if (size := shard.description.block_size) not in (None, low_bit.block_size):
            raise Misfit(
                f"is stored in blocks of {size}, and this optimizer has block_size="
                f"{low_bit.block_size}; make it as it was saved, or leave it out with select="
            )


def _keeps_blocks(
    like: LocalPart,
    shards: list[StoredShard],
    composite: subclass_storage.StoredComposite,
    low_bit: LowBit,
) -> bool:
    """Whether this rank's moment can stay quantized.

    Equal shards all get the same answer. Unequal ones follow the rule that `to_save` uses.
    """
    assert like.box is not None
    if not like.is_even:
        if not low_bit.quantizes(like.box.size):
            return False
    elif like.box.volume % low_bit.block_size:
        return False
    else:
        shards = list(composite.described())
    return all(shard.description.kind != PLAIN for shard in shards)


def _bind_values(
    part: LocalPart,
    shard: StoredShard,
    quantized: Callable[[Box], LocalPart],
    low_bit: LowBit,
    path: Path,
    context: LoadContext,
) -> Finish:
    """Give a plain part the values that it has in common with one stored shard."""
    assert part.box is not None
    common = shard.box.intersect(part.box)
    into = part.tensor[common.relative_to(part.box.offset).slices]
    within = common.relative_to(shard.box.offset)
    if shard.description.kind == PLAIN:
        array, _ = stored_array(shard, DATA)
        return context.bind(Sharded(array.shape, {within.offset: into}), array, path)
    # The fewest whole rows around it that are also whole blocks.
    rows = low_bit.block_size // math.gcd(low_bit.block_size, math.prod(shard.box.size[1:]))
    start, stop = within.offset[0] // rows * rows, -(-within.stop[0] // rows) * rows
    blocks = quantized(shard.box.along(0, shard.box.offset[0] + start, stop - start))
    bind_part(blocks, [shard], path, context, learned=True)
    assert blocks.box is not None
    wanted = common.relative_to(blocks.box.offset)
    return lambda: into.copy_(blocks.tensor.dequantize()[wanted.slices])


def first_state(
    optimizer: Optimizer, group: Mapping[str, object], parameter: torch.Tensor, device: torch.device
) -> object:
    """The state that a copy of the optimizer makes in a step of a copy of the parameter."""
    skipped = ("state", "param_groups", "step")  # a scheduler's `step` is bound to the original
    kept: dict[str, object] = {
        name: {} if compat.is_optimizer_hooks(name) else value
        for name, value in vars(optimizer).items()
        if name not in skipped
    }
    trial = object.__new__(type(optimizer))
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        if parameter.is_meta:
            stand_in = allocation.unfilled("a parameter", parameter, device)
        else:
            stand_in = parameter.detach().clone()
        stand_in.requires_grad_()
        stand_in.grad = allocation.empty_like(parameter, tensors.dtype_of(parameter), device)
        stand_in.grad.zero_()
        settings = copy.deepcopy({key: value for key, value in group.items() if key != "params"})
        vars(trial).update(copy.deepcopy(kept), state=defaultdict(dict))
        trial.param_groups = [{**settings, "params": [stand_in]}]
        inspect.unwrap(type(optimizer).step)(trial)  # without the hooks that torch adds
    return trial.state.get(stand_in)
