"""Reading a Hugging Face folder: weight files, with or without an index."""

from __future__ import annotations

import fnmatch
import json
import re
from collections.abc import Callable

from zshard.errors import CheckpointNotFoundError, CorruptCheckpointError, listing
from zshard.formats import dcp_safetensors
from zshard.formats.strided import checked_key
from zshard.spec import limits
from zshard.spec.manifest import parsing
from zshard.storage.store import Store

INDEX = "model.safetensors.index.json"
_NUMBERED = re.compile(r"(.*-)(\d+)(-of-(\d{1,6})\.\w+)")


def main_files(store: Store, names: list[str]) -> dict[str, list[str] | None]:
    """The files that transformers would load, each with the tensors that an index puts there."""
    for main in ("model.safetensors", "pytorch_model.bin"):
        if main in names:  # even beside an index, which transformers may have left stale
            return {main: None}
        if main + ".index.json" in names:
            return _indexed(store, main + ".index.json")
    return {}


def other_files(store: Store, names: list[str]) -> dict[str, list[str] | None]:
    """The same, for a folder whose weights have other names, or no index."""
    for pattern in ("[!.]*.safetensors", "[!.]*_model*.bin"):
        if len(indexes := fnmatch.filter(names, pattern + ".index.json")) == 1:
            return _indexed(store, indexes[0])
        if files := fnmatch.filter(sorted(names), pattern):
            return dict.fromkeys(_one_model(store, files))
    return {}


def _indexed(store: Store, index: str) -> dict[str, list[str] | None]:
    files: dict[str, list[str]] = {}
    with parsing(store.where(index)):
        for name, file in json.loads(store.get(index, limits.DOCUMENT_BYTES) or b"")[
            "weight_map"
        ].items():
            files.setdefault(checked_key(file), []).append(name)
    return {**files}


def _one_model(store: Store, files: list[str]) -> list[str]:
    """Without an index, numbered names still say which files there should be."""
    numbered = [match for name in files if (match := _NUMBERED.fullmatch(name))]
    if len(numbered) == len(files) and len({(m[1], m[3]) for m in numbered}) == 1:
        start, number, end, count = numbered[0].groups()
        first = 0 if any(int(match[2]) == 0 for match in numbered) else 1
        return [
            f"{start}{n:0{len(number)}}{end}"
            for n in range(first, max(first + int(count), len(files) + first))
        ]
    if len(files) > 1:
        dcp_safetensors.require_all_whole(store, files)  # or the advice below would be unsafe
        raise CheckpointNotFoundError(
            f"{store.where()} holds {listing(files)}, and no index to say which make one model; "
            "give the path of one file"
        )
    return files


def read_folder(
    store: Store, files: dict[str, list[str] | None], read_file: Callable[[str], object]
) -> dict[str, object]:
    tensors: dict[str, object] = {}
    for file, listed in files.items():
        if not store.has(file):
            raise CorruptCheckpointError(
                f"cannot open the model in {store.where(file)}: it is missing; copy or download it"
            )
        if not isinstance(found := read_file(file), dict):
            raise CorruptCheckpointError(f"{store.where(file)} holds no dict of tensors")
        if absent := [name for name in listed or () if name not in found]:
            raise CorruptCheckpointError(
                f"{store.where(file)} lacks {listing(absent)}, which the index puts there; "
                "the folder mixes files from different saves"
            )
        if listed is None and (twice := [name for name in found if name in tensors]):
            raise CorruptCheckpointError(
                f"{store.where(file)} repeats {listing(twice)} from another file"
            )
        tensors.update(found if listed is None else {name: found[name] for name in listed})
    return tensors
