"""Arguments, output and exit codes."""

from __future__ import annotations

import json
import os
import re
import signal
import sys
import warnings
from argparse import ArgumentParser, ArgumentTypeError, Namespace, RawDescriptionHelpFormatter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import zshard
from zshard.browse.display import printable
from zshard.cli import commands

FOUND, BAD_REQUEST, FAILED, INTERRUPTED = 1, 2, 3, 130
_EXIT_CODES = """exit codes:
  0    done, and nothing is wrong
  1    verify found damage, or diff found a difference
  2    the arguments, a path or the sharding file is wrong
  3    the storage, the stored data or the cluster failed
  130  interrupted"""
# Messages name Python's keywords, which here are flags.
_FLAGS = {
    "overwrite=True": "--overwrite",
    "select=": "--select ",
    "rename=": "--rename",
    "dtype=": "--dtype",
    "files=": "--file",
    "max_shard_size=": "--max-shard-size",
    "layout='packed'": "--layout packed",
}
_KEYWORD = re.compile(rf"(?<![^ ])({'|'.join(_FLAGS)})")


def _pair(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals:
        raise ArgumentTypeError("expected two parts joined by '='")
    return key, value


def _address(text: str) -> str:
    # A Client that is given a malformed address blocks for a minute as it is cleaned up.
    if not re.fullmatch(r"((tcp|tls|ws|wss|ucx)://)?[^/\s]+:\d{1,5}", text):
        raise ArgumentTypeError("expected a host and a port, as in tcp://10.0.0.5:8786")
    return text


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="zshard",
        description="Look into, check and convert model checkpoints.",
        epilog=_EXIT_CODES,
        formatter_class=RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"zshard {zshard.__version__}")
    verbs = parser.add_subparsers(required=True, metavar="COMMAND")

    def verb(
        run: Callable[..., Any],
        about: str,
        *,
        second: str = "",
        names: bool = False,
        job: bool = False,
    ) -> Any:
        sub = verbs.add_parser(run.__name__, help=about, description=about, allow_abbrev=False)
        sub.set_defaults(run=run, scheduler=None, no_progress=False)
        add = sub.add_argument
        pairs: dict[str, Any] = {"action": "append", "type": _pair}
        add("path", help="a checkpoint: zshard, safetensors, DCP, torch.save or Zarr")
        add("--json", action="store_true", help="print the report as JSON")
        add(
            "--storage-option",
            dest="storage_options",
            metavar="KEY=VALUE",
            help="for an object store",
            **pairs,
        )
        if second:
            add(
                second,
                help="where to write" if second == "dst" else "the checkpoint to compare with",
            )
            add(
                "--dst-storage-option",
                dest="dst_storage_options",
                metavar="KEY=VALUE",
                help="for the second path",
                **pairs,
            )
        if names:
            add(
                "--select",
                action="append",
                metavar="PATTERN",
                help="only these names; may be repeated",
            )
            add(
                "--rename",
                metavar="OLD=NEW",
                help="replace a prefix of names; may be repeated",
                **pairs,
            )
        if job:
            add(
                "--scheduler",
                type=_address,
                metavar="ADDRESS",
                help="run on this Dask cluster, not on threads",
            )
            add("--no-progress", action="store_true", help="show no bar, even on a terminal")
        if second == "dst":
            add("--dtype", help="cast floating-point tensors, for example to bfloat16")
            add("--overwrite", action="store_true", help="atomically replace an earlier output")
        return add

    add = verb(commands.inspect, "list a checkpoint's tensors and values")
    add("--all", action="store_true", help="one row for each tensor, without folding layers")
    verb(commands.verify, "check every byte against its checksum", job=True)
    verb(commands.diff, "compare two checkpoints", second="other", names=True, job=True)
    add = verb(commands.plan, "show what a load onto a sharding would read", names=True)
    add("--sharding", metavar="FILE", required=True, help="a TOML or JSON file with mesh and rules")
    add("--rank", type=int, help="plan for one rank, not for all")
    add = verb(
        commands.reshard, "copy to a new zshard checkpoint", second="dst", names=True, job=True
    )
    add("--sharding", metavar="FILE", help="a TOML or JSON file with mesh and rules")
    add("--compression", choices=["lz4", "zstd"])
    add("--layout", choices=["plain", "packed"], default="plain")
    add = verb(commands.export, "write a safetensors folder", second="dst", names=True, job=True)
    add(
        "--file",
        dest="files",
        action="append",
        default=[],
        metavar="FILE",
        help="copy this in; may be repeated",
    )
    add(
        "--max-shard-size",
        default="5GB",
        metavar="SIZE",
        help="the most in one file (default: 5GB)",
    )
    return parser


@contextmanager
def _connected(address: str | None) -> Iterator[Any]:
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
    text = _KEYWORD.sub(lambda match: _FLAGS[match[1]], str(message))
    print(f"zshard: {kind}:", "\n".join(map(printable, text.split("\n"))), file=sys.stderr)


def _run(args: Namespace) -> int:
    for name in ("storage_options", "dst_storage_options", "rename"):
        if pairs := getattr(args, name, None):
            if len(dict(pairs)) < len(set(pairs)):
                raise zshard.UnsupportedValueError("one prefix or option is given two values")
            setattr(args, name, dict(pairs))
    args.progress = sys.stderr.isatty() and not args.no_progress
    with _connected(args.scheduler) as args.client:
        outcome = args.run(args)
    text = (
        json.dumps(commands.jsonable(outcome.json), indent=2) if args.json else outcome.view.text()
    )
    try:
        encoding = sys.stdout.encoding or "utf-8"
        print(text.encode(encoding, "replace").decode(encoding), flush=True)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0 if outcome.clean else FOUND


def main(arguments: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(arguments)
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
        _say("error", error)
        return (
            FAILED
            if isinstance(error, zshard.StorageError | zshard.CorruptCheckpointError)
            else BAD_REQUEST
        )
    except Exception as error:
        # A lost cluster, say. Python would exit with 1, which here means "they differ".
        _say("error", f"{type(error).__name__}: {error}")
        return FAILED
    finally:
        signal.signal(signal.SIGTERM, previous)
