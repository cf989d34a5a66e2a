import numpy as np
import onnx
import pytest

from optimizer.graph.proto.write import model_to_skeleton
from optimizer.io.layout import to_model_proto
from optimizer.io.load import load_model
from optimizer.rewrite import Patch, Refusal
from optimizer.rewrite.apply import FaultyPatchError, apply
from optimizer.testing import assert_equivalent, interface, parse


class Subject:
    """A loaded model whose values can be looked up by their first names."""

    def __init__(self, text, **settings):
        self.before = parse(text, **settings)
        self.model = load_model(self.before)
        self.values = {value.name: value for graph in self.model.graph.graphs() for value in graph.values()}

    def __getitem__(self, name):
        return self.values[name]

    def patch(self, name):
        return Patch(self[name].producer)

    def written(self):
        """The graph as it is written, once it has proven valid and equivalent, with use lists that match."""
        nodes = [node for graph in self.model.graph.graphs() for node in (*graph.nodes, graph.sink)]
        reads = {(value, node, index) for node in nodes for index, value in enumerate(node.inputs) if value}
        values = [value for graph in self.model.graph.graphs() for value in graph.values()]
        assert reads == {(value, *use) for value in values for use in value.uses}
        after = to_model_proto(model_to_skeleton(self.model))
        onnx.checker.check_model(after, full_check=True)
        assert interface(after) == interface(self.before)
        assert_equivalent(self.before, after)
        return after.graph


def listing(graph):
    return [f"{', '.join(node.output)} = {node.op_type}({', '.join(node.input)})" for node in graph.node]


TWICE = "g (float[3] x) => ({}) {{ r = Relu(x) a = Neg(r) b = Neg(a) y = Identity(b) }}"
BRANCH = """g (float[3] x, bool c) => (float[3] y, float[3] z) {
    a = Identity(x)
    y = If (c) <then_branch = t () => (float[3] p) { n = Neg(a) p = Neg(n) },
                else_branch = e () => (float[3] q) { late = Abs(a) q = Exp(late) }>
    z = Tanh(x)
}"""


def test_a_replacement_removes_what_only_it_read_and_takes_over_an_outputs_name():
    s = Subject(TWICE.format("float[3] y"))
    change = apply(s.patch("y").replace(s["y"], s["r"]))
    assert listing(s.written()) == ["y = Relu(x)"]
    assert [node.op for node in change.removed] == ["Identity", "Neg", "Neg"]


def test_two_outputs_cannot_share_a_value():
    s = Subject(TWICE.format("float[3] r, float[3] b"))
    apply(s.patch("b").replace(s["b"], s["r"]))
    assert sorted(listing(s.written())) == ["b = Identity(r)", "r = Relu(x)", "y = Identity(r)"]


def test_an_identity_between_an_input_and_an_output_stays():
    s = Subject("g (float[3] x) => (float[3] y) { y = Identity(x) }")
    assert apply(s.patch("y").replace(s["y"], s["x"])) is None
    assert not s.model.changed


def test_one_new_value_for_two_outputs():
    s = Subject("g (float[3] x) => (float[3] a, float[3] b) { a = Abs(x) b = Abs(x) }")
    patch = s.patch("a")
    new = patch.op("Abs", s["x"])
    apply(patch.replace(s["a"], new).replace(s["b"], new))
    assert listing(s.written()) == ["a = Abs(x)", "b = Identity(a)"]


def test_an_output_that_is_listed_twice():
    s = Subject(TWICE.format("float[3] y, float[3] y"))
    apply(s.patch("y").replace(s["y"], s["r"]))
    assert listing(s.written()) == ["y = Relu(x)"]


def test_a_patch_may_read_the_value_that_it_replaces():
    s = Subject("g (float[3] x) => (float[3] y) { y = Relu(x) }")
    patch = s.patch("y")
    apply(patch.replace(s["y"], patch.op("Abs", s["y"])))
    assert listing(s.written()) == ["y_1 = Relu(x)", "y = Abs(y_1)"]


def test_captures_are_redirected():
    s = Subject(BRANCH)
    apply(s.patch("a").replace(s["a"], s["x"]))
    assert listing(s.written().node[0].attribute[0].g) == ["n = Neg(x)", "p = Neg(n)"]


def test_a_branch_cannot_return_an_outer_value_directly():
    s = Subject(BRANCH)
    apply(s.patch("p").replace(s["p"], s["a"]))
    assert listing(s.written().node[1].attribute[0].g) == ["p = Identity(a)"]


def test_a_name_in_a_branch_gives_way_to_an_outer_one_that_moves_ahead():
    s = Subject(BRANCH.replace("z = Tanh(x)", "late = Identity(x) z = Tanh(late)"))
    s.before = parse(BRANCH)  # the same function, in a form that onnxruntime loads
    outer = next(value for value in s.model.graph.values() if value.name == "late")
    apply(s.patch("a").replace(s["a"], outer))
    assert listing(s.written().node[1].attribute[1].g) == ["late_1 = Abs(late)", "q = Exp(late_1)"]


def test_removing_a_node_releases_its_captures():
    s = Subject(BRANCH.replace("float[3] y, ", ""))
    apply(s.patch("y").remove_unused(s["y"].producer))
    assert listing(s.written()) == ["z = Tanh(x)"]


def test_a_copied_loop_keeps_its_absent_condition():
    s = Subject("""g (float[3] x) => (float[?,3] y) <int64 n = {2}> {
        y = Loop (n, "") <body = b (int64 i, bool go) => (bool again, float[3] o) { again = Identity(go) o = Neg(x) }>
    }""")
    patch = s.patch("y")
    apply(patch.replace_node(s["y"].producer, patch.copy(s["y"].producer)))
    assert listing(s.written()) == ["y = Loop(n, )"]


@pytest.mark.parametrize(("ir_version", "ops"), [(3, ["Constant", "Add"]), (8, ["Add"])])
def test_a_new_constant(ir_version, ops):
    text = "g (float[1] x) => (float[1] y) { c = Constant <value = float[1] {2}> () n = Neg(c) y = Add(x, n) }"
    s = Subject(text, opset=8, ir_version=ir_version)
    apply(s.patch("n").replace(s["n"], np.array([-2], np.float32)))
    assert [node.op_type for node in s.written().node] == ops


def test_a_weight_that_is_an_input_only_in_name_goes_with_its_reader():
    text = "g (float[1] x, float[1] w) => (float[1] y) <float[1] w = {0}> { a = Add(x, w) y = Neg(a) }"
    for ir_version, inputs in ((3, ["x"]), (4, ["x", "w"])):
        s = Subject(text, opset=8, ir_version=ir_version)
        apply(s.patch("a").replace(s["a"], s["x"]))
        assert [info.name for info in s.written().input] == inputs


@pytest.mark.parametrize("wrong", [np.zeros(3, np.int32), np.zeros(4, np.float32), np.zeros((1, 3), np.float32)])
def test_a_replacement_of_another_type_or_shape_is_a_fault(wrong):
    s = Subject(TWICE.format("float[3] y"))
    with pytest.raises(FaultyPatchError):
        apply(s.patch("a").replace(s["a"], wrong))
    assert not s.model.changed


@pytest.mark.parametrize("source, claimed", [(np.zeros(4, np.float32), (3,)), (np.zeros(3, np.float32), (4,))])
def test_a_claimed_shape_neither_hides_a_fault_nor_goes_unchecked(source, claimed):
    s = Subject(TWICE.format("float[3] y"))
    patch = s.patch("a")
    patch.claim_shape(new := patch.op("Neg", source), claimed)
    with pytest.raises(FaultyPatchError):
        apply(patch.replace(s["a"], new))
    assert not s.model.changed


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_a_marked_node_is_kept_if_its_reader_is_replaced_too(order):
    s = Subject("g (float[3] x) => (float[3] y) { a = Neg(x) b = Neg(a) y = Add(a, b) }")
    s["a"].producer.proto.doc_string = "opt-mark/1 a-lowering"
    s.model.has_marks = True
    patch = s.patch("a")
    new = {"a": patch.op("Mul", s["x"], np.float32(-1)), "b": s["x"]}
    with pytest.raises(Refusal, match="a-lowering"):
        apply(patch.replace_each([s[name] for name in order], [new[name] for name in order]))


def test_only_a_lowering_pass_removes_a_marked_node():
    s = Subject(TWICE.format("float[3] y"))
    patch = s.patch("a")
    apply(patch.replace(s["a"], patch.op("Neg", s["r"])), mark="a-lowering")
    marked = listing(s.written())
    with pytest.raises(Refusal, match="a-lowering"):
        apply(s.patch("b").replace(s["b"], s["r"]))
    assert listing(s.written()) == marked
    apply(s.patch("b").replace(s["b"], s["r"]), mark="another")
    assert listing(s.written()) == ["r = Relu(x)", "y = Identity(r)"]


def test_a_patch_refuses_what_the_opset_lacks():
    s = Subject(TWICE.format("float[3] y"))
    with pytest.raises(Refusal, match="no Gelu"):
        s.patch("a").op("Gelu", s["x"])
    with pytest.raises(Refusal, match="does not take float32"):
        s.patch("a").op("Not", s["x"])
