"""export: a safetensors folder, as transformers and inference servers load it."""

from __future__ import annotations

import json
import os
import re
import secrets
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING

from zshard.engine.array import located_arrays
from zshard.engine.planner import ArraySource
from zshard.engine.progress import Progress, reporting
from zshard.engine.scheduler import Work, check_client, run
from zshard.errors import (
    CheckpointNotFoundError,
    MismatchError,
    UnsupportedValueError,
    listing,
    warn,
)
from zshard.formats.casts import CastRules
from zshard.formats.contents import Contents, for_rank, warn_of_borrowing
from zshard.formats.detect import open_contents
from zshard.formats.hub_folder import INDEX
from zshard.formats.native.output import Options
from zshard.formats.roles import Roles
from zshard.formats.safetensors_writer import Tensors, header_of, in_files, nbytes_of, write_file
from zshard.geometry.sharding import is_count
from zshard.spec.values import Unreadable
from zshard.storage.commit.ownership import is_bookkeeping
from zshard.storage.commit.protocol import Kind, Owns
from zshard.storage.locate import Location, StorageOptions, locate, locate_second
from zshard.storage.store import TEMPORARY, Store
from zshard.tree import trees
from zshard.tree.selection import Rename, Select, Selection

if TYPE_CHECKING:
    from distributed import Client

_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
# Not dask.utils.parse_bytes, which would take "" for one byte and "GB" for a gigabyte.
_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)
_EXTRA_FILE_BYTES = 1 << 30


def export(
    path: Location,
    dst: Location,
    *,
    select: Select = None,
    rename: Rename = None,
    dtype: object = None,
    files: Iterable[Location] = (),
    max_shard_size: int | str = "5GB",
    overwrite: bool = False,
    client: Client | None = None,
    storage_options: StorageOptions = None,
    dst_storage_options: StorageOptions = None,
    progress: Progress = None,
) -> None:
    """Write a checkpoint's tensors as a safetensors folder with an index.

    Data streams in bounded memory, and `dst` appears whole or not at all. Plain values are left
    out, and tied tensors are written under each of their names.

    Args:
        path: The source, as for `load_sharded`.
        dst: The folder to write.
        select: The stored names to export: one or more patterns, or a function of the name.
        rename: A function from stored names to new ones, or a dict of prefixes.
        dtype: The type to cast floating-point weights to, or a dict from patterns to types.
            Step counts, settings, and quantized weights with their scales stay as they are.
        files: Files to copy in, such as `config.json`. A bare name is also looked for in the
            source.
        max_shard_size: The most bytes in a file, or text such as `"2GB"`. A tensor is never split.
        overwrite: Atomically replace an earlier export at `dst`.
        client: A `distributed.Client` whose workers do the work, one file to a task.
        storage_options: Settings and credentials for the source's object store.
        dst_storage_options: The same for `dst`. By default, `storage_options`.
        progress: True for a bar, or a function of bytes done and bytes in all.
    """
    check_client(client)
    rules, most = CastRules(dtype), _parse_size(max_shard_size)
    target = locate_second(dst, dst_storage_options, storage_options)
    contents = open_contents(locate(path, storage_options))
    tensors = _tensors(contents, Selection(select, rename), rules)
    shards, extras = in_files(tensors, most), _read_files(files, contents.store)
    headers = {file: header_of(shard) for file, shard in shards.items()}
    total = nbytes_of(tensors)
    index = {
        "metadata": {
            "total_size": total,
            "zshard": {"id": secrets.token_hex(16), "files": [*shards, *extras]},
        },
        "weight_map": {name: file for file, shard in shards.items() for name in shard},
    }

    root = json.dumps(index, indent=2).encode()
    attempt = target.commits.begin(Kind(INDEX, _owner), Options(overwrite).overwrite, root)
    try:
        for name, data in extras.items():
            attempt.store.put(name, data)
        jobs = [
            Work(partial(write_file, attempt.store, file, headers[file], shard), nbytes_of(shard))
            for file, shard in shards.items()
        ]
        with reporting(progress, "export", total) as advance:
            run("export", jobs, threads=target.write_threads, client=client, advance=advance)
        temporary = filter(TEMPORARY.search, attempt.store.files())
        attempt.store.delete([key for key in temporary if TEMPORARY.sub("", key) in shards])
        attempt.commit(root)
    except BaseException:
        attempt.abort(writers_stopped=client is None)
        raise


def _tensors(contents: Contents, selection: Selection, rules: CastRules) -> Tensors:
    borrowed: list[str] = []
    chosen = contents.view(selection)
    stored = for_rank(chosen, 0 if contents.world_size == 1 else None, borrowed)
    unreadable = (path for path, leaf in trees.leaves(stored) if type(leaf) is Unreadable)
    if skipped := list(map(trees.name_of, unreadable)):
        warn(f"zshard cannot read {listing(skipped)}, so any tensors in them are not exported")
    if not (arrays := located_arrays(stored)):
        raise MismatchError(f"there are no tensors to export from {contents.store.where()}")
    warn_of_borrowing([b for b in borrowed if any(f"{a}/".startswith(f"{b}/") for a in arrays)])
    casts = rules.apply(Roles(contents.tree, chosen, ()))
    return {
        name: ArraySource(array, casts.dtype_of(path, array))
        for name, (path, array) in arrays.items()
    }


def _owner(index: bytes, where: str) -> Owns | None:
    try:
        return {INDEX, *json.loads(index)["metadata"]["zshard"]["files"]}.__contains__
    except (ValueError, LookupError, TypeError):
        return None


def _parse_size(size: int | str) -> int:
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        power = " kmgt".index((match[2] or " ").lower())
        size = int(float(match[1]) * (1024 if match[3] else 1000) ** power)
    if not is_count(size, 1):
        raise UnsupportedValueError(
            f"max_shard_size= takes bytes, or text such as '5GB', not {size!r}"
        )
    return int(size)


def _read_files(files: Iterable[Location], source: Store) -> dict[str, bytes]:
    extras: dict[str, bytes] = {}
    for file in [files] if isinstance(files, str | os.PathLike) else files:
        folder, name = os.path.split(os.fspath(file))
        if name in extras or _WEIGHTS.fullmatch(name) or is_bookkeeping(name):
            raise MismatchError(f"files= would put a second {name!r} in the export")
        stores = [locate(folder or "."), *([] if folder else [source])]
        found = {store.get(name, _EXTRA_FILE_BYTES) or b"" for store in stores if store.has(name)}
        if not found:
            raise CheckpointNotFoundError(f"files= names {os.fspath(file)!r}, which is not a file")
        if len(found) > 1:
            raise MismatchError(
                f"files= names {name!r}, which differs between the working folder and the source; "
                f"write './{name}', or the source's path to it"
            )
        extras[name] = found.pop()
    return extras
