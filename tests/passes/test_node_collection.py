"""onnx's own single-op cases must still give their expected outputs after the default pipeline."""

import ctypes
import warnings
from collections import Counter
from contextlib import suppress

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from optimizer import testing
from tests import harness

OPSETS = (harness.NEWEST_OPSET, 24, 21)  # onnxruntime lacks kernels for the newest versions of some ops
FAILS_IN_ONNXRUNTIME = "fails in onnxruntime"


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases()


def at_most_opset(model, opset):
    """If an op differs at that opset, the case fails before the pipeline and so does not count."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for entry in model.opset_import:
        if not entry.domain:
            entry.version = min(entry.version, opset)
    model.ir_version = min(model.ir_version, onnx.helper.find_min_ir_version_for(model.opset_import, True))
    return model


def as_array(item):
    if isinstance(item, onnx.TensorProto):
        return numpy_helper.to_array(item)
    return np.asarray(item) if isinstance(item, np.generic) else item


def run(model, feeds):
    """Types that numpy lacks cross to onnxruntime as raw bytes."""
    session = harness.open_session(model)
    outputs = [info.type.tensor_type.elem_type for info in model.graph.output]
    if not any(map(is_exotic, (*outputs, *(info.type.tensor_type.elem_type for info in model.graph.input)))):
        return session.run(None, feeds)
    values = {name: to_ort_value(array) for name, array in feeds.items()}
    return [from_ort_value(value) for value in session.run_with_ort_values(None, values)]


def is_exotic(dtype):
    return dtype >= onnx.TensorProto.BFLOAT16


def to_ort_value(array):
    proto = numpy_helper.from_array(array)
    if not is_exotic(proto.data_type):
        return onnxruntime.OrtValue.ortvalue_from_numpy(array)
    value = onnxruntime.OrtValue.ortvalue_from_shape_and_type(list(array.shape), proto.data_type)
    assert value.tensor_size_in_bytes() == len(proto.raw_data)
    ctypes.memmove(value.data_ptr(), proto.raw_data, len(proto.raw_data))
    return value


def from_ort_value(value):
    if not is_exotic(value.element_type()):
        return value.numpy()
    raw = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
    return numpy_helper.to_array(onnx.TensorProto(data_type=value.element_type(), dims=value.shape(), raw_data=raw))


def assert_expected(expected, actual, case):
    expected = as_array(expected)
    if isinstance(expected, list | tuple):
        for pair in zip(expected, actual, strict=True):
            assert_expected(*pair, case)
    elif expected is None or expected.dtype.kind in "OUS":
        assert np.array_equal(expected, actual)
    else:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        if expected.dtype.kind in "iub":
            np.testing.assert_array_equal(actual, expected)
        else:
            np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), case.rtol, case.atol)


def with_constant_inputs(model, feeds):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for info in list(model.graph.input):
        if info.type.HasField("tensor_type") and isinstance(feeds.get(info.name), np.ndarray):
            model.graph.initializer.append(numpy_helper.from_array(feeds[info.name], info.name))
            model.graph.input.remove(info)
    model.ir_version = max(model.ir_version, 4)
    return model, {info.name: feeds[info.name] for info in model.graph.input}


def passing_form(case, constant):
    """The case's model and inputs, at the newest opset at which onnxruntime gives the expected outputs."""
    inputs, outputs = case.data_sets[0]
    for opset in OPSETS:
        model = at_most_opset(case.model, opset)
        feeds = {info.name: as_array(item) for info, item in zip(model.graph.input, inputs, strict=False)}
        if constant:
            model, feeds = with_constant_inputs(model, feeds)
        with suppress(Exception):  # onnxruntime's errors have no common base
            assert_expected(outputs, run(model, feeds), case)
            return model, feeds
    return None, None


def outcome_of(case, constant):
    model, feeds = passing_form(case, constant)
    if model is None:
        return FAILS_IN_ONNXRUNTIME
    result = testing.rewrite(model, None)
    if not result.fired:
        return "unchanged"
    onnx.checker.check_model(result.model, full_check=True)
    assert testing.interface(result.model) == testing.interface(model)
    assert result.model.ByteSize() <= model.ByteSize() + max(4096, model.ByteSize() // 100), "the file grew"
    assert_expected(case.data_sets[0][1], run(result.model, feeds), case)
    assert testing.rewrite(result.model, None).fired == [], "a second run changed it"
    return "rewritten"


@pytest.mark.parametrize("constant", [False, True], ids=["as it is", "with constant inputs"])
def test_expected_outputs_survive(cases, constant):
    outcomes, faults = Counter(), {}
    for case in cases:
        try:
            outcomes[outcome_of(case, constant)] += 1
        except Exception as error:
            faults[case.name] = " ".join(f"{type(error).__name__}: {error}".split())[:300]
    print(dict(outcomes))
    assert faults == {}
    assert outcomes[FAILS_IN_ONNXRUNTIME] < len(cases) / 6
    assert outcomes["rewritten"] > len(cases) / (3 if constant else 20)


def test_every_case_is_written_back_equal(cases):
    assert len(cases) > 2000
    for case in cases:
        assert testing.rewrite(case.model, []).model == case.model, case.name
