"""Arrays in and out of Triton's Python stub, whose own conversion works only with numpy 1."""

import ctypes
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

_USED = b"used_dltensor"


def get_input(request: Any, name: str) -> Any:
    return np.from_dlpack(triton.get_input_tensor_by_name(request, name))


def response(name: str, array: Any) -> Any:
    capsule = np.ascontiguousarray(array).__dlpack__()
    tensor = triton.Tensor.from_dlpack(name, capsule)
    # The stub renames the capsule "used_dlpack". numpy knows only DLPack's own name for a used
    # one, and raises when it frees any other.
    ctypes.pythonapi.PyCapsule_SetName(ctypes.py_object(capsule), _USED)
    return triton.InferenceResponse([tensor])
