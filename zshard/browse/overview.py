"""What the view of a checkpoint, and of one tensor, says."""

from __future__ import annotations

from dask.utils import format_bytes

from zshard.browse.display import Display, count, fold, format_shape, summary
from zshard.engine.array import Array, arrays_in
from zshard.errors import listing
from zshard.formats.contents import Contents, LargeValue
from zshard.geometry.box import Shape
from zshard.tree import trees

_FACTS_SHOWN = 12


def plain_values(contents: Contents) -> dict[str, object]:
    found = ((trees.name_of(path), leaf) for path, leaf in trees.leaves(contents.tree))
    return {name: leaf for name, leaf in found if not isinstance(leaf, Array)}


def checkpoint_overview(contents: Contents, folded: bool) -> Display:
    arrays = arrays_in(contents.tree)
    nbytes = sum(array.nbytes for array in set(arrays.values()))
    kinds = {name: (a.shape, a.dtype, a.grid.counts) for name, a in arrays.items()}
    rows = []
    for label, names in (fold(kinds) if folded else {name: [name] for name in kinds}).items():
        array = arrays[names[0]]
        shape, chunks = format_shape(array.shape), format_shape(array.grid.counts or (1,))
        size = format_bytes(array.nbytes * len(names))
        rows.append([label, len(names), shape, array.dtype.name, chunks, size])
    saved_by = f", saved by {count(contents.world_size, 'rank')}" if contents.world_size > 1 else ""
    facts: list[tuple[str, object]] = [
        (
            "format",
            "derived from " * contents.is_derived + contents.format + saved_by,
        ),
        ("tensors", f"{len(arrays):,}, {format_bytes(nbytes)}"),
    ]
    if contents.files:
        facts.append(("files", listing(contents.files, 5)))
    if metrics := contents.metrics:
        facts.append(("metrics", _format_metrics(metrics)))
    values = [(f"attrs[{key!r}]", value) for key, value in contents.attrs.items()]
    values += sorted(plain_values(contents).items(), key=lambda pair: pair[0].count("/"))
    shown = [pair for pair in values if pair[0].count("/") < 2 and type(pair[1]) is not LargeValue]
    facts += [(name, summary(value)) for name, value in shown[:_FACTS_SHOWN]]
    if hidden := len(values) - len(shown[:_FACTS_SHOWN]):
        facts.append(("…", f"and {count(hidden, 'more value')}"))
    return Display(
        contents.store.url, facts, ["name", "tensors", "shape", "dtype", "chunks", "size"], rows
    )


def _format_metrics(metrics: dict[str, float]) -> str:
    shown = [f"{name!r}: {value:.6g}" for name, value in metrics.items()][:_FACTS_SHOWN]
    rest = len(metrics) - len(shown)
    return ", ".join(shown) + (f" and {rest:,} more" if rest else "")


def array_overview(name: str, array: Array) -> Display:
    grid = array.grid
    edges = " × ".join(_summary(sizes) for sizes in grid.chunks)
    facts = [
        ("shape", format_shape(array.shape)),
        ("dtype", array.dtype.name),
        ("size", format_bytes(array.nbytes)),
        ("chunks", count(grid.size, "chunk") + (f" of {edges}" if grid.size and edges else "")),
    ]
    return Display(name, facts)


def _summary(sizes: Shape) -> str:
    return str(sizes[0]) if len(set(sizes)) == 1 else f"({min(sizes)} to {max(sizes)})"
