"""The commands' arguments and flags. It imports nothing of zshard's, so `--help` need not."""

import re
from argparse import ArgumentParser, ArgumentTypeError, RawDescriptionHelpFormatter
from collections.abc import Callable
from typing import TypeAlias

Add: TypeAlias = Callable[..., object]

_EXIT_CODES = """exit codes:
  0    done, and nothing is wrong
  1    verify found damage, diff found a difference, or salvage left something out
  2    the arguments, a path or the sharding file is wrong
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
_SHARDING_FILE = "a TOML or JSON file with mesh and rules"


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


def _names(add: Add) -> None:
    add("--select", action="append", metavar="PATTERN", help="only these names; may be repeated")
    add("--exclude", action="append", metavar="PATTERN", help="not these names; may be repeated")
    _pairs(add, "--rename", "rename", "OLD=NEW", "replace a prefix of names; may be repeated")


def _job(add: Add) -> None:
    add("--scheduler", type=_address, metavar="ADDRESS", help="run on this Dask cluster")
    add("--no-progress", action="store_true", help="show no bar, even on a terminal")


def _second_path(add: Add, name: str, about: str) -> None:
    add(name, help=about)
    _pairs(add, "--dst-storage-option", "dst_storage_options", "KEY=VALUE", "for the second path")
    _job(add)


def _output(add: Add, overwrite: str) -> None:
    _second_path(add, "dst", "where to write")
    add("--overwrite", action="store_true", help=f"atomically replace {overwrite}")


def _conversion(add: Add, overwrite: str) -> None:
    _output(add, overwrite)
    _names(add)
    add("--dtype", action="append", metavar="[PATTERN=]DTYPE", help=_DTYPE)


def _retention(add: Add) -> None:
    add("--keep-last", type=int, metavar="N", help="keep the newest N steps")
    add("--keep-every", type=int, metavar="N", help="keep the steps that are multiples of N")
    add("--keep-best", type=int, metavar="N", help="keep the N steps with the best --metric")
    add("--metric", metavar="NAME", help="a name in the metrics that the steps were saved with")
    add("--mode", choices=["min", "max"], help="which is best (default: min)")
    add("--dry-run", action="store_true", help="list what would be deleted, and delete nothing")


def parser(version: str) -> ArgumentParser:
    top = ArgumentParser(
        prog="zshard",
        description="Look into, check, convert and manage model checkpoints.",
        epilog=_EXIT_CODES,
        formatter_class=RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    top.add_argument("--version", action="version", version=version)
    verbs = top.add_subparsers(required=True, metavar="COMMAND")

    def verb(name: str, about: str, path: str = _ANY_FORMAT, nargs: str | None = None) -> Add:
        sub = verbs.add_parser(name, help=about, description=about, allow_abbrev=False)
        sub.set_defaults(command=name, scheduler=None, no_progress=False)
        add = sub.add_argument
        add("path", nargs=nargs, help=path)
        add("--json", action="store_true", help="print the report as JSON")
        _pairs(add, "--storage-option", "storage_options", "KEY=VALUE", "for an object store")
        return add

    add = verb("inspect", "list a checkpoint's tensors, values and files", _OR_RUN)
    add("--all", action="store_true", help="one row for each tensor, without folding layers")

    _job(verb("verify", "check every byte against its checksum", _OR_RUN))

    add = verb("diff", "compare two checkpoints")
    _second_path(add, "other", "the checkpoint to compare with")
    _names(add)

    add = verb("plan", "show what a load onto a sharding would read")
    add("--sharding", metavar="FILE", required=True, help=_SHARDING_FILE)
    add("--rank", type=int, help="plan for one rank, not for all")
    _names(add)

    add = verb("reshard", "copy to a new zshard checkpoint")
    add("--sharding", metavar="FILE", help=_SHARDING_FILE)
    add("--compression", choices=["lz4", "zstd"])
    add("--layout", choices=["plain", "packed"], default="plain")
    _conversion(add, "an earlier checkpoint")

    add = verb("export", "write a safetensors folder, with its config and tokenizer")
    add("--file", action="append", default=[], metavar="PATH", help=_FILE)
    add("--max-shard-size", default="5GB", metavar="SIZE", help="of one file (default: 5GB)")
    _conversion(add, "an earlier export, and keep files that were added or edited since")

    verb("ls", "list a run's steps", "a run's folder, a folder of checkpoints, or one checkpoint")
    verb("du", "show stored bytes, with shared files counted once", "runs or checkpoints", "+")

    add = verb("cp", "copy byte for byte, verified", "a zshard checkpoint, or a run's folder")
    _output(add, "an earlier checkpoint")

    verb("rm", "delete checkpoints, and no one else's files", "zshard checkpoints", "+")
    _retention(verb("prune", "delete the steps that no rule keeps", "a run's folder"))

    add = verb("salvage", "copy all that is sound in a damaged checkpoint, and list the rest")
    _output(add, "an earlier checkpoint")
    return top
