"""bfloat16 and the float8 types, as a plugin for zarr-python."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from zarr.core.dtype.common import HasEndianness, HasItemSize
from zarr.dtype import DataTypeValidationError, ZDType, data_type_registry

from zshard.spec import dtypes


@dataclass(frozen=True, kw_only=True)
class _ExtensionFloat(ZDType[Any, Any], HasEndianness, HasItemSize):
    _zarr_v3_name: ClassVar[str]

    def __init_subclass__(cls, name: str) -> None:
        cls._zarr_v3_name = name
        cls.dtype_cls = type(dtypes.named(name).numpy)

    @classmethod
    def from_native_dtype(cls, dtype: Any) -> Self:
        if type(dtype) is not cls.dtype_cls:
            raise DataTypeValidationError(f"{dtype} is not {cls._zarr_v3_name}")
        return cls()

    def to_native_dtype(self) -> Any:
        native = dtypes.named(self._zarr_v3_name).numpy
        return native if self.endianness == "little" else native.newbyteorder(">")

    @classmethod
    def _from_json_v2(cls, data: Any) -> Self:
        raise DataTypeValidationError(f"Zarr format 2 has no {cls._zarr_v3_name}")

    @classmethod
    def _from_json_v3(cls, data: Any) -> Self:
        if data != cls._zarr_v3_name:
            raise DataTypeValidationError(f"{data} is not {cls._zarr_v3_name}")
        return cls()

    def to_json(self, zarr_format: int) -> Any:
        if zarr_format != 3:
            raise ValueError(f"Zarr format 2 has no {self._zarr_v3_name}")
        return self._zarr_v3_name

    @property
    def item_size(self) -> int:
        return dtypes.named(self._zarr_v3_name).itemsize

    def _check_scalar(self, data: object) -> bool:
        return isinstance(data, int | float | np.generic)

    def cast_scalar(self, data: object) -> Any:
        return self.to_native_dtype().type(data)

    def default_scalar(self) -> Any:
        return self.from_json_scalar("0x0", zarr_format=3)

    def from_json_scalar(self, data: Any, *, zarr_format: int) -> Any:
        if isinstance(data, str) and data.startswith("0x"):
            bits = int(data, 16).to_bytes(self.item_size, "little")
            return np.frombuffer(bits, dtypes.named(self._zarr_v3_name).numpy)[0]
        return self.cast_scalar(float(data))

    def to_json_scalar(self, data: object, *, zarr_format: int) -> str:
        return "0x" + bytes(self.cast_scalar(data).tobytes())[::-1].hex()


class BFloat16(_ExtensionFloat, name="bfloat16"): ...


class Float8E4M3FN(_ExtensionFloat, name="float8_e4m3fn"): ...


class Float8E4M3FNUZ(_ExtensionFloat, name="float8_e4m3fnuz"): ...


class Float8E5M2(_ExtensionFloat, name="float8_e5m2"): ...


class Float8E5M2FNUZ(_ExtensionFloat, name="float8_e5m2fnuz"): ...


class Float8E8M0FNU(_ExtensionFloat, name="float8_e8m0fnu"): ...


def register() -> None:
    for kind in _ExtensionFloat.__subclasses__():
        if kind._zarr_v3_name not in data_type_registry.contents:
            data_type_registry.register(kind._zarr_v3_name, kind)
