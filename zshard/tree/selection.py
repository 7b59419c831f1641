"""`select=` and `rename=`: which leaves of a tree are wanted, and under what names."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping
from fnmatch import translate
from itertools import takewhile
from operator import eq
from typing import Any

from zshard.errors import MismatchError, UnsupportedValueError, listing, nearest
from zshard.tree import trees
from zshard.tree.trees import Group, Path

Select = str | Iterable[str] | None
Rename = Callable[[str], str] | Mapping[str, str] | None

_DROPPED = object()


class Selection:
    """Prunes and renames a tree, and then tells which new names the selection speaks for."""

    def __init__(self, select: Select = None, rename: Rename = None) -> None:
        self._patterns = None if select is None else _compile(select)
        self._rename = _checked(rename)
        self._moves = {("", "")}
        self._matched: set[str] = set()

    @property
    def prunes(self) -> bool:
        return self._patterns is not None

    def apply(self, tree: Any) -> Any:
        pruned = self.prune(tree)
        self.require_matches(self.unmatched(), tree)
        return pruned if self._rename is None else self._renamed(pruned)

    def prune(self, tree: Any) -> Any:
        if self._patterns is None:
            return tree
        pruned = self._prune(tree, (), False)
        return Group() if pruned is _DROPPED else pruned

    def unmatched(self) -> list[str]:
        return [pattern for pattern in self._patterns or () if pattern not in self._matched]

    @staticmethod
    def require_matches(unmatched: list[str], tree: Any) -> None:
        if unmatched:
            names = [trees.name_of(path) for path, _ in trees.leaves(tree)]
            hint = nearest(unmatched[0].strip("*"), names) or f", such as {listing(names[:3])}"
            if whole := [name for name in names if unmatched[0].startswith(f"{name}/")]:
                hint = f". {whole[0]!r} is one value, or one for each rank, and is selected whole"
            raise MismatchError(
                f"select={listing(unmatched)} matches nothing. A pattern must match a whole "
                f"name or group{hint}"
            )

    def covers(self, name: str) -> bool:
        """Whether a target of this name lies inside the selection, and so has to be stored."""
        if self._patterns is None:
            return True
        for old, new in self._moves:
            if name.startswith(new) and self._leads_to(source := old + name[len(new) :], name):
                levels = source.split("/")
                for depth in range(1, len(levels) + 1):
                    stored = "/".join(levels[:depth])
                    if any(regex.match(stored) for regex in self._patterns.values()):
                        return True
        return False

    def _leads_to(self, source: str, name: str) -> bool:
        if not isinstance(self._rename, Mapping):
            return True  # a function is known only by the moves that it was seen to make
        return self._new_name(f"{source}/", set()) == f"{name}/"

    def may_reach(self, name: str) -> bool:
        """Whether a stored name, or any below it, could be selected."""
        if self._patterns is None:
            return True
        for pattern in self._patterns:
            start, *wild = re.split(r"[*?\[]", pattern.rstrip("/"))
            start += "" if wild else "/"
            if start.startswith(f"{name}/") or f"{name}/".startswith(start):
                return True
        return False

    def _prune(self, node: Any, path: Path, chosen: bool) -> Any:
        assert self._patterns is not None
        if path:
            name = trees.name_of(path)
            matching = [pattern for pattern, regex in self._patterns.items() if regex.match(name)]
            self._matched.update(matching)
            chosen = chosen or bool(matching)
        members = list(trees.children(node) or ())
        if not members or (chosen and not self.unmatched()):
            return node if chosen else _DROPPED
        pruned = [(key, self._prune(m, trees.descend(path, key), chosen)) for key, m in members]
        if all(after is before for (_, after), (_, before) in zip(pruned, members, strict=True)):
            return node
        kept = Group((trees.plain_key(key), m) for key, m in pruned if m is not _DROPPED)
        return kept or _DROPPED

    def _renamed(self, tree: Any) -> Any:
        entries, sources, used = [], dict[str, str](), set[str]()
        if callable(self._rename):
            self._moves.clear()
        for path, leaf in trees.leaves(tree):
            old = trees.name_of(path)
            new = self._new_name(old, used)
            if new.startswith("/") and not old.startswith("/"):
                raise MismatchError(f"rename= turns {old!r} into {new!r}; end the prefix with '/'")
            if sources.setdefault(new, old) != old:
                raise MismatchError(
                    f"rename= gives both {sources[new]!r} and {old!r} the name {new!r}"
                )
            shared = sum(takewhile(bool, map(eq, old[::-1], new[::-1])))
            if callable(self._rename):
                self._moves.add((old[: len(old) - shared], new[: len(new) - shared]))
            entries.append((path if new == old else _respell(path, new), leaf))
        if isinstance(self._rename, Mapping):
            self._moves.update(self._rename.items())
            if idle := [prefix for prefix in self._rename if prefix not in used]:
                raise MismatchError(
                    f"rename= has prefixes that start no name: {listing(idle)}. "
                    f"The names start like {listing(list(sources.values())[:3])}"
                )
        return _carry_types(tree, trees.nest(entries), entries)

    def _new_name(self, old: str, used: set[str]) -> str:
        if isinstance(self._rename, Mapping):
            prefixes = [prefix for prefix in self._rename if old.startswith(prefix)]
            used.update(prefixes)
            longest = max(prefixes, key=len, default=None)
            new = old if longest is None else self._rename[longest] + old[len(longest) :]
        else:
            assert self._rename is not None
            new = self._rename(old)
        if not isinstance(new, str) or (old and not new):
            raise MismatchError(
                f"rename= turned {old!r} into {new!r}, which is not a name; "
                "to leave entries out, use select="
            )
        return new


def _respell(path: Path, name: str) -> Path:
    """The path for a new name. Levels at either end that read the same keep their typed keys."""
    head: list[Any] = []
    tail: list[Any] = []
    keys = list(path)
    while keys and name.endswith(f"/{keys[-1]}"):
        name = name.removesuffix(f"/{keys[-1]}")
        tail.insert(0, keys.pop())
    while keys and name.startswith(f"{keys[0]}/"):
        name = name.removeprefix(f"{keys[0]}/")
        head.append(keys.pop(0))
    middle = [key for key in keys if str(key) == name][-1:] or name.split("/")
    return (*head, *middle, *tail)


def _carry_types(old_tree: Any, new_tree: Any, entries: list[tuple[Path, Any]]) -> Any:
    """Give each renamed dict the type of the dict that its members came from."""
    origins: dict[Path, Any] = {}
    for (old, _), (new, _) in zip(trees.leaves(old_tree), entries, strict=True):
        for up in range(1, min(len(old), len(new)) + 1):
            if new[:-up] not in origins:
                origins[new[:-up]] = trees.at(old_tree, old[:-up])

    def retyped(node: Any, path: Path) -> Any:
        members = trees.children(node)
        if not members:
            return node
        like = origins.get(path, node)
        if (type(like) in trees.DICTS) != (type(node) in trees.DICTS):
            like = node
        return trees.rebuild(like, [(key, retyped(m, (*path, key))) for key, m in members])

    return retyped(new_tree, ())


def _compile(select: Any) -> dict[str, re.Pattern[str]]:
    patterns = (
        list(select) if isinstance(select, Iterable) and not isinstance(select, str) else [select]
    )
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise UnsupportedValueError(
            f"select= takes a pattern or a list of patterns, not {select!r}"
        )
    return {pattern: re.compile(translate(pattern.rstrip("/") or pattern)) for pattern in patterns}


def _checked(rename: Rename) -> Rename:
    if isinstance(rename, Mapping):
        if all(isinstance(text, str) for pair in rename.items() for text in pair):
            return rename or None
    elif rename is None or callable(rename):
        return rename
    raise UnsupportedValueError(
        f"rename= takes a function, or a dict from old to new prefixes, not {rename!r}"
    )
