"""What the view of a checkpoint, and of one tensor, says."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from itertools import islice

from dask.utils import format_bytes

from zshard.browse.display import Display, Row, Section, count, format_shape, summary
from zshard.browse.folding import fold
from zshard.browse.grid_picture import picture, thumbnail
from zshard.browse.indexing import read_index
from zshard.browse.markup import Pictured
from zshard.browse.parts import Part, count_parameters, parts_of, trained_names
from zshard.browse.training import Training, with_settings
from zshard.engine.array import Array, arrays_in
from zshard.engine.planner import cost_of
from zshard.errors import listing
from zshard.formats.contents import Contents, LargeValue
from zshard.geometry.box import Box, Shape
from zshard.storage.waiting import best_effort
from zshard.tree import trees

_FACTS_SHOWN = 12
_VALUES_SHOWN = 100
_SAMPLED_VALUES, _MOST_SAMPLE_BYTES = 16, 1 << 20
# The most that a view lists to find the stored size.
_MOST_FILES, _MOST_OBJECTS = 20_000, 2_000


def plain_values(contents: Contents) -> dict[str, object]:
    found = ((trees.name_of(path), leaf) for path, leaf in trees.leaves(contents.tree))
    return {name: leaf for name, leaf in found if not isinstance(leaf, Array)}


def checkpoint_overview(contents: Contents, folded: bool) -> Display:
    arrays, values = arrays_in(contents.tree), plain_values(contents)
    # Another format's remote folder may be huge, and a derived tensor may take any time to make.
    is_near = contents.store.is_folder or bool(contents.layout)
    may_read = is_near and not contents.is_derived
    # Tensors come first, and keep their names where a plain value has the same one.
    leaves = arrays | (with_settings(values) if is_near else values) | arrays
    every_part = parts_of(leaves)
    parts = [part for part in every_part if part.arrays]
    training = Training(contents, leaves, may_read)
    first_names = {array: name for name, array in reversed(arrays.items())}
    saved_by = f", saved by {count(contents.world_size, 'rank')}" if contents.world_size > 1 else ""
    kind = "zshard" if contents.layout else contents.format  # `stored` says which layout
    # A few values of a safetensors file cost one small request, wherever it is.
    may_sample = may_read or (contents.format == "safetensors" and not contents.is_derived)
    facts = {
        "format": "derived from " * contents.is_derived + kind + saved_by,
        "tensors": f"{len(arrays):,}, {format_bytes(sum(a.nbytes for a in first_names))}",
        "stored": may_read and _storage(contents, first_names),
        "step": training.step(),
        "learning rate": training.learning_rate(),
        "metrics": _format_metrics(contents.metrics),
        **_totals(every_part, _sample if may_sample else lambda _: None),
    }
    groups = [
        section_of(part, parts, _remark(part), _rows(part.arrays, first_names, folded))
        for part in parts
    ]
    sections, details = _beside_tensors(contents, values, facts["step"] or "")
    return Display(
        contents.store.url,
        [(key, value) for key, value in facts.items() if value],
        ["name", "tensors", "shape", "dtype", "chunks", "size"],
        [row for group in groups for row in group.rows],
        [*groups, *sections],
        details,
    )


def section_of(part: Part, parts: list[Part], remark: str, rows: list[Row]) -> Section:
    """Models start open. Where there is none, all but optimizers do."""
    has_model = any(each.role == "model" for each in parts)
    is_open = len(parts) == 1 or (part.role == "model" if has_model else part.role is None)
    title = part.key or part.role or ("tensors" if len(parts) == 1 else "other tensors")
    return Section(title, remark, rows, is_open)


def _remark(part: Part) -> str:
    return f"{count(len(part.arrays), 'tensor')}, {format_bytes(part.nbytes)}"


def _rows(arrays: dict[str, Array], first_names: Mapping[Array, str], folded: bool) -> list[Row]:
    kinds = {name: (a.grid, a.dtype, first_names[a] != name) for name, a in arrays.items()}
    rows: list[Row] = []
    for label, names in (fold(kinds) if folded else {name: [name] for name in kinds}).items():
        grid, dtype, is_tied = kinds[names[0]]
        chunks = Pictured(format_shape(grid.counts or (1,)), thumbnail(grid))
        size = "tied" if is_tied else format_bytes(arrays[names[0]].nbytes * len(names))
        rows.append([label, len(names), format_shape(grid.shape), dtype.name, chunks, size])
    return rows


def _sample(matrix: Array) -> bytes | None:
    """From the middle row, since the first and the last may be padding."""
    row, length = matrix.shape[0] // 2, min(matrix.shape[1], _SAMPLED_VALUES)
    with best_effort():
        # Some formats inflate a whole tensor to give any of it.
        if cost_of(matrix, [Box((row, 0), (1, length))]).nbytes <= _MOST_SAMPLE_BYTES:
            return read_index(matrix, (row, slice(length)), matrix.dtype, in_task=True).tobytes()
    return None


def _totals(parts: list[Part], sample: Callable[[Array], bytes | None]) -> dict[str, str]:
    """Several models are never summed, since one may be another's average or its teacher."""
    models = [part for part in parts if part.role == "model" and part.arrays]
    optimizers = [part for part in parts if part.role == "optimizer"]
    trained = trained_names(optimizers)
    optimizers = [part for part in optimizers if part.arrays]

    def parameters(model: Part) -> str:
        if (found := count_parameters(model, trained, sample)) is None:
            return "not counted" + ", since weights are packed or quantized" * model.is_whole
        return f"{'' if found.is_exact else 'at most '}{found.number:,}{_rounded(found.number)}"

    def size(part: Part) -> str:
        dtypes = sorted({a.dtype.name for a in part.arrays.values() if a.shape})
        text = format_bytes(part.nbytes) + (f" of {dtypes[0]}" if len(dtypes) == 1 else "")
        return text if part.is_whole else f"{text}, and values that were not read"

    def each(parts: list[Part], texts: Iterable[str]) -> str:
        is_plain = len(parts) == 1 and (parts[0].key == "model" or parts[0].role == "optimizer")
        pairs = zip(parts, texts, strict=True)
        return "; ".join(t if is_plain or not p.key else f"{t} in {p.key!r}" for p, t in pairs)

    return {
        "parameters": each(models, map(parameters, models)),
        "model": each(models, map(size, models)),
        "optimizer": each(optimizers, map(size, optimizers)),
    }


def _rounded(number: int) -> str:
    for unit, word in ((10**12, "trillion"), (10**9, "billion"), (10**6, "million")):
        if number >= unit * 0.9995:
            return f" ({number / unit:.3g} {word})"
    return ""


def _storage(contents: Contents, arrays: Collection[Array]) -> str:
    words = []
    with best_effort():
        if _is_quick_to_list(contents, arrays):
            words.append(format_bytes(contents.stored_bytes()))
    if contents.layout:
        words += [f"{contents.layout} layout", contents.compression or "uncompressed"]
    return ", ".join(words)


def _is_quick_to_list(contents: Contents, arrays: Collection[Array]) -> bool:
    if contents.store.is_folder:
        return next(islice(contents.store.files(), _MOST_FILES, None), None) is None
    if not contents.store.is_writable:
        return False  # a web server is asked for each file's size in turn
    # An object store's listing cannot be stopped half way, so the manifest must vouch for it.
    if contents.layout == "packed":
        return contents.world_size * (contents.store.streams + 1) <= _MOST_OBJECTS
    return contents.world_size + sum(array.grid.size + 1 for array in arrays) <= _MOST_OBJECTS


def _beside_tensors(
    contents: Contents, values: dict[str, object], step: str
) -> tuple[list[Section], list[tuple[str, object]]]:
    """The attributes, plain values and files: as sections, and in a few lines for text."""
    attrs = [
        (key if isinstance(key, str) else summary(key), summary(value))
        for key, value in contents.attrs.items()
    ]
    shallow = [(name, summary(values[name])) for name in islice(_shallow(values), _VALUES_SHOWN)]
    hidden = len(values) - len(shallow)
    rest = [("…", f"and {count(hidden, 'more value')}, in .tree")] if hidden else []
    pair, files = ["name", "value"], [[name] for name in contents.files]
    sections = [
        Section("attrs", f"{len(attrs):,}", attrs, len(attrs) <= _FACTS_SHOWN, pair),
        Section("values", f"{len(values):,}", [*shallow, *rest], False, pair),
        Section("files", f"{len(files):,}", files, False, ["name"]),
    ]
    lines: list[tuple[str, object]] = [
        (f"attrs[{summary(key)}]", summary(value)) for key, value in contents.attrs.items()
    ]
    said = ("step", step.partition(" (")[2].removesuffix(")")) if step else ()
    lines += (line for line in shallow if line[0] not in said)
    if hidden := hidden + len(lines[_FACTS_SHOWN:]):
        lines[_FACTS_SHOWN:] = [("…", f"and {count(hidden, 'more value')}")]
    return sections, [("files", listing(contents.files, 5))] * bool(files) + lines


def _shallow(values: dict[str, object]) -> Iterator[str]:
    """Not the deeper or private ones, nor an optimizer's, which repeat for every parameter."""
    for depth in (0, 1):
        for name, value in values.items():
            is_internal = "param_groups." in name or "/_" in name
            if name.count("/") == depth and not is_internal and type(value) is not LargeValue:
                yield name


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
    return Display(name, facts, picture=picture(grid))


def _summary(sizes: Shape) -> str:
    return str(sizes[0]) if len(set(sizes)) == 1 else f"({min(sizes)} to {max(sizes)})"
