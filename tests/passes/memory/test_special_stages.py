import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from optimizer.io.load import load_model
from optimizer.memory.edges import is_marked_copy
from optimizer.memory.plan_file import plan_to_json
from optimizer.testing import check, check_refused, parse, rewrite
from tests.optimizer.memory.planning import planned, random_model


def marks(model, op="Concat"):
    """The kind of copy on each input of the node."""
    [node] = [node for node in load_model(model).graph.nodes if node.op == op]
    return [value.producer.mark.split()[0] if is_marked_copy(value.producer) else None for value in node.inputs]


def concat_model(side=16, tail="y = Concat<axis=1>(conv, b, b, x)"):
    return parse(
        f"""g (float[1,8,{side},{side}] x) => (float[1,32,{side},{side}] y, float[1,4,{side},{side}] z) {{
            conv = Conv<pads=[1,1,1,1]>(x, W)  b = Sigmoid(x)  p, q = Split<axis=1>(x)  z = Add(p, q)  {tail} }}""",
        W=(8, 8, 3, 3),
    )


INTERNAL = "c = Concat<axis=1>(conv, b, b, x)  y = Softmax(c)"


@pytest.mark.parametrize(("passes", "target"), [("special-stages", "cpu"), ("special-stages", "vpu"), (None, "vpu")])
def test_the_copies_of_the_real_compiler(passes, target):
    outcome = check(concat_model(), passes, target=target)
    assert marks(outcome.model) == ["optional", None, "required", "required"]
    entries = plan_to_json(planned(outcome.model, target))["tensors"]
    assert entries["y"]["placed_inputs"] == [0, 1, 2, 3]
    assert entries["p"]["view_of"] == "x"


def test_an_optional_copy_goes_if_the_parent_fits_in_cmx():
    outcome = check(concat_model(tail=INTERNAL), "special-stages")
    assert marks(outcome.model) == [None, None, "required", "required"]
    assert plan_to_json(planned(outcome.model, "vpu"))["tensors"]["c"]["region"] == "cmx"


@pytest.mark.parametrize(("side", "passes"), [(144, "special-stages"), (16, "special-stages:eliminate=false")])
def test_an_optional_copy_stays(side, passes):
    assert marks(check(concat_model(side, INTERNAL), passes).model)[0] == "optional"


def test_unaligned_rows_require_a_copy():
    assert marks(check(concat_model(10, INTERNAL), "special-stages").model)[0] == "required"


def test_a_slice_into_a_graph_output_is_copied():
    check(
        "g (float[1,8] x) => (float[1,4] y, float[1,4] z) { y, q = Split<axis=1>(x) z = Neg(q) }",
        "special-stages",
        ["Split", "Identity", "Neg"],
    )


def test_a_reshape_between_input_and_output_is_copied():
    check("g (float[2,2,2] x) => (float[2,4] y) { y = Flatten(x) }", "special-stages", ["Identity", "Flatten"])


@pytest.mark.parametrize(("second", "pads"), [([0, 1, 0, 2], 1), ([0, 2, 0, 1], 2)])
def test_only_pads_with_equal_offsets_are_merged(second, pads):
    model = parse(
        "g (float[2,5] x) => (float[2,8] y) { a = Sin(x) p = Pad(a, P) q = Pad(a, Q) y = Mul(p, q) }",
        P=np.array([0, 1, 0, 2]),
        Q=np.array(second),
    )
    outcome = check(model, "special-stages")
    assert (outcome.counts["Pad"], outcome.counts["Identity"]) == (pads, pads - 1)
    assert plan_to_json(planned(outcome.model, "vpu"))["tensors"]["a"]["view_of"] == "p"


def test_equal_expands_are_merged():
    text = "g (float[1,4] x) => (float[3,4] y) { p = Expand(x, S) q = Expand(x, T) y = Mul(p, q) }"
    check(parse(text, S=np.array([3, 4]), T=np.array([3, 4])), "special-stages", ["Expand", "Mul"])


def test_dynamic_shapes_are_explained():
    check_refused("g (float[N,4] x) => (float[N,8] y) { y = Concat<axis=1>(x, x) }", "special-stages", "--dim N=")


def test_another_devices_policy_is_left_alone():
    check_refused(concat_model(), "special-stages", "has the gna memory policy", target="gna")


@given(st.integers(0, 10**6))
def test_only_marked_copies_remain(seed):
    model = rewrite(random_model(seed), "special-stages", "vpu").model
    assert rewrite(model, "special-stages", "vpu").fired == []
    assert all(edge.node.op == "Identity" for edge in planned(model, "vpu").views.copies if edge.result.uses)
