"""Building a new checkpoint's manifest and rank documents, whatever its data comes from.

A builder knows each array by a key of the caller's choosing. Names with one key are tied, and
share one stored array.
"""

from __future__ import annotations

import math
import secrets
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from typing import Any, Generic, TypeVar

import numpy as np

from zshard.errors import UnsupportedValueError
from zshard.geometry.grid import Grid
from zshard.spec import limits, values
from zshard.spec.dtypes import DType
from zshard.spec.files import FileEntry
from zshard.spec.manifest import ArrayEntry, Catalog, Framework, Manifest, RankDocument
from zshard.spec.values import Encoded, Json
from zshard.tree import trees
from zshard.tree.trees import Path

K = TypeVar("K", bound=Hashable)


def encode_attrs(attrs: object) -> Json:
    if attrs is not None and not isinstance(attrs, Mapping):
        raise UnsupportedValueError(f"attrs= takes a dict, not a {type(attrs).__name__}")
    return values.encode(dict(attrs or {}), ("attrs",))


def encode_metrics(metrics: object) -> Json:
    """The metrics as JSON, or None if there are none. Each is a real number, or a tensor of one."""
    if metrics is not None and not isinstance(metrics, Mapping):
        raise UnsupportedValueError(f"metrics= takes a dict, not a {type(metrics).__name__}")
    numbers = {}
    for name, given in (metrics or {}).items():
        if not isinstance(name, str):
            raise UnsupportedValueError(f"the names in metrics= must be strings, not {name!r}")
        numbers[str.__str__(name)] = _metric(name, given)
    return values.encode(numbers) if numbers else None


def _metric(name: str, given: Any) -> float:
    # `item` would give this rank's part, as if it were the whole.
    if not all(placement.is_replicate() for placement in getattr(given, "placements", ())):
        raise UnsupportedValueError(
            f"the metric {name!r} is a DTensor of which this rank has only a part; "
            "call its full_tensor() on every rank, and pass that"
        )
    if np.ma.is_masked(given) and given.size == 1:
        return math.nan  # `item` would give 0.0, which could rank as the best
    is_one = hasattr(given, "item") and math.prod(getattr(given, "shape", ())) == 1
    value = given.item() if is_one and not getattr(given, "is_meta", False) else given
    if isinstance(value, Real):
        with suppress(OverflowError):
            return float(value)
    raise UnsupportedValueError(
        f"metrics= takes a real number for each name, such as {{'loss': 1.9}}, but "
        f"{name!r} is a {type(given).__name__}, which gives no float"
    )


def fits_inline(text: str) -> bool:
    """Whether a plain value, given as its canonical JSON, is small enough for the manifest."""
    return len(text) <= limits.INLINE_VALUE_BYTES


@dataclass(frozen=True)
class SidecarNode:
    """The leaf of a manifest's tree that points to value `number` of some rank documents."""

    number: int
    pointer: Json


class CatalogBuilder(Generic[K]):
    def __init__(self, catalog: Catalog, compression: str | None) -> None:
        self.catalog, self.compression = catalog, compression
        self._numbers: dict[K, int] = {}

    def array(self, key: K, path: Path, dtype: DType, grid: Grid, framework: Framework) -> Encoded:
        """The leaf that stands for an array. The first call with a key adds it to the catalog."""
        if key not in self._numbers:
            self._numbers[key] = self.catalog.add(path, dtype, grid, framework, self.compression)
        return Encoded({"array": self._numbers[key]})

    def arrays(self) -> dict[K, ArrayEntry]:
        """Each key's entry, in the catalog's order."""
        return dict(zip(self._numbers, self.catalog.entries, strict=True))


class RankDocumentBuilder(CatalogBuilder[K]):
    def __init__(self, save_id: str, rank: int, compression: str | None) -> None:
        super().__init__(Catalog(save_id, rank + 1), compression)
        self.save_id, self.rank = save_id, rank
        self.values: dict[str, Json] = {}

    def add_value(self, number: int, tree: object) -> None:
        """Store value `number`. Its `tree` holds plain values, and leaves that `array` returned."""
        self.values[str(number)] = values.encode(tree)

    def build(self, table: bytes) -> RankDocument:
        return RankDocument(self.catalog, self.values, table)


class ManifestBuilder(CatalogBuilder[K]):
    """Builds the manifest.

    The caller sets `tree` to the state's containers. Their leaves are `Encoded` values, or what
    `array`, `large_value` and `per_rank` returned.
    """

    def __init__(
        self,
        *,
        world_size: int,
        packed: bool,
        compression: str | None,
        attrs: Json,
        text_keys: bool = False,
    ) -> None:
        super().__init__(Catalog(), compression)
        self.save_id, self.packed = secrets.token_hex(16), packed
        self.tree: object = None
        self.files: list[FileEntry] = []
        self.metrics: Json = None
        self.hashes: list[str | None] = []
        self._world_size, self._attrs, self._text_keys = world_size, attrs, text_keys
        self._sidecars = 0
        self._inlined: dict[int, Encoded] = {}

    def large_value(self, rank: int) -> SidecarNode:
        """The leaf for one value that this rank's document will hold."""
        return self._sidecar("large", rank)

    def per_rank(self, ranks: Iterable[int]) -> SidecarNode:
        """The leaf for a per-rank value. Each of these ranks keeps its own in its document."""
        runs: list[list[int]] = []
        for rank in sorted(ranks):
            if runs and runs[-1][1] == rank:
                runs[-1][1] += 1
            else:
                runs.append([rank, rank + 1])
        return self._sidecar("per_rank", runs)

    def _sidecar(self, tag: str, holders: Json) -> SidecarNode:
        number = self._sidecars
        self._sidecars += 1
        return SidecarNode(number, {tag: [number, holders]})

    def inline(self, number: int, value: Encoded) -> None:
        """Keep in the manifest a value that was planned as a large one, but is small."""
        self._inlined[number] = value

    @property
    def has_rank_documents(self) -> bool:
        return self._sidecars > len(self._inlined)

    def draft(self) -> Manifest:
        """A manifest that names the same files as the real one will, and holds no values."""
        attrs, files = encode_attrs(None), tuple(self.files)
        return Manifest(self.save_id, 1, self.packed, attrs, self.catalog, None, False, files)

    def build(self) -> Manifest:
        def resolved(_: Path, leaf: object) -> object:
            if isinstance(leaf, SidecarNode):
                return self._inlined.get(leaf.number, Encoded(leaf.pointer))
            return leaf

        tree = trees.map_leaves(resolved, self.tree) if self._sidecars else self.tree
        return Manifest(
            save_id=self.save_id,
            world_size=self._world_size,
            packed=self.packed,
            attrs=self._attrs,
            catalog=self.catalog,
            tree=values.encode(tree),
            text_keys=self._text_keys,
            files=tuple(self.files),
            metrics=self.metrics,
            hashes=tuple(self.hashes),
        )
