"""Deliberately wrong rules, and a short way to verify what a pass does."""

from optimizer import optimize
from optimizer.errors import OptError
from optimizer.rewrite import Pass, Patch, rule
from optimizer.testing import parse

CUSTOM = '<ir_version: 10, opset_import: ["": 17, "my": 1]>\n'
CRASHES = 'g (float[3] x) => (float[3] y) { a = Identity(x)  y = Sum(a, "") }'
HANGS = """g (float[3] x) => (float[3] y) {
    go = Constant<value = bool {1}>()
    a = Identity(x)
    y = Loop("", go, a) <body = b (int64 i, bool c, float[3] s) => (bool d, float[3] t) { d = Identity(c)  t = Neg(s) }>
}"""


def one_rule(op, replacement):
    """A pass whose rule, `suspect`, replaces each `op` by what `replacement(patch, node)` returns."""

    @rule(op)
    def suspect(node):
        patch = Patch(node)
        new = None if node.name == "done" else replacement(patch, node)
        return None if new is None else patch.replace(node.output, new)

    return Pass("under-test", "A rule under test.", [suspect])


def swap(op, other, **attributes):
    return one_rule(op, lambda patch, node: patch.op(other, *node.inputs, name="done", **attributes))


def drop(op):
    return one_rule(op, lambda patch, node: node.input(0))


NEG_AS_MUL = one_rule("Neg", lambda patch, node: patch.op("Mul", node.input(0), patch.constant(-1, 1)))


def verify(model, *passes, **settings):
    """The verification part of the report."""
    model = parse(model) if isinstance(model, str) else model
    try:
        report = optimize(model, list(passes) or None, **settings).report
    except OptError as error:
        if error.exit_code == 2:
            raise
        report = error.report
        assert error.exit_code == {"failed": 1, "inconclusive": 3}[report["verification"]["verdict"]], str(error)
    assert not report["warnings"]
    return report["verification"]


def assert_blamed(verification):
    assert verification["verdict"] == "failed", verification["message"]
    assert verification["culprit"]["rule"] == "suspect"
    assert "--skip suspect" in verification["message"]


def assert_passed(verification, **coverage):
    assert verification["verdict"] == "passed", verification["message"]
    assert {way: verification["coverage"][way] for way in coverage} == coverage
