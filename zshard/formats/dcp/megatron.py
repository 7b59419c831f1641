"""Reading Megatron-Core's `torch_dist` format, which is a DCP folder with some conventions."""

from __future__ import annotations

import json
import math
import re
from collections import defaultdict
from functools import partial

from zshard.engine.array import Array
from zshard.engine.views import concatenated, reshaped
from zshard.errors import UnsupportedValueError
from zshard.formats.contents import Contents, LargeValue
from zshard.formats.dcp import folder as dcp_folder
from zshard.formats.dcp.folder import DcpContents, Tensor
from zshard.formats.dcp.items import Item, ItemReader
from zshard.formats.strided import checked_shape
from zshard.geometry.box import Box, Shape
from zshard.spec import limits
from zshard.spec.manifest import parsing
from zshard.storage.store import Store
from zshard.tree import trees
from zshard.tree.trees import Path, Tree

_CONFIG = "metadata.json"
_COMMON = "common.pt"
_OBJECT = re.compile(r"(.+)/shard_(\d+(?:\.\d+)*)_(\d+(?:\.\d+)*)")  # a key, an offset and a shape
_RANK_FOLDER = re.compile(r"mp_rank_\d+(_\d+)*")
_ADVICE = "have Megatron save it again with --ckpt-format torch_dist"


def is_folder(store: Store, files: list[str]) -> bool:
    return dcp_folder.INDEX in files and (_COMMON in files or _backend(store, files) is not None)


def refuse_other_formats(store: Store, folders: list[str], files: list[str]) -> None:
    if (backend := _backend(store, files)) not in (None, "torch_dist"):
        raise UnsupportedValueError(
            f"{store.where()} is in Megatron's {backend!r} format, which zshard does not read; "
            f"{_ADVICE}"
        )
    if any(map(_RANK_FOLDER.fullmatch, folders)):
        raise UnsupportedValueError(
            f"{store.where()} is in Megatron's 'torch' format, whose files do not say how the "
            f"ranks' tensors fit together; {_ADVICE}"
        )


def _backend(store: Store, files: list[str]) -> object:
    """Other programs write a file of this name too, so one that does not parse is no error."""
    try:
        text = store.get(_CONFIG, limits.INLINE_VALUE_BYTES) if _CONFIG in files else None
        return json.loads(text or b"")["sharded_backend"]
    except (ValueError, TypeError, KeyError, RecursionError):
        return None


def read_folder(store: Store, files: list[str]) -> Contents:
    index, reader = dcp_folder.read_index(store), ItemReader(store)
    found: list[tuple[Path, Tree]] = []
    with parsing(store.where(dcp_folder.INDEX)):
        notes = index.fields.get("mcore_data") or {}
        for path, entry in index.entries.items():
            name = trees.name_of(path)
            if isinstance(entry, Item) and (match := _OBJECT.fullmatch(name)):
                found.append(_sharded_object(reader, entry, *match.groups()))
            elif isinstance(entry, Tensor) and (
                shape := notes.get(name, {}).get("nd_reformulated_orig_global_shape")
            ):
                shape = checked_shape(getattr(shape, "value", shape))
                found.append((path, _unflattened(reader, name, entry, shape)))
            else:
                found.append((path, dcp_folder.leaf(reader, path, entry)))
        tree = dcp_folder.with_common_values(store, files, trees.nest(found))
    return DcpContents(store, "Megatron", tree, text_keys=True, dcp_save_id=index.save_id)


def _sharded_object(
    reader: ItemReader, item: Item, key: str, offset: str, shape: str
) -> tuple[Path, LargeValue]:
    """The objects under one key become nested lists, unless there is only one."""
    position = [] if (offset, shape) == ("0", "1") else map(int, offset.split("."))
    path = trees.with_indices([key, *position])
    return path, LargeValue(partial(_object, reader, trees.name_of(path), item))


def _object(reader: ItemReader, name: str, item: Item) -> Tree:
    """Megatron saves each object in a list of one."""
    saved = reader.value(name, item)
    return saved[0] if type(saved) is list and len(saved) == 1 else saved


def _unflattened(reader: ItemReader, name: str, tensor: Tensor, shape: Shape) -> Array:
    """A tensor whose model-parallel fragments were each flattened, and then cut into ranges.

    It is stored with a dim for each of the fragments' indices, and one for their elements.
    """
    *counts, length = tensor.shape
    local = tuple(whole // count for whole, count in zip(shape, counts, strict=True))
    by_fragment: dict[Shape, dict[Box, Item]] = defaultdict(dict)
    for box, item in tensor.shards.items():
        by_fragment[box.offset[:-1]][box] = item
    if math.prod(local) != length or math.prod(counts) * length != math.prod(shape):
        raise ValueError(f"the flattened ranges of {name!r} do not fit its shape {shape}")

    def block(position: Shape) -> Array:
        if (dim := len(position)) < len(counts):
            return concatenated([block((*position, at)) for at in range(counts[dim])], dim)
        # Each fragment is cut at other places, so one grid for all would have far too many chunks.
        ranges = tensor._replace(shards=by_fragment[position])
        within = Box((*position, 0), (*(1 for _ in position), length))
        return reshaped(dcp_folder.array(reader, name, ranges, within), local)

    return block(())
