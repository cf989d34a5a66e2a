"""A model's twin in a wider type, which shows whether a difference comes from rounding alone."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from optimizer.graph.proto.read import nested_node_protos, subgraph_protos
from tests import harness


def run_widened(model, feeds, narrow=np.float16, wide=np.float32):
    old, new = (helper.np_dtype_to_tensor_dtype(np.dtype(each)) for each in (narrow, wide))
    model = onnx.ModelProto.FromString(model.SerializeToString())
    nodes = [node for holder in (model.graph, *model.functions) for node in nested_node_protos(holder.node)]
    graphs = [model.graph, *(body for node in nodes for body in subgraph_protos(node))]
    attributes = [each for node in nodes for each in node.attribute]
    attributes += [each for function in model.functions for each in function.attribute_proto]
    for tensor in [*(each for graph in graphs for each in graph.initializer), *(each.t for each in attributes)]:
        if tensor.data_type == old:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(wide), tensor.name))
    for attribute in attributes:
        if attribute.name in ("to", "dtype", "setting") and attribute.i == old:
            attribute.i = new
    for info in (info for graph in graphs for info in (*graph.input, *graph.output, *graph.value_info)):
        if info.type.tensor_type.elem_type == old:
            info.type.tensor_type.elem_type = new
    return harness.run(model, {name: x.astype(wide) if x.dtype == narrow else x for name, x in feeds.items()})
