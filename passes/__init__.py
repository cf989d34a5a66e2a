"""Every built-in rewrite, by family. The engine finds them through the `onnx_opt.passes` entry points."""
