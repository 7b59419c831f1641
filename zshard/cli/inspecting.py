"""inspect and verify, for one checkpoint or a run."""

from __future__ import annotations

import dataclasses
from argparse import Namespace

from zshard.browse import verify as checking
from zshard.browse.checkpoint import Checkpoint
from zshard.browse.display import Display, count
from zshard.browse.overview import plain_values
from zshard.browse.verify import SoundChunks, VerifyReport
from zshard.cli.advice import for_command
from zshard.cli.folders import checkpoint_or_run, look_into, staged_in, step_of, steps_of
from zshard.cli.outcome import Outcome
from zshard.errors import CorruptCheckpointError, listing
from zshard.formats.contents import Contents
from zshard.formats.detect import open_contents
from zshard.formats.native.documents import manifest_in
from zshard.runs.folder import RunFolder
from zshard.storage.store import Store

_METADATA = "(metadata)"


def described(checkpoint: Checkpoint, folded: bool = True) -> Outcome:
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
        "metrics": checkpoint._contents.metrics,
        "tensors": tensors,
        "values": plain_values(checkpoint._contents),
        "files": list(checkpoint.files),
    }
    return Outcome(checkpoint._display(folded), report)


def inspect(args: Namespace) -> Outcome:
    if isinstance(run := checkpoint_or_run(args.path, args.storage_options), Contents):
        return described(Checkpoint(run), folded=not args.all)
    if not (steps := steps_of(run, RunFolder.committed)):
        raise CorruptCheckpointError(f"no step of {run.store.where()} has a manifest any more")
    latest = Checkpoint(open_contents(run.child(steps[-1])))
    view, report, *_ = described(latest, folded=not args.all)
    view.facts = [("run", f"step {steps[-1]}, the latest of {len(steps):,}"), *view.facts]
    return Outcome(view, {**report, "step": steps[-1], "steps": steps})


def verify(args: Namespace) -> Outcome:
    try:
        if isinstance(opened := checkpoint_or_run(args.path, args.storage_options), RunFolder):
            return _verify_run(opened, args)
        report = checking.verify(opened, args.client, args.progress)
    except CorruptCheckpointError as error:
        report = VerifyReport({_METADATA: str(error)}, [], 0)
    report = _reworded(report, args)
    return Outcome(report._display(), _as_json(report), report.ok)


def _reworded(report: VerifyReport, args: Namespace) -> VerifyReport:
    damaged = {name: for_command(why, args.flags) for name, why in report.damaged.items()}
    return dataclasses.replace(report, damaged=damaged)


def _as_json(report: VerifyReport) -> dict[str, object]:
    return {"ok": report.ok, **dataclasses.asdict(report)}


def _verify_run(run: RunFolder, args: Namespace) -> Outcome:
    known = SoundChunks()
    found = {step: _verify_step(run.child(step), known, args) for step in run.numbers()}
    reports = {step: _reworded(r, args) for step, r in found.items() if r is not None}
    staged = {step for step in map(step_of, staged_in(run.store)) if step is not None}
    skipped = sorted((staged | set(found)) - set(reports))
    damaged = [step for step, report in reports.items() if not report.ok]
    whole = VerifyReport(
        {f"{step}/{name}": why for step, r in reports.items() for name, why in r.damaged.items()},
        [f"{step}/{name}" for step, report in reports.items() for name in report.unchecked],
        sum(report.bytes_checked for report in reports.values()),
    )
    facts = list(whole._display().facts)
    if skipped:
        facts.append(("skipped", f"{listing(skipped)}: no finished save"))
    steps = count(len(reports), "step")
    title = f"Damaged: {len(damaged):,} of {steps}" if damaged else f"No damage found in {steps}"
    rows = [(step, *pair) for step in damaged for pair in reports[step].damaged.items()]
    more = {"steps": list(reports), "damaged_steps": damaged, "skipped_steps": skipped}
    view = Display(title, facts, ["step", "name", "damage"], rows)
    return Outcome(view, _as_json(whole) | more, whole.ok)


def _verify_step(store: Store, known: SoundChunks, args: Namespace) -> VerifyReport | None:
    """None if no step is committed there. A trainer may be deleting or replacing it meanwhile."""
    while True:
        before, found = manifest_in(store), look_into(store, is_step=True)
        if found is None or found.state in ("unfinished", "run"):
            return None
        if found.state == "damaged":
            report = VerifyReport({_METADATA: found.reason}, [], 0)
        else:
            # Opening an unreadable step again raises what it would if its own path were given.
            contents = found.contents or open_contents(store)
            report = checking.verify(contents, args.client, args.progress, known)
        if report.ok or manifest_in(store) == before:
            return report
