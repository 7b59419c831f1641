"""The files that a checkpoint holds beside its arrays: their entries, and the names allowed."""

from __future__ import annotations

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from zshard.spec import keys, limits
from zshard.spec.limits import is_within
from zshard.spec.values import Json

_LEVEL_BYTES = 238  # 255, less the suffix of a temporary file
_ZARR_METADATA = {keys.METADATA, ".zgroup", ".zarray", ".zattrs", ".zmetadata"}
_RESERVED = re.compile(r"_zshard[.-].*|.*\.tmp-[0-9a-f]{12}|[^/]*\.safetensors\.index\.json")


class FileEntry(NamedTuple):
    name: str
    size: int
    sha256: str

    @staticmethod
    def of(name: str, data: bytes) -> FileEntry:
        return FileEntry(name, len(data), hashlib.sha256(data).hexdigest())


def to_json(entries: Iterable[FileEntry]) -> Json:
    return {name: [size, sha256] for name, size, sha256 in entries}


def from_json(document: Json) -> tuple[FileEntry, ...]:
    entries = tuple(FileEntry(name, *facts) for name, facts in document.items())
    for name, size, sha256 in entries:
        if reason := objection_to(name):
            raise ValueError(f"it lists the file {name!r}, which {reason}")
        if not is_within(size, 0, limits.FILE_BYTES) or not re.fullmatch("[0-9a-f]{64}", sha256):
            raise ValueError(f"the entry of the file {name!r} is invalid")
    return entries


def objection_to(name: str) -> str | None:
    """Why no checkpoint or export can hold a file of this name. It completes "the name ..."."""
    levels = name.split("/")
    if {"", ".", ".."}.intersection(levels) or "\\" in name:
        return "is not a relative path with '/' between its levels, and without '.' or '..'"
    if not name.isprintable():
        return "has a character that is not printable"
    if any(level.endswith((".", " ")) for level in levels):
        return "ends with a dot or a space, which some stores drop"
    if len(name.encode()) > keys.KEY_BYTES or max(len(n.encode()) for n in levels) > _LEVEL_BYTES:
        return "is too long for some file systems and stores"
    if _ZARR_METADATA.intersection(map(_folded, levels)):
        return "would be taken for Zarr's metadata"
    if _RESERVED.fullmatch(_folded(name)):
        return "is of a kind by which zshard commits a folder"
    return None


def _folded(name: str) -> str:
    """A name as some file systems compare it: ignoring case and Unicode normalization."""
    return unicodedata.normalize("NFD", name).casefold()


def objections(names: Iterable[str], arrays: Sequence[str] = ()) -> dict[str, str]:
    """The names that cannot be files beside the earlier ones and these arrays' folders, and why.

    A file may lie in a group's folder, where Zarr readers pass over it as they do at the root.
    """
    if not (names := list(names)):
        return {}
    leaves = {_folded(folder): f"the tensor {keys.display_name(folder)!r}" for folder in arrays}
    folders = {_folded(folder): folder for folder in keys.ancestors(arrays)}
    found = {}
    for name in names:
        above = keys.ancestors([name])
        rivals = [leaves.get(_folded(each)) for each in (*above, name)]
        # A folder may be shared, but only if it is spelled the same.
        taken = [(folders.get(_folded(each)), each) for each in above]
        taken.append((folders.get(_folded(name)), ""))
        rivals += [f"the folder {theirs!r}" for theirs, ours in taken if theirs not in (None, ours)]
        if reason := objection_to(name):
            found[name] = reason
        elif rival := next(filter(None, rivals), None):
            found[name] = f"collides with {rival}"
        else:
            leaves[_folded(name)] = f"the file {name!r}"
            folders |= {_folded(each): each for each in above}
    return found
