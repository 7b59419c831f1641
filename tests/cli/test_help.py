"""`--help` is quick, and its examples work."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import zshard
from zshard.cli.examples import EXAMPLES
from zshard.cli.main import main
from zshard.cli.running import _COMMANDS


def help_of(words, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(words)
    return capsys.readouterr().out


@pytest.mark.parametrize(
    "line",
    [["-m", "zshard", "--help"], [Path(sys.executable).with_name("zshard"), "average", "--help"]],
    ids=["module", "script"],
)
def test_help_imports_nothing_slow(line):
    listed = "import sys; print(*sys.modules)"
    at_start = subprocess.check_output([sys.executable, "-c", listed], text=True).split()
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *line], capture_output=True, text=True, check=True
    )
    imported = set(re.findall(r"(?m)^import time: +\d+ \| +\d+ \| +(\S+)$", done.stderr))
    ours = {name for name in imported if name.startswith("zshard")}
    assert "examples:" in done.stdout and "zshard.cli.arguments" in ours and len(ours) < 15
    libraries = {name.partition(".")[0] for name in imported - set(at_start)}
    # Python's own modules try a few imports that only other Pythons have.
    assert libraries - sys.stdlib_module_names - {"org", "sitecustomize", "usercustomize"} == {
        "zshard"
    }


def test_every_command_is_listed(capsys):
    assert set(re.findall(r"(?m)^    (\w+) ", help_of(["--help"], capsys))) == set(_COMMANDS)


@pytest.mark.parametrize("name", EXAMPLES)
def test_the_examples(name, command, capsys):
    run = zshard.CheckpointManager("run")
    for step in (100, 200, 300):
        model = {part: np.full(8, step, "f4") for part in ("fc.weight", "fc.bias", "norm.weight")}
        run.save(step, {"model": model, "optim": {"moment": np.ones(8)}}, metrics={"loss": step})
    Path("tp2.toml").write_text('[mesh]\ntp = 2\n[rules]\n"*" = ["tp"]')
    Path("config.json").write_text("{}")
    text = help_of([name, "--help"][name == "zshard" :], capsys)
    lines = re.findall(r"(?m)^  zshard (.*)", text.partition("\nexamples:\n")[2])
    assert lines
    for line in lines:
        if line.endswith("--help"):
            assert "examples:" in help_of(shlex.split(line), capsys)
        else:
            assert name in ("zshard", line.split()[0])
            assert "zshard: " not in str(command(line, code=int(name == "diff")))


def test_verify_says_where_to_look_for_nans(command, capsys):
    zshard.save_sharded("run/1", {"w": np.array([np.nan])})
    assert "No damage found" in command("verify run")
    assert "'zshard stats'" in help_of(["verify", "--help"], capsys)
    assert command("stats run --json", 1)["first_nonfinite"] == {"step": 1, "name": "w"}
