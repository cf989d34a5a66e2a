"""Constant tensors, whose values are read only on demand."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from optimizer.graph.blobs import LARGE, Blob, BlobTable

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

DTYPES = frozenset(TensorProto.DataType.values()) - {TensorProto.UNDEFINED}
FLOATS = (TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)
"""The floating-point types that numpy has."""
COMPUTE_FLOATS = frozenset((*FLOATS, TensorProto.BFLOAT16))
"""Those that models compute in. Narrower ones hold quantized values."""
WIDE_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE)
"""The types in which regrouping arithmetic changes only digits that do not matter."""
_ANY_FLOAT = frozenset(number for name, number in TensorProto.DataType.items() if "FLOAT" in name or name == "DOUBLE")
_PACKED_BITS: dict[int, int] = {
    number: int(bits[1])
    for name, number in TensorProto.DataType.items()  # by name, since each release of onnx has more
    if (bits := re.match(r"(?:U?INT|FLOAT)([246])(?!\d)", name))
}


@cache
def numpy_dtype(dtype: int) -> np.dtype[Any]:
    return helper.tensor_dtype_to_np_dtype(dtype)


@cache
def onnx_dtype(dtype: np.dtype[Any]) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))


def is_float(dtype: int) -> bool:
    return dtype in _ANY_FLOAT


def holds_floats(value: Any) -> bool:
    return isinstance(value, np.ndarray) and is_float(onnx_dtype(value.dtype))


def dtype_name(dtype: int) -> str:
    if dtype == TensorProto.STRING:
        return "string"
    return numpy_dtype(dtype).name if dtype in DTYPES else "unknown"


def byte_size(dtype: int, elements: int) -> int:
    """The bytes that so many elements take in a file."""
    return (elements * (_PACKED_BITS.get(dtype) or 8 * numpy_dtype(dtype).itemsize) + 7) // 8


def _is_plain(dtype: int) -> bool:
    """Whether numpy lays the elements out as a file does."""
    return dtype != TensorProto.STRING and dtype not in _PACKED_BITS


class Tensor:
    """An immutable tensor. `dtype`, `shape`, `size` and `nbytes` cost nothing; `array()` reads the values."""

    __slots__ = ("__weakref__", "_array", "_proto", "blob", "dtype", "shape")

    def __init__(
        self, dtype: int, shape: tuple[int, ...], blob: Blob | None = None, proto: TensorProto | None = None
    ) -> None:
        self.dtype = dtype
        self.shape = shape
        self.blob = blob
        self._proto = proto
        self._array: Array | None = None

    @classmethod
    def from_proto(cls, proto: TensorProto, blobs: BlobTable) -> Tensor:
        return cls(proto.data_type, tuple(proto.dims), blobs.find(proto), proto)

    @classmethod
    def from_array(cls, array: Array) -> Tensor:
        tensor = cls(onnx_dtype(array.dtype), array.shape)
        tensor._array = array = np.asarray(array, order="C").view()
        array.flags.writeable = False
        if array.nbytes >= LARGE and _is_plain(tensor.dtype):
            tensor.blob = Blob(array.reshape(-1).view(np.uint8).data, 0, array.nbytes)
        return tensor

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return byte_size(self.dtype, self.size)

    @property
    def stored_bytes(self) -> int:
        """At least what the tensor takes in a file without its name. Integers may be stored in fewer bytes."""
        if self.blob is not None:
            return self.nbytes + 4
        if self._proto is None:  # as a second run will find it, so that both decide alike
            return self.nbytes + 6 + 2 * len(self.shape) + (self.nbytes > 127)
        return self._proto.ByteSize() - len(self._proto.name.encode())

    def strings(self) -> tuple[bytes, ...]:
        """The elements of a string tensor, which need not be valid text."""
        return tuple((self._proto or numpy_helper.from_array(self.array())).string_data)

    def array(self) -> Array:
        """The values, read-only. Those of a tensor on disk are not kept."""
        if self._array is not None:
            return self._array
        if self.blob is None:
            assert self._proto is not None
            self._array = numpy_helper.to_array(self._proto)
            self._array.flags.writeable = False
            return self._array
        if _is_plain(self.dtype):
            return np.frombuffer(self.blob.read(), numpy_dtype(self.dtype)).reshape(self.shape)
        packed = TensorProto(data_type=self.dtype, dims=self.shape, raw_data=bytes(self.blob.read()))
        return numpy_helper.to_array(packed)

    def reshaped(self, shape: Sequence[int]) -> Tensor:
        """The same elements under another shape, without reading them."""
        if self.blob is None:
            return Tensor.from_array(self.array().reshape(shape))
        return Tensor(self.dtype, tuple(shape), self.blob)

    def rows(self, start: int, stop: int) -> Tensor:
        """`self[start:stop]` for bounds within the first axis, without reading it."""
        row = self.nbytes // max(self.shape[0], 1)
        if self.blob is None or not _is_plain(self.dtype) or (stop - start) * row < LARGE:
            return Tensor.from_array(self.array()[start:stop].copy())
        return Tensor(self.dtype, (stop - start, *self.shape[1:]), self.blob.part(start * row, (stop - start) * row))

    def write_to(self, proto: TensorProto, blobs: BlobTable) -> None:
        """Fill `proto` with this tensor, as a stub in `blobs` if it is large."""
        if self._proto is not None:
            proto.CopyFrom(self._proto)
        elif self.blob is None and not _is_plain(self.dtype):
            proto.CopyFrom(numpy_helper.from_array(self.array()))
        else:
            proto.data_type = self.dtype
            proto.dims.extend(self.shape)
            if self.blob is None:
                proto.raw_data = self.array().tobytes()
        if self.blob is not None:
            blobs.make_stub(proto, self.blob)
