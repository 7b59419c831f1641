"""`rename=`: a tree under new names."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping
from itertools import takewhile
from operator import eq

from zshard.errors import MismatchError, UnsupportedValueError, listing
from zshard.tree import trees
from zshard.tree.patterns import Prefixes
from zshard.tree.trees import Path, Tree

Rename = Callable[[str], str] | Mapping[str, str] | None


class Renaming:
    def __init__(self, rename: Rename) -> None:
        if isinstance(rename, Mapping):
            valid = all(isinstance(text, str) for pair in rename.items() for text in pair)
        else:
            valid = rename is None or callable(rename)
        if not valid:
            raise UnsupportedValueError(
                f"rename= takes a function, or a dict from old to new prefixes, not {rename!r}"
            )
        self._prefixes: Mapping[str, str] = rename if isinstance(rename, Mapping) else {}
        self._function = None if isinstance(rename, Mapping) else rename
        self._old_starts = Prefixes(self._prefixes)
        self._remember([] if self._function else [("", ""), *self._prefixes.items()])

    def _remember(self, moves: list[tuple[str, str]]) -> None:
        """Note which old prefixes become which new ones, so that `sources` can go back."""
        self._moves: dict[str, set[str]] = defaultdict(set)
        for old, new in moves:
            self._moves[new].add(old)
        self._new_starts = Prefixes(self._moves)

    def apply(self, tree: Tree) -> Tree:
        if self._function is None and not self._prefixes:
            return tree
        entries: list[tuple[Path, object]] = []
        sources: dict[str, str] = {}
        for path, leaf in trees.leaves_and_subclasses(tree):
            old = trees.name_of(path)
            new = self._checked_name(old)
            if sources.setdefault(new, old) != old:
                raise MismatchError(
                    f"rename= gives both {sources[new]!r} and {old!r} the name {new!r}"
                )
            entries.append((path if new == old else _respell(path, new), leaf))
        used = {prefix for old in sources.values() for prefix in self._old_starts.of(old)}
        if idle := [prefix for prefix in self._prefixes if prefix not in used]:
            raise MismatchError(
                f"rename= has prefixes that start no name: {listing(idle)}. "
                f"The names start like {listing(list(sources.values())[:3])}"
            )
        if self._function is not None:
            self._remember([_differing_starts(old, new) for new, old in sources.items()])
        return _carry_types(tree, trees.nest(entries), entries)

    def sources(self, name: str) -> Iterator[str]:
        """The stored names that would be given this one, whether or not they exist.

        A function cannot be reversed, so it is taken to move prefixes as it did in `apply`.
        """
        for new in self._new_starts.of(name):
            for old in self._moves[new]:
                source = old + name[len(new) :]
                if self._function is not None or self._by_prefix(f"{source}/") == f"{name}/":
                    yield source

    def _by_prefix(self, old: str) -> str:
        longest = next(self._old_starts.of(old), None)
        return old if longest is None else self._prefixes[longest] + old[len(longest) :]

    def _checked_name(self, old: str) -> str:
        new = (self._function or self._by_prefix)(old)
        if not isinstance(new, str) or (old and not new):
            raise MismatchError(
                f"rename= turned {old!r} into {new!r}, which is not a name; "
                "to leave entries out, use select="
            )
        if new.startswith("/") and not old.startswith("/"):
            raise MismatchError(f"rename= turns {old!r} into {new!r}; end the prefix with '/'")
        return new


def _differing_starts(old: str, new: str) -> tuple[str, str]:
    shared = sum(takewhile(bool, map(eq, old[::-1], new[::-1])))
    return old[: len(old) - shared], new[: len(new) - shared]


def _respell(path: Path, name: str) -> Path:
    """The path for a new name. Unchanged levels at its start and end keep their keys' types."""
    head: list[Hashable] = []
    tail: list[Hashable] = []
    keys = list(path)
    while keys and name.endswith(f"/{keys[-1]}"):
        name = name.removesuffix(f"/{keys[-1]}")
        tail.insert(0, keys.pop())
    while keys and name.startswith(f"{keys[0]}/"):
        name = name.removeprefix(f"{keys[0]}/")
        head.append(keys.pop(0))
    middle = [key for key in keys if str(key) == name][-1:] or name.split("/")
    return (*head, *middle, *tail)


def _carry_types(old_tree: Tree, new_tree: Tree, entries: list[tuple[Path, object]]) -> Tree:
    """Give each renamed dict the type of the dict that its members came from."""
    origins: dict[Path, Tree] = {}
    for (old, _), (new, _) in zip(trees.leaves_and_subclasses(old_tree), entries, strict=True):
        for up in range(1, min(len(old), len(new)) + 1):
            if new[:-up] not in origins:
                origins[new[:-up]] = trees.at(old_tree, old[:-up])

    def retyped(node: Tree, path: Path) -> Tree:
        members = trees.children(node)
        if not members:
            return node
        like = origins.get(path, node)
        if (type(like) in trees.DICTS) != (type(node) in trees.DICTS):
            like = node
        return trees.rebuild(like, [(key, retyped(m, (*path, key))) for key, m in members])

    return retyped(new_tree, ())
