"""Resolving a model's references to external data, without leaving its folder."""

import os
from pathlib import Path

from onnx import TensorProto

from optimizer.errors import ModelError
from optimizer.graph.blobs import Blob, SourceFile
from optimizer.graph.proto.validate import checked_byte_size


class ExternalFiles:
    """The data files of one model."""

    def __init__(self, model_path: Path | None) -> None:
        self._model_path = model_path
        self.files: dict[str, SourceFile] = {}

    def find(self, tensor: TensorProto) -> Blob:
        needed = checked_byte_size(tensor)
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        if location not in self.files:
            self.files[location] = self._open(location, tensor.name)
        file = self.files[location]
        try:
            offset, length = int(entries.get("offset") or 0), int(entries.get("length") or 0) or needed
        except ValueError:
            raise ModelError(f"tensor '{tensor.name}' has an external offset or length that is no number") from None
        if offset < 0 or length != needed:
            raise ModelError(
                f"tensor '{tensor.name}' needs {needed} bytes of external data but names {length} at offset {offset}"
            )
        if offset + length > file.size:
            with file.open() as stream:
                hint = "; it is a Git LFS pointer, so run `git lfs pull`" if is_lfs_pointer(stream.read(64)) else ""
            raise ModelError(
                f"the external data file '{location}' is too short: it has {file.size} bytes "
                f"and tensor '{tensor.name}' ends at byte {offset + length}{hint}"
            )
        return Blob(file, offset, length, explicit_location=True)

    def _open(self, location: str, tensor_name: str) -> SourceFile:
        if self._model_path is None:
            raise ModelError(f"tensor '{tensor_name}' is in external data that was not loaded; pass the model's path")
        if not location or not isinstance(location, str) or "\0" in location:
            raise ModelError(f"tensor '{tensor_name}' is marked as external data but names no valid file")
        path = Path(os.path.realpath(self._model_path.parent / location))
        # The second folder is for caches in which the model and its data are both links into one store.
        folders = (self._model_path.parent.resolve(), self._model_path.resolve().parent)
        if not path.exists():
            path = Path(os.path.realpath(folders[1] / location))
        if os.path.isabs(location) or not any(path.is_relative_to(folder) for folder in folders):
            raise ModelError(f"the external data path '{location}' leads outside the model's folder")
        if not path.is_file():
            raise ModelError(f"the external data file '{location}' is missing; it belongs beside the model")
        return SourceFile(path)


def is_lfs_pointer(start: bytes) -> bool:
    return start.startswith(b"version https://git-lfs")
