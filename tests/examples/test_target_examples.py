import os
import subprocess
import sys
import tomllib
from collections import Counter
from pathlib import Path

import onnx

from optimizer.testing import assert_equivalent, random_feeds
from tests.passes.gna.checker import violations

EXAMPLES = Path(__file__).parents[2] / "examples"


def run_example(script, name, folder, *arguments, path=()):
    """What the script printed, and the model before and after."""
    search = os.pathsep.join(map(str, [*path, EXAMPLES.parent]))
    environment = os.environ | {"PYTHONPATH": search, "PYTHONDONTWRITEBYTECODE": "1"}
    command = [sys.executable, EXAMPLES / script, *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert done.stdout.endswith("verification passed\n")
    before, after = (onnx.load(Path(folder, *arguments, name + suffix)) for suffix in (".onnx", ".opt.onnx"))
    assert_equivalent(before, after, random_feeds(before, smallest=7))
    return done.stdout, before, after


def ops(model):
    return Counter(node.op_type for node in model.graph.node)


def test_vpu(tmp_path):
    printed, _, after = run_example("targets/vpu_classifier.py", "classifier", tmp_path)
    assert (ops(after)["Conv"], ops(after)["MaxPool"], ops(after)["Gemm"]) == (6, 4, 0)
    assert "over a limit" not in printed


def test_cldnn(tmp_path):
    _, _, after = run_example("targets/cldnn_upscaler.py", "upscaler", tmp_path, "new folder")
    assert ops(after) == {"Conv": 6, "Relu": 1, "Concat": 1, "DepthToSpace": 1}


def test_gna(tmp_path):
    _, before, after = run_example("targets/gna_speech.py", "speech", tmp_path)
    feeds, state = random_feeds(before), [("next_memory", "memory"), ("next_history", "history")]
    assert set(dict(violations(before, feeds, state))) == {"width", "alignment", "address"}
    assert violations(after, feeds, state) == []
    assert (ops(after)["Transpose"], ops(after)["PRelu"]) == (0, 1)


def test_custom_profile(tmp_path):
    printed, _, after = run_example("targets/custom_profile.py", "block", tmp_path)
    assert (ops(after)["MaxPool"], ops(after)["ConvTranspose"]) == (4, 0)
    assert "over a limit: stem: its kernel side is 7" in printed


def test_third_party_pass(tmp_path):
    """Writes the metadata that an installer would, since building the package needs the network."""
    project = tomllib.loads((EXAMPLES / "plugin/pyproject.toml").read_text())["project"]
    metadata = tmp_path / "opt_expand_pow-0.1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    ((group, entries),) = project["entry-points"].items()
    (metadata / "entry_points.txt").write_text("\n".join([f"[{group}]", *map(" = ".join, entries.items())]))
    _, _, after = run_example("plugin/demo.py", "cube", tmp_path, path=[tmp_path])
    assert ops(after) == {"Mul": 2}
