"""Reading foreign pickles without running them.

Nothing that a pickle names is imported. Each name on the allow-list gets a stand-in of ours that
only builds data, and any other name gets one that builds nothing.
"""

from __future__ import annotations

import collections
import io
import pathlib
import pickle
from collections.abc import Callable, Mapping
from functools import partial
from typing import IO, Any

import numpy as np

from zshard.errors import UnsupportedValueError
from zshard.formats.pickled.pickle_bytes import next_pickle
from zshard.spec import dtypes
from zshard.spec.values import TorchValue

Allowed = Mapping[
    str, Callable[[], Any]
]  # each name's stand-in, made anew so no pickle can alter it


class Fields:
    """Stands in for an object: it keeps what the object would have been built from."""

    args: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


def a_class(base: type[Fields] = Fields) -> Callable[[], type]:
    return lambda: type(base.__name__, (base,), {})


def a_function(function: Callable[..., Any]) -> Callable[[], Any]:
    return lambda: lambda *args: function(*args)


class Unknown(Fields):
    """Takes whatever a pickle would do to an object that is not on the list, and keeps none."""

    name = ""
    reason = ""

    def __init__(self, *args: Any, **keywords: Any) -> None: ...

    def _ignore(self, *args: Any) -> None: ...

    append = extend = add = __setitem__ = _ignore


def unknown_in(node: object) -> type[Unknown] | None:
    """The stand-in's class, if the node is an object, class or function that is not on the list."""
    kind = node if isinstance(node, type) else type(node)
    return kind if issubclass(kind, Unknown) else None


def state_of(node: Fields) -> Any:
    """The state of an object that has to be on the list."""
    if unknown := unknown_in(node):
        raise UnsupportedValueError(unknown.reason)
    return node.state


class Namespace(Fields):
    """argparse.Namespace or SimpleNamespace, which is read as a dict."""


class NumpyDType(Fields):
    def resolve(self) -> np.dtype[Any]:
        dtype = np.dtype(str(self.args[0])).newbyteorder(self.state[1])
        if dtype.kind not in "biufcSU":
            raise UnsupportedValueError(
                f"a pickled NumPy value has dtype {dtype}, which zshard does not read"
            )
        return dtype


class NumpyArray(Fields):
    def resolve(self) -> np.ndarray[Any, Any]:
        _, shape, dtype, fortran, data = self.state
        return np.frombuffer(data, dtype.resolve()).reshape(shape, order="F" if fortran else "C")


def _numpy_scalar(dtype: NumpyDType, data: bytes) -> object:
    try:
        resolved = dtype.resolve()
    except UnsupportedValueError:
        return dtype  # which is refused under the scalar's name
    return np.frombuffer(data, resolved)[0] if resolved.itemsize else resolved.type()


def _reconstruct(kind: type, base: type, contents: Any) -> object:
    """How protocols 0 and 1 make an object."""
    return kind(contents) if kind is dict else kind()


def _numpy_from_buffer(data: bytes, dtype: NumpyDType, shape: Any, order: str) -> NumpyArray:
    array = NumpyArray()
    array.state = (1, shape, dtype, order == "F", data)
    return array


def _short_range(*bounds: int) -> range:
    if len(span := range(*bounds)) > 1 << 24:  # a pickle could go on to make a list of it
        raise ValueError("it holds an impossibly long range")
    return span


def _constant(value: Any) -> Callable[[], Any]:
    return lambda: value


_LIGHTNING = (
    "lightning.fabric.utilities.data",
    "lightning.pytorch.utilities.parsing",
    "lightning_fabric.utilities.data",
    "pytorch_lightning.utilities.parsing",
)
# Each is read as its value. A pickle does not say that a class is an enum, so they are listed.
_ENUMS = (
    "signal.Signals",
    *(f"megatron.core.enums.{name}" for name in ("ModelType", "Fp4Recipe", "Fp8Recipe")),
    *(
        f"megatron.core.transformer.enums.{name}"
        for name in ("AttnBackend", "AttnMaskType", "AttnType", "CudaGraphScope", "LayerType")
    ),
    "megatron.core.transformer.enums.ModelType",
    *(f"megatron.core.rerun_state_machine.Rerun{name}" for name in ("Diagnostic", "Mode", "State")),
)
# Built-in types cannot be altered, so they stand for themselves.
_PLAIN: Allowed = {
    **{
        f"builtins.{t.__name__}": _constant(t)
        for t in (set, frozenset, complex, int, float, str, list, dict, bool)
    },
    **{
        f"collections.{t.__name__}": _constant(t)
        for t in (collections.OrderedDict, collections.defaultdict, collections.deque)
    },
    "collections.Counter": a_function(collections.Counter),
    "builtins.range": a_function(_short_range),
    "builtins.xrange": a_function(_short_range),
    "torch.torch_version.TorchVersion": _constant(str),
    "builtins.bytes": a_function(lambda: b""),
    "builtins.bytearray": a_function(lambda data=b"": bytearray(memoryview(data))),
    "_codecs.encode": a_function(lambda text, _: text.encode("latin1")),
    "_io.BytesIO": _constant(io.BytesIO),
    "builtins.object": _constant(None),
    "copyreg._reconstructor": a_function(_reconstruct),
    "argparse.Namespace": a_class(Namespace),
    "types.SimpleNamespace": a_class(Namespace),
    **{f"{module}.AttributeDict": _constant(dict) for module in _LIGHTNING},
    **{name: a_function(lambda value: value) for name in _ENUMS},
    "pathlib.PosixPath": a_function(pathlib.Path),
    "pathlib._local.PosixPath": a_function(pathlib.Path),
    "numpy.dtype": a_class(NumpyDType),
    "numpy.ndarray": _constant(None),
    "numpy._core.multiarray._reconstruct": a_class(NumpyArray),
    "numpy._core.numeric._frombuffer": a_function(_numpy_from_buffer),
    "numpy._core.multiarray.scalar": a_function(_numpy_scalar),
    "torch.Size": a_function(lambda sizes: TorchValue("Size", tuple(map(int, sizes)))),
    "torch.device": a_function(lambda *parts: TorchValue("device", ":".join(map(str, parts)))),
    **{f"torch.{name}": partial(TorchValue, "dtype", name) for name in dtypes.TORCH_NAMES},
}
_OLD_NAMES = {"__builtin__.long": "builtins.int", "__builtin__.unicode": "builtins.str"}


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes], where: str, allowed: Allowed) -> None:
        super().__init__(file, encoding="utf-8")
        self._where, self._allowed = where, allowed

    def find_class(self, module: str, name: str) -> Any:
        full = f"{module}.{name}"
        full = (
            _OLD_NAMES.get(full, full)
            .replace("__builtin__.", "builtins.")
            .replace("copy_reg.", "copyreg.")
            .replace("numpy.core.", "numpy._core.")
        )
        if make := self._allowed.get(full) or _PLAIN.get(full):
            return make()
        reason = (
            f"{self._where} holds a pickled {full!r}, and zshard never runs a pickle. If you trust "
            "the file, load it with torch, and save its tensors and plain values with save_sharded"
        )
        return type("Unknown", (Unknown,), {"name": full, "reason": reason})


def unpickle(
    file: IO[bytes], where: str, allowed: Allowed, persistent: Callable[[Any], Any] | None = None
) -> Any:
    class Unpickler(_Unpickler):
        def persistent_load(self, saved_id: Any) -> Any:
            if persistent is None:
                raise ValueError("it refers to data that it does not hold")
            return persistent(saved_id)

    try:
        data = next_pickle(file)
        # With all of it in its buffer, a damaged frame cannot make the unpickler skip bytes.
        return Unpickler(io.BufferedReader(io.BytesIO(data), len(data)), where, allowed).load()
    except (pickle.UnpicklingError, EOFError, MemoryError, RuntimeError) as error:
        raise ValueError(f"its pickle is cut short or malformed ({error})") from None
