"""MNN and ncnn as backends, for the benchmark alone: each needs a converter, and changes the types of tensors."""

import os
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from optimizer.runtime.backend import Backend
from optimizer.runtime.errors import RunError


def _convert(command: list, result: Path) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", cwd=result.parent, timeout=100)
    if not result.exists():
        raise RunError(f"its converter fails: {' '.join((done.stdout + done.stderr).split())[-200:]}")


def _in_32_bits(array: np.ndarray) -> np.ndarray:
    return array.astype(np.int32 if array.dtype.kind == "i" else np.float32, copy=False)


class Mnn(Backend):
    def open(self, model, options):
        import MNN

        self._model, self._expr = model, MNN.expr
        with tempfile.TemporaryDirectory() as folder:
            result = Path(folder, "model.mnn")
            # The converter's own entry point: the command around it uploads a usage log.
            script = "import sys, _tools; _tools.mnnconvert(sys.argv)"
            _convert(
                [sys.executable, "-c", script, "-f", "ONNX", "--modelFile", model.path, "--MNNModel", result], result
            )
            manager = MNN.nn.create_runtime_manager(({"backend": 0, "numThread": 1, "precision": "high"},))
            self._module = MNN.nn.load_module_from_file(
                str(result), model.inputs, model.outputs, runtime_manager=manager
            )

    def run(self, feeds):
        expr, arrays = self._expr, [_in_32_bits(feeds[name]) for name in self._model.inputs]
        types = {"i": expr.int, "f": expr.float}
        results = self._module.forward([expr.const(a, list(a.shape), expr.NCHW, types[a.dtype.kind]) for a in arrays])
        if len(results) != len(self._model.outputs):
            raise RunError("it returns no outputs")
        return [np.array(plain.read()) for plain in [expr.convert(result, expr.NCHW) for result in results]]


class Ncnn(Backend):
    def open(self, model, options):
        import ncnn

        self._model, self._mat, self._net = model, ncnn.Mat, ncnn.Net()
        self._net.opt.num_threads = 1
        for feature in ("vulkan_compute", "fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
            setattr(self._net.opt, f"use_{feature}", False)
        with tempfile.TemporaryDirectory() as folder:
            os.symlink(model.path, f"{folder}/m.onnx")
            _convert(
                [Path(find_spec("pnnx").origin).with_name("pnnx"), "m.onnx", "fp16=0"], Path(folder, "m.ncnn.param")
            )
            if self._net.load_param(f"{folder}/m.ncnn.param") or self._net.load_model(f"{folder}/m.ncnn.bin"):
                raise RunError("it cannot load what its converter wrote")
            # The script that the converter leaves says which axis of each tensor it took for the batch.
            batches = re.findall(r"(\w+)\.numpy\(.*?batch_index=(\d+)", Path(folder, "m_ncnn.py").read_text())
        self._batches = {name: {"batch_index": int(axis)} for name, axis in batches}

    def run(self, feeds):
        outputs = []
        with self._net.create_extractor() as extractor:
            for index, name in enumerate(self._model.inputs):
                array = _in_32_bits(feeds[name])
                extractor.input(f"in{index}", self._mat(array, **self._batches.get(f"in{index}", {})).clone())
            for index in range(len(self._model.outputs)):
                code, result = extractor.extract(f"out{index}")
                if code:
                    raise RunError(f"a run ends with code {code}")
                outputs.append(result.numpy(**self._batches.get(f"out{index}", {})).copy())
        return outputs
