"""How a composite tensor is stored: a dict of its inner tensors, and a description in JSON.

Equal shards have inner tensors of equal shapes, which are joined into one array each. Unequal
shards are stored for each rank, since no rank can know the shapes of another's inner tensors.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import floordiv, mul
from typing import NamedTuple

import torch

from zshard.engine.array import Array
from zshard.errors import ShardingError
from zshard.formats.contents import RankValues
from zshard.geometry.box import Box, Shape, flat_index
from zshard.geometry.grid import Grid
from zshard.geometry.layout import Layout
from zshard.handlers.markers import PerRank
from zshard.handlers.shards import Mesh
from zshard.handlers.stored import is_dict
from zshard.handlers.torch import tensors, wrappers
from zshard.handlers.torch.subclass_settings import Settings
from zshard.spec.manifest import parsing
from zshard.spec.values import canonical
from zshard.tree.trees import SUBCLASS, Group, is_subclass

# The usual names of lookup tables, which every shard has whole.
TABLES = frozenset({"qmap", "quant_map", "nf4", "lut"})
PLAIN = "torch.Tensor"  # the class of a shard that is plain, where others are composites
DATA = "data"  # the one inner tensor of such a shard


def is_table(name: str) -> bool:
    return name.rpartition(".")[2] in TABLES


class Misfit(Exception):
    """Its message continues a sentence that starts with the tensor's name."""


class Description(NamedTuple):
    kind: str  # the class, which is compared with the target's and never imported
    shape: Shape
    dtype: str
    shard: Shape  # the shape of each shard, or of the one at `offset`
    offset: Shape | None  # None unless each rank has stored its own shard
    tensors: dict[str, Shape]  # the shapes of one shard's inner tensors
    block_size: int | list[int] | None  # the attribute: a count of elements, or a block's shape
    settings: Settings

    @property
    def class_name(self) -> str:
        """Without its module, which may change between the versions of a library."""
        return self.kind.rpartition(".")[2]

    @property
    def grid(self) -> Grid:
        return Grid.regular(self.shape, self.shard)

    def encode(self) -> str:
        return canonical(self._asdict())

    @staticmethod
    def decode(text: str, name: str) -> Description:
        with parsing(f"the description of {name!r}"):
            found = json.loads(text)
            shape, shard, offset = _shape(found["shape"]), _shape(found["shard"]), found["offset"]
            if offset is not None:
                offset = _shape(offset)
            elif shard != shape and (0 in shard or any(map(int.__mod__, shape, shard))):
                raise ValueError("its shards do not divide its shape")
            if len(shard) != len(shape) or len(shard if offset is None else offset) != len(shape):
                raise ValueError("its shapes differ in length")
            inner = {key: _shape(each) for key, each in found["tensors"].items()}
            kind, dtype = str(found["kind"]), str(found["dtype"])
            return Description(
                kind, shape, dtype, shard, offset, inner, found["block_size"], found["settings"]
            )


def _shape(lengths: list[int]) -> Shape:
    if not all(type(length) is int and length >= 0 for length in lengths):
        raise ValueError(f"{lengths!r:.100} is not a shape")
    return tuple(lengths)


class LocalPart(NamedTuple):
    """This rank's shard of a tensor, which may be a composite or plain."""

    shape: Shape  # of the global tensor
    tensor: torch.Tensor
    box: Box | None  # None if the rank is outside the mesh, or its shard is empty
    shard_shapes: set[Shape]  # the shapes of all the ranks' shards that are not empty
    is_even: bool
    on_mesh: tuple[Mesh, Layout] | None = None

    @staticmethod
    def of(name: str, tensor: torch.Tensor) -> LocalPart:
        shape = tuple(tensor.shape)
        if not tensors.is_dtensor(tensor):
            return LocalPart(shape, tensor, Box.whole(shape), {shape}, True)
        (local,) = tensors.local_tensors(tensor)
        _, (mesh, layout), shard = tensors.placer()(name, tensor, tuple(local.shape))
        if any(cut.parts != 1 for cuts in layout.cuts for cut in cuts):
            raise ShardingError(
                f"a shard of {name!r} is several boxes, and nothing says where the inner tensors "
                f"of a {type(local).__name__} divide between them; shard it with Shard"
            )
        counts = [math.prod(layout.mesh[a] for c in cuts for a in c.axes) for cuts in layout.cuts]
        is_even = not any(map(int.__mod__, shape, counts))
        shapes: set[Shape] = {()}
        for edges in layout.grid(shape).chunks:
            shapes = {(*start, edge) for start in shapes for edge in set(edges)}
        box = shard.pieces[0].box if shard is not None and shard.pieces else None
        if shard is not None and shard.shape == shape:  # even a tensor with no elements is stored
            box = Box.whole(shape)
        return LocalPart(shape, local, box, shapes, is_even, (mesh, layout))

    def inner_tensors(self) -> dict[str, torch.Tensor]:
        if tensors.is_composite(self.tensor):
            return wrappers.inner_tensors(self.tensor)
        return {DATA: wrappers.unwrapped(self.tensor)}

    def describe(self) -> Description:
        assert self.box is not None
        local, kind = self.tensor, type(self.tensor)
        is_composite = tensors.is_composite(local)
        block_size = getattr(local, "block_size", None)
        if isinstance(block_size, list | tuple) and all(type(edge) is int for edge in block_size):
            block_size = list(block_size)
        elif type(block_size) is not int:
            block_size = None
        return Description(
            f"{kind.__module__}.{kind.__name__}" if is_composite else PLAIN,
            self.shape,
            str(local.dtype),
            self.box.size,
            None if self.is_even else self.box.offset,
            {name: tuple(inner.shape) for name, inner in self.inner_tensors().items()},
            block_size,
            wrappers.settings(local) if is_composite else None,
        )


def _place(description: Description, name: str, box: Box) -> tuple[Shape, Box]:
    """The shape of the array that holds a shard's inner tensor, and that tensor's box in it."""
    inner = description.tensors[name]
    if description.offset is not None or box.size == description.shape or is_table(name):
        return inner, Box.whole(inner)
    counts = tuple(map(floordiv, description.shape, box.size))
    position = tuple(map(floordiv, box.offset, box.size))
    # If the inner dims are not the outer ones, the shards are joined along dim 0.
    if len(inner) != len(counts):
        inner = inner or (1,)
        position = (flat_index(position, counts), *(0 for _ in inner[1:]))
        counts = (math.prod(counts), *(1 for _ in inner[1:]))
    return tuple(map(mul, inner, counts)), Box(tuple(map(mul, inner, position)), inner)


@dataclass(frozen=True, eq=False)
class InnerShard:
    """An inner tensor, as this rank's box of the array that joins those of all the shards."""

    tensor: torch.Tensor
    shape: Shape
    box: Box
    on_mesh: tuple[Mesh, Layout]


def _inner_shard(part: LocalPart, inner: torch.Tensor, shape: Shape, box: Box) -> InnerShard:
    assert part.on_mesh is not None
    mesh, layout = part.on_mesh
    if inner.ndim != len(part.shape):  # every cut falls on its first dim, in row-major order
        first = tuple(cut for cuts in layout.cuts for cut in cuts)
        layout = Layout(layout.mesh, (first, *(() for _ in shape[1:])))
    return InnerShard(inner.detach().view(box.size), shape, box, (mesh, layout))


def to_tree(part: LocalPart) -> object:
    """What this rank saves."""
    tree = Group()
    if part.box is not None:
        description = part.describe()
        tree[SUBCLASS] = description.encode()
        for name, inner in part.inner_tensors().items():
            shape, box = _place(description, name, part.box)
            if shape == inner.shape or inner.is_meta:
                tree[name] = inner
            else:
                tree[name] = _inner_shard(part, inner, shape, box)
    return tree if part.is_even else PerRank(tree)


class StoredInner(NamedTuple):
    """One shard's inner tensor: a box of what is stored, if that is an array."""

    stored: object
    array_shape: Shape
    box: Box


class StoredShard(NamedTuple):
    description: Description
    box: Box
    members: dict[object, object]

    def inner(self, name: str) -> StoredInner:
        return StoredInner(self.members.get(name), *_place(self.description, name, self.box))


class StoredComposite:
    """The shards of a stored composite. Per-rank shards are read only as they are needed."""

    def __init__(self, stored: object, name: str, rank: int | None) -> None:
        self._stored, self._name, self._rank = stored, name, rank
        self._differs = False  # equal shards had different descriptions

    def _shard_of_rank(self, members: object) -> StoredShard | None:
        if not (is_dict(members) and is_subclass(members)):
            return None
        if type(text := members[SUBCLASS]) is RankValues:
            self._differs = True
            text = (
                text[self._rank] if self._rank is not None and self._rank in text else text.lowest
            )
        found = Description.decode(str(text), self._name)
        return StoredShard(
            found, Box(found.offset or (0,) * len(found.shard), found.shard), members
        )

    def described(self) -> Iterator[StoredShard]:
        """A shard for each description, beginning with this rank's."""
        stored = self._stored
        versions: Iterable[object] = [stored]
        if type(stored) is RankValues:
            own = [self._rank] if self._rank is not None and self._rank in stored else []
            versions = (stored[rank] for ranks in (own, stored) for rank in ranks)
        for members in versions:
            if (shard := self._shard_of_rank(members)) is not None:
                yield shard
            elif not is_dict(members) or members:  # only a rank with no shard stores an empty dict
                return

    def overlapping(self, box: Box) -> list[StoredShard]:
        found: dict[Box, StoredShard] = {}
        for shard in self.described():
            if self._differs and (self._rank is None or shard.box.size != box.size):
                raise Misfit(
                    "has settings that differed between the ranks that saved it; load it on the "
                    "sharding that it was saved with"
                )
            if shard.box == box:
                return [shard]
            if shard.description.offset is None:
                grid = shard.description.grid
                return [shard._replace(box=grid.box(at)) for at in grid.touched(box).points()]
            if shard.box.intersect(box).volume:
                found.setdefault(shard.box, shard)
        return list(found.values())


def find(stored: object, name: str, rank: int | None) -> tuple[StoredComposite, Description] | None:
    """None if something else is stored."""
    if isinstance(stored, Array):
        return None
    composite = StoredComposite(stored, name, rank)
    first = next(composite.described(), None)
    return None if first is None else (composite, first.description)
