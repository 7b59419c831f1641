"""Matching a state to a stored tree, without changing anything.

Each `bind` notes its reads and problems, and returns a function that gives the target's new value
once the reads are done.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from zshard.engine.array import Array
from zshard.formats.contents import Contents, RankValues, for_rank
from zshard.handlers import leaves
from zshard.handlers.markers import PerRank
from zshard.handlers.problems import Problems
from zshard.handlers.reads import Reads, read_now
from zshard.handlers.shards import LocalShards
from zshard.spec import values
from zshard.spec.dtypes import DType, quantization
from zshard.tree import trees
from zshard.tree.selection import Selection
from zshard.tree.trees import Group, Path, name_of

Finish = Callable[[], Any]
ABSENT: Any = object()


def lookup(stored: Any, key: Any) -> Any:
    """A stored container's member. Other formats spell keys as strings, and `/` as nesting."""
    if type(stored) in trees.SEQUENCES:
        return stored[key] if isinstance(key, int) and 0 <= key < len(stored) else ABSENT
    if type(stored) not in trees.DICTS:
        return ABSENT
    for spelling in (key, str(key)):
        if spelling in stored:
            return stored[spelling]
    if not isinstance(key, str | int):
        return next((member for other, member in stored.items() if str(other) == str(key)), ABSENT)
    first, slash, rest = str(key).partition("/")
    return lookup(lookup(stored, first), rest) if slash else ABSENT


@dataclass(slots=True)
class constant:
    """A `Finish` that changes nothing. A closure would be three objects for each tensor."""

    value: Any

    def __call__(self) -> Any:
        return self.value


def _same_quantized_type(first: DType, second: DType) -> bool:
    if first.family != "opaque":
        return False
    ours, theirs = quantization(first.name), quantization(second.name)
    return bool(ours and theirs and ours[0] == theirs[0])


def describe(stored: Any) -> str:
    if isinstance(stored, Array):
        return f"a tensor of shape {stored.shape}"
    return "a dict" if type(stored) is Group else f"a {type(stored).__name__}"


class Binder:
    def __init__(
        self,
        state: Any,
        selection: Selection,
        reads: Reads,
        contents: Contents,
        size: int,
        rank: int,
    ) -> None:
        self.selection, self.reads, self.size = selection, reads, size
        self.modules = leaves.ModuleIndex(state)
        self.problems = Problems()
        self.loaded_modules: list[tuple[Path, Any]] = []
        self.found = 0  # how many stored leaves have a target
        self.text_keys = contents.text_keys
        self.inside_object = False
        self._saved_size = contents.world_size
        self._rank = rank if size == contents.world_size else None
        self._absent_tensors: list[tuple[str, LocalShards]] = []

    def conclude(self) -> None:
        """Note the problems that show only once everything is bound."""
        # Any one name satisfies a tied target.
        absent = (name for name, held in self._absent_tensors if not self.reads.will_fill(held))
        self.problems.missing += absent
        self.problems.misfits += self.reads.conflicts()
        self.problems.selected_in_vain = self.selection.prunes and not self.found

    def bind(self, target: Any, stored: Any, path: Path, *, loose: bool = False) -> Finish:
        """With `loose`, the stored structure wins, and the target only offers memory to fill."""
        if stored is ABSENT:
            return self._absent(target, path)
        if isinstance(target, PerRank):
            return self._per_rank(target, stored, path)
        if type(stored) is RankValues:
            stored = self._own_for(target, stored, path)
        if leaves.is_tensor(target):
            return self._tensor(target, stored, path, loose)
        if modules := leaves.modules_in(target):
            from zshard.loading.bind_modules import bind_modules

            return self._as_dict(bind_modules, target, modules, stored, path)
        if optimizers := leaves.optimizers_in(target):
            from zshard.loading.bind_optimizers import bind_optimizers

            return self._as_dict(bind_optimizers, target, optimizers, stored, path)
        if generator := leaves.generator_methods(target):
            return self._generator(target, generator[1], stored, path)
        if leaves.is_stateful(target):
            return self._object(target, stored, path, loose)
        if type(target) in trees.DICTS | trees.SEQUENCES:
            from zshard.loading.bind_containers import bind_container

            return bind_container(self, target, stored, path, loose)
        values.encode(target, path)  # an unknown object may hold tensors that would go unloaded
        return constant(self.fresh(stored, path))

    def _object(self, target: Any, stored: Any, path: Path, loose: bool) -> Finish:
        state = self.modules.include(path, target.state_dict())
        was_inside, self.inside_object = self.inside_object, True
        finish = self.bind(state, stored, path, loose=loose)
        self.inside_object = was_inside
        return _then(finish, target.load_state_dict, target)

    def _own_for(self, target: Any, stored: RankValues, path: Path) -> Any:
        if len(stored) > 1 and leaves.is_sharded(target):
            self.problems.misfits.append(
                f"{name_of(path)!r} differed between the {len(stored)} ranks that saved it, so it "
                "is not one tensor that could be sharded"
            )
        learned = leaves.modules_in(target) or leaves.optimizers_in(target)
        return self.own(stored, path, bool(learned) or leaves.is_parameter(target))

    def own(self, stored: RankValues, path: Path, learned: bool) -> Any:
        """This rank's value, or else the lowest rank's."""
        if self._rank is not None and self._rank in stored:
            return stored[self._rank]
        if learned and len(stored) > 1:
            self.problems.misfits.append(
                f"{name_of(path)!r} differed between the {len(stored)} ranks that saved it, and "
                "this rank is not one of them. If those were parts of one tensor, save it as "
                "zshard.Sharded"
            )
        else:
            self.problems.borrowed.append(name_of(path))
        return stored[next(iter(stored))]

    def resolved(self, stored: Any, path: Path) -> Any:
        """A stored subtree that a target takes whole, with this rank's per-rank values."""
        self.found += 1

        def choose(below: Path, leaf: Any) -> Any:
            return self.own(leaf, (*path, *below), False) if type(leaf) is RankValues else leaf

        return trees.map_leaves(choose, stored)

    def fresh(self, stored: Any, path: Path) -> Any:
        return self.reads.fresh(self.resolved(stored, path))

    def misfit(self, path: Path, stored: Any, wanted: str) -> None:
        self.problems.misfits.append(
            f"{name_of(path)!r} is stored as {describe(stored)}, not as {wanted}"
        )

    def _absent(self, target: Any, path: Path) -> Finish:
        name = name_of(path)
        if not self.selection.covers(name):
            container = trees.children(target)
            if container or leaves.modules_in(target) or leaves.optimizers_in(target):
                return self.bind(target, Group(), path)  # names below it may still be selected
        elif leaves.is_tensor(target):
            self._absent_tensors.append((name, leaves.hold(name, target)))
        elif not (self.text_keys and type(target) in trees.DICTS and not target):
            self.problems.missing.append(name)  # DCP saves no trace of an empty dict
        return constant(target)

    def _as_dict(self, bind: Any, target: Any, parts: list[Any], stored: Any, path: Path) -> Finish:
        if type(stored) not in trees.DICTS:
            self.misfit(path, stored, "a dict")
            return constant(target)
        return _then(bind(self, parts, stored, path), lambda _: None, target)

    def _per_rank(self, target: PerRank, stored: Any, path: Path) -> Finish:
        saved = stored
        if type(stored) is not RankValues:
            saved = RankValues([range(self._saved_size)], lambda rank: for_rank(stored, rank))
        restored = self._rank in saved
        self.found += 1
        if restored:
            own = self.own(stored, path, False) if type(stored) is RankValues else stored
            inner = self.bind(target.value, own, path, loose=True)
        else:
            self.problems.not_restored.append(name_of(path))

        def finish() -> PerRank:
            target.value = inner() if restored else target.value
            target.restored, target.saved = restored, saved.map(read_now)
            return target

        return finish

    def _tensor(self, target: Any, stored: Any, path: Path, loose: bool) -> Finish:
        name = name_of(path)
        if (held := leaves.hold(name, target)).lazy is not None:
            return constant(self.fresh(stored, path))
        self.found += 1
        if not isinstance(stored, Array) or stored.shape != held.shape:
            if loose and held.whole and not leaves.is_parameter(target):
                return constant(self.fresh(stored, path))
            self.misfit(path, stored, f"a tensor of shape {held.shape}")
        elif held.dtype and _same_quantized_type(held.dtype, stored.dtype):
            return _then(constant(self.fresh(stored, path)), target.copy_, target)  # scale too
        elif misfit := self.reads.fill(name, stored, target, held):
            self.problems.misfits.append(misfit)
        return constant(target)

    def _generator(
        self, target: Any, set_state: Callable[[Any], Any], stored: Any, path: Path
    ) -> Finish:
        state = read_now(self.resolved(stored, path))
        try:
            leaves.try_generator_state(target, state)
        except (TypeError, ValueError, RuntimeError, LookupError) as error:
            self.misfit(path, stored, f"the state of this kind of generator ({error})")
        return _then(lambda: state, set_state, target)


def _then(first: Finish, apply: Callable[[Any], Any], target: Any) -> Finish:
    def finish() -> Any:
        apply(first())
        return target

    return finish
