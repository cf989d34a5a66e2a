"""Writing a model, which may be two files, so that its path holds the whole old or the whole new one at all times.

One rename of the model file commits both, since the data is put in place first, under a name that nothing reads.
Whoever puts a model there holds a lock on the data file that it names, and so does whoever replaces that file.
"""

import filecmp
import itertools
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from optimizer.errors import ModelError, OptError, UsageError
from optimizer.graph.blobs import Blob, SourceFile
from optimizer.graph.proto.write import Skeleton
from optimizer.io.access import describe_access, set_access
from optimizer.io.inputs import Inputs, entry
from optimizer.io.layout import external_pieces, has_our_layout, stored_pieces
from optimizer.io.load import Loaded, data_files_named_by, load
from optimizer.io.staging import Staging, uninterrupted
from optimizer.io.wire import total_length

_LOCK_WAIT_SECONDS = 2
"""A lock is held for a few renames. Whoever waits longer takes another name, which needs no one's consent."""


class ModelStaging(Staging):
    def __init__(self, destination: Path, source: Loaded, inputs: Inputs, may_replace: bool = True) -> None:
        """No data file among `inputs` is replaced. Unless `may_replace`, the model has to be there already."""
        super().__init__(destination)
        self._source = source
        self._inputs = inputs
        self._data: Path | None = None
        self._locks = ExitStack()
        self._is_another_input = not may_replace
        self.files: list[SourceFile] = []
        """After the commit: the model file, and its data file if it has one."""
        self.left: list[Path] = []
        """After the commit: the data files that the replaced model read, or whose name the new one could not have."""

    def write_model(self, skeleton: Skeleton) -> None:
        """Data is external if the source's was, or if it has to be."""
        self._skeleton, data_name = skeleton, f"{self.destination.name}.data"
        model, data = stored_pieces(skeleton, data_name, bool(self._source.data_files))
        self._write(self.path, model, self._source.files)
        if data:
            self._data = self._folder / data_name
            self._write(self._data, data, self._source.files)
        if self._is_another_input:
            with self._explaining_errors():
                self._accept_as_written()

    def commit(self) -> None:
        if self._is_another_input:
            return
        with self._explaining_errors(), uninterrupted(), self._locks:
            old_data = self._old_data() if self._data or self._source.data_files else []
            if self._data is None:
                self._switch_to(None)
            else:
                old_data.append(self.destination.with_name(self._data.name))
                self._commit_with_data(self._data)
            self._sync_committed()
        in_use = [file.path for file in self.files]
        self.left = list({entry(p): p for p in old_data if os.path.exists(p) and entry(p) not in in_use}.values())

    def _accept_as_written(self) -> None:
        """A rerun of `opt *.onnx` names its earlier results, which no one can tell from models of the user's own."""
        old_data = self._old_data()[:1] if self._data else []
        old = [self.destination, *old_data]
        new = [self._model_naming(old_data[0]) if old_data else self.path, *filter(None, [self._data])]
        self.files = [SourceFile(entry(path)) for path in old]
        if len(old) != len(new) or not all(map(_same_bytes, old, new)):
            raise UsageError(
                f"cannot write {self.destination}: it is also given as an input, and differs from the result; "
                "remove it or leave it out if it is an earlier result, or else choose another place with -o"
            )

    def _commit_with_data(self, staged: Path) -> None:
        self._lock(staged)
        self._set_data_access(staged)
        for name in self._locked_names():
            if not name.stat().st_size:
                return self._place_and_switch(staged, name)
            if _can_stand_for(name, staged):
                return self._switch_to(name)
            if self._is_earlier_result(name):
                return self._replace_data(staged, name)

    def _locked_names(self, but: Path | None = None) -> Iterator[Path]:
        """The names that the data may have, in order. One that was free holds an empty file."""
        for ending in itertools.chain(["data"], (f"{number}.data" for number in itertools.count(1))):
            name = self.destination.with_name(f"{self.destination.name}.{ending}")
            if name != but and name not in self._inputs and self._lock(name):
                yield name

    def _place_and_switch(self, staged: Path, name: Path) -> None:
        try:
            staged.replace(name)
            self._sync_folder()
            self._switch_to(name)
        except BaseException:
            with suppress(OSError):
                name.unlink()
            raise

    def _replace_data(self, staged: Path, name: Path) -> None:
        """Commit under a spare name, which frees `name`, and then move there. If that fails, the spare name stays."""
        spare = next(each for each in self._locked_names(but=name) if not each.stat().st_size)
        self._place_and_switch(staged, spare)
        with suppress(OSError, OptError):
            # A copy, since onnx refuses a data file that has a second hard link.
            self._write(staged, [Blob(self.files[1], 0, self.files[1].size)], self._source.files)
            self._lock(staged)
            set_access(staged, spare, ())
            for step in (lambda: staged.replace(name), lambda: self._switch_to(name), spare.unlink):
                self._sync_folder()  # each relies on the one before, also after a power cut
                step()

    def _switch_to(self, data: Path | None) -> None:
        """Put the model in place, reading its weights from `data`."""
        files = [SourceFile(entry(data))] if data else []
        model, place = self._model_naming(data) if data else self.path, entry(self.destination)
        status = self._replace_destination(model, self._limiting_sources(self.destination.exists()))
        self.files = [SourceFile(place, status), *files]

    def _model_naming(self, data: Path) -> Path:
        if self._data and data.name == self._data.name:
            return self.path
        path = self._folder / os.urandom(8).hex()
        self._write(path, external_pieces(self._skeleton, data.name)[0], self._source.files)
        return path

    def _old_data(self) -> list[Path]:
        return [path for path in data_files_named_by(self.destination) if os.path.isfile(path)]

    def _is_earlier_result(self, name: Path) -> bool:
        """Whether the file holds the weights of the model that is being replaced, and can be made again."""
        # A model that has another name, or that a link leads to, lives on and needs its data.
        with suppress(OSError, ModelError):
            if not self.destination.is_symlink() and self.destination.stat().st_nlink <= name.stat().st_nlink:
                old = load(self.destination)
                return old.data_files == (entry(name),) and has_our_layout(old.files[1], old.skeleton.blobs.blobs)
        return False

    def _set_data_access(self, staged: Path) -> None:
        if old_data := self._old_data():
            most_private = min(old_data, key=lambda path: path.stat().st_mode & 0o077)
            set_access(staged, most_private, self._limiting_sources(replaces=True))
        else:
            set_access(staged, self.destination if self.destination.exists() else None, self._source.files)

    def _limiting_sources(self, replaces: bool) -> Sequence[SourceFile]:
        """onnx.save makes every data file private, which is no reason to undo a mode that the user gave an output."""
        return self._source.files[:1] if replaces else self._source.files

    def _lock(self, path: Path) -> bool:
        """Whether `path` is now a plain file that no other run can replace or adopt until this commit ends."""
        deadline = time.monotonic() + _LOCK_WAIT_SECONDS
        while time.monotonic() < deadline:
            if os.path.islink(path) or (os.path.exists(path) and not os.path.isfile(path)):
                break
            with ExitStack() as attempt:
                try:
                    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
                except OSError:
                    if os.path.exists(path):  # read-only, immutable, or another user's
                        break
                    raise
                attempt.callback(_close, descriptor)
                if sys.platform == "win32":  # it has no flock, and cannot rename an open file
                    return True
                with suppress(FileNotFoundError):
                    if _try_lock(descriptor) and os.path.samestat(os.fstat(descriptor), path.stat()):
                        self._locks.enter_context(attempt.pop_all())
                        return True
            time.sleep(0.01)
        return False


def _try_lock(descriptor: int) -> bool:
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)  # a file system without locks is still written to
    return True


def _close(descriptor: int) -> None:
    with suppress(OSError):  # nothing was written through it, and the commit may be done
        os.close(descriptor)


def _can_stand_for(old: Path, new: Path) -> bool:
    """As the data of an earlier run on the same input does, even if its model has since been deleted."""
    found, wanted = old.stat(), new.stat()
    return found.st_nlink == 1 and describe_access(found) == describe_access(wanted) and _same_bytes(old, new)


def _same_bytes(one: Path, other: Path) -> bool:
    return filecmp.cmp(one, other, shallow=False)


def stored_size(skeleton: Skeleton, source: Loaded, name: str) -> int:
    """The bytes that the model takes when it is written under this name, with its data file."""
    return sum(map(total_length, stored_pieces(skeleton, f"{name}.data", bool(source.data_files))))
