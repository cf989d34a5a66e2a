"""OpenVINO's CPU plugin as a backend."""

import re
import sys
from collections.abc import Iterable
from typing import Any

from optimizer.runtime.backend import PROFILED_RUNS, Backend, LoadOptions, ModelFile
from optimizer.runtime.errors import RunError

sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # or the import below sends an event

import openvino  # noqa: E402

_SOURCE_LOCATION = re.compile(r"(Exception from|Check '.*?' failed at) \S+:\d+:?")
_OP = re.compile(r"for operations: (?:\S+\.)?(\w+)|-- (\w+)-\d+ with a message|ONNX node '<Node\((\w+)\)")


class OpenVino(Backend):
    def __init__(self) -> None:
        self._core = openvino.Core()

    def open(self, model: ModelFile, options: LoadOptions, counts: bool = False) -> None:
        # The default is bfloat16 where the CPU has it, which keeps three digits.
        settings = {"INFERENCE_PRECISION_HINT": "f32", "PERF_COUNT": counts}
        if options.threads:
            settings |= {"INFERENCE_NUM_THREADS": options.threads, "ENABLE_CPU_PINNING": False}
        self._request = None
        compiled = self._core.compile_model(self._core.read_model(model.path), "CPU", settings)
        self._inputs = {name for port in compiled.inputs for name in port.get_names()}
        self._request = compiled.create_infer_request()

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        assert self._request is not None
        return list(self._request.infer({name: fed for name, fed in feeds.items() if name in self._inputs}).to_tuple())

    def profile(self, model: ModelFile, options: LoadOptions, feeds: dict[str, Any]) -> Iterable[tuple[str, float]]:
        self.open(model, options, counts=True)
        for _ in range(1 + PROFILED_RUNS):
            self.run(feeds)
        assert self._request is not None
        return [(node.node_type, node.real_time.total_seconds()) for node in self._request.profiling_info]

    def explain(self, error: Exception) -> RunError:
        typed = RunError(" ".join(_SOURCE_LOCATION.sub("", str(error)).split()))
        if named := _OP.search(str(error)):
            typed.op = next(filter(None, named.groups()))
        return typed
