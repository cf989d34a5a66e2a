import onnx
import pytest

from optimizer.testing import check, check_refused, parse

PASS = "remove-dead"
LOOP = """g (float[3] x, int64 n) => ({outputs}) {{
    a, b, c, s = Loop (n, "", x, x, x) <body = body (int64 i, bool go, float[3] p, float[3] q, float[3] r)
        => (bool again, float[3] p2, float[3] q2, float[3] r2, float[3] scan) {{
        again = Identity(go)  p2 = Add(p, q)  q2 = Tanh(q)  r2 = Mul(r, p)  scan = Neg(x)
    }}>
}}"""


def test_dead_nodes_and_weights_go_and_inputs_stay():
    text = "g (float[3] x, float[3] unused, float[3] default) => (float[3] y) { y = Relu(x) a = Add(x, W) b = Neg(a) }"
    outcome = check(parse(text, W=(3,), spare=(2,), default=(3,)), PASS, ["Relu"])
    assert [tensor.name for tensor in outcome.model.graph.initializer] == ["default"]


def test_a_value_that_only_a_subgraph_reads_is_alive():
    check_refused(
        """g (float[3] x, bool c) => (float[3] y) {
            a = Neg(x)
            y = If (c) <then_branch = t () => (float[3] p) { p = Relu(a) }, else_branch = e ()
                    => (float[3] q) { q = Abs(x) }>
        }""",
        PASS,
    )


def test_constants_become_initializers_unless_they_are_outputs():
    text = """g (float[2] x) => (float[2] y, int64 k) { c = Constant <value_floats = [1.0, 2.0]> ()
        k = Constant <value_int = 3> () y = Add(x, c) }"""
    graph = check(text, PASS).model.graph
    assert [tensor.name for tensor in graph.initializer] == ["c"]
    assert [node.op_type for node in graph.node] == ["Constant", "Add"]


def test_constants_stay_nodes_in_ir_version_3():
    text = "g (float[2] x) => (float[2] y) { c = Constant <value = float[2] {1, 2}> () y = Add(x, c) }"
    check_refused(parse(text, opset=8, ir_version=3), PASS)


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("y, unused = MaxPool <kernel_shape = [1]> (x)", ["y"]),
        ("y, unused = Dropout(x)", ["y"]),
        ("y, mean, unused = LayerNormalization(x, S)", ["y"]),
        ("all, y = GRU <hidden_size = 4> (x, W, R)", ["", "y"]),
    ],
)
def test_optional_outputs(body, outputs):
    model = parse(f"g (float[1,2,4] x) => (float[1,2,4] y) {{ {body} }}", S=(4,), W=(1, 12, 4), R=(1, 12, 4))
    assert list(check(model, PASS).model.graph.node[0].output) == outputs


def test_unused_if_outputs():
    outcome = check(
        """g (float[3] x, bool c) => (float[3] y) {
            unused, y = If (c) <then_branch = t () => (float[3] a, float[3] b) { a = Exp(x) b = Neg(x) },
                                else_branch = e () => (float[3] a, float[3] b) { a = Abs(x) b = Relu(a) }>
        }""",
        PASS,
    )
    assert outcome.counts == {"If": 1, "Neg": 1, "Abs": 1, "Relu": 1}


@pytest.mark.parametrize(
    ("outputs", "left"),
    [
        ("float[3] a", {"Add", "Tanh"}),
        ("float[3] b", {"Tanh"}),
        ("float[3] c", {"Add", "Tanh", "Mul"}),
        ("float[?,3] s", {"Neg"}),
    ],
)
def test_a_loop_keeps_the_state_that_its_used_outputs_need(outputs, left):
    assert set(check(LOOP.format(outputs=outputs), PASS).counts) == {"Loop", "Identity", *left}


def test_functions_and_imports():
    model = check(
        """<ir_version: 10, opset_import: ["": 17, "a": 1, "b": 1, "c": 1]>
        g (float[3] x) => (float[3] y) { y = a.Outer(x) }
        <domain: "b", opset_import: ["": 17]> Inner (p) => (q) { q = Neg(p) }
        <domain: "a", opset_import: ["b": 1]> Outer (p) => (q) { q = b.Inner(p) }
        <domain: "c", opset_import: ["": 17]> Spare (p) => (q) { q = Abs(p) }""",
        PASS,
    ).model
    assert [function.name for function in model.functions] == ["Inner", "Outer"]
    assert [entry.domain for entry in model.opset_import] == ["", "a", "b"]


def test_an_unused_import():
    model = parse("g (float[3] x) => (float[3] y) { y = Neg(x) }")
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 3))
    assert len(check(model, PASS).model.opset_import) == 1


def test_a_pool_with_negative_padding_keeps_the_indices_that_let_it_run():
    pool = 'y, i = MaxPool<auto_pad = "SAME_LOWER", kernel_shape = [1], strides = [2]>(x)'
    check_refused(f"g (float[1, 1, n] x) => (float[1, 1, ?] y) {{ {pool} }}", PASS, "padding may be negative")
