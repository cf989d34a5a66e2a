import json

import numpy as np
import onnx
import pytest

from optimizer.testing import parse


@pytest.fixture(autouse=True)
def models(folder):
    text = "g (float[N,4] x) => (float[1,1] y) { t = Tile(x, n) s = Sin(t) y = ReduceMax(s) }"
    for name, repeats in (("small", 1), ("large", 1 << 20)):
        onnx.save(parse(text, n=np.int64([1, repeats])), f"{name}.onnx")


def measured(opt, *arguments):
    return json.loads(opt("bench", *arguments, "--seconds=0", "--json").stdout)


def test_two_models_get_a_ratio_and_memory_of_their_own(opt):
    found = measured(opt, "small.onnx", "large.onnx", "--dim", "N=2", "--threads", "1", "--profile")
    small, large = found["models"]
    assert (found["runtime"], found["threads"], found["input_shapes"]) == ("onnxruntime", 1, {"x": [2, 4]})
    assert found["ratio"]["p10"] <= found["ratio"]["median"] <= found["ratio"]["p90"]
    assert large["memory_bytes"] - small["memory_bytes"] > 24 << 20
    assert {each["op"] for each in large["ops"]} == {"Tile", "Sin", "ReduceMax"}
    assert sum(each["share"] for each in large["ops"]) == pytest.approx(1)


def test_given_inputs_are_used(opt):
    np.save("x.npy", np.float32(np.arange(28).reshape(7, 4)))
    found = measured(opt, "small.onnx", "--input-data", "x.npy")
    assert (found["input_shapes"], found["ratio"]) == ({"x": [7, 4]}, None)


def test_settings_come_from_a_file_too(opt, folder):
    (folder / "pyproject.toml").write_text("[tool.opt]\nthreads = 1\nopset = 13")
    assert measured(opt, "small.onnx")["threads"] == 1
    assert opt("small.onnx").exit_code == 0


def test_the_table_has_a_row_for_each_model(opt):
    lines = opt("bench", "small.onnx", "small.onnx", "--seconds=0", "--profile").output.splitlines()
    assert sum(line.startswith("small.onnx") and " ms" in line for line in lines) == 2
    assert any(line.startswith("The second takes") for line in lines) and any(line.startswith("Sin") for line in lines)


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        (["small.onnx", "--threads=0"], 2, "--threads must be finite and positive"),
        (["small.onnx", "--seconds=nan"], 2, "--seconds must be finite"),
        (["small.onnx", "--input-shape=2,5"], 2, "a fixed size cannot change"),
        (["missing.onnx"], 2, "missing.onnx"),
        (["small.onnx", "renamed.onnx"], 2, "an input 'z' that the first lacks"),
        (["small.onnx", "fixed.onnx", "--dim=N=2"], 1, "fixed.onnx fails in onnxruntime"),
    ],
)
def test_mistakes_get_one_message(opt, arguments, code, cause):
    onnx.save(parse("g (float[4] z) => (float[4] y) { y = Neg(z) }"), "renamed.onnx")
    onnx.save(parse("g (float[9,4] x) => (float[9,4] y) { y = Neg(x) }"), "fixed.onnx")
    result = opt("bench", *arguments, code=code)
    assert cause in result.stderr and result.stderr.count("\n") == 1
