import pytest

from optimizer.testing import check, check_refused
from tests.passes.simplify.cases import OPSETS, call, graph

PASS = "fuse-weights"
PADS = [0, 0, 1, 0, 0, 0, 1, 2]
KERNEL = "kernel_shape=[3,3]"


def padded(pad, reader, outputs="y", opset=17):
    return graph("float[N,2,6,7] x", f"r = Relu(x) p = {pad} {reader}", outputs, opset, w=(4, 2, 3, 3))


@pytest.mark.parametrize("opset", OPSETS)
@pytest.mark.parametrize("reader", ["Conv<pads=[1,0,0,1], strides=[2,1]>(p, w)", f"AveragePool<{KERNEL}>(p)"])
def test_zeros_become_padding(reader, opset):
    assert "Pad" not in check(padded(call("Pad", "x", opset, pads=PADS), f"y = {reader}", opset=opset), PASS).ops


@pytest.mark.parametrize(
    ("pad", "reader"),
    [
        (f"Pad(x, {PADS})", 'Conv<auto_pad="SAME_LOWER", strides=[2,2]>(p, w)'),
        (f"Pad(x, {PADS})", 'Conv<auto_pad="VALID", dilations=[2,2]>(p, w)'),
        ("Pad(x, [1,2], , [-1])", "Conv(p, w)"),
        (f"Pad(x, {PADS})", f"AveragePool<{KERNEL}, pads=[1,1,0,0], count_include_pad=1>(p)"),
        (f"Pad(x, {PADS}, -inf)", f"MaxPool<{KERNEL}, strides=[2,2]>(p)"),
        (f"Pad(r, {PADS})", f"MaxPool<{KERNEL}>(p)"),
    ],
)
def test_other_forms(pad, reader):
    assert "Pad" not in check(padded(pad, f"y = {reader}", opset=18), PASS).ops


@pytest.mark.parametrize(
    ("pad", "reader", "reason"),
    [
        (f"Pad(x, {PADS})", f"y = MaxPool<{KERNEL}>(p)", "win the maximum"),
        (f"Pad(r, {PADS})", f"z, y = MaxPool<{KERNEL}>(p)", "Indices"),
        (f"Pad(x, {PADS}, 1.0)", "y = Conv(p, w)", "does not add zeros"),
        (f'Pad<mode="reflect">(x, {PADS})', "y = Conv(p, w)", "does not add a constant"),
        ("Pad(x, [0,0,-1,0,0,0,0,0])", "y = Conv(p, w)", "crops"),
        ("Pad(x, [1,0,0,0,0,0,0,0])", "y = Conv(p, w)", "batch or the channels"),
        (f"Pad(x, {PADS})", f"y = AveragePool<{KERNEL}, pads=[1,1,0,0]>(p)", "out of the average"),
        (f"Pad(x, {PADS})", f"y = AveragePool<{KERNEL}, strides=[2,2], ceil_mode=1>(p)", "overhang"),
        (f"Pad(x, {PADS})", "y = AveragePool<kernel_shape=[2,2]>(p)", "padding alone"),
    ],
)
def test_refusals(pad, reader, reason):
    check_refused(padded(pad, reader), PASS, reason)


def test_an_empty_input_keeps_its_pad():
    check_refused(graph("float[1,1,0] x", "p = Pad(x, [0,0,1,0,0,1]) y = Conv(p, w)", w=(1, 1, 2)), PASS, "empty")


def test_a_pool_keeps_its_pad_where_the_input_may_be_empty():
    model = graph("float[1,1,T] x", "p = Pad(x, [0,0,1,0,0,1]) y = AveragePool<kernel_shape=[2]>(p)")
    check_refused(model, PASS, "may be empty")
