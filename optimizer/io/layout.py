"""The forms in which a skeleton and its blobs can be serialized."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import BinaryIO

from onnx import ModelProto, TensorProto

from optimizer.errors import ModelError
from optimizer.graph.blobs import Blob, BlobTable, SourceFile
from optimizer.graph.proto.write import Skeleton
from optimizer.io import wire
from optimizer.io.wire import Piece

MAX_PROTOBUF_BYTES = (1 << 31) - 1
_MAX_INLINE_INDEX_BYTES = 1 << 16


def inline_pieces(skeleton: Skeleton) -> list[Piece]:
    """One file that holds every tensor."""
    return _resolve_stubs(skeleton, lambda blob: None)


def external_pieces(skeleton: Skeleton, location: str) -> tuple[list[Piece], list[Piece]]:
    """A model file, and the data file that it knows as `location`."""
    data: list[Piece] = []
    size = 0

    def append(blob: Blob) -> tuple[str, int]:
        nonlocal size
        padding = _padding(size, blob)
        data.extend((bytes(padding), blob))
        size += padding + blob.length
        return location, size - blob.length

    return _resolve_stubs(skeleton, append), data


def stored_pieces(skeleton: Skeleton, location: str, is_external: bool) -> tuple[list[Piece], list[Piece]]:
    """The content of the model file and of its data file, which is empty unless one is asked for or needed."""
    if not is_external:
        pieces = inline_pieces(skeleton)
        if wire.total_length(pieces) <= MAX_PROTOBUF_BYTES:
            return pieces, []
    return external_pieces(skeleton, location)


def has_our_layout(data: SourceFile, blobs: Iterable[Blob]) -> bool:
    """Whether a data file holds these blobs just as `external_pieces` would place them, and nothing else."""
    size = 0
    for blob in (each for each in blobs if each.source is data):
        if blob.offset != size + _padding(size, blob):
            return False
        size = blob.offset + blob.length
    return size == data.size


def _padding(size: int, blob: Blob) -> int:
    return -size % (4096 if blob.length >= 1 << 20 else 64)  # lets runtimes map the data


def referencing_pieces(skeleton: Skeleton) -> tuple[list[Piece], Path | None]:
    """A model whose tensors on disk are external data in the files they are in now, and the folder above those."""
    on_disk = skeleton.blobs.files
    # No folder lies above two of Windows's drives. The tensors on any but the first go inside the model.
    files = [file for file in on_disk if file.path.anchor == on_disk[0].path.anchor]
    root = Path(os.path.commonpath([file.path.parent for file in files])) if files else None
    locations = {file: os.path.relpath(file.path, root) for file in files}

    def locate(blob: Blob) -> tuple[str, int] | None:
        location = locations.get(blob.source) if isinstance(blob.source, SourceFile) else None
        return (location, blob.offset) if location else None

    return _resolve_stubs(skeleton, locate), root


def to_model_proto(skeleton: Skeleton) -> ModelProto:
    pieces = inline_pieces(skeleton)
    if wire.total_length(pieces) > MAX_PROTOBUF_BYTES:
        raise ModelError("a ModelProto cannot hold a model past 2 GB; save it to a file instead")
    return ModelProto.FromString(join_pieces(pieces))


def join_pieces(pieces: Iterable[Piece]) -> bytes:
    return b"".join(piece.read() if isinstance(piece, Blob) else piece for piece in pieces)


def write_pieces(pieces: Iterable[Piece], file: BinaryIO) -> None:
    for piece in pieces:
        file.writelines(piece.chunks() if isinstance(piece, Blob) else [piece])


def _resolve_stubs(skeleton: Skeleton, locate: Callable[[Blob], tuple[str, int] | None]) -> list[Piece]:
    """Make each stub external data at the place that `locate` gives, or inline if it gives none."""
    serialized = skeleton.proto.SerializeToString(deterministic=True)
    marker = BlobTable.PREFIX.encode()

    def resolve(start: int, end: int) -> list[Piece]:
        header = TensorProto.FromString(serialized[start:end])
        blob = skeleton.blobs.find(header)
        assert blob is not None
        del header.external_data[:]
        # Shape inference in runtimes cannot read external data, and int64 tensors may be shapes.
        may_be_shape = header.data_type == TensorProto.INT64 and blob.length <= _MAX_INLINE_INDEX_BYTES
        if not may_be_shape and (place := locate(blob)):
            for key, value in zip(("location", "offset", "length"), (*place, blob.length), strict=True):
                header.external_data.add(key=key, value=str(value))
            return [header.SerializeToString()]
        header.data_location = TensorProto.DEFAULT
        if not blob.explicit_location:
            header.ClearField("data_location")
        return [header.SerializeToString() + wire.field_header(blob.field, blob.length), blob]

    pieces = wire.replace_tensors(serialized, lambda start, end: serialized.find(marker, start, end) >= 0, resolve)
    return pieces or [serialized]
