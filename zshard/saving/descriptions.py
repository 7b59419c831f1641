"""How a local plan describes one node of a state, and how nodes are identified across ranks."""

from __future__ import annotations

import json
from typing import NamedTuple, get_args

from zshard.coordination import messages
from zshard.geometry.box import Box, Shape
from zshard.geometry.layout import Layout
from zshard.spec import values
from zshard.spec.manifest import Framework
from zshard.spec.values import Json, canonical
from zshard.tree import trees

# A node's id is its parent's id, this separator, and its key as JSON. JSON escapes the separator,
# so no key contains it.
_SEPARATOR = "\x1f"
ROOT = "root"


class OnMesh(NamedTuple):
    mesh_id: str
    layout: Layout


class TensorNode(NamedTuple):
    """A tensor. The rank holds its shard `on_mesh`, or the listed `boxes`, or else all of it."""

    shape: Shape
    dtype: str | None
    framework: Framework
    trusted: bool
    tied_to: str | None  # the id of an earlier node that is the same tensor
    on_mesh: OnMesh | None = None
    boxes: tuple[Box, ...] | None = None
    chunk_starts: tuple[Shape, ...] | None = None  # along each dim of a lazy tensor


class ValueNode(NamedTuple):
    value: Json


class LargeValueNode(NamedTuple):
    """A plain value that is too large for the manifest, and so is not sent."""

    digest: str


class ContainerNode(NamedTuple):
    empty: Json  # a container of the same type, without its members
    length: int | None  # None for a dict


class PerRankNode(NamedTuple):
    """A subtree that each rank keeps for itself."""


Description = TensorNode | ValueNode | LargeValueNode | ContainerNode | PerRankNode
_KINDS: dict[str, type[Description]] = {kind.__name__: kind for kind in get_args(Description)}


def encode(description: Description) -> str:
    """Equal descriptions give equal text."""
    return canonical([type(description).__name__, description])


def decode(text: str) -> Description:
    kind, fields = json.loads(text)
    return messages.from_json(_KINDS[kind], fields)


def child_id(parent: str, key: object) -> str:
    if type(key) is str and key.isascii():  # a shortcut for most keys, in half the time
        return parent + _SEPARATOR + canonical(key)
    return parent + _SEPARATOR + canonical(values.encode(trees.plain_key(key), (key,)))


def parent_id(node_id: str) -> str:
    return node_id.rpartition(_SEPARATOR)[0]


def key_of(node_id: str) -> object:
    text = node_id.rpartition(_SEPARATOR)[2]
    if text[0] == '"' and "\\" not in text:  # a shortcut for most keys, which avoids parsing
        return text[1:-1]
    return values.decode(json.loads(text))


def path_of(node_id: str) -> trees.Path:
    return tuple(map(key_of, node_id.split(_SEPARATOR)[1:]))


def members_of_value(parent: str, document: Json) -> dict[str, Json] | None:
    """A plain dict's members by id, for when another rank has tensors in the same dict."""
    value = values.decode(document)
    if type(value) not in trees.DICTS:
        return None
    return {child_id(parent, key): values.encode(member) for key, member in value.items()}
