"""Rank 0's plan for the files that the ranks give to a save."""

from __future__ import annotations

from collections.abc import Sequence

from zshard.errors import MismatchError
from zshard.saving.messages import FileWriter
from zshard.spec.files import FileEntry


def plan_files(by_rank: Sequence[Sequence[FileEntry]]) -> tuple[list[FileEntry], list[FileWriter]]:
    """Every file, and the writer of each that several ranks gave."""
    first: dict[str, tuple[FileEntry, int]] = {}
    shared: dict[str, int] = {}
    for rank, entries in enumerate(by_rank):
        for entry in entries:
            known, writer = first.setdefault(entry.name, (entry, rank))
            if known != entry:
                raise MismatchError(
                    f"ranks {writer} and {rank} give different bytes for the file {entry.name!r}; "
                    "give it on one rank only, or put the rank in its name"
                )
            if writer != rank:
                shared[entry.name] = writer
    return [entry for entry, _ in first.values()], [FileWriter(*pair) for pair in shared.items()]
