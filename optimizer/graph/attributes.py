"""Node attributes as Python values: numbers, str, Tensor, and tuples of them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import AttributeProto, helper, numpy_helper

from optimizer.graph.blobs import BlobTable
from optimizer.graph.tensor import Tensor


def decode_attribute(attribute: AttributeProto, blobs: BlobTable, subgraphs: Iterator[object] | None = None) -> Any:
    """Each graph in it is taken from `subgraphs`."""
    match attribute.type:
        case AttributeProto.INT:
            return attribute.i
        case AttributeProto.INTS:
            return tuple(attribute.ints)
        case AttributeProto.FLOAT:
            return attribute.f
        case AttributeProto.FLOATS:
            return tuple(attribute.floats)
        case AttributeProto.STRING:
            return attribute.s.decode(errors="surrogateescape")
        case AttributeProto.STRINGS:
            return tuple(text.decode(errors="surrogateescape") for text in attribute.strings)
        case AttributeProto.TENSOR:
            return Tensor.from_proto(attribute.t, blobs)
        case AttributeProto.GRAPH if subgraphs:
            return next(subgraphs)
        case AttributeProto.GRAPHS if subgraphs:
            return tuple(next(subgraphs) for _ in attribute.graphs)
    return attribute


def encode_attribute(name: str, value: Any, kind: int | None) -> AttributeProto:
    """`kind` is the type that the op's schema asks for, which settles empty lists and whole floats."""
    match kind:
        case AttributeProto.INT:
            return AttributeProto(name=name, type=AttributeProto.INT, i=int(value))
        case AttributeProto.INTS:
            return AttributeProto(name=name, type=AttributeProto.INTS, ints=[int(item) for item in value])
        case AttributeProto.FLOAT:
            return AttributeProto(name=name, type=AttributeProto.FLOAT, f=float(value))
        case AttributeProto.FLOATS:
            return AttributeProto(name=name, type=AttributeProto.FLOATS, floats=[float(item) for item in value])
    if isinstance(value, Tensor):
        value = value.array()
    return helper.make_attribute(name, numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value)
