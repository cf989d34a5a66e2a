"""The bytes of large tensors, left where they are until something needs them."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from onnx import TensorProto

from optimizer.errors import ModelError

LARGE = 4096
"""Tensors of this many bytes or more are held as blobs."""

_CHUNK = 1 << 20


class SourceFile:
    """A file that holds weights. It is opened per read, since a model may have thousands."""

    def __init__(self, path: Path, status: os.stat_result | None = None) -> None:
        self.path = path
        self.status = status or path.stat()
        self.size = self.status.st_size

    def open(self) -> BinaryIO:
        try:
            file = self.path.open("rb")
        except OSError as error:
            raise ModelError(f"cannot read {self.path}: {error.strerror}") from error
        if _version(os.fstat(file.fileno())) != _version(self.status):
            file.close()
            raise ModelError(f"{self.path} changed after it was loaded")
        return file

    def check_unchanged(self) -> None:
        self.open().close()


def _version(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class Blob(NamedTuple):
    """A run of little-endian tensor bytes in a file or in memory."""

    source: SourceFile | memoryview
    offset: int
    length: int
    field: int = TensorProto.RAW_DATA_FIELD_NUMBER
    """The field of TensorProto that the bytes came from, and go back to."""
    explicit_location: bool = False
    """Whether the tensor spelt out its default `data_location`."""

    def part(self, start: int, length: int) -> Blob:
        return Blob(self.source, self.offset + start, min(length, self.length - start))

    def read(self) -> bytes | memoryview:
        if isinstance(self.source, memoryview):
            return self.source[self.offset : self.offset + self.length]
        with self.source.open() as file:
            file.seek(self.offset)
            return file.read(self.length)

    def chunks(self) -> Iterator[bytes | memoryview]:
        for start in range(0, self.length, _CHUNK):
            yield self.part(start, _CHUNK).read()


class BlobTable:
    """Lets a TensorProto stand for a blob. Such a stub looks like external data, so onnx's tools carry it along."""

    # Random, so that no file can contain a stub. It never reaches a written model.
    PREFIX = "#" + os.urandom(8).hex() + ":"

    def __init__(self, blobs: list[Blob] | None = None) -> None:
        self.blobs = blobs or []

    def copy(self) -> BlobTable:
        return BlobTable(list(self.blobs))

    @property
    def files(self) -> list[SourceFile]:
        return list({blob.source: None for blob in self.blobs if isinstance(blob.source, SourceFile)})

    def make_stub(self, header: TensorProto, blob: Blob) -> None:
        del header.external_data[:]
        header.external_data.add(key="location", value=f"{self.PREFIX}{len(self.blobs)}")
        header.data_location = TensorProto.EXTERNAL
        self.blobs.append(blob)

    def find(self, tensor: TensorProto) -> Blob | None:
        if tensor.data_location != TensorProto.EXTERNAL:
            return None
        location = str(tensor.external_data[0].value) if tensor.external_data else ""
        if not location.startswith(self.PREFIX):
            raise ModelError(f"tensor '{tensor.name}' is marked as external data but names no valid file")
        return self.blobs[int(location.removeprefix(self.PREFIX))]
