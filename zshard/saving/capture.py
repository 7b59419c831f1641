"""From a user's state to a tree of held tensors and encoded plain values."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from zshard.coordination.coordinator import Coordinator
from zshard.errors import MismatchError, UnsupportedValueError
from zshard.formats.contents import RankValues
from zshard.handlers import leaves
from zshard.handlers.markers import PerRank
from zshard.handlers.shards import LocalShards
from zshard.handlers.state import as_state
from zshard.saving.fingerprint import fingerprint
from zshard.spec import values
from zshard.spec.values import Encoded
from zshard.tree import trees
from zshard.tree.selection import Selection
from zshard.tree.trees import Group, Path, name_of


@dataclass
class Own:
    """A subtree that each rank keeps for itself."""

    tree: Any


def held_in(tree: Any) -> Iterator[LocalShards]:
    for _, leaf in trees.leaves(tree):
        if isinstance(leaf, Own):
            yield from held_in(leaf.tree)
        elif isinstance(leaf, LocalShards):
            yield leaf


def capture(state: Any, selection: Selection, team: Coordinator) -> Any:
    """Plain values are copied here. Tensors are only referred to."""
    state = as_state(state)
    capturing = _Capture(state, team)
    expanded = capturing.expand(state, ())
    pruned = selection.prune(expanded)
    if team.size == 1:
        selection.require_matches(selection.unmatched(), expanded)
    return capturing.freeze(pruned, (), False)


class _Capture:
    def __init__(self, state: Any, team: Coordinator) -> None:
        self._modules = leaves.ModuleIndex(state)
        self._team = team
        self._replicated: set[int] = set()

    def expand(self, node: Any, path: Path) -> Any:
        """Replace each object that has a state by that state."""
        if (members := trees.children(node)) is not None:
            expanded = [(key, self.expand(m, trees.descend(path, key))) for key, m in members]
            return trees.rebuild(node, expanded)
        if leaves.is_tensor(node):
            return node
        if isinstance(node, PerRank):
            return Own(self.expand(node.value, path))
        if type(node) is RankValues:
            raise UnsupportedValueError(
                f"{name_of(path)!r} has a value for each rank of an earlier save; choose one by "
                "its rank, or copy the checkpoint with reshard"
            )
        if modules := leaves.modules_in(node):
            return self.expand(self._module_entries(modules, path), path)
        if optimizers := leaves.optimizers_in(node):
            from zshard.handlers.torch.optimizers import to_tree

            by_name = self._modules.by_name()
            self._before_collectives([view for views in by_name.values() for view in views])
            return self.expand(to_tree(name_of(path), optimizers, by_name), path)
        if generator := leaves.generator_methods(node):
            return generator[0]()
        if leaves.is_stateful(node):
            return self.expand(self._modules.include(path, node.state_dict()), path)
        return node

    def _before_collectives(self, views: list[Any]) -> None:
        """FSDP1 runs its own, which would hang on a rank that is absent or has failed."""
        if any(view.flat for view in views):
            self._team.wait_for_arrivals()

    def _module_entries(self, modules: list[Any], path: Path) -> Group:
        entries = Group()
        for view in self._modules.views(modules):
            self._before_collectives([view])
            self._replicated |= view.replicated(self._team.size)
            for key, value in view.entries_to_save().items():
                if entries.setdefault(key, value) is not value:
                    self._require_same((*path, key), entries[key], value)
        return entries

    def _require_same(self, path: Path, *copies: Any) -> None:
        def summary(copy: Any) -> Any:
            frozen = self.freeze(self.expand(copy, path), path, False)
            return trees.map_leaves(
                lambda _, x: (
                    (x.shape, x.dtype, fingerprint(x)) if isinstance(x, LocalShards) else x
                ),
                frozen,
            )

        if summary(copies[0]) != summary(copies[1]):
            raise MismatchError(
                f"two merged modules have different values for {name_of(path)!r}. Keep each "
                "layer's name from the whole model, as an nn.ModuleDict does, so that none repeats"
            )

    def freeze(self, node: Any, path: Path, per_rank: bool) -> Any:
        if isinstance(node, Own):
            inner = self.freeze(node.tree, path, True)
            return inner if per_rank else Own(inner)
        if leaves.is_tensor(node):
            return self._hold(node, name_of(path), per_rank)
        members = trees.children(node)
        if members is None or not (type(node) is Group or not path or _holds_parts(node)):
            return Encoded(values.encode(node, path))
        return trees.rebuild(
            node, [(key, self.freeze(m, (*path, key), per_rank)) for key, m in members]
        )

    def _hold(self, tensor: Any, name: str, per_rank: bool) -> LocalShards:
        held = leaves.hold(name, tensor)
        if held.meta:
            raise UnsupportedValueError(
                f"{name!r} is on the meta device, so it has no data to save; "
                "initialise or load it first, or leave it out with select="
            )
        if per_rank and not held.whole:
            raise UnsupportedValueError(
                f"{name!r} is part of a global tensor, so it cannot be PerRank; "
                "drop PerRank, or wrap its local tensor"
            )
        held.trusted |= id(tensor) in self._replicated
        return held


def _holds_parts(node: Any) -> bool:
    """Whether a container is taken member by member, or is one plain value."""
    if type(node) in (Group, Own) or leaves.is_tensor(node):
        return True
    return any(_holds_parts(member) for _, member in trees.children(node) or ())
