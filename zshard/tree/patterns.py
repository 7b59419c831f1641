"""Matching a name against thousands of patterns or prefixes, in about the time of one."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

# A character that glob.escape put in brackets; a wildcard or a set; or plain text.
_TOKEN = re.compile(r"\[([*?\[])\]|([*?]|\[!?+\]?+[^\]]*\])|([^*?\[]+|\[)")
_FEW = 64  # up to this many runs, it is quicker to search a name for each than to index it


class Prefixes:
    def __init__(self, prefixes: Iterable[str]) -> None:
        self._prefixes = set(prefixes)
        self._lengths = sorted(set(map(len, self._prefixes)), reverse=True)

    def of(self, name: str) -> Iterator[str]:
        """The prefixes that `name` starts with, longest first."""
        starts = (name[:length] for length in self._lengths if length <= len(name))
        return (start for start in starts if start in self._prefixes)


class Patterns:
    """`fnmatch` patterns, each filed under the rarest text that a match must contain."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.all = list(dict.fromkeys(patterns))
        runs = {pattern: _literal_runs(_trimmed(pattern)) for pattern in self.all}
        uses = Counter(run for own in runs.values() for run in set(own))
        self._by_name: dict[str, list[str]] = defaultdict(list)
        self._by_run: dict[str, list[str]] = defaultdict(list)
        for pattern, own in runs.items():
            if len(own) == 1:
                self._by_name[own[0]].append(pattern)
            else:
                self._by_run[min(own, key=lambda run: (not run, uses[run]))].append(pattern)
        self._lengths = set(map(len, self._by_run))
        starts = [own[0] + "/" * (len(own) == 1) for own in runs.values()]
        self._starts = Prefixes(starts)
        self._groups = {start[:at] for start in starts for at, c in enumerate(start) if c == "/"}

    def matching(self, name: str) -> list[str]:
        if len(self._by_run) <= _FEW:
            runs = {run for run in self._by_run if run in name}
        else:
            runs = {name[at : at + n] for n in self._lengths for at in range(len(name) - n + 1)}
        candidates = (pattern for run in runs for pattern in self._by_run.get(run, ()))
        wild = [pattern for pattern in candidates if fnmatchcase(name, _trimmed(pattern))]
        return [*self._by_name.get(name, ()), *wild]

    def may_reach(self, name: str) -> bool:
        """Whether a pattern could match this name, a group above it, or a name below it."""
        return name in self._groups or next(self._starts.of(f"{name}/"), None) is not None


def _trimmed(pattern: str) -> str:
    """A group may be written with a slash at its end."""
    return pattern.rstrip("/") or pattern


def _literal_runs(pattern: str) -> list[str]:
    """The text before, between and after a pattern's wildcards."""
    runs = [""]
    for escaped, wildcard, text in _TOKEN.findall(pattern):
        if wildcard:
            runs.append("")
        runs[-1] += escaped + text
    return runs
