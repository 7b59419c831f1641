"""A DCP reader. It shows each tensor as one chunk, and leaves the overlaps to zshard's planner."""

from __future__ import annotations

import io
import uuid
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TypeGuard

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from zshard.dcp._located import Located
from zshard.dcp._param_groups import SavedGroups, Setting
from zshard.engine.array import Array
from zshard.engine.views import ShardView
from zshard.errors import MismatchError
from zshard.formats.contents import for_rank, warn_of_borrowing
from zshard.formats.dcp.folder import DcpContents
from zshard.formats.detect import open_contents
from zshard.formats.roles import Roles
from zshard.geometry.box import Box
from zshard.geometry.layout import Shard, ShardPiece
from zshard.handlers.problems import Problems
from zshard.handlers.process_group import process_place
from zshard.handlers.reads import Reads, read_now
from zshard.handlers.retyping import retype
from zshard.handlers.torch import deepspeed
from zshard.handlers.torch.allocation import torch_dtype
from zshard.handlers.torch.tensors import is_dtensor
from zshard.storage.locate import Location, StorageOptions
from zshard.tree.selection import Selection
from zshard.tree.trees import Path


class Reader(Located, StorageReader):
    """Makes `dcp.load` read a zshard checkpoint, or any other source that `load_sharded` reads."""

    def __init__(self, path: Location, *, storage_options: StorageOptions = None) -> None:
        super().__init__(path, storage_options)
        self._leaves: dict[str, object] = {}
        self._borrowed: list[str] = []
        self._roles = Roles({}, {}, [])
        self._load_id = str(uuid.uuid4())

    def reset(self, checkpoint_id: Location | None = None) -> None:
        super().reset(checkpoint_id)
        self._load_id = str(uuid.uuid4())

    def read_metadata(self) -> Metadata:
        contents, (members, rank) = open_contents(self._store), process_place(None)
        self._borrowed = []
        own = rank if len(members) == contents.world_size else None
        stored = contents.view(Selection())
        self._roles = Roles(contents.tree, stored, [] if own is None else [own])
        flat = list(_flatten(for_rank(stored, own, self._borrowed), ()))
        self._leaves = {".".join(map(str, path)): leaf for path, leaf in flat}
        if len(self._leaves) < len(flat):
            raise MismatchError(
                "DCP joins keys with dots, and two of these collide; use load_sharded"
            )
        save_id = contents.dcp_save_id if isinstance(contents, DcpContents) else contents.save_id
        return Metadata(
            {fqn: _describe(leaf) for fqn, leaf in self._leaves.items()},
            planner_data={".".join(map(str, path)): path for path, _ in flat},
            storage_meta=StorageMeta(self.checkpoint_id, save_id, self._load_id),
        )

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: object, **kwargs: object
    ) -> None:
        """Reading needs no coordination."""

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        targets, reads = getattr(planner, "state_dict", {}), Reads()
        self._warn_of_borrowing({item.storage_index.fqn for item in plan.items})
        if deepspeed.is_imported():
            deepspeed.MasterWeights().refuse_targets(targets.items())
        # torch computes wrong offsets for uneven FSDP2 over TP, so place DTensors ourselves.
        placed = set()
        for fqn, target in targets.items() if type(planner) is DefaultLoadPlanner else ():
            if is_dtensor(target) and _is_tensor(leaf := self._leaves.get(fqn)):
                _fill(reads, fqn, leaf, target)
                placed.add(fqn)
        resolved: list[tuple[ReadItem, torch.Tensor]] = []
        for item in plan.items:
            fqn = item.storage_index.fqn
            leaf, is_tensor = self._leaves[fqn], item.type is not LoadItemType.BYTE_IO
            if isinstance(leaf, Setting):
                leaf = leaf.value(targets)
                if is_tensor and not _is_tensor(leaf):
                    raise MismatchError(f"{fqn!r} is a tensor here, but was not saved as one")
            if not is_tensor or not _is_tensor(leaf):
                torch.save(_typed(fqn, read_now(leaf), targets.get(fqn)), pickled := io.BytesIO())
                planner.load_bytes(item, io.BytesIO(pickled.getvalue()))
            elif fqn not in placed:
                box = Box(tuple(item.storage_offsets), tuple(item.lengths))
                part = ShardView(leaf, Shard(box.size, (ShardPiece(box, (0,) * len(box.size)),)))
                tensor = planner.resolve_tensor(item)
                _fill(reads, fqn, leaf if box.size == leaf.shape else part, tensor)
                resolved.append((item, tensor))
        if misfits := reads.conflicts() or reads.lost_scales(self._roles):
            raise MismatchError(misfits[0])
        reads.run()
        for item, tensor in resolved:
            planner.commit_tensor(item, tensor)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _warn_of_borrowing(self, wanted: set[str]) -> None:
        """Warn only of the values from another rank that this load reads."""
        dotted = {name: name.replace("/", ".") + "." for name in self._borrowed}
        warn_of_borrowing(
            [n for n, start in dotted.items() if any(f"{w}.".startswith(start) for w in wanted)]
        )


@dataclass
class _Checks:
    strict: bool = True
    selection: Selection = field(default_factory=Selection)
    problems: Problems = field(default_factory=Problems)


def _typed(fqn: str, value: object, target: object) -> object:
    """The value with its target's enums. DCP shows only targets that are numbers or strings."""
    finish = retype(target, value, (fqn,), checks := _Checks())
    if checks.problems.misfits:
        raise MismatchError(checks.problems.misfits[0])
    return finish()


def _fill(reads: Reads, name: str, array: Array, target: torch.Tensor) -> None:
    if misfit := reads.fill(name, array, target):
        raise MismatchError(misfit)


def _describe(leaf: object) -> TensorStorageMetadata | BytesStorageMetadata:
    if isinstance(leaf, Setting):
        leaf = leaf.as_saved()
    if not _is_tensor(leaf):
        return BytesStorageMetadata()
    size, properties = torch.Size(leaf.shape), TensorProperties(torch_dtype(leaf.dtype))
    return TensorStorageMetadata(
        properties, size, [ChunkStorageMetadata(torch.Size([0] * len(size)), size)]
    )


def _is_tensor(leaf: object) -> TypeGuard[Array]:
    return isinstance(leaf, Array) and leaf.framework == "torch"


def _is_flattened(node: object) -> bool:
    """DCP's rule: it looks inside dicts, and inside lists that hold tensors or dicts."""
    return isinstance(node, dict) or (
        type(node) is list and any(_is_tensor(member) or _is_flattened(member) for member in node)
    )


def _flatten(node: object, path: Path) -> Iterator[tuple[Path, object]]:
    if isinstance(node, dict):
        groups = SavedGroups.of(node)
        for key, member in node.items():
            if groups is not None and key == "param_groups":
                yield from groups.leaves(path)
            else:
                yield from _flatten(member, (*path, str(key)))
    elif isinstance(node, list) and _is_flattened(node):
        for index, member in enumerate(node):
            yield from _flatten(member, (*path, index))
    else:
        yield path, node
