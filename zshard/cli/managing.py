"""cp, rm and prune."""

from __future__ import annotations

from argparse import Namespace

import zshard
from zshard.browse.display import Display, count
from zshard.cli.commands import written
from zshard.cli.folders import is_or_was_committed, missing_manifest, run_at, steps_of
from zshard.cli.outcome import Outcome
from zshard.errors import (
    CheckpointExistsError,
    CheckpointNotFoundError,
    CorruptCheckpointError,
    StorageError,
    UnsupportedValueError,
    ZshardError,
    listing,
    warn,
)
from zshard.formats.detect import open_contents
from zshard.formats.native.documents import manifest_in
from zshard.formats.native.recognising import enclosing
from zshard.jobs.copy import copy_step
from zshard.runs.folder import RunFolder
from zshard.runs.policy import Policy
from zshard.runs.prune import prune as prune_run
from zshard.runs.soundness import has_lost_manifest
from zshard.storage.locate import locate, locate_output, second_options
from zshard.storage.store import Store


def cp(args: Namespace) -> Outcome:
    source = locate(args.path, args.storage_options)
    target = locate_output(args.dst, second_options(args.dst_storage_options, args.storage_options))
    how = args.overwrite, args.client, args.progress
    if (run := run_at(source)) is None:
        if run_at(target):  # the shell's cp would put it inside
            raise CheckpointExistsError(
                f"{target.where()} is a run's folder; give the path that the new step is to have, "
                f"such as {target.where('<step>')}"
            )
        copy_step(open_contents(source), target, *how)
        return written(zshard.Checkpoint(open_contents(target)))
    if manifest_in(target) is not None:
        raise CheckpointExistsError(
            f"{target.where()} is one checkpoint, and {run.store.where()} is a run; give one "
            "step's path, or choose another folder for the run"
        )
    if (outer := enclosing(target)) is not None:
        raise UnsupportedValueError(
            f"{target.where()} lies inside the checkpoint {outer.where()}; choose another path"
        )
    copied, failed, errors, last = [], [], [], None
    steps = steps_of(run, is_or_was_committed)
    for step in reversed(steps):  # the one that matters most comes first
        try:
            if has_lost_manifest(run.child(step)):
                raise CorruptCheckpointError(missing_manifest(run.child(step)))
            last = copy_step(open_contents(run.child(step)), target.child(str(step)), *how, last)
            copied.append(step)
        except (CorruptCheckpointError, CheckpointExistsError, CheckpointNotFoundError) as error:
            if is_or_was_committed(run, step):  # or else its trainer has deleted it
                failed.append(step)
                errors.append(type(error)(f"step {step} was not copied: {error}"))
    _warn_of_the_rest(run, steps, target)
    facts = [("copied", listing(copied[::-1]) or "none")]
    facts += [("not copied", listing(failed[::-1]))] * bool(failed)
    view = Display(f"Copied {count(len(copied), 'step')} to {target.url}", facts)
    report = {"path": target.url, "steps": copied[::-1], "failed_steps": failed[::-1]}
    return Outcome(view, report, errors=errors)


def _warn_of_the_rest(run: RunFolder, steps: list[int], target: Store) -> None:
    names = {name for names in run.store.entries() for name in names if name[0] != "."}
    rest = sorted(n for n in names - set(map(str, steps)) if run.store.child(n).url != target.url)
    if rest:
        warn(f"the copy leaves out what is no finished step: {listing(rest)}")


def rm(args: Namespace) -> Outcome:
    deleted, errors = [], []
    for path in args.path:
        try:
            store = locate_output(path, args.storage_options)
            if run_at(store):
                raise UnsupportedValueError(
                    f"{store.where()} is a run's folder, and rm takes one checkpoint at a time; "
                    "'zshard ls' lists its steps, and 'zshard prune' deletes old ones"
                )
            zshard.delete(path, storage_options=args.storage_options)
            deleted.append(store.url)
        except ZshardError as error:
            errors.append(error)
    title = f"Deleted {count(len(deleted), 'checkpoint')}"
    view = Display(title, (), ["path"], [[url] for url in deleted])
    return Outcome(view, {"deleted": deleted}, errors=errors)


def prune(args: Namespace) -> Outcome:
    if args.keep_last is args.keep_every is args.keep_best is None:
        raise UnsupportedValueError("say which steps to keep, with --keep-last or --keep-best")
    if args.keep_best is None and (args.metric is not None or args.mode):
        flag = "--mode" if args.metric is None else "--metric"
        raise UnsupportedValueError(f"{flag} needs --keep-best, or the best step would not stay")
    mode = args.mode or Policy.mode
    policy = Policy(args.keep_last, args.keep_every, args.keep_best, args.metric, mode)
    store = (locate if args.dry_run else locate_output)(args.path, args.storage_options)
    if (run := run_at(store)) is None:
        raise CheckpointNotFoundError(
            f"{store.where()} is not a run's folder, which holds zshard checkpoints named by step"
        )
    pruned = prune_run(run, policy, dry_run=args.dry_run)
    deleted, kept = pruned.deleted, pruned.kept
    for text in pruned.warnings:
        warn(text)
    did, fate = ("Would delete", "to delete") if args.dry_run else ("Deleted", "deleted")
    fates = dict.fromkeys(kept, "kept") | dict.fromkeys(deleted, fate)
    title = f"{did} {len(deleted):,} of {count(len(fates), 'step')} in {store.url}"
    report = {"path": store.url, "dry_run": args.dry_run, "deleted": deleted, "kept": kept}
    view = Display(title, (), ["step", ""], sorted(fates.items()))
    return Outcome(view, report, errors=list(map(StorageError, pruned.failed)))
