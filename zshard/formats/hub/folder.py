"""Reading a Hugging Face folder: weight files, with or without an index."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import TypeVar

from zshard.errors import CheckpointNotFoundError, CorruptCheckpointError, listing
from zshard.formats.contents import Contents
from zshard.formats.dcp import safetensors as dcp_safetensors
from zshard.formats.hub.weight_files import Model, WeightFile, holds_weights, may_be_needed
from zshard.formats.parallel import on_threads
from zshard.formats.side_files import SideFiles
from zshard.formats.strided import checked_key
from zshard.spec import limits
from zshard.spec.manifest import parsing
from zshard.storage.store import Store

T = TypeVar("T")

INDEX = "model.safetensors.index.json"
# Subfolders that are part of a model: a tokenizer's templates, and sentence-transformers' modules.
_PART = re.compile(r"additional_chat_templates|\d+_[A-Za-z]\w*")
_NAME_PARTS = {"chat_template.jinja", "modules.json"}  # without these, it has no such subfolders


def main_files(store: Store, names: list[str]) -> dict[str, list[str] | None]:
    """The files that transformers would load, each with the tensors that an index puts there."""
    for main in ("model.safetensors", "pytorch_model.bin"):
        if main in names:  # even beside an index, which transformers may have left stale
            return {main: None}
        if main + ".index.json" in names:
            return indexed(store, main + ".index.json")
    return {}


def other_files(store: Store, names: list[str]) -> dict[str, list[str] | None]:
    """The same, for a folder whose weights have other names, or no index."""
    models: dict[Model, list[WeightFile]] = {}
    for file in filter(None, map(WeightFile.parse, sorted(names))):
        # Many things are called .bin, such as a Trainer's arguments.
        if file.model.extension != "bin" or "_model" in file.model.stem or file.is_index:
            models.setdefault(file.model, []).append(file)
    if not (chosen := _preferred(models)):
        return {}
    if len(chosen) == 1:
        return _files_of(store, models[chosen[0]], names)
    files = [file for model in chosen for file in models[model] if not file.is_index]
    dcp_safetensors.require_all_whole(store, [file.name for file in files])  # or advice is unsafe
    if all(file.number is None for file in files):
        shown, advice = [file.name for file in files], "give the path of one file"
    else:
        shown = [models[model][0].name for model in chosen]
        advice = "move or link one model's files to a folder of their own"
    raise CheckpointNotFoundError(
        f"{store.where()} holds {listing(shown)}, and nothing to say which is the model; {advice}"
    )


def _preferred(models: dict[Model, list[WeightFile]]) -> list[Model]:
    """A model comes before its variants, safetensors before pickles, and an index before none."""
    plain = {model.stem for model in models if not model.variant}
    if "pytorch_model" in plain:
        plain.add("model")  # transformers' two names for one model
    chosen = [model for model in models if not (model.variant and model.stem in plain)]
    chosen = [model for model in chosen if model.extension == "safetensors"] or chosen
    indexed = [model for model in chosen if any(file.is_index for file in models[model])]
    rivals = [model for model in chosen if model.stem in {each.stem for each in indexed}]
    return rivals or chosen


def _files_of(
    store: Store, files: list[WeightFile], names: list[str]
) -> dict[str, list[str] | None]:
    single = [file.name for file in files if file.number is None and not file.is_index]
    if index := next((file.name for file in files if file.is_index), None):
        listed = indexed(store, index)
        # An index may be left from an earlier save, whose shards were deleted or replaced.
        if not single or (single[0] not in listed and listed.keys() <= set(names)):
            return listed
    return dict.fromkeys(single or _all_shards(store, files))


def indexed(store: Store, index: str) -> dict[str, list[str] | None]:
    files: dict[str, list[str]] = {}
    with parsing(store.where(index)):
        for name, file in json.loads(store.get(index, limits.DOCUMENT_BYTES) or b"")[
            "weight_map"
        ].items():
            files.setdefault(checked_key(file), []).append(name)
    return {**files}


def _all_shards(store: Store, files: list[WeightFile]) -> list[str]:
    """Without an index, numbered names still say which files there should be."""
    numbered = [(file.name, file.number) for file in files if file.number is not None]
    forms = {(name[: at.start], name[at.stop :]) for name, at in numbered}
    if len(forms) > 1:
        raise CheckpointNotFoundError(
            f"{store.where()} holds {listing(name for name, _ in numbered)}, which are from "
            "different saves, and no index; move or link one save's files to a folder of their own"
        )
    ((start, end),), numbers = forms, [name[at] for name, at in numbered]
    first = 0 if 0 in map(int, numbers) else 1
    count = max(files[0].shards, len(files))
    return [f"{start}{n:0{len(numbers[0])}}{end}" for n in range(first, first + count)]


def read_files(store: Store, names: list[str], read_file: Callable[[str], T]) -> list[T]:
    def read(name: str) -> T:
        if not store.has(name):
            raise CorruptCheckpointError(
                f"cannot open the model in {store.where(name)}: it is missing; copy or download it"
            )
        return read_file(name)

    if store.is_folder or len(names) == 1:
        return list(map(read, names))
    return on_threads(read, names, store.read_threads)  # each takes a few round trips


def joined(
    store: Store, files: dict[str, list[str] | None], trees: list[object]
) -> dict[str, object]:
    """The tensors of all the files, from what each of them holds."""
    tensors: dict[str, object] = {}
    for (file, listed), found in zip(files.items(), trees, strict=True):
        if not isinstance(found, dict):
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


def is_committed_export(names: list[str]) -> bool:
    """Whether a folder that was written in place has the index that commits an export."""
    return any(name.endswith(".safetensors.index.json") for name in names)


def is_side_file(name: str) -> bool:
    """Whether a file, by its path in the folder, is other than the model's own weights."""
    folder, slash, _ = name.partition("/")
    return not holds_weights(name) or bool(slash and _PART.fullmatch(folder))


def other_tensor_files(source: Contents) -> list[str]:
    """The files of tensors that a model may need, and that its folder does not open as."""
    if source.format not in ("safetensors", "torch.save"):
        return []
    names = source.store.entries()[1]
    if not (found := [name for name in names if may_be_needed(name) and name[0] != "."]):
        return []
    weights = (
        main_files(source.store, names)
        or dcp_safetensors.rank_files(names)
        or other_files(source.store, names)
    )
    return sorted(name for name in found if name not in weights)


def side_files(store: Store, names: list[str]) -> SideFiles:
    """A folder's files other than weights, in any format."""
    found = list(names)
    for folder in filter(_PART.fullmatch, store.entries()[0] if _NAME_PARTS & set(names) else ()):
        found += (f"{folder}/{name}" for name in store.child(folder).files())
    visible = (name for name in sorted(found) if "/." not in f"/{name}" and is_side_file(name))
    # A folder may also list broken links and pipes.
    return SideFiles(store, (name for name in visible if not store.is_folder or store.has(name)))
