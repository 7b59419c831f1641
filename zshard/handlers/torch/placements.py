"""Where a DTensor's shards lie. torch's own offset helpers are wrong for uneven FSDP2 over TP."""

from __future__ import annotations

import math
import weakref
from functools import lru_cache
from typing import Any

from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor import Shard as ShardPlacement
from torch.distributed.tensor.placement_types import _StridedShard

from zshard.errors import ShardingError
from zshard.geometry.box import Shape
from zshard.geometry.layout import Cut, Layout, Shard
from zshard.handlers.shards import Mesh

# By the id of a DeviceMesh: its ranks, its shape, and this rank's coordinate.
_meshes: dict[int, tuple[Mesh, Shape, Shape | None]] = {}


def _remember(mesh: Any) -> tuple[Mesh, Shape, Shape | None]:
    at = mesh.get_coordinate()
    ranks = Mesh(tuple(mesh.mesh.flatten().tolist()))
    known = _meshes[id(mesh)] = ranks, tuple(mesh.shape), None if at is None else tuple(at)
    weakref.finalize(mesh, _meshes.pop, id(mesh), None)
    return known


def describe(name: str, tensor: DTensor) -> tuple[tuple[Mesh, Layout], Shard | None]:
    """A DTensor's mesh and layout, and this rank's shard, which is None outside the mesh."""
    spec = tensor._spec
    shape, order = tuple(spec.shape), getattr(spec, "shard_order", None)
    place = _meshes.get(id(spec.mesh)) or _remember(spec.mesh)
    try:
        on_mesh, shard = _place(*place, spec.placements, order, shape)
    except ShardingError as error:
        raise ShardingError(f"{name!r} has placements {spec.placements}: {error}") from None
    if shard is None:
        return on_mesh, None
    local = tuple(tensor._local_tensor.shape)
    if shard.shape != local and (shard.pieces or all(local)):
        raise ShardingError(
            f"{name!r}, of shape {shape} and placements {spec.placements}, should have local shape "
            f"{shard.shape} on this rank but has {local}; give its true boxes with zshard.Sharded"
        )
    return on_mesh, shard


@lru_cache(maxsize=256)  # a model has few distinct shapes
def _place(
    mesh: Mesh, sizes: Shape, at: Shape | None, placements: Any, order: Any, shape: Shape
) -> tuple[tuple[Mesh, Layout], Shard | None]:
    layout = _layout(sizes, placements, order, len(shape))
    return (mesh, layout), None if at is None else layout.shard(shape, at)


def _layout(mesh: Shape, placements: tuple[Any, ...], order: Any, ndim: int) -> Layout:
    axes: list[list[int]] = [[] for _ in range(ndim)]
    for axis, placement in enumerate(placements):
        if isinstance(placement, ShardPlacement | _StridedShard):
            axes[placement.dim].append(axis)
        elif not isinstance(placement, Replicate):
            raise ShardingError(
                f"{placement} is not a part of the final value; "
                "redistribute it to Shard or Replicate first"
            )
    for entry in order or ():
        axes[entry.tensor_dim] = list(entry.mesh_dims)
    return Layout(mesh, tuple(_cuts(mesh, placements, dim_axes) for dim_axes in axes))


def _cuts(mesh: Shape, placements: tuple[Any, ...], axes: list[int]) -> tuple[Cut, ...]:
    strided = [axis for axis in axes if isinstance(placements[axis], _StridedShard)]
    if not strided:
        return tuple(Cut((axis,)) for axis in axes)
    if len(strided) > 1:
        raise ShardingError(
            "two strided shards on one dim mean different things to FSDP2 and to "
            "distribute_tensor; give its boxes with zshard.Sharded"
        )
    (axis,) = strided
    factor, at = int(placements[axis].split_factor), axes.index(axis)
    if factor == math.prod(mesh[later] for later in axes[at + 1 :]):
        # FSDP2 over TP: the later axes split first, and this one splits their pieces.
        return tuple(Cut((each,)) for each in (*axes[:at], *axes[at + 1 :], axis))
    return tuple(Cut((each,), factor if each == axis else 1) for each in axes)
