"""`dtype=`: the type that each of a checkpoint's tensors comes out as, in every verb."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from zshard.engine.array import Array
from zshard.errors import MismatchError, UnsupportedValueError, listing, nearest, warn
from zshard.formats.quantized import Scale
from zshard.formats.roles import HOW_TO_DEQUANTIZE, Roles, without_scale
from zshard.spec.dtypes import DType, float_option
from zshard.tree.patterns import Patterns
from zshard.tree.trees import Path, name_of


class Casts(NamedTuple):
    """The tensors that change type, each by its new name and stored type."""

    changes: Mapping[tuple[str, DType], DType]

    def dtype_of(self, path: Path, array: Array) -> DType:
        if not self.changes:
            return array.dtype
        return self.changes.get((name_of(path), array.dtype), array.dtype)


NO_CASTS = Casts({})


class CastRules:
    """A `dtype=` argument: one float type for all, or a dict from patterns to types or None."""

    def __init__(self, dtype: object) -> None:
        self._rules: dict[str, DType | None] = {}
        self._has_patterns = isinstance(dtype, Mapping)
        if isinstance(dtype, Mapping):
            if not all(isinstance(pattern, str) for pattern in dtype):
                raise UnsupportedValueError(
                    f"dtype= takes a dtype, or a dict from patterns to dtypes, not {dtype!r:.200}"
                )
            self._rules = {pattern: float_option(value) for pattern, value in dtype.items()}
        elif dtype is not None:
            self._rules = {"*": float_option(dtype)}

    def apply(self, roles: Roles) -> Casts:
        """Decide each tensor's type. Raises, or warns, before any tensor is read."""
        if not self._rules:
            return NO_CASTS
        chosen = {array.name for _, array in roles.arrays}
        changes: dict[tuple[str, DType], DType] = {}
        quantized: dict[str, None] = {}
        for name, array, pattern in self._matches(roles):
            dtype = self._rules[pattern]
            if dtype is None or dtype == array.dtype:
                continue
            # A pattern that spells out the end of a name asks for that very tensor.
            is_explicit = not pattern.endswith("*")
            if weights := roles.quantization.weights.get(array.name):
                scales = weights[0].scales if is_explicit else _left_out(roles, array, chosen)
                if scales:
                    why = without_scale(name, array, dtype, scales)
                    raise MismatchError(f"dtype= applies no scales: {why}. {HOW_TO_DEQUANTIZE}")
                quantized[name] = None
            elif array.dtype.family == "float" and (is_explicit or _is_weight(roles, array)):
                changes[name, array.dtype] = dtype
        if quantized:
            warn(
                f"dtype= leaves quantized weights and their scales as they are stored: "
                f"{listing(quantized, 3)}. {HOW_TO_DEQUANTIZE}"
            )
        return Casts(changes)

    def _matches(self, roles: Roles) -> list[tuple[str, Array, str]]:
        """Each name and array that some pattern matches, with the first such pattern."""
        patterns = Patterns(self._rules)
        order = {pattern: at for at, pattern in enumerate(self._rules)}
        matched: set[str] = set()
        matches = []
        for name, array in roles.arrays:
            if found := patterns.matching(name):
                matched.update(found)
                matches.append((name, array, min(found, key=order.__getitem__)))
        if self._has_patterns:
            _require_matches([pattern for pattern in self._rules if pattern not in matched], roles)
            used = {
                pattern
                for _, array, pattern in matches
                if array.dtype.family == "float"
                or self._rules[pattern] is None
                or array.name in roles.quantization.weights
            }
            if idle := [pattern for pattern in self._rules if pattern not in used]:
                warn(
                    f"dtype= has patterns that apply to no tensor: {listing(idle)}. The first "
                    "pattern that matches wins, and only floating-point tensors are cast"
                )
        return matches


def _is_weight(roles: Roles, array: Array) -> bool:
    return array.name not in roles.counters and array.name not in roles.quantization.companions


def _left_out(roles: Roles, array: Array, chosen: set[str]) -> list[Scale]:
    """The scales that `select=` took from an FP8 weight, which then looks like any other float."""
    lacking = roles.lacking_scales(array, chosen) if array.dtype.is_float8 else []
    return [scale for scale in lacking if not isinstance(scale.leaf, float)]


def _require_matches(unmatched: list[str], roles: Roles) -> None:
    if unmatched:
        names = [name for name, _ in roles.arrays]
        hint = nearest(unmatched[0].strip("*"), names) or f", such as {listing(names[:3])}"
        raise MismatchError(
            f"dtype= has patterns that match nothing: {listing(unmatched)}. A pattern must match "
            f"the whole name of a tensor, once it is selected and renamed{hint if names else ''}"
        )
