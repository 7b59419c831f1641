"""Everything that is wrong with a load, gathered so that one error can list it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from zshard.errors import MismatchError, listing, nearest, warn
from zshard.format import tree as trees

_SHOWN = 10
_SUGGESTED = 3


@dataclass
class Problems:
    missing: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    misfits: list[str] = field(default_factory=list)  # sentences

    def settle(self, where: str, stored: Any, strict: bool) -> None:
        """Raise, or under `strict=False` warn about what will be skipped."""
        if not strict and not self.misfits:
            skipped = [("the checkpoint lacks", self.missing), ("the state lacks", self.unknown)]
            if parts := [f"{who} {listing(names, 20)}" for who, names in skipped if names]:
                warn(f"skipped in loading {where}: {'; '.join(parts)}")
            return
        lines = _cut_short(self.misfits)
        if strict and (self.missing or self.unknown):
            names = [trees.name_of(path) for path, _ in trees.leaves(stored)]
            lines += _cut_short(
                [
                    f"{name!r} is not in the checkpoint{nearest(name, names) if n < _SUGGESTED else ''}"
                    for n, name in enumerate(self.missing)
                ]
            )
            lines += _cut_short(
                [f"{name!r} is stored, but the module lacks it" for name in self.unknown]
            )
            lines.append(
                "Map names with rename=, narrow the load with select=, or pass strict=False."
            )
        if lines:
            raise MismatchError(
                "\n  ".join([f"the state does not fit {where}, and is unchanged:", *lines])
            )


def _cut_short(lines: list[str]) -> list[str]:
    return lines if len(lines) <= _SHOWN else [*lines[:_SHOWN], f"and {len(lines) - _SHOWN:,} more"]
