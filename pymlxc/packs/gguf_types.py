"""ggml's tensor types and llama.cpp's file types by number, and a tensor as a header lists it."""

import math
import re
from dataclasses import dataclass, field

from pymlxc.common.records import OMITEMPTY

_FLOATS = {"f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64"}


def _numbered(names: str) -> dict[int, str]:
    """Names from 0, with a dash for each number that is not in use."""
    return {number: name for number, name in enumerate(names.split()) if name != "-"}


TENSOR_TYPES = _numbered(
    "f32 f16 q4_0 q4_1 - - q5_0 q5_1 q8_0 q8_1 q2_k q3_k q4_k q5_k q6_k q8_k iq2_xxs iq2_xs "
    "iq3_xxs iq1_s iq4_nl iq3_s iq2_s iq4_xs i8 i16 i32 i64 f64 iq1_m bf16 - - - tq1_0 tq2_0 "
    "- - - mxfp4"
)
FILE_TYPES = _numbered(
    "f32 f16 q4_0 q4_1 - - - q8_0 q5_0 q5_1 q2_k q3_k_s q3_k_m q3_k_l q4_k_s q4_k_m q5_k_s q5_k_m "
    "q6_k iq2_xxs iq2_xs q2_k_s iq3_xs iq3_xxs iq1_s iq4_nl iq3_s iq3_m iq2_s iq2_m iq4_xs iq1_m "
    "bf16 - - - tq1_0 tq2_0 mxfp4_moe"
)


def bits_and_block(name: str) -> tuple[int, int]:
    """A type's nominal bits for a value, and the values in a block, which is 0 if unquantised."""
    bits = int(found[0]) if (found := re.search(r"\d+", name)) else 0
    if re.match(r"q\d_[01]|iq4_nl|mxfp", name):
        return bits, 32
    return bits, 256 if "q" in name else 0


def family(name: str) -> str:
    """go-mlx's word for a type's kind, such as `dense`, `q8`, `qk` or `iq`."""
    if name in _FLOATS:
        return "dense"
    found = re.match(r"q\d|iq|tq|mxfp", name)
    return "qk" if "_k" in name else found[0] if found else ""


@dataclass
class GGUFValidationIssue:
    """Why a tensor could not be read."""

    severity: str = "error"
    code: str = ""
    message: str = ""
    tensor: str = field(default="", metadata=OMITEMPTY)


@dataclass
class GGUFTensorInfo:
    """One tensor of a GGUF file. `shape` has the innermost axis first, as the file does."""

    name: str = ""
    type: int = 0
    type_name: str = field(default="", metadata=OMITEMPTY)
    dtype: str = field(default="", metadata=OMITEMPTY)
    bits: int = field(default=0, metadata=OMITEMPTY)
    block_size: int = field(default=0, metadata=OMITEMPTY)
    shape: list[int] = field(default_factory=list, metadata=OMITEMPTY)
    elements: int = field(default=0, metadata=OMITEMPTY)
    offset: int = field(default=0, metadata=OMITEMPTY)
    quantized: bool = field(default=False, metadata=OMITEMPTY)


def tensor_info(name: str, shape: list[int], kind: int, offset: int) -> GGUFTensorInfo:
    """A header's entry, with what follows from it."""
    type_name = TENSOR_TYPES.get(kind, "")
    bits, block = bits_and_block(type_name)
    dtype = f"ggml_{type_name}" if block else _FLOATS.get(type_name, type_name.replace("i", "int"))
    return GGUFTensorInfo(
        name, kind, type_name, dtype, bits, block, shape, math.prod(shape), offset, bool(block)
    )


def tensor_issues(tensor: GGUFTensorInfo) -> list[GGUFValidationIssue]:
    """What is wrong with its type and shape, under go-mlx's codes."""
    is_ragged = bool(tensor.shape and tensor.block_size and tensor.shape[0] % tensor.block_size)
    faults = (
        (not tensor.type_name, "unknown_tensor_type", f"the type {tensor.type} is unknown"),
        (not tensor.shape, "invalid_tensor_shape", "it has no axes"),
        (0 in tensor.shape, "invalid_tensor_dimension", "an axis is empty"),
        (is_ragged, "tensor_shape_not_block_aligned", "its rows are not whole blocks"),
    )
    return [
        GGUFValidationIssue("error", code, text, tensor.name) for it, code, text in faults if it
    ]
