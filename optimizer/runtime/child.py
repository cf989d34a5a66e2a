"""The parent's handle on the child process that runs onnxruntime."""

import subprocess
import sys
from collections.abc import Mapping
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from optimizer.graph import Array
from optimizer.graph.to_proto import Skeleton
from optimizer.io.layout import join_pieces, referencing_pieces


class RunError(Exception):
    """onnxruntime refused a model or its inputs, crashed, or hung."""


class Runtime:
    """onnxruntime in a child process, which starts on first use and again after a crash."""

    def __init__(self) -> None:
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None

    def __enter__(self) -> "Runtime":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def start(self) -> Connection:
        if self._child is None:
            ours, theirs = Pipe()
            command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py")), str(theirs.fileno())]
            self._child = subprocess.Popen(command, pass_fds=[theirs.fileno()]), ours
            theirs.close()
        return self._child[1]

    def evaluate(self, model: Skeleton, feeds: Mapping[str, Array]) -> list[Array]:
        """Run a model once, unoptimized, and return its outputs."""
        connection = self.start()
        pieces, folder = referencing_pieces(model)
        try:
            connection.send((join_pieces(pieces), folder, dict(feeds)))
            answer: list[Array] | str = connection.recv()
        except (EOFError, OSError):
            self.close()
            raise RunError("onnxruntime crashed") from None
        if isinstance(answer, str):
            raise RunError(answer)
        return answer

    def close(self) -> None:
        if self._child is not None:
            self._child[0].kill()
            self._child[0].wait()
            self._child[1].close()
            self._child = None
