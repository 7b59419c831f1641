"""The commands' arguments and flags."""

import re
import textwrap
from argparse import (
    Action,
    ArgumentParser,
    ArgumentTypeError,
    Namespace,
    RawDescriptionHelpFormatter,
)
from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

from zshard.cli.examples import EXAMPLES

Add: TypeAlias = Callable[..., object]

_EXIT_CODES = """exit codes:
  0    done, and nothing is wrong
  1    verify found damage, stats a NaN or an infinity, or diff a difference;
       or salvage left something out
  2    the arguments, a path or the sharding is wrong
  3    the storage, the stored data or the cluster failed
  130  interrupted"""
_DTYPE = (
    "cast floating-point weights, for example to bfloat16; may be repeated, and then the first "
    "pattern that matches wins, PATTERN=none keeps the stored type, and a bare DTYPE takes the rest"
)
_FILE = (
    "also copy in this file, this folder's contents or what this quoted glob matches, in place of "
    "the source's files of those names; may be repeated"
)
_ANY_FORMAT = "a checkpoint: zshard, safetensors, DCP, torch.save or Zarr"
_OR_RUN = f"{_ANY_FORMAT}; or a run's folder"
_SHARDING = "mesh and rules: a TOML or JSON file, or the JSON itself"
_DST = "where to write"
_LAYOUT = "a file for each chunk, or a few large files (default: plain)"
_UNFOLD = "one row for each tensor, without folding layers"
_MORE = {
    "verify": "A NaN that was saved is not damage: 'zshard stats' finds those.",
    "average": "Floats are averaged and keep their dtype; all else comes from the last checkpoint.",
}


class UsageError(Exception):
    """The command line cannot be parsed."""

    def __init__(self, message: str, parser: ArgumentParser) -> None:
        super().__init__(message)
        self.usage = parser.format_usage()


class _Parser(ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=RawDescriptionHelpFormatter, allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UsageError(message, self)


class _Output(Action):
    """Also notes its place, since `-o run/*` takes a source for the destination."""

    def __call__(
        self,
        parser: ArgumentParser,
        args: Namespace,
        value: object,
        option_string: str | None = None,
    ) -> None:
        args.dst, args.dst_came_first = value, args.path is None


def _examples(name: str) -> str:
    return f"examples:{textwrap.indent(textwrap.dedent(EXAMPLES[name]), '  ')}"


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


def _pairs(add: Add, flag: str, dest: str, metavar: str, about: str) -> None:
    add(flag, dest=dest, action="append", type=_pair, metavar=metavar, help=about)


def _selection(add: Add) -> None:
    add("--select", action="append", metavar="PATTERN", help="only these names; may be repeated")
    add("--exclude", action="append", metavar="PATTERN", help="not these names; may be repeated")


def _names(add: Add) -> None:
    _selection(add)
    _pairs(add, "--rename", "rename", "OLD=NEW", "replace a prefix of names; may be repeated")


def _job(add: Add) -> None:
    add("--scheduler", type=_address, metavar="ADDRESS", help="run on this Dask cluster")
    add("--no-progress", action="store_true", help="show no bar, even on a terminal")


def _second_store(add: Add, about: str) -> None:
    _pairs(add, "--dst-storage-option", "dst_storage_options", "KEY=VALUE", about)
    _job(add)


def _writing(add: Add, overwrite: str = "an earlier checkpoint") -> None:
    _second_store(add, "for the destination")
    add("--overwrite", action="store_true", help=f"atomically replace {overwrite}")


def _conversion(add: Add) -> None:
    _names(add)
    add("--dtype", action="append", metavar="[PATTERN=]DTYPE", help=_DTYPE)


def _resharding(add: Add) -> None:
    add("--sharding", help=_SHARDING)
    add("--compression", choices=["lz4", "zstd"], help="compress the chunks (default: none)")
    add("--layout", choices=["plain", "packed"], default="plain", help=_LAYOUT)
    _writing(add)
    _conversion(add)


def _retention(add: Add) -> None:
    add("--keep-last", type=int, metavar="N", help="keep the newest N steps")
    add("--keep-every", type=int, metavar="N", help="keep the steps that are multiples of N")
    add("--keep-best", type=int, metavar="N", help="keep the N steps with the best --metric")
    add("--metric", metavar="NAME", help="a name in the metrics that the steps were saved with")
    add("--mode", choices=["min", "max"], help="which is best (default: min)")
    add("--dry-run", action="store_true", help="list what would be deleted, and delete nothing")


def parser(version: str) -> ArgumentParser:
    top = _Parser(
        prog="zshard",
        description="Look into, check, convert and manage model checkpoints.",
        epilog=f"{_examples('zshard')}\n{_EXIT_CODES}",
    )
    top.add_argument("--version", action="version", version=version)
    verbs = top.add_subparsers(required=True, metavar="COMMAND")

    def verb(name: str, about: str, path: str = _ANY_FORMAT, nargs: str | None = None) -> Add:
        description = f"{about[0].upper()}{about[1:]}.\n{_MORE.get(name, '')}"
        sub = verbs.add_parser(name, help=about, description=description, epilog=_examples(name))
        flags: list[str] = []
        sub.set_defaults(command=name, flags=flags, scheduler=None, no_progress=False)

        def add(*names: str, **options: Any) -> None:
            flags.extend(sub.add_argument(*names, **options).option_strings)

        add("path", nargs=nargs, help=path)
        add("--json", action="store_true", help="print the report, and any errors, as JSON")
        _pairs(add, "--storage-option", "storage_options", "KEY=VALUE", "for an object store")
        return add

    add = verb("inspect", "list a checkpoint's tensors, values and files", _OR_RUN)
    add("--all", action="store_true", help=_UNFOLD)

    _job(verb("verify", "check every byte against its checksum", _OR_RUN))

    add = verb("stats", "measure each tensor, and find NaNs and growing norms", _OR_RUN)
    add("--all", action="store_true", help=_UNFOLD)
    _selection(add)
    _job(add)

    add = verb("diff", "compare two checkpoints")
    add("other", help="the checkpoint to compare with")
    add("--all", action="store_true", help=_UNFOLD)
    _second_store(add, "for the second path")
    _names(add)

    add = verb("plan", "show what a load onto a sharding would read")
    add("--sharding", required=True, help=_SHARDING)
    add("--rank", type=int, help="plan for one rank, not for all")
    _names(add)

    add = verb("reshard", "copy to a new zshard checkpoint")
    add("dst", help=_DST)
    _resharding(add)

    add = verb("average", "write the mean of several checkpoints", "checkpoints of any format", "+")
    add("--output", "-o", dest="dst", action=_Output, required=True, help=_DST)
    add("--weights", nargs="+", type=float, metavar="W", help="one for each path (default: equal)")
    _resharding(add)

    add = verb("export", "write a safetensors folder, with its config and tokenizer")
    add("dst", help=_DST)
    add("--file", action="append", default=[], metavar="PATH", help=_FILE)
    add("--max-shard-size", default="5GB", metavar="SIZE", help="of one file (default: 5GB)")
    _writing(add, "an earlier export, and keep files that were added or edited since")
    _conversion(add)

    verb("ls", "list a run's steps", "a run's folder, a folder of checkpoints, or one checkpoint")
    verb("du", "show stored bytes, with shared files counted once", "runs or checkpoints", "+")

    add = verb("cp", "copy byte for byte, verified", "a zshard checkpoint, or a run's folder")
    add("dst", help=_DST)
    _writing(add)

    verb("rm", "delete checkpoints, and no one else's files", "zshard checkpoints", "+")
    _retention(verb("prune", "delete the steps that no rule keeps", "a run's folder"))

    add = verb("salvage", "copy all that is sound in a damaged checkpoint, and list the rest")
    add("dst", help=_DST)
    _writing(add)
    return top
