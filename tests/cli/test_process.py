"""The command as a process: installed from a wheel, interrupted, and out of disk."""

import os
import pty
import resource
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

import onnx
import psutil
import pytest

from optimizer.testing import parse

OPT = Path(sys.executable).with_name("opt")
ROOT = Path(__file__).parents[2]
ENDLESS = """g (float[2] x) => (float[2] y) <int64 n = {1000000000000}, bool t = {1}> {
    i = Identity(x)
    y = Loop(n, t, i) <body = b (int64 k, bool c, float[2] v) => (bool d, float[2] w) {
        d = Identity(c) w = Sin(v) }> }"""


def test_the_wheel_runs_among_a_user_s_own_modules(folder, tmp_path_factory):
    place = tmp_path_factory.mktemp("installed")
    source = shutil.copytree(ROOT, place / "source", ignore=shutil.ignore_patterns(".*", "build", "corpus", "tests"))
    build = f"from setuptools.build_meta import build_wheel; build_wheel({str(place)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True)
    venv.create(place)
    python, [wheel] = place / "bin" / "python", place.glob("*.whl")
    subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", wheel], check=True
    )
    [packages] = place.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    installed = {path.name for path in packages.iterdir() if (path / "__init__.py").exists()}
    assert installed == {"optimizer", "onnx_opt_cli", "onnx_opt_passes"}
    for name in ("passes", "cli"):
        Path(f"{name}.py").write_text("raise SystemExit(99)")
    Path("script.py").write_text("from optimizer import optimize; print(optimize('model.onnx').report['changed'])")
    assert subprocess.run([python, "script.py"], capture_output=True, text=True).stdout == "True\n"
    for name in ("optimizer", "numpy"):
        Path(f"{name}.py").write_text("raise SystemExit(99)")
    for command in ("opt", "onnx-opt"):
        arguments = ["model.onnx", "--target", "vpu", "--report", "r.html"]
        result = subprocess.run([place / "bin" / command, *arguments], capture_output=True, text=True)
        assert (result.returncode, result.stderr) == (0, "")
        assert "split-conv-pool 1" in result.stdout


def test_help_imports_nothing_heavy():
    script = "import sys; from onnx_opt_cli.main import opt; opt(['--help'], standalone_mode=False); "
    script += "sys.exit(str(sys.modules))"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False).stderr.split(
        "'"
    )
    assert "onnx_opt_cli.main" in modules
    assert not {"numpy", "onnx", "onnxruntime", "rich", "jinja2"} & set(modules)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_leaves_no_file_and_no_process(folder, number):
    onnx.save(parse(ENDLESS), "model.onnx")
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731  (background jobs ignore it)
    process = psutil.Popen([OPT, "model.onnx"], stderr=subprocess.PIPE, text=True, preexec_fn=restore)
    while not list(folder.glob(".opt-*/*.onnx")):
        assert process.poll() is None
        time.sleep(0.05)
    children = process.children(recursive=True)
    process.send_signal(number)
    assert "Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 128 + number
    assert children
    assert not psutil.wait_procs(children, timeout=10)[1]
    assert os.listdir() == ["model.onnx"]


def test_a_full_disk_leaves_the_old_output(folder):
    Path("model.opt.onnx").write_text("earlier")
    result = subprocess.run(
        [OPT, "model.onnx", "--no-verify"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)),
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (2, "error: cannot write model.opt.onnx: File too large\n")
    assert sorted(os.listdir()) == ["model.onnx", "model.opt.onnx"]
    assert Path("model.opt.onnx").read_text() == "earlier"


def test_progress_shows_on_a_terminal(folder):
    onnx.save(parse(ENDLESS), "model.onnx")
    ours, theirs = pty.openpty()
    process = subprocess.Popen([OPT, "model.onnx"], stderr=theirs, env={**os.environ, "TERM": "xterm"})
    os.close(theirs)
    shown = b""
    try:
        while b"model.onnx: " not in shown:
            shown += os.read(ours, 1024)
    finally:
        process.terminate()
        process.wait()
    assert b"error" not in shown


@pytest.mark.parametrize("redirection", ["", ">&-", ">/dev/full"])
def test_a_log_that_cannot_be_written_changes_nothing(folder, redirection):
    reader, writer = os.pipe()
    os.close(reader)
    script = f'"$0" model.onnx model.onnx --no-verify --report r.json {redirection}'
    result = subprocess.run(["sh", "-c", script, OPT], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")
    assert sorted(os.listdir()) == ["model.onnx", "model.opt.onnx", "r.json"]
