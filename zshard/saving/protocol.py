"""The steps of a collective save, from captured trees to the commit."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from zshard.coordination.coordinator import Coordinator
from zshard.engine.progress import Progress, reporting
from zshard.errors import listing, warn
from zshard.formats.native.output import Options, Output, put_all
from zshard.formats.native.writer import Destination
from zshard.handlers.shards import LocalShards
from zshard.saving.fingerprint import Fingerprint, fingerprint
from zshard.saving.global_plan import GlobalPlanner, destination_of, global_plan
from zshard.saving.local_plan import LocalPlanner
from zshard.saving.merge import merge
from zshard.saving.messages import BasePlan, Committed, Fingerprints, GlobalPlan, ToCompare, Written
from zshard.saving.rank_writer import RankWriter, TakenOver
from zshard.saving.request import BaseChoice
from zshard.saving.reuse import Reuse
from zshard.saving.reuse_plan import ReusePlanner
from zshard.saving.scrubbing import Scrubbing
from zshard.spec.builder import ManifestBuilder
from zshard.spec.files import FileEntry
from zshard.spec.values import Json
from zshard.storage import cancellation, waiting
from zshard.storage.store import Store
from zshard.tree.selection import Selection, Unmatched

if TYPE_CHECKING:
    from distributed import Client


class Captured(NamedTuple):
    """What a save takes from its caller."""

    target: Store
    tree: object
    unmatched: Unmatched  # on this rank
    options: Options
    attrs: Json
    metrics: Json
    files: dict[str, bytes]
    base: BaseChoice | None
    client: Client | None
    progress: Progress
    before_writing: Callable[[], None]
    after_commit: Callable[[], None]


class Save:
    """One rank's side of one save. Rank 0 also plans and commits, and its options are used."""

    def __init__(self, coordinator: Coordinator, given: Captured, scrubbing: Scrubbing) -> None:
        self.coordinator, self.given, self._scrubbing = coordinator, given, scrubbing
        self._output: Output | None = None  # on rank 0, until the commit
        self._reuse_planner: ReusePlanner | None = None

    def run(self) -> Committed:
        try:
            local = LocalPlanner(self.given.tree, self.coordinator.members)
            committed = self._commit(self._write(self._plan(local), local))
        except BaseException as error:
            stopped = self.coordinator.fail(error)
            if self._output is not None:
                self._output.abort(writers_stopped=stopped and self.given.client is None)
            raise
        self.coordinator.part()
        return committed

    def _plan(self, local: LocalPlanner) -> GlobalPlan:
        coordinator, plan = self.coordinator, None
        files = [FileEntry.of(name, data) for name, data in self.given.files.items()]
        if planner := agree(coordinator, local, self.given.unmatched, files):
            with coordinator.busy():
                manifest = ManifestBuilder[str](
                    world_size=coordinator.size,
                    packed=self.given.options.packed,
                    compression=self.given.options.compression,
                    attrs=self.given.attrs,
                )
                manifest.metrics = self.given.metrics
                assignments = planner.plan(manifest)
                self.given.before_writing()
                self._output = Output(
                    self.given.target,
                    manifest,
                    overwrite=self.given.options.overwrite,
                    on_cluster=self.given.client is not None,
                )
                plan = global_plan(self._output, assignments)
                if self.given.base is not None:
                    self._reuse_planner = ReusePlanner(
                        self._output, self.given.base, self._scrubbing
                    )
                    plan = plan._replace(base=self._reuse_planner.plan)
        plan = coordinator.broadcast(GlobalPlan, plan)
        if names := plan.assignments.disagreements:
            warn(
                f"{listing(names)} differ between ranks, so each rank's copy is "
                "kept. Say so with zshard.PerRank, or use zshard.Sharded if they are parts of "
                "one tensor"
            )
        return plan

    def _write(self, plan: GlobalPlan, local: LocalPlanner) -> Written:
        rank = self.coordinator.rank
        writer = RankWriter(plan, local.find, rank, self.coordinator.members[rank])
        with reporting(rank == 0 and self.given.progress, "save", writer.nbytes) as report:

            def advance(nbytes: int) -> None:
                self.coordinator.heartbeat()
                report(nbytes)

            # A rank that waits for its storage is alive, so the others must not time out on it.
            with waiting.reporting_to(self.coordinator.heartbeat):
                destination = destination_of(plan, self.given.target)
                put_all(destination.store, self._own_files(plan))
                if plan.base is not None:
                    taken = self._reuse(plan.base, writer, destination)
                    destination = destination._replace(is_described=taken.is_described)
                    advance(writer.take_over(taken))
                return writer.write(destination, advance, self.given.client)

    def _reuse(self, plan: BasePlan, writer: RankWriter, destination: Destination) -> TakenOver:
        chunks = writer.comparable(on_cluster=self.given.client is not None)
        reuse = Reuse(self.coordinator, destination, writer.catalog, chunks, plan, self.given.base)
        return reuse.run(self._reuse_planner)

    def _own_files(self, plan: GlobalPlan) -> dict[str, bytes]:
        rank, writers = self.coordinator.rank, dict(plan.assignments.shared_files)
        return {n: data for n, data in self.given.files.items() if writers.get(n, rank) == rank}

    def _commit(self, written: Written) -> Committed:
        cancellation.check()  # an interrupted caller may have changed the tensors meanwhile
        replies = self.coordinator.gather(written)
        if self._output is not None:
            with self.coordinator.busy():
                self._output.commit([pack for reply in replies for pack in reply.packs])
                self._output = None
                if self._reuse_planner is not None:
                    self._reuse_planner.committed()
                self.given.after_commit()
        totals = sum(r.bytes_written for r in replies), sum(r.bytes_reused for r in replies)
        return self.coordinator.broadcast(Committed, Committed(*totals))


def agree(
    coordinator: Coordinator,
    local: LocalPlanner,
    unmatched: Unmatched,
    files: Iterable[FileEntry] = (),
) -> GlobalPlanner | None:
    """Merge the ranks' local plans and compare their copies. Only rank 0 gets the planner."""
    planner = None
    if plans := coordinator.gather(local.plan(unmatched)):
        with coordinator.busy():
            merged = merge(plans)
            nowhere = [p for p in unmatched if all(p in plan.unmatched for plan in plans)]
            Selection.require_matches(nowhere, merged)
            planner = GlobalPlanner(merged, coordinator.size)
    wanted = coordinator.broadcast(ToCompare, None if planner is None else planner.to_compare)
    tensors = _fingerprints(coordinator, local, wanted)
    replies = coordinator.gather(Fingerprints(tensors, tuple(files)))
    if planner is not None:
        with coordinator.busy():
            planner.compare(replies)
    return planner


def _fingerprints(
    coordinator: Coordinator, local: LocalPlanner, wanted: ToCompare
) -> list[Fingerprint]:
    known: dict[Hashable, Fingerprint] = {}  # so that tied tensors are read once

    def of(node: object) -> Fingerprint:
        if not isinstance(node, LocalShards):
            return ()
        if node.memory not in known:
            known[node.memory] = fingerprint(node)
            cancellation.check()
            coordinator.heartbeat()
        return known[node.memory]

    return [of(local.find(node_id)) for node_id in wanted.node_ids]
