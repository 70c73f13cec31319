"""DLPack export. The consumer gets a copy in host memory, so it cannot change the array."""

import ctypes

from pymlxc.core import host
from pymlxc.core.arrays import Array
from pymlxc.core.dtype import DType

HOST = (1, 0)  # kDLCPU, device 0
_DTYPE_CODE_OFFSET = 20  # In DLTensor: after the data pointer, the device and ndim.
_BFLOAT = 4


def export(array: Array, copy: bool | None, device: object) -> object:
    if copy is False:
        raise BufferError("an Array is exported only as a copy")
    if device not in (None, HOST):
        raise BufferError(f"an Array is exported to host memory only, not to device {device}")
    capsule = host.stored(array).__dlpack__()
    if array.dtype is DType.BFLOAT16:
        # NumPy has described the bits as uint16.
        signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_uint8.from_address(tensor + _DTYPE_CODE_OFFSET).value = _BFLOAT
    return capsule
