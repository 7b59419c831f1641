"""zshard.average."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, SupportsFloat

from zshard.browse.checkpoint import Checkpoint, Source, contents_of
from zshard.browse.display import count
from zshard.engine.array import Array, located_arrays
from zshard.engine.views.averaging import Mean
from zshard.errors import MismatchError, UnsupportedValueError, listing
from zshard.formats.contents import RankValues
from zshard.formats.counters import counters_in, names_in_models
from zshard.formats.quantized import Quantization
from zshard.storage.locate import StorageOptions
from zshard.tree import trees
from zshard.tree.selection import Selection
from zshard.tree.trees import Path, Tree

_HOW_TO_DROP = "To leave out a tensor or a group, give zshard.open(path).assign({name: None})"
_HOW_TO_CAST = ". To cast it, give ckpt.assign({name: ckpt[name].astype(dtype)})"
_HOW_TO_LIST = "For a manager's steps, give [runs.path(step) for step in runs.steps()]"


def average(
    paths: Iterable[Source],
    weights: Iterable[float] | None = None,
    *,
    storage_options: StorageOptions = None,
) -> Checkpoint:
    """A checkpoint whose floats are the means of those in `paths`, computed as they are read.

    Each mean is summed in float64, and rounded once to the tensor's dtype. Integers, plain
    values, attrs, files and the counters outside a model are those of the last. `weights` has a
    number for each path, and is divided by its sum. The float tensors must agree in name, shape
    and dtype, and none may be quantized.
    """
    sources = _listed(paths)
    if sources is None or any(isinstance(source, int) for source in sources):
        what = f"one {type(paths).__name__}" if sources is None else "of step numbers"
        raise UnsupportedValueError(
            f"paths is a list of paths or opened checkpoints, not {what}. {_HOW_TO_LIST}"
        )
    if not sources:
        raise UnsupportedValueError("average needs at least one checkpoint")
    shares = _shares([1] * len(sources) if weights is None else weights, len(sources))
    terms = []
    for at, (source, share) in enumerate(zip(sources, shares, strict=True)):
        contents = contents_of(source, storage_options)
        tree = contents.with_values(Selection())  # a pickled value may have tensors inside it
        terms.append(_term(f"checkpoint {at + 1} ({contents.store.where()})", share, tree))
    mean = contents.derived(_averaged(tree, terms))
    # The last one's format, layout and metrics, such as its loss, are not those of the average.
    kind = f"an average of {count(len(terms), 'checkpoint')}"
    return Checkpoint(replace(mean, format=kind, layout=None, compression=None, metrics={}))


def _listed(given: Iterable[Tree]) -> list[Tree] | None:
    """None unless it has members in an order, which says which is last and whose each weight is."""
    is_one = isinstance(given, str | bytes | Mapping) or getattr(given, "ndim", 1) == 0
    is_ordered = isinstance(given, Iterable) and not isinstance(given, set | frozenset)
    return list(given) if is_ordered and not is_one else None


def _number(weight: object) -> float:
    with suppress(TypeError, ValueError, OverflowError):  # as from an array of several
        if isinstance(weight, SupportsFloat):
            return float(weight)
    return math.nan


def _shares(weights: Iterable[SupportsFloat], length: int) -> list[float]:
    """The weights over a power of two, which is exact, so that they add up to at most 1."""
    if (given := _listed(weights)) is None:
        raise UnsupportedValueError(
            f"weights is a list of numbers, not one {type(weights).__name__}"
        )
    if len(given) != length:
        raise MismatchError(f"weights has length {len(given)}, but paths has length {length}")
    numbers = list(map(_number, given))
    if not all(0 <= number < math.inf for number in numbers) or not any(numbers):
        raise UnsupportedValueError(
            f"weights are finite numbers, none negative and not all zero, not {listing(given)}"
        )
    exponent = math.frexp(max(numbers))[1] + sum(map(bool, numbers)).bit_length()
    return [math.ldexp(number, -exponent) for number in numbers]


class _Term(NamedTuple):
    """What one checkpoint gives to the average, by name."""

    label: str
    share: float
    arrays: dict[str, Array]
    floats: set[str]
    per_rank: dict[str, RankValues]


def _term(label: str, share: float, tree: Tree) -> _Term:
    leaves = {trees.name_of(path): leaf for path, leaf in trees.leaves(tree)}
    arrays = {name: array for name, (_, array) in located_arrays(tree).items()}
    _require_plain(label, tree, leaves, arrays)
    counters, in_models = counters_in(leaves), names_in_models(leaves)
    floats = {
        name
        for name, array in arrays.items()
        if array.dtype.family in ("float", "complex")
        and (name in in_models or array.name not in counters)
    }
    per_rank = {name: leaf for name, leaf in leaves.items() if type(leaf) is RankValues}
    return _Term(label, share, arrays, floats, per_rank)


def _require_plain(
    label: str, tree: Tree, leaves: Mapping[str, object], arrays: Mapping[str, Array]
) -> None:
    """Refuse tensors whose stored numbers are not their values."""
    nodes = trees.leaves_and_subclasses(tree)
    if names := [trees.name_of(path) for path, node in nodes if trees.is_subclass(node)]:
        raise UnsupportedValueError(
            f"cannot average {listing(names, 3)} in {label}: only a tensor subclass itself knows "
            f"what its inner tensors mean. Load it, and save plain tensors. {_HOW_TO_DROP}"
        )
    quantization = Quantization(leaves)
    quantized = [weight.name for tied in quantization.weights.values() for weight in tied]
    if names := quantized or sorted(quantization.companions):  # the codes may be per-rank values
        raise UnsupportedValueError(
            f"cannot average {listing(names, 3)} in {label}: the mean of quantized codes is not "
            "the mean of their values. For FP8 or MXFP4, give zshard.open(path).dequantize() in "
            f"place of each path. {_HOW_TO_DROP}"
        )
    for name, array in arrays.items():
        dtype = array.dtype
        if dtype.family == "opaque" and (dtype.in_torch or dtype.numpy.kind in "fc"):
            raise UnsupportedValueError(
                f"cannot average {name!r} in {label}: zshard does no arithmetic in {dtype.name}. "
                f"Load it, and save it as a common float type. {_HOW_TO_DROP}"
            )


def _averaged(tree: Tree, terms: Sequence[_Term]) -> Tree:
    """The last term's tree, with a mean in place of each of its floats."""
    last = terms[-1]
    matched = [_matched(term, last) for term in terms]
    # A weight of zero times a NaN would be NaN, so such a term is not read.
    counted = [arrays for arrays, term in zip(matched, terms, strict=True) if term.share]
    shares = [term.share for term in terms if term.share]
    means: dict[tuple[Array, ...], Mean] = {}  # names that are tied in every term stay tied
    names = iter(last.arrays)

    def mean(path: Path, leaf: object) -> object:
        if type(leaf) is RankValues:
            read = partial(_averaged_for_rank, terms, trees.name_of(path))
            return RankValues([range(rank, rank + 1) for rank in leaf], read)
        if not isinstance(leaf, Array) or (name := next(names)) not in last.floats:
            return leaf
        inputs = tuple(arrays[name] for arrays in counted)
        return means.setdefault(inputs, Mean(name, inputs, shares))

    return trees.map_leaves(mean, tree, keep_groups=True)


def _averaged_for_rank(terms: Sequence[_Term], name: str, rank: int) -> Tree:
    """Each rank's own value is averaged with that of the same rank."""
    own = []
    for term in terms:
        tree = {name: term.per_rank[name].get(rank) if name in term.per_rank else None}
        own.append(_term(f"rank {rank} of {term.label}", term.share, tree))
    return _averaged(tree, own)[name]


def _matched(term: _Term, last: _Term) -> dict[str, Array]:
    """A term's floats, under the last term's names."""
    _names_in_common(term, last)
    common = _names_in_common(last, term)
    found = {}
    for name, ours in last.arrays.items():
        if name in last.floats or name in term.floats:
            theirs = found[name] = term.arrays[name if name in term.arrays else common[ours]]
            if (theirs.dtype, theirs.shape) != (ours.dtype, ours.shape):
                can_cast = theirs.shape == ours.shape and theirs.dtype.family == ours.dtype.family
                raise MismatchError(
                    f"cannot average {name!r}: it is {theirs.dtype.name} {theirs.shape} in "
                    f"{term.label}, but {ours.dtype.name} {ours.shape} in {last.label}"
                    f"{_HOW_TO_CAST if can_cast else ''}"
                )
    return found


def _names_in_common(one: _Term, other: _Term) -> dict[Array, str]:
    """Every float must have one. A tied tensor needs no more, since safetensors keeps only one."""
    common = {array: name for name, array in one.arrays.items() if name in other.arrays}
    if missing := [n for n, array in one.arrays.items() if n in one.floats and array not in common]:
        raise MismatchError(
            f"cannot average: {one.label} has {listing(missing, 3)}, and {other.label} does not. "
            f"{_HOW_TO_DROP}"
        )
    return common
