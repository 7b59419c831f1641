import importlib
import socket
import subprocess
import sys
from pathlib import Path

import dask
import numpy as np
import pytest

import zshard
from tests.support import flip_bit, in_shards
from zshard.cli.main import main
from zshard.cli.sharding_file import read_sharding

TOML = """# gate and up are fused
[mesh]
dp = 2
tp = 2

[rules]
"*fused" = [{ fused = "tp", sizes = [4, 4] }]
"*w" = ["none", ["tp", "dp"]]
"""
JSON = """{"mesh": {"dp": 2, "tp": 2},
"rules": {"*fused": [{"fused": "tp", "sizes": [4, 4]}], "*w": [null, ["tp", "dp"]]}}"""
EXPECTED = zshard.Sharding(
    {"dp": 2, "tp": 2}, {"*fused": [zshard.Fused("tp", [4, 4])], "*w": [None, ["tp", "dp"]]}
)


@pytest.fixture
def run(command):
    model = {"w": in_shards(np.ones((4, 8), "f4"), [2]), "fused": np.arange(8.0)}
    zshard.save_sharded(
        "a", {"model": model, "step": 3}, attrs={"loss": float("inf"), "[red]": "\x1b[2J"}
    )
    Path("tp.toml").write_text(TOML)
    return command


def test_inspect(run):
    assert "model/w      1        4 × 8  float32  2 × 1   128 B" in run("inspect a")
    assert r"attrs['[red]']  '\x1b[2J'" in run("inspect a --all")
    report = run("inspect a --json")
    assert report["tensors"]["model/w"] == {
        "shape": [4, 8],
        "dtype": "float32",
        "chunks": [[2, 2], [8]],
        "bytes": 128,
    }
    assert (report["values"], report["attrs"]["loss"]) == ({"step": 3}, "inf")


def test_plan(run):
    report = run("plan a --sharding tp.toml --rank 1 --json")
    assert (report["bytes_needed"], report["rules"]) == (
        64,
        {"model/w": "*w", "model/fused": "*fused"},
    )
    assert "zshard: warning: rules that apply to no tensor" in run(
        "plan a --sharding tp.toml --select *w"
    )


def test_jobs_and_their_exit_codes(run, where):
    flag = f" --scheduler {where['client'].scheduler.address}" if where else ""
    assert "Wrote" in run("reshard a b --sharding tp.toml --compression lz4 --layout packed" + flag)
    assert zshard.open("b")["model/w"].chunks == ((4,), (2, 2, 2, 2))
    assert run("diff a b --json" + flag)["equal"]
    run("export b hf --select model --rename model/= --dtype bf16 --file tp.toml" + flag)
    assert Path("hf/tp.toml").read_text() == TOML
    assert "float32 → bfloat16" in run("diff a hf --select model --rename model/=" + flag, 1)
    assert run("verify a --json" + flag)["ok"]
    flip_bit(Path("a/model/w/c.1.0"), 0)
    assert list(run("verify a --json" + flag, 1)["damaged"]) == ["model/w"]
    assert "c.1.0" in run("reshard a c" + flag, 3)


def test_export_takes_folders_and_globs_and_keeps_what_was_added(run):
    Path("tokenizer").mkdir()
    Path("tokenizer/vocab.txt").write_text("words")
    run("export a hf --file tokenizer --file tp.t*")
    assert run("inspect hf --json")["files"] == ["tp.toml", "vocab.txt"]
    Path("hf/card.md").write_text("mine")
    report = run("export a hf --file tokenizer --overwrite --json")
    assert report["files"] == ["card.md", "vocab.txt"]
    assert "--file names '*.none'" in run("export a other --file *.none", 2)


def test_advice_is_given_as_flags_that_can_be_typed(run, capsys):
    Path("config.json").write_text('{"model_type": "x"}')
    main(["export", "a", "hf", "--select", "model", "--file", "config.json"])
    assert "pass --select 'model' and --rename 'model/='" in capsys.readouterr().err


def test_exclude_goes_wherever_select_does(run):
    assert list(run("plan a --sharding tp.toml --exclude *fused --json")["rules"]) == ["model/w"]
    report = run("reshard a b --exclude */w --json")
    assert (list(report["tensors"]), report["values"]) == (["model/fused"], {"step": 3})
    assert run("diff a b --json", 1)["only_in_first"] == ["model/w"]
    assert run("diff a b --exclude model/w --json")["same"] == ["model/fused", "step"]
    assert run("diff b a --exclude model/w --json")["equal"]
    names = "--select model --rename model/= --exclude model/fused"
    assert list(run(f"export a hf {names} --json")["tensors"]) == ["w"]
    run("export a whole --select model --rename model/=")
    assert run(f"diff a whole {names} --json")["same"] == ["w"]


def test_an_exclude_that_does_nothing_or_everything_is_refused(run):
    message = run("reshard a b --exclude model/w --exclude model/fuse", 2)
    assert "--exclude 'model/fuse' matches nothing" in message and "'model/fused'" in message
    assert "leaves nothing" in run("reshard a b --select model --exclude model/*", 2)
    assert "leaves nothing" in run("diff a a --exclude *", 2)
    assert not Path("b").exists()


def test_what_is_excluded_is_not_read(command):
    zshard.save_sharded("a", {"w": np.ones(2), "long": list(range(5000))})
    next(Path("a").glob("_zshard-*/rank.0/zarr.json")).unlink()
    assert command("reshard a b --exclude long --json")["values"] == {}


def test_bad_requests(run):
    assert "no checkpoint" in run("inspect nowhere", 2)
    assert "--overwrite" in run("reshard a a", 2)
    assert "cannot read the sharding file" in run("plan a --sharding none.toml", 2)
    Path("a/zarr.json").write_text("{")
    assert "is damaged" in run("verify a", 1)
    # First, or the end of the block would take the defaults that its import adds along with it.
    importlib.import_module("distributed")
    with dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}), socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        assert "cannot reach" in run(
            f"verify a --scheduler 127.0.0.1:{unheard.getsockname()[1]}", 3
        )


def test_the_installed_command(run):
    done = subprocess.run(
        [Path(sys.executable).with_name("zshard"), "verify", "a"], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.splitlines()[0]) == (0, "No damage found")


@pytest.mark.parametrize(
    "data",
    [
        TOML.encode(),
        JSON.encode(),
        TOML.replace("\n", "\r\n").encode("utf-8-sig"),
        TOML.encode("utf-16"),
        TOML.replace("are fused", "é").encode("cp1252"),
        TOML.replace('"tp"', "\u201ctp\u201d").replace(" = ", "\u00a0= ").encode(),
        TOML.replace("[mesh]", "[Mesh]")
        .replace("dp = 2", 'dp = "2"')
        .replace("tp = 2", "tp = 2.0")
        .encode(),
        TOML.replace('"none"', '""').replace("[{", "{").replace("}]", "}").encode(),
        ("// mine\n" + JSON.replace("]]}", "],], /* last */}")).encode("utf-16-le"),
    ],
)
def test_sharding_files_as_people_save_them(tmp_path, data):
    (tmp_path / "file").write_bytes(data)
    assert repr(read_sharding(str(tmp_path / "file"))) == repr(EXPECTED)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected 'mesh' and 'rules', found nothing"),
        (TOML.replace("[rules]", "[rule]"), "found 'mesh', 'rule'"),
        (TOML.replace('"*w"', "*w"), "line 8.*need quotes"),
        (TOML.replace('"*w"', "head.weight"), 'in quotes: "head.weight"'),
        (TOML.replace("tp = 2", "tp = 2.5"), "sizes of 1 or more"),
        (TOML.replace('"dp"]', '"DP"]'), "names axis 'DP'"),
        (JSON.replace('"*w"', '"*fused"'), "given twice"),
        (JSON[:-1], "invalid JSON.*line 2"),
    ],
)
def test_bad_sharding_files_name_the_cause(tmp_path, text, message):
    (tmp_path / "file").write_text(text)
    with pytest.raises(zshard.ShardingError, match=message):
        read_sharding(str(tmp_path / "file"))


@pytest.mark.parametrize(
    "text", [JSON, JSON.replace("\n", ""), JSON.replace('"tp"', "\u201ctp\u201d"), TOML]
)
def test_a_sharding_given_inline(text):
    assert repr(read_sharding(text)) == repr(EXPECTED)
    assert repr(read_sharding(text + " " * 5000)) == repr(EXPECTED)  # too long for a file's name


def test_a_file_wins_over_the_sharding_that_its_name_spells(run):
    name = '{"mesh": {"x": 2}, "rules": {"*": ["x"]}}'
    assert run(f"plan a --sharding '{name}' --json")["rules"]["model/w"] == "*"
    Path(name).write_text(TOML)
    assert run(f"plan a --sharding '{name}' --json")["rules"]["model/w"] == "*w"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{mesh: {tp: 4}}", "names no file: invalid JSON"),
        ("tp=4", "No such file"),
        ("lr=3/tp.toml", "No such file"),
    ],
)
def test_what_is_neither_a_file_nor_a_sharding_gets_an_example(run, text, message):
    [error] = run(f'plan a --sharding "{text}" --json', 2)["errors"]
    assert error["type"] == "ShardingError" and message in error["message"]
    run(f"plan a {error['notes'][0].partition(' as in ')[2]}")


def test_diff_folds_its_table_and_never_its_json(command):
    zshard.save_sharded("a", {f"h.{n}": np.ones(2) for n in range(9)})
    zshard.save_sharded("b", {f"h.{n}": np.full(2, np.nan) for n in range(9)})
    assert "h.{0…8}" in command("diff a b", 1)
    assert command("diff a b --all", 1).count("second\n") == 9
    found = command("diff a b --json", 1)["differences"]
    assert [each["nonfinite"] for each in found.values()] == ["second"] * 9


def test_the_version_names_the_executor(executor, capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    named = {"kernel": "compiled kernel, ", "numpy": "NumPy executor)"}[executor]
    assert capsys.readouterr().out.startswith(f"zshard {zshard.__version__} ({named}")
