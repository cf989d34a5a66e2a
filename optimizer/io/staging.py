"""Writing a file so that, whenever the process stops, its path holds either the old content or the new."""

import errno
import json
import os
import re
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from optimizer.errors import OptError, UsageError
from optimizer.graph.blobs import Blob, SourceFile
from optimizer.io.access import creation_mode, describe_access, set_access
from optimizer.io.inputs import entry
from optimizer.io.layout import write_pieces
from optimizer.io.wire import Piece, total_length

_STRIDE_BYTES = 1 << 20
_STRIDES_PER_RELEASE = 8
_MOUNTS = Path("/proc/self/mounts")


class Staging:
    """A hidden folder beside `destination` where a file waits until it is known to be good."""

    def __init__(self, destination: Path) -> None:
        self.destination = destination
        self.warnings: list[str] = []
        self.is_read_next = False
        """Whether a large file should stay in the system's cache."""

    def __enter__(self) -> Self:
        destination = self.destination
        with self._explaining_errors():
            if destination.is_dir():
                raise UsageError(f"cannot write {destination}: it is a folder")
            # /dev/stdout is a link, which may lead to a regular file and must not be replaced.
            if (destination.exists() and not destination.is_file()) or destination.parent.resolve() == Path("/dev"):
                raise UsageError(f"cannot write {destination}: it is not a regular file")
            if destination.exists() and not os.access(destination, os.W_OK):
                raise UsageError(f"cannot write {destination}: the file is read-only")
            _require_replaceable(destination)
            if not destination.parent.is_dir():
                raise UsageError(f"cannot write {destination}: the folder {destination.parent} does not exist")
            self._folder = Path(tempfile.mkdtemp(prefix=".opt-", dir=destination.parent))
        self.path = self._folder / destination.name
        return self

    def __exit__(self, *exception: object) -> None:
        with uninterrupted(), suppress(OSError):  # the commit may be done, and then nothing fails
            shutil.rmtree(self._folder, ignore_errors=True)

    def write_text(self, text: str) -> None:
        self._write(self.path, [text.encode(errors="backslashreplace")])

    def write_json(self, content: object) -> None:
        self.write_text(json.dumps(content, indent=1, allow_nan=False) + "\n")

    def commit(self) -> None:
        with self._explaining_errors(), uninterrupted():
            self._replace_destination(self.path)
            self._sync_committed()

    @contextmanager
    def committed_unless_failing(self) -> Iterator[None]:
        """Commit a small file, and put back what was there if the block fails."""
        with self._explaining_errors():
            previous = self.destination.read_bytes() if self.destination.exists() else None
        with uninterrupted():
            self.commit()
            try:
                yield
            except BaseException:
                with suppress(OSError, OptError):
                    if previous is None:
                        self.destination.unlink()
                    else:
                        self._write(self.path, [previous])
                        self.commit()
                raise

    def _write(self, path: Path, pieces: list[Piece], sources: Sequence[SourceFile] = ()) -> None:
        mode = creation_mode(sources)
        with self._explaining_errors(), open(path, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if hasattr(os, "posix_fallocate") and total_length(pieces) > _STRIDE_BYTES:
                _write_large(pieces, file.fileno(), self.is_read_next)
            else:
                write_pieces(pieces, file)
            file.flush()
            os.fsync(file.fileno())

    def _replace_destination(self, staged: Path, sources: Sequence[SourceFile] = ()) -> os.stat_result:
        """Returns the status of the file that was put there, whatever has happened to the path since."""
        old = self.destination.stat() if self.destination.exists() else None
        set_access(staged, self.destination if old else None, sources)
        new = staged.stat()
        staged.replace(self.destination)
        if old and describe_access(old) != describe_access(new):
            self.warnings.append(f"{self.destination} had {describe_access(old)}, and now has {describe_access(new)}")
        return new

    def _sync_folder(self) -> None:
        try:
            folder = os.open(self.destination.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EINVAL):  # a folder that cannot be opened or synced at all
                raise

    def _sync_committed(self) -> None:
        """The new file is in place, so this is too late to fail."""
        try:
            self._sync_folder()
        except OSError as error:
            self.warnings.append(f"{self.destination} is written, but its folder was not synced: {error.strerror}")

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(f"cannot write {self.destination}: {error.strerror}") from error


def _require_replaceable(path: Path) -> None:
    """Raises the error that renaming a file to `path` would, as far as Linux tells it in advance."""
    if sys.platform != "linux" or not os.path.lexists(path):
        return
    # This removes no file. The kernel first asks whether it may be removed: not if it is append-only, or another
    # user's in a sticky folder.
    with suppress(NotADirectoryError):
        os.rmdir(path)
    with suppress(FileNotFoundError):
        mounts = {line.split(b" ")[1] for line in _MOUNTS.read_bytes().splitlines()}
        if re.sub(rb"[ \t\n\\]", lambda match: b"\\%03o" % match[0][0], os.fsencode(entry(path))) in mounts:
            raise OSError(errno.EBUSY, "the file is a mount point, which cannot be replaced; mount its folder instead")


def _write_large(pieces: list[Piece], descriptor: int, stays_cached: bool) -> None:
    """Reserving the space saves a quarter of the time, and so does reading one stride while another is written."""
    with suppress(OSError):  # writing reports a full disk just as well
        os.posix_fallocate(descriptor, 0, total_length(pieces))
    pending = enumerate(_strides(pieces))
    failures: list[BaseException] = []

    def work() -> None:
        try:
            for index, parts in pending:
                if not failures:
                    end = _write_stride(descriptor, start := index * _STRIDE_BYTES, parts)
                    _send_to_disk(descriptor, start if stays_cached or index % _STRIDES_PER_RELEASE else 0, end)
        except BaseException as error:
            failures.append(error)

    helper = threading.Thread(target=work)
    helper.start()
    work()
    with uninterrupted():  # the file must not be closed under it
        helper.join()
    if failures:
        raise failures[0]


def _strides(pieces: list[Piece]) -> list[list[Blob]]:
    """The content, cut at each multiple of the stride, so that no page of the file is written twice."""
    strides: list[list[Blob]] = []
    room = 0
    for piece in pieces:
        rest = piece if isinstance(piece, Blob) else Blob(memoryview(piece), 0, len(piece))
        while rest.length:
            if not room:
                strides.append([])
                room = _STRIDE_BYTES
            strides[-1].append(part := rest.part(0, room))
            room, rest = room - part.length, rest.part(part.length, rest.length)
    return strides


def _write_stride(descriptor: int, start: int, parts: list[Blob]) -> int:
    rest, offset = memoryview(parts[0].read() if len(parts) == 1 else b"".join(part.read() for part in parts)), start
    while rest:
        written = os.pwrite(descriptor, rest, offset)
        offset, rest = offset + written, rest[written:]
    return offset


def _send_to_disk(descriptor: int, start: int, end: int) -> None:
    """Starting early halves the final sync. Pages that have arrived are freed, and reusing them beats new ones."""
    with suppress(OSError):
        os.posix_fadvise(descriptor, start, end - start, os.POSIX_FADV_DONTNEED)


@contextmanager
def uninterrupted() -> Iterator[None]:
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
