"""Making the global plan on rank 0, and finding on each rank where it says to write."""

from __future__ import annotations

from zshard.errors import MismatchError
from zshard.formats.native.output import Output
from zshard.formats.native.writer import Destination
from zshard.saving.messages import Assignments, GlobalPlan
from zshard.storage.store import Store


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
