"""Composite tensors, alone or in a DTensor. A load fills the inner tensors of its target."""

from __future__ import annotations

import torch

from zshard.engine.array import Array
from zshard.formats.contents import RankValues
from zshard.handlers import table
from zshard.handlers.base import Handler, TensorHandler
from zshard.handlers.context import LoadContext, SaveContext
from zshard.handlers.finish import Constant, Finish
from zshard.handlers.shards import LocalShards
from zshard.handlers.torch import allocation, subclass_storage, tensors
from zshard.handlers.torch.subclass_binding import bind_part, report
from zshard.handlers.torch.subclass_storage import InnerShard, LocalPart, Misfit, StoredComposite
from zshard.spec.values import Unreadable
from zshard.tree.trees import Path, name_of


class SubclassHandler(Handler[torch.Tensor]):
    sees_all_ranks = True
    is_composite = True

    def accepts(self, value: object) -> bool:
        return tensors.is_composite(value)

    def expand(self, value: torch.Tensor, path: Path, context: SaveContext) -> object:
        return context.expand(subclass_storage.to_tree(LocalPart.of(name_of(path), value)), path)

    def bind(
        self, target: torch.Tensor, stored: object, path: Path, context: LoadContext, loose: bool
    ) -> Finish:
        context.found += 1
        name, learned, filled = name_of(path), self.is_learned(target), target
        if target.is_meta:  # fill a copy, so that the target stays on meta if the load is refused
            copies = context.index.once(_copies_off_meta)
            if id(target) not in copies:
                device = allocation.home_device(target, context.reads.device)
                copies[id(target)] = allocation.unfilled(name, target, device)
            filled = copies[id(target)]
        part = LocalPart.of(name, filled)
        try:
            composite = stored_composite(stored, part, path, context, learned)
            shards = [] if part.box is None else composite.overlapping(part.box)
            bound = bind_part(part, shards, path, context, learned)
        except Misfit as misfit:
            report(misfit, path, context)
            return Constant(target)

        def finish() -> torch.Tensor:
            for step in bound:
                step()
            if filled is not target and target.is_meta:  # a tied name may have moved it
                allocation.become(name, target, filled)
            tensors.finish_writing([target])
            return target

        return finish

    def is_learned(self, value: torch.Tensor) -> bool:
        return isinstance(value, torch.nn.Parameter)

    def is_sharded(self, value: torch.Tensor) -> bool:
        return tensors.is_dtensor(value)

    def is_required(self, value: torch.Tensor) -> bool:
        return self.is_learned(value) or self.is_sharded(value)


class InnerShardHandler(TensorHandler[InnerShard]):
    """Like a DTensor, it is described by its mesh, so that all ranks send the same local plan."""

    def describe(self, name: str, tensor: InnerShard) -> LocalShards:
        whole = table.local_shards(name, tensor.tensor)
        shards = LocalShards.of_shards(name, tensor.shape, [(tensor.box.offset, whole)], id(tensor))
        shards.on_mesh = tensor.on_mesh
        return shards


def _copies_off_meta() -> dict[int, torch.Tensor]:
    """One load's new tensors, by the id of the meta tensor that each will become."""
    return {}


def stored_composite(
    stored: object, part: LocalPart, path: Path, context: LoadContext, learned: bool
) -> StoredComposite:
    """What is stored, which must be a composite of the part's global shape."""
    name, kind = name_of(path), type(part.tensor).__name__
    found = subclass_storage.find(stored, name, context.saved_rank)
    if found and type(stored) is RankValues and found[1].offset is None:  # not shards of one tensor
        if len(stored) > 1 and part.shard_shapes != {part.shape}:
            raise Misfit(f"differed between the {len(stored)} ranks that saved it")
        stored = context.for_this_rank(stored, path, learned=learned)
        found = subclass_storage.find(stored, name, None)
    if isinstance(stored, Array):
        raise Misfit(
            f"is stored as a plain tensor, not as a {kind}; load it into a plain one, and "
            "quantize or convert that afterwards"
        )
    if isinstance(stored, Unreadable):
        raise Misfit(f"cannot be loaded: {stored.reason}")
    if found is None:
        raise Misfit(
            f"is not stored as a whole {kind}; select= or an export may have left out a part"
        )
    composite, description = found
    if description.shape != part.shape:
        raise Misfit(f"is stored with shape {description.shape}, not {part.shape}")
    return composite


table.register(SubclassHandler(), torch.Tensor)
table.register(InnerShardHandler(), InnerShard)
