"""Reading the inputs that a user gives, and saving those that show a mismatch."""

import io
import os
import re
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import ValueInfoProto, numpy_helper

from optimizer.errors import UsageError, unknown_name
from optimizer.graph.tensor import numpy_dtype

Feeds: TypeAlias = dict[str, Any]

_CONTAINERS: dict[str, tuple[Any, Any]] = {
    "tensor_type": (onnx.TensorProto, numpy_helper.to_array),
    "sequence_type": (onnx.SequenceProto, numpy_helper.to_list),
    "map_type": (onnx.MapProto, numpy_helper.to_dict),
    "optional_type": (onnx.OptionalProto, numpy_helper.to_optional),
}
_LABELS = re.compile(r".*label.*|targets?|y", re.IGNORECASE)
_SIMILAR = 0.75
"""How alike two names are, by difflib, when one is taken for a misspelling of the other."""


class Datasets:
    """One set of feeds per source, which may leave inputs out. Single arrays join up until a name repeats."""

    def __init__(
        self,
        sources: Sequence[str | os.PathLike[str] | Mapping[str, Any]],
        inputs: Mapping[str, ValueInfoProto],
        required: Sequence[str],
    ) -> None:
        self.feeds: list[Feeds] = []
        self.ignored: dict[str, None] = {}
        """The names of arrays that are no input, such as labels."""
        self._inputs = inputs
        self._required = required
        self._singles: list[Feeds] = []
        for source in sources:
            if isinstance(source, Mapping):
                self._add_set(source)
                continue
            name, path = _split(os.fspath(source), inputs)
            if name is not None and name not in inputs:
                raise UsageError(f"--input-data: {unknown_name('input', name, inputs)}")
            with _reading(path):
                self._read_folder(path) if path.is_dir() else self._read_file(path, name)
        self.feeds += self._singles

    def _read_file(self, path: Path, name: str | None) -> None:
        if path.suffix.lower() == ".pb":
            own_name, content = self._read_proto(path, name or next(iter(self._required), ""))
            return self._add_single(path, name or (own_name if own_name in self._inputs else None), content)
        content = np.load(path, allow_pickle=False)
        if isinstance(content, np.ndarray):
            return self._add_single(path, name, content)
        with content:
            keys = list(content)
            is_unnamed = "arr_0" not in self._inputs and keys == [f"arr_{index}" for index in range(len(keys))]
            if name in keys or (len(keys) == 1 and (name or is_unnamed)):
                self._add_single(path, name, content[name if name in keys else keys[0]])
            elif name:
                raise UsageError(f"--input-data: {path} holds {len(keys)} arrays; pass it without a name")
            elif is_unnamed and len(keys) >= len(self._required):
                self._add_set({name: content[key] for name, key in zip(self._required, keys, strict=False)})
                self.ignored.update(dict.fromkeys(keys[len(self._required) :]))
            else:
                self._add_set(content)

    def _read_folder(self, folder: Path) -> None:
        paths = sorted(folder.iterdir())
        matches = ((re.fullmatch(r"input_(\d+)\.pb", path.name, re.IGNORECASE), path) for path in paths)
        if files := {int(found[1]): path for found, path in matches if found}:
            order = list(self._required if len(files) <= len(self._required) else self._inputs)
            feeds = {}
            for index, path in sorted(files.items()):
                if index >= len(order):
                    raise UsageError(f"--input-data: {path} is one input more than the model has")
                own_name, content = self._read_proto(path, order[index])
                feeds[own_name if own_name in self._inputs else order[index]] = content
            self._add_set(feeds)
        elif nested := [p for p in paths if p.name.lower().startswith("test_data_set_") and p.is_dir()]:
            for path in nested:
                self._read_folder(path)
        elif arrays := [path for path in paths if path.suffix.lower() == ".npy" and not path.name.startswith(".")]:
            self._add_set({path.stem: path for path in arrays}, partial(np.load, allow_pickle=False))
        else:
            raise UsageError(f"--input-data: the folder {folder} holds no input_0.pb and no .npy file")

    def _read_proto(self, path: Path, like: str) -> tuple[str, Any]:
        """The name in the file, and a value of the kind that the input `like` takes."""
        declared = self._inputs.get(like, ValueInfoProto()).type.WhichOneof("value")
        kind, decode = _CONTAINERS.get(declared or "", _CONTAINERS["tensor_type"])
        try:
            proto = kind.FromString(path.read_bytes())
            return proto.name, decode(proto)
        except (DecodeError, ValueError, TypeError, KeyError) as error:
            raise UsageError(f"--input-data: {path} is not a serialized {kind.__name__}") from error

    def _add_single(self, path: Path, name: str | None, content: Any) -> None:
        if name is None and len(self._required) != 1:
            raise UsageError(f"--input-data: say which input {path} is for, as NAME={path}")
        name = self._required[0] if name is None else name
        if not self._singles or name in self._singles[-1]:
            self._singles.append({})
        self._singles[-1][name] = _conformed(content, self._inputs[name])

    def _add_set(self, arrays: Mapping[str, Any], read: Callable[[Any], Any] = lambda array: array) -> None:
        """Only reads the arrays that it needs: the others may be large, or Python objects."""
        if not arrays:
            raise UsageError("--input-data: a set of inputs is empty")
        extras = [name for name in arrays if name not in self._inputs]
        feeds = {name: _conformed(read(arrays[name]), self._inputs[name]) for name in arrays if name in self._inputs}
        for extra in extras:
            if meant := self._may_be_meant(extra, arrays, read):
                raise UsageError(
                    f"--input-data: unknown input '{extra}'; did you mean '{meant}'? "
                    f"If not, remove '{extra}' or give '{meant}' too"
                )
        if not feeds:
            raise UsageError(f"--input-data: {unknown_name('input', extras[0], self._inputs)}")
        self.feeds.append(feeds)
        self.ignored.update(dict.fromkeys(extras))

    def _may_be_meant(self, extra: str, arrays: Mapping[str, Any], read: Callable[[Any], Any]) -> str | None:
        """An input that is left out, and that has a similar name or could take the array, unless it is labels."""
        from difflib import get_close_matches

        absent = {name.lower(): name for name in self._inputs if name not in arrays}
        if similar := get_close_matches(str(extra).lower(), absent, 1, _SIMILAR):
            return absent[similar[0]]
        for name in () if _LABELS.fullmatch(str(extra)) else self._required:
            if name not in arrays:
                with suppress(UsageError, ValueError):  # numpy will not load Python objects
                    _conformed(read(arrays[extra]), self._inputs[name])
                    return name
        return None


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"--input-data: cannot read {path}: {error.strerror or error}") from error
    except UsageError:
        raise
    except Exception as error:  # numpy passes on whatever zipfile, zlib or its header parser raise
        problem = "is not a .npy or .npz file of plain arrays, or a .pb file of one tensor"
        if "Object arrays" in str(error):
            problem = "holds Python objects, which are unsafe to load; save plain arrays with np.savez(NAME=array)"
        raise UsageError(f"--input-data: {path} {problem}") from error


def _split(text: str, inputs: Mapping[str, ValueInfoProto]) -> tuple[str | None, Path]:
    """Both names and paths may hold an equals sign."""
    if "=" not in text or os.path.exists(text):
        return None, Path(text).expanduser()
    name = max((name for name in inputs if text.startswith(f"{name}=")), key=len, default=text.partition("=")[0])
    return name if name in inputs else name.strip(), Path(text[len(name) + 1 :].lstrip()).expanduser()


def _conformed(fed: Any, info: ValueInfoProto) -> Any:
    """Arrays are converted to the input's type if that loses no more than precision."""
    if not info.type.HasField("tensor_type"):
        return fed
    declared = info.type.tensor_type
    array, dtype = np.asarray(fed), numpy_dtype(declared.elem_type)
    sizes = [dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?" for dim in declared.shape.dim]
    if declared.HasField("shape") and (
        len(sizes) != array.ndim or any(isinstance(a, int) and a != b for a, b in zip(sizes, array.shape, strict=True))
    ):
        wanted = ", ".join(map(str, sizes))
        raise UsageError(f"--input-data: '{info.name}' has shape {list(array.shape)}, but the model takes [{wanted}]")
    if array.dtype == dtype and dtype.kind != "O":
        return array
    if array.dtype == np.dtype("V2") and declared.elem_type == onnx.TensorProto.BFLOAT16:
        return array.view(dtype)  # a .npy file has no name for the type
    with suppress(ValueError, TypeError), np.errstate(all="ignore"):
        if dtype.kind == "O" and array.dtype.kind in "OSU":
            return (np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array.astype(str)).astype(dtype)
        if dtype.kind != "O" and array.dtype.kind not in "OSUc" and array.dtype != np.dtype(f"V{array.itemsize}"):
            converted = array.astype(dtype)
            if (
                np.array_equal(converted, array)
                if dtype.kind in "iub"
                else (np.isinf(converted) == np.isinf(array)).all()
            ):
                return converted
    raise UsageError(f"--input-data: '{info.name}' holds {array.dtype} values that are not valid as {dtype}")


def save_feeds(feeds: Feeds, path: Path | None) -> str | None:
    """Write the tensors among `feeds` so that --input-data reads them back. None if that is not possible."""
    if path is None:
        return None
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:  # np.savez cannot take an input named "file"
        for name, fed in feeds.items():
            if isinstance(fed, np.ndarray):
                is_native = fed.dtype.type.__module__ == "numpy"
                plain = fed.astype(str if fed.dtype == object else fed.dtype if is_native else np.float32)
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, plain)
    try:
        # They may be the user's real data, and the folder may be shared.
        with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            if path.is_file():
                path.chmod(0o600)
            file.write(content.getbuffer())
    except OSError:
        return None
    return str(path)
