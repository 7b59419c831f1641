"""Keeping frozen and unselected tensors as they are while a module's own loading code runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from zshard.handlers.torch import compat
from zshard.handlers.torch.lazy_layers import is_lazy
from zshard.handlers.torch.module_binding import ModuleTargets
from zshard.handlers.torch.modules import split_name
from zshard.handlers.torch.storages import local_of, storage_of, view_key

_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
# These write to a tensor, or hand out its memory, though their names do not end in one underscore.
_MAY_WRITE = frozenset(
    [f"__i{operator}__" for operator in _OPERATORS.split()]
    + ["__setitem__", "module_load", "numpy", "__array__", "__dlpack__", "untyped_storage"]
)


def written_by(
    func: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
) -> list[object]:
    """The arguments that a call of one of torch's functions may write to."""
    name = getattr(func, "__name__", "").partition(".")[0]  # an operator's overload follows a dot
    is_in_place = name.endswith("_") and not name.endswith("__")
    if is_in_place or name in _MAY_WRITE or kwargs.get("inplace"):
        return list(args[:1] or kwargs.values())
    return [kwargs.get("out")]


@dataclass
class _Kept:
    name: str
    tensor: torch.Tensor
    key: Hashable  # its `view_key` at the start
    data: torch.Tensor  # its memory at the start; a loader may assign other memory to it
    backup: torch.Tensor | None = None


class Protection:
    """Drops any copy into a protected tensor, and undoes any other change to one afterwards.

    `left` has the state dict's entries that are not to be loaded, and `loaded` those that are.
    """

    def __init__(self, targets: ModuleTargets, left: set[str], loaded: set[str]) -> None:
        self._targets = targets
        self._kept: list[_Kept] = []
        self._by_storage: dict[int | None, list[_Kept]] = defaultdict(list)
        for name, tensor in _to_keep(targets, left, loaded):
            if not is_lazy(tensor):
                storage = storage_of(tensor)
                data = tensor if storage is None else tensor.data
                self._kept.append(kept := _Kept(name, tensor, view_key(tensor), data))
                if storage is not None:
                    self._by_storage[storage].append(kept)
        self.keys = {kept.key for kept in self._kept}

    def covers(self, storage: int | None) -> bool:
        return storage in self._by_storage

    def back_up(self, tensors: Iterable[torch.Tensor]) -> None:
        """Call this before writing to the tensors."""
        for tensor in tensors:
            for kept in self._by_storage.get(storage_of(tensor), ()):
                if kept.backup is None and not kept.data.is_meta:
                    kept.backup = local_of(kept.data).to("cpu", copy=True)

    def undo(self) -> list[str]:
        """Put everything back. Returns a sentence for each tensor where that fails."""
        failed = []
        for kept in self._kept:
            if kept.backup is not None:
                local_of(kept.data).copy_(kept.backup)
            prefix, attribute = split_name(kept.name)
            if (owner := self._targets.adapter.submodules.get(prefix)) is not None:
                now = dict(compat.direct_tensors(owner)).get(attribute)
                if now is not None and now is not kept.tensor:
                    setattr(owner, attribute, kept.tensor)
            if view_key(kept.tensor) != kept.key and kept.tensor.is_meta == kept.data.is_meta:
                kept.tensor.data = kept.data
            if view_key(kept.tensor) != kept.key:
                name = self._targets.full_name(kept.name)
                failed.append(f"{name!r} is frozen or not selected, but a loader has replaced it")
        return failed


def _to_keep(
    targets: ModuleTargets, left: set[str], loaded: set[str]
) -> list[tuple[str, torch.Tensor]]:
    """The module's own tensors to protect. A state dict may show only views or copies of them."""
    if not (left or targets.frozen):
        return []
    own = dict(targets.adapter.own_tensors())
    shown = {n: t for n, t in targets.entries.items() if isinstance(t, torch.Tensor)}
    # The entries under which each of the module's own tensors is saved, if not under its own name.
    storages = {storage_of(tensor) for tensor in own.values()}
    renamed = {name: storage_of(tensor) for name, tensor in shown.items() if name not in own}

    def entries_of(name: str) -> set[str]:
        if name in shown:
            return {name}
        storage, (prefix, attribute) = storage_of(own[name]), split_name(name)
        if views := {entry for entry, other in renamed.items() if other == storage}:
            return views
        owner = targets.adapter.submodules[prefix]
        if not compat.is_in_state_dict(owner, attribute):
            return set()
        return {n for n, other in renamed.items() if other not in storages and n.startswith(prefix)}

    tensors = shown | own
    entries = {name: entries_of(name) if name in own else {name} for name in tensors}
    is_frozen = {n: n in targets.frozen and isinstance(t, nn.Parameter) for n, t in tensors.items()}
    # A tensor is loaded if it is under any of its tied names.
    filled = {view_key(t) for n, t in tensors.items() if n not in left and entries[n] & loaded}
    return [
        (name, tensor)
        for name, tensor in tensors.items()
        if is_frozen[name]
        or (entries[name] and entries[name] <= left and view_key(tensor) not in filled)
    ]
