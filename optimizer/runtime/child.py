"""The parent's handle on the child process in which a backend runs."""

import pickle
import signal
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any, cast

import numpy as np
from onnx import TensorProto, numpy_helper

from optimizer.errors import UsageError
from optimizer.graph import Array
from optimizer.graph.blobs import Blob, BlobTable, SourceFile
from optimizer.graph.proto.write import Skeleton
from optimizer.io.layout import join_pieces, referencing_pieces, write_pieces
from optimizer.runtime.backend import PROFILED_RUNS, LoadOptions, ModelFile
from optimizer.runtime.errors import (
    AbortedError,
    CrashError,
    HangError,
    InvalidGraphError,
    KilledError,
    MissingKernelError,
    NewerOpsetError,
    NotInstalledError,
    RunError,
)
from optimizer.runtime.launch import BACKENDS, REFERENCE, end_child, obtain_child
from optimizer.runtime.opsets import relabelled

DEFAULT_TIMEOUT = 120.0
_MAX_PIPED_WEIGHTS = 32 << 20
_AS_WRITTEN = LoadOptions()
_SIGKILL = 9


class Runtime(AbstractContextManager["Runtime"]):
    """A backend in a child process, which starts on first use and again after a crash. It holds one model at a time."""

    def __init__(
        self,
        deployed: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
        libraries: Sequence[Path] = (),
        any_opset: bool = False,
    ) -> None:
        """`deployed` names a backend that `open`s files. Without it, this is the reference, which `load`s skeletons.

        `timeout` limits each load and each run, in seconds. `libraries` hold custom ops.
        With `any_opset`, an op that was revised after the runtime's newest opset runs in its version before that.
        """
        self.name = deployed or REFERENCE
        self._deployed = deployed
        self.timeout = timeout
        self._any_opset = any_opset
        self._newest_opset: int | None = None
        self._libraries = [str(Path(library).resolve()) for library in libraries]
        self._child: subprocess.Popen[bytes] | None = None
        self._aborted = False

    def __exit__(self, *exception: object) -> None:
        self.close()

    def start(self) -> subprocess.Popen[bytes]:
        """The child lives no longer than the thread that starts it."""
        self._child = self._child or obtain_child(self._deployed)
        return self._child

    def require_installed(self) -> None:
        """Waits until the child has imported its runtime."""
        try:
            self.peak_memory()
        except NotInstalledError as error:
            command = f"; install it with: pip install 'onnx-opt[{self.name}]'" * (self.name in BACKENDS)
            raise UsageError(f"{self.name} is not installed (there is no module '{error}'){command}") from None
        except RunError as error:
            raise UsageError(f"{self.name}: {error}") from None

    def open(self, model: ModelFile, threads: int | None = None) -> None:
        """Load a file with the runtime's optimizations on."""
        self._request("open", model, LoadOptions(True, threads=threads, libraries=self._libraries))

    def profile(self, model: ModelFile, feeds: Mapping[str, Any], threads: int | None) -> list[tuple[str, float]]:
        options = LoadOptions(True, threads=threads, libraries=self._libraries)
        return list(self._request("profile", model, options, _encoded(feeds), patience=2 + PROFILED_RUNS))

    def evaluate(self, model: Skeleton, feeds: Mapping[str, Any]) -> list[Array]:
        """Run a model once, unoptimized, and return its outputs."""
        self.load(model)
        return self.run(feeds)

    def load(self, model: Skeleton, options: LoadOptions = _AS_WRITTEN) -> None:
        """Open a model in place of the last one. Weights on disk are mapped from where they are."""
        options = options._replace(libraries=self._libraries)
        if self._child is not None and self._child.poll() is not None:
            self.close()
        if self._newest_opset is None:
            try:
                return self._load(model, options)
            except NewerOpsetError as error:
                self._newest_opset = error.newest
        older = relabelled(model, self._newest_opset, same_ops_only=not self._any_opset)
        try:
            return self._load(older, options)
        except InvalidGraphError as error:
            if older is model:
                raise
            raise MissingKernelError(f"{error} at opset {self._newest_opset}, its newest") from None

    def _load(self, model: Skeleton, options: LoadOptions) -> None:
        pieces, folder = referencing_pieces(model)
        inside = [piece for piece in pieces if isinstance(piece, Blob)]
        if sum(blob.length for blob in inside) <= _MAX_PIPED_WEIGHTS:
            self._request("load", join_pieces(pieces), folder and str(folder), options)
            return
        # Inside the protobuf they would be copied several times, and could pass its limit of 2 GB.
        try:
            with tempfile.TemporaryDirectory(prefix="opt-", ignore_cleanup_errors=True) as scratch:
                pieces, folder = referencing_pieces(_spilled(model, inside, Path(scratch).resolve() / "weights"))
                self._request("load", join_pieces(pieces), str(folder), options)
        except OSError as cause:
            error = RunError(f"cannot write weights to the temporary folder: {cause.strerror}")
            error.blame = "runtime"
            raise error from cause

    def run(self, feeds: Mapping[str, Any], patience: float = 1.0) -> list[Any]:
        """Run the loaded model, for at most that share of the timeout."""
        return [_decode(output) for output in self._request("run", _encoded(feeds), patience=patience)]

    def time(self, feeds: Mapping[str, Any], seconds: float = 0.0) -> list[float]:
        """Run the loaded model for that long, and at least once. Returns the time of each run within the child."""
        return list(self._request("time", _encoded(feeds), seconds, patience=1 + seconds / self.timeout))

    def peak_memory(self) -> int | None:
        """The most bytes that the child process has held so far, if the system tells."""
        return cast("int | None", self._request("peak_memory"))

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
            answer = pickle.load(child.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            self.close()
            if expired.is_set():
                raise HangError(f"{self.name} did not finish within {timeout:g} s") from None
            is_killed = child.returncode == -_SIGKILL
            death = AbortedError if self._aborted else KilledError if is_killed else CrashError
            raise death(f"{self.name} crashed ({_cause_of_death(child.returncode)})") from None
        except BaseException:  # the answer to an interrupted request would be taken for the next one's
            self.close()
            raise
        finally:
            timer.cancel()
        if isinstance(answer, RunError):
            raise answer
        return answer


def _cause_of_death(code: int) -> str:
    with suppress(ValueError):
        name = signal.Signals(-code).name
        return f"{name}, perhaps out of memory" if name == "SIGKILL" else name
    return f"exit code {code}"


def _spilled(model: Skeleton, blobs: list[Blob], path: Path) -> Skeleton:
    """The model with `blobs` moved to a new file, and with them the weights that lie on another drive."""
    blobs += [b for b in model.blobs.blobs if isinstance(b.source, SourceFile) and b.source.path.anchor != path.anchor]
    offsets = {}
    with path.open("wb") as file:
        for blob in {id(blob): blob for blob in blobs}.values():
            file.write(bytes(-file.tell() % 64))
            offsets[id(blob)] = file.tell()
            write_pieces([blob], file)
    source = SourceFile(path)
    moved = [Blob(source, offsets[id(b)], b.length) if id(b) in offsets else b for b in model.blobs.blobs]
    return Skeleton(model.proto, BlobTable(moved))


def _encoded(feeds: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _encode(fed) for name, fed in feeds.items()}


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
