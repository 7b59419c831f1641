"""Where a DTensor's shards lie. torch's own offset helpers are wrong for uneven FSDP2 over TP."""

from __future__ import annotations

import math
import weakref
from functools import lru_cache
from typing import NamedTuple

from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate
from torch.distributed.tensor import Shard as ShardPlacement

from zshard.errors import ShardingError
from zshard.geometry.box import Shape
from zshard.geometry.layout import Cut, Layout, Shard
from zshard.handlers.shards import Mesh
from zshard.handlers.torch import compat

Placements = tuple[Placement, ...]
SplitOrders = tuple[compat.SplitOrder, ...]


class Placed(NamedTuple):
    shape: Shape  # of the global tensor
    on_mesh: tuple[Mesh, Layout]
    shard: Shard | None  # of this rank; None if it is outside the mesh


class _MeshPosition(NamedTuple):
    mesh: Mesh
    sizes: Shape
    coordinate: Shape | None  # of this rank; None if it is outside the mesh


# By the id of a DeviceMesh, because asking one for its ranks is slow.
_positions: dict[int, _MeshPosition] = {}


def _cache_position(mesh: DeviceMesh) -> _MeshPosition:
    at = mesh.get_coordinate()
    ranks = Mesh(tuple(mesh.mesh.flatten().tolist()))
    position = _MeshPosition(ranks, tuple(mesh.shape), None if at is None else tuple(at))
    _positions[id(mesh)] = position
    weakref.finalize(mesh, _positions.pop, id(mesh), None)
    return position


def describe(name: str, tensor: DTensor, local: Shape) -> Placed:
    """`local` is the shape of its local tensor, which must be that of this rank's shard."""
    spec = compat.dtensor_spec(tensor)
    position = _positions.get(id(spec.mesh)) or _cache_position(spec.mesh)
    try:
        placed = _place(position, spec.placements, compat.split_orders(spec), tuple(spec.shape))
    except ShardingError as error:
        raise ShardingError(f"{name!r} has placements {spec.placements}: {error}") from None
    shape, _, shard = placed
    if shard is not None and shard.shape != local and (shard.pieces or all(local)):
        raise ShardingError(
            f"{name!r}, of shape {shape} and placements {spec.placements}, should have local shape "
            f"{shard.shape} on this rank but has {local}; give its true boxes with zshard.Sharded"
        )
    return placed


@lru_cache(maxsize=256)  # a model has few distinct shapes
def _place(
    position: _MeshPosition, placements: Placements, orders: SplitOrders, shape: Shape
) -> Placed:
    layout, at = _layout(position.sizes, placements, orders, len(shape)), position.coordinate
    return Placed(shape, (position.mesh, layout), None if at is None else layout.shard(shape, at))


def _layout(mesh: Shape, placements: Placements, orders: SplitOrders, ndim: int) -> Layout:
    axes: list[list[int]] = [[] for _ in range(ndim)]
    for axis, placement in enumerate(placements):
        if isinstance(placement, ShardPlacement) or compat.is_strided_shard(placement):
            axes[placement.dim].append(axis)
        elif not isinstance(placement, Replicate):
            raise ShardingError(
                f"{placement} is not a part of the final value; "
                "redistribute it to Shard or Replicate first"
            )
    for order in orders:
        axes[order.tensor_dim] = list(order.mesh_dims)
    return Layout(mesh, tuple(_cuts(mesh, placements, dim_axes) for dim_axes in axes))


def _cuts(mesh: Shape, placements: Placements, axes: list[int]) -> tuple[Cut, ...]:
    strided = {axis: each for axis in axes if compat.is_strided_shard(each := placements[axis])}
    if not strided:
        return tuple(Cut((axis,)) for axis in axes)
    if len(strided) > 1:
        raise ShardingError(
            "two strided shards on one dim mean different things to FSDP2 and to "
            "distribute_tensor; give its boxes with zshard.Sharded"
        )
    ((axis, placement),) = strided.items()
    factor, at = int(placement.split_factor), axes.index(axis)
    if factor == math.prod(mesh[later] for later in axes[at + 1 :]):
        # FSDP2 over TP: the later axes split first, and this one splits their pieces.
        return tuple(Cut((each,)) for each in (*axes[:at], *axes[at + 1 :], axis))
    return tuple(Cut((each,), factor if each == axis else 1) for each in axes)
