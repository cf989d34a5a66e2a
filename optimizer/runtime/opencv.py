"""OpenCV's dnn module as a backend."""

import re
from collections.abc import Iterable
from typing import Any

import cv2
import numpy as np

from optimizer.runtime.backend import PROFILED_RUNS, Backend, LoadOptions, ModelFile
from optimizer.runtime.errors import RunError

_SOURCE_LOCATION = re.compile(r"OpenCV\(\S+\) \S+: error: \(.*?\)|in function '[^']*'|^>", re.MULTILINE)


class OpenCv(Backend):
    def open(self, model: ModelFile, options: LoadOptions) -> None:
        cv2.setNumThreads(options.threads or -1)
        self._model = model
        self._net = cv2.dnn.readNetFromONNX(model.path)

    def run(self, feeds: dict[str, Any]) -> list[Any]:
        for name in self._model.inputs:  # a plain array of three axes would be taken for an image with channels
            self._net.setInput(cv2.Mat(feeds[name], wrap_channels=False), name)
        return list(map(np.array, self._net.forward(self._model.outputs)))

    def profile(self, model: ModelFile, options: LoadOptions, feeds: dict[str, Any]) -> Iterable[tuple[str, float]]:
        self.open(model, options)
        self._net.setProfilingMode(cv2.dnn.DNN_PROFILE_DETAILED)
        for _ in range(1 + PROFILED_RUNS):
            self.run(feeds)
        ops = [self._net.getLayer(name).type for name in self._net.getLayerNames()]
        return list(zip(ops, (np.ravel(self._net.getPerfProfile()[1]) / cv2.getTickFrequency()).tolist(), strict=False))

    def explain(self, error: Exception) -> RunError:
        message = " ".join(_SOURCE_LOCATION.sub("", str(error)).split())
        if unknown := re.search(r"Unsupported operations: (\w+)", message):
            message = message[unknown.start() :]  # what comes before is the path of a temporary file
        typed = RunError(message)
        typed.op = unknown[1] if unknown else None
        return typed
