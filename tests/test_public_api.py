"""What a release has made public must stay. Add to these lists, and never take away."""

import inspect
import subprocess
import sys
from operator import attrgetter

import pytest

import zshard
import zshard.dcp

COMMON = "select storage_options progress"
SAVE = f"overwrite attrs compression layout group collective timeout client {COMMON}"
LOAD = f"strict rename device group sharding rank dtype framework {COMMON}"
JOB = f"rename client dst_storage_options {COMMON}"
# The positional parameters in order, then "*" and the keywords.
SIGNATURES = {
    "save_sharded": f"path state * {SAVE}",
    "save_sharded_async": f"path state * {SAVE}",
    "load_sharded": f"path state * {LOAD}",
    "open": "path * storage_options",
    "reshard": f"path dst sharding * dtype compression layout overwrite {JOB}",
    "export": f"path dst * dtype files max_shard_size overwrite {JOB}",
    "diff": f"path other * {JOB}",
    "scatter": "path sharding * client placements select rename dtype framework storage_options",
    "register_zarr_dtypes": "*",
    "Sharding": "mesh rules *",
    "Fused": "axes sizes *",
    "Sharded": "shape shards *",
    "PerRank": "value *",
    "Merged": "parts *",
    "CheckpointManager": "path * keep_last keep_every storage_options",
    "CheckpointManager.save": "self step state *",
    "CheckpointManager.save_async": "self step state *",
    "CheckpointManager.load": "self state * step",
    "Checkpoint.plan": "self sharding * rank select rename",
    "Checkpoint.verify": "self * client progress",
    "Checkpoint.to_zarr": "self * select",
    "LazyArray.to_dask": "self * dtype",
    "LazyArray.plot": "self * ax",
    "Plan.plot": "self name * ax",
    "dcp.Writer": "path * overwrite attrs compression layout storage_options",
    "dcp.Reader": "path * storage_options",
}
ERRORS = {
    "CheckpointNotFoundError": FileNotFoundError,
    "CheckpointExistsError": FileExistsError,
    "CorruptCheckpointError": ValueError,
    "MismatchError": ValueError,
    "ShardingError": ValueError,
    "UnsupportedValueError": TypeError,
    "StorageError": OSError,
    "RankTimeoutError": TimeoutError,
}
OTHERS = "Checkpoint LazyArray Plan VerifyReport DiffReport Difference ZshardError ZshardWarning"


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    parameters = inspect.signature(attrgetter(name)(zshard)).parameters.values()
    positional, keywords = (part.split() for part in SIGNATURES[name].split("*"))
    assert [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD] == positional
    assert {p.name for p in parameters if p.kind is p.KEYWORD_ONLY} == set(keywords)


@pytest.mark.parametrize("name", ERRORS)
def test_errors(name):
    assert {zshard.ZshardError, ERRORS[name]} <= set(getattr(zshard, name).__mro__)


def test_nothing_else_is_exported():
    functions = [name for name in SIGNATURES if "." not in name]
    assert sorted(zshard.__all__) == sorted([*functions, *ERRORS, *OTHERS.split()])
    assert zshard.dcp.__all__ == ["Reader", "Writer"]


def test_dcp_needs_no_import_of_its_own():
    subprocess.run([sys.executable, "-c", "import zshard; zshard.dcp.Writer"], check=True)
