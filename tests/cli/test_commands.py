import json
from pathlib import Path

import onnx
import pytest
from click.shell_completion import ShellComplete

from onnx_opt_cli.main import opt as command
from optimizer.testing import parse


def test_compare(opt):
    opt("model.onnx", "--no-verify")
    assert "equivalent" in opt("compare", "model.onnx", "model.opt.onnx").output
    other = onnx.load("model.onnx")
    other.graph.node[2].op_type = "Abs"
    onnx.save(other, "other.onnx")
    opt("compare", "model.onnx", "other.onnx", "--report", "r.json", "--report", "r.md", "--report", "r.html", code=1)
    assert json.loads(Path("r.json").read_text())["verification"]["outputs"][0]["max_abs_error"] > 0
    assert "Verification failed" in Path("r.md").read_text()
    opt("compare", "model.onnx", "missing.onnx", code=2)


def test_compare_a_dynamic_model_with_one_whose_dimension_was_fixed(opt):
    onnx.save(parse("g (float[N,3] x) => (float[N,3] y) { y = Relu(x) }"), "d.onnx")
    opt("d.onnx", "--dim", "N=2")
    opt("compare", "d.onnx", "d.opt.onnx", "--dim", "N=2")


def test_inspect(opt):
    facts = json.loads(opt("inspect", "model.onnx", "--json").output)
    assert facts["inputs"] == [{"name": "image", "type": "float32", "shape": [1, 16, 56, 56]}]
    assert facts["macs"] == 256 * 56 * 56 * 16 * 9 + 256 * 10
    assert facts["peak_activation_bytes"] >= 256 * 56 * 56 * 4
    assert "Limits of target gna" in opt("inspect", "model.onnx", "--target", "gna", "--strict", code=4).output


def test_plan(opt):
    assert "executed" in opt("plan", "model.onnx").output
    assert json.loads(Path("model.plan.json").read_text())["tensors"]["scores"]["region"] == "output"
    assert "name of a model" in opt("plan", "model.onnx", "-o", "model.onnx", code=2).stderr
    onnx.save(parse("g (float[N,3] x) => (float[N,3] y) { y = Relu(x) }"), "d.onnx")
    assert "--dim N=" in opt("plan", "d.onnx", code=2).stderr


def test_passes(opt):
    assert "split-conv-pool" in opt("passes").output
    assert "splitHwConvAndPool" in opt("passes", "split-conv-pool").output


def test_the_reference_page_is_the_registry_s(opt):
    page = Path(__file__).parents[2] / "docs" / "passes.md"
    assert page.read_text() == opt("passes", "--markdown").output, "run: opt passes --markdown > docs/passes.md"


@pytest.mark.parametrize(
    ("words", "incomplete", "expected"),
    [
        ([], "insp", "inspect"),
        ([], "--memory", "--memory-budget"),
        (["m.onnx", "-p"], "remove-dead,split-c", "remove-dead,split-conv-pool"),
        (["m.onnx", "--target"], "v", "vpu"),
        (["passes"], "fuse-p", "fuse-prelu"),
    ],
)
def test_shell_completion(words, incomplete, expected):
    completions = ShellComplete(command, {}, "opt", "_OPT_COMPLETE").get_completions(words, incomplete)
    assert [item.value for item in completions] == [expected]
