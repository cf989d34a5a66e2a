"""Random models that compute with their own shapes, as exported ones do."""

import itertools
from random import Random

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

from tests.harness import run

END = 2**63 - 1
SIZES = [(2, 3), (5, 2), (1, 1), (1, 4), (3, 1), (0, 2), (3, 0), (4, 4)]


class Program:
    """Tensors are (name, rank) pairs; sizes are names of int64 vectors of one element."""

    def __init__(self, seed):
        self.random = Random(seed)
        self.opset = self.random.choice([13, 17])
        self.nodes, self.constants, self.names = [], [], (f"v{i}" for i in itertools.count())
        self.tensors, self.sizes = [("x", 3), ("y", 2)], []
        steps = [getattr(self, name) for name in dir(self) if name.startswith("add_")]
        for _ in range(self.random.randint(2, 6)):
            tensor = self.random.choice(steps)(*self.random.choice(self.tensors[-3:]))
            self.tensors.append(tensor)

    def model(self):
        inputs = [
            helper.make_tensor_value_info("x", TensorProto.FLOAT, ["n", "m", 4]),
            helper.make_tensor_value_info("y", TensorProto.FLOAT, ["m", "n"]),
        ]
        names = [name for name, _ in self.tensors[2:]] + [self.op("Shape", self.tensors[-1][0]), self.size()]
        outputs = [ValueInfoProto(name=name) for name in dict.fromkeys(names) if name[0] == "v"]
        graph = helper.make_graph(self.nodes, "program", inputs, outputs, self.constants)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", self.opset)])

    def op(self, op, *inputs, **attributes):
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(helper.make_node(op, names, [next(self.names)], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, content):
        self.constants.append(numpy_helper.from_array(np.asarray(content), "c" + next(self.names)))
        return self.constants[-1].name

    def dim(self, name, axis):
        shape = self.op("Shape", name)
        if self.random.random() < 0.5:
            return self.op("Unsqueeze", self.op("Gather", shape, axis), [0])
        return self.op("Slice", shape, [axis], [axis + 1])

    def size(self, depth=2):
        choose = self.random.choice
        kind = choose(["dim", "dim", "old", "number", "arithmetic", "divide", "where", "cast"] if depth else ["dim"])
        name, rank = choose(self.tensors)
        if kind == "number":
            return self.constant([choose([-2, -1, 0, 1, 2, 3])])
        if kind == "arithmetic":
            size = self.op(choose(["Add", "Sub", "Mul", "Min", "Max"]), self.size(depth - 1), self.size(depth - 1))
        elif kind == "divide":
            op, attributes = choose([("Div", {}), ("Mod", {}), ("Mod", {"fmod": 1})])
            size = self.op(
                op, self.op("Sub", self.size(depth - 1), [choose([0, 3])]), [choose([2, 3, -2])], **attributes
            )
        elif kind == "where":
            a, b = self.size(depth - 1), self.size(depth - 1)
            size = self.op("Where", self.op(choose(["Equal", "Less", "GreaterOrEqual"]), a, b), self.size(0), a)
        elif kind == "cast":
            to = choose([TensorProto.INT32, TensorProto.UINT8, TensorProto.BOOL, TensorProto.FLOAT])
            size = self.op("Cast", self.op("Cast", self.size(depth - 1), to=to), to=TensorProto.INT64)
        else:
            size = choose(self.sizes) if kind == "old" and self.sizes else self.dim(name, self.random.randrange(rank))
        self.sizes.append(size)
        return size

    def count(self):
        return self.op("Min", self.op("Abs", self.size()), [6])

    def add_slice(self, name, rank):
        axis = self.random.randrange(rank)

        def bound():
            from_end = self.op("Sub", self.dim(name, axis), [self.random.randint(0, 2)])
            return self.random.choice([self.size(), from_end, [0], [1], [-1], [-2], [2], [2**62], [-END]])

        return self.op("Slice", name, bound(), bound(), [axis], [self.random.choice([1, 1, 1, 2, -1])]), rank

    def add_reshape(self, name, rank):
        dims = [self.dim(name, axis) for axis in range(rank)]
        if self.random.random() < 0.5:
            self.random.shuffle(dims)
        if rank > 1 and self.random.random() < 0.5:
            at = self.random.randrange(rank - 1)
            dims[at : at + 2] = [self.op("Mul", *dims[at : at + 2])]
        if rank < 4 and self.random.random() < 0.3:
            dims.insert(self.random.randint(0, len(dims)), [1])
        if self.random.random() < 0.4:
            dims[self.random.randrange(len(dims))] = [-1]
        attributes = {"allowzero": 1} if self.opset > 13 and self.random.random() < 0.3 else {}
        return self.op("Reshape", name, self.op("Concat", *dims, axis=0), **attributes), len(dims)

    def add_expand(self, name, rank):
        dims = [self.random.choice([self.dim(name, axis), [1]]) for axis in range(rank)]
        target = self.op("Concat", self.random.choice([self.count(), [2]]), *dims, axis=0)
        return self.op("ReduceSum", self.op("Expand", name, target), [-1], keepdims=0), rank

    def add_pad(self, name, rank):
        pads = [[0]] * (2 * rank)
        pads[self.random.randrange(2 * rank)] = self.count()
        return self.op("Pad", name, self.op("Concat", *pads, axis=0)), rank

    def add_concat(self, name, rank):
        return self.op("Concat", name, self.op("Neg", name), axis=self.random.randrange(-rank, rank)), rank

    def add_transpose(self, name, rank):
        return self.op("Transpose", name, perm=self.random.sample(range(rank), rank)), rank

    def add_range(self, name, rank):
        start, limit = (self.op("Squeeze", self.size(1), [0]) for _ in range(2))
        counted = self.op("Cast", self.op("Range", start, limit, self.random.choice([1, 2, -1])), to=TensorProto.FLOAT)
        return self.op("Add", self.op("ReduceSum", name, [-1]), counted), rank

    def add_broadcast(self, name, rank):
        other = self.op("ConstantOfShape", self.random.choice([self.count(), self.dim(name, rank - 1)]))
        return self.op("Add", name, other), rank

    def add_pool(self, name, rank):
        kernel, stride = self.random.randint(1, 3), self.random.randint(1, 3)
        pads = [self.random.randrange(kernel) for _ in range(2)]
        rows = self.op("Unsqueeze", self.op("Flatten", name, axis=rank - 1), [0])
        settings = {"kernel_shape": [kernel], "strides": [stride], "pads": pads, "ceil_mode": self.random.randint(0, 1)}
        return self.op("MaxPool", rows, **settings), 3


class GridProgram(Program):
    """Reads or writes x through indices that count along the axes of a grid, in order or not."""

    def __init__(self, seed):
        self.random, self.opset = Random(seed), 17
        self.nodes, self.constants, self.names = [], [], (f"v{i}" for i in itertools.count())
        self.tensors, self.sizes = [("x", 3), ("y", 2)], []
        choose, depth = self.random.choice, self.random.randint(1, 3)
        axes = choose([range(depth)] * 4 + [self.random.sample(range(depth), depth)])
        columns = [self.counter(axis, place, depth) for axis, place in enumerate(axes)]
        flat = columns[0]
        for axis, column in enumerate(columns[1:], 1):
            flat = self.op("Add", self.op("Mul", flat, self.dim("x", axis)), column)
        grid = self.op("Shape", flat)
        parts = [self.op("Unsqueeze", self.op("Expand", column, grid), [-1]) for column in columns]
        indices = self.op("Concat", *parts, axis=-1)
        result = self.op("GatherND", "x", indices)
        kind = choose(["read", "write", "flat"])
        if kind == "write":
            result = self.op("ScatterND", "x", indices, self.op("Neg", result))
        elif kind == "flat" and depth == 3:
            result = self.op("Gather", self.op("Reshape", "x", [-1]), flat)
        self.tensors += [(result, depth if kind == "flat" and depth == 3 else 3)]
        if choose([True, False]):  # proves that no size is 0
            self.tensors.insert(2, (self.op("Reshape", "x", [0, 0, -1]), 3))

    def counter(self, axis, place, rank):
        choose = self.random.choice
        if self.random.random() < 0.2:
            return self.constant(np.full((1,) * rank, choose([0, 1, -1])))
        limit = choose([self.dim("x", axis)] * 5 + [self.dim("y", 0), self.constant([2])])
        counted = self.op("Range", choose([0, 0, 0, 0, 1]), self.op("Squeeze", limit, [0]), choose([1] * 7 + [2]))
        return self.op("Reshape", counted, [-1 if each == place else 1 for each in range(rank)])


def working_feeds(model):
    """Inputs at each of the sizes at which the model runs."""
    for n, m in SIZES:
        feeds = {"x": np.arange(n * m * 4.0).reshape(n, m, 4), "y": np.arange(n * m * 1.0).reshape(m, n)}
        feeds = {name: array.astype(np.float32) for name, array in feeds.items()}
        try:
            run(model, feeds)
        except Exception:  # onnxruntime's errors share no other base
            continue
        yield feeds
