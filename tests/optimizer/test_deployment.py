"""After verification, a result has to load and agree in the runtime that its target names."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import pytest

from optimizer import MismatchError, UsageError, bench, optimize
from optimizer.testing import parse

MODULES = {"onnxruntime": "onnxruntime", "openvino": "openvino", "tract": "tract", "opencv": "cv2"}
RUNTIMES = [
    pytest.param(name, marks=pytest.mark.skipif(not find_spec(module), reason="an optional extra"))
    for name, module in MODULES.items()
]
NETWORK = parse(
    "g (float[1,4,8,8] x) => (float[1,4,8,8] y) { c = Conv<pads=[1,1,1,1]>(x, w) m = Mul(c, s) y = Relu(m) }",
    w=(4, 4, 3, 3),
    s=(4, 1, 1),
)


def chain(body, shape="3,3"):
    return parse(f"g (float[{shape}] x) => (float[] y) {{ a = Abs(x) i = Identity(a) {body} }}", k=np.float32(0.5))


@pytest.fixture
def demo(tmp_path, monkeypatch):
    """The profile of a backend that a plugin has installed."""
    package = tmp_path / "demo-1.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Name: demo\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[onnx_opt.backends]\ndemo = demo_backend:Demo\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent / "runtime"))
    (tmp_path / "demo.toml").write_text('runtime = "demo"')
    return tmp_path / "demo.toml"


def failure(model, target, **settings):
    with pytest.raises(MismatchError) as caught:
        optimize(model, target=target, **settings)
    return caught.value.report["deployment"]


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_result_is_run_and_timed_in_each_runtime(runtime, tmp_path):
    result = optimize(NETWORK, target=runtime, output=tmp_path / "out.onnx")
    assert result.report["deployment"]["message"].startswith(f"loads and agrees in {runtime} on ")
    [measured] = bench(result, target=runtime, threads=1, seconds=0, profile=runtime != "tract")["models"]
    assert measured["runs"] >= 5 and measured["latency_seconds"]["median"] > 0
    assert runtime == "tract" or any("Conv" in each["op"] for each in measured["ops"])


@pytest.mark.parametrize("runtime", RUNTIMES[1:])
def test_an_op_that_the_runtime_lacks_is_named(runtime):
    model = parse("g (float[4] x) => (float[4] y) { a = Sigmoid(x) i = Identity(a) y = Bernoulli(i) }")
    found = failure(model, runtime)
    assert (found["op"], found["original_fails"]) == ("Bernoulli", True)
    assert found["message"].endswith("The original fails there too at Bernoulli")


def test_a_plugin_adds_a_backend(demo):
    assert optimize(NETWORK, target=demo).report["deployment"]["verdict"] == "passed"
    assert bench(NETWORK, target=demo, seconds=0)["runtime"] == "demo"
    with pytest.raises(UsageError, match="--profile: demo: it cannot tell"):
        bench(NETWORK, target=demo, seconds=0, profile=True)


@pytest.mark.parametrize(
    ("op", "words"),
    [("Det", "no such kernel"), ("Sin", "computes the result differently"), ("Cos", "crashed (SIGABRT)")],
)
def test_a_fault_that_the_original_shares_is_traced_to_its_node(demo, op, words, tmp_path):
    found = failure(chain(f"[culprit] b = {op}(i) c = Neg(b) y = Exp(c)"), demo, output=tmp_path / "out.onnx")
    assert (found["op"], found["original_fails"]) == (op, True)
    assert words in found["message"] and found["message"].endswith(f"there too at {op} node 'culprit'")
    assert not (tmp_path / "out.onnx").exists()


def test_a_fault_that_a_rewrite_brought_in_is_told_apart(demo):
    model = parse("g (float[9] x) => (float[9] y) { m = Mul(x, k) y = Max(x, m) }", k=np.float32(0.5))
    found = failure(model, demo)
    assert (found["op"], found["original_fails"]) == ("LeakyRelu", False)
    assert optimize(model, target=demo, verify=False).report["deployment"] is None


def test_an_original_that_does_not_load_excuses_no_wrong_value(demo):
    demo.write_text('runtime = "demo"\nlimits.forbidden_ops = ["LeakyRelu"]')
    model = parse("g (float[N,3] x) => (float[N,3] y) { r = LeakyRelu(x) s = Sign(x) y = Add(r, s) }")
    assert optimize(model, target=demo, dims={"N": 1}).report["deployment"]["verdict"] == "passed"
    assert failure(model, demo)["op"] == "Sign"


def test_a_runtime_may_approximate_as_much_as_it_does_in_the_original(demo):
    report = optimize(chain("y = Tanh(i)"), target=demo).report
    assert report["deployment"]["message"].endswith("it moves the original's outputs as much")


def test_random_ops_are_compared_without_their_noise(demo):
    noisy = "n = RandomNormalLike(i) b = Add(i, n) y = {}(b)"
    assert "noise" in optimize(chain(noisy.format("Neg")), target=demo).report["deployment"]["message"]
    assert "differently" in failure(chain(noisy.format("Sin")), demo)["message"]


def run_command(folder, prelude, *arguments):
    """`prelude` runs at the start of every Python process, the children too."""
    (folder / "sitecustomize.py").write_text(prelude)
    onnx.save(NETWORK, folder / "m.onnx")
    # Telemetry stays quiet where it sees CI, or finds an earlier choice in the home folder.
    environment = {"PATH": os.environ["PATH"], "HOME": str(folder), "PYTHONPATH": str(folder)}
    command = [Path(sys.executable).with_name("opt"), *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_a_missing_runtime_is_named_with_its_install_command(tmp_path):
    done = run_command(tmp_path, "import sys; sys.modules['tract'] = None", "m.onnx", "--target", "tract")
    assert done.returncode == 2 and "pip install 'onnx-opt[tract]'" in done.stderr
    assert not (tmp_path / "m.opt.onnx").exists()


_REFUSE_SOCKETS = """
import os, sys
def watch(event, arguments):
    is_telemetry = event == "import" and arguments[0].startswith("openvino_telemetry.")
    if is_telemetry or (event.startswith("socket.") and event != "socket.gethostname"):
        with open(os.path.join(os.environ["HOME"], "seen"), "a") as log:
            print(event, file=log)
        raise ImportError(event)
sys.addaudithook(watch)
"""


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_no_socket_opens(runtime, tmp_path):
    assert run_command(tmp_path, _REFUSE_SOCKETS, "m.onnx", "--target", runtime).returncode == 0
    done = run_command(tmp_path, _REFUSE_SOCKETS, "bench", "m.onnx", "--target", runtime, "--seconds=0", "--json")
    assert json.loads(done.stdout)["runtime"] == runtime
    assert not (tmp_path / "seen").exists()


@pytest.mark.skipif(not find_spec("openvino_telemetry"), reason="it comes with an optional extra")
def test_the_watch_on_sockets_notices_a_plain_import_of_openvino(tmp_path):
    script, environment = f"{_REFUSE_SOCKETS}\nimport openvino", {"HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert (tmp_path / "seen").exists()
