"""Describing one rank's captured state to rank 0."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Sequence
from functools import lru_cache

from zshard.geometry.box import Shape
from zshard.handlers.markers import PerRankTree
from zshard.handlers.shards import LocalShards, Mesh
from zshard.saving import descriptions
from zshard.saving.descriptions import (
    ROOT,
    ContainerNode,
    LargeValueNode,
    OnMesh,
    PerRankNode,
    TensorNode,
    ValueNode,
)
from zshard.saving.messages import LocalPlan
from zshard.spec import values
from zshard.spec.builder import fits_inline
from zshard.spec.values import Encoded, canonical
from zshard.tree import trees
from zshard.tree.selection import Unmatched


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


@lru_cache(maxsize=256)  # a model has few distinct shapes
def _encode_tensor(description: TensorNode) -> str:
    return descriptions.encode(description)


_DICT = descriptions.encode(ContainerNode(values.encode({}), None))


def _encode_container(node: object, length: int) -> str:
    if type(node) in (dict, trees.Group):  # other types have more to store, such as a factory
        return _DICT
    empty = values.encode(trees.rebuild(node, ()))
    return descriptions.encode(ContainerNode(empty, None if type(node) in trees.DICTS else length))


def _encode_value(node: Encoded) -> str:
    text = canonical(node.json)
    return descriptions.encode(
        ValueNode(node.json) if fits_inline(text) else LargeValueNode(_digest(text))
    )


class LocalPlanner:
    """Gives each node of a captured tree an id, by which the global plan then refers to it."""

    def __init__(self, tree: object, members: Sequence[int]) -> None:
        self._rank_of = {member: rank for rank, member in enumerate(members)}
        self._nodes: dict[str, object] = {}
        self._descriptions: dict[str, str] = {}
        self._mesh_ids: dict[Mesh, str] = {}
        self._meshes: dict[str, Shape] = {}
        self._first_view: dict[Hashable, str] = {}
        self._values: dict[int, str] = {}  # by id, since one value may have many names
        self._add(ROOT, tree)

    def plan(self, unmatched: Unmatched) -> LocalPlan:
        return LocalPlan(self._descriptions, self._meshes, unmatched)

    def find(self, node_id: str) -> object:
        """The node with this id, or None if this rank has none."""
        if node_id in self._nodes or node_id == ROOT:
            return self._nodes.get(node_id)
        parent_id = descriptions.parent_id(node_id)
        if isinstance(parent := self.find(parent_id), Encoded):
            members = descriptions.members_of_value(parent_id, parent.json) or {}
            return Encoded(members[node_id]) if node_id in members else None
        return None

    def _add(self, node_id: str, node: object) -> None:
        self._nodes[node_id] = node
        members = []
        if isinstance(node, LocalShards):
            text = _encode_tensor(self._tensor(node_id, node))
        elif isinstance(node, PerRankTree):
            text = descriptions.encode(PerRankNode())
        elif isinstance(node, Encoded):
            text = self._values[id(node)] = self._values.get(id(node)) or _encode_value(node)
        else:
            members = list(trees.children(node) or ())
            text = _encode_container(node, len(members))
        self._descriptions[node_id] = text
        for key, member in members:
            self._add(descriptions.child_id(node_id, key), member)

    def _tensor(self, node_id: str, shards: LocalShards) -> TensorNode:
        first = self._first_view.setdefault(shards.memory, node_id)
        tied_to = None if first == node_id else first
        dtype = None if shards.dtype is None else shards.dtype.name
        facts = shards.shape, dtype, shards.framework, shards.trusted, tied_to
        if shards.on_mesh is not None:
            mesh, layout = shards.on_mesh
            return TensorNode(*facts, on_mesh=OnMesh(self._mesh_id(mesh), layout))
        if not shards.whole:
            return TensorNode(*facts, boxes=tuple(piece.box for piece in shards.pieces))
        if shards.lazy is not None:
            return TensorNode(*facts, chunk_starts=tuple(map(tuple, shards.lazy.grid.starts)))
        return TensorNode(*facts)

    def _mesh_id(self, mesh: Mesh) -> str:
        if mesh not in self._mesh_ids:
            ranks = tuple(self._rank_of.get(rank, -1) for rank in mesh.ranks)
            self._mesh_ids[mesh] = _digest(canonical(ranks))
            self._meshes[self._mesh_ids[mesh]] = ranks
        return self._mesh_ids[mesh]
