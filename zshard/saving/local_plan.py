"""What each rank tells the coordinator about its state: text, one line for each node."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any

from zshard.geometry.layout import Layout
from zshard.handlers.markers import PerRankTree
from zshard.handlers.shards import LocalShards, Mesh
from zshard.spec import limits, values
from zshard.spec.values import Encoded, Json, canonical
from zshard.tree import trees

# A node's id is its parent's, this separator, and its key as JSON, which escapes the separator.
SEPARATOR = "\x1f"
ROOT = "root"


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def _child_id(parent: str, key: Any) -> str:
    return parent + SEPARATOR + canonical(values.encode(trees.plain_key(key), (key,)))


def members_of_value(parent: str, document: Json) -> dict[str, Json] | None:
    """A plain dict's members by id, for when it is taken key by key on another rank."""
    value = values.decode(document)
    if type(value) not in trees.DICTS:
        return None
    return {_child_id(parent, key): values.encode(member) for key, member in value.items()}


def path_of(node_id: str) -> trees.Path:
    return tuple(values.decode(json.loads(key)) for key in node_id.split(SEPARATOR)[1:])


def _entry(facts: tuple[Json, ...], **layout: Json) -> str:
    return canonical({"tensor": [*facts, layout]})


@lru_cache(maxsize=256)  # a model has few distinct shapes
def _on_mesh(facts: tuple[Json, ...], mesh: str, layout: Layout) -> str:
    return _entry(facts, mesh=mesh, layout=layout)


class LocalPlan:
    """One rank's captured tree, as lines to send and as nodes to find by id."""

    def __init__(self, tree: Any, members: Sequence[int]) -> None:
        self._rank_of = {member: rank for rank, member in enumerate(members)}
        self._nodes: dict[str, Any] = {}
        self._lines: list[str] = []
        self._meshes: dict[Mesh, str] = {}
        self._first_view: dict[Hashable, str] = {}
        self._add(ROOT, tree)
        self.text = "\n".join(self._lines)

    def find(self, node_id: str) -> Any:
        """The node with this id, or None if this rank has none."""
        if node_id in self._nodes or node_id == ROOT:
            return self._nodes.get(node_id)
        parent_id = node_id.rpartition(SEPARATOR)[0]
        if isinstance(parent := self.find(parent_id), Encoded):
            members = members_of_value(parent_id, parent.json) or {}
            return Encoded(members[node_id]) if node_id in members else None
        return None

    def _add(self, node_id: str, node: Any) -> None:
        self._nodes[node_id] = node
        members = None
        if isinstance(node, LocalShards):
            entry = self._tensor(node_id, node)
        elif isinstance(node, PerRankTree):
            entry = '{"own":true}'
        elif isinstance(node, Encoded):
            entry = canonical({"value": node.json})
            if len(entry) > limits.INLINE_VALUE_BYTES:
                entry = canonical({"large": _digest(entry)})
        else:
            members = list(trees.children(node) or ())
            length = None if type(node) in trees.DICTS else len(members)
            entry = canonical({"container": [values.encode(trees.rebuild(node, ())), length]})
        self._lines.append(f"{node_id}\t{entry}")
        for key, member in members or ():
            self._add(_child_id(node_id, key), member)

    def _tensor(self, node_id: str, held: LocalShards) -> str:
        first = self._first_view.setdefault(held.memory, node_id)
        dtype = held.dtype and held.dtype.name
        facts = held.shape, dtype, held.framework, held.trusted, first != node_id and first
        if held.on_mesh is not None:
            return _on_mesh(facts, self._mesh(held.on_mesh[0]), held.on_mesh[1])
        if not held.whole:
            return _entry(facts, boxes=[piece.box for piece in held.pieces])
        starts = None if held.lazy is None else list(map(list, held.whole_grid.starts))
        return _entry(facts, starts=starts)

    def _mesh(self, mesh: Mesh) -> str:
        if mesh not in self._meshes:
            ranks = canonical([self._rank_of.get(rank, -1) for rank in mesh.ranks])
            self._meshes[mesh] = f"mesh {_digest(ranks)}"
            self._lines.append(f"{self._meshes[mesh]}\t{ranks}")
        return self._meshes[mesh]
