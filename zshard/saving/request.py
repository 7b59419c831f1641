"""What a caller asks of one save."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

from zshard.browse.checkpoint import Source
from zshard.engine.progress import Progress
from zshard.storage.locate import Location, StorageOptions
from zshard.storage.store import Store
from zshard.tree.selection import Select

if TYPE_CHECKING:
    from distributed import Client


class Keywords(NamedTuple):
    """The keyword arguments of `save_sharded`, which the manager takes too. Not yet checked."""

    overwrite: bool
    base: Source | None
    attrs: object
    files: object
    select: Select
    compression: str | None
    layout: str
    group: object
    collective: bool
    timeout: float | timedelta
    client: Client | None
    storage_options: StorageOptions
    progress: Progress

    @staticmethod
    def among(arguments: Mapping[str, Any]) -> Keywords:
        return Keywords(*(arguments[name] for name in Keywords._fields))


class BaseChoice(NamedTuple):
    """Where an incremental save finds its base. Rank 0 chooses, once earlier saves have ended."""

    folder: Store
    choose: Callable[[], str | None] = str  # a name in the folder, "" for itself, or None for none

    def store(self, name: str) -> Store:
        return self.folder.child(name) if name else self.folder


def _nothing() -> None:
    """The default hook."""


class SaveRequest(NamedTuple):
    path: Location
    state: object
    keywords: Keywords
    check: Callable[[], object] = _nothing  # runs first; if it raises, every rank raises
    # These two run on rank 0, while the others wait.
    before_writing: Callable[[], None] = _nothing
    after_commit: Callable[[], None] = _nothing
    metrics: object = None
    default_base: BaseChoice | None = None  # if the keywords give none
