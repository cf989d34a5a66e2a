"""Writing files so that, whenever the process stops, the path holds either the old content or the new."""

import itertools
import json
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onnx import StringStringEntryProto

from optimizer.errors import UsageError
from optimizer.graph.to_proto import Skeleton
from optimizer.io.layout import MAX_PROTOBUF_BYTES, external_pieces, inline_pieces, write_pieces
from optimizer.io.load import Loaded
from optimizer.io.wire import Piece, field_header, total_length

_MAX_NEIGHBOUR_BYTES = 1 << 24
"""A model whose weights are external is small, so larger files are not searched."""
_RESERVE_ABOVE_BYTES = 1 << 22
"""Reserving a large file's space first makes writing it about a quarter faster."""


class Staging:
    """A hidden folder beside `destination` where files wait until they are known to be good."""

    def __init__(self, destination: Path) -> None:
        self.destination = destination
        self._data_name: str | None = None
        self._skeleton: Skeleton | None = None
        self._replaces_source = False
        """If so, this will be the only copy, and has to be on the disk before the old one goes."""

    def __enter__(self) -> "Staging":
        with self._explaining_errors():
            if self.destination.is_dir():
                raise UsageError(f"cannot write {self.destination}: it is a folder")
            if self.destination.exists() and not self.destination.is_file():
                raise UsageError(f"cannot write {self.destination}: it is not a regular file")
            if self.destination.exists() and not os.access(self.destination, os.W_OK):
                raise UsageError(f"cannot write {self.destination}: the file is read-only")
            if not self.destination.parent.is_dir():
                raise UsageError(
                    f"cannot write {self.destination}: the folder {self.destination.parent} does not exist"
                )
            self._folder = Path(tempfile.mkdtemp(prefix=".opt-", dir=self.destination.parent))
        self.path = self._folder / self.destination.name
        return self

    def __exit__(self, *exception: object) -> None:
        with _uninterrupted():
            shutil.rmtree(self._folder, ignore_errors=True)

    def write_text(self, text: str) -> None:
        self._write(self.path, [text.encode(errors="backslashreplace")])

    def write_json(self, content: object) -> None:
        self.write_text(json.dumps(content, indent=1, allow_nan=False) + "\n")

    def write_model(self, skeleton: Skeleton, source: Loaded) -> None:
        """Data is external if the source's was, or if it has to be."""
        source.refuse_overwriting(self.destination, but_model=True)
        # A link is replaced, not followed, so the file that it leads to lives on and needs its data.
        in_place = source.is_stored_at(self.destination) and not self.destination.is_symlink()
        in_use = () if in_place or source.path is None else (*source.data_files, source.path.resolve())
        self._data_name = _data_name(self.destination, in_use)
        self._skeleton, self._replaces_source = skeleton, in_place
        model, data = _model_files(skeleton, source, self._data_name)
        self._write(self.path, model)
        if data:
            self._write(self._folder / self._data_name, data)
        else:
            self._data_name = None

    def commit(self) -> None:
        with self._explaining_errors(), _uninterrupted():
            if self.destination.exists():
                shutil.copymode(self.destination, self.path)
            if self._data_name is not None:
                self._commit_data(self._data_name)
            self.path.replace(self.destination)

    def _commit_data(self, name: str) -> None:
        staged, final = self._folder / name, self.destination.with_name(name)
        if not final.exists():
            staged.replace(final)
            return
        # The model at the destination may need the data file that is about to go. Two renames are not atomic, so a
        # bridge model that reads the staged data stands in between them.
        assert self._skeleton is not None
        shutil.copymode(final, staged)
        second_name, bridge = self._folder / f"{name}.link", self._folder / f"{name}.bridge"
        try:
            os.link(staged, second_name)
        except OSError:  # the file system has no hard links
            shutil.copy(staged, second_name)
        self._write(bridge, external_pieces(self._skeleton, f"{self._folder.name}/{name}")[0])
        shutil.copymode(self.path, bridge)
        if final.is_dir():
            raise UsageError(f"cannot write {final}: it is a folder")
        bridge.replace(self.destination)
        second_name.replace(final)

    def _write(self, path: Path, pieces: list[Piece]) -> None:
        with self._explaining_errors(), path.open("wb") as file:
            if hasattr(os, "posix_fallocate") and (size := total_length(pieces)) > _RESERVE_ABOVE_BYTES:
                with suppress(OSError):  # writing reports a full disk just as well
                    os.posix_fallocate(file.fileno(), 0, size)
            write_pieces(pieces, file)
            if self._replaces_source:
                file.flush()
                os.fsync(file.fileno())

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(f"cannot write {self.destination}: {error.strerror}") from error


def _model_files(skeleton: Skeleton, source: Loaded, data_name: str) -> tuple[list[Piece], list[Piece]]:
    """The content of the model file and of its data file, which is empty if none is needed."""
    if not source.data_files:
        pieces = inline_pieces(skeleton)
        if total_length(pieces) <= MAX_PROTOBUF_BYTES:
            return pieces, []
    return external_pieces(skeleton, data_name)


def stored_size(skeleton: Skeleton, source: Loaded, name: str) -> int:
    """The bytes that the model takes when it is written under this name, with its data file."""
    return sum(map(total_length, _model_files(skeleton, source, f"{name}.data")))


def _data_name(model: Path, in_use: Collection[Path]) -> str:
    """MODEL.data, unless the input or another model keeps its weights in a file of that name."""
    names = itertools.chain([f"{model.name}.data"], (f"{model.name}.{n}.data" for n in itertools.count(1)))
    return next(
        name for name in names if model.with_name(name).resolve() not in in_use and not _used_beside(model, name)
    )


def _used_beside(model: Path, data_name: str) -> bool:
    """A model that was copied or renamed still names the data file that it was written with."""
    if not model.with_name(data_name).exists():
        return False
    location = os.fsencode(data_name)
    reference = field_header(StringStringEntryProto.VALUE_FIELD_NUMBER, len(location)) + location
    replaced = model.parent.resolve() / model.name
    for other in model.parent.glob("*.onnx*"):
        with suppress(OSError):
            if not other.is_file() or other.name == model.name or other.resolve() == replaced:
                continue
            if other.stat().st_size <= _MAX_NEIGHBOUR_BYTES and reference in other.read_bytes():
                return True
    return False


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C and termination until the block ends."""
    if threading.current_thread() is not threading.main_thread():
        yield  # only the main thread is ever interrupted
        return
    received: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", None))
        if number is not None
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for arrived in received:
            signal.raise_signal(arrived)
