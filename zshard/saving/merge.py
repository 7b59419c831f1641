"""The one tree that the ranks' outlines make together.

Ranks mostly send the same lines, so the coordinator parses each distinct line once, and its work
hardly grows with the number of ranks.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

from zshard.geometry.box import Box, Shape
from zshard.geometry.grid import Grid
from zshard.geometry.layout import Cut, Layout
from zshard.handlers.shards import Mesh
from zshard.saving.local_plan import ROOT, SEPARATOR, members_of_value
from zshard.spec import dtypes, values
from zshard.spec.dtypes import DType
from zshard.spec.manifest import Framework
from zshard.spec.values import Encoded, Json, canonical
from zshard.tree import trees

Ranks = tuple[int, ...]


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
class Sidecar:
    """A subtree that goes in the rank documents: one copy if `shared`, else one for each rank."""

    id: str
    ranks: Ranks
    shared: bool = False
    disagreed: bool = False


@lru_cache(maxsize=256)
def _layout(text: str) -> Layout:
    mesh, dims = json.loads(text)

    def cut(axes: list[int], parts: Json) -> Cut:
        return Cut(tuple(axes), parts if type(parts) is int else tuple(parts))

    return Layout(tuple(mesh), tuple(tuple(cut(*each) for each in cuts) for cuts in dims))


def merge(outlines: Sequence[str]) -> Any:
    """One tree from every rank's outline. Its leaves are `Tensor`, `Sidecar` and `Encoded`."""
    return _Merger(outlines).node(ROOT)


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
        self._claims: dict[Hashable, list[Claim]] = {}  # shared by tensors that are alike
        for line, members in holders.items():
            node_id, _, entry = line.partition("\t")
            if node_id.startswith(ROOT):
                self._add(node_id, entry, ranks_of(tuple(members)))
            else:
                self._meshes[node_id] = Mesh(tuple(json.loads(entry)))

    def _add(self, node_id: str, entry: str, ranks: Ranks) -> None:
        self._children[node_id.rpartition(SEPARATOR)[0]][node_id] = None
        known = self._entries[node_id].get(entry)
        self._entries[node_id][entry] = ranks if known is None else union([known, ranks])

    def node(self, node_id: str) -> Any:
        texts = tuple(self._entries[node_id].items())
        if claims := self._claims.get(texts):
            return Tensor(node_id, claims)
        entries = [(json.loads(entry), ranks) for entry, ranks in texts]
        kinds = {next(iter(entry)) for entry, _ in entries}
        if kinds == {"tensor"}:
            self._claims[texts] = [self._claim(entry["tensor"], ranks) for entry, ranks in entries]
            return Tensor(node_id, self._claims[texts])
        if kinds == {"value"} and len(entries) == 1:
            return Encoded(entries[0][0]["value"])
        if "container" in kinds and (merged := self._container(node_id, entries)) is not None:
            return merged
        shared = kinds == {"large"} and len(entries) == 1
        ranks = union([ranks for _, ranks in entries])
        return Sidecar(node_id, ranks, shared, disagreed=not shared and "own" not in kinds)

    def _container(self, node_id: str, entries: list[tuple[Json, Ranks]]) -> Any:
        containers = [entry["container"] for entry, _ in entries if "container" in entry]
        others = [(entry, ranks) for entry, ranks in entries if "container" not in entry]
        if len(entries) > 1 and any(length is not None for _, length in containers):
            return None  # only dicts merge when they differ
        plain = [members_of_value(node_id, entry.get("value")) for entry, _ in others]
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
    return values.decode(json.loads(node_id.rpartition(SEPARATOR)[2]))


def union(groups: Sequence[Ranks]) -> Ranks:
    return groups[0] if len(groups) == 1 else tuple(sorted(set().union(*groups)))
