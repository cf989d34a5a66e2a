"""A plugin's backend. It lacks two ops, gets Sin wrong and Sign in a batch, crashes on Cos, and approximates Tanh."""

import os

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from optimizer.runtime.backend import Backend


class Sin(OpRun):
    def _run(self, x):
        return (x,)


class Sign(OpRun):
    def _run(self, x):
        return (np.sign(x) * len(x),)


class Cos(OpRun):
    def _run(self, x):
        os.abort()


class Tanh(OpRun):
    def _run(self, x):
        return (np.tanh(x) * np.float32(1.002),)


class Demo(Backend):
    def open(self, model, options):
        proto = onnx.load(model.path)
        if any(node.op_type in ("Det", "LeakyRelu") for node in proto.graph.node):
            raise NotImplementedError("no such\nkernel")
        self._evaluator = ReferenceEvaluator(proto, new_ops=[Sin, Sign, Cos, Tanh])

    def run(self, feeds):
        return self._evaluator.run(None, feeds)
