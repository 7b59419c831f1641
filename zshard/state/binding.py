"""Matching a state to a stored tree, without changing anything.

Each `bind` notes its reads and problems, and returns a function that gives the target's new value
once the reads are done.
"""

from __future__ import annotations

from collections.abc import Callable, MutableMapping
from typing import Any

from zshard.engine.array import Array
from zshard.engine.contents import RankValues, for_rank
from zshard.engine.held import Held
from zshard.format import tree as trees
from zshard.format import values
from zshard.format.dtypes import quantization
from zshard.format.selection import Selection
from zshard.format.tree import Group, Path, name_of
from zshard.pytorch.optional import is_a
from zshard.state import leaves
from zshard.state.markers import PerRank
from zshard.state.problems import Problems
from zshard.state.reads import Reads, read_now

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


def constant(value: Any) -> Finish:
    return lambda: value


def _same_quantized_type(first: str, second: str) -> bool:
    ours, theirs = quantization(first), quantization(second)
    return bool(ours and theirs and ours[0] == theirs[0])


def describe(stored: Any) -> str:
    if isinstance(stored, Array):
        return f"a tensor of shape {stored.shape}"
    return "a dict" if type(stored) is Group else f"a {type(stored).__name__}"


class Binder:
    def __init__(
        self, state: Any, selection: Selection, reads: Reads, saved_size: int, size: int, rank: int
    ) -> None:
        self.selection, self.reads = selection, reads
        self.modules = leaves.ModuleIndex(state)
        self.problems = Problems()
        self.borrowed: list[str] = []  # given another rank's value
        self.not_restored: list[str] = []  # PerRank targets left as they were
        self.other_stages: list[str] = []
        self.loaded_modules: list[tuple[Path, Any]] = []
        self._saved_size = saved_size
        self._rank = rank if size == saved_size else None
        self._absent_tensors: list[tuple[str, Held]] = []

    def conclude(self) -> None:
        """Note the problems that show only once everything is bound."""
        # Any one name satisfies a tied target.
        self.problems.missing += [
            n for n, held in self._absent_tensors if not self.reads.will_fill(held)
        ]
        self.problems.misfits += self.reads.conflicts()

    def bind(self, target: Any, stored: Any, path: Path, *, loose: bool = False) -> Finish:
        """With `loose`, the stored structure wins, and the target only offers memory to fill."""
        if stored is ABSENT:
            return self._absent(target, path)
        if isinstance(target, PerRank):
            return self._per_rank(target, stored, path)
        if type(stored) is RankValues:
            learned = leaves.modules_in(target) or leaves.optimizers_in(target)
            stored = self.own(stored, path, bool(learned) or is_a(target, "torch.nn", "Parameter"))
        if leaves.is_tensor(target) and not leaves.is_lazy(target):
            return self._tensor(target, stored, path, loose)
        if modules := leaves.modules_in(target):
            from zshard.state.bind_torch import bind_modules

            return self._as_dict(bind_modules, target, modules, stored, path)
        if optimizers := leaves.optimizers_in(target):
            from zshard.state.bind_torch import bind_optimizers

            return self._as_dict(bind_optimizers, target, optimizers, stored, path)
        if generator := leaves.generator_methods(target):
            return self._generator(target, generator[1], stored, path)
        if leaves.is_stateful(target):
            return _then(
                self.bind(target.state_dict(), stored, path, loose=loose),
                target.load_state_dict,
                target,
            )
        in_place = trees.holds(target, leaves.is_filled_in_place)
        if type(stored) is Group or (
            type(target) in trees.DICTS and not loose and (in_place or not path)
        ):
            if type(target) in trees.DICTS | trees.SEQUENCES:
                return self._key_by_key(target, stored, path)
        elif in_place and not leaves.is_lazy(target):
            return self._as_stored(target, stored, path, loose)
        elif not leaves.is_lazy(target):
            values.encode(
                target, path
            )  # replacing an unknown object would leave its tensors unloaded
        value = self.fresh(stored, path)
        return lambda: value

    def own(self, stored: RankValues, path: Path, learned: bool) -> Any:
        """This rank's value, or else the lowest rank's."""
        if self._rank in stored:
            return stored[self._rank]  # type: ignore[index]
        if learned and len(stored) > 1:
            self.problems.misfits.append(
                f"{name_of(path)!r} differed between the {len(stored)} ranks that saved it, and this "
                "rank is not one of them. If those were parts of one tensor, save it as zshard.Sharded"
            )
        else:
            self.borrowed.append(name_of(path))
        return stored[next(iter(stored))]

    def resolved(self, stored: Any, path: Path) -> Any:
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
            container = type(target) in trees.DICTS and target
            if container or leaves.modules_in(target) or leaves.optimizers_in(target):
                return self.bind(target, Group(), path)  # names below it may still be selected
        elif leaves.is_tensor(target):
            self._absent_tensors.append((name, leaves.hold(name, target)))
        else:
            self.problems.missing.append(name)
        return lambda: target

    def _as_dict(self, bind: Any, target: Any, parts: list[Any], stored: Any, path: Path) -> Finish:
        if type(stored) not in trees.DICTS:
            self.misfit(path, stored, "a dict")
            return lambda: target
        return _then(bind(self, parts, stored, path), lambda _: None, target)

    def _per_rank(self, target: PerRank, stored: Any, path: Path) -> Finish:
        saved = stored
        if type(stored) is not RankValues:
            saved = RankValues([range(self._saved_size)], lambda rank: for_rank(stored, rank))
        restored = self._rank in saved
        if restored:
            own = stored[self._rank] if type(stored) is RankValues else stored
            inner = self.bind(target.value, own, path, loose=True)
        else:
            self.not_restored.append(name_of(path))

        def finish() -> PerRank:
            target.value = inner() if restored else target.value
            target.restored, target.saved = restored, saved.map(read_now)
            return target

        return finish

    def _tensor(self, target: Any, stored: Any, path: Path, loose: bool) -> Finish:
        name = name_of(path)
        held = leaves.hold(name, target)
        if not isinstance(stored, Array) or stored.shape != held.shape:
            if loose and held.whole and not is_a(target, "torch.nn", "Parameter"):
                value = self.fresh(stored, path)
                return lambda: value
            self.misfit(path, stored, f"a tensor of shape {held.shape}")
        elif held.dtype and _same_quantized_type(held.dtype.name, stored.dtype.name):
            return _then(constant(self.fresh(stored, path)), target.copy_, target)  # scale too
        elif misfit := self.reads.fill(name, stored, target, held):
            self.problems.misfits.append(misfit)
        return lambda: target

    def _generator(
        self, target: Any, set_state: Callable[[Any], Any], stored: Any, path: Path
    ) -> Finish:
        state = read_now(self.resolved(stored, path))
        try:
            leaves.try_generator_state(target, state)
        except (TypeError, ValueError, RuntimeError, LookupError) as error:
            self.misfit(path, stored, f"the state of this kind of generator ({error})")
        return _then(lambda: state, set_state, target)

    def _key_by_key(self, target: Any, stored: Any, path: Path) -> Finish:
        if type(stored) not in trees.DICTS | trees.SEQUENCES:
            self.misfit(path, stored, "a dict")
            return lambda: target
        members = target.items() if type(target) in trees.DICTS else enumerate(target)
        bound = [
            (key, self.bind(m, lookup(stored, key), trees.descend(path, key))) for key, m in members
        ]
        return lambda: _updated(target, target, [(key, finish()) for key, finish in bound])

    def _as_stored(self, target: Any, stored: Any, path: Path, loose: bool) -> Finish:
        is_dict = type(target) in trees.DICTS
        if not is_dict and type(stored) in trees.DICTS and lookup(stored, 0) is not ABSENT:
            return self._key_by_key(target, stored, path)  # a list that another format flattened
        offered = dict(target.items() if is_dict else enumerate(target))
        same_kind = type(stored) in (trees.DICTS if is_dict else trees.SEQUENCES)
        members = dict(stored.items() if is_dict else enumerate(stored)) if same_kind else {}
        for key in offered.keys() - members.keys():
            if trees.holds(offered[key], _cannot_be_dropped):
                self.problems.missing.append(name_of((*path, key)))
                members[key] = ABSENT
        if not same_kind:
            value = self.fresh(stored, path)
            return lambda: target if members else value
        bound: list[tuple[Any, Finish]] = []
        for key, member in members.items() if is_dict else sorted(members.items()):
            below, old = trees.descend(path, key), offered.get(key)
            if member is ABSENT:
                bound.append((key, constant(old)))
            else:
                bound.append(
                    (
                        key,
                        self.bind(old, member, below, loose=loose or leaves.is_tensor(old)),
                    )
                )
        return lambda: _updated(target, stored, [(key, finish()) for key, finish in bound])


def _cannot_be_dropped(value: Any) -> bool:
    return leaves.is_filled_in_place(value) and not leaves.is_tensor(value)


def _updated(target: Any, like: Any, items: list[tuple[Any, Any]]) -> Any:
    """The target with new members, changed in place if it can be."""
    if isinstance(target, MutableMapping):
        target.clear()
        for key, member in items:
            target[key] = member
    elif type(target) is type(like) is list:
        target[:] = [member for _, member in items]
    else:
        return trees.rebuild(like, items)
    return target


def _then(first: Finish, apply: Callable[[Any], Any], target: Any) -> Finish:
    def finish() -> Any:
        apply(first())
        return target

    return finish
