"""What each command does. It returns a view, the same for `--json`, and whether all is well."""

from __future__ import annotations

import dataclasses
import math
from argparse import Namespace
from typing import Any, NamedTuple

import zshard
from zshard.browse.display import Display, summary
from zshard.cli.sharding_file import read_sharding


class Outcome(NamedTuple):
    view: Display
    json: object
    clean: bool = True


def jsonable(value: object) -> object:
    """Strict JSON. What it cannot hold, such as infinity or bytes, becomes text."""
    if isinstance(value, dict):
        return {str(key): jsonable(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return list(map(jsonable, value))
    if isinstance(value, float) and math.isfinite(value):
        return value
    if value is None or isinstance(value, str) or (isinstance(value, int) and abs(value) < 2**1023):
        return value
    return summary(value)


def _open(args: Namespace) -> zshard.Checkpoint:
    return zshard.open(args.path, storage_options=args.storage_options)


def _given(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names}


def _job(args: Namespace) -> dict[str, Any]:
    stores = "storage_options", "dst_storage_options"
    return _given(args, "select", "rename", "client", "progress", *stores)


def _dtype(args: Namespace) -> str | dict[str, str | None] | None:
    """The `dtype=` for the `--dtype` flags. Of those with no pattern, the last counts."""
    flags: list[str] = args.dtype or []
    for_the_rest = [flag for flag in flags if "=" not in flag][-1:]
    pairs = [tuple(flag.rsplit("=", 1)) for flag in flags if "=" in flag]
    if not pairs:
        return next(iter(for_the_rest), None)
    pairs += [("*", dtype) for dtype in for_the_rest]
    rules = {pattern: None if dtype.lower() == "none" else dtype for pattern, dtype in pairs}
    if len(rules) < len(set(pairs)):
        raise zshard.UnsupportedValueError("dtype= gives one pattern two types")
    return rules


def _described(checkpoint: zshard.Checkpoint, folded: bool = True) -> Outcome:
    tensors = {
        name: {
            "shape": w.shape,
            "dtype": w._array.dtype.name,
            "chunks": w.chunks,
            "bytes": w.nbytes,
        }
        for name, w in checkpoint.items()
    }
    report = {
        "path": checkpoint.path,
        "format": checkpoint._contents.format,
        "world_size": checkpoint.world_size,
        "bytes": checkpoint.nbytes,
        "attrs": checkpoint._contents.attrs,
        "tensors": tensors,
        "values": checkpoint._values(),
        "files": list(checkpoint.files),
    }
    return Outcome(checkpoint._display(folded), report)


def inspect(args: Namespace) -> Outcome:
    return _described(_open(args), folded=not args.all)


def verify(args: Namespace) -> Outcome:
    try:
        report = _open(args).verify(client=args.client, progress=args.progress)
    except zshard.CorruptCheckpointError as error:
        report = zshard.VerifyReport({"(metadata)": str(error)}, [], 0)
    return Outcome(report._display(), {"ok": report.ok, **dataclasses.asdict(report)}, report.ok)


def diff(args: Namespace) -> Outcome:
    report = zshard.diff(args.path, args.other, **_job(args))
    return Outcome(
        report._display(), {"equal": report.equal, **dataclasses.asdict(report)}, report.equal
    )


def plan(args: Namespace) -> Outcome:
    made = _open(args).plan(
        read_sharding(args.sharding), **_given(args, "rank", "select", "rename")
    )
    fields = ("bytes_needed", "bytes_read", "requests", "rules")
    return Outcome(made._display(), {field: getattr(made, field) for field in fields})


def reshard(args: Namespace) -> Outcome:
    sharding = None if args.sharding is None else read_sharding(args.sharding)
    options = _given(args, "compression", "layout", "overwrite")
    options["dtype"] = _dtype(args)
    return _written(zshard.reshard(args.path, args.dst, sharding, **options, **_job(args)))


def export(args: Namespace) -> Outcome:
    options = _given(args, "max_shard_size", "overwrite")
    options["dtype"] = _dtype(args)
    zshard.export(args.path, args.dst, files=args.file, **options, **_job(args))
    stores = args.dst_storage_options or args.storage_options
    return _written(zshard.open(args.dst, storage_options=stores))


def _written(checkpoint: zshard.Checkpoint) -> Outcome:
    view, report, _ = _described(checkpoint)
    return Outcome(Display(f"Wrote {view.title}", view.facts[:2]), report)
