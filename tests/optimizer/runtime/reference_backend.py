"""A second backend, to show that nothing but the protocol is asked of one."""

import onnx
from onnx.reference import ReferenceEvaluator

from optimizer.runtime.errors import MissingKernelError, RunError


class Reference:
    def load(self, model, folder, options):
        self._evaluator = ReferenceEvaluator(onnx.load_from_string(model))

    def run(self, feeds):
        return self._evaluator.run(None, feeds)

    def unload(self):
        self._evaluator = None

    def explain(self, error):
        return (MissingKernelError if isinstance(error, NotImplementedError) else RunError)(str(error))
