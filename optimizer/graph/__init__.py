"""The graph IR."""

from optimizer.graph.dims import Dim, Shape
from optimizer.graph.ir import Graph, Model, Node, Value
from optimizer.graph.refusal import Refusal, require
from optimizer.graph.tensor import Array, Tensor

__all__ = ["Array", "Dim", "Graph", "Model", "Node", "Refusal", "Shape", "Tensor", "Value", "require"]
