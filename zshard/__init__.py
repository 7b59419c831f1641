"""zshard stores a sharded training state once, and loads it onto any other sharding.

Only the names exported here, by `zshard.dcp` and by `zshard.integrations` are public.
"""

# Python refuses to import these two once it is exiting, which may be when zshard is first used.
import concurrent.futures.process
import concurrent.futures.thread  # noqa: F401
import importlib
from typing import TYPE_CHECKING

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

if TYPE_CHECKING:
    from zshard.browse.checkpoint import Checkpoint, open
    from zshard.browse.joining import concatenate, stack
    from zshard.browse.lazy import LazyArray
    from zshard.browse.plan import Plan
    from zshard.browse.verify import VerifyReport
    from zshard.geometry.sharded import Sharded
    from zshard.geometry.sharding import Fused, Sharding
    from zshard.handlers.markers import Merged, PerRank, Trainable
    from zshard.jobs.average import average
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
    "average",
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

# NumPy and Dask are slow to import, and `zshard --help` needs neither. So these modules wait until
# one of their names is first used.
_MODULES = {
    "browse.checkpoint": "Checkpoint open",
    "browse.joining": "concatenate stack",
    "browse.lazy": "LazyArray",
    "browse.plan": "Plan",
    "browse.verify": "VerifyReport",
    "geometry.sharded": "Sharded",
    "geometry.sharding": "Fused Sharding",
    "handlers.markers": "Merged PerRank Trainable",
    "jobs.average": "average",
    "jobs.copy": "copy",
    "jobs.delete": "delete",
    "jobs.diff": "Difference DiffReport diff",
    "jobs.export": "export",
    "jobs.reshard": "reshard",
    "jobs.scatter": "scatter",
    "loading.load": "load_sharded",
    "runs.manager": "CheckpointManager",
    "saving.report": "SaveReport",
    "saving.save": "save_sharded save_sharded_async",
}


def register_zarr_dtypes() -> None:
    """Teach zarr-python bfloat16 and the float8 types. From 3.4.1 it finds them by itself."""
    from zshard.spec import zarr_dtypes

    zarr_dtypes.register()


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:  # a checker would take any misspelt name for a module

    def __getattr__(name: str) -> object:
        if name in __all__:
            # All of them, in one order: threads then take turns, and the first save of a program
            # that has already loaded has no imports to wait for.
            for home, names in _MODULES.items():
                module = importlib.import_module(f"{__name__}.{home}")
                for each in names.split():  # one that the program has replaced stays replaced
                    globals().setdefault(each, getattr(module, each))
            return globals()[name]
        if name != "dcp":  # which imports torch
            raise AttributeError(f"module 'zshard' has no attribute {name!r}")
        try:
            return importlib.import_module("zshard.dcp")
        except ModuleNotFoundError as error:
            raise AttributeError(f"zshard.dcp needs zshard's 'torch' extra: {error}") from error
