import numpy as np
import onnx
import pytest

from optimizer import optimize
from optimizer.testing import assert_equivalent, parse

THREE_AXES = "s = Shape(x) n = Slice(s, zero, two) t = Concat<axis=0>(n, last) r = Relu(x) y = Reshape(r, t)"
NUMBERS = {"zero": [0], "two": [2], "last": [2, 2]}


def declared(info):
    return [dim.dim_value if dim.HasField("dim_value") else dim.dim_param for dim in info.type.tensor_type.shape.dim]


@pytest.mark.parametrize("verify", [True, False])
@pytest.mark.parametrize(
    ("stale", "written"),
    [("1,seq", [1, "", 2, 2]), ("1,seq,4,2", [1, "seq", "", 2]), ("1,seq,2,2", [1, "seq", 2, 2])],
)
def test_an_output_loses_only_what_is_disproved_of_its_shape(stale, written, verify):
    before = parse(f"g (float[1,seq,4] x) => (float[{stale}] y) {{ {THREE_AXES} }}", 13, **NUMBERS)
    onnx.checker.check_model(before, full_check=True)
    after = optimize(before, verify=verify).to_proto()
    onnx.checker.check_model(after, full_check=True)
    assert_equivalent(before, after)
    assert declared(after.graph.output[0]) == written


def test_a_branch_with_a_stale_output_still_loads():
    branches = (
        f"then_branch = a () => (float[1,seq] y) {{ {THREE_AXES} }}, else_branch = b () => (float[] n) {{ n = Neg(x) }}"
    )
    before = parse(f"g (float[1,seq,4] x, bool c) => (float[] z) {{ z = If<{branches}>(c) }}", 13, **NUMBERS)
    feeds = {"x": np.ones((1, 3, 4), np.float32), "c": np.array(True)}
    assert_equivalent(before, optimize(before).to_proto(), feeds)


def test_a_size_that_follows_the_input_is_not_left_declared_as_a_number():
    before = parse(
        """g (float[n,4] x) => (float[n,4] y) <float[1,4] frozen, float[n,4] sound> {
            frozen = Relu(x) sound = Neg(frozen) copy = Identity(sound) y = Abs(copy)
        }"""
    )
    assert [info.name for info in optimize(before).to_proto().graph.value_info] == ["sound"]
