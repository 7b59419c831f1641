"""The commands that compare and convert: diff, plan, reshard, export and salvage."""

from __future__ import annotations

import dataclasses
from argparse import Namespace
from typing import Any

import zshard
from zshard.browse.display import Display, count
from zshard.cli.advice import LOAD_THE_REST, for_command, for_shell
from zshard.cli.inspecting import described
from zshard.cli.outcome import Outcome
from zshard.cli.sharding_file import read_sharding
from zshard.errors import listing, warn
from zshard.jobs.salvage import salvage as salvage_job

_JOB_OPTIONS = "client", "progress", "storage_options", "dst_storage_options"


def _given(args: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(args, name) for name in names}


def _job(args: Namespace) -> dict[str, Any]:
    return _given(args, "select", "rename", *_JOB_OPTIONS)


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


def diff(args: Namespace) -> Outcome:
    report = zshard.diff(args.path, args.other, **_job(args))
    view = report._display(folded=not args.all)
    return Outcome(view, {"equal": report.equal, **dataclasses.asdict(report)}, report.equal)


def plan(args: Namespace) -> Outcome:
    made = zshard.open(args.path, storage_options=args.storage_options).plan(
        read_sharding(args.sharding), **_given(args, "rank", "select", "rename")
    )
    fields = ("bytes_needed", "bytes_read", "requests", "rules")
    return Outcome(made._display(), {field: getattr(made, field) for field in fields})


def reshard(args: Namespace) -> Outcome:
    return resharded(args.path, args)


def resharded(source: str | zshard.Checkpoint, args: Namespace) -> Outcome:
    sharding = None if args.sharding is None else read_sharding(args.sharding)
    options = _given(args, "compression", "layout", "overwrite")
    options["dtype"] = _dtype(args)
    return written(zshard.reshard(source, args.dst, sharding, **options, **_job(args)))


def export(args: Namespace) -> Outcome:
    options = _given(args, "max_shard_size", "overwrite")
    options["dtype"] = _dtype(args)
    zshard.export(args.path, args.dst, files=args.file, **options, **_job(args))
    stores = args.dst_storage_options or args.storage_options
    return written(zshard.open(args.dst, storage_options=stores))


def salvage(args: Namespace) -> Outcome:
    options = _given(args, "overwrite", *_JOB_OPTIONS)
    checkpoint, lost, unchecked, set_aside = salvage_job(args.path, args.dst, **options)
    view, report, *_ = written(checkpoint)
    lost = {
        name: for_command(why.removesuffix(LOAD_THE_REST), args.flags) for name, why in lost.items()
    }
    facts = [*view.facts, ("lost", count(len(lost), "name") if lost else "nothing")]
    if unchecked:
        facts.append(("unchecked", f"{count(len(unchecked), 'name')} with no checksums"))
    if set_aside:
        prefix = next(iter(set_aside.values())).partition("/")[0] + "/"
        warn(
            f"a load would not notice the gaps in {listing(set_aside)}, so the rest is kept below "
            f"{prefix!r}. To use it all the same, run: zshard reshard {for_shell(args.dst)} "
            f"NEW --rename {for_shell(prefix + '=')}"
        )
    view = Display(view.title, facts, ["lost", "why"], list(lost.items()))
    more = {"lost": lost, "unchecked": unchecked, "set_aside": set_aside}
    return Outcome(view, {**report, **more}, clean=not lost)


def written(checkpoint: zshard.Checkpoint) -> Outcome:
    view, report, *_ = described(checkpoint)
    return Outcome(Display(f"Wrote {view.title}", view.facts[:2]), report)
