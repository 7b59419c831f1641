"""Making the global plan on rank 0, and finding on each rank where it says to write."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from zshard.errors import MismatchError
from zshard.formats.given_files import require_allowed
from zshard.formats.native.output import Output
from zshard.formats.native.writer import Destination
from zshard.saving.assign import ArrayPlanner
from zshard.saving.files import plan_files
from zshard.saving.merge import GlobalTensor, Sidecar
from zshard.saving.messages import Assignments, Fingerprints, GlobalPlan, SidecarWriter
from zshard.spec.builder import ManifestBuilder
from zshard.storage.store import Store
from zshard.tree import trees
from zshard.tree.trees import Path, name_of

# A run saves the same tensors again and again, so planners are cached. That is safe because a
# planner depends on nothing but its arguments.
_recent_planner = lru_cache(maxsize=4)(ArrayPlanner)


class GlobalPlanner:
    """Plans in two steps, between which the ranks checksum the tensors in `to_compare`."""

    def __init__(self, merged: object, world_size: int, *, reuse: bool = True) -> None:
        self._merged = merged
        tensors = tuple(pair for pair in trees.leaves(merged) if type(pair[1]) is GlobalTensor)
        self._arrays = (_recent_planner if reuse else ArrayPlanner)(tensors, world_size)
        self._differing: frozenset[str] = frozenset()
        self._files, self._file_writers = plan_files([])
        self.to_compare = self._arrays.to_compare

    def compare(self, replies: Sequence[Fingerprints]) -> None:
        self._differing = self._arrays.differing(replies)
        self._files, self._file_writers = plan_files([reply.files for reply in replies])

    def plan(self, manifest: ManifestBuilder[str]) -> Assignments:
        """Put the tree, its arrays and the files in the manifest, and say who writes them."""
        arrays = self._arrays.plan(self._differing, manifest.compression)
        sidecars: list[SidecarWriter] = []
        disagreements: list[str] = []

        def node(path: Path, leaf: object) -> object:
            if isinstance(leaf, GlobalTensor):
                if leaf.id in arrays.leaves:
                    return arrays.leaves[leaf.id]
                leaf = Sidecar(leaf.id, leaf.ranks, disagreed=True)
            if not isinstance(leaf, Sidecar):
                return leaf
            if leaf.disagreed:
                disagreements.append(name_of(path) or "the state")
            rank = leaf.ranks[0] if leaf.shared else None
            added = manifest.per_rank(leaf.ranks) if rank is None else manifest.large_value(rank)
            sidecars.append(SidecarWriter(leaf.id, added.number, rank))
            return added

        manifest.catalog, manifest.tree = arrays.catalog, trees.map_leaves(node, self._merged)
        # This is checked in the packed layout too, so that it can be converted to the plain one.
        require_allowed((file.name for file in self._files), arrays.catalog.folders)
        manifest.files = self._files
        return Assignments(arrays.writers, sidecars, disagreements, tuple(self._file_writers))


def global_plan(output: Output, assignments: Assignments) -> GlobalPlan:
    manifest = output.manifest
    return GlobalPlan(
        save_id=manifest.save_id,
        ticket=output.ticket,
        url=output.url,
        packed=manifest.packed,
        compression=manifest.compression,
        catalog=manifest.catalog.to_json(),
        assignments=assignments,
    )


def destination_of(plan: GlobalPlan, target: Store) -> Destination:
    store = target.commits.join(plan.ticket, same_path=target.url == plan.url)
    if store is None:
        raise MismatchError(
            f"this rank's path {target.where()} is not the same storage as the first rank's "
            f"{plan.url!r}; every rank must save to one path, on storage that they all share, "
            "and skip no save"
        )
    return Destination(store, plan.save_id, plan.packed, may_repeat=False)
