"""stats, for one checkpoint or a run."""

from __future__ import annotations

from argparse import Namespace

from zshard.browse import stats as measuring
from zshard.browse.stats import Stats
from zshard.cli.folders import checkpoint_or_run
from zshard.cli.outcome import Outcome
from zshard.formats.contents import Contents
from zshard.runs.stats import RunStats
from zshard.runs.stats_reading import run_stats


def stats(args: Namespace) -> Outcome:
    opened = checkpoint_or_run(args.path, args.storage_options)
    options = args.select, args.client, args.progress
    if isinstance(opened, Contents):
        return _of_checkpoint(measuring.stats(opened, *options), args)
    return _of_run(run_stats(opened, *options), args)


def _of_checkpoint(found: Stats, args: Namespace) -> Outcome:
    first = next(iter(found._nonfinite), None)
    report = {"path": found._path, "first_nonfinite": first, **_as_json(found)}
    return Outcome(found._display(folded=not args.all), report, clean=first is None)


def _of_run(found: RunStats, args: Namespace) -> Outcome:
    first, view = found.first_nonfinite, found._display()
    report = {
        "path": found._path,
        "first_nonfinite": first and {"step": first[0], "name": first[1]},
        "infinite_from_the_start": found._masks,
        "fastest_growing": [growth._asdict() for growth in found._growing],
        "damaged_steps": list(found._damaged),
        "steps": {step: _as_json(stats) for step, stats in found.items()},
    }
    if args.all:
        tables = {step: stats._display(folded=False) for step, stats in found.items()}
        view.header = ["step", *tables[min(tables)].header]
        view.rows = [[step, *row] for step, table in tables.items() for row in table.rows]
    return Outcome(view, report, clean=first is None, errors=list(found._damaged.values()))


def _as_json(found: Stats) -> dict[str, object]:
    return {
        "tensors": {name: record._asdict() for name, record in found.items()},
        "nonfinite": found._nonfinite,
        "skipped": found._skipped,
    }
