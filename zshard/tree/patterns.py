"""Matching a name against thousands of patterns or prefixes, in about the time of one."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

_WILDCARD = re.compile(r"[*?\[]")


class Prefixes:
    def __init__(self, prefixes: Iterable[str]) -> None:
        self._prefixes = set(prefixes)
        self._lengths = sorted(set(map(len, self._prefixes)), reverse=True)

    def of(self, name: str) -> Iterator[str]:
        """Those that start a name, longest first."""
        starts = (name[:length] for length in self._lengths if length <= len(name))
        return (start for start in starts if start in self._prefixes)


class Patterns:
    """`fnmatch` patterns, filed under the literal text at their two ends."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.all = list(dict.fromkeys(patterns))
        self._literal: dict[str, list[str]] = defaultdict(list)
        self._wild: dict[tuple[str, str], list[str]] = defaultdict(list)
        for pattern in self.all:
            text = _trimmed(pattern)
            if _WILDCARD.search(text):
                self._wild[_WILDCARD.split(text)[0], re.split(r"[*?\[\]]", text)[-1]].append(
                    pattern
                )
            else:
                self._literal[text].append(pattern)
        self._heads = Prefixes(head for head, _ in self._wild)
        self._reversed_tails = Prefixes(tail[::-1] for _, tail in self._wild)
        starts = [*(f"{name}/" for name in self._literal), *(head for head, _ in self._wild)]
        self._starts = Prefixes(starts)
        self._groups = {start[:at] for start in starts for at, c in enumerate(start) if c == "/"}

    def matching(self, name: str) -> list[str]:
        found = list(self._literal.get(name, ()))
        for head in self._heads.of(name):
            for tail in self._reversed_tails.of(name[::-1]):
                candidates = self._wild.get((head, tail[::-1]), ())
                found += [each for each in candidates if fnmatchcase(name, _trimmed(each))]
        return found

    def may_reach(self, name: str) -> bool:
        """Whether a pattern could match this name, a group above it, or a name below it."""
        return name in self._groups or next(self._starts.of(f"{name}/"), None) is not None


def _trimmed(pattern: str) -> str:
    """A group may be written with a slash at its end."""
    return pattern.rstrip("/") or pattern
