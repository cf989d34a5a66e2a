"""Lossy passes run after the exact ones are verified, and are measured against their result."""

import numpy as np
import pytest

from optimizer import MismatchError, UsageError, optimize
from optimizer.graph.operands import constant_array
from optimizer.rewrite import Pass, Patch, rule
from optimizer.testing import parse


@rule("MatMul")
def round_weights(node):
    weights = constant_array(node.input(1))
    rounded, patch = weights.astype(np.float16).astype(np.float32), Patch(node)
    return None if (rounded == weights).all() else patch.replace_node(node, patch.copy(node, [node.input(), rounded]))


LOSSY = Pass("round-weights", "", [round_weights], lossy=True)
TEXT = "g (float[64,16] x) => (float[64,1] y) { i = Identity(x) m = MatMul(i, w) t = Tanh(m) y = MatMul(t, v) }"
MODEL = parse(TEXT, w=(16, 16), v=(16, 1))


def test_it_runs_last_and_within_the_given_tolerance(tmp_path):
    report = optimize(MODEL, [LOSSY, "remove-no-ops"], rtol=0.05, output=tmp_path / "m.onnx", plan=True).report
    assert [(each["name"], each["lossy"], each["applied"]) for each in report["passes"]] == [
        ("remove-no-ops", False, 1),
        ("round-weights", True, 2),
    ]
    verification = report["verification"]
    assert report["changed"] and verification["coverage"]["proven"] == 1 and "the lossy ones" in verification["message"]
    assert 1e-4 < verification["outputs"][0]["max_rel_error"] < 0.05


def test_it_needs_a_tolerance_unless_nothing_is_verified():
    with pytest.raises(UsageError, match=r"round-weights is lossy.*--rtol"):
        optimize(MODEL, [LOSSY])
    assert optimize(MODEL, [LOSSY], verify=False).report["changed"]
    assert not optimize(MODEL, [LOSSY], skip="round-weights").report["changed"]


def test_a_result_beyond_the_tolerance_is_not_written(tmp_path):
    with pytest.raises(MismatchError, match="the lossy ones"):
        optimize(MODEL, [LOSSY], rtol=1e-5, output=tmp_path / "m.onnx", failing_inputs=tmp_path / "in.npz")
    assert not (tmp_path / "m.onnx").exists()


def test_the_tolerance_does_not_cover_for_an_exact_pass(tmp_path):
    undeclared = Pass("undeclared", "", [round_weights])
    with pytest.raises(MismatchError, match="pass undeclared"):
        optimize(MODEL, [undeclared, LOSSY], rtol=0.05, failing_inputs=tmp_path / "in.npz")


def test_a_budget_is_met_after_it():
    report = optimize(MODEL, [LOSSY], rtol=0.05, memory_budget="2KiB").report
    assert report["after"]["peak_activation_bytes"] <= 2048 < report["before"]["peak_activation_bytes"]
