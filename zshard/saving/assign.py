"""The coordinator's plan for a save: each tensor's grid, and which rank writes each chunk."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from zshard.engine.scratch import NDArray
from zshard.errors import MismatchError, ShardingError, listing
from zshard.geometry.box import Box, Shape, unflatten
from zshard.geometry.grid import Grid, grid_of_shards
from zshard.geometry.layout import Layout
from zshard.handlers.shards import Mesh
from zshard.saving.merge import Claim, Ranks, Sidecar, Tensor, union
from zshard.spec import manifest
from zshard.spec.dtypes import DType
from zshard.spec.manifest import Catalog
from zshard.spec.values import Json
from zshard.tree import trees
from zshard.tree.trees import Path, name_of


class SavePlan(NamedTuple):
    catalog: Catalog
    tree: Any  # as the manifest will hold it
    # For each array, its node's id and who writes it: {"replica": n} for the nth copy on its mesh,
    # or {"copies": [[offset, rank], ...]} for the boxes that have more than one holder.
    arrays: list[tuple[str, Json]]
    # For each value in the rank documents, its node's id and its writer, or None for every holder.
    asides: list[tuple[str, int | None]]
    disagreements: list[str]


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


def _boxes(claim: Claim) -> list[tuple[Box, Ranks]]:
    if claim.whole is not None:
        return [(Box.whole(claim.shape), claim.ranks)]
    if claim.on_mesh is None:
        return [(box, claim.ranks) for box in claim.boxes]
    mesh, layout = claim.on_mesh
    present = set(claim.ranks)
    return [
        (piece.box, (rank,))
        for index, rank in enumerate(mesh.ranks)
        if rank in present
        for piece in layout.shard(claim.shape, unflatten(index, layout.mesh)).pieces
    ]


def _coverage(name: str, claims: list[Claim]) -> _Coverage:
    first, ranks = claims[0], union([claim.ranks for claim in claims])
    if all(claim.whole is not None for claim in claims):
        assert first.whole is not None
        return _Coverage(first.whole, None, {Box.whole(first.shape): ranks})
    if first.on_mesh is not None and all(claim.on_mesh == first.on_mesh for claim in claims):
        mesh, layout = first.on_mesh
        if _all_present(mesh, ranks):
            return _Coverage(layout.grid(first.shape), _replicas(mesh, layout), {})
    holders: dict[Box, list[Ranks]] = {}
    for claim in claims:
        for box, held_by in _boxes(claim):
            holders.setdefault(box, []).append(held_by)
    copies = {box: union(groups) for box, groups in holders.items() if box.volume}
    return _Coverage(grid_of_shards(name, first.shape, copies), None, copies)


class Planner:
    """Plans in two steps, between which the ranks checksum the tensors in `to_compare`."""

    def __init__(self, merged: Any, world_size: int) -> None:
        self._merged = merged
        self._load = np.zeros(world_size)
        self._coverage: dict[Tensor, _Coverage] = {}
        self._differing: set[str] = set()
        self._names: dict[str, str] = {}
        self.to_compare: list[str] = []
        self._tensors = {t.id: t for _, t in trees.leaves(merged) if isinstance(t, Tensor)}
        for path, leaf in trees.leaves(merged):
            if isinstance(leaf, Tensor):
                self._survey(name_of(path), leaf)

    def _survey(self, name: str, tensor: Tensor) -> None:
        claims = tensor.claims
        self._names[tensor.id] = name
        shapes = {claim.shape for claim in claims}
        found = {claim.dtype.name for claim in claims if claim.dtype}
        if len(shapes) > 1 or len(found) > 1:
            if all(claim.whole is not None for claim in claims):
                self._differing.add(tensor.id)
                return
            raise MismatchError(
                f"ranks disagree about {name!r}: they give it shapes {listing(sorted(shapes))} "
                f"and dtypes {listing(sorted(found))}"
            )
        coverage = self._coverage[tensor] = _coverage(name, claims)
        if not found:
            raise ShardingError(f"no rank holds a shard of {name!r}, so it has no dtype")
        repeated = any(len(ranks) > 1 for ranks in coverage.copies.values())
        if repeated and not all(claim.trusted for claim in claims):
            self.to_compare.append(tensor.id)

    def compare(self, replies: Sequence[list[Json]]) -> None:
        """Take each rank's fingerprints of `to_compare`, with None for what it lacks."""
        distinct = list({id(reply): reply for reply in replies}.values())
        for node_id, prints in zip(self.to_compare, zip(*distinct, strict=True), strict=True):
            pieces = {(tuple(at), checksum) for each in prints for at, checksum in each or ()}
            if len({at for at, _ in pieces}) == len(pieces):
                continue
            if any(claim.whole is None for claim in self._tensors[node_id].claims):
                raise MismatchError(
                    f"several ranks hold the same box of {self._names[node_id]!r}, with different "
                    "values. If they are different tensors, give them different names"
                )
            self._differing.add(node_id)

    def _original(self, tensor: Tensor) -> Tensor:
        """The tensor that this one is a second name for on all its holders, or else itself."""
        firsts = {claim.tied_to for claim in tensor.claims}
        original = self._tensors.get(firsts.pop() or "") if len(firsts) == 1 else None
        if original is None or original.id in self._differing:
            return tensor
        return original

    def plan(self, save_id: str, compression: str | None) -> SavePlan:
        plan = SavePlan(Catalog(save_id), None, [], [], [])
        numbers: dict[Tensor, int] = {}

        def node(path: Path, leaf: Any) -> Any:
            if isinstance(leaf, Tensor) and leaf.id in self._differing:
                leaf = Sidecar(
                    leaf.id, union([claim.ranks for claim in leaf.claims]), disagreed=True
                )
            if isinstance(leaf, Sidecar):
                plan.disagreements.extend([name_of(path) or "the state"] if leaf.disagreed else [])
                plan.asides.append((leaf.id, leaf.ranks[0] if leaf.shared else None))
                if leaf.shared:
                    return manifest.large_value_node(len(plan.asides) - 1, leaf.ranks[0])
                return manifest.per_rank_node(len(plan.asides) - 1, leaf.ranks)
            if not isinstance(leaf, Tensor):
                return leaf
            if (tensor := self._original(leaf)) not in numbers:
                dtype, framework = next((c.dtype, c.framework) for c in tensor.claims if c.dtype)
                grid = self._coverage[tensor].grid
                numbers[tensor] = plan.catalog.add(path, dtype, grid, framework, compression)
            return manifest.array_node(numbers[tensor])

        tree = trees.map_leaves(node, self._merged)
        specs = {tensor: plan.catalog.entries[number].spec for tensor, number in numbers.items()}
        # Largest first, each to its least loaded holder, spreads the writes evenly.
        by_size = sorted(specs, key=lambda tensor: -specs[tensor].nbytes)
        writers = {t: self._writers(self._coverage[t], specs[t].dtype) for t in by_size}
        return plan._replace(tree=tree, arrays=[(t.id, writers[t]) for t in numbers])

    def _writers(self, coverage: _Coverage, dtype: DType) -> Json:
        if coverage.replicas is not None and coverage.replicas.shape == (1, len(self._load)):
            return {"replica": 0}  # it weighs on every rank alike
        if coverage.replicas is not None:
            replica = int(self._load[coverage.replicas].max(axis=1).argmin())
            ranks = coverage.replicas[replica]
            self._load[ranks] += _weight(coverage.grid.shape, dtype) / len(ranks)
            return {"replica": replica}
        copies = []
        for box, holders in coverage.copies.items():
            writer = holders[0]
            if len(holders) > 1:
                writer = holders[int(self._load[_as_array(holders)].argmin())]
                copies.append([box.offset, writer])
            self._load[writer] += _weight(box.size, dtype)
        return {"copies": copies}


def _weight(shape: Shape, dtype: DType) -> int:
    return math.prod(shape) * dtype.itemsize + 4096  # tiny tensors still take a file each
