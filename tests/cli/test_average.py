import json
import shlex
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import zshard


@pytest.fixture
def run(command):
    for step in (1, 2, 6):
        state = {"model": {"w": np.full(4, step, "f4")}, "optim": np.ones(step), "step": step}
        zshard.save_sharded(f"run/{step}", state)
    return command


def test_the_mean_is_written_with_reshards_flags(run, where):
    flags = f"--scheduler {where['client'].scheduler.address}" if where else ""
    run(f"average run/1 run/2 run/6 -o mean --exclude optim {flags}")
    mean = zshard.load_sharded("mean")
    assert (mean["model"]["w"].tolist(), mean["step"], len(mean)) == ([3] * 4, 6, 2)
    sharding = shlex.quote(json.dumps({"mesh": {"tp": 2}, "rules": {"*": ["tp"]}}))
    flags += f" --select model --rename model/= --dtype float16 --sharding {sharding} --overwrite"
    report = run(f"average run/2 run/6 --output mean --weights 3 2 {flags} --json")
    assert report["tensors"] == {
        "w": {"shape": [4], "dtype": "float16", "chunks": [[2, 2]], "bytes": 8}
    }
    assert zshard.load_sharded("mean")["w"].tolist() == [np.float16(3.6)] * 4


def test_on_each_kind_of_store(command, place):
    for n in (1, 3):
        zshard.save_sharded(
            f"{place.url}/{n}", {"w": np.full(2, n, "f4")}, storage_options=place.options
        )
    paths = f"{place.url}/1 {place.url}/3"
    command(f"average {paths} -o {place.url}/mean", place=place)
    assert zshard.open(f"{place.url}/mean", storage_options=place.options)["w"][0] == 2
    assert "is one of" in command(f"average {paths} -o {place.url}/3/ --overwrite", 2, place)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run/1 run/2 run/6", "required: --output"),
        ("run/1 run/2 run/6 -o", "expected one argument"),
        ("-o run/1 run/2 run/6", "put --output after them"),
        ("run/1 run/2 -o run/2", "is one of the checkpoints"),
        ("run/1 run/2 -o ./run/../run/1/", "is one of the checkpoints"),
        ("run/1 run/2 -o latest", "is one of the checkpoints"),
        ("run/1 run/2 -o run", "choose another"),
        ("run/1 run/2 -o run/1/model", "choose another path"),
        ("run/1 run/2 -o new --weights 1", "length 1"),
        ("run/1 run/2 -o new --weights 1 nan", "finite"),
        ("run/1 run/2 -o new --select nothing", "--select 'nothing' matches nothing"),
    ],
)
def test_a_refusal_changes_nothing(run, line, message):
    def files():
        return {file: file.read_bytes() for file in Path().rglob("*") if file.is_file()}

    Path("latest").symlink_to("run/2")
    before = files()
    assert message in run(f"average --overwrite --select model {line}", 2)
    assert files() == before


def test_the_traps_of_a_glob_are_pointed_out(run):
    run("cp run/6 run/10")
    Path("run/latest").symlink_to("10")
    said = {
        paths: run(f"average {paths} -o mean --select model --overwrite")
        for paths in ["run/10/ run/2/", "run/10 run/2 run/latest", "run/2 run/10", "run/6 run/2"]
    }
    assert "comes from 'run/2'" in said.pop("run/10/ run/2/")
    assert "run/10' more than once" in said.pop("run/10 run/2 run/latest")
    assert "warning" not in str(said)


def test_sources_need_agree_only_in_what_is_selected(run):
    assert "cannot average 'optim'" in run("average run/1 run/2 -o mean", 2)
    run("reshard run/6 bare --exclude optim")
    assert "use --exclude" in run("average run/2 bare -o mean", 2)
    run("average run/2 bare -o mean --exclude optim")
    assert zshard.open("mean")["model/w"][0] == 4


def test_a_selection_does_not_hide_what_a_tensor_is(command):
    for n in (1, 3):
        codes = {"weight": np.full((2, 2), n, ml_dtypes.float8_e4m3fn), "weight_scale": np.ones(1)}
        zshard.save_sharded(f"fp8-{n}", {"fc": codes})
        zshard.save_sharded(f"amp-{n}", {"amp": {"now": np.array(n, "f4"), "growth_factor": 2.0}})
        zshard.save_sharded(f"net-{n}", {"weight": np.ones(2), "time_decay": np.array(n, "f4")})
    assert "quantized" in command("average fp8-1 fp8-3 -o mean --select fc/weight", 2)
    command("average amp-1 amp-3 -o mean --select amp/now")
    assert zshard.load_sharded("mean") == {"amp": {"now": 3}}
    command("average net-1 net-3 -o learned --select time_decay")
    assert zshard.load_sharded("learned") == {"time_decay": 2}
