"""Everything that is wrong or doubtful in a load, gathered so that one error can list it."""

from __future__ import annotations

from dataclasses import dataclass, field

from zshard.errors import MismatchError, listing, nearest, warn
from zshard.formats.contents import warn_of_borrowing
from zshard.tree import trees

_SHOWN = 10
_SUGGESTED = 3
_WARNINGS = {
    "not_restored": (
        "{} left unchanged: the save had another number of ranks, or no value for this one. "
        "PerRank.saved has the saved values"
    ),
    "other_stages": (
        "not loaded, since the model lacks their modules: {}. If that is meant, say so with select="
    ),
    "unread": (
        "not loaded, since the object's own state_dict lacks them: {}. If it makes them lazily, "
        "make them before loading; for pipeline stages, use zshard.Merged"
    ),
    "unversioned": (
        "the checkpoint does not say which version of {} it holds. The names fit the current "
        "one, so no conversion from an older version was run"
    ),
    "forgiven": "not loaded, since the module's own load_state_dict skipped them: {}",
    "not_hooked": "FSDP1 is loaded shard by shard, without the load hooks or loaders of {}",
    "regrouped": (
        "{} has its parameter groups in another order than was saved. Each has its own settings "
        "back, but a scheduler goes by position, and will swap their learning rates"
    ),
}


@dataclass
class Problems:
    missing: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    # `misfits` holds sentences, and the other lists hold names.
    misfits: list[str] = field(default_factory=list)
    selected_in_vain: bool = False  # nothing that select= chose has a target
    ran_hooks: bool = False  # a module's own loading code has run, and may have changed it
    # The rest are only warned of.
    borrowed: list[str] = field(default_factory=list)  # given another rank's value
    not_restored: list[str] = field(default_factory=list)  # PerRank targets left as they were
    other_stages: list[str] = field(default_factory=list)  # stored modules that no rank has
    unread: list[str] = field(default_factory=list)  # stored by an object that now lacks them
    unversioned: list[str] = field(default_factory=list)  # modules whose version is assumed
    forgiven: list[str] = field(default_factory=list)  # skipped by a load_state_dict override
    not_hooked: list[str] = field(default_factory=list)  # modules whose loading code cannot run
    regrouped: list[str] = field(default_factory=list)  # optimizers with groups in a new order

    def are_fatal(self, strict: bool) -> bool:
        return bool(self.misfits or (strict and (self.missing or self.unknown)))

    def settle(self, where: str, stored: object, strict: bool, alone: bool) -> None:
        """Raise, or else warn about what will be skipped."""
        lines = cut_short(self.misfits)
        if strict and (self.missing or self.unknown):
            lines += cut_short(self._missing_lines(stored))
            lines += cut_short([f"{n!r} is stored, but the module lacks it" for n in self.unknown])
            lines += ["Map names with rename=, narrow the load with select=, or pass strict=False."]
        vain = []
        if self.selected_in_vain and not lines:
            vain = [f"select= chose {listing(_names(stored), 3)}, and none has a target here"]
        if lines := lines or (vain if strict and alone else []):
            outcome = "as its modules' loaders found" if self.ran_hooks else "and is unchanged"
            heading = f"the state does not fit {where}, {outcome}:"
            raise MismatchError("\n  ".join([heading, *lines]))
        skipped = [("the checkpoint lacks", self.missing), ("the state lacks", self.unknown)]
        if parts := vain + [f"{who} {listing(names, 20)}" for who, names in skipped if names]:
            warn(f"skipped in loading {where}: {'; '.join(parts)}")
        warn_of_borrowing(self.borrowed)
        for attribute, message in _WARNINGS.items():
            if names := getattr(self, attribute):
                warn(message.format(listing(names)))

    def _missing_lines(self, stored: object) -> list[str]:
        names = _names(stored)
        return [
            f"{name!r} is not in the checkpoint{nearest(name, names) if n < _SUGGESTED else ''}"
            for n, name in enumerate(self.missing)
        ]


def _names(stored: object) -> list[str]:
    return [trees.name_of(path) for path, _ in trees.leaves(stored)]


def cut_short(lines: list[str], most: int = _SHOWN) -> list[str]:
    return lines if len(lines) <= most else [*lines[:most], f"and {len(lines) - most:,} more"]
