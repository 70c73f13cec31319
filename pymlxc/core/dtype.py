"""Element types."""

import enum
import json
from typing import Any

import numpy as np


class DType(enum.Enum):
    """An array's element type. The values are those of mlx-c's `mlx_dtype`."""

    BOOL = 0
    UINT8 = 1
    UINT16 = 2
    UINT32 = 3
    UINT64 = 4
    INT8 = 5
    INT16 = 6
    INT32 = 7
    INT64 = 8
    FLOAT16 = 9
    FLOAT32 = 10
    FLOAT64 = 11
    BFLOAT16 = 12
    COMPLEX64 = 13

    def __init__(self, code: int) -> None:
        name = self._name_.lower()
        # NumPy has no bfloat16, so its bits travel as uint16.
        self.storage: np.dtype[Any] = np.dtype("uint16" if name == "bfloat16" else name)
        self.itemsize: int = self.storage.itemsize
        self.is_floating: bool = "float" in name
        self.is_inexact: bool = self.is_floating or name == "complex64"
        self.is_integer: bool = "int" in name
        kind = "BF" if name == "bfloat16" else name[0].upper()
        self.safetensors_name: str = "BOOL" if name == "bool" else f"{kind}{8 * self.itemsize}"

    def __str__(self) -> str:
        return self.name.lower()

    def __repr__(self) -> str:
        return f"DTYPE_{self.name}"

    def string(self) -> str:
        """MLX's name for it, such as "float32"."""
        return str(self)

    @classmethod
    def parse(cls, value: object) -> "DType":
        """A DType, MLX's name ("float32"), safetensors' ("F32") or a NumPy type, as a DType."""
        if isinstance(value, DType):
            return value
        if isinstance(value, np.dtype | type):
            value = np.dtype(value).name
        if not isinstance(value, str):
            raise TypeError(f"expected a DType, got {type(value).__name__}")
        if value not in _BY_NAME:
            raise ValueError(f"unknown dtype {value!r}; MLX has {', '.join(map(str, cls))}")
        return _BY_NAME[value]

    @classmethod
    def unmarshal_json(cls, raw: str | bytes) -> "DType":
        """Parse a JSON string. Unlike Go's, it returns the DType and refuses an unknown name."""
        return cls.parse(json.loads(raw))


_BY_NAME = {name: dtype for dtype in DType for name in (str(dtype), dtype.safetensors_name)}
BY_CODE = tuple(DType)
HALVES = (DType.FLOAT16, DType.BFLOAT16)


def code(dtype: object) -> int:
    """The `mlx_dtype` of anything that `DType.parse` takes."""
    return DType.parse(dtype)._value_


DTYPE_BOOL = DType.BOOL
DTYPE_UINT8 = DType.UINT8
DTYPE_UINT16 = DType.UINT16
DTYPE_UINT32 = DType.UINT32
DTYPE_UINT64 = DType.UINT64
DTYPE_INT8 = DType.INT8
DTYPE_INT16 = DType.INT16
DTYPE_INT32 = DType.INT32
DTYPE_INT64 = DType.INT64
DTYPE_FLOAT16 = DType.FLOAT16
DTYPE_FLOAT32 = DType.FLOAT32
DTYPE_FLOAT64 = DType.FLOAT64
DTYPE_BFLOAT16 = DType.BFLOAT16
DTYPE_COMPLEX64 = DType.COMPLEX64


def float_dtype(name: str, value: DType | str) -> DType:
    """One of the dtypes that models compute in, given as a `DType` or by name."""
    dtype = value if isinstance(value, DType) else DType.parse(value)
    if dtype not in (DType.FLOAT32, DType.BFLOAT16, DType.FLOAT16):
        raise ValueError(f"{name} must be float32, bfloat16 or float16, got {dtype}")
    return dtype
