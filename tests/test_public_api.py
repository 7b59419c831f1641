"""What a release has made public must stay. Add to these lists, and never take away."""

import importlib
import inspect
import re
import subprocess
import sys
from collections.abc import Mapping
from operator import attrgetter

import numpy as np
import pytest

import zshard
import zshard.dcp
from zshard.cli.main import main

COMMON = "select storage_options progress"
SAVE = f"overwrite base attrs files compression layout group collective timeout client {COMMON}"
LOAD = f"strict rename device group sharding rank dtype framework {COMMON}"
JOB = f"rename client dst_storage_options {COMMON}"
RETENTION = "keep_last keep_every keep_best metric mode"
SCHEDULE = "every every_seconds signals"
FROM_DCP = (
    "thread_count single_file_per_rank sync_files per_thread_copy_ahead cache_staged_state_dict"
)
# The positional parameters in order, then "*" and the keywords.
SIGNATURES = {
    "save_sharded": f"path state * {SAVE}",
    "save_sharded_async": f"path state * {SAVE}",
    "load_sharded": f"path state * {LOAD} resize collective",
    "open": "path * storage_options",
    "reshard": f"path dst sharding * dtype compression layout overwrite {JOB}",
    "export": f"path dst * dtype files max_shard_size overwrite {JOB}",
    "copy": "path dst * overwrite client storage_options dst_storage_options progress",
    "delete": "path * storage_options",
    "diff": f"path other * {JOB}",
    "scatter": "path sharding * client placements select rename dtype framework storage_options",
    "concatenate": "arrays dim *",
    "stack": "arrays dim *",
    "average": "paths weights * storage_options",
    "register_zarr_dtypes": "*",
    "Sharding": "mesh rules *",
    "Fused": "axes sizes *",
    "Sharded": "shape shards *",
    "PerRank": "value *",
    "Merged": "parts *",
    "Trainable": "module *",
    "CheckpointManager": f"path * {RETENTION} {SCHEDULE} incremental storage_options",
    "CheckpointManager.save": "self step state * metrics",
    "CheckpointManager.save_async": "self step state * metrics",
    "CheckpointManager.load": "self state * step fallback",
    "CheckpointManager.due": "self step *",
    "CheckpointManager.delete": "self step *",
    "CheckpointManager.stats": "self select client * progress",
    "Checkpoint.stats": "self select client * progress",
    "Checkpoint.plan": "self sharding * rank select rename",
    "Checkpoint.verify": "self * client progress",
    "Checkpoint.assign": "self changes *",
    "Checkpoint.dequantize": "self dtype *",
    "Checkpoint.to_zarr": "self * select",
    "LazyArray.narrow": "self dim start length *",
    "LazyArray.split": "self sizes dim *",
    "LazyArray.astype": "self dtype *",
    "LazyArray.to_dask": "self * chunks dtype",
    "LazyArray.to_torch": "self device *",
    "LazyArray.hist": "self bins * ax",
    "LazyArray.imshow": "self * ax",
    "LazyArray.plot": "self * ax",
    "Plan.overlaps": "self name *",
    "Plan.plot": "self name * ax",
    "dcp.Writer": f"path * overwrite attrs compression layout storage_options {FROM_DCP}",
    "dcp.Reader": "path * storage_options",
}
DEFAULTS = {  # the rest are None, or have none
    "overwrite": False,
    "layout": "plain",
    "collective": True,
    "timeout": 600,
    "strict": True,
    "files": (),
    "max_shard_size": "5GB",
    "mode": "min",
    "incremental": False,
    "signals": (),
    "fallback": False,
}
COPYING = "scheduler no-progress dst-storage-option"
TWO_PATHS = f"select exclude rename {COPYING}"
FLAGS = {
    "inspect": "all",
    "verify": "scheduler no-progress",
    "stats": "all select exclude scheduler no-progress",
    "diff": f"all {TWO_PATHS}",
    "plan": "sharding rank select exclude rename",
    "ls": "",
    "du": "",
    "rm": "",
    "cp": f"overwrite {COPYING}",
    "salvage": f"overwrite {COPYING}",
    "prune": "keep-last keep-every keep-best metric mode dry-run",
    "reshard": f"sharding compression layout dtype overwrite {TWO_PATHS}",
    "average": f"output weights sharding compression layout dtype overwrite {TWO_PATHS}",
    "export": f"file max-shard-size dtype overwrite {TWO_PATHS}",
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
RESULTS = "Checkpoint LazyArray Plan SaveReport VerifyReport DiffReport Difference"
OTHERS = f"{RESULTS} ZshardError ZshardWarning"


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    parameters = inspect.signature(attrgetter(name)(zshard)).parameters.values()
    positional, keywords = (part.split() for part in SIGNATURES[name].split("*"))
    assert [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD] == positional
    assert {p.name for p in parameters if p.kind is p.KEYWORD_ONLY} == set(keywords)
    defaults = {p.name: p.default for p in parameters if p.default not in (None, p.empty)}
    own = {
        "save_sharded_async": {"progress": False},
        "load_sharded": {"collective": False},
        "concatenate": {"dim": 0},
        "stack": {"dim": 0},
        "LazyArray.split": {"dim": 0},
        "LazyArray.hist": {"bins": 100},
        "Checkpoint.dequantize": {"dtype": "bfloat16"},
    }
    assert defaults == {k: DEFAULTS[k] for k in keywords if k in DEFAULTS} | own.get(name, {})


def test_members(path):
    saved = zshard.save_sharded(path, {"w": np.zeros(2)})
    zshard.save_sharded(other := path.with_name("other"), {"w": np.ones(2)})
    checkpoint, sharding = zshard.open(path), zshard.Sharding({"x": 2}, {})
    report = zshard.diff(path, other)
    (run := zshard.CheckpointManager(path.with_name("run"))).save(1, {"w": np.zeros(2)})
    for thing, names in (
        (
            checkpoint,
            "path world_size nbytes attrs tree files plan verify to_zarr assign dequantize "
            "stored_bytes layout compression stats",
        ),
        (
            checkpoint["w"],
            "name shape ndim size nbytes dtype chunks to_dask plot sum mean std var min max "
            "T transpose reshape narrow split astype to_torch hist imshow",
        ),
        (
            checkpoint.plan(sharding),
            "bytes_needed bytes_read requests rules plot overlaps compute persist visualize",
        ),
        (checkpoint.verify(), "ok damaged unchecked bytes_checked"),
        (report, "equal differences only_in_first only_in_second same"),
        (report.differences["w"], "kind detail changed max_abs relative nonfinite"),
        (sharding, "mesh rules world_size"),
        (zshard.Fused("x", [2]), "axes sizes"),
        (zshard.Sharded((2,), {}), "shape shards"),
        (zshard.PerRank(0), "value restored saved"),
        (
            run,
            "path steps latest best due preempted save save_async wait load delete stats",
        ),
        (checkpoint.stats(), "plot to_pandas"),
        (checkpoint.stats()["w"], "min max mean std norm zeros nonfinite"),
        (run.stats(), "first_nonfinite plot to_pandas"),
        (saved, "bytes_written bytes_reused seconds seconds_blocked"),
    ):
        public = {name for name in dir(thing) if name[0] != "_"} - {*dir(Mapping), *dir(tuple)}
        assert public == set(names.split())


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    found = re.findall(r"(?m)^  (?:-\w(?: \w+)?, )?--(?!help)([\w-]+)", capsys.readouterr().out)
    assert sorted(found) == sorted(f"json storage-option {FLAGS[command]}".split())


@pytest.mark.parametrize("name", ERRORS)
def test_errors(name):
    assert {zshard.ZshardError, ERRORS[name]} <= set(getattr(zshard, name).__mro__)


def test_nothing_else_is_exported():
    functions = [name for name in SIGNATURES if "." not in name]
    assert sorted(zshard.__all__) == sorted([*functions, *ERRORS, *OTHERS.split()])
    assert zshard.dcp.__all__ == ["Reader", "Writer"]


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("lightning", ["CheckpointIO", "ModelParallelStrategy"]),
        ("torchtitan", ["CheckpointManager"]),
        ("transformers", ["Trainer", "to_hub_names"]),
    ],
)
def test_integrations(module, names):
    assert importlib.import_module(f"zshard.integrations.{module}").__all__ == names


def test_dcp_needs_no_import_of_its_own():
    subprocess.run([sys.executable, "-c", "import zshard; zshard.dcp.Writer"], check=True)


def test_the_package_can_be_explored_without_torch():
    hide = "import sys; sys.modules['torch'] = None; import pydoc, zshard"
    script = f"{hide}; pydoc.render_doc(zshard); assert not hasattr(zshard, 'dcp')"
    subprocess.run([sys.executable, "-c", script], check=True)
