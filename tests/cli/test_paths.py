"""No command writes over what it reads, or two things to one file."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from optimizer import job
from optimizer.io import staging
from optimizer.io.load import data_files_named_by
from optimizer.testing import parse
from tests.optimizer.io.stored import contents, store, which


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_summary_and_the_reports_say_which_data_file_is_left(opt):
    store(1, "m.onnx")
    output = opt("m.onnx", "-o", "m.onnx", "--report", "r.json", "--report", "r.md", "--report", "r.html").output
    for text in (output, Path("r.md").read_text(), Path("r.html").read_text()):
        assert "the weights are in m.onnx.1.data" in text
        assert "the old m.onnx.data is left" in text
    assert json.loads(Path("r.json").read_text())["left_data_files"] == ["m.onnx.data"]


@pytest.mark.parametrize("location", [None, False])
@pytest.mark.parametrize("options", [[], ["-o", "."]])
def test_a_rerun_on_all_models_changes_nothing(opt, location, options):
    store(1, "a.onnx", location)
    store(2, "b.onnx", location)
    opt("a.onnx", "b.onnx", "--no-verify", *options)
    shutil.copy("b.opt.onnx", "b.opt.opt.onnx")
    before, inode = contents(), os.stat("a.opt.onnx").st_ino
    assert "a.opt.onnx is left as it is" in opt(*sorted(Path().glob("*.onnx")), "--no-verify", *options).output
    assert (contents(), os.stat("a.opt.onnx").st_ino) == (before, inode)


@pytest.mark.parametrize("location", [None, False])
@pytest.mark.parametrize("second", ["a.opt.onnx", "./a.opt.onnx", "link.onnx"])
def test_a_result_never_replaces_another_input(opt, location, second):
    store(1, "a.onnx", location)
    store(2, "a.opt.onnx", location)
    os.symlink("a.opt.onnx", "link.onnx")
    before = contents()
    assert "also given as an input" in opt("a.onnx", second, "--no-verify", code=2).stderr
    assert before.items() <= contents().items()


def test_an_earlier_result_that_differs_only_in_its_weights_is_not_taken_for_the_new(opt):
    store(1, "a.onnx")
    opt("a.onnx", "--no-verify")
    Path("a.opt.onnx.data").write_bytes(bytes(os.path.getsize("a.opt.onnx.data")))
    opt("a.onnx", "a.opt.onnx", "--no-verify", code=2)


@pytest.mark.parametrize("is_broken", [False, True])
def test_a_result_never_replaces_the_weights_of_another_input(opt, is_broken):
    store(1, "a.onnx")
    opt("a.onnx", "--no-verify")
    Path("kept.onnx").write_bytes(Path("a.opt.onnx").read_bytes() + b"\xff" * is_broken)
    store(2, "a.onnx")
    before = Path("a.opt.onnx.data").read_bytes()
    opt("a.onnx", "kept.onnx", "--no-verify", code=2 * is_broken)
    assert (which("a.opt.onnx"), Path("a.opt.onnx.data").read_bytes()) == (2, before)


def test_data_files_are_found_wherever_a_tensor_can_be(folder):
    def tensor(location):
        made = numpy_helper.from_array(np.zeros(1, np.int64))
        onnx.external_data_helper.set_external_data(made, location)
        return made

    model = parse("g (float[1] x) => (float[1] y) { y = Relu(x) }")
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(tensor("values"), tensor("indices"), [1]))
    branch = helper.make_graph([], "branch", [], [], [tensor("in_subgraph")])
    model.graph.node.append(helper.make_node("If", [], [], then_branch=branch))
    model.functions.add().node.append(helper.make_node("Constant", [], [], value=tensor("in_function")))
    Path("m.onnx").write_bytes(model.SerializeToString())
    assert set(map(str, data_files_named_by(Path("m.onnx")))) == {"values", "indices", "in_subgraph", "in_function"}


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("m.onnx out.onnx", "opt m.onnx -o out.onnx"),
        ("m.onnx m.opt.onnx", "opt m.onnx -o m.opt.onnx"),
        ("m.onnx m.opt.onnx x.npz", "name outputs with -o"),
        ("m.onnx set", "opt m.onnx -o set"),
        ("m.onnx out.onnx --config folder.toml", "opt m.onnx -o out.onnx"),
        ("m.onnx odd.onnx", "holds the weights of odd.onnx"),
        ("m.onnx -o x.npz --input-data x.npz", "given as --input-data"),
        ("m.onnx --plan x.npy --input-data x=x.npy", "given as --input-data"),
        ("m.onnx --plan set/input_0.pb --input-data set", "given as --input-data"),
        ("m.onnx --failing-inputs hard.npz --input-data x.npz", "given as --input-data"),
        ("m.onnx --plan base.toml --target device.toml", "a profile"),
        ("m.onnx -o folder.toml --config folder.toml", "holds the settings"),
        ("m.onnx -o x.npy --custom-op-library x.npy", "--custom-op-library"),
        ("m.onnx -o out --plan ./out", "cannot both"),
        ("m.onnx -o out.npz --failing-inputs out.npz", "cannot both"),
        ("m.onnx --plan r.json --report set/../r.json", "cannot both"),
        ("m.onnx -o r.md --report r.md", "cannot both"),
        ("m.onnx --plan m.opt.onnx.data", "for the weights of the result"),
        ("m.onnx --plan m.opt.onnx.2.data", "for the weights of the result"),
        ("m.onnx --plan weights.npz", "holds the weights of m.onnx"),
        ("m.onnx --failing-inputs weights.npz", "holds the weights of m.onnx"),
        ("compare m.onnx m.onnx --failing-inputs weights.npz", "holds the weights of m.onnx"),
        ("compare m.onnx m.onnx --report x.json --input-data x.json", "already used"),
        ("plan m.onnx -o weights.npz", "holds the weights of m.onnx"),
        ("plan m.onnx -o device.toml --target device.toml", "a profile"),
        ("plan m.onnx -o folder.toml --config folder.toml", "holds the settings"),
    ],
)
def test_a_collision_is_refused_before_any_work(opt, monkeypatch, command, cause):
    store(1, "m.onnx", "weights.npz")
    if "odd.onnx" in command:
        store(2, "odd.onnx", "m.opt.onnx")
    os.mkdir("set")
    for name in ("x.npz", "x.npy", "x.json", "set/input_0.pb", "base.toml"):
        Path(name).write_text("# kept")
    os.link("x.npz", "hard.npz")
    Path("device.toml").write_text('extends = "base.toml"')
    Path("folder.toml").write_text('output = "optimized/"')
    monkeypatch.setattr(job, "Rewriter", None)
    before = contents()
    assert cause in opt(*command.split(), code=2).stderr
    assert contents() == before


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells")
def test_a_report_that_is_a_mount_point_is_refused_before_any_work(opt, monkeypatch):
    store(1, "m.onnx")
    Path("my report.md").write_text("old")
    Path("mounts").write_text(f"/dev/sda1 {Path.cwd()}/my\\040report.md ext4 rw 0 0\n")
    monkeypatch.setattr(staging, "_MOUNTS", Path("mounts"))
    before = contents()
    assert "is a mount point" in opt("m.onnx", "--report", "my report.md", code=2).stderr
    assert contents() == before


def test_a_report_that_is_append_only_is_refused_before_any_work(opt):
    store(1, "m.onnx")
    Path("r.md").write_text("old")
    before = contents()
    if not shutil.which("chattr") or subprocess.run(["chattr", "+a", "r.md"], capture_output=True).returncode:
        pytest.skip("it takes root, and a file system with attributes")
    try:
        assert "cannot write r.md" in opt("m.onnx", "--report", "r.md", code=2).stderr
    finally:
        subprocess.run(["chattr", "-a", "r.md"], check=True)
    assert contents() == before
