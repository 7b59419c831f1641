"""The one tree that the ranks' local plans make together.

Ranks mostly send the same descriptions, and rank 0 parses each distinct one once. So its work
hardly grows with the number of ranks.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

from zshard.coordination.coordinator import with_senders
from zshard.geometry.box import Box, Shape
from zshard.geometry.grid import Grid
from zshard.geometry.layout import Layout
from zshard.handlers.shards import Mesh
from zshard.saving import descriptions
from zshard.saving.descriptions import (
    ROOT,
    ContainerNode,
    Description,
    LargeValueNode,
    PerRankNode,
    TensorNode,
    ValueNode,
)
from zshard.saving.messages import LocalPlan
from zshard.spec import dtypes, values
from zshard.spec.dtypes import DType
from zshard.spec.manifest import Framework
from zshard.spec.values import Encoded
from zshard.tree import trees

Ranks = tuple[int, ...]


class Holding(NamedTuple):
    """What some ranks hold of a tensor: all of it, their places on a mesh, or listed boxes."""

    ranks: Ranks
    shape: Shape
    dtype: DType | None
    framework: Framework
    trusted: bool = False
    tied_to: str | None = None
    whole: Grid | None = None
    # The mesh's ranks are numbered within the save. Those outside it are -1.
    on_mesh: tuple[Mesh, Layout] | None = None
    boxes: tuple[Box, ...] = ()


class GlobalTensor(NamedTuple):
    """All that planning knows of a tensor. It compares by value, so that plans can be cached."""

    id: str
    holdings: tuple[Holding, ...]

    @property
    def ranks(self) -> Ranks:
        return union([holding.ranks for holding in self.holdings])


@dataclass(eq=False)
class Sidecar:
    """A subtree that goes in the rank documents: one copy if `shared`, else one for each rank."""

    id: str
    ranks: Ranks
    shared: bool = False
    disagreed: bool = False


def merge(plans: Sequence[LocalPlan]) -> object:
    """One tree from every rank's plan. Its leaves are `GlobalTensor`, `Sidecar` and `Encoded`."""
    return _Merger(plans).node(ROOT)


# Meshes compare by identity, so later saves need the same one.
_mesh_of = lru_cache(maxsize=64)(Mesh)


class _Merger:
    def __init__(self, plans: Sequence[LocalPlan]) -> None:
        groups = [ranks for _, ranks in with_senders(plans)]
        self._meshes: dict[str, Mesh] = {}
        groups_with: dict[tuple[str, str], list[int]] = defaultdict(list)
        for group, ranks in enumerate(groups):
            plan = plans[ranks[0]]
            for described in plan.descriptions.items():
                groups_with[described].append(group)
            for mesh_id in plan.meshes.keys() - self._meshes.keys():
                self._meshes[mesh_id] = _mesh_of(plan.meshes[mesh_id])

        @cache
        def ranks_of(members: tuple[int, ...]) -> Ranks:
            return tuple(sorted({rank for group in members for rank in groups[group]}))

        self._decode = cache(descriptions.decode)
        # For each node, its distinct descriptions and the ranks that sent each.
        self._senders: dict[str, dict[str, Ranks]] = defaultdict(dict)
        self._children: dict[str, dict[str, None]] = defaultdict(dict)
        self._holdings: dict[Hashable, tuple[Holding, ...]] = {}  # shared by similar tensors
        for (node_id, text), members in groups_with.items():
            self._add(node_id, text, ranks_of(tuple(members)))

    def _add(self, node_id: str, text: str, ranks: Ranks) -> None:
        self._children[descriptions.parent_id(node_id)][node_id] = None
        known = self._senders[node_id].get(text)
        self._senders[node_id][text] = ranks if known is None else union([known, ranks])

    def node(self, node_id: str) -> object:
        texts = tuple(self._senders[node_id].items())
        if holdings := self._holdings.get(texts):
            return GlobalTensor(node_id, holdings)
        versions = [(self._decode(text), ranks) for text, ranks in texts]
        tensors = [(each, ranks) for each, ranks in versions if isinstance(each, TensorNode)]
        if len(tensors) == len(versions):
            self._holdings[texts] = tuple(self._holding(each, ranks) for each, ranks in tensors)
            return GlobalTensor(node_id, self._holdings[texts])
        (first, _), *others = versions
        if not others and isinstance(first, ValueNode):
            return Encoded(first.value)
        if (container := self._container(node_id, versions)) is not None:
            return container
        shared = not others and isinstance(first, LargeValueNode)
        declared = any(isinstance(each, PerRankNode) for each, _ in versions)
        ranks = union([ranks for _, ranks in versions])
        return Sidecar(node_id, ranks, shared, disagreed=not shared and not declared)

    def _container(self, node_id: str, versions: list[tuple[Description, Ranks]]) -> object:
        """The merged container, or None if these versions of a node do not make one."""
        containers = [each for each, _ in versions if isinstance(each, ContainerNode)]
        if not containers:
            return None
        if len(versions) > 1 and any(each.length is not None for each in containers):
            return None  # only dicts merge when they differ
        plain_dicts = []
        for each, ranks in versions:
            if isinstance(each, ContainerNode):
                continue
            value = each.value if isinstance(each, ValueNode) else None
            if (members := descriptions.members_of_value(node_id, value)) is None:
                return None
            plain_dicts.append((members, ranks))
        for members, ranks in plain_dicts:
            for child_id, member in members.items():
                self._add(child_id, descriptions.encode(ValueNode(member)), ranks)
        children = [(descriptions.key_of(c), self.node(c)) for c in self._children[node_id]]
        return trees.rebuild(values.decode(containers[0].empty), children)

    def _holding(self, node: TensorNode, ranks: Ranks) -> Holding:
        dtype = None if node.dtype is None else dtypes.named(node.dtype)
        holding = Holding(ranks, node.shape, dtype, node.framework, node.trusted, node.tied_to)
        if node.on_mesh is not None:
            mesh = self._meshes[node.on_mesh.mesh_id]
            return holding._replace(on_mesh=(mesh, node.on_mesh.layout))
        if node.boxes is not None:
            return holding._replace(boxes=node.boxes)
        cuts = node.chunk_starts or [()] * len(node.shape)
        return holding._replace(whole=Grid.from_cuts(node.shape, cuts))


def union(groups: Sequence[Ranks]) -> Ranks:
    return groups[0] if len(groups) == 1 else tuple(sorted(set().union(*groups)))
