"""`select=`: which leaves of a tree are wanted. With `rename=`, also under what names."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from zshard.errors import MismatchError, UnsupportedValueError, listing, nearest
from zshard.tree import editing, trees
from zshard.tree.editing import DROPPED
from zshard.tree.patterns import Patterns
from zshard.tree.renaming import Rename, Renaming
from zshard.tree.trees import Group, Indivisible, Path, Tree

__all__ = ["Excluding", "Rename", "Select", "Selection", "Unmatched"]


@dataclass(frozen=True)
class Excluding:
    """The command's `--select` and `--exclude`, as a `select=` for the jobs that it calls."""

    select: list[str] | None
    exclude: list[str]


Select = str | Iterable[str] | Callable[[str], object] | Excluding | None

# The patterns that have matched nothing. None stands for a select= function.
Unmatched = list[str | None]


class _ByPatterns:
    """A pattern that matches a group selects all below it."""

    def __init__(self, patterns: list[str]) -> None:
        self._patterns = Patterns(patterns)
        self.patterns = self._patterns.all
        self.unmatched = dict.fromkeys(self.patterns)
        self.may_reach = self._patterns.may_reach

    def chooses(self, name: str, node: Tree, is_group: bool) -> bool:
        matching = self._patterns.matching(name)
        for pattern in matching:
            self.unmatched.pop(pattern, None)
        return bool(matching)

    def covers(self, name: str, is_group: bool, outline: Tree) -> bool:
        levels = name.split("/")
        above = ("/".join(levels[:depth]) for depth in range(1, len(levels) + 1))
        return any(map(self._patterns.matching, above))


class _ByFunction:
    """A select= function. It is asked only about leaves, and a tensor subclass counts as one.

    Asking about groups would select too much: "bias" not in name is true of most groups.
    """

    def __init__(self, function: Callable[[str], object]) -> None:
        self._function = function
        self._groups: set[str] = set()
        self.unmatched = dict.fromkeys([None])

    def may_reach(self, name: str) -> bool:
        return True

    def chooses(self, name: str, node: Tree, is_group: bool) -> bool:
        if is_group:
            self._groups.add(name)
            return False
        answers = self._answers(name, node.outline() if isinstance(node, Indivisible) else None)
        if len(answers) > 1:
            raise MismatchError(
                f"select= is true for only some of the names in {name!r}, which has a value for "
                "each rank and is selected whole"
            )
        if True in answers:
            self.unmatched.clear()
        elif isinstance(node, Indivisible):
            self._groups.add(name)
        return True in answers

    def _answers(self, name: str, outline: Tree) -> set[bool]:
        paths = (path for path, _ in trees.leaves_and_subclasses(outline, (name,)))
        return {bool(self._function(trees.name_of(path))) for path in paths}

    def covers(self, name: str, is_group: bool, outline: Tree) -> bool:
        return not is_group and name not in self._groups and True in self._answers(name, outline)


def _chooser(select: Select, option: str) -> _ByPatterns | _ByFunction | None:
    if select is None:
        return None
    if callable(select):
        return _ByFunction(select)
    given: list[object] = [select]
    if isinstance(select, Iterable) and not isinstance(select, str):
        given = [*select]
    patterns = [pattern for pattern in given if isinstance(pattern, str)]
    if not patterns or len(patterns) < len(given):
        raise UnsupportedValueError(
            f"{option}= takes a pattern or a list of patterns, or a function of the name, "
            f"not {select!r:.200}"
        )
    return _ByPatterns(patterns)


class Selection:
    """Prunes and renames a tree, and can then tell which targets must be loaded from it."""

    def __init__(
        self, select: Select = None, rename: Rename = None, option: str = "select"
    ) -> None:
        self._excluded: _ByPatterns | None = None
        if isinstance(select, Excluding):
            self._excluded, select = _ByPatterns(select.exclude), select.select
        self._chooser = _chooser(select, option)
        self._has_kept_any = False
        self._renaming = Renaming(rename)

    @property
    def prunes(self) -> bool:
        return self._chooser is not None or self._excluded is not None

    def apply(self, tree: Tree) -> Tree:
        pruned = self.prune(tree)
        self.require_matches(self.unmatched(), tree)
        if self._excluded is not None:
            self.require_matches([*self._excluded.unmatched], tree, "exclude")
            if not self._has_kept_any:
                raise MismatchError(f"exclude={listing(self._excluded.patterns)} leaves nothing")
        return self._renaming.apply(pruned)

    def prune(self, tree: Tree) -> Tree:
        pruned = tree if self._chooser is None else _prune(self._chooser, tree, (), False)
        pruned = Group() if pruned is DROPPED else pruned
        if self._excluded is not None:
            dropped = dict.fromkeys(_matches(self._excluded, tree, ()), DROPPED)
            pruned = editing.edited(pruned, dropped, may_shorten=False)
            self._has_kept_any |= bool(pruned)
        return pruned

    def unmatched(self) -> Unmatched:
        """The patterns that have matched nothing in any tree pruned so far."""
        return [] if self._chooser is None else [*self._chooser.unmatched]

    @staticmethod
    def require_matches(unmatched: Unmatched, tree: Tree, option: str = "select") -> None:
        if not unmatched:
            return
        names = [trees.name_of(path) for path, _ in trees.leaves(tree) if path]
        examples = f", such as {listing(names[:3])}" if names else ""
        if (first := unmatched[0]) is None:
            raise MismatchError(f"the select= function is true for none of the names{examples}")
        hint = nearest(first.strip("*"), names) or examples
        if whole := [name for name in names if first.startswith(f"{name}/")]:
            hint = f". {whole[0]!r} is one value, or one for each rank, and is selected whole"
        raise MismatchError(
            f"{option}={listing(unmatched)} matches nothing. A pattern must match a whole "
            f"name or group{hint}"
        )

    def covers(self, name: str, *, is_group: bool = False, outline: Tree = None) -> bool:
        """Whether a target of this name is selected, and so has to be stored.

        A function never covers a group, whose members must be asked about in turn. For a target
        that cannot be taken apart, it is asked about the names in `outline`.
        """
        if not self.prunes:
            return True
        chooser, sources = self._chooser, self._renaming.sources(name)
        chosen = [s for s in sources if chooser is None or chooser.covers(s, is_group, outline)]
        return (chooser is None or bool(chosen)) and not any(map(self._excludes, chosen))

    def may_reach(self, name: str) -> bool:
        """Whether a stored name, or any below it, could be selected."""
        return (self._chooser is None or self._chooser.may_reach(name)) and not self._excludes(name)

    def _excludes(self, name: str) -> bool:
        return self._excluded is not None and self._excluded.covers(name, False, None)


def _matches(patterns: _ByPatterns, node: Tree, path: Path) -> Iterator[Path]:
    """Every leaf and group that a pattern matches."""
    for key, member in trees.children(node) or ():
        below = trees.descend(path, key)
        if patterns.chooses(trees.name_of(below), member, False):
            yield below
        yield from _matches(patterns, member, below)


def _prune(chooser: _ByPatterns | _ByFunction, node: Tree, path: Path, chosen: bool) -> Tree:
    is_leaf = isinstance(chooser, _ByFunction) and trees.is_subclass(node)
    members = [] if is_leaf else list(trees.children(node) or ())
    if path and chooser.chooses(trees.name_of(path), node, bool(members)):
        chosen = True
    # All of a chosen group is kept. It is walked only to see whether other patterns match in it.
    if not members or (chosen and not chooser.unmatched):
        return node if chosen else DROPPED
    pruned = [(key, _prune(chooser, m, trees.descend(path, key), chosen)) for key, m in members]
    if all(after is before for (_, after), (_, before) in zip(pruned, members, strict=True)):
        return node
    kept = Group((trees.plain_key(key), m) for key, m in pruned if m is not DROPPED)
    return kept or DROPPED
