"""Loading a module that has hooks or loaders of its own, through its `load_state_dict`.

Such code may rename, convert or drop any value under its module, so only torch can say whether
those values fit. It runs once, after every check that can be made without it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack
from typing import TypeGuard

import numpy as np
import torch
from torch import nn

from zshard.engine.array import Array
from zshard.engine.casting import can_cast
from zshard.formats.contents import RankValues, for_rank
from zshard.formats.roles import HOW_TO_DEQUANTIZE, without_scale
from zshard.handlers import table
from zshard.handlers.context import PendingReads
from zshard.handlers.finish import Constant, Finish
from zshard.handlers.problems import Problems
from zshard.handlers.reads import Reads, read_now
from zshard.handlers.retyping import has_types
from zshard.handlers.stored import ABSENT, lookup
from zshard.handlers.torch import compat, offloading, versions
from zshard.handlers.torch.deferred_reads import DeferredReads
from zshard.handlers.torch.lazy_layers import is_lazy
from zshard.handlers.torch.module_binding import ModuleTargets
from zshard.handlers.torch.protection import Protection
from zshard.handlers.torch.storages import view_key
from zshard.handlers.torch.tensors import (
    dtype_of,
    is_composite,
    is_distributed,
    is_sharded_tensor,
    local_tensors,
)
from zshard.tree import trees


class CustomLoad:
    """One module's load.

    `spare` has the stored names that have no target, but that a loader may take. Those in
    `optional` may belong to another pipeline stage, so it is no error if no loader takes them. If
    they are also in `warn_of`, the user is then warned.
    """

    def __init__(
        self, targets: ModuleTargets, spare: list[str], optional: set[str], warn_of: set[str]
    ) -> None:
        self._targets, self._optional, self._warn_of = targets, optional, warn_of
        self._root = compat.without_fabric(targets.adapter.module)
        self._stored: dict[str, object] = {}
        self._bound: dict[str, Finish] = {}  # values that need targets, such as a sharded tensor
        self._held_back: list[Callable[[], None]] = []
        self._unplaced: list[str] = []  # the names that no loader took
        context = targets.context
        for name, target in targets.entries.items():
            # A custom loader is shown a frozen parameter's stored value, though it is never copied
            # in.
            is_seen = name.startswith(targets.custom) and name not in targets.offloaded
            stored = lookup(targets.stored, name)
            if stored is not ABSENT and (is_seen or name not in targets.frozen):
                self._add(name, target, stored)
        for name in spare:
            stored = targets.stored[name]
            if name in optional:
                self._stored[name] = for_rank(stored, context.saved_rank)
            else:
                self._add(name, None, stored)
        self._is_renamed = any(n not in optional and n not in targets.unsaved for n in spare)
        self._require_scales()
        absent = self._absent()
        context.problems.missing += [
            targets.full_name(name) for name in absent if not name.startswith(targets.custom)
        ]
        differing = [
            *absent,
            *(name for name in spare if name not in optional and name not in targets.unsaved),
        ]
        self._metadata, assumed = versions.to_load(
            targets.adapter, targets.metadata, targets.stored, differing
        )
        if self._stored or self._bound:
            context.problems.unversioned += map(targets.full_name, assumed)
        for name, buffer in targets.unsaved.items():
            if not name.startswith(targets.custom):
                context.bind(buffer, targets.stored[name], (*targets.path, name))
        self._is_due = bool(self._stored or absent or self._bound)
        if self._bound:
            context.has_objects = True
        elif self._is_due:
            context.before_reads(
                lambda: self._load(context.problems, context.reads),
                doubtful=bool(differing) or not all(map(self._fits, self._stored)),
            )

    def _fits(self, name: str) -> bool:
        """Whether a stored value would load with no help from the module's code."""
        stored, target = self._stored[name], self._targets.entries.get(name)
        if _is_value(name, target) or not isinstance(target, torch.Tensor):
            return True
        if not isinstance(stored, Array) or is_lazy(target) or stored.shape != target.shape:
            return False
        return target.is_quantized or can_cast(stored.dtype, dtype_of(target))

    def _add(self, name: str, target: object, stored: object) -> None:
        targets, context = self._targets, self._targets.context
        path = (*targets.path, name)
        if name in targets.offloaded or (target is None and targets.offloaded):
            context.problems.misfits.append(f"{targets.full_name(name)!r} {offloading.WAY_OUT}")
        elif is_composite(target) and not _is_value(name, target):
            # The loader is given the tensor itself, once it is filled.
            is_kept = name in targets.frozen
            self._bound[name] = Constant(target) if is_kept else context.bind(target, stored, path)
        elif (
            is_sharded_tensor(target)
            or (type(stored) is RankValues and is_distributed(target))
            or self._is_resized(name, target, stored)
        ):
            self._bound[name] = context.bind(target, stored, path)
        elif _is_value(name, target) and (
            context.text_keys or trees.holds(target, _needs_target) or has_types(target)
        ):
            self._bound[name] = targets.bind_value(name, target, stored)
        else:
            if type(stored) is RankValues:
                learned = isinstance(target, nn.Parameter)
                stored = context.for_this_rank(stored, path, learned=learned)
            self._stored[name] = stored = context.take(stored, path)
            if not name.startswith(targets.custom) and not _is_value(name, target):
                self._check(name, target, stored)

    def _is_resized(self, name: str, target: object, stored: object) -> bool:
        """Whether resize= applies. Never under a custom loader, which may convert shapes itself."""
        targets = self._targets
        if not targets.context.resizing.is_on or name.startswith(targets.custom):
            return False
        if not isinstance(stored, Array) or _is_value(name, target):
            return False
        return not _has_shape(target, torch.Size(stored.shape))

    def _check(self, name: str, target: object, stored: object) -> None:
        targets = self._targets
        shards = table.local_shards(targets.full_name(name), target)
        if not isinstance(stored, Array) or stored.shape != shards.shape:
            wanted = f"a tensor of shape {shards.shape}"
            targets.context.misfit((*targets.path, name), stored, wanted)
        elif shards.dtype is not None and not can_cast(stored.dtype, shards.dtype):
            wanted = f"a tensor that casts to {shards.dtype.name}"
            targets.context.misfit((*targets.path, name), stored, wanted)

    def _require_scales(self) -> None:
        """Report quantized weights that would be cast without their scales.

        The load checks this too, but only after the hooks, which may already have read the weights.
        """
        targets = self._targets
        arrays = {name: each for name, each in self._stored.items() if isinstance(each, Array)}
        chosen = {array.name for array in arrays.values()}
        for name, array in arrays.items():
            target = targets.entries.get(name)
            if not isinstance(target, torch.Tensor) or not target.is_floating_point():
                continue
            is_cast = (dtype := dtype_of(target)) != array.dtype
            if is_cast and (scales := targets.context.roles.lacking_scales(array, chosen)):
                lost = without_scale(targets.full_name(name), array, dtype, scales)
                targets.context.problems.misfits.append(f"{lost}. {HOW_TO_DEQUANTIZE}")

    def _absent(self) -> list[str]:
        """The wanted targets that are stored under none of their names."""
        entries, present = self._targets.entries, self._stored.keys() | self._bound.keys()
        absent = [n for n in entries if n not in present and self._targets.is_wanted(n)]
        tied = {_identity(entries[n]) for n in present & entries.keys()} if absent else set()
        return [name for name in absent if _identity(entries[name]) not in tied]

    def restore(self) -> None:
        """Complete the load, once the other reads are done."""
        context = self._targets.context
        if self._is_due:
            problems, reads = Problems(), Reads(device=context.reads.device)
            self._load(problems, reads)
            problems.misfits += reads.conflicts()
            problems.settle("the checkpoint", self._targets.stored, context.strict, alone=False)
            reads.run()
        for hook in self._held_back:
            hook()

    def _load(self, problems: Problems, reads: PendingReads) -> None:
        problems.ran_hooks, self._is_due = True, False
        loaded = (self._stored.keys() | self._bound.keys()) - self._targets.frozen
        left = self._left(loaded)
        protection = Protection(self._targets, left, loaded)
        deferred = DeferredReads(reads, protection, problems.misfits)
        values = self._values(deferred, left)
        deferred.read_small()
        try:
            missing, unknown = self._call(values, deferred, problems)
        finally:
            problems.misfits += protection.undo()
        is_refused = problems.misfits or (self._targets.context.strict and (missing or unknown))
        if not is_refused:
            unknown += self._place_the_rest(values, deferred)
        problems.missing += map(self._targets.full_name, missing)
        problems.unknown += map(self._targets.full_name, unknown)
        skipped = (name for name in self._unplaced if name in self._warn_of)
        problems.other_stages += map(self._targets.full_name, skipped)
        if len(self._optional) > len(self._optional.intersection(self._unplaced)):
            self._targets.context.found += 1
        values.clear()  # any stand-in that outlives this is one that the module kept
        deferred.hand_over()

    def _left(self, loaded: set[str]) -> set[str]:
        """The entries that must keep their values: frozen ones, and those that select= left out."""
        targets = self._targets
        left = targets.frozen & targets.entries.keys()
        if self._is_renamed:  # a stored name that was selected may be any entry's old name
            return left
        return left | {n for n in targets.entries if n not in loaded and not targets.is_wanted(n)}

    def _present_values(self, deferred: DeferredReads, left: set[str]) -> dict[str, object]:
        """The present values of entries that are not loaded, since a loader may require them."""
        targets, values = self._targets, dict[str, object]()
        given = self._stored.keys() | self._bound.keys()
        names = [
            n
            for n in targets.entries
            if n in left and n not in given and n.startswith(targets.custom)
        ]
        if self._is_renamed or not names:
            return values
        tied = {_identity(targets.entries.get(name)) for name in given}
        for name in names:
            target = targets.entries[name]
            is_plain = torch.is_tensor(target) and not (target.is_quantized or is_composite(target))
            if _is_value(name, target) or not is_plain:
                values[name] = target
            elif _identity(target) not in tied and not is_lazy(target):
                assert isinstance(target, torch.Tensor)
                values[name] = deferred.stand_in(targets.full_name(name), target, target)
        return values

    def _values(self, deferred: DeferredReads, left: set[str]) -> dict[str, object]:
        """The state dict to load, by name."""
        targets, values = self._targets, dict[str, object]()
        for name, stored in self._stored.items():
            target = targets.entries.get(name)
            if isinstance(stored, Array) and stored.dtype.in_torch and not _is_value(name, target):
                if (
                    stored.dtype.family == "opaque"
                ):  # such as quantized, with a scale to bring along
                    values[name] = read_now(stored, framework="torch")
                else:
                    values[name] = deferred.stand_in(targets.full_name(name), stored, target)
            else:
                has_numpy = trees.holds(target, lambda leaf: isinstance(leaf, np.ndarray))
                wants_torch = trees.holds(target, torch.is_tensor) and not has_numpy
                values[name] = read_now(stored, framework="torch" if wants_torch else None)
        for name, finish in self._bound.items():
            if not is_sharded_tensor(value := finish()):  # a ShardedTensor is already filled
                values[name] = value
        values |= self._present_values(deferred, left)
        order = {name: place for place, name in enumerate(targets.stored)}
        return dict(sorted(values.items(), key=lambda item: order.get(item[0], len(order))))

    def _call(
        self, values: dict[str, object], deferred: DeferredReads, problems: Problems
    ) -> tuple[list[str], list[str]]:
        """Call `load_state_dict`. Returns the names that it found missing and unknown."""
        adapter, strict = self._targets.adapter, self._targets.context.strict
        missing: list[str] = []
        unknown: list[str] = []

        def before_hooks(_: nn.Module, keys: compat.Keys) -> None:
            if not (strict and (self._missing(keys, deferred) or self._unknown(keys))):
                deferred.flush()

        def last(_: nn.Module, keys: compat.Keys) -> None:
            self._unplaced = list(dict.fromkeys(map(adapter.clean, keys.unexpected_keys)))
            missing[:], unknown[:] = self._missing(keys, deferred), self._unknown(keys)
            keys.missing_keys[:] = missing if strict else ()
            keys.unexpected_keys[:] = unknown if strict else ()

        load = self._root.load_state_dict
        options = {"strict": strict} if "strict" in inspect.signature(load).parameters else {}
        state_dict = {adapter.key_of(name): value for name, value in values.items()}
        try:
            with ExitStack() as stack:
                for module in self._root.modules():
                    if compat.has_load_hooks(module):
                        hooks = compat.before_post_hooks(module, before_hooks)
                        self._held_back += stack.enter_context(hooks)
                stack.enter_context(nn.Module.register_load_state_dict_post_hook(self._root, last))
                with deferred:
                    load(compat.with_metadata(state_dict, self._metadata), **options)
        except (RuntimeError, KeyError, ValueError) as error:
            if deferred.failure is not None:
                raise deferred.failure from None
            problems.misfits += _complaints(error, self._targets, told=bool(missing or unknown))
        else:
            if deferred.failure is not None:
                raise deferred.failure
            if strict:  # it did not raise, so an override of load_state_dict allows the rest
                problems.forgiven += map(self._targets.full_name, unknown)
                return [], []
        return missing, unknown

    def _missing(self, keys: compat.Keys, deferred: DeferredReads) -> list[str]:
        targets = self._targets
        return [
            name
            for name in dict.fromkeys(map(targets.adapter.clean, keys.missing_keys))
            if name in targets.entries
            and name.startswith(targets.custom)  # the others were reported before
            and name not in self._bound
            and targets.is_wanted(name)
            and _identity(targets.entries[name]) not in deferred.written
        ]

    def _unknown(self, keys: compat.Keys) -> list[str]:
        names = dict.fromkeys(map(self._targets.adapter.clean, keys.unexpected_keys))
        return [name for name in names if name not in self._optional and not self._is_own(name)]

    def _is_own(self, name: str) -> bool:
        return name in self._targets.entries or name in self._targets.unsaved

    def _place_the_rest(self, values: dict[str, object], deferred: DeferredReads) -> list[str]:
        """Fill what a module saves but has no code to load. Returns the names where that fails."""
        targets = self._targets
        loaded = self._stored.keys() | self._bound.keys()
        loaded -= targets.frozen
        names = [name for name in self._unplaced if name in loaded and self._is_own(name)]
        if not names:
            return []
        with deferred, torch.no_grad():
            for name in names:
                own = targets.entries.get(name, targets.unsaved.get(name))
                for target, value in zip(_leaves(own), _leaves(values[name]), strict=False):
                    if isinstance(target, torch.Tensor) and _has_shape(value, target.shape):
                        target.copy_(value)
            deferred.flush()
            now = targets.adapter.state().entries | targets.unsaved
            # An entry that was only a copy of the module's tensor has not changed the module.
            return [name for name in names if not _holds(now.get(name), values[name])]


def _is_value(name: str, target: object) -> bool:
    """Whether an entry is something other than a tensor to fill, such as extra state."""
    is_other = target is not None and not isinstance(target, torch.Tensor)
    return is_other or name.endswith(compat.EXTRA_STATE)


def _needs_target(leaf: object) -> bool:
    if isinstance(leaf, torch.Tensor):
        return is_distributed(leaf) or is_composite(leaf) or not leaf.is_cpu
    return table.is_loaded_in_place(leaf) and not isinstance(leaf, np.ndarray)


def _identity(target: object) -> Hashable:
    return view_key(target) if isinstance(target, torch.Tensor) else object()


def _leaves(tree: object) -> list[object]:
    return [leaf for _, leaf in trees.leaves(tree)]


def _has_shape(value: object, shape: torch.Size) -> TypeGuard[torch.Tensor]:
    return isinstance(value, torch.Tensor) and value.shape == shape


def _holds(own: object, value: object) -> bool:
    ours, theirs = _leaves(own), _leaves(value)
    return len(ours) == len(theirs) and all(map(_is_equal, ours, theirs))


def _is_equal(own: object, value: object) -> bool:
    if not (isinstance(own, torch.Tensor) and isinstance(value, torch.Tensor)):
        return own is value or np.array_equal(np.asarray(own, object), np.asarray(value, object))
    pairs = zip(local_tensors(own), local_tensors(value), strict=True)
    return own.shape == value.shape and all(
        bool(((a == b.to(a)) | (a != a)).all()) for a, b in pairs if a.shape == b.shape
    )


def _complaints(error: Exception, targets: ModuleTargets, told: bool) -> Iterable[str]:
    """The lines of a loader's error. With `told`, missing and unknown names are left out."""
    who = repr(trees.name_of(targets.path)) if targets.path else "the module"
    _, *lines = str(error).split("\n\t")
    if not lines:
        return [f"{who} refused the stored values: {error!r}"]
    known = ("Missing key(s)", "Unexpected key(s)") if told else ()
    return [f"{who}: {line}" for line in lines if not line.startswith(known)]
