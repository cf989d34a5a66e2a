import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from optimizer.io.load import load_model
from optimizer.memory.liveness import LiveBytes
from optimizer.memory.plan_file import plan_to_json
from optimizer.memory.planner import plan_memory
from optimizer.memory.regions import place_roots
from optimizer.memory.views import Views
from optimizer.pipeline import load_target
from optimizer.testing import parse
from tests.optimizer.memory.planning import planned, random_model, reasons, tensors

NUMBERS = {f"k{number}": np.array([number]) for number in (0, 1, 2, 4, 6, 8, 32, 64)}


def graph(body, x="1,8,4,8", outputs="float[] y"):
    return parse(f"g (float[{x}] x) => ({outputs}) {{ {body} }}", **NUMBERS)


def offset_in(entries, view, parent):
    assert entries[view]["region"] == entries[parent]["region"]
    return entries[view]["offset"] - entries[parent]["offset"]


class TestCpu:
    def test_an_elementwise_chain_takes_one_buffer(self):
        plan = planned(graph("a = Softmax(x) b = Relu(a) c = Add(x, b) d = Flatten(c) y = Softmax(d)"))
        assert plan.peak_bytes == 1024
        assert plan_to_json(plan)["tensors"]["c"]["overwrites"] == "b"

    @pytest.mark.parametrize(
        "body",
        [
            "b = Neg(x) y = Softmax(b)",
            "v = Flatten(x) b = Neg(v) y = Softmax(b)",
            "a = Softmax(x) b = Neg(a) y = MatMul(a, b)",
            "a = Softmax(x) v = Identity(a) b = Neg(a) y = MatMul(v, b)",
            "a = Softmax(x) b = Cast<to=11>(a) y = Cast<to=1>(b)",
            "a = ReduceMax<axes=[1]>(x) b = Add(a, x) y = Softmax(b)",
        ],
    )
    def test_what_is_not_overwritten(self, body):
        assert "overwrites" not in tensors(graph(body, "8,8"))["b"]

    def test_branches_are_written_into_a_graph_output(self):
        plan = planned(graph("a = Softmax(x) r = Relu(a) b = Cos(x) y = Concat<axis=2>(r, b)", "1,1,4,8"))
        entries = plan_to_json(plan)["tensors"]
        assert (plan.peak_bytes, plan.bytes_saved, plan.copies) == (0, 256, [])
        assert (offset_in(entries, "b", "y"), entries["y"]["placed_inputs"]) == (128, [0, 1])

    def test_a_slice_of_an_input_is_free_and_stays_intact(self):
        entries = tensors(graph("s = Slice(x, k2, k4, k1) r = Relu(s) y = Softmax(r)"))
        assert offset_in(entries, "s", "x") == 256
        assert entries["r"]["region"] == "arena"

    def test_split_outputs_are_overwritten_in_their_source(self):
        plan = planned(graph("a = Softmax(x) p, q = Split<axis=1>(a) r = Tanh(p) m = Mul(r, q) y = Softmax(m)"))
        assert (plan.peak_bytes, plan.copies) == (1024, [])

    def test_a_small_slice_does_not_keep_its_source_alive(self):
        plan = planned(
            graph("a = Softmax(x) s = Slice(a, k0, k1, k1) b = Softmax(x) c = Softmax(b) d = Add(c, s) y = Softmax(d)")
        )
        assert plan.peak_bytes == 2048 + 128
        assert "raise the peak" in reasons(plan)

    def test_a_concat_is_not_allocated_long_before_it_is_complete(self):
        plan = planned(
            graph(
                """s = ReduceMax<axes=[1]>(x)  wide = Concat<axis=3>(x, x, x)  m = ReduceMax<axes=[3]>(wide)
                b = Add(x, m)  c = Concat<axis=1>(s, b)  y = Softmax(c)"""
            )
        )
        assert plan.peak_bytes == 3072 + 128 + 128
        assert plan_to_json(plan)["tensors"]["c"]["placed_inputs"] == [1]

    @pytest.mark.parametrize(
        ("body", "reason"),
        [
            ("a = Sin(x) c = Concat<axis=3>(a, a)", "not be contiguous"),
            ("a = Sin(x) c = Concat<axis=1>(a, a)", "occurs twice"),
            ("a = Sin(x) c = Concat<axis=1>(a, x)", "graph input"),
            ("a = Sin(x) c = Slice(a, k0, k8, k1, k2)", "step is not 1"),
            ("a = Sin(x) j = Concat<axis=1>(a) n = Neg(j) c = MatMul(n, a)", "too early"),
        ],
    )
    def test_why_a_copy_remains(self, body, reason):
        assert reason in reasons(planned(graph(f"{body} y = Softmax(c)", "1,8,4,4")))

    @given(st.integers(0, 10**6))
    def test_sharing_never_needs_more_than_copying(self, seed):
        model, target = load_model(random_model(seed, 24)), load_target("cpu")
        assert plan_memory(model, target).lower_bound <= place_roots(Views(model, target), 0).lower_bound


class TestCldnn:
    def test_nested_concats_cascade_with_strides(self):
        body = "a = Sin(x) b = Cos(x) i = Concat<axis=3>(a, b) c = Neg(x) o = Concat<axis=3>(c, i) y = Softmax(o)"
        entries = tensors(graph(body), "cldnn")
        assert offset_in(entries, "b", "o") == 64
        assert entries["b"]["strides"] == entries["o"]["strides"]

    def test_offsets_add_up_in_a_crop_of_a_crop(self):
        body = "a = Sin(x) s = Slice(a, k2, k8, k1) t = Slice(s, k1, k4, k1) y = Softmax(t)"
        assert offset_in(tensors(graph(body, "2,8,4,8"), "cldnn"), "t", "a") == 3 * 128

    @pytest.mark.parametrize(
        ("body", "reason"),
        [
            ("y = Concat<axis=1>(a, b)", "is a graph output"),
            ("c = Concat<axis=1>(a, x) y = Neg(c)", "is a graph input"),
            ("s = Softmax(x) c = Concat<axis=1>(a, s) y = Neg(c)", "cannot write strided"),
            ("c = Concat<axis=1>(b, a, a) y = Neg(c)", "occurs twice"),
            ("c = Concat<axis=1>(b, a) d = Concat<axis=1>(a, b) y = Add(c, d)", "another Concat"),
            ("p = Neg(b) q = Abs(b) c = Concat<axis=1>(a, b) y = Neg(c)", "more than one other reader"),
            ("s = Slice(a, k0, k2, k2) y = Neg(s)", "channels alone"),
        ],
    )
    def test_a_refused_node_moves_nothing(self, body, reason):
        plan = planned(graph(f"a = Sin(x) b = Cos(x) {body}"), "cldnn")
        assert reason in reasons(plan)
        assert plan.bytes_saved == 0

    @pytest.mark.parametrize(
        ("body", "reason"),
        [
            ("i = Concat<axis=1>(a, b) n = Neg(i) c = Concat<axis=2>(i, n) y = Neg(c)", "another axis"),
            ("s = Slice(a, k0, k2, k1) c = Concat<axis=1>(s, b) y = Neg(c)", "only feeds a Concat"),
            ("c = Concat<axis=3>(a, b) f = Flatten(a) y = Neg(f)", "not contiguous"),
        ],
    )
    def test_why_a_copy_remains(self, body, reason):
        assert reason in reasons(planned(graph(f"a = Sin(x) b = Cos(x) {body}"), "cldnn"))


POOL = "MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>"


class TestVpu:
    def test_hardware_ops_get_aligned_rows_in_cmx(self):
        entries = tensors(graph(f"a = Sin(x) p = {POOL}(a) s = Softmax(p) y = Neg(s)", "1,2,4,5"), "vpu")
        assert [(entries[name]["region"], entries[name]["strides"][2]) for name in "xaps"] == [
            ("input", 10),
            ("ddr", 16),
            ("cmx", 16),
            ("ddr", 10),
        ]

    def test_what_does_not_fit_spills(self):
        plan = plan_to_json(planned(graph(f"a = {POOL}(x) b = {POOL}(a) y = Neg(b)", "1,8,256,192"), "vpu"))
        assert [plan["tensors"][name]["region"] for name in "ab"] == ["cmx", "ddr"]
        assert plan["peak_bytes"] == plan["regions"]["cmx"]["size"] + plan["regions"]["ddr"]["size"] == 2 * 786432

    def test_a_missing_copy_node_is_a_copy_in_the_plan(self):
        plan = planned(graph(f"p = {POOL}(x) f = Flatten(p) y = Neg(f)", "1,2,4,5"), "vpu")
        assert "not contiguous" in reasons(plan)


class TestGna:
    def test_views_start_on_64_bytes(self):
        body = "a = Sin(x) s = Slice(a, k32, k64, k1) t = Slice(a, k8, k32, k1) c = Concat<axis=1>(t, s) y = Neg(c)"
        plan = planned(graph(body, "1,64"), "gna")
        entries = plan_to_json(plan)["tensors"]
        assert offset_in(entries, "s", "a") == 64
        assert all(entry["offset"] % 64 == 0 for entry in entries.values())
        assert "off a 64-byte boundary" in reasons(plan)

    def test_views_are_contiguous(self):
        plan = planned(graph("a = Sin(x) s = Slice(a, k32, k64, k1) y = Neg(s)", "2,64"), "gna")
        assert "has to be contiguous" in reasons(plan)


def test_many_blocks_change_the_load_like_few():
    blocks = [(3 + index % 7, 12 + index % 5, index - 20) for index in range(100)]
    load, expected = LiveBytes(20), LiveBytes(20, blocks)
    assert not load.change_within(blocks, expected.peak() - 1)
    assert load.change_within(blocks, expected.peak())
    assert load.bytes.tolist() == expected.bytes.tolist()
