"""tract as a backend."""

import json
import os
import re
from collections.abc import Iterable
from typing import Any

import tract

from optimizer.runtime.backend import Backend, LoadOptions, ModelFile
from optimizer.runtime.errors import OptionError, RunError


class Tract(Backend):
    def __init__(self) -> None:
        os.environ["RUST_BACKTRACE"] = "0"  # or each message holds one

    def open(self, model: ModelFile, options: LoadOptions) -> None:
        if (options.threads or 1) > 1:
            raise OptionError("--threads: the Python package of tract has one thread only")
        self._inputs = model.inputs
        self._runnable = tract.onnx().load(model.path).into_model().into_runnable()

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        return [tensor.to_numpy().copy() for tensor in self._runnable.run([feeds[name] for name in self._inputs])]

    def profile(self, model: ModelFile, options: LoadOptions, feeds: dict[str, Any]) -> Iterable[tuple[str, float]]:
        self.open(model, options)
        nodes = json.loads(self._runnable.profile_json([feeds[name] for name in self._inputs]))["nodes"]
        return [(node["op_name"], node.get("secs_per_iter", 0.0)) for node in nodes]

    def explain(self, error: Exception) -> RunError:
        typed = super().explain(error)
        if unknown := re.search(r"Unimplemented\((\w+)\)", str(error)):
            typed.op = unknown[1]
        if named := re.search(r'#\d+ "(.*?)" \w', str(error)):
            typed.node = named[1]
        if "Source node without a determined fact" in str(error):
            typed.args = ("it needs a number or a name for each size of an input; pass --input-shape",)
        return typed
