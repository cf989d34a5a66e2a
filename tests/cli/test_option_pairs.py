"""Every pair of a command's options meets in some run, on every kind of model.

A run takes many options at once. One that ends it early, or that turns others off, hides what those would have done, so
such a run counts only for the pairs that include it. OPT_TEST_OPTIONS_PER_RUN=2 gives each pair a run of its own.
"""

import itertools
import json
import os
import pickle
import shutil
from pathlib import Path

import click
import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from onnx_opt_cli.main import opt as root
from onnx_opt_cli.optimize import optimize
from optimizer.runtime import child, launch, timing
from tests.cli.kinds import KINDS, SHAPE, store
from tests.optimizer.io.stored import contents

MOST_PER_RUN = int(os.environ.get("OPT_TEST_OPTIONS_PER_RUN", "99"))
COMMANDS = {"optimize": optimize, **root.commands}
ARGUMENTS = {
    "optimize": "m.onnx",
    "compare": "compare m.onnx m.onnx",
    "passes": "passes fit-memory",
    "bench": "bench m.onnx --seconds=0",
}
VALUES = {
    "--output": ["out/result"],
    "--pass": ["schedule,fold-constants"],
    "--skip": ["inline-functions"],
    "--target": ["vpu", "cldnn", "gna", "npu.toml"],
    "--state": ["y=x"],
    "--input-shape": ["2,8,8,8"],
    "--dim": ["N=1"],
    "--inputs": ["a"],
    "--outputs": ["b"],
    "--opset": ["13", "23"],
    "--memory-budget": ["min", "3KiB"],
    "--plan": ["out/plan.json"],
    "--report": ["out/r.json", "out/r.md", "out/r.html"],
    "--input-data": ["x.npy"],
    "--test-shape": ["1,8,8,8"],
    "--rtol": ["0.01"],
    "--atol": ["0.001"],
    "--threads": ["1"],
    "--seconds": ["0"],
    "--seed": ["3"],
    "--timeout": ["100"],
    "--custom-op-library": ["empty.so"],
    "--failing-inputs": ["out/failing.npz"],
    "--config": ["settings.toml"],
}
NEEDED = {("plan", "dynamic"): "--dim=N=1", ("plan", "custom"): "--no-verify"}
TURNING_OTHERS_OFF = ("--check", "--no-verify", "--version")


def choices_of(command):
    """Each way to give one option. A new option that takes a value needs an entry in VALUES."""
    for option in (each for each in command.params if isinstance(each, click.Option)):
        name = max(option.secondary_opts or option.opts, key=len)
        yield from [name] if option.is_flag else (f"{name}={value}" for value in VALUES[name])


def can_meet(one, other):
    name = one.partition("=")[0]
    return name == "--report" or name != other.partition("=")[0]


@pytest.fixture(scope="module")
def reused_children():
    """Starting onnxruntime would take most of the time."""
    idle = []

    def keep(process):
        try:
            pickle.dump(("unload", ()), process.stdin)
            process.stdin.flush()
            pickle.load(process.stdout)
            idle.append(process)
        except (OSError, EOFError):
            launch.end_child(process)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(launch, "prestart", lambda: None)
        patch.setattr(child, "obtain_child", lambda name: idle.pop() if idle else launch.obtain_child(name))
        patch.setattr(child, "end_child", keep)
        patch.setattr(timing, "_TURN_SECONDS", 0)
        patch.setattr(child.Runtime, "abort", lambda self: None)
        yield
    for process in idle:
        launch.end_child(process)


class Runs:
    def __init__(self, name, kind):
        self.name = name
        self.arguments = ARGUMENTS.get(name, f"{name} m.onnx").split()
        store(kind, "m.onnx")
        np.save("x.npy", np.random.default_rng(0).standard_normal(SHAPE, np.float32))
        shutil.copy(Path(__file__).parents[2] / "examples/targets/npu.toml", ".")
        Path("settings.toml").write_text("explain = true")
        Path("empty.so").touch()
        self.inputs = contents()
        self.completed = {}

    def completes(self, choices):
        if (key := frozenset(choices)) not in self.completed:
            self.completed[key] = self._run(choices) in (0, 5)
        return self.completed[key]

    def _run(self, choices):
        os.makedirs("out", exist_ok=True)
        arguments = [*self.arguments, *choices]
        result = CliRunner().invoke(root, arguments, catch_exceptions=False)
        code, story = result.exit_code, f"opt {' '.join(arguments)}\n{result.output}"
        # No rewrite is wrong, so nothing differs; and a rule that raises is reported as a warning.
        assert code in (0, 2, 3, 4, 5), story
        assert not any(word in result.output for word in ("unexpected", "Traceback", "warning:", "Usage:")), story
        errors = [line for line in result.stderr.splitlines() if line.startswith("error: ")]
        assert len(errors) == (code in (2, 3, 4)), story
        assert code != 5 or "--check" in choices, story
        assert code != 4 or any(each.startswith(("--strict", "--memory-budget=3")) for each in choices), story
        after = contents()
        assert self.inputs.items() <= after.items(), story
        written = after.keys() - self.inputs.keys()
        assert {path for path in written if not path.endswith(".data")} == self._expected(choices, code), story
        assert code == 0 or not any(path.endswith(".data") for path in written), story
        for path in written:
            self._check_file(path, code)
        for path in written:  # only now, since a model needs its data
            os.remove(path)
        return code

    def _expected(self, choices, code):
        if "--version" in choices:
            return set()
        given = [each.partition("=")[::2] for each in choices]
        files, values = {path for name, path in given if name == "--report"}, dict(given)
        default = {"optimize": "m.opt.onnx", "plan": "m.plan.json"}.get(self.name)
        if default and code == 0 and "--check" not in choices:
            files |= {values.get("--output", default), values.get("--plan")} - {None}
        return files

    def _check_file(self, path, code):
        if path.endswith("r.json"):
            assert json.loads(Path(path).read_text())["exit_code"] == code
        elif path.endswith((".md", ".html")):
            assert "m.onnx" in Path(path).read_text()
        elif path.endswith(".json") or self.name == "plan":
            assert json.loads(Path(path).read_text())["tensors"]
        elif not path.endswith(".data"):
            onnx.checker.check_model(onnx.load(path, format="protobuf"), full_check=True)


def stopper_among(choices, runs):
    """A smallest part of a failing run that still fails."""
    if len(choices) > 1:
        for half in (choices[: len(choices) // 2], choices[len(choices) // 2 :]):
            if not runs.completes(half):
                return stopper_among(half, runs)
    for choice in list(choices):
        if not runs.completes(rest := [each for each in choices if each != choice]):
            choices = rest
    return set(choices)


@pytest.mark.parametrize(
    ("name", "kind"), [pair for pair in itertools.product(COMMANDS, KINDS) if pair != ("bench", "custom")]
)
def test_all_pairs_of_options(name, kind, tmp_path, monkeypatch, reused_children):
    monkeypatch.chdir(tmp_path)
    runs, choices = Runs(name, kind), list(choices_of(COMMANDS[name]))
    pairs = [{a, b} for a, b in itertools.combinations(choices, 2) if can_meet(a, b)] + [{each} for each in choices]
    stoppers = [{each} for each in TURNING_OTHERS_OFF]
    if (name, kind) in NEEDED:
        runs.arguments.append(NEEDED[name, kind])
    assert runs.completes([])
    while pairs:
        row = set(seed := pairs[0])
        hiding = [each for each in stoppers if each <= seed]
        counted = [pair for pair in pairs if all(each <= pair for each in hiding)]
        for pair in counted:
            grown = row | pair
            fits = len(grown) <= MOST_PER_RUN and all(can_meet(a, b) for a in grown - row for b in grown - {a})
            if fits and all(each in hiding for each in stoppers if each <= grown):
                row = grown
        if runs.completes(sorted(row)) or hiding or row == seed:
            pairs = [pair for pair in pairs if not (pair <= row and pair in counted)]
        else:
            stoppers.append(stopper_among(sorted(row), runs))
