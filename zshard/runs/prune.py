"""Applying a retention policy to a run, outside any save."""

from __future__ import annotations

from zshard.runs.damage import Damage
from zshard.runs.folder import RunFolder
from zshard.runs.policy import Policy
from zshard.runs.retention import Pruned, Retention


def prune(run: RunFolder, policy: Policy, *, dry_run: bool) -> Pruned:
    """`Pruned.failed` has a sentence for each failed deletion. Those are not in `warnings`."""
    return Retention(run, policy, Damage(run)).prune(dry_run=dry_run)
