"""A DCP reader. It shows each tensor as one chunk, and leaves the overlaps to zshard's planner."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, TypeGuard, cast

import torch
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from zshard.dcp._located import Located
from zshard.engine.array import Array
from zshard.engine.views import ShardView
from zshard.errors import MismatchError
from zshard.formats.contents import for_rank, warn_of_borrowing
from zshard.formats.detect import open_contents
from zshard.geometry.box import Box
from zshard.geometry.layout import Shard, ShardPiece
from zshard.handlers.process_group import process_place
from zshard.handlers.reads import Reads, read_now
from zshard.handlers.torch.allocation import torch_dtype
from zshard.handlers.torch.optimizers import GROUP_INDEX
from zshard.handlers.torch.tensors import is_dtensor
from zshard.storage.locate import Location, StorageOptions
from zshard.tree import trees
from zshard.tree.selection import Selection
from zshard.tree.trees import Path

# An optimizer's settings, such as lr, by parameter name and then by field.
_ByParameter = Mapping[str, Mapping[str, object]]


class _Setting(NamedTuple):
    """A field of one of DCP's parameter groups, from zshard's settings for each parameter."""

    by_parameter: _ByParameter
    members: list[str]
    field: str

    def value(self, members: Iterable[str] | None) -> object:
        """`members` are those of the target's group, which may differ from the saved one's."""
        known = [name for name in members or () if name in self.by_parameter] or self.members
        if self.field in ("params", "param_names"):
            return known
        first, *others = (self.by_parameter[name].get(self.field) for name in known)
        if any(repr(other) != repr(first) for other in others):
            raise MismatchError(
                f"the group of {known[0]!r} has parameters that were saved with different "
                f"{self.field!r}; group them as they were saved"
            )
        return first


class Reader(Located, StorageReader):
    """Makes `dcp.load` read a zshard checkpoint, or any other source that `load_sharded` reads."""

    def __init__(self, path: Location, *, storage_options: StorageOptions = None) -> None:
        super().__init__(path, storage_options)
        self._leaves: dict[str, object] = {}
        self._borrowed: list[str] = []

    def read_metadata(self) -> Metadata:
        contents, (members, rank) = open_contents(self._store), process_place(None)
        self._borrowed = []
        own = rank if len(members) == contents.world_size else None
        flat = list(_flatten(for_rank(contents.view(Selection()), own, self._borrowed), ()))
        self._leaves = {".".join(map(str, path)): leaf for path, leaf in flat}
        if len(self._leaves) < len(flat):
            raise MismatchError(
                "DCP joins keys with dots, and two of these collide; use load_sharded"
            )
        return Metadata(
            {fqn: _describe(leaf) for fqn, leaf in self._leaves.items()},
            planner_data={".".join(map(str, path)): path for path, _ in flat},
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
        # torch computes wrong offsets for uneven FSDP2 over TP, so place DTensors ourselves.
        placed = set()
        for fqn, target in targets.items() if type(planner) is DefaultLoadPlanner else ():
            if is_dtensor(target) and _is_tensor(leaf := self._leaves.get(fqn)):
                _fill(reads, fqn, leaf, target)
                placed.add(fqn)
        resolved: list[tuple[ReadItem, torch.Tensor]] = []
        for item in plan.items:
            fqn = item.storage_index.fqn
            if not _is_tensor(leaf := self._leaves[fqn]):
                if isinstance(leaf, _Setting):
                    leaf = leaf.value(targets.get(f"{fqn.rpartition('.')[0]}.params"))
                torch.save(read_now(leaf), pickled := io.BytesIO())
                planner.load_bytes(item, io.BytesIO(pickled.getvalue()))
            elif fqn not in placed:
                box = Box(tuple(item.storage_offsets), tuple(item.lengths))
                part = ShardView(leaf, Shard(box.size, (ShardPiece(box, (0,) * len(box.size)),)))
                tensor = planner.resolve_tensor(item)
                _fill(reads, fqn, leaf if box.size == leaf.shape else part, tensor)
                resolved.append((item, tensor))
        if conflicts := reads.conflicts():
            raise MismatchError(conflicts[0])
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


def _fill(reads: Reads, name: str, array: Array, target: torch.Tensor) -> None:
    if misfit := reads.fill(name, array, target):
        raise MismatchError(misfit)


def _describe(leaf: object) -> TensorStorageMetadata | BytesStorageMetadata:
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
    if isinstance(node, dict) and path[-1:] == ("param_groups",) and _is_by_parameter(node):
        yield from _groups(node, path)
    elif isinstance(node, dict):
        for key, member in node.items():
            yield from _flatten(member, (*path, str(key)))
    elif isinstance(node, list) and _is_flattened(node):
        for index, member in enumerate(node):
            yield from _flatten(member, (*path, index))
    else:
        yield path, node


def _is_by_parameter(groups: _ByParameter) -> bool:
    return all(
        type(settings) in trees.DICTS and GROUP_INDEX in settings for settings in groups.values()
    )


def _groups(by_parameter: _ByParameter, path: Path) -> Iterator[tuple[Path, object]]:
    """An optimizer's settings in both of get_state_dict's layouts: listed, and flattened."""
    members: dict[int, list[str]] = {}
    for name, settings in by_parameter.items():
        members.setdefault(cast(int, settings[GROUP_INDEX]), []).append(name)
    for index, names in sorted(members.items()):
        for field in dict.fromkeys(
            [*(f for name in names for f in by_parameter[name]), "params", "param_names"]
        ):
            stored = by_parameter[names[0]].get(field)
            if field != GROUP_INDEX:
                yield (
                    (*path, index, field),
                    stored if _is_tensor(stored) else _Setting(by_parameter, names, field),
                )
    for name, settings in by_parameter.items():
        for field, value in settings.items():
            if field != GROUP_INDEX:
                yield (*path[:-1], f"param_groups.{name}.{field}"), value
