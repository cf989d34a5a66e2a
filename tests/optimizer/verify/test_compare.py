import numpy as np
import pytest

from optimizer import compare, optimize
from optimizer.testing import parse
from tests.optimizer.verify.support import CRASHES, CUSTOM
from tests.optimizer.verify.test_local_check import BLIND, chaotic, relu_as, times


def model(body, inputs="float[N, 64] x", outputs="float[N, 64] y"):
    return parse(f"g ({inputs}) => ({outputs}) {{ {body} }}")


def rewritten(original, *passes):
    return optimize(original, list(passes), verify=False).to_proto()


def test_equivalent_models():
    assert compare(model("y = Add(x, x)"), model("k = Constant<value_float = 2.0>()  y = Mul(x, k)"))


def test_errors_are_given_for_each_output_with_the_first_tensor_that_differs():
    outputs = "float[N, 64] y, float[N, 64] z"
    first, second = (model(f"t = {op}(x)  y = Neg(t)  z = Sin(x)", outputs=outputs) for op in ("Erf", "Tanh"))
    verification = compare(first, second).report["verification"]
    y, z = verification["outputs"]
    assert (verification["verdict"], verification["culprit"]["tensor"]) == ("failed", "t")
    assert 0.07 < y["max_abs_error"] < 0.09 and 0.07 < y["max_rel_error"] < 0.2
    assert (z["status"], z["max_abs_error"]) == ("identical", 0)


@pytest.mark.parametrize(
    ("inputs", "outputs", "verdict", "text"),
    [
        ("float[N, 64] x, float[1] w", "float[N, 64] y", "failed", "input 'w' is only in the second model"),
        ("float[1, 64] x", "float[1, 64] y", "failed", "input 'x' is"),
        ("double[N, 64] x", "double[N, 64] y", "failed", "DOUBLE"),
        ("float[B, 64] x", "float[B, 64] y", "passed", "Bx64"),
    ],
)
def test_differences_of_interface(inputs, outputs, verdict, text):
    comparison = compare(model("y = Neg(x)"), model("y = Neg(x)", inputs, outputs))
    assert comparison.verdict == verdict
    assert text in comparison.report["verification"]["interface"][0]


def test_a_chaotic_model_is_compared_tensor_by_tensor():
    assert compare(chaotic(), rewritten(chaotic(), times(1 / 3)))
    assert compare(chaotic(), rewritten(chaotic(), times(1.001 / 3))).verdict == "failed"


def test_a_chaotic_model_with_no_names_in_common_is_inconclusive():
    renamed = rewritten(chaotic(), times(1 / 3))
    for node in renamed.graph.node:
        for names in (node.input, node.output):
            names[:] = [name.upper() if name[0] in "ms" and name[1:].isdigit() else name for name in names]
    assert compare(chaotic(), renamed).verdict == "inconclusive"


@pytest.mark.parametrize("case", ["flat", "all NaN", "branch never taken", "loop never entered", "after a custom op"])
def test_outputs_that_tell_nothing_do_not_make_models_equivalent(case):
    original = parse(BLIND[case])
    assert compare(original, original)
    assert compare(original, rewritten(original, relu_as(0)))
    assert not compare(original, rewritten(original, relu_as(0.1)))


def test_different_custom_ops_are_inconclusive():
    first, second = (parse(CUSTOM + f"g (float[3] x) => (float[3] y) {{ y = my.{op}(x) }}") for op in "AB")
    assert compare(first, second).verdict == "inconclusive"


def test_random_ops_are_matched_by_order_when_names_differ():
    first, second = (model(f"{name} = RandomNormalLike(x)  y = Add({name}, x)") for name in "ab")
    assert compare(first, second)


def test_a_crash_is_a_difference_only_where_the_first_model_runs():
    sound = parse("g (float[3] x) => (float[3] y) { y = Identity(x) }")
    assert compare(sound, parse(CRASHES)).verdict == "failed"
    assert compare(parse(CRASHES), sound).verdict == "inconclusive"


def test_a_default_that_became_a_constant_is_only_noted():
    weight = np.ones(64, np.float32)
    first = parse("g (float[64] x, float[64] w) => (float[64] y) { y = Mul(x, w) }", w=weight)
    comparison = compare(first, parse("g (float[64] x) => (float[64] y) { y = Mul(x, w) }", w=weight))
    assert comparison and comparison.report["verification"]["interface"]


def test_a_nan_attribute_equals_itself():
    imputer = "i = ai.onnx.ml.Imputer<imputed_value_floats = [1.0], replaced_value_float = nan>(x)"
    first, second = (model(f"{imputer}  {rest}") for rest in ("c = my.Op(i)  y = Identity(c)", "y = my.Op(i)"))
    for each in (first, second):
        each.opset_import.add(domain="ai.onnx.ml", version=2)
        each.opset_import.add(domain="my", version=1)
    assert compare(first, second).verdict == "passed"


def attention(bias, mask="int64"):
    text = f"""g (float[N, T, T] x, {mask}[N, T] m) => (float[N, T, T] y) {{
        u = Unsqueeze(m, second)  {bias}  y = Softmax(s) }}"""
    return parse(text, second=[1], one=np.float32(1), low=np.float32(-1e4))


@pytest.mark.parametrize("mask", ["int64", "uint8", "float"])
def test_a_mask_is_fed_ones_and_zeros_whatever_the_models_do_with_it(mask):
    added = attention("f = Cast<to = 1>(u)  i = Sub(one, f)  b = Mul(i, low)  s = Add(x, b)", mask)
    chosen = attention("c = Cast<to = 9>(u)  s = Where(c, x, low)", mask)
    assert compare(added, chosen) and compare(chosen, added)
    assert compare(added, attention("s = Identity(x)", mask)).verdict == "failed"


def test_integers_that_are_only_cast_to_float_are_no_mask():
    first, second = (model(f"f = Cast<to = 1>(x)  y = {op}(f)", "int64[N, 64] x") for op in ("Relu", "Identity"))
    assert compare(first, second).verdict == "failed"


@pytest.mark.parametrize("dtype", ["int64", "float"])
def test_indices_are_fed_as_indices_if_either_model_looks_them_up(dtype):
    def embedding(body, table):
        text = f"g ({dtype}[N, 64] x) => (float[N, 64] y) {{ i = Cast<to = 7>(x)  {body} }}"
        return parse(text, table=table)

    table = np.arange(50, dtype=np.float32)
    gathered, computed = embedding("y = Gather(table, i)", table), embedding("y = Cast<to = 1>(i)", table)
    assert compare(gathered, computed) and compare(computed, gathered)
    assert not compare(computed, embedding("y = Gather(table, i)", np.minimum(table, 40)))


def test_a_chaotic_model_is_compared_across_opsets_in_either_order():
    newer = optimize(chaotic(), times(1 / 3), opset=21, verify=False).to_proto()
    newer.graph.node[-1].op_type = "Gelu"  # which the older opset lacks
    older = chaotic()
    older.graph.node.pop()
    older.graph.node.extend(parse(f"g () => () {{ {GELU} }}").graph.node)
    assert compare(older, newer) and compare(newer, older)


GELU = """root = Constant<value_float = 1.4142135>()  half = Constant<value_float = 0.5>()
    d = Div(s12, root)  e = Erf(d)  h = Mul(s12, half)  p = Mul(h, e)  y = Add(h, p)"""
