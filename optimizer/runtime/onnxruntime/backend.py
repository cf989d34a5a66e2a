"""onnxruntime as a backend. Nothing else reads its error messages."""

import ctypes
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import onnxruntime as ort

from optimizer.runtime import errors
from optimizer.runtime.backend import PROFILED_RUNS, Backend, LoadOptions, ModelFile

_PROVIDERS = ["CPUExecutionProvider"]
_OLDEST_RELEASE = (1, 23)
"""As in pyproject.toml, which another distribution of the module, such as onnxruntime-gpu, gets around."""
_TYPES_NUMPY_LACKS = ("bfloat16)", "float8", "float6", "float4", "int4)", "int2)")
_SOURCE_LOCATION = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : |\S+\.(?:cc|h|cpp):\d+ .*?\)(?: const)?(?: \[with .*?\])? "
)
_SIGNS: dict[str, type[errors.RunError]] = {
    "Could not find an implementation for": errors.MissingKernelError,
    "Failed to find kernel for": errors.MissingKernelError,
    "is not a registered function/op": errors.MissingKernelError,
    "No Op registered for": errors.MissingKernelError,
    "No opset import for domain": errors.MissingKernelError,
    "Failed to construct locale": errors.MissingKernelError,
    "(layout == 1) are not supported": errors.MissingKernelError,
    "is not currently registered or supported": errors.MissingKernelError,
    # onnxruntime has no kernel for TensorRT's plugins, but holds a few to a signature of its own, which is dated.
    '_TRT, "", ': errors.MissingKernelError,
    "_TRT) in node": errors.MissingKernelError,
    "_TRT) [": errors.MissingKernelError,
    "Type Error": errors.OperandError,
    "InferenceError": errors.OperandError,
    "attempting to re-use buffer": errors.BufferReuseError,
    "INVALID_GRAPH": errors.InvalidGraphError,
}
_SIGNS_OF_A_LACK = ("NOT_IMPLEMENTED", "not supported", "Unsupported model IR", "is till opset", "xternal")


class OnnxRuntime(Backend):
    def __init__(self) -> None:
        self._session: Any = None
        try:
            ort.set_default_logger_severity(4)
            # One arena for all sessions: touching new pages can take as long as the run itself. Doubling fragments it.
            memory = ort.OrtMemoryInfo("Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT)
            ort.create_and_register_allocator(memory, ort.OrtArenaCfg({"arena_extend_strategy": 1}))
        except Exception as error:
            raise self.explain(error) from None

    def open(self, model: ModelFile, options: LoadOptions) -> None:
        self.load(model.path, None, options)

    def load(self, model: bytes | str, folder: str | None, options: LoadOptions, profile: str = "") -> None:
        """`folder` is where the locations of external data start, and `profile` how the name of a profile does."""
        self._session = None
        settings = ort.SessionOptions()
        settings.enable_profiling, settings.profile_file_prefix = bool(profile), profile
        settings.log_severity_level = 4
        settings.enable_mem_reuse = options.reuses_buffers
        settings.intra_op_num_threads = options.threads or 0
        if not options.optimizes:
            settings.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
            settings.enable_mem_pattern = False
            settings.add_session_config_entry("session.disable_prepacking", "1")  # it would copy every weight
            settings.add_session_config_entry("session.intra_op.allow_spinning", "0")  # the parent is working too
            settings.add_session_config_entry("session.use_env_allocators", "1")
        if folder:
            settings.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        for library in options.libraries:
            try:
                settings.register_custom_ops_library(library)
            except Exception as error:
                raise errors.LibraryError(str(self.explain(error))) from None
        self._session = ort.InferenceSession(model, settings, _PROVIDERS, enable_fallback=False)

    def unload(self) -> None:
        self._session = None

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        feeds = {name: _from_bytes(*fed) if isinstance(fed, tuple) else fed for name, fed in feeds.items()}
        outputs = self._session.get_outputs()
        raw = [output.name for output in outputs if any(kind in output.type for kind in _TYPES_NUMPY_LACKS)]
        if not raw:
            return list(self._session.run(None, feeds))
        results: dict[str, Any] = {}
        if plain := [output.name for output in outputs if output.name not in raw]:
            results.update(zip(plain, self._session.run(plain, feeds), strict=True))
        wrap = ort.OrtValue
        values = {name: fed if isinstance(fed, wrap) else wrap.ortvalue_from_numpy(fed) for name, fed in feeds.items()}
        for name, value in zip(raw, self._session.run_with_ort_values(raw, values), strict=True):
            content = ctypes.string_at(value.data_ptr(), value.tensor_size_in_bytes())
            results[name] = value.element_type(), tuple(value.shape()), content
        return [results[output.name] for output in outputs]

    def profile(self, model: ModelFile, options: LoadOptions, feeds: dict[str, Any]) -> Iterable[tuple[str, float]]:
        import json
        import tempfile

        with tempfile.TemporaryDirectory(prefix="opt-") as folder:
            self.load(model.path, None, options, f"{folder}/profile")
            for _ in range(1 + PROFILED_RUNS):
                self.run(feeds)
            with open(self._session.end_profiling(), encoding="utf-8", errors="replace") as file:
                events = json.load(file, strict=False)
        first = next(event for event in events if event["name"] == "model_run")
        kernels: defaultdict[tuple[str, str], float] = defaultdict(float)
        for event in events:
            if event["cat"] == "Node" and event["ts"] > first["ts"] + first["dur"]:
                kernels[event["args"]["op_name"], event["name"]] += event["dur"] / 1e6 / PROFILED_RUNS
        # The time of these is that of their bodies' nodes, which are listed.
        return [(op, seconds) for (op, _), seconds in kernels.items() if op not in ("If", "Loop", "Scan")]

    def explain(self, error: Exception) -> errors.RunError:
        text = str(error) or type(error).__name__
        message = " ".join(_SOURCE_LOCATION.sub("", text).split())
        if is_too_old := tuple(map(int, ort.__version__.split(".")[:2])) < _OLDEST_RELEASE:
            oldest = ".".join(map(str, _OLDEST_RELEASE))
            message = f"onnxruntime {ort.__version__} is older than the {oldest} that opt needs, and says: {message}"
        typed = next((kind for sign, kind in _SIGNS.items() if sign in text), errors.RunError)(message)
        if limit := re.search(r"support for domain ai\.onnx is till opset (\d+)", text):
            typed = errors.NewerOpsetError(message)
            typed.newest = int(limit[1])
        typed.op = next(reversed(re.findall(r"while running (\S+) node", text)), None)
        if is_too_old or any(sign in message for sign in _SIGNS_OF_A_LACK):
            typed.blame = "runtime"
        elif "bound to different types" in message:
            typed.blame = "model"
        return typed


def _from_bytes(dtype: int, shape: tuple[int, ...], content: bytes) -> Any:
    value = ort.OrtValue.ortvalue_from_shape_and_type(list(shape), dtype)
    ctypes.memmove(value.data_ptr(), content, min(len(content), value.tensor_size_in_bytes()))
    return value
