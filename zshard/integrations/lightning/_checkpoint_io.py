"""The plugin for strategies in which the first rank holds, and saves, everything."""

from __future__ import annotations

import os
from typing import Any

import torch
from lightning.pytorch import plugins

from zshard.errors import UnsupportedValueError
from zshard.integrations import _paths, _random_states
from zshard.integrations._saves import Saves
from zshard.integrations.lightning import _first_rank
from zshard.integrations.lightning._plain_data import as_plain_data
from zshard.integrations.lightning._save_plan import plan_save
from zshard.loading.load import load_sharded
from zshard.storage.locate import Location, StorageOptions


class CheckpointIO(plugins.CheckpointIO):
    """Saves Lightning's checkpoints as zshard folders, and loads both those and Lightning's files.

    Args:
        async_save: Let training go on while `ModelCheckpoint`'s saves are written.
    """

    def __init__(self, *, async_save: bool = False) -> None:
        super().__init__()
        self._async_save, self._saves = async_save, Saves()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Location, storage_options: StorageOptions = None
    ) -> None:
        self._saves.wait()  # the plan depends on what the last save leaves at the path
        plan = plan_save(checkpoint, os.fspath(path), self._async_save)
        in_flight = self._saves.save(
            plan.path,
            as_plain_data(checkpoint),
            background=plan.background,
            hidden=plan.hidden,
            collective=False,
            storage_options=storage_options,
        )
        if in_flight is not None:
            _first_rank.announce(in_flight)

    def load_checkpoint(
        self, path: Location, map_location: object = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        if not isinstance(map_location, str | torch.device | None):
            raise UnsupportedValueError(f"map_location= takes a device, not {map_location!r}")
        self._wait()
        path = os.fspath(path)
        if not (os.path.isdir(path) or _paths.is_committed(path)):
            own: Any = plugins.TorchCheckpointIO()
            return dict(own.load_checkpoint(path, map_location or "cpu", weights_only))
        loaded: dict[str, Any] = load_sharded(path, select=_is_lightnings, device=map_location)
        return loaded

    def remove_checkpoint(self, path: Location) -> None:
        self._saves.remove(os.fspath(path))

    def teardown(self) -> None:
        self._wait()

    def _wait(self) -> None:
        self._saves.wait()
        if self._async_save:
            _first_rank.wait()


def _is_lightnings(name: str) -> bool:
    """False for the ranks' generators, which only `ModelParallelStrategy` saves and restores."""
    return name.partition("/")[0] != _random_states.KEY
