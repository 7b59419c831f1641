"""diff: what differs between two checkpoints, and by how much."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from zshard.browse.checkpoint import Source, contents_of
from zshard.browse.display import Display, Shown, count, format_shape, summary
from zshard.browse.folding import fold
from zshard.engine.array import Array
from zshard.engine.compare import Gap, comparison_boxes, gap_in
from zshard.engine.progress import Progress, reporting
from zshard.engine.scheduler import Advance, Work, batched, run
from zshard.errors import UnsupportedValueError
from zshard.formats.contents import named_leaves
from zshard.geometry.box import Box
from zshard.spec import dtypes, values
from zshard.storage.locate import StorageOptions, second_options
from zshard.tree.selection import Rename, Select, Selection
from zshard.tree.trees import Tree

if TYPE_CHECKING:
    from distributed import Client


@dataclass(frozen=True)
class Difference:
    """How one name differs. The numbers are there for tensors of equal shape.

    Attributes:
        kind: `"data"`, `"dtype"` or `"shape"` for tensors, and `"value"` for anything else.
        detail: The same in words.
        changed: How many elements differ: in their bits, or in value if the dtypes differ.
        max_abs: The largest absolute difference.
        relative: The norm of the difference over the norm of the first tensor.
        nonfinite: Which side holds a NaN or an infinity: `"first"`, `"second"` or `"both"`. It is
            None if neither does. A tensor is looked at only where there is a `max_abs`.
    """

    kind: Literal["data", "dtype", "shape", "value"]
    detail: str
    changed: int | None = None
    max_abs: float | None = None
    relative: float | None = None
    # Left out of ==, so that a Difference made from the first five fields alone still matches.
    nonfinite: Literal["first", "second", "both"] | None = field(default=None, compare=False)


@dataclass(frozen=True, repr=False)
class DiffReport(Shown):
    """What `diff` found. A per-rank value is named `name@rank`.

    Attributes:
        differences: Each name that both have, and that differs.
        only_in_first: Names that the second lacks.
        only_in_second: Names that the first lacks.
        same: Names that are identical.
    """

    differences: dict[str, Difference]
    only_in_first: list[str]
    only_in_second: list[str]
    same: list[str]

    @property
    def equal(self) -> bool:
        """Whether the two have the same names, and nothing differs."""
        return not (self.differences or self.only_in_first or self.only_in_second)

    def __bool__(self) -> bool:
        raise UnsupportedValueError("a diff's truth would be ambiguous; test its .equal")

    def _display(self, folded: bool = True) -> Display:
        lone = [
            _Row(label, len(names), f"only in the {side}")
            for side, only in (("first", self.only_in_first), ("second", self.only_in_second))
            for label, names in _groups(dict.fromkeys(only), folded).items()
        ]
        rows = sorted([*lone, *_rows(self.differences, folded)], key=lambda row: not row.nonfinite)
        total = sum(row.members for row in rows)
        sides = Counter(d.nonfinite for d in self.differences.values())
        facts = [("identical", f"{len(self.same):,}")]
        facts += [(f"NaN or inf in {side}", f"{n:,}") for side, n in sides.items() if side]
        header = ["name", "count", "difference", "max abs", "relative", "NaN or inf in"]
        shown = [True, total > len(rows), True, True, True, any(sides)]
        return Display(
            "Equal" if self.equal else count(total, "difference"),
            facts,
            list(compress(header, shown)),
            [list(compress(row, shown)) for row in rows],
        )


class _Row(NamedTuple):
    label: str
    members: int
    detail: str
    max_abs: str = ""
    relative: str = ""
    nonfinite: str = ""


def _rank(difference: Difference) -> tuple[float, float]:
    """Greater is worse. What has no measure, such as another shape, is as bad as can be."""
    if difference.relative is None or difference.max_abs is None:
        return math.inf, math.inf
    return difference.relative, difference.max_abs


def _groups(kinds: Mapping[str, Hashable], folded: bool) -> dict[str, list[str]]:
    return fold(kinds) if folded else {name: [name] for name in kinds}


def _rows(differences: dict[str, Difference], folded: bool) -> Iterator[_Row]:
    """Worst first. Layers that differ in the same way share a row, but their worst has its own."""

    def kind(d: Difference) -> Hashable:
        if d.relative is None:
            return d.detail
        return d.nonfinite, d.kind == "dtype" and d.detail.partition(", ")[0]  # the two dtypes

    ranks = {name: _rank(d) for name, d in differences.items()}
    groups = _groups({name: kind(d) for name, d in differences.items()}, folded)
    worst = {label: max(names, key=ranks.__getitem__) for label, names in groups.items()}
    for label in sorted(groups, key=lambda label: ranks[worst[label]], reverse=True):
        names, first = groups[label], worst[label]
        parts = {label: names}
        if len({differences[name] for name in names}) > 1:
            parts = {first: [first], **fold({name: None for name in names if name != first})}
        for part, members in parts.items():
            yield _row(part, [differences[name] for name in members])


def _row(label: str, members: list[Difference]) -> _Row:
    most = max(members, key=lambda d: d.changed or 0)
    if most.relative is None:
        return _Row(label, len(members), most.detail, nonfinite=most.nonfinite or "")
    bound = "≤ " * (len(set(members)) > 1)
    relative, max_abs = (f"{bound}{max(c):.3g}" for c in zip(*map(_rank, members), strict=True))
    detail = most.detail + " at most" * (len({d.changed for d in members}) > 1)
    return _Row(label, len(members), detail, max_abs, relative, most.nonfinite or "")


def diff(
    path: Source,
    other: Source,
    *,
    select: Select = None,
    rename: Rename = None,
    client: Client | None = None,
    storage_options: StorageOptions = None,
    dst_storage_options: StorageOptions = None,
    progress: Progress = None,
) -> DiffReport:
    """Compare two checkpoints of any formats and shardings, in bounded memory.

    Args:
        path: The first checkpoint, as for `load_sharded`.
        other: The second.
        select: The names to compare: one or more patterns, or a function of the name.
        rename: Maps the first's names to the second's, as a function or a dict of prefixes.
        client: A `distributed.Client` whose workers do the work, instead of this process's threads.
        storage_options: Settings and credentials for the first's URL.
        dst_storage_options: The same for the second. By default, `storage_options`.
        progress: True for a bar, or a function of bytes done and bytes in all.
    """
    selection = Selection(select, rename)
    ours = contents_of(path, storage_options)
    theirs = contents_of(other, second_options(dst_storage_options, storage_options))
    other_tree = theirs.with_values(selection if rename is None else Selection())
    if rename is None:
        selection.prune(other_tree)  # a pattern may match in either
    first = dict(named_leaves(ours.view(selection)))
    second = dict(named_leaves(other_tree, lambda name: name in first or selection.covers(name)))
    pairs = {name: (leaf, second[name]) for name, leaf in first.items() if name in second}
    comparable = list(dict.fromkeys(pair for pair in pairs.values() if _same_shape(*pair)))
    windows = [
        _Window(number, a, b, box)
        for number, (a, b) in enumerate(comparable)
        for box in comparison_boxes(a, b, Box.whole(a.shape))
    ]
    work = [
        Work(partial(_compare, batch), sum(window.nbytes for window in batch))
        for batch in batched(windows, lambda window: window.nbytes, ours.store.task_bytes)
    ]
    with reporting(progress, "diff", sum(task.nbytes for task in work)) as advance:
        threads = min(ours.store.read_threads, theirs.store.read_threads, 8)
        results = run("diff", work, threads=threads, client=client, advance=advance)
    gaps: dict[tuple[Array, Array], Gap] = defaultdict(Gap)
    for number, gap in (result for batch in results for result in batch):
        gaps[comparable[number]] = gaps[comparable[number]].plus(gap)
    found = {
        name: _tensor_difference(a, b, gaps[a, b]) if _same_shape(a, b) else _other_difference(a, b)
        for name, (a, b) in pairs.items()
    }
    return DiffReport(
        differences={name: difference for name, difference in found.items() if difference},
        only_in_first=[name for name in first if name not in second],
        only_in_second=[name for name in second if name not in first],
        same=[name for name, difference in found.items() if difference is None],
    )


def _same_shape(first: object, second: object) -> bool:
    return isinstance(first, Array) and isinstance(second, Array) and first.shape == second.shape


class _Window(NamedTuple):
    number: int  # of the pair, which stands for it in a worker's reply
    first: Array
    second: Array
    box: Box

    @property
    def nbytes(self) -> int:
        return self.box.volume * self.first.dtype.itemsize


def _compare(windows: list[_Window], advance: Advance) -> list[tuple[int, Gap]]:
    gaps = []
    for window in windows:
        gaps.append((window.number, gap_in(window.first, window.second, window.box)))
        advance(window.nbytes)
    return gaps


def _tensor_difference(first: Array, second: Array, gap: Gap) -> Difference | None:
    retyped = first.dtype != second.dtype
    if not gap.changed and not retyped:
        return None
    detail = f"{gap.changed:,} of {count(math.prod(first.shape), 'element')}"
    if retyped:
        detail = f"{first.dtype.name} → {second.dtype.name}, {detail}"
    kind: Literal["data", "dtype"] = "dtype" if retyped else "data"
    if "opaque" in (first.dtype.family, second.dtype.family):
        return Difference(kind, detail, gap.changed)
    relative = gap.norm / gap.reference_norm if gap.reference_norm else math.inf
    if math.isinf(gap.largest) or not gap.largest:
        relative = gap.largest
    side = _side(gap.nonfinite_in_first, gap.nonfinite_in_second)
    return Difference(kind, detail, gap.changed, gap.largest, relative, side)


def _side(in_first: bool, in_second: bool) -> Literal["first", "second", "both"] | None:
    if in_first:
        return "both" if in_second else "first"
    return "second" if in_second else None


def _is_nonfinite(value: object) -> bool:
    if isinstance(value, np.generic):  # a bfloat16 is no np.floating, so ask its dtype
        is_float = dtypes.of_numpy(np.asarray(value).dtype).family in ("float", "complex")
        return is_float and not np.isfinite(value)
    return isinstance(value, float | complex) and not np.isfinite(value)


def _other_difference(first: Tree, second: Tree) -> Difference | None:
    tensors = [isinstance(leaf, Array) for leaf in (first, second)]
    if all(tensors):
        return Difference(
            "shape", f"shape {format_shape(first.shape)} → {format_shape(second.shape)}"
        )
    if not any(tensors) and len({values.canonical(values.encode(v)) for v in (first, second)}) == 1:
        return None
    words = ("a tensor" if isinstance(leaf, Array) else summary(leaf) for leaf in (first, second))
    side = _side(_is_nonfinite(first), _is_nonfinite(second))
    return Difference("value", " → ".join(words), nonfinite=side)
