"""A checkpoint's statistics, and what their view says."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, get_type_hints

import numpy as np

from zshard.browse.display import Display, Shown, count
from zshard.browse.folding import fold
from zshard.browse.layer_order import in_layer_order
from zshard.browse.parts import parts_of
from zshard.browse.plots.stats import plot_by_layer
from zshard.engine.array import Array
from zshard.engine.progress import Progress, reporting
from zshard.engine.scheduler import check_client
from zshard.engine.statistics import TensorStats, as_real, statistics_of
from zshard.errors import UnknownNameError, listing, nearest, needing_extra
from zshard.formats.contents import Contents, named_leaves
from zshard.formats.quantized import Quantization
from zshard.geometry.box import Shape
from zshard.spec.dtypes import DType
from zshard.tree import trees
from zshard.tree.selection import Select, Selection
from zshard.tree.trees import Tree

if TYPE_CHECKING:
    import pandas
    from distributed import Client
    from matplotlib.axes import Axes

FEW_TENSORS = 8  # a plot has a colour for each
_RANK = re.compile("@[0-9]+(?=/|$)")


class Kind(NamedTuple):
    shape: Shape
    dtype: DType
    in_optimizer: bool

    @property
    def has_trend(self) -> bool:
        """False for counters, random states and single numbers, which would swamp the weights."""
        return self.dtype.family not in ("bool", "int") and math.prod(self.shape) > 1


class Stats(Shown, Mapping[str, TensorStats]):
    """What `Checkpoint.stats` found: a mapping from each tensor's name to its statistics.

    A per-rank tensor is named `name@rank`. Tensors that hold no numbers are left out.
    """

    def __init__(
        self, contents: Contents, arrays: Mapping[str, Array], found: Mapping[Array, TensorStats]
    ) -> None:
        self._path = contents.store.url
        self._records = {name: found[array] for name, array in arrays.items() if array in found}
        self._skipped = [name for name in arrays if name not in self._records]
        # What a tensor is shows in the names beside it, which `select=` may have left out.
        leaves = {trees.name_of(path): leaf for path, leaf in trees.leaves(contents.tree)}
        unranked = {name: _RANK.sub("", name) for name in self}
        parts = parts_of({unranked[name]: arrays[name] for name in self} | leaves)
        in_optimizer = {name for part in parts if part.role == "optimizer" for name in part.leaves}
        self._kinds = {
            name: Kind(arrays[name].shape, arrays[name].dtype, unranked[name] in in_optimizer)
            for name in self
        }
        weights = Quantization(leaves).weights
        self._quantized = [name for name in self._records if arrays[name].name in weights]

    def __getitem__(self, name: str) -> TensorStats:
        if name in self._records:
            return self._records[name]
        if name in self._skipped:
            raise UnknownNameError(
                f"{name!r} has no statistics, since it does not hold plain numbers"
            )
        raise UnknownNameError(f"no tensor is named {name!r}{nearest(str(name), self._records)}")

    def __contains__(self, name: object) -> bool:
        return name in self._records

    def __iter__(self) -> Iterator[str]:
        return iter(self._records)

    def __len__(self) -> int:
        return len(self._records)

    def _ipython_key_completions_(self) -> list[str]:
        return list(self._records)

    def plot(self, statistic: str = "norm", *, ax: Axes | None = None) -> Axes:
        """Draw a statistic by layer: a dot for each tensor and a cross if it is not finite.

        Among many tensors, integers and single numbers get no dot.
        """
        drawn = {*worth_drawing(self._kinds), *self._nonfinite}
        records = {name: self[name] for name in self._layered if name in drawn}
        weights = {name for name, kind in self._kinds.items() if not kind.in_optimizer}
        return plot_by_layer(records, statistic, ax, weights)

    def to_pandas(self) -> pandas.DataFrame:
        """A row for each name, and a column for each statistic."""
        return data_frame((((name,), record) for name, record in self.items()), ["name"])

    @cached_property
    def _layered(self) -> list[str]:
        return sorted(in_layer_order(self), key=lambda name: self._kinds[name].in_optimizer)

    @cached_property
    def _nonfinite(self) -> list[str]:
        """In layer order, but with those last that hold only -inf, as a mask does."""
        if not any(record.nonfinite for record in self.values()):
            return []
        names = (name for name in self._layered if self[name].nonfinite)
        return sorted(names, key=lambda name: self[name].max.real < math.inf)

    def _notes(self) -> list[tuple[str, object]]:
        notes: list[tuple[str, object]] = []
        if self._quantized:
            weights = count(len(self._quantized), "weight")
            notes.append(("quantized", f"{weights}, measured as stored and without their scales"))
        if self._skipped:
            notes.append(("left out", f"{listing(self._skipped, 3)} (not plain numbers)"))
        return notes

    def _display(self, folded: bool = True) -> Display:
        facts: list[tuple[str, object]] = [("path", self._path)]
        title = f"No NaN or infinity in {count(len(self), 'tensor')}"
        if self._nonfinite:
            title = f"NaN or infinity in {len(self._nonfinite):,} of {count(len(self), 'tensor')}"
            facts += self._as_first(self._nonfinite[0])
        # Non-finite tensors come first, and fold only with their like.
        names = dict.fromkeys([*self._nonfinite, *self._layered])
        kinds = {n: (self._kinds[n], bool(self[n].nonfinite), has_nan(self[n])) for n in names}
        groups = fold(kinds) if folded else {name: [name] for name in names}
        rows = [
            [label, len(group), *map(format_number, _together([self[name] for name in group]))]
            for label, group in groups.items()
        ]
        header = ["name", "tensors", *TensorStats._fields]
        return Display(title, [*facts, *self._notes()], header, rows)

    def _as_first(self, name: str) -> list[tuple[str, object]]:
        record, size = self[name], math.prod(self._kinds[name].shape)
        what = "NaN or infinite" if has_nan(record) else "infinite"
        return [
            ("first tensor", name),
            ("its elements", f"{record.nonfinite:,} of {size:,} {what}"),
        ]


def worth_drawing(kinds: Mapping[str, Kind]) -> list[str]:
    weights = [name for name, kind in kinds.items() if kind.has_trend]
    return weights if weights and len(kinds) > FEW_TENSORS else list(kinds)


def has_nan(record: TensorStats) -> bool:
    return record.nonfinite > 0 and math.isnan(record.norm)


def format_number(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:.3g}"


def _together(records: Sequence[TensorStats]) -> TensorStats:
    """The statistics of tensors of one size, taken as one tensor."""
    least, greatest, means, stds, norms, zeros, nonfinite = zip(*records, strict=True)
    mean = means[0] if len(set(means)) == 1 else sum(each / len(means) for each in means)
    spread = math.hypot(*stds, *np.abs([each - mean for each in means])) / math.sqrt(len(records))
    return TensorStats(
        min(least, key=lambda value: value.real),
        max(greatest, key=lambda value: value.real),
        mean,
        math.nan if any(nonfinite) else spread,
        math.hypot(*norms),
        sum(zeros),
        sum(nonfinite),
    )


def data_frame(
    rows: Iterable[tuple[tuple[object, ...], TensorStats]], index: list[str]
) -> pandas.DataFrame:
    with needing_extra("pandas", "to_pandas"):
        import pandas
    table = [(*key, *as_real(record)) for key, record in rows]
    frame = pandas.DataFrame(table, columns=[*index, *TensorStats._fields]).set_index(index)
    # Otherwise one large integer would turn a whole column into objects.
    return frame.astype(get_type_hints(TensorStats))


def tensors_in(tree: Tree) -> dict[str, Array]:
    """A tree's arrays by name, with those that each rank saved for itself."""
    return {name: leaf for name, leaf in named_leaves(tree) if isinstance(leaf, Array)}


def numeric(arrays: Mapping[str, Array]) -> list[Array]:
    """Those that have statistics, with tied ones once."""
    return [array for array in dict.fromkeys(arrays.values()) if array.dtype.family != "opaque"]


def stats(contents: Contents, select: Select, client: Client | None, progress: Progress) -> Stats:
    check_client(client)
    arrays = tensors_in(contents.view(Selection(select)))
    wanted = numeric(arrays)
    with reporting(progress, "stats", sum(array.nbytes for array in wanted)) as advance:
        return Stats(contents, arrays, statistics_of(wanted, client, advance))
