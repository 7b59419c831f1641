"""Matching a state to a stored tree, without changing anything.

Each target's handler notes its reads and problems, and returns a function that gives the target's
new value once the reads are done.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from zshard.engine.array import Array
from zshard.formats.contents import Contents, RankValues
from zshard.formats.roles import Roles
from zshard.handlers import table
from zshard.handlers.context import PendingReads, StateIndex
from zshard.handlers.finish import Constant, Finish
from zshard.handlers.problems import Problems
from zshard.handlers.reads import Reads
from zshard.handlers.resizing import Resizing
from zshard.handlers.shards import LocalShards
from zshard.handlers.stored import ABSENT, is_dict
from zshard.tree import trees
from zshard.tree.selection import Selection
from zshard.tree.trees import Group, Path, name_of


class Binder:
    """Implements `LoadContext`, where its attributes and methods are documented."""

    def __init__(
        self,
        state: object,
        stored: object,
        selection: Selection,
        reads: Reads,
        contents: Contents,
        world_size: int,
        rank: int,
        strict: bool,
        roles: Roles,
        resizing: Resizing,
    ) -> None:
        self.index = StateIndex(state, stored)
        self.world_size, self.saved_world_size = world_size, contents.world_size
        self.saved_rank = rank if world_size == contents.world_size else None
        self.selection, self.strict, self.roles = selection, strict, roles
        self.resizing = resizing
        self.problems = Problems()
        self.reads: PendingReads = reads
        self.text_keys = contents.text_keys
        self.inside_object = False
        self.has_objects = False
        self.found = 0
        self._reads = reads
        self._absent_tensors: list[tuple[str, LocalShards]] = []
        self._absent_composites: list[tuple[str, object]] = []
        self._bound_composites: dict[int, object] = {}  # by id
        self._steps: list[Callable[[], None]] = []
        self._early = 0  # how many of the steps run before the reads
        self._meta_watches: list[Callable[[], Iterable[str]]] = []

    def bind(self, target: object, stored: object, path: Path, *, loose: bool = False) -> Finish:
        if stored is ABSENT:
            return self._bind_absent(target, path)
        handler = table.handler_for(target)
        if handler.is_composite:
            self._bound_composites[id(target)] = target
        if type(stored) is RankValues and not handler.sees_all_ranks:
            if len(stored) > 1 and handler.is_sharded(target):
                self.problems.misfits.append(
                    f"{name_of(path)!r} differed between the {len(stored)} ranks that saved it, "
                    "so it is not one tensor that could be sharded"
                )
            stored = self.for_this_rank(stored, path, learned=handler.is_learned(target))
        if not handler.is_composite:
            return handler.bind(target, stored, path, self, loose)
        with self.resizing.off():  # cutting its codes and scales would not cut its values alike
            return handler.bind(target, stored, path, self, loose)

    def _bind_absent(self, target: object, path: Path) -> Finish:
        name, handler = name_of(path), table.handler_for(target)
        has_members = handler.has_members(target)
        if not self.selection.covers(name, is_group=has_members, outline=handler.outline(target)):
            if has_members:
                return self.bind(target, Group(), path)  # names below it may still be selected
        elif table.is_tensor(target):
            self._absent_tensors.append((name, table.local_shards(name, target)))
        elif handler.is_composite:
            self._absent_composites.append((name, target))
        elif not (self.text_keys and is_dict(target) and not target):  # DCP drops an empty dict
            self.problems.missing.append(name)
        return Constant(target)

    def conclude(self, before_hooks: Callable[[], None]) -> None:
        """Note the problems that show only once everything is bound, or once hooks have run."""
        # A tied tensor is not missing if it is stored under any one of its names.
        self.problems.missing += (
            name for name, shards in self._absent_tensors if not self._reads.will_fill(shards)
        )
        self.problems.missing += (
            name for name, each in self._absent_composites if id(each) not in self._bound_composites
        )
        self.problems.misfits += self.resizing.misfits(self._absent_tensors)
        self.problems.misfits += self._reads.conflicts()
        if not self.problems.are_fatal(self.strict):
            before_hooks()
        if self._early:
            for step in self._steps[: self._early]:
                if not self.problems.are_fatal(self.strict):
                    step()
            self.problems.misfits = self.problems.misfits or self._reads.conflicts()
        self.problems.selected_in_vain = self.selection.prunes and not self.found

    def before_reads(self, step: Callable[[], None], *, doubtful: bool) -> None:
        self._steps.append(step)
        if doubtful or not self.has_objects:
            self._early = len(self._steps)

    def for_this_rank(self, stored: RankValues, path: Path, *, learned: bool = False) -> object:
        if self.saved_rank is not None and self.saved_rank in stored:
            return stored[self.saved_rank]
        if not learned or len(stored) == 1:
            return stored.stand_in(path, self.problems.borrowed)
        self.problems.misfits.append(
            f"{name_of(path)!r} differed between the {len(stored)} ranks that saved it, and "
            "this rank is not one of them. If those were parts of one tensor, save it as "
            "zshard.Sharded"
        )
        return stored.lowest

    def take(self, stored: object, path: Path) -> object:
        self.found += 1

        def choose(below: Path, leaf: object) -> object:
            return self.for_this_rank(leaf, (*path, *below)) if type(leaf) is RankValues else leaf

        return trees.map_leaves(choose, stored)

    def fresh(self, stored: object, path: Path) -> object:
        taken = self.take(stored, path)
        if self.inside_object:  # the object would mistake the dict of inner tensors for the tensor
            self.problems.misfits += (
                f"{name_of(below)!r} is stored as a tensor subclass, and the object's state_dict "
                "has none there to load it into. If it is an optimizer, have it take a step first"
                for below, leaf in trees.leaves_and_subclasses(taken, path)
                if trees.is_subclass(leaf)
            )
        return self._reads.fresh(taken)

    def misfit(self, path: Path, stored: object, wanted: str) -> None:
        advice = "; load it into the class that it was saved from" * trees.is_subclass(stored)
        self.problems.misfits.append(
            f"{name_of(path)!r} is stored as {_in_words(stored)}, not as {wanted}{advice}"
        )

    def watch_meta_tensors(self, names: Callable[[], Iterable[str]]) -> None:
        self._meta_watches.append(names)

    def left_on_meta(self) -> list[str]:
        """The selected tensors that have no memory even after the load."""
        return [
            name for names in self._meta_watches for name in names() if self.selection.covers(name)
        ]


def _in_words(stored: object) -> str:
    if isinstance(stored, Array):
        return f"a tensor of shape {stored.shape}"
    if trees.is_subclass(stored):
        return "a tensor subclass"
    return "a dict" if type(stored) is Group else f"a {type(stored).__name__}"
