"""Giving a model to a runtime that reads only files."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from optimizer.edits.interface import required_input_names
from optimizer.graph.proto.write import Skeleton
from optimizer.io.layout import stored_pieces, write_pieces
from optimizer.runtime.backend import ModelFile


@contextmanager
def as_file(model: Skeleton, path: Path | None = None) -> Iterator[ModelFile]:
    """`path` is where the model is stored, if it is. If not, it lies in a temporary folder for the while."""
    graph = model.proto.graph
    interface = list(required_input_names(graph)), [info.name for info in graph.output]
    if path:
        yield ModelFile(str(path.absolute()), *interface)
        return
    with tempfile.TemporaryDirectory(prefix="opt-", ignore_cleanup_errors=True) as folder:
        for name, pieces in zip(("model.onnx", "weights"), stored_pieces(model, "weights", False), strict=True):
            with Path(folder, name).open("wb") as file:
                write_pieces(pieces, file)
        yield ModelFile(str(Path(folder, "model.onnx")), *interface)
