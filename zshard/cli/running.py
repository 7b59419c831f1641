"""Running a command, on its cluster if it has one."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from zshard.cli import averaging, commands, inspecting, listing, managing, stats, usage
from zshard.cli.outcome import Outcome
from zshard.errors import StorageError, UnsupportedValueError
from zshard.tree.selection import Excluding

if TYPE_CHECKING:
    from distributed import Client

_COMMANDS: dict[str, Callable[[Namespace], Outcome]] = {
    "inspect": inspecting.inspect,
    "verify": inspecting.verify,
    "stats": stats.stats,
    "diff": commands.diff,
    "plan": commands.plan,
    "reshard": commands.reshard,
    "average": averaging.average,
    "export": commands.export,
    "salvage": commands.salvage,
    "ls": listing.ls,
    "du": usage.du,
    "cp": managing.cp,
    "rm": managing.rm,
    "prune": managing.prune,
}


@contextmanager
def _connected(address: str | None) -> Iterator[Client | None]:
    if address is None:
        yield None
        return
    from distributed import Client

    try:
        client = Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise StorageError(f"cannot reach a Dask scheduler at {address!r}: {error}") from None
    with client:
        yield client


def run(args: Namespace) -> Outcome:
    for name in ("storage_options", "dst_storage_options", "rename"):
        if pairs := getattr(args, name, None):
            if len(dict(pairs)) < len(set(pairs)):
                raise UnsupportedValueError("one prefix or option is given two values")
            setattr(args, name, dict(pairs))
    if exclude := getattr(args, "exclude", None):
        args.select = Excluding(args.select, exclude)
    args.progress = sys.stderr.isatty() and not args.no_progress
    with _connected(args.scheduler) as args.client:
        return _COMMANDS[args.command](args)
