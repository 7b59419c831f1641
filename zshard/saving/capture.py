"""From a user's state to a tree of local shards and encoded plain values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from zshard.errors import UnsupportedValueError
from zshard.handlers import table
from zshard.handlers.base import TensorHandler
from zshard.handlers.context import StateIndex
from zshard.handlers.markers import PerRankTree
from zshard.handlers.shards import LocalShards
from zshard.handlers.state import as_state
from zshard.saving.fingerprint import fingerprint
from zshard.spec import values
from zshard.spec.values import Encoded
from zshard.tree import trees
from zshard.tree.selection import Selection
from zshard.tree.trees import Group, Path, name_of


def shards_in(tree: object) -> Iterator[LocalShards]:
    for _, leaf in trees.leaves(tree):
        if isinstance(leaf, PerRankTree):
            yield from shards_in(leaf.tree)
        elif isinstance(leaf, LocalShards):
            yield leaf


def capture(
    state: object,
    selection: Selection,
    world_size: int = 1,
    wait_for_ranks: Callable[[], None] = lambda: None,
) -> Any:
    """Plain values are copied here. Tensors are only referred to."""
    state = as_state(state)
    capturing = _Capture(state, selection, world_size, wait_for_ranks)
    expanded = capturing.expand(state, ())
    pruned = selection.prune(expanded)
    if world_size == 1:
        selection.require_matches(selection.unmatched(), expanded)
    return capturing.freeze(pruned, (), False)


class _Capture:
    """Implements `SaveContext`, where its methods are documented.

    A state is walked twice. `expand` replaces each object by its state, which gives select= the
    names to choose from. `freeze` then describes the tensors and encodes the values that remain.
    """

    def __init__(
        self,
        state: object,
        selection: Selection,
        world_size: int,
        wait_for_ranks: Callable[[], None],
    ) -> None:
        self._selection = selection
        self.index = StateIndex(state)
        self.world_size = world_size
        self._wait_for_ranks = wait_for_ranks
        self._trusted: set[int] = set()
        self._flat_dicts: dict[tuple[int, ...], tuple[object, Encoded]] = {}

    def expand(self, node: object, path: Path) -> object:
        return table.handler_for(node).expand(node, path, self)

    def may_select(self, path: Path) -> bool:
        return not path or self._selection.may_reach(name_of(path))

    def wait_for_ranks(self) -> None:
        self._wait_for_ranks()

    def trust_copies(self, tensor_ids: Iterable[int]) -> None:
        self._trusted.update(tensor_ids)

    def are_same(self, first: object, second: object, path: Path) -> bool:
        def summary(_: Path, leaf: object) -> object:
            if isinstance(leaf, LocalShards):
                return leaf.shape, leaf.dtype, fingerprint(leaf)
            return leaf

        ours, theirs = (
            trees.map_leaves(summary, self.freeze(self.expand(node, path), path, False))
            for node in (first, second)
        )
        return bool(ours == theirs)

    def freeze(self, node: object, path: Path, per_rank: bool) -> object:
        if isinstance(node, PerRankTree):
            inner = self.freeze(node.tree, path, True)
            return inner if per_rank else PerRankTree(inner)
        if isinstance(handler := table.handler_for(node), TensorHandler):
            shards = handler.local_shards(name := name_of(path), node)
            _require_savable(shards, name, per_rank)
            shards.trusted |= id(node) in self._trusted
            return shards
        if path and trees.is_flat_dict(node):
            return self._encode_flat_dict(node, path)
        members = trees.children(node)
        if members is None or (path and not _is_saved_by_member(node)):
            return Encoded(values.encode(node, path))
        if isinstance(node, dict):
            values.require_plain_keys(node, path)
        return trees.rebuild(
            node, [(key, self.freeze(m, (*path, key), per_rank)) for key, m in members]
        )

    def _encode_flat_dict(self, node: dict[object, object], path: Path) -> Encoded:
        """Encode each distinct dict once. An optimizer repeats its settings for every parameter."""
        key = (len(path), *map(id, node), *map(id, node.values()))
        if key not in self._flat_dicts:  # keeping the dict keeps those ids unique
            self._flat_dicts[key] = node, Encoded(values.encode(node, path))
        return self._flat_dicts[key][1]


def _require_savable(shards: LocalShards, name: str, per_rank: bool) -> None:
    if shards.meta:
        raise UnsupportedValueError(
            f"{name!r} is on the meta device, so it has no data to save; "
            "initialise or load it first, or leave it out with select="
        )
    if per_rank and not shards.whole:
        raise UnsupportedValueError(
            f"{name!r} is part of a global tensor, so it cannot be PerRank; "
            "drop PerRank, or wrap its local tensor"
        )


def _is_saved_by_member(node: object) -> bool:
    """Whether a container is taken member by member. Otherwise it is one plain value."""
    if type(node) in (Group, PerRankTree) or table.is_tensor(node):
        return True
    return any(_is_saved_by_member(member) for _, member in trees.children(node) or ())
