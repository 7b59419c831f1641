"""Refusing the safetensors files in which DCP's Hugging Face writer has put a rank's shards.

That writer stores a shard under the whole tensor's name, with its offset but not the whole shape.
"""

from __future__ import annotations

import json
import re
from collections.abc import Mapping

from zshard.errors import CorruptCheckpointError, UnsupportedValueError, listing
from zshard.formats import safetensors
from zshard.formats.strided import checked_key
from zshard.spec import limits
from zshard.spec.manifest import parsing
from zshard.storage.store import Store

MARK = "DCP_SHARDING_INFO"  # a key of the file's metadata
_RANK_FILE = re.compile(r"(.*/)?shard-\d+-model-\d+-of-\d+\.safetensors")
_ADVICE = (
    "zshard cannot join such shards. If the folder has every rank's files, join them with torch's "
    "consolidate_safetensors_files; or save again, with enable_consolidation=True"
)


def require_whole(store: Store, key: str, metadata: Mapping[str, object]) -> None:
    """Raise if a file with this metadata holds shards, or may."""
    if MARK not in metadata:
        return
    with parsing(store.where(key)):
        places = json.loads(str(metadata[MARK]))
        shards = [name for name, place in places.items() if any(place["saved_offsets"])]
    if shards:
        raise UnsupportedValueError(
            f"{store.where(key)} holds only one rank's shard of {listing(shards, 3)}, from DCP's "
            f"Hugging Face writer. {_ADVICE}"
        )
    # A first shard starts at zero, as a whole tensor does, and no file says how many ranks saved.
    if _RANK_FILE.fullmatch(key):
        raise UnsupportedValueError(
            f"{store.where(key)} is one rank's file from DCP's Hugging Face writer, which does not "
            f"say whether its tensors are whole or only their first shards. {_ADVICE}"
        )


def require_all_whole(store: Store, keys: list[str]) -> None:
    """The same for several files, passing over those that are not sound safetensors."""
    for key in keys:
        try:
            _, metadata = safetensors.read_file(store, key)
        except (CorruptCheckpointError, UnsupportedValueError):
            continue
        require_whole(store, key, metadata)


def require_indexed_size(store: Store, index: str, key: str) -> None:
    """Raise if this writer's index, beside the file `key`, counts more bytes than its files hold.

    Without `save_distributed=True` all ranks write to the same files, and one rank's shards remain.
    """
    if (text := store.get(index, limits.DOCUMENT_BYTES)) is None:
        return
    with parsing(store.where(index)):
        document = json.loads(text)
        files = set(map(checked_key, document["weight_map"].values()))
        expected = int(document.get("metadata", {}).get("total_size", 0))
    if key not in files or not all(map(store.has, files)):
        return
    held = sum(a.nbytes for file in files for a in safetensors.read_file(store, file)[0].values())
    if held < expected:
        raise UnsupportedValueError(
            f"the tensors in {store.where()} have {held:,} bytes where its index counts "
            f"{expected:,}, so they are only one rank's shards: the ranks of DCP's Hugging Face "
            "writer overwrote each other's files. Save again, with save_distributed=True and "
            "enable_consolidation=True"
        )
