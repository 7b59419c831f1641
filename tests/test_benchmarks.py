"""The benchmarks' own code, on a tiny workload. No time is judged here."""

import re
import subprocess
import sys

import pytest

import zshard
from benchmarks.measure import in_turn, over_past
from benchmarks.versions import TODAY, Version, rename_imports, running_only
from tests.support import ROOT, on_linux

RELEASE_1 = "150cf42"
LOADS_AND_SAVES = [
    "cached load, same sharding",
    "cached load, rows to columns",
    "cold load",
    "durable save",
    "durable save, CPU time",
]
BLOCKED, LOST = "async save, time blocked", "async save, time lost by a loop"
ALL_CHANGED = "packed save in which everything changed"
TWO_COPIES = "at most 2×, and less than DCP's writer process"
TARGETS = {
    "cached load, same sharding, speed of zshard over safetensors": "0.9×",
    "cached load, rows to columns, speed of zshard over DCP": "7×",
    "cold load, speed of zshard, packed over floor": "0.85×",
    "bytes read by 4 replicas with collective=True, over those stored": "at most 1.1",
    f"{LOST}, with zshard, over a bare copy": TWO_COPIES,
    f"{LOST}, with zshard, packed, over a bare copy": TWO_COPIES,
    "LoRA on tiny, plain, time of a later save over the first": "at most 0.5×",
    f"{ALL_CHANGED}, time with incremental=True over without": "at most 1.25×",
    "stats, speed of zshard over to_dask()": "3×",
}


def bench(folder, *flags):
    command = [sys.executable, "-m", "benchmarks", "--workloads=tiny", f"--folder={folder}", *flags]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def has_commit(commit):
    command = ["git", "cat-file", "-e", commit]
    return subprocess.run(command, cwd=ROOT, capture_output=True).returncode == 0


@on_linux
@pytest.mark.slow
def test_the_default_run_times_every_contender_and_judges_against_a_past_commit(tmp_path):
    against = ["--against", RELEASE_1] if has_commit(RELEASE_1) else []
    run = bench(tmp_path, "--rounds=2", "--peer-rounds=1", *against)
    assert run.returncode == 0, run.stderr
    lines = dict(line.removeprefix("tiny: ").split(": ", 1) for line in run.stdout.splitlines())
    for what in LOADS_AND_SAVES:
        for contender in ("zshard", "zshard, packed", "DCP", "safetensors", "floor"):
            assert re.search(rf"{contender} [\d.e-]+ s", lines[what])
    assert "DCP" in lines[BLOCKED]
    for what, target in TARGETS.items():
        assert lines[what].endswith(f": {target}]")
    assert "elapsed" in lines
    assert not list(tmp_path.iterdir())
    if not against:
        pytest.skip("the rest needs release 1, which this clone's history lacks")
    judged = [f"{what}, time of zshard" for what in (*LOADS_AND_SAVES, BLOCKED)]
    judged += [f"{what}, time of zshard, packed" for what in LOADS_AND_SAVES]
    most = dict.fromkeys(judged, 1.1) | {
        "durable save, time of zshard, packed": 1,
        "durable save, CPU time, time of zshard, packed": 0.5,
    }
    for what, share in most.items():
        assert f"at most {share}×" in lines[f"{what} over zshard at {RELEASE_1}"]


def test_a_past_version_keeps_its_strings_and_imports_only_itself():
    source = """
import zshard
MARK = {"written_by": "zshard"}
def lazy():
    '''Not this:
    from zshard import open
    '''
    from zshard.pytorch import groups
    return importlib.import_module("zshard.dcp")
"""
    renamed = rename_imports(source).splitlines()
    assert [line.strip() for line in renamed if line not in source.splitlines()] == [
        "import zshard_past as zshard",
        "from zshard_past.pytorch import groups",
        'return importlib.import_module("zshard_past.dcp")',
    ]


def test_a_version_that_runs_the_code_of_another_is_caught(tmp_path):
    past = Version("past", tmp_path)
    with running_only(TODAY, [TODAY, past]):
        zshard.Sharding({"x": 2}, {"*": ["x"]})
    caught = pytest.raises(AssertionError, match=r"past ran the code of \['zshard'\]")
    with caught, running_only(past, [TODAY, past]):
        zshard.Sharding({"x": 2}, {"*": ["x"]})


def test_contenders_alternate_and_peers_stop_early():
    clock = iter(range(100))
    contenders = dict.fromkeys(["today", "past", "peer"], clock.__next__)
    called = in_turn(contenders, {"today": 3, "past": 3, "peer": 1})
    assert called == {"today": [0, 4, 5], "past": [1, 3, 6], "peer": [2]}


@pytest.mark.parametrize(("seconds", "met"), [(0.5, True), (1.09, True), (1.11, False)])
def test_more_than_a_tenth_slower_than_the_past_is_a_miss(seconds, met, tmp_path):
    times = {"zshard": [seconds, 9, seconds], "past": [1, 1, 1]}
    [result] = over_past("load", times, Version("past", tmp_path))
    assert result.met is met
