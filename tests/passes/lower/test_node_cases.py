"""onnx's single-op cases, taken to old opsets and to targets that lack their op."""

import warnings
from collections import Counter
from dataclasses import replace

import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

from optimizer import UsageError, optimize
from optimizer.pipeline import load_target
from optimizer.rewrite.registry import find_pass
from optimizer.targets import Limits
from optimizer.testing import rewrite
from tests.passes.test_node_collection import as_array, assert_expected, at_most_opset, run, with_constant_inputs

CPU = load_target("cpu")


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return [case for case in collect_testcases() if len(case.model.graph.node) == 1]


def forms(case):
    """The model with its inputs as they are, and with all but the first constant."""
    inputs = dict(
        zip((info.name for info in case.model.graph.input), map(as_array, case.data_sets[0][0]), strict=False)
    )
    yield case.model, inputs
    if len(inputs) > 1:
        first = next(iter(inputs))
        model, feeds = with_constant_inputs(case.model, inputs | {first: None})
        yield model, feeds | {first: inputs[first]}


def is_checked(case, model, feeds):
    """False if onnxruntime cannot load the result, or itself misses the expected outputs."""
    onnx.checker.check_model(model, full_check=True)
    if any(as_array(each).dtype.name == "bfloat16" for each in case.data_sets[0][1] if hasattr(each, "dtype")):
        case = replace(case, rtol=max(case.rtol, 2**-6))  # as onnx's own runner does
    try:
        assert_expected(case.data_sets[0][1], run(model, feeds), case)
    except Exception as error:  # onnxruntime's errors have no common base
        is_same_op = case.model.graph.node[0].op_type in {node.op_type for node in model.graph.node}
        if any(sign in str(error) for sign in ("NOT_IMPLEMENTED", "is till opset")) or is_missed(case, is_same_op):
            return False
        raise AssertionError(f"{case.name}: {error}") from None
    return True


def is_missed(case, or_refused):
    try:
        assert_expected(case.data_sets[0][1], run(at_most_opset(case.model, 24), next(forms(case))[1]), case)
    except Exception as error:
        return or_refused or isinstance(error, AssertionError)
    return False


@pytest.mark.parametrize("opset", [13, 11])
def test_each_conversion_is_right_or_refused(cases, opset):
    right = Counter()
    for case in cases:
        for model, feeds in forms(case) if case.model.opset_import[0].version > opset else ():
            try:
                result = optimize(model, "lower-ops", opset=opset, verify=False)
            except UsageError as error:
                assert "cannot convert" in str(error)
                continue
            assert not result.report["warnings"], case.name
            if result.report["rewrites"]:
                right[model.graph.node[0].op_type] += is_checked(case, result.to_proto(), feeds)
    spelt = {"Attention", "Gelu", "HardSwish", "Mish", "RotaryEmbedding", "Shape", "Swish", "Trilu"}
    assert spelt | {f"{kind}Normalization" for kind in ("Group", "Layer", "RMS")} <= set(+right)


def test_each_spelling_is_right(cases):
    spelt = {op for rule in find_pass("lower-ops").rules[:-1] for op in rule.ops}
    right = Counter()
    for case in (case for case in cases if case.model.graph.node[0].op_type in spelt):
        op = case.model.graph.node[0].op_type
        for model, feeds in forms(case):
            outcome = rewrite(model, "lower-ops", CPU._replace(limits=Limits(forbidden_ops=(op,))))
            if outcome.fired:
                assert op not in outcome.counts, case.name
                right[op] += is_checked(case, outcome.model, feeds)
    assert len(+right) > 45
