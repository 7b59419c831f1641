"""The manifest and the rank documents: checksummed JSON in the attributes of a Zarr group."""

from __future__ import annotations

import json
import re
import struct
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from functools import lru_cache
from typing import Literal, NamedTuple

from zshard.errors import CorruptCheckpointError, UnsupportedValueError, ZshardError
from zshard.geometry.box import Shape, flat_index
from zshard.geometry.grid import Grid
from zshard.spec import files, keys, limits
from zshard.spec.array_spec import GROUP_METADATA, ArraySpec, count_uneven_edges
from zshard.spec.chunk import Identity, crc32c
from zshard.spec.dtypes import DType
from zshard.spec.files import FileEntry
from zshard.spec.limits import is_within
from zshard.spec.tiling import choose_spec
from zshard.spec.values import Json, canonical, decode
from zshard.tree.trees import Path, name_of

VERSION = 2  # the newest; a document is written in the oldest that can express it
Framework = Literal["torch", "numpy"]
_128_BITS = re.compile("[0-9a-f]{32}")


class ArrayEntry(NamedTuple):
    """One stored array. Its chunks are numbered from `first`, row-major, within its scope."""

    folder: str
    spec: ArraySpec
    framework: Framework
    scope: int
    first: int
    reused: Identity | None = None  # its first chunk's identity, if an earlier save wrote it

    def number(self, position: Shape) -> int:
        return self.first + flat_index(position, self.spec.grid.counts)

    def files(self, position: Shape) -> tuple[str, ...]:
        """The keys that hold a chunk in the plain layout."""
        key = keys.chunk_key(self.folder, position)
        return (key, key + keys.FOOTER_SUFFIX) if self.spec.tile is None else (key,)

    def identity(self, position: Shape, save_id: str) -> Identity:
        """What a chunk's footer says, in a checkpoint with this save id."""
        save_id, scope, first = self.reused or (save_id, self.scope, self.first)
        return Identity(save_id, scope, first + flat_index(position, self.spec.grid.counts))


class Catalog:
    """The arrays of one document: the manifest (scope 0), or a rank's (scope rank + 1)."""

    def __init__(self, save_id: str = "", scope: int = 0) -> None:
        """Only a rank's catalog needs `save_id`, which is part of its folders' names."""
        self.entries: list[ArrayEntry] = []
        self.chunks = 0
        self.scope = scope
        self._folders = keys.Folders(keys.rank_folder(save_id, scope - 1) if scope else "")

    def add(
        self, path: Path, dtype: DType, grid: Grid, framework: Framework, compression: str | None
    ) -> int:
        """Choose a new array's folder and spec, and return its number."""
        spec = choose_spec(dtype, grid, compression)
        if violation := spec.violation:
            raise UnsupportedValueError(f"cannot store {name_of(path)!r}: it {violation}")
        folder = self._folders.array((name_of(path),) if self.scope else path)
        self._append(folder, spec, framework)
        return len(self.entries) - 1

    def _append(self, folder: str, spec: ArraySpec, framework: Framework) -> None:
        self.entries.append(ArrayEntry(folder, spec, framework, self.scope, self.chunks))
        self.chunks += spec.grid.size

    @property
    def folders(self) -> list[str]:
        return [entry.folder for entry in self.entries]

    def reusing(self, identities: Mapping[int, Identity]) -> Catalog:
        """A copy, in which the arrays with these numbers keep the chunks of earlier saves."""
        changed = copy(self)
        changed.entries = list(self.entries)
        for number, identity in identities.items():
            changed.entries[number] = self.entries[number]._replace(reused=identity)
        return changed

    def to_json(self) -> Json:
        specs = dict.fromkeys(entry.spec for entry in self.entries)
        numbers = {spec: number for number, spec in enumerate(specs)}
        described = [spec.to_json() for spec in specs]
        if excess := _excess_edges(described):
            raise UnsupportedValueError(f"cannot store this state: {excess}")
        arrays = [[entry.folder, numbers[entry.spec], entry.framework] for entry in self.entries]
        return {"forms": described, "arrays": arrays}

    @staticmethod
    def from_json(document: Json, save_id: str, scope: int = 0) -> Catalog:
        if excess := _excess_edges(document["forms"]):
            raise ValueError(excess)
        specs = [_spec(json.dumps(spec)) for spec in document["forms"]]
        catalog = Catalog(save_id, scope)
        for folder, number, framework in document["arrays"]:
            if not keys.is_safe(folder):
                raise ValueError(f"it places an array at {folder!r}, which is not a safe key")
            if not is_within(number, 0, len(specs) - 1) or framework not in ("torch", "numpy"):
                raise ValueError(f"the entry of {folder!r} is invalid")
            catalog._append(folder, specs[number], framework)
        return catalog


@lru_cache(maxsize=256)
def _spec(text: str) -> ArraySpec:
    """Cached, so that a run's checkpoints share one spec object and its cached properties."""
    return ArraySpec.from_json(json.loads(text))


def _excess_edges(specs: Json) -> str | None:
    if sum(map(count_uneven_edges, specs)) > limits.UNEVEN_EDGES:
        return f"its uneven grids have more edges than the limit of {limits.UNEVEN_EDGES:,}"
    return None


class Manifest(NamedTuple):
    save_id: str
    world_size: int
    packed: bool
    attrs: Json
    catalog: Catalog
    tree: Json
    text_keys: bool
    files: tuple[FileEntry, ...] = ()
    metrics: Json = None
    hashes: tuple[str | None, ...] = ()  # one for each array, or else empty

    def encode(self) -> bytes:
        reused = [
            [number, entry.reused.save_id, entry.reused.number]
            for number, entry in enumerate(self.catalog.entries)
            if entry.reused
        ]
        optional = {
            "files": files.to_json(self.files),
            "metrics": self.metrics,
            "hashes": list(self.hashes),
            "reused": reused,
        }
        return encode_document(
            {
                "save_id": self.save_id,
                "world_size": self.world_size,
                "layout": "packed" if self.packed else "plain",
                "text_keys": self.text_keys,
                "attrs": self.attrs,
                "tree": self.tree,
                **{name: value for name, value in optional.items() if value},
                **self.catalog.to_json(),
            },
            version=2 if reused else 1,  # release 1 would take another save's chunks for damage
        )

    @staticmethod
    def decode(data: bytes, where: str) -> Manifest:
        with parsing(where):
            body = decode_document(data, where)
            save_id, world_size = body["save_id"], body["world_size"]
            if not _128_BITS.fullmatch(save_id):
                raise ValueError("its save id is invalid")
            if not is_within(world_size, 1, limits.WORLD_SIZE):
                raise ValueError(
                    f"its world size is not from 1 to the limit of {limits.WORLD_SIZE:,}"
                )
            if type(decode(body["attrs"])) is not dict:
                raise ValueError("its attrs are not a dict")
            catalog = Catalog.from_json(body, save_id)
            if body["version"] >= 2:
                catalog = catalog.reusing(_reused(body["reused"], catalog))
            packed = {"plain": False, "packed": True}[body["layout"]]
            attrs, tree, text_keys = body["attrs"], body["tree"], body["text_keys"] is True
            listed = files.from_json(body.get("files", {}))
            extras = listed, _metrics(body.get("metrics")), _hashes(body.get("hashes", []), catalog)
            return Manifest(save_id, world_size, packed, attrs, catalog, tree, text_keys, *extras)


def _reused(rows: Json, catalog: Catalog) -> dict[int, Identity]:
    for number, save_id, first in rows:
        is_listed = is_within(number, 0, len(catalog.entries) - 1)
        if not (is_listed and _128_BITS.fullmatch(save_id) and is_within(first, 0, 1 << 53)):
            raise ValueError("its list of reused arrays is invalid")
    return {number: Identity(save_id, 0, first) for number, save_id, first in rows}


def _metrics(document: Json) -> Json:
    metrics = {} if document is None else decode(document)
    if type(metrics) is not dict or any(
        (type(name), type(value)) != (str, float) for name, value in metrics.items()
    ):
        raise ValueError("its metrics are not a dict from names to floats")
    return document


def _hashes(listed: Json, catalog: Catalog) -> tuple[str | None, ...]:
    is_valid = all(each is None or _128_BITS.fullmatch(each) for each in listed)
    if not is_valid or len(listed) not in (0, len(catalog.entries)):
        raise ValueError("its hashes are invalid")
    return tuple(listed)


class RankDocument(NamedTuple):
    catalog: Catalog
    values: Json  # by number, as a string
    table: bytes  # in the packed layout, the entries of its own chunks

    def encode(self, save_id: str) -> bytes:
        header = {"save_id": save_id, "rank": self.catalog.scope - 1, "table": self.table.hex()}
        return encode_document({**header, "values": self.values, **self.catalog.to_json()})

    @staticmethod
    def decode(data: bytes, save_id: str, rank: int, where: str) -> RankDocument:
        with parsing(where):
            body = decode_document(data, where)
            if (body["save_id"], body["rank"]) != (save_id, rank):
                raise ValueError("it belongs to another save or rank")
            catalog = Catalog.from_json(body, save_id, rank + 1)
            return RankDocument(catalog, body["values"], bytes.fromhex(body["table"]))


def encode_document(body: dict[str, Json], version: int = 1) -> bytes:
    # Each field is encoded once, for both the checksum and the file.
    fields = _each_encoded({"version": version, **body})
    fields["checksum"] = canonical(_checksum(_joined(fields)))
    attributes = _joined({"zshard": _joined(fields)})
    data = _joined(_each_encoded(GROUP_METADATA) | {"attributes": attributes}).encode()
    if len(data) > limits.DOCUMENT_BYTES:
        raise UnsupportedValueError(
            f"this state's names and plain values take {len(data):,} bytes, over the limit of "
            f"{limits.DOCUMENT_BYTES:,}; store large values as arrays"
        )
    return data


def _each_encoded(document: dict[str, Json]) -> dict[str, str]:
    return {key: canonical(value) for key, value in document.items()}


def _joined(fields: dict[str, str]) -> str:
    """The canonical JSON of an object, from that of its values."""
    return "{" + ",".join(f"{canonical(key)}:{fields[key]}" for key in sorted(fields)) + "}"


def is_bare_zarr(data: bytes) -> bool:
    """Whether this is a valid zarr.json that zshard did not write, such as `zarr.open` leaves."""
    if b'"save_id"' in data and b'"checksum"' in data:
        return False
    try:
        document = json.loads(data)
        return document["zarr_format"] == 3 and "zshard" not in (document.get("attributes") or {})
    except _MALFORMED:
        return False


def decode_document(data: bytes, where: str) -> dict[str, Json]:
    body: dict[str, Json] = json.loads(data)["attributes"]["zshard"]
    if type(body["version"]) is int and body["version"] > VERSION:
        raise UnsupportedValueError(
            f"{where} has format version {body['version']}, and this zshard reads up to "
            f"version {VERSION}; upgrade zshard"
        )
    if body.pop("checksum") != _checksum(canonical(body)) or not is_within(
        body["version"], 1, VERSION
    ):
        raise ValueError("it fails its checksum")
    return body


def _checksum(text: str) -> str:
    return f"{crc32c(text.encode()):08x}"


_MALFORMED = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RecursionError,
    SyntaxError,
    struct.error,
)


@contextmanager
def parsing(where: str) -> Iterator[None]:
    """Report any way in which stored metadata fails to parse as damage to that file."""
    try:
        yield
    except ZshardError:
        raise
    except _MALFORMED as error:
        reason = str(error) if type(error) is ValueError else f"it is malformed ({error!r:.200})"
        raise CorruptCheckpointError(
            f"{where} is damaged: {reason}. Restore it from a copy, or use another checkpoint"
        ) from None
