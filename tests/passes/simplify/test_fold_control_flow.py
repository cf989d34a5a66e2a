import numpy as np
import pytest

from optimizer.testing import assert_equivalent, check, check_refused, parse, rewrite
from tests.harness import run

PASS = "fold-control-flow"


def branches(then, otherwise, dims="?,?"):
    return f"""<then_branch = t () => (float[{dims}] p) {{ {then} }},
        else_branch = e () => (float[{dims}] q) {{ {otherwise} }}>"""


def graph(body, output="float[?,?]", **weights):
    return parse(f"g (float[N,4] x, bool c, int64 k) => ({output} y) {{ {body} }}", opset=18, **weights)


def numbers(**values):
    return {name: np.array(value) for name, value in values.items()}


@pytest.mark.parametrize(("condition", "ops"), [(True, ["Neg", "Relu"]), ([False], ["Abs"])])
def test_a_constant_condition(condition, ops):
    check(graph(f"y = If (known) {branches('n = Neg(x) p = Relu(n)', 'q = Abs(x)')}", known=condition), PASS, ops)


def test_a_condition_on_a_size():
    body = f"s = Shape <start = 1> (x) wide = Equal(s, four) y = If (wide) {branches('p = Neg(x)', 'q = Abs(x)')}"
    check(graph(body, four=4), PASS, ["Neg"])


def test_names_in_a_branch_may_return_later():
    body = f"a = If (yes) {branches('n = Neg(x) p = Relu(n)', 'q = Abs(x)')} n = Exp(x) y = Add(a, n)"
    check(graph(body, yes=True), PASS, ["Neg", "Relu", "Exp", "Add"])


def test_a_branch_keeps_its_names_unless_another_graph_has_them():
    first, second = (branches(f"n = Neg(x) {own} = Abs(n) p = Exp({own})", "q = Abs(x)") for own in ("u", "v"))
    outcome = check(graph(f"a = If (yes) {first} b = If (yes) {second} y = Add(a, b)", yes=True), PASS)
    assert [node.output[0] for node in outcome.model.graph.node] == ["n_1", "u", "a", "n_2", "v", "b", "y"]


def test_equal_branches():
    check(graph(f"y = If (c) {branches('a = Neg(x) p = Add(a, x)', 'b = Neg(x) q = Add(x, b)')}"), PASS, ["Neg", "Add"])


def test_branches_that_differ_in_a_constant():
    one, two = (f"w = Constant <value_float = {number}> ()" for number in (1.0, 2.0))
    check_refused(graph(f"y = If (c) {branches(one + ' p = Add(x, w)', two + ' q = Add(x, w)')}"), PASS)


def test_an_output_that_both_branches_pass_on():
    text = """g (float[3] x, bool c) => (float[3] y) {
        a, b = If (c) <then_branch = t () => (float[3] p, float[3] q) { p = Identity(x) q = Neg(x) },
                       else_branch = e () => (float[3] p, float[3] q) { p = Identity(x) q = Abs(x) }>
        y = Sub(a, b)
    }"""
    assert list(check(text, PASS).model.graph.node[-1].input) == ["x", "b"]


SQUEEZE = """g (float[2,4,T] x) => (float[?,?] y) <int64[1] last = {{-1}}, int64[1] one = {{1}}> {{
    size = Shape <start = 2> (x)  single = Equal(size, one)
    s = If (single) <then_branch = t () => (float[?,?] p) {{ p = Squeeze(x, last) }},
                     else_branch = e () => (float[?,?,?] q) {{ q = Identity(x) }}>
    r = Relu(s)  y = {}
}}"""


def test_a_branch_that_makes_a_later_node_fail():
    feeds = {"x": np.linspace(-1, 1, 8, dtype=np.float32).reshape(2, 4, 1)}
    check(parse(SQUEEZE.format("Gemm(r, W)"), W=(4, 3)), PASS, ["Squeeze", "Relu", "Gemm"], feeds=feeds)


def test_branches_of_different_rank_that_both_work():
    check_refused(SQUEEZE.format("Flatten(r)"), PASS)


def loop(trips, start, again="Identity(go)", scan="float[3]"):
    text = f"""g (float[3] x, int64 n, bool c) => (float[3] y, float[?,?] all) {{
        y, all = Loop ({trips}, {start}, x) <body = body (int64 i, bool go, float[3] s)
                => (bool again, float[3] t, {scan} o) {{
            again = {again}  f = Cast <to = 1> (i)  t = Add(s, f)  o = Neg(t)
        }}>
    }}"""
    return parse(text, **numbers(zero=0, one=1, two=2, yes=True, no=False))


@pytest.mark.parametrize(("trips", "start"), [("zero", "c"), ("n", "no"), ("zero", '""')])
def test_a_loop_that_never_runs(trips, start):
    check(loop(trips, start), PASS, ["Identity"])


def test_an_empty_scan_output_of_undeclared_shape():
    check_refused(loop("zero", "c", scan="float[?]"), PASS, "up to the runtime")


@pytest.mark.parametrize("limits", [("one", "yes"), ("one", '""'), ("two", "yes", "Identity(no)")])
def test_a_loop_that_runs_once(limits):
    check(loop(*limits), PASS, ["Cast", "Add", "Neg", "Unsqueeze"])


@pytest.mark.parametrize("limits", [("one", "c"), ("two", "yes"), ("n", "yes", "Identity(no)")])
def test_a_loop_that_may_run_more_or_less(limits):
    check_refused(loop(*limits), PASS)


BUILT = """n = Neg(x) a = Abs(x) e = SequenceEmpty() s1 = SequenceInsert(e, x) s2 = SequenceInsert(s1, n)
    s = SequenceInsert(s2, a, last)"""
NUMBERS = numbers(last=-1, one=1, three=3, nine=9, sizes=[1, 3])


@pytest.mark.parametrize(
    ("body", "output", "ops"),
    [
        (f"{BUILT} y = SequenceAt(s, one)", "float[?,?]", ["Abs"]),
        (f"{BUILT} r = SequenceErase(s, one) y = SequenceAt(r, last)", "float[?,?]", ["Neg"]),
        (f"{BUILT} y = SequenceLength(s)", "int64", []),
        (f"{BUILT} y = ConcatFromSequence <axis = 1> (s)", "float[?,?]", ["Neg", "Abs", "Concat"]),
        (
            "s = SequenceConstruct(x, x) y = ConcatFromSequence <axis = -1, new_axis = 1> (s)",
            "float[?,?,?]",
            ["Unsqueeze", "Unsqueeze", "Concat"],
        ),
        ("s = SplitToSequence <axis = 1> (x, three) y = SequenceAt(s, one)", "float[?,?]", ["Split"]),
        ("s = SplitToSequence <axis = 1> (x, sizes) y = SequenceAt(s, last)", "float[?,?]", ["Split"]),
        ("s = SplitToSequence <axis = -1, keepdims = 0> (x) y = SequenceAt(s, one)", "float[?]", ["Split", "Squeeze"]),
        ("o = Optional(x) y = OptionalHasElement(o)", "bool", []),
        ("o = Optional <type = float[2]> () y = OptionalHasElement(o)", "bool", []),
        ("y = OptionalHasElement(x)", "bool", []),
        ("n = Neg(x) o = Optional(n) y = OptionalGetElement(o)", "float[?,?]", ["Neg"]),
    ],
)
def test_containers(body, output, ops):
    check(graph(body, output, **NUMBERS), PASS, ops)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (f"{BUILT} y = SequenceAt(s, k)", "not constant"),
        (f"{BUILT} y = SequenceAt(s, nine)", "outside its sequence"),
        ("s = SplitToSequence(x) y = SequenceAt(s, one)", "dynamic"),
        ("s = SplitToSequence <axis = 1> (x) y = SequenceAt(s, k)", None),
        ("s = SplitToSequence <axis = 1, keepdims = 0> (x, one) y = SequenceAt(s, one)", "disagree"),
        ("s = SplitToSequence(x, W) y = SequenceAt(s, one)", "not a list"),
        ("s = SplitToSequence(W) y = SequenceAt(s, one)", "few are used"),
        (
            f"s = SequenceConstruct({', '.join('x' * 40)}) y = ConcatFromSequence <axis = 0, new_axis = 1> (s)",
            "a node for each",
        ),
    ],
)
def test_containers_of_unknown_structure(body, reason):
    check_refused(graph(body, W=(100, 1), **NUMBERS), PASS, reason)


def test_an_optional_input_stays_undecided():
    check_refused("g (optional(float[2]) o) => (bool y) { y = OptionalHasElement(o) }", PASS)


def test_a_branch_that_the_shapes_rule_out_is_dropped():
    feeds = {"x": np.ones((2, 4), np.float32), "c": np.array(True), "k": np.array(0)}
    impossible = "s = Shape<start = 1>(x) t = Div(s, two) w = ConstantOfShape(t) q = Add(x, w)"
    body, weights = f"y = If(c) {branches('p = Relu(x)', impossible)}", numbers(two=[2])
    outcome = check(graph(body, **weights), PASS, ["Relu", "Not", "Cast", "Unsqueeze", "Gather"], feeds=feeds)
    with pytest.raises(Exception, match="unsupported_branch"):
        run(outcome.model, feeds | {"c": np.array(False)})


@pytest.mark.parametrize(("trips", "shape", "loops"), [(1, [1], 0), (1, [], 0), (3, [1], 1), (1, [1, 1], 1)])
def test_a_body_that_does_not_declare_its_condition_gets_that_of_the_loop(trips, shape, loops):
    before = parse(
        """g (float[3] x) => (float[3] y, bool[] flags, int64[] ranks) {
            y, flags, ranks = Loop(n, c, x) <body = b (int64 i, bool[] go, float[3] a)
                => (bool[] again, float[3] o, bool[] stop, int64[] rank) {
                again = Identity(go) o = Neg(a) stop = Not(go) s = Shape(go) rank = Size(s)
            }>
        }""",
        n=trips,
        c=np.ones(shape, bool),
    )
    after = rewrite(before, None)
    assert after.counts["Loop"] == loops
    assert_equivalent(before, after.model)
