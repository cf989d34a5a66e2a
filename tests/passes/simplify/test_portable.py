"""Unasked, no rule brings in an op or a form that some runtime refuses or runs slowly."""

import numpy as np
import pytest

from optimizer import optimize
from optimizer.pipeline import load_target
from optimizer.targets import Limits
from optimizer.testing import check, check_refused, parse, rewrite
from tests.passes.simplify.recognize.spelling import spell

HARD_SWISH = "y = x * Clip(x + 3, 0, 6) / 6"
ATTENTION = "y = Softmax(x @ Transpose(x, perm=[0, 1, 3, 2])) @ x"
SWISH = "y = x * Sigmoid(x)"
X = {"x": [1, 2, 3, 4]}


@pytest.mark.parametrize(
    ("program", "op"),
    [
        (SWISH, "Swish"),
        ("y = x * Tanh(Softplus(x))", "Mish"),
        (ATTENTION, "Attention"),
        ("y = x / Sqrt(ReduceMean(x * x, [-1]) + 1e-5)", "RMSNormalization"),
    ],
)
def test_a_newer_op_comes_only_on_request(program, op):
    model = spell(program, 24, **X)
    assert op not in rewrite(model, None).counts
    assert op in rewrite(model, None, opset=24).counts
    assert op in rewrite(model, ["recognize-ops", "recognize-attention"]).counts


def test_an_opset_unlocks_neither_a_form_nor_what_a_named_runtime_runs_slowly():
    model = spell(HARD_SWISH, 12, **X)
    check_refused(model, None, "the target avoids HardSigmoid that gates its own input", skip=["merge-duplicates"])
    assert "Clip" in rewrite(model, None, opset=13).counts
    check(model, None, ["HardSigmoid", "Mul"], target="onnxruntime")
    assert "Swish" not in rewrite(spell(SWISH, 23, **X), None, "onnxruntime", opset=24).counts
    assert "Attention" not in rewrite(spell(ATTENTION, 20, **X), None, "tract", opset=23).counts


def test_no_rule_brings_in_a_forbidden_op_even_by_name():
    target = load_target("cpu")._replace(limits=Limits(forbidden_ops=("HardSwish",)))
    for passes in (None, "recognize-ops"):
        assert "HardSwish" not in rewrite(spell(HARD_SWISH, 14, **X), passes, target).counts


@pytest.mark.parametrize(
    ("program", "opset", "target", "hint"),
    [
        (SWISH, 17, "cpu", None),
        (SWISH, 24, "cpu", None),
        (SWISH, 17, "onnxruntime", None),
        (HARD_SWISH, 12, "vpu", None),
        (ATTENTION, 17, "tract", None),
        (ATTENTION, 17, "onnxruntime", "--opset 23"),
        (ATTENTION, 17, "cpu", "--target onnxruntime --opset 23"),
        ("y = x * (1 + Erf(x / 1.4142135)) * 0.5", 17, "cpu", "--opset 20"),
    ],
)
def test_no_hint_leads_to_a_slower_model(program, opset, target, hint):
    hints = optimize(spell(program, opset, **X), target=target, verify=False).report["hints"]
    assert hints == [f"{hint} would allow 1 more rewrite"] * bool(hint)


@pytest.mark.parametrize(
    ("size", "pads", "reason"), [("5", [0, 1], "padded on one side only"), ("2", [1, 1], "shorter than its kernel")]
)
def test_a_pad_stays_before_a_pool_that_would_not_load_everywhere(size, pads, reason):
    body = "r = Relu(x) p = Pad(r, k) y = MaxPool<kernel_shape = [3]>(p)"
    text = f"g (float[1,1,{size}] x) => (float[1,1,?] y) {{ {body} }}"
    model = parse(text, k=np.int64([0, 0, pads[0], 0, 0, pads[1]]))
    check_refused(model, None, reason)
    check(model, None, ["Relu", "MaxPool"], target="onnxruntime")


def test_a_recurrent_layer_keeps_its_unread_outputs():
    text = "g (float[2,1,3] x) => (float[1,1,1] y) { all, y, cell = LSTM<hidden_size = 1>(x, w, r) }"
    check_refused(parse(text, w=(1, 4, 3), r=(1, 4, 1)), None, "leaves out an output")


def test_a_split_that_stays_keeps_feeding_its_concat():
    text = "g (float[4] x) => (float[6] y) { a, b = Split(x) r = Relu(b) y = Concat<axis = 0>(a, b, r) }"
    check_refused(parse(text), None)


def test_a_gemm_between_dynamic_reshapes_stays_until_attention_is_asked_for():
    body = "f = Reshape(x, flat) g = Gemm(f, w) s = Shape(x) y = Reshape<allowzero = 1>(g, s)"
    model = parse(f"g (float[N,L,4] x) => (float[N,L,4] y) {{ {body} }}", flat=np.int64([-1, 4]), w=(4, 4))
    assert "Gemm" in rewrite(model, None).ops
    assert rewrite(model, None, opset=23).ops == rewrite(model, None, "onnxruntime").ops == ["MatMul"]
