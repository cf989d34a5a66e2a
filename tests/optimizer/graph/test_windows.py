import numpy as np
from hypothesis import assume, given, reject, settings
from hypothesis import strategies as st

from optimizer.graph.windows import window_attributes, windows_of
from optimizer.io.load import load_model
from optimizer.rewrite import Refusal
from optimizer.testing import assert_equivalent, parse
from tests.harness import run


def single_node(op, size, kernel, **attributes):
    spelt = ", ".join(f"{name}={setting}" for name, setting in attributes.items() if setting is not None)
    inputs = "x" if op == "MaxPool" else "x, w"
    return parse(f"g (float[1,1,{size}] x) => (float[1,1,?] y) {{ y = {op}<{spelt}>({inputs}) }}", w=(1, 1, kernel))


@settings(max_examples=200)
@given(
    st.data(),
    st.sampled_from(["Conv", "ConvTranspose", "MaxPool"]),
    st.integers(9, 14),
    st.integers(1, 4),
    st.integers(1, 3),
)
def test_explicit_windows_compute_what_onnxruntime_does(data, op, size, kernel, stride):
    attributes = {"kernel_shape": [kernel], "strides": [stride], "dilations": [data.draw(st.integers(1, 2))]}
    if data.draw(st.booleans()):
        attributes["auto_pad"] = data.draw(st.sampled_from(['"SAME_UPPER"', '"SAME_LOWER"', '"VALID"']))
    elif op == "ConvTranspose" and data.draw(st.booleans()):
        attributes["output_shape"] = [size * stride - data.draw(st.integers(0, 3))]
    else:
        attributes["pads"] = data.draw(st.lists(st.integers(0, kernel - 1), min_size=2, max_size=2))
        attributes["ceil_mode"] = data.draw(st.integers(0, 1)) if op == "MaxPool" else None
    model = single_node(op, size, kernel, **attributes)
    try:
        [window] = windows_of(load_model(model).graph.nodes[0])
    except Refusal:
        reject()
    assume(op != "MaxPool" or stride <= kernel or "auto_pad" not in attributes)  # onnxruntime refuses these
    assert run(model, {"x": np.zeros((1, 1, size), "f")})[0].shape[2] == window.output_size(size)
    assert_equivalent(model, single_node(op, size, kernel, **window_attributes([window])))
