"""`import zshard` leaves the work of importing to the first use, wherever that is."""

import ast
import pickle
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import zshard

SAVE = """
def save(name):
    save_async = zshard.save_sharded_async
    import numpy
    save_async(f"{sys.argv[1]}/{name}", {"w": numpy.arange(5)}).result()
"""
FIRST_USES = {
    "at exit": "atexit.register(save, 'a')",
    "in threads that outlive the main one": """
def late(first):
    threading.main_thread().join()
    getattr(zshard, first)
    if first == "open":
        save("a")
for first in ("open", "export", "CheckpointManager", "Sharding"):
    threading.Thread(target=late, args=[first]).start()
""",
}


def python(script, *arguments):
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True)
    assert (done.returncode, done.stderr.decode()) == (0, "")


@pytest.mark.parametrize("where", FIRST_USES)
def test_the_first_use(where, tmp_path):
    imports = "import atexit, os, signal, sys, threading, zshard"
    python(f"{imports}\n{SAVE}\n{FIRST_USES[where]}", tmp_path)
    assert zshard.load_sharded(tmp_path / "a")["w"].tolist() == [0, 1, 2, 3, 4]


def test_names_are_listed_at_once_and_a_replaced_one_stays_replaced():
    python("""
import sys, zshard
from unittest import mock
assert {*zshard.__all__, "__version__"} == set(dir(zshard))
assert not hasattr(zshard, "misspelt") and issubclass(zshard.StorageError, zshard.ZshardError)
assert "numpy" not in sys.modules
zshard.save_sharded = "mine"
with mock.patch("zshard.diff", "mocked"):
    from zshard import *
assert (save_sharded, diff, zshard.diff.__name__) == ("mine", "mocked", "diff")
assert open.__module__ == "zshard.browse.checkpoint"
""")


def test_a_type_checker_sees_what_a_program_gets():
    declared = {
        name.name: getattr(import_module(node.module), name.name)
        for node in ast.walk(ast.parse(Path(zshard.__file__).read_text()))
        if isinstance(node, ast.ImportFrom)
        for name in node.names
        if name.name in zshard.__all__
    }
    assert set(zshard.__all__) - set(declared) == {"register_zarr_dtypes"}
    for name, thing in declared.items():
        assert getattr(zshard, name) is thing is pickle.loads(pickle.dumps(thing))
