"""Saying what a file is when it is not an ONNX model."""

import re

from google.protobuf.message import DecodeError

from optimizer.io.external import is_lfs_pointer
from optimizer.io.wire import TooDeepError, TruncatedError

_EXPORT = "export it with torch.onnx.export"
_SIGNATURES = (
    (rb"(?is)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)", "an HTML page", "download the raw file instead"),
    (rb"(?s)PK\x03\x04.*\.pkl", "a PyTorch checkpoint (a zip archive)", _EXPORT),
    (rb"PK\x03\x04", "a zip archive, such as a PyTorch checkpoint", "unpack or export the model"),
    (rb"\x80[\x02-\x05]", "a Python pickle, such as a PyTorch checkpoint", _EXPORT),
    (rb"\x1f\x8b", "a gzip archive", "unpack it first"),
    (rb"\x89HDF", "an HDF5 file, such as a Keras model", "convert it to ONNX first"),
    (rb"GGUF", "a GGUF model", "convert it to ONNX first"),
    (rb"(?s)....TFL3", "a TensorFlow Lite model", "convert it to ONNX first"),
    (rb"(?s)....ORTM", "an onnxruntime .ort file", "use the .onnx file that it was made from"),
    (rb'(?s).....\0\0\0\{"', "a safetensors file", "it holds weights but no graph"),
    (rb"[\t\r\n -~]+\Z", "a text file", "opt reads the binary format that onnx.save writes"),
)


def explain_unreadable(start: bytes, error: DecodeError | None) -> str:
    """`start` is the file's first bytes; `error` is None if it parsed but holds no model."""
    if is_lfs_pointer(start):
        return "this is a Git LFS pointer, not the model; run `git lfs pull`"
    if not start.startswith(b"\x08"):  # a model opens with its IR version
        for signature, kind, advice in _SIGNATURES:
            if re.match(signature, start):
                return f"this is {kind}, not an ONNX model; {advice}"
        return "this is not an ONNX model"
    if isinstance(error, TooDeepError) or "depth" in str(error).lower():
        return "its subgraphs are nested more deeply than protobuf can read (about 30 levels)"
    if isinstance(error, TruncatedError):
        return "the file is truncated: it ends in the middle of the model; copy or download it again"
    return (
        "the file is corrupt: it does not parse as an ONNX model" if error else "it holds no graph; it may be truncated"
    )
