"""zshard stores a sharded training state once, and loads it onto any other sharding.

Only the names exported here, by `zshard.dcp` and by `zshard.integrations` are public.
"""

import importlib
from typing import TYPE_CHECKING

from zshard.browse.checkpoint import Checkpoint, open
from zshard.browse.joining import concatenate, stack
from zshard.browse.lazy import LazyArray
from zshard.browse.plan import Plan
from zshard.browse.verify import VerifyReport
from zshard.errors import (
    CheckpointExistsError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    MismatchError,
    RankTimeoutError,
    ShardingError,
    StorageError,
    UnsupportedValueError,
    ZshardError,
    ZshardWarning,
)
from zshard.geometry.sharded import Sharded
from zshard.geometry.sharding import Fused, Sharding
from zshard.handlers.markers import Merged, PerRank, Trainable
from zshard.jobs.copy import copy
from zshard.jobs.delete import delete
from zshard.jobs.diff import Difference, DiffReport, diff
from zshard.jobs.export import export
from zshard.jobs.reshard import reshard
from zshard.jobs.scatter import scatter
from zshard.loading.load import load_sharded
from zshard.runs.manager import CheckpointManager
from zshard.saving.report import SaveReport
from zshard.saving.save import save_sharded, save_sharded_async

__version__ = "0.2.0"

__all__ = [
    "Checkpoint",
    "CheckpointExistsError",
    "CheckpointManager",
    "CheckpointNotFoundError",
    "CorruptCheckpointError",
    "DiffReport",
    "Difference",
    "Fused",
    "LazyArray",
    "Merged",
    "MismatchError",
    "PerRank",
    "Plan",
    "RankTimeoutError",
    "SaveReport",
    "Sharded",
    "Sharding",
    "ShardingError",
    "StorageError",
    "Trainable",
    "UnsupportedValueError",
    "VerifyReport",
    "ZshardError",
    "ZshardWarning",
    "concatenate",
    "copy",
    "delete",
    "diff",
    "export",
    "load_sharded",
    "open",
    "register_zarr_dtypes",
    "reshard",
    "save_sharded",
    "save_sharded_async",
    "scatter",
    "stack",
]


def register_zarr_dtypes() -> None:
    """Teach zarr-python bfloat16 and the float8 types. From 3.4.1 it finds them by itself."""
    from zshard.spec import zarr_dtypes

    zarr_dtypes.register()


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:  # a checker would take any misspelt name for a module

    def __getattr__(name: str) -> object:
        # zshard.dcp imports torch, so it waits until it is first used.
        if name != "dcp":
            raise AttributeError(f"module 'zshard' has no attribute {name!r}")
        try:
            return importlib.import_module("zshard.dcp")
        except ModuleNotFoundError as error:
            raise AttributeError(f"zshard.dcp needs zshard's 'torch' extra: {error}") from error
