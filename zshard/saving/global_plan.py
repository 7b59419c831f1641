"""What the coordinator tells each rank to write, and what the ranks report back, as JSON."""

from __future__ import annotations

import base64
from collections.abc import Iterator
from typing import NamedTuple

from zshard.errors import MismatchError
from zshard.formats.native.output import Options
from zshard.formats.native.writer import Destination, Packed
from zshard.saving.assign import SavePlan
from zshard.spec.values import Json
from zshard.storage.commit.protocol import Ticket
from zshard.storage.store import Store


class GlobalPlan(NamedTuple):
    """The part of a plan that every rank is sent, as JSON."""

    save_id: str
    ticket: Ticket
    url: str
    packed: bool
    compression: str | None
    catalog: Json
    arrays: list[tuple[str, Json]]
    asides: list[tuple[str, int | None]]
    disagreements: list[str]

    @staticmethod
    def of(plan: SavePlan, save_id: str, ticket: Ticket, url: str, options: Options) -> GlobalPlan:
        header = save_id, ticket, url, options.packed, options.compression
        return GlobalPlan(
            *header, plan.catalog.to_json(), plan.arrays, plan.asides, plan.disagreements
        )

    def destination(self, target: Store) -> Destination:
        store = target.commits.join(Ticket(*self.ticket))
        if store is None:
            raise MismatchError(
                f"this rank's path {target.where()} is not the same storage as the first rank's "
                f"{self.url!r}; every rank must save to one path, on storage that they all share"
            )
        return Destination(store, self.save_id, self.packed, may_repeat=False)


def packs_to_json(packs: list[Packed]) -> Json:
    return [[*pack[:3], base64.b64encode(pack.entries).decode()] for pack in packs]


def packs_from_json(replies: list[Json]) -> Iterator[Packed]:
    for pack, scope, numbers, entries in (pack for reply in replies for pack in reply):
        yield Packed(pack, scope, numbers, base64.b64decode(entries))
