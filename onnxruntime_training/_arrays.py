"""NumPy arrays as the plain memory that the extension module takes and gives."""

from typing import Any

import numpy as np
import numpy.typing as npt
from onnx import helper

Array = npt.NDArray[Any]
Plain = tuple[int, list[int], bytes]


def to_plain(array: Array) -> Plain:
    return helper.np_dtype_to_tensor_dtype(array.dtype), list(array.shape), array.tobytes()


def from_plain(plain: Plain) -> Array:
    element_type, shape, contents = plain
    dtype = helper.tensor_dtype_to_np_dtype(element_type)
    return np.frombuffer(bytearray(contents), dtype).reshape(shape)
