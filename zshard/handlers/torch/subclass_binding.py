"""Planning the reads that fill one shard of a composite tensor from the stored shards."""

from __future__ import annotations

from collections import defaultdict
from operator import add

import torch

from zshard.engine.array import Array
from zshard.engine.planner import ArraySource
from zshard.engine.scratch import WINDOW
from zshard.errors import listing
from zshard.formats.contents import RankValues
from zshard.geometry.box import Box, Shape
from zshard.geometry.sharded import Sharded
from zshard.handlers.context import LoadContext
from zshard.handlers.finish import Finish
from zshard.handlers.torch import subclass_resharding, subclass_settings, tensors
from zshard.handlers.torch.subclass_order import OrderCheck
from zshard.handlers.torch.subclass_resharding import CannotReshard, Sample
from zshard.handlers.torch.subclass_settings import Side
from zshard.handlers.torch.subclass_storage import (
    Description,
    LocalPart,
    Misfit,
    StoredShard,
    is_table,
)
from zshard.tree.trees import Path, name_of

_AS_SAVED = "make it with the settings that it was saved with, or leave it out with select="


def require_alike(stored: Description, own: Description) -> None:
    """Raise unless the same inner values mean the same to both."""
    if stored.class_name != own.class_name:
        raise Misfit(
            f"is stored as a {stored.class_name}, not as a {own.class_name}; load it into the "
            "class that it was saved from, and convert it afterwards"
        )
    sides = Side(stored.shard, stored.dtype), Side(own.shard, own.dtype)
    found = [
        *subclass_settings.differences(stored.block_size, own.block_size, sides, "block_size"),
        *subclass_settings.differences(stored.settings, own.settings, sides),
    ]
    if stored.tensors.keys() != own.tensors.keys():
        found.append(f"{listing(stored.tensors)} are stored, and it has {listing(own.tensors)}")
    if found:
        phrases = "; ".join(dict.fromkeys(found))
        raise Misfit(f"is a {own.class_name} of another kind ({phrases}); {_AS_SAVED}")


def bind_part(
    part: LocalPart, shards: list[StoredShard], path: Path, context: LoadContext, learned: bool
) -> list[Finish]:
    """Fill this rank's inner tensors from the stored shards that overlap its box."""
    if part.box is None:
        return []
    own = part.describe()
    if sum(shard.box.intersect(part.box).volume for shard in shards) != part.box.volume:
        raise Misfit(f"is stored in shards that do not make up its box {part.box}")
    for shard in shards:
        require_alike(shard.description, own)
    bound = []
    for name, inner in part.inner_tensors().items():
        where = (*path, name)
        if len(shards) == 1 and shards[0].box == part.box:
            stored, array_shape, _ = shards[0].inner(name)
            is_whole = array_shape == shards[0].description.tensors[name] == inner.shape
            # The inner tensor's own handler binds it, since it may be a DTensor.
            if is_whole and stored is not None:
                if type(stored) is RankValues and not tensors.is_distributed(inner):
                    stored = context.for_this_rank(stored, where, learned=learned)
                if isinstance(stored, Array):
                    _require_dtype(name, stored, inner)
                bound.append(context.bind(inner, stored, where))
                continue
        try:
            pieces, cut = _pieces(name, inner, Sample(part.box, tuple(inner.shape)), shards)
            context.index.once(OrderCheck).require(part.tensor, own.encode(), name, sorted(cut))
        except CannotReshard as error:
            is_moved = any(shard.box != part.box for shard in shards)
            advice = "Load it on the sharding that it was saved with" if is_moved else ""
            raise Misfit(
                f"does not fit this {own.class_name}: its {name!r} {error}. "
                f"{advice or _AS_SAVED.capitalize()}"
            ) from None
        bound += [context.bind(Sharded(a.shape, own), a, where) for a, own in pieces.items()]
    return bound


def _pieces(
    name: str, inner: torch.Tensor, target: Sample, shards: list[StoredShard]
) -> tuple[dict[Array, dict[Shape, torch.Tensor]], set[int]]:
    """For each stored array, the views of the inner tensor by the offsets that fill them.

    Also the tensor's dims along which the inner one is cut or joined.
    """
    cut: set[int] = set()
    sources: dict[Box, tuple[Array, Box]] = {}  # by the box of the inner tensor
    for shard in shards:
        array, box = stored_array(shard, name)
        _require_dtype(name, array, inner)
        sample = Sample(shard.box, shard.description.tensors[name])
        if shard.box != target.box and subclass_settings.says_rearranged(
            shard.description.settings
        ):
            raise CannotReshard("may be in a kernel's own order, as its settings say")
        for source, into in subclass_resharding.moves(
            sample, target, is_table=is_table(name), block_size=shard.description.block_size
        ):
            if not sample.inner == source.size == target.inner:
                cut.update(subclass_resharding.cut_dims(sample, target))
            # Scalars are stored in a vector.
            source = Box(tuple(map(add, source.offset, box.offset)), source.size)
            found = array, source if source.size else box
            if not _are_equal(sources.setdefault(into, found), found):
                raise CannotReshard("differs between stored shards that are one shard here")
    if sum(into.volume for into in sources) != inner.numel():
        raise CannotReshard("follows the tensor in one way in one stored shard, and not in another")
    pieces: dict[Array, dict[Shape, torch.Tensor]] = defaultdict(dict)
    for into, (array, source) in sources.items():
        pieces[array][source.offset] = inner.detach()[into.slices].view(source.size)
    return pieces, cut


def stored_array(shard: StoredShard, name: str) -> tuple[Array, Box]:
    stored, shape, box = shard.inner(name)
    if stored is None:
        raise Misfit(f"is not whole without its {name!r}; select all of it or none")
    if not isinstance(stored, Array) or stored.shape != shape:
        raise Misfit(f"has a {name!r} that is not stored as one tensor of shape {shape}")
    return stored, box


def _require_dtype(name: str, array: Array, inner: torch.Tensor) -> None:
    """Inner tensors are never cast, since that would change the meaning of codes and scales."""
    if array.dtype != (dtype := tensors.dtype_of(inner)):
        raise Misfit(
            f"has its {name!r} stored as {array.dtype.name}, not as {dtype.name}; {_AS_SAVED}"
        )


def _are_equal(first: tuple[Array, Box], second: tuple[Array, Box]) -> bool:
    return first == second or _bytes_of(*first) == _bytes_of(*second)


def _bytes_of(array: Array, box: Box) -> bytes:
    source = ArraySource(array, array.dtype, "copies")
    windows = box.split(WINDOW // array.dtype.itemsize)
    return b"".join(source.fetch(window).tobytes() for window in windows)


def report(misfit: Misfit, path: Path, context: LoadContext) -> None:
    context.problems.misfits.append(f"{name_of(path)!r} {misfit}")
