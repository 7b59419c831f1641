"""What each rank tells the coordinator about its state, and the tree that they make together.

An outline is text, one line for each node. Ranks mostly send the same lines, so the coordinator
parses each distinct line once, and its work hardly grows with the number of ranks.
"""

from __future__ import annotations

import hashlib
import json
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

from zshard.engine.held import Held, Mesh
from zshard.format import dtypes, limits, values
from zshard.format import tree as trees
from zshard.format.dtypes import DType
from zshard.format.manifest import Framework
from zshard.format.values import Encoded, Json, canonical
from zshard.geometry.box import Box, Shape
from zshard.geometry.grid import Grid
from zshard.geometry.layout import Cut, Layout
from zshard.state.capture import Own

Ranks = tuple[int, ...]

# A node's id is its parent's, this separator, and its key as JSON, which escapes the separator.
_SEPARATOR = "\x1f"
_ROOT = "root"


def _digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def _child_id(parent: str, key: Any) -> str:
    return parent + _SEPARATOR + canonical(values.encode(trees.plain_key(key), (key,)))


def _members_of_value(parent: str, document: Json) -> dict[str, Json] | None:
    """A plain dict's members by id, for when it is taken key by key on another rank."""
    value = values.decode(document)
    if type(value) not in trees.DICTS:
        return None
    return {_child_id(parent, key): values.encode(member) for key, member in value.items()}


def path_of(node_id: str) -> trees.Path:
    return tuple(values.decode(json.loads(key)) for key in node_id.split(_SEPARATOR)[1:])


class Outline:
    """One rank's captured tree, as lines to send and as nodes to find by id."""

    def __init__(self, tree: Any, members: Sequence[int]) -> None:
        self._rank_of = {member: rank for rank, member in enumerate(members)}
        self._nodes: dict[str, Any] = {}
        self._lines: list[str] = []
        self._meshes: dict[Mesh, str] = {}
        self._first_view: dict[Hashable, str] = {}
        self._add(_ROOT, tree)
        self.text = "\n".join(self._lines)

    def find(self, node_id: str) -> Any:
        """The node with this id, or None if this rank has none."""
        if node_id in self._nodes or node_id == _ROOT:
            return self._nodes.get(node_id)
        parent_id = node_id.rpartition(_SEPARATOR)[0]
        if isinstance(parent := self.find(parent_id), Encoded):
            members = _members_of_value(parent_id, parent.json) or {}
            return Encoded(members[node_id]) if node_id in members else None
        return None

    def _add(self, node_id: str, node: Any) -> None:
        self._nodes[node_id] = node
        members = None
        if isinstance(node, Held):
            entry = canonical({"tensor": self._tensor(node_id, node)})
        elif isinstance(node, Own):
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

    def _tensor(self, node_id: str, held: Held) -> Json:
        first = self._first_view.setdefault(held.memory, node_id)
        if held.on_mesh is not None:
            layout: Json = {"mesh": self._mesh(held.on_mesh[0]), "layout": held.on_mesh[1]}
        elif held.whole:
            layout = {
                "starts": None if held.lazy is None else list(map(list, held.whole_grid.starts))
            }
        else:
            layout = {"boxes": [piece.box for piece in held.pieces]}
        dtype = held.dtype and held.dtype.name
        return [held.shape, dtype, held.framework, held.trusted, first != node_id and first, layout]

    def _mesh(self, mesh: Mesh) -> str:
        if mesh not in self._meshes:
            ranks = canonical([self._rank_of.get(rank, -1) for rank in mesh.ranks])
            self._meshes[mesh] = f"mesh {_digest(ranks)}"
            self._lines.append(f"{self._meshes[mesh]}\t{ranks}")
        return self._meshes[mesh]


class Claim(NamedTuple):
    """What some ranks hold of a tensor: all of it, their places on a mesh, or listed boxes."""

    ranks: Ranks
    shape: Shape
    dtype: DType | None
    framework: Framework
    trusted: bool = False
    tied_to: str | None = None
    whole: Grid | None = None
    on_mesh: tuple[Mesh, Layout] | None = None  # the mesh's ranks count within the save, or are -1
    boxes: tuple[Box, ...] = ()


@dataclass(eq=False)
class Tensor:
    id: str
    claims: list[Claim]


@dataclass(eq=False)
class Aside:
    """A subtree that goes in the rank documents: one copy if `shared`, else one for each rank."""

    id: str
    ranks: Ranks
    shared: bool = False
    disagreed: bool = False


@lru_cache(maxsize=256)
def _layout(text: str) -> Layout:
    mesh, dims = json.loads(text)
    return Layout(
        tuple(mesh),
        tuple(
            tuple(
                Cut(tuple(axes), parts if type(parts) is int else tuple(parts))
                for axes, parts in cuts
            )
            for cuts in dims
        ),
    )


def merge(outlines: Sequence[str]) -> Any:
    """One tree from every rank's outline. Its leaves are `Tensor`, `Aside` and `Encoded`."""
    return _Merger(outlines).node(_ROOT)


class _Merger:
    def __init__(self, outlines: Sequence[str]) -> None:
        senders: dict[str, list[int]] = defaultdict(list)
        for rank, text in enumerate(outlines):
            senders[text].append(rank)
        groups = list(senders.values())
        holders: dict[str, list[int]] = defaultdict(list)
        for group, text in enumerate(senders):
            for line in text.split("\n"):
                holders[line].append(group)

        @cache
        def ranks_of(members: tuple[int, ...]) -> Ranks:
            return tuple(sorted({rank for group in members for rank in groups[group]}))

        self._entries: dict[str, dict[str, Ranks]] = defaultdict(dict)
        self._children: dict[str, dict[str, None]] = defaultdict(dict)
        self._meshes: dict[str, Mesh] = {}
        for line, members in holders.items():
            node_id, _, entry = line.partition("\t")
            if node_id.startswith(_ROOT):
                self._add(node_id, entry, ranks_of(tuple(members)))
            else:
                self._meshes[node_id] = Mesh(tuple(json.loads(entry)))

    def _add(self, node_id: str, entry: str, ranks: Ranks) -> None:
        self._children[node_id.rpartition(_SEPARATOR)[0]][node_id] = None
        known = self._entries[node_id].get(entry)
        self._entries[node_id][entry] = ranks if known is None else union([known, ranks])

    def node(self, node_id: str) -> Any:
        entries = [(json.loads(entry), ranks) for entry, ranks in self._entries[node_id].items()]
        kinds = {next(iter(entry)) for entry, _ in entries}
        if kinds == {"tensor"}:
            return Tensor(
                node_id, [self._claim(entry["tensor"], ranks) for entry, ranks in entries]
            )
        if kinds == {"value"} and len(entries) == 1:
            return Encoded(entries[0][0]["value"])
        if "container" in kinds and (merged := self._container(node_id, entries)) is not None:
            return merged
        shared = kinds == {"large"} and len(entries) == 1
        ranks = union([ranks for _, ranks in entries])
        return Aside(node_id, ranks, shared, disagreed=not shared and "own" not in kinds)

    def _container(self, node_id: str, entries: list[tuple[Json, Ranks]]) -> Any:
        containers = [entry["container"] for entry, _ in entries if "container" in entry]
        others = [(entry, ranks) for entry, ranks in entries if "container" not in entry]
        if len(entries) > 1 and any(length is not None for _, length in containers):
            return None  # only dicts merge when they differ
        plain = [_members_of_value(node_id, entry.get("value")) for entry, _ in others]
        if None in plain:
            return None
        for members, (_, ranks) in zip(plain, others, strict=True):
            for child_id, member in (members or {}).items():
                self._add(child_id, canonical({"value": member}), ranks)
        children = [(_last_key(child), self.node(child)) for child in self._children[node_id]]
        return trees.rebuild(values.decode(containers[0][0]), children)

    def _claim(self, entry: Json, ranks: Ranks) -> Claim:
        shape, dtype, framework, trusted, tied_to, layout = entry
        claim = Claim(
            ranks, tuple(shape), dtype and dtypes.named(dtype), framework, trusted, tied_to or None
        )
        if "mesh" in layout:
            return claim._replace(
                on_mesh=(self._meshes[layout["mesh"]], _layout(json.dumps(layout["layout"])))
            )
        if "boxes" in layout:
            return claim._replace(
                boxes=tuple(Box(tuple(at), tuple(size)) for at, size in layout["boxes"])
            )
        return claim._replace(
            whole=Grid.from_cuts(claim.shape, layout["starts"] or [()] * len(shape))
        )


def _last_key(node_id: str) -> Any:
    return values.decode(json.loads(node_id.rpartition(_SEPARATOR)[2]))


def union(groups: Sequence[Ranks]) -> Ranks:
    return groups[0] if len(groups) == 1 else tuple(sorted(set().union(*groups)))
