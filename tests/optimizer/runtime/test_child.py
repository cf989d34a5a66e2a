import signal
import subprocess
import sys
import tempfile
import time

import ml_dtypes
import numpy as np
import onnx
import psutil
import pytest

from optimizer.io.load import load
from optimizer.runtime import child
from optimizer.runtime.child import Runtime
from optimizer.runtime.errors import CrashError, HangError, RunError
from optimizer.testing import RUNTIME, parse
from tests.optimizer.verify.support import CRASHES, HANGS

X = {"x": np.float32([1, -2, 3])}
NEGATION = "g (float[3] x) => (float[3] y) { y = Neg(x) }"


def skeleton(text, **weights):
    return load(parse(text, opset=21, **weights)).skeleton


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "int4"])
def test_types_that_numpy_lacks_go_in_and_out(dtype):
    name = dtype.replace("_", "")
    fed = X["x"].astype(getattr(ml_dtypes, dtype))
    to = onnx.helper.np_dtype_to_tensor_dtype(fed.dtype)
    model = skeleton(f"g ({name}[3] x) => (float[3] y, {name}[3] z) {{ y = Cast<to = 1>(x)  z = Cast<to = {to}>(y) }}")
    y, z = RUNTIME.evaluate(model, {"x": fed})
    assert y.tolist() == z.tolist() == [1, -2, 3] and z.dtype == fed.dtype


def test_sequences_optionals_and_strings_go_in_and_out():
    text = """g (seq(float[3]) s, optional(float[3]) o, string[1] t) => (seq(float[3]) a, bool b, string[1] c) {
        a = Identity(s)  b = OptionalHasElement(o)  c = Identity(t) }"""
    a, b, c = RUNTIME.evaluate(skeleton(text), {"s": [X["x"]], "o": None, "t": np.array(["é"], object)})
    assert (a[0].tolist(), b.item(), c.tolist()) == ([1, -2, 3], False, ["é"])


def test_large_weights_in_memory_go_through_a_file_that_is_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(child, "_MAX_PIPED_WEIGHTS", 0)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    weight = np.arange(3000, dtype=np.float32)
    [y] = RUNTIME.evaluate(skeleton("g () => (float[3000] y) { y = Add(v, w) }", v=weight, w=-2 * weight), {})
    assert y.tolist() == (-weight).tolist() and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("model", "feeds", "error"), [(CRASHES, X, CrashError), (HANGS, X, HangError), (NEGATION, {}, RunError)]
)
def test_the_runtime_works_again_after_a_failure_and_prints_nothing(model, feeds, error, capfd):
    with Runtime(timeout=2) as runtime:
        with pytest.raises(error):
            runtime.evaluate(skeleton(model), feeds)
        assert runtime.evaluate(skeleton(NEGATION), X)[0].tolist() == [-1, 2, -3]
    assert capfd.readouterr() == ("", "")


def test_modules_in_the_working_folder_are_not_imported(tmp_path, monkeypatch):
    for name in ("optimizer", "passes", "cli", "numpy", "onnxruntime", "queue"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit(9)")
    monkeypatch.chdir(tmp_path)
    with Runtime() as runtime:
        assert runtime.evaluate(skeleton(NEGATION), X)
        assert psutil.Process(runtime.start().pid).environ()["ORT_DISABLE_TELEMETRY"] == "1"


PARENT = """
import sys
from optimizer.runtime.launch import prestart
prestart()
assert "numpy" not in sys.modules
import numpy
from optimizer.io.load import load
from optimizer.runtime.child import Runtime
with Runtime() as runtime:
    runtime.load(load(sys.argv[1]).skeleton)
    print(flush=True)
    runtime.run({"x": numpy.ones(3, "float32")})
"""


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_hung_child_ends_with_its_parent(ending, tmp_path):
    onnx.save(parse(HANGS), tmp_path / "hangs.onnx")
    script = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)" + PARENT
    command = [sys.executable, "-c", script, tmp_path / "hangs.onnx"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as parent:
        parent.stdout.readline()
        [worker] = psutil.Process(parent.pid).children()
        idle = worker.cpu_times().user
        while worker.cpu_times().user < idle + 0.05:
            time.sleep(0.01)
        parent.send_signal(ending)
    for _ in range(1000):
        if not is_alive(worker):
            return
        time.sleep(0.01)
    worker.kill()
    pytest.fail("the child outlived its parent")
