"""The ops that onnxruntime's quantizers and its optimizers write. They are registered as a plugin's would be."""

from optimizer.ops.microsoft import attention, layers, products

__all__ = ["attention", "layers", "products"]
