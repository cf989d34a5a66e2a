"""A graph under construction, with the type and shape of each of its values."""

from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from optimizer.graph.proto.read import subgraph_protos

# Attributes that became inputs, and the opset in which they did. Kept apart from the product's table on purpose.
_INPUTS_SINCE = {"Clip": 11, "Pad": 11, "ReduceSum": 13, "Slice": 10, "Split": 13, "Squeeze": 13, "Unsqueeze": 13}
_SPECIAL = (0, 1, -1, 2, 0.5, 3, 6, -0.0, 1e-9, 1.0001)


class Unfit(Exception):
    """A step does not suit the graph, and another is tried."""


class Var(NamedTuple):
    name: str
    dtype: np.dtype
    shape: tuple
    """Of sizes and names of sizes."""

    @property
    def rank(self):
        return len(self.shape)


def need(condition):
    if not condition:
        raise Unfit


def all_graphs(graph):
    yield graph
    for node in graph.node:
        for body in subgraph_protos(node):
            yield from all_graphs(body)


def rename(graph, new_name):
    for each in all_graphs(graph):
        for named in (*each.input, *each.output, *each.initializer, *each.value_info):
            named.name = new_name(named.name)
        for node in each.node:
            node.input[:] = [name and new_name(name) for name in node.input]
            node.output[:] = [name and new_name(name) for name in node.output]


def inferred(model, follow_values=False):
    try:
        return onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True, data_prop=follow_values)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        raise Unfit from None


def typed_values(model):
    """The main graph's tensors of known rank. Raises `Unfit` if the graph is not valid."""
    graph = inferred(model).graph
    found = {}
    for info in (*graph.input, *graph.value_info, *graph.output):
        tensor = info.type.tensor_type
        if tensor.elem_type and tensor.HasField("shape"):
            shape = tuple(dim.dim_value if dim.HasField("dim_value") else dim.dim_param for dim in tensor.shape.dim)
            need(all(isinstance(size, str) or size >= 0 for size in shape))
            found[info.name] = Var(info.name, helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape)
    return found


class Builder:
    def __init__(self, rng, model):
        self.rng = rng
        self.arrays = np.random.default_rng(rng.getrandbits(32))
        self.model = model
        self.values = typed_values(model)
        self._serial = 0

    @property
    def graph(self):
        return self.model.graph

    @property
    def opset(self):
        return next(entry.version for entry in self.model.opset_import if not entry.domain)

    def attempt(self, step, *arguments):
        """Take a step, and undo it if it leaves the graph invalid."""
        before = self.model.SerializeToString()
        try:
            step(self, *arguments)
            self.values = typed_values(self.model)
        except (Unfit, ValueError, IndexError, OverflowError):  # numpy or protobuf refused what was drawn
            self.model.ParseFromString(before)
            return False
        return True

    def choice(self, options):
        need(len(options))
        return self.rng.choice(list(options))

    def chance(self, probability):
        return self.rng.random() < probability

    def fresh(self, stem):
        self._serial += 1
        return f"{stem}_{self._serial}"

    def pick(self):
        """Mostly the newest value, so that chains form."""
        made = [self.values[node.output[0]] for node in self.graph.node[-1:] if node.output[0] in self.values]
        return made[0] if made and self.chance(0.75) else self.choice(self.values.values())

    def axis(self, rank):
        return self.choice(range(-rank if self.opset >= 11 else 0, rank))

    def axes(self, rank):
        need(rank)
        chosen = self.rng.sample(range(rank), self.rng.randint(1, min(rank, 2)))
        return [axis - rank * (self.opset >= 11 and self.chance(0.3)) for axis in chosen]

    def input(self, dtype, shape):
        name = self.fresh("in")
        self.graph.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape))
        return name

    def constant(self, content, dtype=np.int64):
        name = self.fresh("c")
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(content).astype(dtype), name))
        return name

    def random_array(self, dtype, shape):
        need(all(isinstance(size, int) for size in shape))
        if dtype.kind == "b":
            return self.arrays.random(shape) < self.choice([0, 0.5, 1])
        if self.chance(0.35):
            return np.full(shape, self.choice(_SPECIAL))
        return self.arrays.standard_normal(shape) if dtype.kind == "f" else self.arrays.integers(-3, 5, shape)

    def weight(self, dtype, shape):
        return self.constant(self.random_array(dtype, shape), dtype)

    def operand_for(self, x):
        """Something that broadcasts with x: a constant, an input, or a value that is already there."""
        peers = [var.name for var in self.values.values() if var[1:] == x[1:]]
        if self.chance(0.25):
            return self.choice(peers)
        shape = [size if self.chance(0.4) else 1 for size in x.shape[self.rng.randint(0, x.rank) :]]
        if self.chance(0.12):
            shape = [self.choice([1, 2]), *(3 if size == 1 else size for size in x.shape)][-5:]
        if self.chance(0.15) and not any(str(size).startswith("unk") for size in shape):
            return self.input(x.dtype, shape)
        return self.weight(x.dtype, [size if isinstance(size, int) else 1 for size in shape])

    def op(self, op, *inputs, outputs=1, **attributes):
        names = [self.fresh("t") for _ in range(outputs)]
        attributes = {key: value for key, value in attributes.items() if value is not None}
        need(all(value != [] for value in attributes.values()))
        need(onnx.defs.has(op, self.opset))
        self.graph.node.append(helper.make_node(op, [getattr(x, "name", x) for x in inputs], names, **attributes))
        return names[0] if outputs == 1 else names

    def op_with_operands(self, op, x, operands, **attributes):
        """For an op whose `operands` are attributes in old opsets and inputs in new ones."""
        if self.opset < _INPUTS_SINCE.get(op, 18):
            return self.op(op, x, **operands, **attributes)
        dtypes = {name: x.dtype if name in ("min", "max", "value") else np.int64 for name in operands}
        inputs = ["" if value is None else self.constant(value, dtypes[name]) for name, value in operands.items()]
        return self.op(op, x, *inputs, **attributes)
