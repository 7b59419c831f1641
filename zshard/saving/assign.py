"""Rank 0's plan for a save: each tensor's grid, and which rank writes each chunk."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from zshard.engine.scratch import NDArray
from zshard.errors import MismatchError, ShardingError, listing
from zshard.geometry.box import Box, Shape, unflatten
from zshard.geometry.grid import Grid, grid_of_shards
from zshard.geometry.layout import Layout
from zshard.handlers.shards import Mesh
from zshard.saving.merge import GlobalTensor, Holding, Ranks, Sidecar, union
from zshard.saving.messages import (
    ArrayWriters,
    Assignments,
    BoxWriter,
    Fingerprints,
    SidecarWriter,
    ToCompare,
)
from zshard.spec.builder import ManifestBuilder
from zshard.spec.dtypes import DType
from zshard.tree import trees
from zshard.tree.trees import Path, name_of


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


def _coverage(name: str, holdings: list[Holding]) -> _Coverage:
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


class GlobalPlanner:
    """Plans in two steps, between which the ranks checksum the tensors in `to_compare`."""

    def __init__(self, merged: object, world_size: int) -> None:
        self._merged = merged
        self._load = np.zeros(world_size)  # the bytes that each rank has been given to write
        self._coverage: dict[GlobalTensor, _Coverage] = {}
        self._differing: set[str] = set()
        self._names: dict[str, str] = {}
        self.to_compare = ToCompare([])
        self._tensors = {t.id: t for _, t in trees.leaves(merged) if isinstance(t, GlobalTensor)}
        for path, leaf in trees.leaves(merged):
            if isinstance(leaf, GlobalTensor):
                self._survey(name_of(path), leaf)

    def _survey(self, name: str, tensor: GlobalTensor) -> None:
        holdings = tensor.holdings
        self._names[tensor.id] = name
        shapes = {holding.shape for holding in holdings}
        found = {holding.dtype.name for holding in holdings if holding.dtype}
        if len(shapes) > 1 or len(found) > 1:
            if all(holding.whole is not None for holding in holdings):
                self._differing.add(tensor.id)
                return
            raise MismatchError(
                f"ranks disagree about {name!r}: they give it shapes {listing(sorted(shapes))} "
                f"and dtypes {listing(sorted(found))}"
            )
        coverage = self._coverage[tensor] = _coverage(name, holdings)
        if not found:
            raise ShardingError(f"no rank holds a shard of {name!r}, so it has no dtype")
        repeated = any(len(ranks) > 1 for ranks in coverage.copies.values())
        if repeated and not all(holding.trusted for holding in holdings):
            self.to_compare.node_ids.append(tensor.id)

    def compare(self, replies: Sequence[Fingerprints]) -> None:
        """Note which whole tensors differ between ranks. Shards that differ are an error."""
        distinct = {id(reply): reply.tensors for reply in replies}.values()
        for node_id, *fingerprints in zip(self.to_compare.node_ids, *distinct, strict=True):
            boxes = {box for fingerprint in fingerprints for box in fingerprint}
            if len({box.offset for box in boxes}) == len(boxes):
                continue
            if any(holding.whole is None for holding in self._tensors[node_id].holdings):
                raise MismatchError(
                    f"several ranks hold the same box of {self._names[node_id]!r}, with different "
                    "values. If they are different tensors, give them different names"
                )
            self._differing.add(node_id)

    def _original(self, tensor: GlobalTensor) -> GlobalTensor:
        """The tensor that this one is a second name for on all its holders, or else itself."""
        firsts = {holding.tied_to for holding in tensor.holdings}
        original = self._tensors.get(firsts.pop() or "") if len(firsts) == 1 else None
        if original is None or original.id in self._differing:
            return tensor
        return original

    def plan(self, manifest: ManifestBuilder[GlobalTensor]) -> Assignments:
        """Put the tree and its arrays in the manifest, and say who writes them."""
        sidecars: list[SidecarWriter] = []
        disagreements: list[str] = []

        def node(path: Path, leaf: object) -> object:
            if isinstance(leaf, GlobalTensor) and leaf.id in self._differing:
                leaf = Sidecar(leaf.id, leaf.ranks, disagreed=True)
            if isinstance(leaf, Sidecar):
                if leaf.disagreed:
                    disagreements.append(name_of(path) or "the state")
                rank = leaf.ranks[0] if leaf.shared else None
                added = (
                    manifest.per_rank(leaf.ranks) if rank is None else manifest.large_value(rank)
                )
                sidecars.append(SidecarWriter(leaf.id, added.number, rank))
                return added
            if not isinstance(leaf, GlobalTensor):
                return leaf
            tensor = self._original(leaf)
            dtype, framework = next((h.dtype, h.framework) for h in tensor.holdings if h.dtype)
            return manifest.array(tensor, path, dtype, self._coverage[tensor].grid, framework)

        manifest.tree = trees.map_leaves(node, self._merged)
        entries = manifest.arrays()
        # Giving the largest first, each to its least loaded holder, spreads the writes evenly.
        by_size = sorted(entries, key=lambda tensor: -entries[tensor].spec.nbytes)
        writers = {tensor: self._writers(tensor, entries[tensor].spec.dtype) for tensor in by_size}
        return Assignments([writers[tensor] for tensor in entries], sidecars, disagreements)

    def _writers(self, tensor: GlobalTensor, dtype: DType) -> ArrayWriters:
        coverage = self._coverage[tensor]
        if coverage.replicas is not None and coverage.replicas.shape == (1, len(self._load)):
            return ArrayWriters(tensor.id, 0, [])  # it adds the same load to every rank
        if coverage.replicas is not None:
            replica = int(self._load[coverage.replicas].max(axis=1).argmin())
            ranks = coverage.replicas[replica]
            self._load[ranks] += _weight(coverage.grid.shape, dtype) / len(ranks)
            return ArrayWriters(tensor.id, replica, [])
        shared_boxes = []
        for box, holders in coverage.copies.items():
            writer = holders[0]
            if len(holders) > 1:
                writer = holders[int(self._load[_as_array(holders)].argmin())]
                shared_boxes.append(BoxWriter(box.offset, writer))
            self._load[writer] += _weight(box.size, dtype)
        return ArrayWriters(tensor.id, None, shared_boxes)


def _weight(shape: Shape, dtype: DType) -> int:
    return math.prod(shape) * dtype.itemsize + 4096  # tiny tensors still take a file each
