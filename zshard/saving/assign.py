"""Rank 0's plan for a save's tensors: each one's grid, and which rank writes each chunk."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from zshard.coordination.coordinator import with_senders
from zshard.engine.scratch import NDArray
from zshard.errors import MismatchError, ShardingError, listing
from zshard.geometry.box import Box, Shape, unflatten
from zshard.geometry.grid import Grid, grid_of_shards
from zshard.geometry.layout import Layout
from zshard.handlers.shards import Mesh
from zshard.saving.merge import GlobalTensor, Holding, Ranks, union
from zshard.saving.messages import ArrayWriters, BoxWriter, Fingerprints, ToCompare
from zshard.spec.builder import CatalogBuilder
from zshard.spec.dtypes import DType
from zshard.spec.manifest import Catalog
from zshard.spec.values import Encoded
from zshard.tree.trees import Path, name_of

Tensors = tuple[tuple[Path, GlobalTensor], ...]


class _Coverage(NamedTuple):
    grid: Grid
    replicas: NDArray | None  # on one mesh: the ranks of each whole copy, a row each
    copies: dict[Box, Ranks]  # otherwise: the holders of each box


@lru_cache(maxsize=64)
def _replicas(mesh: Mesh, layout: Layout) -> NDArray:
    axes = layout.replica_axes
    ranks = np.moveaxis(np.reshape(mesh.ranks, layout.mesh), axes, range(len(axes)))
    return ranks.reshape(math.prod(layout.mesh[axis] for axis in axes), -1)


@lru_cache(maxsize=64)
def _all_present(mesh: Mesh, ranks: Ranks) -> bool:
    return set(mesh.ranks) <= set(ranks)


@lru_cache(maxsize=64)
def _as_array(ranks: Ranks) -> NDArray:
    return np.array(ranks)


def _boxes(holding: Holding) -> list[tuple[Box, Ranks]]:
    if holding.whole is not None:
        return [(Box.whole(holding.shape), holding.ranks)]
    if holding.on_mesh is None:
        return [(box, holding.ranks) for box in holding.boxes]
    mesh, layout = holding.on_mesh
    present = set(holding.ranks)
    return [
        (piece.box, (rank,))
        for index, rank in enumerate(mesh.ranks)
        if rank in present
        for piece in layout.shard(holding.shape, unflatten(index, layout.mesh)).pieces
    ]


def _coverage(name: str, holdings: Sequence[Holding]) -> _Coverage:
    first, ranks = holdings[0], union([holding.ranks for holding in holdings])
    if all(holding.whole is not None for holding in holdings):
        assert first.whole is not None
        return _Coverage(first.whole, None, {Box.whole(first.shape): ranks})
    if first.on_mesh is not None and all(holding.on_mesh == first.on_mesh for holding in holdings):
        mesh, layout = first.on_mesh
        if _all_present(mesh, ranks):
            return _Coverage(layout.grid(first.shape), _replicas(mesh, layout), {})
    holders: dict[Box, list[Ranks]] = {}
    for holding in holdings:
        for box, group in _boxes(holding):
            holders.setdefault(box, []).append(group)
    copies = {box: union(groups) for box, groups in holders.items() if box.volume}
    return _Coverage(grid_of_shards(name, first.shape, copies), None, copies)


class ArrayPlan(NamedTuple):
    """The plan for a state's tensors. Later saves reuse it, so nothing in it may be changed."""

    catalog: Catalog
    leaves: dict[str, Encoded]  # by node id: what stands for the tensor in the manifest's tree
    writers: list[ArrayWriters]  # in the catalog's order


class ArrayPlanner:
    """Plans a state's tensors from their descriptions. It sees no data and no plain values."""

    def __init__(self, tensors: Tensors, world_size: int) -> None:
        self._paths = {tensor.id: path for path, tensor in tensors}
        self._tensors = {tensor.id: tensor for _, tensor in tensors}
        self._world_size = world_size
        self._coverage: dict[str, _Coverage] = {}  # of the tensors whose shape and dtype agree
        self._last: tuple[Hashable, ArrayPlan] | None = None
        self.to_compare = ToCompare([])
        alike: dict[int, _Coverage] = {}  # by the id of the holdings, which similar tensors share
        for path, tensor in tensors:
            name, holdings = name_of(path), tensor.holdings
            if (coverage := alike.get(id(holdings)) or _checked_coverage(name, holdings)) is None:
                continue
            self._coverage[tensor.id] = alike[id(holdings)] = coverage
            repeated = any(len(ranks) > 1 for ranks in coverage.copies.values())
            if repeated and not all(holding.trusted for holding in holdings):
                self.to_compare.node_ids.append(tensor.id)

    def differing(self, replies: Sequence[Fingerprints]) -> frozenset[str]:
        """The whole tensors whose values differ between ranks. Shards that differ are an error."""
        found = set()
        distinct = [reply.tensors for reply, _ in with_senders(replies)]
        for node_id, *fingerprints in zip(self.to_compare.node_ids, *distinct, strict=True):
            boxes = {box for fingerprint in fingerprints for box in fingerprint}
            if len({box.offset for box in boxes}) == len(boxes):
                continue
            if any(holding.whole is None for holding in self._tensors[node_id].holdings):
                raise MismatchError(
                    f"several ranks hold the same box of {name_of(self._paths[node_id])!r}, with "
                    "different values. If they are different tensors, give them different names"
                )
            found.add(node_id)
        return frozenset(found)

    def plan(self, differing: frozenset[str], compression: str | None) -> ArrayPlan:
        """The plan for all tensors but those whose values, shape or dtype differ between ranks."""
        if self._last is None or self._last[0] != (differing, compression):
            self._last = (differing, compression), self._plan(differing, compression)
        return self._last[1]

    def _plan(self, differing: frozenset[str], compression: str | None) -> ArrayPlan:
        shared = {n: self._tensors[n] for n in self._coverage if n not in differing}
        builder, leaves = CatalogBuilder[str](Catalog(), compression), {}
        for node_id in shared:
            tensor, path = _original(shared[node_id], shared), self._paths[node_id]
            dtype, framework = next((h.dtype, h.framework) for h in tensor.holdings if h.dtype)
            grid = self._coverage[tensor.id].grid
            leaves[node_id] = builder.array(tensor.id, path, dtype, grid, framework)
        entries = builder.arrays()
        load = np.zeros(self._world_size)  # the bytes that each rank has been given to write
        # Giving the largest first, each to its least loaded holder, spreads the writes evenly.
        by_size = sorted(entries, key=lambda node_id: -entries[node_id].spec.nbytes)
        writers = {n: _writers(n, self._coverage[n], entries[n].spec.dtype, load) for n in by_size}
        return ArrayPlan(builder.catalog, leaves, [writers[node_id] for node_id in entries])


def _checked_coverage(name: str, holdings: Sequence[Holding]) -> _Coverage | None:
    """None for a whole tensor whose shape or dtype varies by rank. Each rank stores its own."""
    shapes = {holding.shape for holding in holdings}
    found = {holding.dtype.name for holding in holdings if holding.dtype}
    if len(shapes) > 1 or len(found) > 1:
        if all(holding.whole is not None for holding in holdings):
            return None
        raise MismatchError(
            f"ranks disagree about {name!r}: they give it shapes {listing(sorted(shapes))} "
            f"and dtypes {listing(sorted(found))}"
        )
    coverage = _coverage(name, holdings)
    if not found:
        raise ShardingError(f"no rank holds a shard of {name!r}, so it has no dtype")
    return coverage


def _original(tensor: GlobalTensor, among: dict[str, GlobalTensor]) -> GlobalTensor:
    """The earlier tensor that this one is tied to on all its ranks, or else this one."""
    firsts = {holding.tied_to for holding in tensor.holdings}
    return among.get(firsts.pop() or "", tensor) if len(firsts) == 1 else tensor


def _writers(node_id: str, coverage: _Coverage, dtype: DType, load: NDArray) -> ArrayWriters:
    """Choose an array's writers, and add to their load."""
    if coverage.replicas is not None and coverage.replicas.shape == (1, len(load)):
        return ArrayWriters(node_id, 0, [])  # it adds the same load to every rank
    if coverage.replicas is not None:
        replica = int(load[coverage.replicas].max(axis=1).argmin())
        ranks = coverage.replicas[replica]
        load[ranks] += _weight(coverage.grid.shape, dtype) / len(ranks)
        return ArrayWriters(node_id, replica, [])
    shared_boxes = []
    for box, holders in coverage.copies.items():
        writer = holders[0]
        if len(holders) > 1:
            writer = holders[int(load[_as_array(holders)].argmin())]
            shared_boxes.append(BoxWriter(box.offset, writer))
        load[writer] += _weight(box.size, dtype)
    return ArrayWriters(node_id, None, shared_boxes)


def _weight(shape: Shape, dtype: DType) -> int:
    return math.prod(shape) * dtype.itemsize + 4096  # tiny tensors still take a file each
