"""A DCP writer. It takes the steps of zshard's own save, with DCP carrying the messages."""

from __future__ import annotations

import dataclasses
import io
import sys
from collections.abc import Mapping
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, StorageMeta
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from zshard.dcp._located import Located
from zshard.engine.scheduler import ignore
from zshard.errors import ShardingError, UnsupportedValueError
from zshard.formats.native.output import Options, Output
from zshard.geometry.box import Box
from zshard.handlers import table
from zshard.handlers.process_group import process_place
from zshard.handlers.shards import LocalShards
from zshard.saving.capture import capture
from zshard.saving.global_plan import GlobalPlanner, destination_of, global_plan
from zshard.saving.merge import GlobalTensor, Holding, Sidecar
from zshard.saving.messages import GlobalPlan, Written
from zshard.saving.rank_writer import RankWriter
from zshard.spec import dtypes, values
from zshard.spec.builder import ManifestBuilder, encode_attrs, fits_inline
from zshard.spec.limits import is_within
from zshard.spec.values import Encoded
from zshard.storage.locate import Location, StorageOptions
from zshard.tree import trees
from zshard.tree.selection import Selection
from zshard.tree.structs import is_struct

# Rank 0's saves that have begun and not committed, by path. DCP never tells a writer that its save
# failed, and the retry usually has a new writer. So the next save to a path aborts the last one
# here. Otherwise its lock or lease would last as long as the process.
_unfinished: dict[str, Output] = {}


class _Request(NamedTuple):
    """The `storage_data` of a rank's plan."""

    plan: GlobalPlan
    rank: int  # older versions of torch do not tell a writer its rank


class _Reply(NamedTuple):
    """The `storage_data` of a rank's result."""

    written: Written
    small_values: dict[int, Encoded]  # by sidecar number


class Writer(Located, StorageWriter):
    """Makes `dcp.save` and `dcp.async_save` write a zshard checkpoint, with no pickle in it.

    The first options are those of `save_sharded`. The last five are `FileSystemWriter`'s:
    `thread_count` is how many threads write, and the others change nothing, since zshard always
    syncs, copies a window at a time, and has `layout` for the number of files.
    """

    def __init__(
        self,
        path: Location,
        *,
        overwrite: bool = False,
        attrs: Mapping[str, Any] | None = None,
        compression: str | None = None,
        layout: str = "plain",
        storage_options: StorageOptions = None,
        thread_count: int | None = None,
        single_file_per_rank: bool | None = None,
        sync_files: bool | None = None,
        per_thread_copy_ahead: int | None = None,
        cache_staged_state_dict: bool | None = None,
    ) -> None:
        if thread_count is not None and not is_within(thread_count, 1, sys.maxsize):
            raise UnsupportedValueError(f"thread_count= takes a positive int, not {thread_count!r}")
        super().__init__(path, storage_options)
        self._options = Options(overwrite, compression, layout)
        self._attrs, self._threads = encode_attrs(attrs), thread_count

    def storage_meta(self) -> StorageMeta:
        """A save gets its id as it begins, so only the metadata that it returns has one."""
        return StorageMeta(checkpoint_id=self.checkpoint_id)

    def set_up_storage_writer(self, is_coordinator: bool, *args: object, **kwargs: object) -> None:
        if not kwargs.get("use_collectives", True) and len(process_place(None)[0]) > 1:
            raise UnsupportedValueError(
                "zshard commits once for all ranks; drop use_collectives=False"
            )

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        if not getattr(plan, "usable", True):  # torch 2.6 has no cached plans
            raise UnsupportedValueError(
                "a cached plan would send this save to the last one's folder; "
                "drop enable_plan_caching=True from the planner"
            )
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        manifest = ManifestBuilder[str](
            world_size=len(plans),
            packed=self._options.packed,
            compression=self._options.compression,
            attrs=self._attrs,
            text_keys=True,
        )
        # DCP lists every box of every rank, which is too much to cache between saves.
        assignments = GlobalPlanner(_merge(plans), len(plans), reuse=False).plan(manifest)
        if failed := _unfinished.pop(self._store.url, None):
            failed.abort()
        output = Output(self._store, manifest, overwrite=self._options.overwrite, on_cluster=False)
        _unfinished[self._store.url] = output
        plan = global_plan(output, assignments)
        return [
            dataclasses.replace(each, storage_data=_Request(plan, rank))
            for rank, each in enumerate(plans)
        ]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        request: _Request = plan.storage_data
        nodes = _resolve(plan, planner)
        # DCP's plans do not give a value's size, so all were planned as large. The small ones go
        # back to rank 0, for the manifest.
        small_values = {}
        for sidecar in request.plan.assignments.sidecars:
            node = nodes.get(sidecar.node_id) if sidecar.rank == request.rank else None
            if isinstance(node, Encoded) and fits_inline(values.canonical(node.json)):
                small_values[sidecar.number] = node
                del nodes[sidecar.node_id]
        writer = RankWriter(request.plan, nodes.get, request.rank, request.rank)
        destination = destination_of(request.plan, self._store)
        if self._threads is not None:
            destination.store.write_threads = self._threads
        written = writer.write(destination, ignore)
        done: Future[list[WriteResult]] = Future()
        reply = _Reply(written, small_values)
        done.set_result([WriteResult(MetadataIndex(""), writer.nbytes, reply)])
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        output = _unfinished.pop(self._store.url)
        replies: list[_Reply] = [result.storage_data for (result,) in results]
        try:
            for reply in replies:
                for number, value in reply.small_values.items():
                    output.manifest.inline(number, value)
            output.commit([pack for reply in replies for pack in reply.written.packs])
        except BaseException:
            output.abort()
            raise
        metadata.storage_meta = StorageMeta(self.checkpoint_id, output.manifest.save_id)


def _box(item: WriteItem) -> Box:
    assert item.tensor_data is not None
    return Box(tuple(item.tensor_data.chunk.offsets), tuple(item.tensor_data.chunk.sizes))


def _merge(plans: list[SavePlan]) -> object:
    """The tree that DCP's flat keys stand for, as zshard's planner takes it."""
    paths = {fqn: path for plan in plans for fqn, path in (plan.planner_data or {}).items()}
    nodes: dict[str, list[Holding] | Sidecar] = {}
    for rank, plan in enumerate(plans):
        for item in plan.items:
            fqn, data = item.index.fqn, item.tensor_data
            if data is None:
                nodes[fqn] = Sidecar(fqn, (rank,), shared=True)
                continue
            dtype = dtypes.option(data.properties.dtype)
            holding = Holding(
                (rank,), tuple(data.size), dtype, "torch", trusted=True, boxes=(_box(item),)
            )
            holdings = nodes.setdefault(fqn, [])
            assert isinstance(holdings, list)
            holdings.append(holding)
    leaves = {k: GlobalTensor(k, tuple(n)) if isinstance(n, list) else n for k, n in nodes.items()}
    ordered = {fqn: paths.get(fqn, (fqn,)) for fqn in (*paths, *nodes) if fqn in nodes}
    return trees.nest((trees.with_indices(path), leaves[fqn]) for fqn, path in ordered.items())


def _would_lose_its_type(value: object) -> bool:
    """DCP shows a reader only those targets that are tensors, numbers or strings."""
    is_enum = isinstance(value, Enum) and not isinstance(value, int | float | str)
    return is_enum or is_struct(value)


def _resolve(plan: SavePlan, planner: SavePlanner) -> dict[str, object]:
    nodes: dict[str, object] = {}
    for item in plan.items:
        fqn, data = item.index.fqn, planner.resolve_data(item)
        if isinstance(data, io.BytesIO):
            # The planner pickled this value a moment ago, in this process.
            value = torch.load(io.BytesIO(data.getvalue()), weights_only=False)
            if trees.holds(value, _would_lose_its_type):
                raise UnsupportedValueError(
                    f"dcp.load could not give {fqn!r} its type back; convert it to plain data, or "
                    "use save_sharded"
                )
            nodes[fqn] = capture({fqn: value}, Selection())[fqn]
            continue
        box, local = _box(item), table.local_shards(fqn, data)
        if local.shape != box.size and (box.volume or data.numel()):
            raise ShardingError(
                f"DCP takes this rank's part of {fqn!r} for {box}, but it has shape {local.shape}. "
                "DCP misplaces uneven FSDP2 over tensor parallelism; use zshard.save_sharded"
            )
        assert item.tensor_data is not None
        shape = tuple(item.tensor_data.size)
        shards = nodes.setdefault(fqn, LocalShards(shape, local.dtype, "torch", [], fqn))
        assert isinstance(shards, LocalShards)
        shards.pieces += [piece._replace(box=box) for piece in local.pieces]
    return nodes
