"""A DCP writer. It takes the steps of zshard's own save, with DCP carrying the messages."""

from __future__ import annotations

import dataclasses
import io
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import StorageWriter, WriteResult
from torch.futures import Future

from zshard.coordination.coordinator import Coordinator
from zshard.dcp._located import Located
from zshard.engine.scheduler import ignore
from zshard.errors import ShardingError, UnsupportedValueError
from zshard.formats.native.output import Options, Output, encode_attrs, new_save_id
from zshard.geometry.box import Box
from zshard.handlers import table
from zshard.handlers.process_group import process_place
from zshard.handlers.shards import LocalShards
from zshard.saving.assign import Planner
from zshard.saving.capture import capture
from zshard.saving.global_plan import GlobalPlan, packs_from_json, packs_to_json
from zshard.saving.merge import Claim, Sidecar, Tensor
from zshard.saving.rank_writer import RankWriter
from zshard.spec import dtypes, limits, manifest, values
from zshard.spec.values import Encoded
from zshard.storage.locate import Location, StorageOptions
from zshard.tree import trees
from zshard.tree.selection import Selection

# DCP never tells a writer that its save failed, so the next save to that path cleans up.
_unfinished: dict[str, tuple[Output, Any]] = {}


class Writer(Located, StorageWriter):
    """Makes `dcp.save` and `dcp.async_save` write a zshard checkpoint, with no pickle in it.

    The options are those of `save_sharded`.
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
    ) -> None:
        super().__init__(path, storage_options)
        self._options = Options(overwrite, compression, layout)
        self._attrs = encode_attrs(attrs)
        self._rank = 0

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("use_collectives", True) and len(process_place(None)[0]) > 1:
            raise UnsupportedValueError(
                "zshard commits once for all ranks; drop use_collectives=False"
            )
        self._rank = kwargs.get("rank", 0)

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        if not plan.usable:
            raise UnsupportedValueError(
                "a cached plan would send this save to the last one's folder; "
                "drop enable_plan_caching=True from the planner"
            )
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        save_id, url = new_save_id(), self._store.url
        plan = Planner(_merge(plans), len(plans)).plan(save_id, self._options.compression)
        if url in _unfinished:
            _unfinished.pop(url)[0].abort()
        output = Output(self._store, save_id, plan.catalog, self._options, on_cluster=False)
        _unfinished[url] = output, plan.tree
        orders = GlobalPlan.of(plan, save_id, output.ticket, url, self._options)
        return [dataclasses.replace(each, storage_data=orders) for each in plans]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        orders: GlobalPlan = plan.storage_data
        nodes = _resolve(plan, planner)
        # Values were planned unseen, as large ones. The small ones go back, for the manifest.
        small = {
            number: nodes.pop(fqn).json
            for number, (fqn, _) in enumerate(orders.asides)
            if isinstance(nodes.get(fqn), Encoded)
            and len(values.canonical(nodes[fqn].json)) <= limits.INLINE_VALUE_BYTES
        }
        share = RankWriter(orders, nodes.get, self._rank, self._rank)
        packs = share.write(orders.destination(self._store), ignore)
        aside = len(small) < sum(
            fqn in nodes or n in small for n, (fqn, _) in enumerate(orders.asides)
        )
        done: Future[list[WriteResult]] = Future()
        done.set_result(
            [WriteResult(MetadataIndex(""), share.nbytes, (packs_to_json(packs), small, aside))]
        )
        return done

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        output, tree = _unfinished.pop(self._store.url)
        packs, smalls, asides = zip(*(result.storage_data for (result,) in results), strict=True)
        inline = {
            values.canonical(manifest.large_value_node(number, rank).json): Encoded(value)
            for rank, small in enumerate(smalls)
            for number, value in small.items()
        }

        def filled(_: trees.Path, leaf: Any) -> Any:
            return inline.get(values.canonical(leaf.json), leaf)

        try:
            encoded = values.encode(trees.map_leaves(filled, tree))
            output.commit(
                encoded,
                self._attrs,
                len(results),
                list(packs_from_json(list(packs))),
                any(asides),
                text_keys=True,
            )
        except BaseException:
            output.abort()
            raise


def _box(item: WriteItem) -> Box:
    assert item.tensor_data is not None
    return Box(tuple(item.tensor_data.chunk.offsets), tuple(item.tensor_data.chunk.sizes))


def _merge(plans: list[SavePlan]) -> Any:
    """The tree that DCP's flat keys stand for, as zshard's planner takes it."""
    paths = {fqn: path for plan in plans for fqn, path in (plan.planner_data or {}).items()}
    nodes: dict[str, Any] = {}
    for rank, plan in enumerate(plans):
        for item in plan.items:
            fqn, data = item.index.fqn, item.tensor_data
            if data is None:
                nodes[fqn] = Sidecar(fqn, (rank,), shared=True)
                continue
            dtype = dtypes.named(str(data.properties.dtype).removeprefix("torch."))
            claim = Claim(
                (rank,), tuple(data.size), dtype, "torch", trusted=True, boxes=(_box(item),)
            )
            nodes.setdefault(fqn, Tensor(fqn, [])).claims.append(claim)
    ordered = {fqn: paths.get(fqn, (fqn,)) for fqn in (*paths, *nodes) if fqn in nodes}
    return trees.nest((trees.with_indices(path), nodes[fqn]) for fqn, path in ordered.items())


def _resolve(plan: SavePlan, planner: SavePlanner) -> dict[str, Any]:
    nodes: dict[str, Any] = {}
    for item in plan.items:
        fqn, data = item.index.fqn, planner.resolve_data(item)
        if isinstance(data, io.BytesIO):
            # The planner pickled this value a moment ago, in this process.
            value = torch.load(io.BytesIO(data.getvalue()), weights_only=False)
            nodes[fqn] = capture({fqn: value}, Selection(), Coordinator([0]))[fqn]
            continue
        box, local = _box(item), table.local_shards(fqn, data)
        if local.shape != box.size and (box.volume or data.numel()):
            raise ShardingError(
                f"DCP takes this rank's part of {fqn!r} for {box}, but it has shape {local.shape}. "
                "DCP misplaces uneven FSDP2 over tensor parallelism; use zshard.save_sharded"
            )
        assert item.tensor_data is not None
        shape = tuple(item.tensor_data.size)
        held = nodes.setdefault(fqn, LocalShards(shape, local.dtype, "torch", [], fqn))
        held.pieces += [piece._replace(box=box) for piece in local.pieces]
    return nodes
