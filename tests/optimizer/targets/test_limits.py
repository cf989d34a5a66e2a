import numpy as np
import pytest

from optimizer.io.load import load_model
from optimizer.pipeline import load_target
from optimizer.targets.hardware import is_hardware_op
from optimizer.targets.limits import Violation, find_violations
from optimizer.testing import parse


def model(call, x, **weights):
    return load_model(parse(f"g (float[{x}] x) => (float y) {{ y = {call} }}", **weights))


def pool(op, kernel, stride, x="1,4,16,16", extra=""):
    return model(f"{op}Pool<kernel_shape=[{kernel},{kernel}], strides=[{stride},{stride}]{extra}>(x)", x)


def conv(settings="group=1", x="1,4,32,32", w=(4, 4, 3, 3)):
    return model(f"Conv<{settings}>(x, w)", x, w=w)


def assert_reason(found, reason):
    assert [reason in violation.reason for violation in found] == ([True] if reason else []), found


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        (conv("strides=[8,8]", "N,4,H,W", (4, 4, 15, 15)), None),
        (conv(w=(4, 4, 16, 1)), "kernel side is 16"),
        (conv("strides=[9,9]"), "stride is 9"),
        (conv("strides=[1,2]"), "strides differ"),
        (conv("dilations=[2,2]"), "dilation is 2"),
        (conv(x="1,4,8", w=(4, 4, 3)), "1-D, not 2-D"),
        (pool("Max", 3, 2, "N,4,H,W"), None),
        (pool("Average", 3, 2), "no 3x3/2 average"),
        (pool("Average", 5, 3), "no 5x5/3 average"),
        (pool("Average", 1, 2), "no 1x1/2 average"),
        (pool("Max", 2, 2, "1,4,16,15"), "odd, unpadded"),
        (pool("Max", 2, 2, "1,4,16,15", ", pads=[0,0,0,1]"), None),
        (pool("Average", 3, 1, "1,4,5,5", ", pads=[1,1,1,1]"), "excludes padding"),
        (pool("Average", 3, 1, "1,4,5,6", ", pads=[1,1,1,1]"), None),
        (pool("Average", 3, 1, "1,4,5,5", ", pads=[1,1,1,1], count_include_pad=1"), None),
        (pool("Max", 2, 2, "1,4,700,1000"), None),
        (pool("Max", 2, 2, "1,4,702,16"), "higher than 700"),
        (pool("Max", 2, 2, "1,4,16,1002"), "wider than 1000"),
        (pool("Max", 2, 1, extra=', auto_pad="SAME_UPPER"'), "SAME_UPPER"),
        (pool("Max", 2, 2, "1,4,H,W"), "--input-shape"),
    ],
)
def test_vpu(graph, reason):
    assert_reason(
        [each for each in find_violations(graph, load_target("vpu")) if "not fixed" not in each.reason], reason
    )
    assert is_hardware_op(graph.graph.nodes[0], load_target("vpu")) == (reason is None)
    assert not is_hardware_op(graph.graph.nodes[0], load_target("cpu"))
    assert find_violations(graph, load_target("cpu")) == []


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        (model("Relu(x)", "8,8191"), None),
        (model("Softmax(x)", "1,8"), "has no Softmax"),
        (pool("Average", 2, 2), "has no AveragePool"),
        (model("Relu(x)", "9,8"), "batch is 9"),
        (model("MatMul(x, w)", "3,3,8", w=(8, 8)), "batch is 9"),
        (model("MatMul(x, w)", "1,1", w=(1, 65_529)), "'y' is 65,529"),
        (conv(x="1,256,8", w=(4, 256, 3)), None),
        (conv(x="1,4,1,8", w=(4, 4, 1, 3)), None),
        (conv(), "2-D, not 1-D"),
        (conv(x="2,4,8", w=(4, 4, 3)), "batch is 2"),
        (conv(x="1,4,8", w=(6, 4, 3)), "no multiple of 4"),
        (conv(x="1,257,8", w=(4, 257, 3)), "filter is 771"),
    ],
)
def test_gna(graph, reason):
    assert_reason(find_violations(graph, load_target("gna")), reason)


def test_state_allows_a_batch_of_one_only():
    target = load_target("gna")._replace(state=(("y", "x"),))
    assert_reason(find_violations(model("Relu(x)", "2,8"), target), "with state, is 2")


def test_a_dynamic_size_is_not_proven_to_fit():
    found = find_violations(model("Relu(x)", "N,8"), load_target("gna"))
    assert found and all("is dynamic" in violation.reason for violation in found)


def test_subgraphs_are_searched():
    text = """g (bool c, float[1,1,4] x) => (float[1,1,4] y) { y = If(c) <
        then_branch = a () => (float[1,1,4] t) { [up] t = ConvTranspose(x, w) },
        else_branch = b () => (float[1,1,4] e) { e = Relu(x) }> }"""
    found = find_violations(load_model(parse(text, w=(1, 1, 1))), load_target("cldnn"))
    assert found[1:] == [Violation("up", "ConvTranspose", "the target has no ConvTranspose")]


@pytest.mark.parametrize(
    ("graph", "reason"),
    [
        (model("Relu(x)", "1,4"), None),
        (model("Relu(x)", "N,4"), "'x' is not fixed; pass --input-shape"),
        (model("Relu(x)", "0,4"), "no empty tensors"),
        (model("Relu(x)", "1,1,1,1,1,1,2"), "rank 7"),
        (model("HardSigmoid(x)", "1,4"), "has no HardSigmoid"),
        (model("Pad(x, p)", "1,4", p=np.int64([0, 1, 0, 1])), "no Pad of rank 2"),
        (model("Pad(x, p)", "1,4,2,2", p=np.int64([1] + [0] * 7)), "no Pad of the batch"),
        (model("Pad(x, p)", "1,4,2", p=np.int64([0, -1, 0, 0, 0, 0])), "negative pads"),
        (model("Reshape(x, s)", "1", s=np.int64([])), "Reshape to a scalar"),
        (model("Cast<to = 11>(x)", "4"), "no Cast of float64"),
        (model("Conv(x, x)", "1,1,2,2"), "computed weights"),
        (model('Resize<mode = "cubic">(x, , s)', "1,1,2,2", s=np.float32([1, 1, 2, 2])), "cubic"),
        (model("Resize(x, , s)", "1,2,2,1", s=np.float32([1, 2, 2, 1])), "the channels"),
        (model("MatMul(x, x)", "2,2,2,2,2"), "above rank 4"),
        (model("PRelu(x, x)", "1,4"), "computed weights"),
        (model("ArgMax<select_last_index = 1>(x)", "1,4"), "last index"),
        (model("Shape<start = 1>(x)", "1,4"), "cannot go to opset 13"),
        (load_model(parse("g (int64[4] x) => (int64[4] y) { y = Pow(x, x) }")), "no Pow of integers"),
        (load_model(parse("g (bool[4] x) => (bool[4] y) { y = Not(x) }")), "input or output of booleans"),
        (load_model(parse("g (float[4] x) => (float[1] y) { y = ReduceMean(x, a) }", 18, a=[0])), "in another way"),
    ],
)
def test_what_the_myriad_compiler_refuses_breaks_a_limit(graph, reason):
    assert_reason(find_violations(graph, load_target("vpu")), reason)
