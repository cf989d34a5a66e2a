import pytest

from optimizer import compare, optimize
from optimizer.errors import ModelError
from optimizer.testing import parse

HEADER = '<ir_version: 10, opset_import: ["": 17, "local": 1]>\n'
INVALID = {
    "Gelu": "g (float[3] x) => (float[3] y) { a = Identity(x)  y = Gelu(a) }",
    "Mish": "g (float[3] x) => (float[3] y) { i = Identity(x)  a = Plugin_TRT(i)  y = Mish(a) }",
    "group": """g (float[1, 1, 3] x, float[1, 1, 1] w) => (float[1, 1, 3] y) {
        a = Identity(x)  y = Conv<group = 0>(a, w) }""",
    "(?i)recursi|cycl": HEADER
    + 'g (float[3] x) => (float[3] y) { a = Identity(x)  y = local.F(a) }\n<domain: "local", '
    + 'opset_import: ["": 17, "local": 1]> F (p) => (q) { q = local.F(p) }',
    "different types": """g (float16[3] x) => (float[3] y) {
        k = Constant<value_float = 1.0>()  a = Mul(k, x)  y = Neg(a) }""",
}


@pytest.mark.parametrize("cause", INVALID)
def test_an_invalid_model_is_refused(cause):
    with pytest.raises(ModelError, match=cause):
        optimize(parse(INVALID[cause]))
    with pytest.raises(ModelError, match=cause):
        compare(parse(INVALID[cause]), parse(INVALID[cause]))


def test_mismatched_operands_are_not_blamed_on_a_rule_even_unverified():
    with pytest.raises(ModelError, match="different types"):
        optimize(parse(INVALID["different types"]), verify=False)


def test_an_unknown_element_type_is_refused():
    model = parse("g (float[3] x) => (float[3] y) { a = Identity(x)  y = Neg(a) }")
    model.graph.input[0].type.tensor_type.elem_type = 99
    with pytest.raises(ModelError, match="99"):
        optimize(model)
