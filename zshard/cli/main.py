"""Running a command: its cluster, its output and its exit code."""

from __future__ import annotations

import json
import os
import re
import signal
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import zshard
from zshard.browse.display import printable
from zshard.cli import commands, inspecting, listing, managing, usage
from zshard.cli.arguments import parser
from zshard.cli.outcome import Outcome, jsonable
from zshard.engine.executor.compiled import executor_name

if TYPE_CHECKING:
    from distributed import Client

FOUND, BAD_REQUEST, FAILED, INTERRUPTED = 1, 2, 3, 130
_COMMANDS: dict[str, Callable[[Namespace], Outcome]] = {
    "inspect": inspecting.inspect,
    "verify": inspecting.verify,
    "diff": commands.diff,
    "plan": commands.plan,
    "reshard": commands.reshard,
    "export": commands.export,
    "salvage": commands.salvage,
    "ls": listing.ls,
    "du": usage.du,
    "cp": managing.cp,
    "rm": managing.rm,
    "prune": managing.prune,
}
# Messages name Python's keywords, which here are flags.
_FLAGS = {
    "overwrite=True": "--overwrite",
    "select=": "--select ",
    "exclude=": "--exclude ",
    "rename=": "--rename",
    "dtype=": "--dtype",
    "files=": "--file",
    "max_shard_size=": "--max-shard-size",
    "keep_last=": "--keep-last",
    "keep_every=": "--keep-every",
    "keep_best=": "--keep-best",
    "metric=": "--metric",
    "layout='packed'": "--layout packed",
}
_KEYWORD = re.compile(rf"(?<![^ ])({'|'.join(_FLAGS)})")
_RENAMING = re.compile(r"rename=\{'([^']*)': '([^']*)'\}")


@contextmanager
def _connected(address: str | None) -> Iterator[Client | None]:
    if address is None:
        yield None
        return
    from distributed import Client

    try:
        client = Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise zshard.StorageError(
            f"cannot reach a Dask scheduler at {address!r}: {error}"
        ) from None
    with client:
        if not client.nthreads():
            _say("note", "the cluster has no workers yet; waiting for one")
        yield client


def _say(kind: str, message: object) -> None:
    text = _RENAMING.sub(r"--rename '\1=\2'", str(message))
    text = _KEYWORD.sub(lambda match: _FLAGS[match[1]], text).rstrip()
    print(f"zshard: {kind}:", "\n".join(map(printable, text.split("\n"))), file=sys.stderr)


def _run(args: Namespace) -> int:
    for name in ("storage_options", "dst_storage_options", "rename"):
        if pairs := getattr(args, name, None):
            if len(dict(pairs)) < len(set(pairs)):
                raise zshard.UnsupportedValueError("one prefix or option is given two values")
            setattr(args, name, dict(pairs))
    args.progress = sys.stderr.isatty() and not args.no_progress
    with _connected(args.scheduler) as args.client:
        outcome = _COMMANDS[args.command](args)
    text = json.dumps(jsonable(outcome.json), indent=2) if args.json else outcome.view.text()
    try:
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "replace").decode(encoding), flush=True)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return max([0 if outcome.clean else FOUND, *map(_report, outcome.errors)])


def _report(error: zshard.ZshardError) -> int:
    """Say what went wrong, and return the exit code for it."""
    _say("error", error)
    for note in getattr(error, "__notes__", ()):
        _say("note", note)
    failed = isinstance(error, zshard.StorageError | zshard.CorruptCheckpointError)
    return FAILED if failed else BAD_REQUEST


def main(arguments: Sequence[str] | None = None) -> int:
    args = parser(f"zshard {zshard.__version__} ({executor_name()})").parse_args(arguments)
    # A batch system ends a job with SIGTERM, and the job should clean up as it does on Ctrl-C.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", zshard.ZshardWarning)
            warnings.showwarning = lambda message, *_, **__: _say("warning", message)
            return _run(args)
    except KeyboardInterrupt:
        _say("error", "interrupted")
        return INTERRUPTED
    except zshard.ZshardError as error:
        return _report(error)
    except Exception as error:
        # A lost cluster, say. Python would exit with 1, which here means "they differ".
        _say("error", f"{type(error).__name__}: {error}")
        return FAILED
    finally:
        signal.signal(signal.SIGTERM, previous)
