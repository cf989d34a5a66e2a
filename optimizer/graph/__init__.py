"""The graph IR, and what is known about ops."""

from optimizer.graph.dims import Dim, Shape
from optimizer.graph.ir import Graph, Model, Node, Value
from optimizer.graph.tensor import Array, Tensor

__all__ = ["Array", "Dim", "Graph", "Model", "Node", "Shape", "Tensor", "Value"]
