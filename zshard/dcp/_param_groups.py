"""DCP's list of parameter groups, from the settings that zshard stores for each parameter."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import count, takewhile
from typing import NamedTuple, cast

from zshard.errors import MismatchError
from zshard.handlers.reads import read_now
from zshard.handlers.stored import Dict, is_dict, is_sequence
from zshard.handlers.torch.optimizer_adapter import GROUP_INDEX
from zshard.handlers.torch.optimizer_groups import are_same_setting, origins_of_empty_groups
from zshard.handlers.torch.optimizers import EMPTY_GROUPS
from zshard.tree.trees import Path

Settings = Mapping[str, object]


class SavedGroups:
    """The groups of one stored optimizer."""

    def __init__(self, by_name: Mapping[str, Settings], empty: Mapping[str, Settings]) -> None:
        self.by_name = by_name
        self.empty = {int(index): settings for index, settings in empty.items()}
        self.members: dict[int, list[str]] = {index: [] for index in self.empty}
        for name in by_name:
            self.members.setdefault(self.index_of(name), []).append(name)

    @classmethod
    def of(cls, node: Dict) -> SavedGroups | None:
        """None unless the node is an optimizer in zshard's layout."""
        by_name = node.get("param_groups")
        if not is_dict(by_name) or not all(
            is_dict(settings) and GROUP_INDEX in settings for settings in by_name.values()
        ):
            return None
        return cls(*cast(list[dict[str, Settings]], [by_name, node.get(EMPTY_GROUPS, {})]))

    def index_of(self, name: str) -> int:
        return cast(int, self.by_name[name][GROUP_INDEX])

    def settings(self, index: int) -> list[Settings]:
        """A saved group's settings, once for each of its parameters."""
        return [self.by_name[name] for name in self.members[index]] or [self.empty[index]]

    def leaves(self, path: Path) -> Iterator[tuple[Path, object]]:
        """The settings in both of get_state_dict's layouts: listed, and flattened."""
        prefix = ".".join(map(str, (*path, "param_groups")))
        for index in sorted(self.members):
            fields = [field for settings in self.settings(index) for field in settings]
            for field in dict.fromkeys([*fields, "params", "param_names"]):
                if field != GROUP_INDEX:
                    yield (*path, "param_groups", index, field), Setting(self, prefix, index, field)
        for name, settings in self.by_name.items():
            for field, value in settings.items():
                if field != GROUP_INDEX:
                    yield (*path, f"param_groups.{name}.{field}"), value


class Setting(NamedTuple):
    """A field of one of the target's groups, whose members may differ from the saved one's."""

    saved: SavedGroups
    prefix: str  # DCP's name for the list of groups
    group_index: int
    field: str

    def as_saved(self) -> object:
        return self.saved.settings(self.group_index)[0].get(self.field)

    def value(self, targets: Mapping[str, object]) -> object:
        """`targets` is the state that DCP is loading into, flattened."""
        names = self._known_members(targets, self.group_index)
        is_empty = targets.get(f"{self.prefix}.{self.group_index}.params") == []
        if not names and not is_empty:
            names = self.saved.members[self.group_index]
        if self.field in ("params", "param_names"):
            return names
        sources = [self.saved.by_name[name] for name in names] or self._of_empty_group(targets)
        first, *others = (settings.get(self.field) for settings in sources)
        if others := [other for other in others if other is not first and other != first]:
            expected, *found = read_now([first, *others])
            if not all(are_same_setting(each, expected) for each in found):
                raise MismatchError(
                    f"the group of {names[0]!r} has parameters that were saved with different "
                    f"{self.field!r}; group them as they were saved"
                )
        return first

    def _known_members(self, targets: Mapping[str, object], index: int) -> list[str]:
        names = targets.get(f"{self.prefix}.{index}.params")
        return [str(n) for n in names if n in self.saved.by_name] if is_sequence(names) else []

    def _of_empty_group(self, targets: Mapping[str, object]) -> list[Settings]:
        indices = takewhile(lambda index: f"{self.prefix}.{index}.params" in targets, count())
        groups = {index: self._known_members(targets, index) for index in indices}
        origins = origins_of_empty_groups(
            [index for index, names in groups.items() if not names],
            [(index, self.saved.index_of(names[0])) for index, names in groups.items() if names],
            self.saved.empty,
        )
        origin = origins.get(self.group_index)
        index = origin if origin in self.saved.members else self.group_index
        return [self.saved.empty.get(index) or self.saved.settings(index)[0]]
