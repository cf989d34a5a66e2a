"""Changes that turn a rule's pattern into its near misses, and move it into subgraphs and functions."""

import numpy as np
import onnx
from onnx import AttributeProto, TensorProto, helper, numpy_helper

from tests.fuzz.builder import all_graphs, inferred, need, rename

_FLOAT_TYPES = (TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.DOUBLE, TensorProto.INT32, TensorProto.INT64)
_WORDS = {
    "approximate": ["none", "tanh"],
    "auto_pad": ["SAME_UPPER", "SAME_LOWER", "VALID", "NOTSET"],
    "mode": ["constant", "edge", "reflect"],
}


def _any_node(b):
    return b.choice([node for graph in all_graphs(b.graph) for node in graph.node])


def _inner_value(b):
    return b.choice([name for node in b.graph.node for name in node.output if name in b.values])


def _tensors(graph):
    for each in all_graphs(graph):
        yield from each.initializer
        yield from (attribute.t for node in each.node for attribute in node.attribute if attribute.HasField("t"))


def expose(b, name):
    if all(info.name != name for info in b.graph.output):
        b.graph.output.add(name=name)


def add_output(b):
    expose(b, _inner_value(b))


def add_reader(b):
    name = b.choice([*b.values, *(tensor.name for tensor in b.graph.initializer)])
    expose(b, b.op(b.choice(["Neg", "Abs", "Shape", "Identity"]), name))


def probe_output(b):
    """Read an output with an op that tells the zeros apart, or tells NaN and infinity from numbers."""
    var = b.choice([b.values[info.name] for info in b.graph.output if info.name in b.values])
    need(var.dtype.kind == "f")
    name = var.name
    for _ in range(b.choice([0, 0, 1, 40])):
        name = b.op("Neg", name)
    expose(b, b.op(b.choice(["Reciprocal", "Reciprocal", "IsNaN"]), name))


def quantize_reads(b):
    """Put pairs of QuantizeLinear and DequantizeLinear before readers, shared or one for each, as quantizers do."""
    need(b.opset >= 10)
    floats = {name for name, var in b.values.items() if var.dtype == np.float32}
    floats |= {each.name for each in b.graph.initializer if each.data_type == TensorProto.FLOAT and len(each.dims) > 1}
    share, is_dedicated = b.choice([0.3, 0.6, 1]), b.chance(0.5)
    scales = {name: b.constant(b.rng.uniform(0.03, 0.08), np.float32) for name in sorted(floats) if b.chance(share)}
    need(scales)
    zero, pairs = b.constant(128, np.uint8), {}
    nodes = list(b.graph.node)
    del b.graph.node[:]
    for node in nodes:
        for index, name in enumerate(node.input):
            if name in scales:
                parameters = scales[name], zero
                if is_dedicated or name not in pairs:
                    pairs[name] = b.op("DequantizeLinear", b.op("QuantizeLinear", name, *parameters), *parameters)
                node.input[index] = pairs[name]
        b.graph.node.append(node)


def compute_input(b):
    """Some kernels crash on an empty intermediate, which has no memory, and not on an empty input."""
    name = b.choice([info.name for info in b.graph.input if info.name in b.values])
    need(b.values[name].dtype.kind == "f")
    computed = b.fresh("t")
    for node in b.graph.node:
        node.input[:] = [computed if each == name else each for each in node.input]
    b.graph.node.insert(0, helper.make_node("Neg", [name], [computed]))


def repeat_node(b):
    node = b.choice(b.graph.node)
    need(all(name in b.values for name in node.output))
    b.graph.node.append(node)
    copy = b.graph.node[-1]
    copy.name, copy.output[:] = "", [b.fresh("t") for _ in node.output]
    if len(copy.input) == 2 and b.chance(0.5):
        copy.input.reverse()
    expose(b, b.op("Identity", copy.output[0]))


def swap_inputs(b):
    node = b.choice([node for node in b.graph.node if 1 < len(node.input) < 5])  # a variance stays positive
    node.input[-2:] = node.input[-2:][::-1]


def rewire(b):
    position = b.choice(range(len(b.graph.node)))
    node = b.graph.node[position]
    index = b.choice(range(len(node.input)))
    later = {name for each in b.graph.node[position:] for name in each.output}
    need(old := b.values.get(node.input[index]))
    node.input[index] = b.choice(
        [var.name for var in b.values.values() if var[1:] == old[1:] and var.name not in later]
    )


def change_op(b):
    kin = [["Add", "Sub", "Mul", "Div", "Max"], ["ReduceMean", "ReduceMax", "ReduceMin"], ["Relu", "Tanh", "Neg"]]
    node = _any_node(b)
    node.op_type = b.choice([op for ops in kin if node.op_type in ops for op in ops])


def change_attribute(b):
    node = _any_node(b)
    need(not node.domain and onnx.defs.has(node.op_type, b.opset))
    name, formal = b.choice(sorted(onnx.defs.get_schema(node.op_type, b.opset).attributes.items()))
    need(name not in ("training_mode", "stash_type", "to", "num_scan_inputs", "group", "kernel_shape"))
    need(name != "saturate")  # onnxruntime refuses it outside float8, unless it happens to merge the Cast away
    old = next((attribute for attribute in node.attribute if attribute.name == name), None)
    if formal.type.value == AttributeProto.INT:
        setting = b.choice([-2, -1, 0, 1, 2] if name in ("axis", "start", "end") else [0, 1])
    elif formal.type.value == AttributeProto.FLOAT:
        setting = b.choice([0.5, 2.0, 1.0, 0.1] + [-1.0] * (name != "epsilon"))
    elif formal.type.value == AttributeProto.INTS and old and old.ints:
        setting = list(old.ints)
        if name == "perm":
            b.rng.shuffle(setting)
        else:
            setting[b.choice(range(len(setting)))] += 1 if name in ("strides", "dilations") else b.choice([-1, 1])
    else:
        setting = b.choice(_WORDS.get(name, []))
    if old is not None:
        node.attribute.remove(old)
    if old is None or b.chance(0.85):
        node.attribute.append(helper.make_attribute(name, setting))


def change_constant(b):
    tensor = b.choice(list(_tensors(b.graph)))
    array = numpy_helper.to_array(tensor).copy()
    need(array.size and array.dtype.kind in "fiub")
    index = b.choice(range(array.size))
    if b.chance(0.3):
        # onnxruntime lets a shape of two axes pass.
        need(not any(node.op_type == "Expand" and node.input[1] == tensor.name for node in b.graph.node))
        array = array.reshape(
            b.choice([(1, *array.shape), (*array.shape, 1), (1,) * 5, (-1,)]) if array.size == 1 else (1, *array.shape)
        )
    elif array.dtype.kind == "b":
        array.flat[index] ^= True
    elif array.dtype.kind == "f":
        array = b.choice([-array, array / 1.01, array + 1e-2, np.zeros_like(array), np.ones_like(array)]).astype(
            array.dtype
        )
    else:
        need(abs(int(array.flat[index])) < 100)
        array.flat[index] = np.array(int(array.flat[index]) + b.choice([-2, -1, 1, 2])).astype(array.dtype)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(array), tensor.name))


def change_float_type(b):
    dtype = b.choice(_FLOAT_TYPES)
    for tensor in _tensors(b.graph):
        if tensor.data_type == TensorProto.FLOAT:
            array = numpy_helper.to_array(tensor)
            need(np.all(abs(array) < 6e4))
            tensor.CopyFrom(numpy_helper.from_array(array.astype(helper.tensor_dtype_to_np_dtype(dtype)), tensor.name))
    for graph in all_graphs(b.graph):
        for info in (*graph.input, *graph.output):
            if info.type.tensor_type.elem_type == TensorProto.FLOAT:
                info.type.tensor_type.elem_type = dtype


def change_opset(b):
    need(not b.model.functions)
    next(entry for entry in b.model.opset_import if not entry.domain).version = b.choice(range(9, 29))


def change_size(b):
    """Make a size dynamic or fixed. A name that ends in a number tells the feeds which size is known to work."""
    dims = [dim for info in b.graph.input for dim in info.type.tensor_type.shape.dim]
    chosen = b.choice(dims)
    if chosen.HasField("dim_value"):
        size, name = chosen.dim_value, f"{b.fresh('n')}_was{chosen.dim_value}"
        for dim in (
            [dim for dim in dims if dim.HasField("dim_value") and dim.dim_value == size] if b.chance(0.5) else [chosen]
        ):
            dim.dim_param = name
    else:
        size, name = b.choice([0, 1, 2, 4]), chosen.dim_param
        for dim in dims:
            if name and dim.dim_param == name:
                dim.dim_value = size


def share_size_name(b):
    dims = [dim for info in b.graph.input for dim in info.type.tensor_type.shape.dim if dim.dim_param]
    b.choice(dims).dim_param = b.choice(dims).dim_param


def add_namesake(b):
    """A second input that is declared like another, and that one reader takes in its place or adds to its operand."""
    inputs = [b.values[info.name] for info in b.graph.input if info.name in b.values]
    named = {size for var in inputs for size in var.shape if isinstance(size, str)}
    reads = [(position, index) for position, node in enumerate(b.graph.node) for index in range(len(node.input))]
    position, index = b.choice(reads)
    node = b.graph.node[position]
    need(var := b.values.get(node.input[index]))
    sizes = {size for size in var.shape if isinstance(size, str)}
    need(var.dtype.kind == "f" and sizes and sizes <= named)
    node.input[index] = twin = b.input(var.dtype, var.shape)
    if var not in inputs or b.chance(0.5):
        node.input[index] = total = b.fresh("t")
        b.graph.node.insert(position, helper.make_node("Add", b.rng.sample([var.name, twin], 2), [total]))


def input_to_constant(b):
    weights = {tensor.name for tensor in b.graph.initializer}
    info = b.choice([info for info in b.graph.input if info.name in b.values and info.name not in weights])
    name, dtype, shape = b.values[info.name]
    b.graph.initializer.append(numpy_helper.from_array(np.asarray(b.random_array(dtype, shape)).astype(dtype), name))
    b.graph.input.remove(info)


def make_overridable(b):
    tensor = b.choice([tensor for tensor in b.graph.initializer if tensor.name not in b.values])
    b.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))


def _take_private_weights(graph):
    inputs = {info.name for info in graph.input}
    taken = [tensor for tensor in graph.initializer if tensor.name not in inputs]
    for tensor in taken:
        graph.initializer.remove(tensor)
    return taken


def use_constant_nodes(b):
    for tensor in _take_private_weights(b.graph):
        b.graph.node.insert(0, helper.make_node("Constant", [], [tensor.name], value=tensor))


def use_ir_version_3(b):
    need(not b.model.functions and len(list(all_graphs(b.graph))) == 1)
    b.model.ir_version = 3
    for tensor in b.graph.initializer:
        if tensor.name not in b.values:
            b.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))


def _take_body(b, keep_shapes=False):
    """Move all nodes into a subgraph, whose names may return in the outer graph after it."""
    outputs = list(inferred(b.model).graph.output)
    made = {name for node in b.graph.node for name in node.output}
    need(outputs and all(info.name in made and info.type.HasField("tensor_type") for info in outputs))
    for info in outputs:
        if keep_shapes:
            need(info.name in b.values and all(isinstance(size, int) for size in b.values[info.name].shape))
        else:
            info.type.tensor_type.ClearField("shape")
    weights = _take_private_weights(b.graph) if b.chance(0.5) else []
    body = helper.make_graph(b.graph.node, b.fresh("body"), [], outputs, weights)
    del b.graph.node[:], b.graph.output[:]
    return body


def _expose_results(b, body, results):
    inner = [name for node in body.node for name in node.output if name]
    for index, name in enumerate(results):
        if index == 0 and b.chance(0.3):
            name, source = b.choice(inner), name
            b.graph.node.append(helper.make_node("Identity", [source], [name]))
        if index == 0 or b.chance(0.8):
            expose(b, name)


def wrap_in_if(b):
    then = _take_body(b)
    otherwise = onnx.GraphProto()
    otherwise.CopyFrom(then)
    if b.chance(0.7):
        last = otherwise.output[0]
        otherwise.node.append(helper.make_node("Add", [last.name] * 2, [b.fresh("t")]))
        last.name = otherwise.node[-1].output[0]
    condition = b.constant(b.chance(0.5), bool) if b.chance(0.4) else b.input(np.dtype(bool), [])
    results = b.op("If", condition, outputs=len(then.output), then_branch=then, else_branch=otherwise)
    _expose_results(b, then, np.atleast_1d(results).tolist())


def wrap_in_loop(b):
    """The results become scan outputs, and one input becomes a carried value."""
    source = b.choice([b.values[info.name] for info in b.graph.input if info.name in b.values])
    trips = b.choice([0, 1, 1, 1, 2, 3])
    body = _take_body(b, keep_shapes=trips == 0)  # only a declaration gives an empty scan output its shape
    count, go, state, again, updated = (b.fresh(stem) for stem in ("i", "go", "state", "again", "next"))
    rename(body, lambda name: state if name == source.name else name)
    dtype = helper.np_dtype_to_tensor_dtype(source.dtype)
    info = helper.make_tensor_value_info
    body.input.extend(
        [info(count, TensorProto.INT64, []), info(go, TensorProto.BOOL, []), info(state, dtype, source.shape)]
    )
    body.node.append(helper.make_node("Identity", [go], [again]))
    body.node.append(helper.make_node(b.choice(["Identity", "Neg"]), [state], [updated]))
    body.output.insert(0, info(updated, dtype, None))
    body.output.insert(0, info(again, TensorProto.BOOL, []))
    limits = b.constant(trips), b.constant(True, bool) if b.chance(0.7) else ""
    results = b.op("Loop", *limits, source, outputs=len(body.output) - 1, body=body)
    _expose_results(b, body, results[::-1])


def wrap_in_function(b):
    need(not any(each.overload for each in b.model.functions))  # onnxruntime ignores them in a function's body
    use_constant_nodes(b)
    inputs, outputs = [info.name for info in b.graph.input], [info.name for info in b.graph.output]
    need(outputs and not set(inputs) & set(outputs))
    if all(entry.domain != "fuzz" for entry in b.model.opset_import):
        b.model.opset_import.add(domain="fuzz", version=1)
    function = helper.make_function("fuzz", b.fresh("F"), inputs, outputs, b.graph.node, b.model.opset_import)
    call = helper.make_node(function.name, inputs, outputs, domain="fuzz")
    if (
        attributes := [each for node in function.node for each in node.attribute if not each.HasField("g")]
    ) and b.chance(0.7):
        attribute = b.choice(attributes)
        holder = call.attribute if b.chance(0.6) else function.attribute_proto
        holder.append(attribute)
        holder[-1].name = "setting"
        function.attribute.extend(each.name for each in call.attribute)
        attribute.CopyFrom(AttributeProto(name=attribute.name, type=attribute.type, ref_attr_name="setting"))
    del b.graph.node[:]
    b.graph.node.append(call)
    b.model.functions.append(function)


MUTATIONS = [
    *[change_attribute, change_constant, change_size] * 3,
    *[add_output, add_reader, change_float_type, input_to_constant, compute_input] * 2,
    *[repeat_node, swap_inputs, rewire, change_op, change_opset, make_overridable, use_constant_nodes],
    *[share_size_name, add_namesake, add_namesake],
    quantize_reads,
]
WRAPPERS = [wrap_in_if, wrap_in_if, wrap_in_loop, wrap_in_function]
