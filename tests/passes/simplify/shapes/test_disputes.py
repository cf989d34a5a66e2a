import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from optimizer import optimize
from optimizer.testing import assert_equivalent, check, check_refused, parse, rewrite

SIDE_BY_SIDE = 's = Shape(p) r = Resize(x, "", "", s) y = Add(p, r)'


def model(size, node, opset=17, **weights):
    return parse(f"g (float[{size}] x) => (float[?,?,?,?] y) {{ p = {node} {SIDE_BY_SIDE} }}", opset, **weights)


@pytest.mark.parametrize(
    ("size", "node", "ops"),
    [
        ("1,1,4,4", "MaxPool<kernel_shape=[1,1], strides=[2,2], ceil_mode=1>(x)", ["MaxPool"]),
        ("n,1,5,5", "AveragePool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)", ["AveragePool"]),
        ("1,1,4,5", "MaxPool<kernel_shape=[1,2], strides=[2,2], ceil_mode=1>(x)", ["MaxPool", "Reshape"]),
        ("1,1,10,10", 'Resize(x, "", scales)', ["Resize", "Reshape"]),
    ],
)
def test_a_size_that_onnx_infers_wrongly_is_settled_before_it_is_folded(size, node, ops):
    weights = {"scales": np.float32([1, 1, 0.7, 0.7])} if "scales" in node else {}
    assert check(model(size, node, **weights), None).ops[: len(ops)] == ops
    assert optimize(model(size, node, **weights)).report["verification"]["verdict"] == "passed"


def test_a_transposed_convolution_whose_output_padding_onnx_counts_twice():
    node = 'ConvTranspose<strides=[2,2], auto_pad="SAME_UPPER", output_padding=[1,1]>(x, w)'
    check(model("1,1,4,4", node, w=(1, 1, 3, 3)), None, ["ConvTranspose", "Reshape", "Resize", "Add"])


@pytest.mark.parametrize("reader", ["Shape(p)", "Reshape(p, flat)"])
def test_no_reader_is_moved_above_a_stated_size(reader):
    before = parse(
        f"""g (float[n,1,4,5] x) => (float[?,?,?,?] y, float[?] z) {{
            p = MaxPool<kernel_shape=[1,2], strides=[2,2], ceil_mode=1>(x) y = Neg(p) r = {reader} z = Cast<to=1>(r)
        }}""",
        17,
        flat=np.int64([-1]),
    )
    after = rewrite(before, None).model
    assert [node.op_type for node in after.graph.node].count("Reshape") == 1 + reader.count("Reshape")
    assert_equivalent(before, after)


@pytest.mark.parametrize("padding", ["NOTSET", "VALID", "SAME_UPPER"])
def test_folding_a_reshape_does_not_expose_a_wrong_size(padding):
    before = parse(
        f"""g (float[1,1,4,4] x) => (float[1,1,2,2] y) {{
            s = Shape(x) t = Abs(s) n = Neg(x) hidden = Reshape(n, t)
            p = AveragePool<kernel_shape=[1,1], strides=[2,2], ceil_mode=1, auto_pad="{padding}">(hidden) y = Add(p, w)
        }}""",
        19,
        w=(1, 1, 2, 2),
    )
    check(before, None, ["Neg", "AveragePool", "Add"])


@pytest.mark.parametrize(("size", "opset"), [(5, 17), (4, 22)])
def test_a_pool_on_which_all_agree_stays(size, opset):
    pool = "y = MaxPool<kernel_shape=[1], strides=[2], ceil_mode=1>(x)"
    check_refused(parse(f"g (float[1,1,{size}] x) => (float[1,1,?] y) {{ {pool} }}", opset), "fold-shapes")


@given(st.sampled_from(["MaxPool", "AveragePool"]), st.lists(st.integers(1, 3), min_size=6, max_size=6), st.booleans())
def test_any_pool_that_rounds_up_gives_a_model_that_loads(op, numbers, is_padded):
    kernel, strides, size = numbers[:2], numbers[2:4], [each + 3 for each in numbers[4:]]
    pads = [each // 2 * is_padded for each in kernel] * 2
    node = f"{op}<kernel_shape={kernel}, strides={strides}, pads={pads}, ceil_mode=1>(x)"
    before = model(f"1,2,{size[0]},{size[1]}", node)
    after = rewrite(before, None).model
    onnx.checker.check_model(after, full_check=True)
    assert_equivalent(before, after)


def test_a_negative_axis_that_onnx_passes_over_is_counted_from_the_front():
    before = parse(
        "g (float[1,4,1] x) => (float[1,4] y) { s = Squeeze<axes=[-1]>(x) y = Transpose<perm=[0,1]>(s) }", 10
    )
    assert check(before, None, ["Squeeze"]).model.graph.node[0].attribute[0].ints == [2]
