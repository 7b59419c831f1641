"""export: a safetensors folder, as transformers and inference servers load it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

from zshard.browse.checkpoint import Source, contents_of
from zshard.engine.array import located_arrays
from zshard.engine.planner import ArraySource
from zshard.engine.progress import Progress, check_progress, reporting
from zshard.engine.scheduler import Work, check_client, run
from zshard.errors import MismatchError, UnsupportedValueError, listing, warn
from zshard.formats.casts import CastRules
from zshard.formats.contents import Contents, for_rank, warn_of_borrowing
from zshard.formats.given_files import Content, Files
from zshard.formats.hub.model_config import CONFIG, PEFT, main_dtype, parse, stem_for
from zshard.formats.hub.peft_names import ADAPTER_CONFIG, adapter_names
from zshard.formats.native.output import Options, require_shared_storage
from zshard.formats.roles import Roles
from zshard.formats.safetensors_writer import Tensors, header_of, in_files, nbytes_of, write_file
from zshard.geometry.sharding import is_count
from zshard.jobs.carried_files import CarriedFiles
from zshard.jobs.export_files import ExportFiles
from zshard.jobs.export_index import MODELS, encode_index, export_kind
from zshard.jobs.fingerprint import fingerprint
from zshard.spec.values import Unreadable
from zshard.storage.commit.journal import JournaledFile
from zshard.storage.commit.resuming import resumable
from zshard.storage.locate import Location, StorageOptions, locate_output, second_options
from zshard.tree import trees
from zshard.tree.selection import Rename, Select, Selection

if TYPE_CHECKING:
    from distributed import Client

# Not dask.utils.parse_bytes, which would take "" for one byte and "GB" for a gigabyte.
_SIZE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def export(
    path: Source,
    dst: Location,
    *,
    select: Select = None,
    rename: Rename = None,
    dtype: object = None,
    files: Files | Mapping[str, Content | None] = (),
    max_shard_size: int | str = "5GB",
    overwrite: bool = False,
    client: Client | None = None,
    storage_options: StorageOptions = None,
    dst_storage_options: StorageOptions = None,
    progress: Progress = None,
) -> None:
    """Write a checkpoint's tensors as a safetensors folder with an index.

    Data streams in bounded memory, and `dst` appears whole or not at all. Plain values are left
    out, and tied tensors are written under each of their names. The source's config, tokenizer and
    other `files` come along, but not old weights or a trainer's state. With an
    `adapter_config.json`, a PEFT adapter gets PEFT's names. After a kill or a failure, the same
    call goes on where it stopped, unless the source has changed.

    Args:
        path: The source, as for `load_sharded`.
        dst: The folder to write.
        select: The stored names to export: one or more patterns, or a function of the name.
        rename: A function from stored names to new ones, or a dict of prefixes.
        dtype: The type to cast floating-point weights to, or a dict from patterns to types.
            Step counts, settings, and quantized weights with their scales stay as they are.
            `config.json` then states the type that most weights have.
        files: More files, or others than the source's, as for `save_sharded`. A bare name is also
            looked for in the source, and None in a dict leaves the source's file out.
        max_shard_size: The most bytes in a file, or text such as `"2GB"`. A tensor is never split.
        overwrite: Atomically replace an earlier export at `dst`. Files that were added to it or
            edited since are kept.
        client: A `distributed.Client` whose workers do the work, one file to a task.
        storage_options: Settings and credentials for the source's URL.
        dst_storage_options: The same for `dst`. By default, `storage_options`.
        progress: True for a bar, or a function of bytes done and bytes in all.
    """
    check_client(client)
    check_progress(progress)
    rules, most = CastRules(dtype), _parse_size(max_shard_size)
    overwrite = Options(overwrite).overwrite
    options = second_options(dst_storage_options, storage_options)
    target = locate_output(dst, options)
    contents = contents_of(path, storage_options)
    tensors, roles = _tensors(contents, Selection(select, rename), rules)
    stores = [(target, options), (contents.store, storage_options)]
    extras = ExportFiles(files, contents, stores, overwrite)
    if adapter := _adapter(tensors, extras, contents):
        model, tensors, most = MODELS[PEFT], adapter, nbytes_of(adapter)  # PEFT reads one file
    else:
        model = MODELS[stem_for(extras.get)]
        _warn_of_levels(tensors, extras)
        main = main_dtype(tensors.values(), roles)
        # A view may have cast its tensor, and a checkpoint's config may be from before a cast.
        may_be_cast = dtype is not None or contents.is_derived
        if main and (may_be_cast or (contents.save_id and extras.carries_other_dtype(main))):
            extras.state_dtype(main)
    shards, names = in_files(tensors, most, model), extras.names(model)
    headers = {file: header_of(shard) for file, shard in shards.items()}
    carried = CarriedFiles(extras.read, names)
    arrays = [tensor.array for shard in shards.values() for tensor in shard.values()]
    index = partial(encode_index, model, shards, others=carried.entries)
    known = fingerprint(target, arrays, [index(""), *headers.values()])

    with resumable(
        target,
        export_kind(target, extras.given, model.index_file),
        index(known.digest),
        known.job,
        overwrite=overwrite,
        on_cluster=client is not None,
        draft=index(known.digest, draft=True),
    ) as attempt:
        carried.write_to(attempt.store)
        work = []
        for name, shard in shards.items():
            nbytes, header = nbytes_of(shard), headers[name]
            file = JournaledFile.of(attempt, known.digest, name, len(header) + nbytes)
            work.append(Work(partial(write_file, file, header, shard), nbytes))
        with reporting(progress, "export", nbytes_of(tensors)) as advance:
            run("export", work, threads=target.write_threads, client=client, advance=advance)
        known.require_same_source()
        if client is not None:
            require_shared_storage(attempt.store, shards.keys() - attempt.store.files())


def _tensors(contents: Contents, selection: Selection, rules: CastRules) -> tuple[Tensors, Roles]:
    borrowed: list[str] = []
    chosen = contents.view(selection)
    stored = for_rank(chosen, 0 if contents.world_size == 1 else None, borrowed)
    unreadable = (path for path, leaf in trees.leaves(stored) if type(leaf) is Unreadable)
    if skipped := list(map(trees.name_of, unreadable)):
        warn(f"zshard cannot read {listing(skipped)}, so any tensors in them are not exported")
    if not (arrays := located_arrays(stored)):
        raise MismatchError(f"there are no tensors to export from {contents.store.where()}")
    warn_of_borrowing([b for b in borrowed if any(f"{a}/".startswith(f"{b}/") for a in arrays)])
    casts = rules.apply(roles := Roles(contents.tree, chosen, ()))
    tensors = {
        name: ArraySource(array, casts.dtype_of(path, array))
        for name, (path, array) in arrays.items()
    }
    return tensors, roles


def _adapter(tensors: Tensors, extras: ExportFiles, source: Contents) -> Tensors | None:
    """The tensors under PEFT's names, if they are an adapter's and its config goes with them."""
    config = parse(data := extras.get(ADAPTER_CONFIG))
    if data is not None and config is None:
        warn(f"{ADAPTER_CONFIG!r} is not a JSON object, so the tensors do not get PEFT's names")
    if config is None or "peft_type" not in config:  # other libraries use this name too
        return None
    from_peft = source.save_id is None and source.store.has(MODELS[PEFT].single_file)
    if names := adapter_names(tensors, config, from_peft=from_peft):
        extras.leave_out(CONFIG)  # with it, transformers would look here for the base model
        return {new: tensors[name] for name, new in names.items()}
    if extras.leave_out(ADAPTER_CONFIG):
        warn(f"the source's {ADAPTER_CONFIG!r} is left out, since no tensor is an adapter's")
    return None


def _warn_of_levels(tensors: Tensors, extras: ExportFiles) -> None:
    """transformers gives random values to the weights whose names it does not find."""
    if all("/" in name for name in tensors) and "model_type" in (parse(extras.get(CONFIG)) or ()):
        first = next(iter(tensors))
        top = first.partition("/")[0]
        warn(
            f"transformers will not know names such as {first!r}; if {top!r} is the model, pass "
            f"select={top!r} and rename={{{top + '/'!r}: ''}}"
        )


def _parse_size(size: int | str) -> int:
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        power = " kmgt".index((match[2] or " ").lower())
        size = int(float(match[1]) * (1024 if match[3] else 1000) ** power)
    if not is_count(size, 1):
        raise UnsupportedValueError(
            f"max_shard_size= takes bytes, or text such as '5GB', not {size!r}"
        )
    return int(size)
