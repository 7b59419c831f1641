"""Applying a retention policy to a run, outside any save."""

from __future__ import annotations

from typing import NamedTuple

from zshard.runs.damage import Damage
from zshard.runs.folder import RunFolder
from zshard.runs.policy import Policy
from zshard.runs.retention import Retention


class Pruned(NamedTuple):
    deleted: list[int]  # or, in a dry run, those that would be
    kept: list[int]
    warnings: list[str]


def prune(run: RunFolder, policy: Policy, *, dry_run: bool) -> Pruned:
    """Delete the steps that a manager would, had it just saved the newest one that opens."""
    steps = run.steps()
    deleted, warnings = Retention(run, policy, Damage(run)).prune(steps, dry_run=dry_run)
    return Pruned(deleted, sorted(set(steps).difference(deleted)), warnings)
