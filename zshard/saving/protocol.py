"""The steps of a collective save, from captured trees to the commit."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from zshard.coordination.coordinator import Coordinator
from zshard.engine.progress import Progress, reporting
from zshard.errors import listing, warn
from zshard.formats.native.output import Options, Output, new_save_id
from zshard.saving.assign import Planner, SavePlan
from zshard.saving.background import background
from zshard.saving.fingerprint import Fingerprint, fingerprint
from zshard.saving.global_plan import GlobalPlan, packs_from_json, packs_to_json
from zshard.saving.local_plan import LocalPlan
from zshard.saving.merge import merge
from zshard.saving.rank_writer import RankWriter
from zshard.spec import values
from zshard.spec.values import Json
from zshard.storage.store import Store
from zshard.tree.selection import Selection


@dataclass
class Save:
    """One rank's side of one save. Rank 0 also coordinates, and its options are the ones used."""

    team: Coordinator
    target: Store
    tree: Any
    unmatched: list[str]  # select= patterns that matched nothing here
    options: Options
    attrs: Json
    client: Any
    progress: Progress
    after_commit: Callable[[], None]

    def run(self) -> None:
        self._output: Output | None = None
        try:
            self._run()
        except BaseException as error:
            stopped = self.team.fail(error)
            if self._output is not None:
                self._output.abort(writers_stopped=stopped and self.client is None)
            raise
        self.team.part()

    def _run(self) -> None:
        team, orders = self.team, None
        outline = LocalPlan(self.tree, team.members)
        save_id = new_save_id()
        if plan := agree(team, outline, self.unmatched, save_id, self.options.compression):
            with team.busy():
                on_cluster = self.client is not None
                self._output = Output(
                    self.target, save_id, plan.catalog, self.options, on_cluster=on_cluster
                )
            orders = GlobalPlan.of(
                plan, save_id, self._output.ticket, self.target.url, self.options
            )
        orders = GlobalPlan(*team.broadcast(orders))
        if orders.disagreements:
            warn(
                f"{listing(orders.disagreements)} differ between ranks, so each rank's copy is "
                "kept. Say so with zshard.PerRank, or use zshard.Sharded if they are parts of "
                "one tensor"
            )
        share = RankWriter(orders, outline.find, team.rank, team.members[team.rank])
        with reporting(team.rank == 0 and self.progress, "save", share.nbytes) as report:

            def advance(nbytes: int) -> None:
                team.pulse()
                with background.reporting():
                    report(nbytes)

            packs = share.write(orders.destination(self.target), advance, self.client)
        replies = team.gather(packs_to_json(packs))
        if plan and self._output:
            with team.busy():
                tree, packs = values.encode(plan.tree), list(packs_from_json(replies))
                self._output.commit(tree, self.attrs, team.size, packs, bool(plan.asides))
                self._output = None
                self.after_commit()
        team.broadcast(None)


def agree(
    team: Coordinator,
    outline: LocalPlan,
    unmatched: list[str],
    save_id: str,
    compression: str | None,
) -> SavePlan | None:
    """Merge the ranks' outlines and compare their copies. Rank 0 gets the plan."""
    planner = None
    if reports := team.gather([outline.text, unmatched]):
        with team.busy():
            merged = merge([text for text, _ in reports])
            nowhere = [
                pattern for pattern in unmatched if all(pattern in other for _, other in reports)
            ]
            Selection.require_matches(nowhere, merged)
            planner = Planner(merged, team.size)
    prints: list[Fingerprint | None] = []
    known: dict[Hashable, Fingerprint] = {}
    for held in map(outline.find, team.broadcast(planner and planner.to_compare)):
        if held is not None and held.memory not in known:
            known[held.memory] = fingerprint(held)
            team.pulse()
        prints.append(held and known[held.memory])
    replies = team.gather(prints)
    if planner is None:
        return None
    with team.busy():
        planner.compare(replies)
        return planner.plan(save_id, compression)
