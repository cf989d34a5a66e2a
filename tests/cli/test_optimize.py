import json
import shutil
from importlib.metadata import EntryPoint
from pathlib import Path

import onnx
import pytest

from optimizer import job
from optimizer.rewrite import registry
from optimizer.testing import assert_equivalent, parse

DYNAMIC = """g (float[N,16,H,W] x) => (float[N,256,?,?] y) {
    c = Conv<pads=[1,1,1,1]>(x, w) y = MaxPool<kernel_shape=[3,3], strides=[2,2]>(c) }"""


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_main_job_verifies_and_writes_beside_the_model(opt, folder):
    output = opt("model.onnx", "-p", "split-conv-pool").output
    assert "split-conv-pool: 1 applied" in output
    assert "verified" in output
    assert listing(folder) == ["model.onnx", "model.opt.onnx"]
    result = onnx.load("model.opt.onnx")
    assert [node.op_type for node in result.graph.node].count("Conv") == 4
    assert_equivalent(onnx.load("model.onnx"), result)


def test_the_same_input_gives_the_same_bytes(opt):
    for name in ("a.onnx", "b.onnx"):
        opt("model.onnx", "--target", "vpu", "--no-verify", "-o", name)
    assert Path("a.onnx").read_bytes() == Path("b.onnx").read_bytes()


def test_a_wrong_third_party_pass_exits_1_and_writes_nothing(opt, folder, monkeypatch):
    plugin = EntryPoint("wrong", "tests.wrong_pass:WRONG", registry.GROUP)
    monkeypatch.setattr(registry, "_entry_points", lambda known=registry._entry_points(): [*known, plugin])  # noqa: B008
    Path("model.opt.onnx").write_text("earlier")
    result = opt("model.onnx", "-p", "wrong", "--report", "r.json", "--failing-inputs", "bad.npz", code=1)
    assert "--skip relu-to-abs" in result.stderr
    assert listing(folder) == ["bad.npz", "model.onnx", "model.opt.onnx", "r.json"]
    assert Path("model.opt.onnx").read_text() == "earlier"
    assert json.loads(Path("r.json").read_text())["verification"]["verdict"] == "failed"
    opt("model.onnx", "-p", "wrong", "--skip", "relu-to-abs")


def test_a_pass_that_changes_nothing_says_what_to_do(opt):
    onnx.save(parse(DYNAMIC, w=(256, 16, 3, 3)), "dynamic.onnx")
    assert "pass --input-shape" in opt("dynamic.onnx", "-p", "split-conv-pool", "--no-verify").output
    assert "1 applied" in opt("dynamic.onnx", "-p", "split-conv-pool", "--input-shape", "1x16x56x56").output
    assert "nothing matches" in opt("model.onnx", "-p", "deconv-to-conv", "--no-verify").output


def test_explain_lists_each_rewrite(opt):
    assert "4 tiles of 64 channels" in opt("model.onnx", "-p", "split-conv-pool", "--explain", "--no-verify").output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["-p", "split-conv-pol"], "did you mean 'split-conv-pool'"),
        (["-p", "split-conv-pool:limt=1"], "did you mean 'limit'"),
        (["-p", "split-conv-pool:limit=big"], "not a size"),
        (["--skip", "fold-constant"], "did you mean 'fold-constants'"),
        (["-o", "missing/out.onnx"], "does not exist"),
        (["-o", "model.onnx/out.onnx"], "cannot write"),
        (["--report", "r.txt"], ".json, .md or .html"),
        (["--plan", "other.onnx"], "the name of a model"),
        (["--failing-inputs", "model.onnx"], "would be overwritten"),
        (["--failing-inputs", "a.npz", "--input-data", "./a.npz"], "would be overwritten"),
        (["--input-shape", "imag:1,16,8,8"], "did you mean 'image'"),
        (["--input-shape", "1,16"], "4 dimensions"),
        (["--input-shape", "1,3,56,56"], "cannot run at the input shapes"),
        (["--dim", "batch=1"], "unknown input dimension"),
        (["--test-shape", "2,16,56,56"], "fixed at 1"),
        (["--memory-budget", "32M"], "ambiguous"),
        (["--rtol", "nan"], "finite"),
        (["--state", "scores"], "OUTPUT=INPUT"),
        (["--outputs", "relu"], "its output is 'active'"),
    ],
)
def test_bad_usage_gets_one_message_and_no_file(opt, folder, arguments, cause):
    result = opt("model.onnx", *arguments, code=2)
    [line] = result.stderr.splitlines()
    assert cause in line
    assert listing(folder) == ["model.onnx"]


def test_a_mistyped_command_is_not_taken_for_a_model(opt):
    assert "did you mean 'inspect'" in opt("inspct", "model.onnx", code=2).stderr


def test_check_writes_nothing_and_says_whether_the_model_would_change(opt, folder):
    opt("model.onnx", "--check", code=5)
    assert listing(folder) == ["model.onnx"]
    assert opt("model.onnx", "--quiet").output == ""
    opt("model.opt.onnx", "--check")


def test_one_failure_does_not_stop_the_other_models(opt, folder):
    Path("bad.onnx").touch()
    shutil.copy("model.onnx", "other.onnx")
    result = opt("model.onnx", "bad.onnx", "other.onnx", "-o", "out", "--report", "r.json", code=2)
    assert listing(folder / "out") == ["model.opt.onnx", "other.opt.onnx"]
    assert result.stdout.splitlines()[-2].split()[0::4] == ["bad.onnx", "error"]
    assert [each["exit_code"] for each in json.loads(Path("r.json").read_text())["models"]] == [0, 2, 0]
    opt("model.onnx", "bad.onnx", "--check", code=2)


def test_models_that_would_overwrite_each_other_are_refused(opt):
    Path("more").mkdir()
    shutil.copy("model.onnx", "more")
    assert "both be written" in opt("model.onnx", "more/model.onnx", "-o", "out", code=2).stderr


def test_strict_makes_a_broken_limit_exit_4(opt, folder):
    opt("model.onnx", "--target", "gna", "--strict", "--no-verify", code=4)
    assert listing(folder) == ["model.onnx"]
    assert "limit broken" in opt("model.onnx", "--target", "gna", "--no-verify").output


def test_a_memory_budget_is_met_or_exits_4(opt, folder):
    assert "best reached" in opt("model.onnx", "--memory-budget", "100", code=4).stderr
    assert listing(folder) == ["model.onnx"]
    opt("model.onnx", "--memory-budget", "1MiB", "--plan", "plan.json")
    assert json.loads(Path("plan.json").read_text())["regions"]["arena"]["size"] <= 1 << 20


def test_control_codes_in_names_do_not_reach_the_terminal(opt):
    model = onnx.load("model.onnx")
    model.graph.node[0].name = "\x1b[2J[bold]conv\n"
    model.graph.input[0].name = model.graph.node[0].input[0] = "\x1b]0;[red]x"
    onnx.save(model, "model.onnx")
    assert r"\x1b[2J[bold]conv\n" in opt("model.onnx", "-p", "split-conv-pool", "--explain", "--no-verify").output
    assert r"\x1b]0;[red]x" in opt("inspect", "model.onnx").output


def test_an_option_before_a_command(opt):
    assert "comes before its options" in opt("-q", "compare", "model.onnx", "model.onnx", code=2).stderr


@pytest.mark.parametrize(("fault", "cause"), [(MemoryError, "out of memory"), (KeyError, "unexpected KeyError")])
def test_an_unforeseen_failure_is_reported_and_stops_no_other_model(opt, monkeypatch, fault, cause):
    def load(path, real=job.load_any):
        if path == "first.onnx":
            raise fault
        return real(path)

    monkeypatch.setattr(job, "load_any", load)
    [line] = opt("first.onnx", "model.onnx", "--no-verify", "--report", "r.json", code=2).stderr.splitlines()
    assert cause in line
    assert [each["exit_code"] for each in json.loads(Path("r.json").read_text())["models"]] == [2, 0]


def test_a_report_may_go_into_the_new_output_folder_under_home(opt, folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder / "Zo\u00eb M"))
    opt("model.onnx", "--no-verify", "--output=~/out/", "--report=~/out/r.md")
    assert listing(folder / "Zo\u00eb M" / "out") == ["model.opt.onnx", "r.md"]


def test_a_refused_output_is_reported(opt):
    opt("model.onnx", "b.onnx", "-o", "one.onnx", "--report", "r.json", "--report", "r.html", code=2)
    assert "must be a folder" in json.loads(Path("r.json").read_text())["models"][0]["error"]


def test_an_unset_variable_is_no_path(opt):
    assert "the path is empty" in opt("model.onnx", "-o", "", code=2).stderr


def test_a_report_never_replaces_weights(opt):
    onnx.save(onnx.load("model.onnx"), "model.onnx", save_as_external_data=True, location="weights.json")
    assert "its weights" in opt("model.onnx", "--report", "weights.json", code=2).stderr


def test_a_model_that_can_never_run_is_not_called_verified(opt):
    onnx.save(parse("g (float[2,3] x) => (float[2,3] y) { i = Identity(x) y = MatMul(i, w) }", w=(5, 3)), "bad.onnx")
    assert "invalid: the MatMul node 'y'" in opt("bad.onnx", code=2).stderr
