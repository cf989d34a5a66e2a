import warnings
from functools import cache

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper

from optimizer.io.load import load_model
from optimizer.shapes import find_contradiction, infer_node
from tests.optimizer.shapes.programs import Program, working_feeds
from tests.optimizer.shapes.soundness import assert_facts_hold, assert_sound


@given(st.integers(0, 10**6))
def test_random_programs_have_the_inferred_shapes(seed):
    proto = Program(seed).model()
    for feeds in working_feeds(proto):
        assert_sound(proto, feeds)


@given(st.integers(0, 10**6))
def test_inferring_again_settles(seed):
    nodes = load_model(Program(seed).model()).graph.nodes
    changes = [[value for node in nodes for value in infer_node(node)] for _ in range(4)]
    assert changes[-1] == []


@cache
def node_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from onnx.backend.test.case.node import collect_testcases

        return [case for case in collect_testcases() if len(case.model.graph.node) == 1]


def named(infos, items):
    arrays = (numpy_helper.to_array(item) if isinstance(item, onnx.TensorProto) else item for item in items)
    return {info.name: array for info, array in zip(infos, arrays, strict=True)}


@pytest.mark.parametrize("dynamic", [False, True])
def test_onnx_node_cases_have_the_inferred_shapes(dynamic):
    """Small further inputs become constants; the sizes of the rest stay or become symbols."""
    static = 0
    for case in node_cases():
        proto = onnx.ModelProto()
        proto.CopyFrom(case.model)
        proto.ir_version = max(proto.ir_version, 4)
        graph, (inputs, outputs) = proto.graph, case.data_sets[0]
        feeds = named(graph.input, inputs)
        for index, info in reversed(list(enumerate(graph.input))):
            feed = feeds[info.name]
            if index and info.type.HasField("tensor_type") and np.size(feed) <= 8:
                graph.initializer.append(numpy_helper.from_array(np.asarray(feed), info.name))
                del graph.input[index]
            elif dynamic:
                for dim in info.type.tensor_type.shape.dim:
                    dim.dim_param = "?"
        model = load_model(proto)
        assert_facts_hold(model, feeds, named(graph.output, outputs))
        assert find_contradiction(model) is None, case.name
        static += all(value.static_shape is not None for value in model.graph.outputs)
    assert dynamic or static > 0.9 * len(node_cases())
