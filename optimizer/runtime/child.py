"""The parent's handle on the child process that runs onnxruntime."""

import pickle
import re
import signal
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from optimizer.graph import Array
from optimizer.graph.blobs import Blob, BlobTable, SourceFile
from optimizer.graph.proto.write import Skeleton
from optimizer.io.layout import join_pieces, referencing_pieces, write_pieces
from optimizer.runtime.launch import end_child, obtain_child
from optimizer.runtime.opsets import newest_opset_named, relabelled

DEFAULT_TIMEOUT = 120.0
_MAX_PIPED_WEIGHTS = 32 << 20
_SOURCE_LOCATION = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : |\S+\.(?:cc|h|cpp):\d+ .*?\)(?: const)?(?: \[with .*?\])? "
)


class RunError(Exception):
    """onnxruntime refused a model or its inputs, crashed, or hung."""

    @property
    def op(self) -> str | None:
        """The type of the innermost node whose kernel failed."""
        return next(reversed(re.findall(r"while running (\S+) node", str(self))), None)


class MissingKernelError(RunError):
    """onnxruntime does not know an op, or has no kernel for its types."""


class OperandError(RunError):
    """onnxruntime finds that a node's operands have types or shapes that its op does not take."""


class BufferReuseError(RunError):
    """onnxruntime gave two tensors one buffer because their declared sizes have one name, and the sizes differ."""


class CrashError(RunError):
    """The child process died."""


class KilledError(CrashError):
    """The system ended the child process, as it does when memory runs out."""


class AbortedError(KilledError):
    """The child process was ended because its work is no longer needed."""


class HangError(RunError):
    """The child process was ended at the time limit."""


_SIGNS: dict[str, type[RunError]] = {
    "Could not find an implementation for": MissingKernelError,
    "Failed to find kernel for": MissingKernelError,
    "is not a registered function/op": MissingKernelError,
    "No Op registered for": MissingKernelError,
    "No opset import for domain": MissingKernelError,
    "Failed to construct locale": MissingKernelError,
    "(layout == 1) are not supported": MissingKernelError,
    "is not currently registered or supported": MissingKernelError,
    # onnxruntime has no kernel for TensorRT's plugins, but holds a few to a signature of its own, which is dated.
    '_TRT, "", ': MissingKernelError,
    "_TRT) in node": MissingKernelError,
    "_TRT) [": MissingKernelError,
    "Type Error": OperandError,
    "InferenceError": OperandError,
    "attempting to re-use buffer": BufferReuseError,
}


class Runtime:
    """onnxruntime in a child process, which starts on first use and again after a crash. It holds one model at a time.

    Tensors are arrays, sequences lists, maps dicts, and an empty optional is None.
    """

    def __init__(
        self, timeout: float = DEFAULT_TIMEOUT, libraries: Sequence[Path] = (), any_opset: bool = False
    ) -> None:
        """`timeout` limits each load and each run, in seconds. `libraries` hold custom ops.

        With `any_opset`, an op that was revised after onnxruntime's newest opset runs in its version before that.
        """
        self._any_opset = any_opset
        self._newest_opset: int | None = None
        self.timeout = timeout
        self._libraries = [str(Path(library).resolve()) for library in libraries]
        self._child: subprocess.Popen[bytes] | None = None
        self._aborted = False

    def __enter__(self) -> "Runtime":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def start(self) -> subprocess.Popen[bytes]:
        """The child lives no longer than the thread that starts it."""
        self._child = self._child or obtain_child()
        return self._child

    def evaluate(self, model: Skeleton, feeds: Mapping[str, Any]) -> list[Array]:
        """Run a model once, unoptimized, and return its outputs."""
        self.load(model)
        return self.run(feeds)

    def load(self, model: Skeleton, reuses_buffers: bool = True) -> None:
        """Open a model in place of the last one. Weights on disk are mapped from where they are."""
        if self._child is not None and self._child.poll() is not None:
            self.close()
        if self._newest_opset is None:
            try:
                return self._load(model, reuses_buffers)
            except RunError as error:
                self._newest_opset = newest_opset_named(str(error))
                if self._newest_opset is None:
                    raise
        older = relabelled(model, self._newest_opset, same_ops_only=not self._any_opset)
        try:
            return self._load(older, reuses_buffers)
        except RunError as error:
            if older is not model and (isinstance(error, OperandError) or "INVALID_GRAPH" in str(error)):
                raise MissingKernelError(f"{error} at opset {self._newest_opset}, its newest") from None
            raise

    def _load(self, model: Skeleton, reuses_buffers: bool) -> None:
        pieces, folder = referencing_pieces(model)
        in_memory = [piece for piece in pieces if isinstance(piece, Blob)]
        if sum(blob.length for blob in in_memory) <= _MAX_PIPED_WEIGHTS:
            self._request("load", join_pieces(pieces), folder and str(folder), self._libraries, reuses_buffers)
            return
        # Inside the protobuf they would be copied several times, and could pass its limit of 2 GB.
        try:
            with tempfile.TemporaryDirectory(prefix="opt-", ignore_cleanup_errors=True) as scratch:
                pieces, folder = referencing_pieces(_spilled(model, in_memory, Path(scratch).resolve() / "weights"))
                self._request("load", join_pieces(pieces), str(folder), self._libraries, reuses_buffers)
        except OSError as error:
            raise RunError(f"cannot write weights to the temporary folder: {error.strerror}") from error

    def run(self, feeds: Mapping[str, Any], patience: float = 1.0) -> list[Any]:
        """Run the loaded model, for at most that share of the timeout."""
        outputs = self._request("run", {name: _encode(fed) for name, fed in feeds.items()}, patience=patience)
        return [_decode(output) for output in outputs]

    def unload(self) -> None:
        """Free the loaded model's memory."""
        if self._child is not None:
            self._request("unload")

    def abort(self) -> None:
        """Fail the request under way and all later ones. Unlike the other methods, safe from any thread."""
        self._aborted = True
        if child := self._child:
            child.kill()

    def close(self) -> None:
        child, self._child = self._child, None
        if child is not None:
            end_child(child)

    def _request(self, method: str, *arguments: object, patience: float = 1.0) -> Any:
        timeout = self.timeout * patience
        child = self.start()
        assert child.stdin is not None and child.stdout is not None
        if self._aborted:
            child.kill()
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            child.kill()

        timer = threading.Timer(min(timeout, threading.TIMEOUT_MAX), expire)
        timer.daemon = True
        try:
            timer.start()
            pickle.dump((method, arguments), child.stdin, pickle.HIGHEST_PROTOCOL)
            child.stdin.flush()
            succeeded, answer = pickle.load(child.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            self.close()
            if expired.is_set():
                raise HangError(f"onnxruntime did not finish within {timeout:g} s") from None
            is_killed = child.returncode == -signal.SIGKILL
            death = AbortedError if self._aborted else KilledError if is_killed else CrashError
            raise death(f"onnxruntime crashed ({_cause_of_death(child.returncode)})") from None
        except BaseException:  # the answer to an interrupted request would be taken for the next one's
            self.close()
            raise
        finally:
            timer.cancel()
        if not succeeded:
            kind = next((kind for sign, kind in _SIGNS.items() if sign in answer), RunError)
            raise kind(" ".join(_SOURCE_LOCATION.sub("", answer).split()))
        return answer


def _cause_of_death(code: int) -> str:
    with suppress(ValueError):
        name = signal.Signals(-code).name
        return f"{name}, perhaps out of memory" if name == "SIGKILL" else name
    return f"exit code {code}"


def _spilled(model: Skeleton, blobs: list[Blob], path: Path) -> Skeleton:
    """The model with `blobs` moved to a new file."""
    offsets = {}
    with path.open("wb") as file:
        for blob in blobs:
            file.write(bytes(-file.tell() % 64))
            offsets[id(blob)] = file.tell()
            write_pieces([blob], file)
    source = SourceFile(path)
    moved = [Blob(source, offsets[id(b)], b.length) if id(b) in offsets else b for b in model.blobs.blobs]
    return Skeleton(model.proto, BlobTable(moved))


def _encode(fed: Any) -> Any:
    if not isinstance(fed, np.ndarray | np.generic):
        return fed
    array = np.asarray(fed, order="C")
    if array.dtype.type.__module__ == "numpy":
        return array
    tensor = numpy_helper.from_array(array)
    return tensor.data_type, array.shape, tensor.raw_data


def _decode(output: Any) -> Any:
    if not isinstance(output, tuple):
        return output
    dtype, shape, content = output
    return numpy_helper.to_array(TensorProto(data_type=dtype, dims=shape, raw_data=content))
