"""Loading a model while its weights stay where they are."""

import math
import mmap
import os
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from google.protobuf.message import DecodeError, EncodeError
from onnx import ModelProto, TensorProto

from optimizer.errors import ModelError, UsageError
from optimizer.graph.blobs import LARGE, Blob, BlobTable, SourceFile
from optimizer.graph.from_proto import model_from_proto
from optimizer.graph.ir import Model
from optimizer.graph.tensor import byte_size
from optimizer.graph.to_proto import Skeleton
from optimizer.graph.validate import check_tensor_header, check_text, validate
from optimizer.io import wire
from optimizer.io.external import ExternalFiles
from optimizer.io.sniff import explain_unreadable
from optimizer.shapes import infer_model

ModelSource: TypeAlias = str | os.PathLike[str] | ModelProto

# The fields whose payload is laid out like raw_data, and the types that may use each.
_PAYLOAD_FIELDS: dict[int, tuple[int, ...] | None] = {
    TensorProto.RAW_DATA_FIELD_NUMBER: None,
    TensorProto.FLOAT_DATA_FIELD_NUMBER: (TensorProto.FLOAT, TensorProto.COMPLEX64),
    TensorProto.DOUBLE_DATA_FIELD_NUMBER: (TensorProto.DOUBLE, TensorProto.COMPLEX128),
}


@dataclass(frozen=True)
class Loaded:
    """A model as it is stored."""

    skeleton: Skeleton
    path: Path | None
    data_files: tuple[Path, ...]
    size: int
    """In bytes, with the data files."""

    def is_stored_at(self, path: Path) -> bool:
        return self.path is not None and os.path.realpath(path) == os.path.realpath(self.path)

    def refuse_overwriting(self, path: Path, but_model: bool = False) -> None:
        if Path(os.path.realpath(path)) in self.data_files:
            raise UsageError(f"cannot write {path}: it holds the weights of {self.path}")
        if self.is_stored_at(path) and not but_model:
            raise UsageError(f"cannot write {path}: it is the model itself")


def load(source: ModelSource) -> Loaded:
    if isinstance(source, ModelProto):
        try:
            serialized = source.SerializeToString()
        except (EncodeError, ValueError):
            raise ModelError(
                "a ModelProto past 2 GB cannot be read; save it with external data and pass the path"
            ) from None
        return scan_bytes(serialized)
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"a model is a path or an onnx.ModelProto, not {type(source).__name__}")
    path = Path(source)
    try:
        mode = path.stat().st_mode
        if not stat.S_ISREG(mode):
            raise ModelError("it is a folder, not a model file" if stat.S_ISDIR(mode) else "it is not a regular file")
        file = SourceFile(path.resolve())
        if not file.size:
            raise ModelError("the file is empty")
        with file.open() as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as buffer:
            return _scan(buffer, file, path)
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from error
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from error


def scan_bytes(serialized: bytes) -> Loaded:
    return _scan(serialized, memoryview(serialized), None)


def build_model(skeleton: Skeleton) -> Model:
    """The checked IR of a skeleton, with shapes inferred. The skeleton is not changed."""
    model = model_from_proto(skeleton.proto, skeleton.blobs)
    validate(model)
    infer_model(model)
    return model


def load_model(source: ModelSource) -> Model:
    return build_model(load(source).skeleton)


def _scan(buffer: wire.Buffer, source: SourceFile | memoryview, path: Path | None) -> Loaded:
    scanner = _Scanner(buffer, source, ExternalFiles(path))
    try:
        pieces = wire.replace_tensors(buffer, scanner.worth_visiting, scanner.stub)
        proto = ModelProto.FromString(b"".join(piece for piece in pieces if isinstance(piece, bytes)))
    except DecodeError as error:
        raise ModelError(explain_unreadable(buffer[:512], error)) from error
    if not proto.HasField("graph") or not proto.ir_version:
        raise ModelError(explain_unreadable(buffer[:512], None))
    if proto.ir_version >= 3 and not proto.opset_import:
        raise ModelError("the model imports no opset; the file may be truncated")
    check_text(proto)
    data_files = {file.path: file.size for file in scanner.external.files.values()}
    return Loaded(Skeleton(proto, scanner.blobs), path, tuple(data_files), len(buffer) + sum(data_files.values()))


class _Scanner:
    """Swaps large and external tensors for stubs."""

    def __init__(self, buffer: wire.Buffer, source: SourceFile | memoryview, external: ExternalFiles) -> None:
        self._buffer = buffer
        self._source = source
        self._released = 0
        self.external = external
        self.blobs = BlobTable()

    def worth_visiting(self, start: int, end: int) -> bool:
        return end - start >= LARGE or self._buffer.find(b"location", start, end) >= 0

    def stub(self, start: int, end: int) -> list[wire.Piece] | None:
        self._release_pages(start)
        payloads = [field for field in wire.fields(self._buffer, start, end) if field[0] in _PAYLOAD_FIELDS]
        if not payloads:
            return self._external_stub(TensorProto.FromString(self._buffer[start:end]))
        number, kind, field_start, payload, field_end = payloads[0]
        if len(payloads) > 1 or kind != wire.LENGTH_DELIMITED or field_end - payload < LARGE:
            return self._external_stub(TensorProto.FromString(self._buffer[start:end]))
        header = TensorProto.FromString(self._buffer[start:field_start] + self._buffer[field_end:end])
        dtypes = _PAYLOAD_FIELDS[number]
        if header.data_location == TensorProto.EXTERNAL or (dtypes and header.data_type not in dtypes):
            return self._external_stub(header)
        if header.external_data or header.HasField("segment"):
            return None
        check_tensor_header(header)
        needed = byte_size(header.data_type, math.prod(header.dims))
        if field_end - payload != needed:
            raise ModelError(f"tensor '{header.name}' holds {field_end - payload} bytes but its shape needs {needed}")
        self.blobs.make_stub(header, Blob(self._source, payload, needed, number, header.HasField("data_location")))
        return [header.SerializeToString()]

    def _external_stub(self, header: TensorProto) -> list[wire.Piece] | None:
        if header.data_location != TensorProto.EXTERNAL:
            return None
        check_tensor_header(header)
        blob = self.external.find(header)
        if blob.length >= LARGE:
            header.ClearField("raw_data")
            self.blobs.make_stub(header, blob)
        else:
            del header.external_data[:]
            header.data_location = TensorProto.DEFAULT
            header.raw_data = bytes(blob.read())
        return [header.SerializeToString()]

    def _release_pages(self, position: int) -> None:
        """The system maps megabytes around each byte that is read, which would count as our memory."""
        if (
            position - self._released > 1 << 24
            and isinstance(self._buffer, mmap.mmap)
            and hasattr(mmap, "MADV_DONTNEED")
        ):
            self._buffer.madvise(mmap.MADV_DONTNEED)
            self._released = position
