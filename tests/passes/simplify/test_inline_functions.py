import pytest

from optimizer.testing import check, check_refused, parse, rewrite

PASS = "inline-functions"


def model(body, *functions, imports='"": 17, "f": 1', theirs='"": 17, "f": 1'):
    header = f'<domain: "f", opset_import: [{theirs}]>'
    main = f"<ir_version: 10, opset_import: [{imports}]> g (float[2,3] x, bool c) => (float[2,3] y) {{ {body} }}"
    return parse("\n".join([main, *(f"{header} {function}" for function in functions)]))


LEAKY = "Leaky <slope: float = 0.5> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }"


def test_nested_calls_pass_attributes_on_and_fall_back_on_defaults():
    outer = "Outer <s> (a) => (b) { t = f.Leaky <slope: float = @s> (a) b = f.Leaky(t) }"
    outcome = check(model("t = f.Outer <s = 0.25> (x) y = f.Outer(t)", LEAKY, outer), PASS)
    assert [node.attribute[0].f for node in outcome.model.graph.node] == [0.25, 0.5, 0.5, 0.5]
    assert not outcome.model.functions
    assert len(outcome.model.opset_import) == 1


def test_a_constant_from_an_attribute_and_an_input_left_out():
    function = """F <top> (a, low) => (b, spare) { high = Constant <value_float: float = @top> ()
        b = Clip(a, low, high) spare = Neg(a) }"""
    assert rewrite(model("y = f.F <top = 0.5> (x)", function), PASS).ops == ["Clip"]
    check(model("y, unused = f.F <top = 0.5> (x)", function), PASS, ["Clip"])


def test_calls_in_subgraphs_and_subgraphs_in_functions():
    choose = """Choose <s> (a, k) => (b) {
        b = If (k) <then_branch = t () => (float[2,3] x) { x = f.Leaky <slope: float = @s> (a) },
                    else_branch = e () => (float[2,3] y) { y = Neg(a) }>
    }"""
    body = """y = If (c) <then_branch = t () => (float[2,3] p) { p = f.Choose <s = 0.1> (x, c) },
                          else_branch = e () => (float[2,3] q) { q = f.Leaky(x) }>"""
    assert check(model(body, LEAKY, choose), PASS).counts == {"If": 2, "LeakyRelu": 2, "Neg": 1}


def test_overloads():
    before = model("t = f.F(x) y = f.F(t)", "F (a) => (b) { b = Neg(a) }", "F (a) => (b) { b = Exp(a) }")
    before.functions[1].overload = before.graph.node[0].overload = "other"
    check(before, PASS, ["Exp", "Neg"])


def test_the_model_gains_the_imports_of_its_functions():
    outcome = rewrite(model("y = f.Leaky(x)", LEAKY, imports='"f": 1'), PASS)
    assert [(entry.domain, entry.version) for entry in outcome.model.opset_import] == [("", 17)]
    assert outcome.ops == ["LeakyRelu"]


def test_another_opset_in_which_the_op_is_the_same():
    check(model("y = f.Leaky(x)", LEAKY, theirs='"": 16'), PASS, ["LeakyRelu"])


def test_another_opset_in_which_the_op_differs():
    check_refused(model("y = f.F(x)", "F (a) => (b) { b = Softmax(a) }", theirs='"": 11'), PASS, "Softmax of opset 11")


@pytest.mark.parametrize(
    ("call", "function", "reason"),
    [
        ("f.F(x, x)", "F (a) => (b) { b = Neg(a) }", "more inputs"),
        ("f.F(x)", "F (a) => (b) { b = Neg(missing) }", "not valid"),
        ("f.F(x)", "F (a) => (b) { b = other.Op(a) }", "imports no opset"),
        ("f.F(x)", "F (a, b) => (b) { t = Neg(a) }", "leaves out"),
        ("f.F <g = t () => (float p) { p = Neg(x) }> (x)", "F <g> (a) => (b) { b = Neg(a) }", "passes a subgraph"),
    ],
)
def test_refusals(call, function, reason):
    check_refused(model(f"y = {call}", function), PASS, reason)


def doubling(levels):
    functions = [f"F{i + 1} (a) => (b) {{ t = f.F{i}(a) b = f.F{i}(t) }}" for i in range(levels)]
    return model(f"y = f.F{levels}(x)", "F0 (a) => (b) { b = Tanh(a) }", *functions)


def test_calls_that_would_bloat_the_file_stay():
    outcome = rewrite(doubling(12), PASS)
    assert outcome.ops == ["F11", "F11"]
    assert "max-growth" in outcome.reasons[0]


def test_a_long_function_that_is_called_once_does_not_grow_the_file():
    chain = " ".join(f"v{i + 1} = Tanh(v{i})" for i in range(1000))
    before = model("y = f.F(x)", f"F (v0) => (v1000) {{ {chain} }}")
    assert check(before, PASS, ["Tanh"] * 1000).model.ByteSize() < before.ByteSize()


def test_more_growth_can_be_allowed():
    check(doubling(7), "inline-functions:max-growth=1MB", ["Tanh"] * 128)
