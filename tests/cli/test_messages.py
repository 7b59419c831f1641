"""What a command says when something is wrong: as JSON, and with advice that can be followed."""

import ast
import json
import logging
import os
import re
import shlex
import signal
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pytest

import zshard
from tests.support import flip_bit
from zshard.cli import running
from zshard.cli.advice import PHRASES, for_command
from zshard.cli.arguments import parser
from zshard.cli.main import main
from zshard.errors import UnknownNameError, warn

NEEDED = {"plan": "--sharding s", "average": "-o b"}
NEEDED |= dict.fromkeys(["diff", "reshard", "export", "cp", "salvage"], "b")
FLAGS = {
    name: parser("").parse_args([name, "a", *NEEDED.get(name, "").split()]).flags
    for name in running._COMMANDS
}


@pytest.fixture(scope="module")
def messages():
    """The text of every message in the package, with 'x' for each value that goes into it."""

    def texts(node):
        if isinstance(node, ast.JoinedStr):
            yield "".join(p.value if isinstance(p, ast.Constant) else "'x'" for p in node.values)
        elif isinstance(node, ast.Constant):
            yield str(node.value)
        elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            for child in ast.iter_child_nodes(node):
                yield from texts(child)

    package = Path(zshard.__file__).parent
    layers = ["browse", "engine", "formats", "geometry", "jobs", "runs", "spec", "storage", "tree"]
    files = [file for layer in layers for file in (package / layer).rglob("*.py")]
    return [text for file in files for text in texts(ast.parse(file.read_text())) if " " in text]


def test_no_message_names_a_flag_that_its_command_lacks(messages):
    with_keywords = [message for message in messages if "=" in message]
    assert len(with_keywords) > 50
    for name, flags in FLAGS.items():
        for message in with_keywords:
            before, after = (
                set(re.findall(r"--[a-z-]+", text))
                for text in (message, for_command(message, flags))
            )
            assert after - before <= set(flags), (name, message)


def test_every_reworded_phrase_is_still_in_a_message(messages):
    assert [phrase for phrase in PHRASES if not any(phrase in m for m in messages)] == []


@pytest.mark.parametrize(
    ("name", "message", "expected"),
    [
        ("export", "no F6; leave it out with select=", "no F6; leave it out with --exclude"),
        ("inspect", "a pickle; or leave it out with select=", "a pickle"),
        ("reshard", "9 files; layout='packed' takes few", "9 files; --layout 'packed' takes few"),
        ("salvage", "9 files; layout='packed' takes few", "9 files"),
        ("cp", "'a. b' was edited. To export it, put its path in files=", "'a. b' was edited"),
        ("prune", "keep_every= needs keep_last=, or", "--keep-every needs --keep-last, or"),
        (
            "ls",
            "pass storage_options={'skip_signature': True}",
            "pass --storage-option 'skip_signature=true'",
        ),
        ("ls", "save again, with save_distributed=True", "save again, with save_distributed=True"),
    ],
)
def test_advice(name, message, expected):
    assert for_command(message, FLAGS[name]) == expected


def test_advice_is_safe_to_paste():
    name = "it's $(true) \\ a=b"
    advice = for_command(f"pass select={name!r} and rename={{{name!r}: ''}}", FLAGS["export"])
    assert '"' not in advice
    assert shlex.split(advice) == ["pass", "--select", name, "and", "--rename", f"{name}="]


@pytest.mark.parametrize(
    "name", ["a select= b", "it's; dtype= overwrite=True", "'a' \"b\" files=. open it again"]
)
def test_a_users_own_text_is_never_reworded(command, name):
    zshard.save_sharded("a", {"w": np.ones(2)})
    quoted, path = shlex.quote(name), str(Path(name).resolve())
    assert repr(path) in command(f"inspect {quoted}", 2)
    assert repr(name) in command(f"plan a --sharding {shlex.quote(json.dumps({name: 1}))}", 2)
    zshard.save_sharded(name, {name: np.ones(2)})
    assert f"{path!r} already holds" in command(f"cp a {quoted}", 2)
    next(Path(name).glob("*/c.0")).unlink()
    assert f"cannot read {name!r}" in command(f"cp {quoted} b", 3)


def test_each_command_has_its_own_advice(command):
    zshard.save_sharded("run/1", {"w": np.ones(2), "b": np.ones(2)})
    assert "'zshard reshard'" in (said := command("rm run/1/w", 2)) and "select" not in said
    assert "'zshard ls' lists them" in command("export run hf", 2)
    assert command("inspect run/1/w", 2).endswith("Give the checkpoint's own folder\n")
    flip_bit(Path("run/1/w/c.0"), 0)
    lines = {
        "cp run/1 b": 3,
        "cp run b": 3,
        "export run/1 hf": 3,
        "verify run": 1,
        "verify run/1": 1,
    }
    for line, code in lines.items():
        assert "'zshard salvage'" in (said := command(line, code)) and "select" not in said
    assert "select" not in command("salvage run/1 sound --json", 1)["lost"]["w"]


def test_errors_as_json(command, capsys):
    assert main(["inspect", "nowhere", "--json"]) == 2
    out, err = capsys.readouterr()
    message = f"there is no checkpoint at {str(Path('nowhere').resolve())!r}"
    error = {"type": "CheckpointNotFoundError", "message": message, "notes": []}
    assert (json.loads(out), err) == ({"errors": [error]}, f"zshard: error: {message}\n")
    zshard.save_sharded("a", {"w": np.ones(2)})
    assert command("reshard a a --json", 2)["errors"][0]["message"].endswith("pass --overwrite")
    assert command("rm nowhere a --json", 2) == {
        "deleted": [str(Path("a").resolve())],
        "errors": [error],
    }


@pytest.mark.parametrize(
    "line",
    [
        "--json",
        "nothing --json",
        "plan a --json",
        "ls a --json --\x1b[2J",
        "prune a --keep-last x --json",
    ],
)
def test_usage_errors(command, line):
    [error] = command(line, 2)["errors"]
    assert error["type"] == "UsageError"
    said = command(line.replace("--json", ""), 2)
    assert said.startswith("usage: zshard") and f"zshard: error: {error['message'][:20]}" in said


def test_a_report_that_cannot_be_written_is_a_failure(command, capsys):
    zshard.save_sharded("a", {"w": np.ones(2)})
    with open(os.devnull) as read_only, redirect_stdout(read_only):
        assert main(["diff", "a", "a", "--json"]) == 3
    assert "not writable" in capsys.readouterr().err


def raising(error):
    error.add_note("choose with select=")
    raise error


@pytest.mark.parametrize(
    ("fault", "code", "expected"),
    [
        (
            lambda: signal.raise_signal(signal.SIGTERM),
            130,
            ["KeyboardInterrupt", "interrupted", []],
        ),
        (
            lambda: raising(UnknownNameError("no w")),
            2,
            ["MismatchError", "no w", ["choose with --select"]],
        ),
        (
            lambda: raising(RuntimeError("bad dtype=")),
            3,
            ["RuntimeError", "bad dtype=", ["choose with --select"]],
        ),
    ],
)
def test_whatever_stops_a_command_is_json(command, monkeypatch, fault, code, expected):
    monkeypatch.setattr(zshard, "reshard", lambda *_, **__: fault())
    [error] = command("reshard a b --json", code)["errors"]
    assert error == dict(zip(["type", "message", "notes"], expected, strict=True))


def test_what_jobs_log_and_warn_of_is_shown_once(command, monkeypatch, capsys, caplog):
    zshard.save_sharded("a", {"w": np.ones(2)})
    log = logging.getLogger("zshard")

    def reshard(path, *_, **__):
        for _ in range(2):
            log.info("resuming %r", "\x1b")
            log.warning("waiting for workers")
            warn("mind dtype=")
        return zshard.open(path)

    monkeypatch.setattr(zshard, "reshard", reshard)
    assert main(["reshard", "a", "b", "--json"]) == 0
    out, err = capsys.readouterr()
    assert list(json.loads(out)["tensors"]) == ["w"]
    assert err.splitlines() == [
        r"zshard: note: resuming '\x1b'",
        "zshard: warning: waiting for workers",
        "zshard: warning: mind --dtype",
    ]
    assert (caplog.records, log.handlers, log.level, log.propagate) == ([], [], 0, True)
