"""The messages of a save, in the order in which they are sent."""

from __future__ import annotations

from typing import NamedTuple

from zshard.formats.native.writer import Packed
from zshard.geometry.box import Shape
from zshard.saving.fingerprint import Fingerprint
from zshard.spec.chunk import Identity
from zshard.spec.files import FileEntry
from zshard.spec.values import Json
from zshard.storage.commit.protocol import Ticket
from zshard.tree.selection import Unmatched


class LocalPlan(NamedTuple):
    """From each rank: what its state holds."""

    # By node id. Each description stays encoded, so that rank 0 parses equal ones only once.
    descriptions: dict[str, str]
    meshes: dict[str, Shape]  # by mesh id: its ranks, counted within the save, or -1 for others
    unmatched: Unmatched  # select= patterns that matched nothing on this rank


class ToCompare(NamedTuple):
    """From rank 0: the tensors of which several ranks hold a copy that may differ."""

    node_ids: list[str]


class Fingerprints(NamedTuple):
    """From each rank: checksums of what other ranks may have too."""

    tensors: list[Fingerprint]  # one for each to compare; empty if the rank holds none of it
    # These are sent here because per-rank files would make all the local plans differ, and rank 0
    # would have to parse each one.
    files: tuple[FileEntry, ...] = ()


class BoxWriter(NamedTuple):
    offset: Shape
    rank: int


class ArrayWriters(NamedTuple):
    """Which ranks write an array."""

    node_id: str
    replica: int | None  # for a tensor on one mesh, the whole copy whose ranks write
    shared_boxes: list[BoxWriter]  # otherwise, the writer of each box that several ranks hold


class SidecarWriter(NamedTuple):
    """Which ranks put a subtree in their documents."""

    node_id: str
    number: int
    rank: int | None  # None for every rank that has it


class FileWriter(NamedTuple):
    """Which rank writes a file that several gave."""

    name: str
    rank: int


class Assignments(NamedTuple):
    arrays: list[ArrayWriters]  # in the catalog's order
    sidecars: list[SidecarWriter]
    disagreements: list[str]  # names that differ between ranks, though not marked PerRank
    shared_files: tuple[FileWriter, ...] = ()


class BaseArray(NamedTuple):
    """An array that the base stores under the same name, on the same grid and in the same way."""

    number: int  # in the new catalog, as in all the messages below
    first: int  # `first` and `reused` are from its entry in the base
    reused: Identity | None
    has_hash: bool


class BasePlan(NamedTuple):
    """What a save compares with. The default is no base: the save only records its hashes."""

    name: str = ""
    save_id: str = ""
    arrays: tuple[BaseArray, ...] = ()


class GlobalPlan(NamedTuple):
    """From rank 0: where to write, how each array is stored, and who writes what."""

    save_id: str
    ticket: Ticket
    url: str
    packed: bool
    compression: str | None
    catalog: Json
    assignments: Assignments
    base: BasePlan | None = None  # None unless the save is incremental


class PartialHash(NamedTuple):
    """The sum of the hashes of some of an array's chunks."""

    array: int
    chunks: int
    total: int


class Hashes(NamedTuple):
    """From each rank of an incremental save: the hashes of the chunks that it would write."""

    parts: list[PartialHash]
    differing: list[int]  # arrays with no hash in the base, whose bytes did not match
    damage: str | None  # the first damage that this rank found in the base
    damage_met: int  # how often its process has found damage, in any checkpoint


class ToLink(NamedTuple):
    """From rank 0: what to check in the base, and link to."""

    unchanged: tuple[int, ...] = ()
    arrays: tuple[int, ...] = ()  # the unchanged arrays that are worth linking
    turns: tuple[int | None, ...] = ()  # which part of each of those to read back, or None for all
    packs: tuple[int, ...] = ()
    are_synced: bool = False  # an earlier save by these ranks has synced the files


class Linked(NamedTuple):
    """From each rank, if there was anything to link."""

    refused_arrays: list[int]
    refused_packs: list[int]
    damage: str | None


class Reused(NamedTuple):
    """From rank 0: what every rank found sound, and linked to."""

    arrays: tuple[int, ...] = ()
    packs: tuple[int, ...] = ()


class Unlinked(NamedTuple):
    """From each rank and then from rank 0: the links that will not be used have been deleted."""


class Written(NamedTuple):
    """From each rank, once its files are durable: where its chunks are in the packs."""

    packs: list[Packed]
    bytes_written: int = 0
    bytes_reused: int = 0


class Committed(NamedTuple):
    """From rank 0: the checkpoint is in place."""

    bytes_written: int = 0  # by all ranks
    bytes_reused: int = 0
