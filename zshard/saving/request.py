"""What a caller asks of one save."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

from zshard.engine.progress import Progress
from zshard.storage.locate import Location, StorageOptions
from zshard.tree.selection import Select

if TYPE_CHECKING:
    from distributed import Client


class Keywords(NamedTuple):
    """The keyword arguments of `save_sharded`, which the manager takes too. Not yet checked."""

    overwrite: bool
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


def _nothing() -> None:
    """The default hook."""


class SaveRequest(NamedTuple):
    path: Location
    state: object
    keywords: Keywords
    check: Callable[[], object] = _nothing  # runs first; if it raises, every rank raises
    after_commit: Callable[[], None] = _nothing  # runs on rank 0, while the others wait
