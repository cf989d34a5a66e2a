"""Loading a model while its weights stay where they are."""

import mmap
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from google.protobuf.message import DecodeError, EncodeError
from onnx import ModelProto, StringStringEntryProto, TensorProto

from optimizer.errors import ModelError, OptError, UsageError
from optimizer.graph.blobs import LARGE, Blob, BlobTable, SourceFile
from optimizer.graph.ir import Model
from optimizer.graph.proto.functions import callees_first, inlinable, opsets_of
from optimizer.graph.proto.read import model_from_proto
from optimizer.graph.proto.validate import check_text, checked_byte_size, validate
from optimizer.graph.proto.write import Skeleton
from optimizer.io import wire
from optimizer.io.external import ExternalFiles
from optimizer.io.sniff import explain_unreadable
from optimizer.ops.features import note_features
from optimizer.shapes import infer_model

ModelSource: TypeAlias = str | os.PathLike[str] | ModelProto | bytes | bytearray | memoryview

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
    files: tuple[SourceFile, ...]
    """The model file, if there is one, and then its data files."""
    size: int
    """In bytes, with the data files."""
    is_result: bool = False

    @property
    def data_files(self) -> tuple[Path, ...]:
        return tuple(file.path for file in self.files[1:])

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """onnxruntime reads weights by path and offset, so no outcome counts if a file was replaced meanwhile."""
        files = self.skeleton.blobs.files if self.is_result else self.files  # a result needs only its weights
        try:
            yield
        except OptError:
            for file in files:
                file.check_unchanged()
            raise
        for file in files:
            file.check_unchanged()


def load(source: ModelSource) -> Loaded:
    if isinstance(source, ModelProto):
        try:
            source = source.SerializeToString()
        except (EncodeError, ValueError):
            raise ModelError(
                "a ModelProto past 2 GB cannot be read; save it with external data and pass the path"
            ) from None
    if isinstance(source, bytes | bytearray | memoryview):
        if not (serialized := bytes(source)):
            raise ModelError("the model is empty")
        return _scan(serialized, memoryview(serialized), None)
    if not isinstance(source, str | os.PathLike):
        raise UsageError(f"a model is a path, bytes, an onnx.ModelProto or a Result, not {type(source).__name__}")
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


def build_model(skeleton: Skeleton) -> Model:
    """The checked IR of a skeleton, with shapes inferred. The skeleton is not changed."""
    model = model_from_proto(skeleton.proto, skeleton.blobs)
    validate(model)
    for node in model.graph.members:
        note_features(node)
    infer_model(model)
    return model


def load_model(source: ModelSource) -> Model:
    return build_model(load(source).skeleton)


def data_files_named_by(path: Path) -> list[Path]:
    """The files that the model at `path` takes weights from, even if some are missing or it is otherwise unusable."""
    locations: dict[str, None] = {}

    def note(start: int, end: int) -> None:
        scanner.release_pages(start)
        for number, kind, _, payload, field_end in wire.fields(buffer, start, end):
            if number == TensorProto.EXTERNAL_DATA_FIELD_NUMBER and kind == wire.LENGTH_DELIMITED:
                entry = StringStringEntryProto.FromString(buffer[payload:field_end])
                if entry.key == "location" and isinstance(entry.value, str) and "\0" not in entry.value:
                    locations[entry.value] = None

    if not os.path.isfile(path):
        return []
    with (
        suppress(OSError, ValueError, DecodeError),
        path.open("rb") as stream,
        mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as buffer,
    ):
        scanner = _Scanner(buffer, memoryview(b""), ExternalFiles(None))
        wire.replace_tensors(buffer, scanner.worth_visiting, note, but_merged=False)
    folders = (path.parent, Path(os.path.realpath(path)).parent) if path.is_symlink() else (path.parent,)
    return [folder / location for location in locations for folder in folders]


def _scan(buffer: wire.Buffer, source: SourceFile | memoryview, path: Path | None) -> Loaded:
    scanner = _Scanner(buffer, source, ExternalFiles(path))
    try:
        pieces = wire.replace_tensors(buffer, scanner.worth_visiting, scanner.stub) or [buffer[:]]
        proto = ModelProto.FromString(b"".join(piece for piece in pieces if isinstance(piece, bytes)))
    except DecodeError as error:
        raise ModelError(explain_unreadable(buffer[:512], error)) from error
    if not proto.HasField("graph") or not proto.ir_version:
        raise ModelError(explain_unreadable(buffer[:512], None))
    if proto.ir_version >= 3 and not proto.opset_import:
        raise ModelError("the model imports no opset; the file may be truncated")
    check_text(proto)
    callees_first(inlinable(proto.functions, opsets_of(proto)))  # refuses recursion, which crashes an older onnx
    data_files = {file.path: file for file in scanner.external.files.values()}.values()
    files = (source, *data_files) if isinstance(source, SourceFile) else ()
    return Loaded(Skeleton(proto, scanner.blobs), path, files, len(buffer) + sum(file.size for file in data_files))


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
        self.release_pages(start)
        match [field for field in wire.fields(self._buffer, start, end) if field[0] in _PAYLOAD_FIELDS]:
            case [(number, wire.LENGTH_DELIMITED, field_start, payload, field_end)] if field_end - payload >= LARGE:
                header = TensorProto.FromString(self._buffer[start:field_start] + self._buffer[field_end:end])
            case _:
                return self._external_stub(TensorProto.FromString(self._buffer[start:end]))
        dtypes = _PAYLOAD_FIELDS[number]
        if header.data_location == TensorProto.EXTERNAL or (dtypes and header.data_type not in dtypes):
            return self._external_stub(header)
        if header.external_data or header.HasField("segment"):
            return None
        needed = checked_byte_size(header)
        if field_end - payload != needed:
            raise ModelError(f"tensor '{header.name}' holds {field_end - payload} bytes but its shape needs {needed}")
        self.blobs.make_stub(header, Blob(self._source, payload, needed, number, header.HasField("data_location")))
        return [header.SerializeToString()]

    def _external_stub(self, header: TensorProto) -> list[wire.Piece] | None:
        if header.data_location != TensorProto.EXTERNAL:
            return None
        blob = self.external.find(header)
        if blob.length >= LARGE:
            header.ClearField("raw_data")
            self.blobs.make_stub(header, blob)
        else:
            del header.external_data[:]
            header.data_location = TensorProto.DEFAULT
            header.raw_data = bytes(blob.read())
        return [header.SerializeToString()]

    def release_pages(self, position: int) -> None:
        """The system maps megabytes around each byte that is read, which would count as our memory."""
        is_due = position - self._released > 1 << 24
        if is_due and isinstance(self._buffer, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            self._buffer.madvise(mmap.MADV_DONTNEED)
            self._released = position
