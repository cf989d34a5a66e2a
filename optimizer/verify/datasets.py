"""Reading the inputs that a user gives, and saving those that show a mismatch."""

import io
import os
import re
from collections.abc import Mapping, Sequence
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


def read_datasets(
    sources: Sequence[str | os.PathLike[str] | Mapping[str, Any]],
    inputs: Mapping[str, ValueInfoProto],
    required: Sequence[str],
) -> list[Feeds]:
    """One set of feeds per source, which may leave inputs out. Single arrays join up until a name repeats."""
    datasets: list[Feeds] = []
    singles: list[Feeds] = []
    for source in sources:
        if isinstance(source, Mapping):
            datasets.append(dict(source))
            continue
        name, path = _split(os.fspath(source), inputs)
        try:
            if path.is_dir():
                datasets += _read_folder(path, inputs, required)
                continue
            is_proto = path.suffix == ".pb"
            content = numpy_helper.to_array(onnx.load_tensor(path)) if is_proto else np.load(path, allow_pickle=False)
            if not isinstance(content, np.ndarray):
                with content:
                    arrays = dict(content)
                if (
                    name is None
                    and "arr_0" not in inputs
                    and list(arrays) == [f"arr_{i}" for i in range(len(required))]
                ):
                    arrays = dict(zip(required, arrays.values(), strict=True))
                if name is None and (list(arrays) != ["arr_0"] or "arr_0" in inputs):
                    datasets.append(arrays)
                    continue
                if len(arrays) != 1:
                    raise UsageError(f"--input-data: {path} holds {len(arrays)} arrays; pass it without a name")
                [content] = arrays.values()
        except OSError as error:
            raise UsageError(f"--input-data: cannot read {path}: {error.strerror or error}") from error
        except UsageError:
            raise
        except Exception as error:  # numpy passes on whatever zipfile, zlib or its header parser raise
            problem = "is not a .npy or .npz file of plain arrays, or a .pb file of one tensor"
            if "Object arrays" in str(error):
                problem = "holds Python objects, which are unsafe to load; save plain arrays with np.savez(NAME=array)"
            raise UsageError(f"--input-data: {path} {problem}") from error
        if name is None and len(required) != 1:
            raise UsageError(f"--input-data: say which input {path} is for, as NAME={path}")
        name = required[0] if name is None else name
        if not singles or name in singles[-1]:
            singles.append({})
        singles[-1][name] = content
    if not all(datasets):
        raise UsageError("--input-data: a set of inputs is empty")
    return [{name: _conformed(name, fed, inputs) for name, fed in feeds.items()} for feeds in datasets + singles]


def _split(text: str, inputs: Mapping[str, ValueInfoProto]) -> tuple[str | None, Path]:
    """Both names and paths may hold an equals sign."""
    if "=" not in text or os.path.exists(text):
        return None, Path(text).expanduser()
    name = max((name for name in inputs if text.startswith(f"{name}=")), key=len, default=text.partition("=")[0])
    return name, Path(text[len(name) + 1 :]).expanduser()


def _read_folder(folder: Path, inputs: Mapping[str, ValueInfoProto], required: Sequence[str]) -> list[Feeds]:
    files = {int(found[1]): path for path in folder.iterdir() if (found := re.fullmatch(r"input_(\d+)\.pb", path.name))}
    if not files:
        if nested := sorted(path for path in folder.glob("test_data_set_*") if path.is_dir()):
            return [feeds for path in nested for feeds in _read_folder(path, inputs, required)]
        raise UsageError(f"--input-data: the folder {folder} holds no input_0.pb")
    order = list(required if len(files) <= len(required) else inputs)
    feeds = {}
    for index, path in sorted(files.items()):
        if index >= len(order):
            raise UsageError(f"--input-data: {path} is one input more than the model has")
        kind, decode = _CONTAINERS.get(inputs[order[index]].type.WhichOneof("value") or "", _CONTAINERS["tensor_type"])
        try:
            proto = kind.FromString(path.read_bytes())
            feeds[proto.name if proto.name in inputs else order[index]] = decode(proto)
        except (DecodeError, ValueError, TypeError, KeyError) as error:
            raise UsageError(f"--input-data: {path} is not a serialized {kind.__name__}") from error
    return [feeds]


def _conformed(name: str, fed: Any, inputs: Mapping[str, ValueInfoProto]) -> Any:
    """Arrays are converted to the input's type if that loses no more than precision."""
    if name not in inputs:
        raise UsageError(f"--input-data: {unknown_name('input', name, inputs)}")
    if not inputs[name].type.HasField("tensor_type"):
        return fed
    declared = inputs[name].type.tensor_type
    array, dtype = np.asarray(fed), numpy_dtype(declared.elem_type)
    sizes = [dim.dim_value if dim.dim_value > 0 else dim.dim_param or "?" for dim in declared.shape.dim]
    if declared.HasField("shape") and (
        len(sizes) != array.ndim or any(isinstance(a, int) and a != b for a, b in zip(sizes, array.shape, strict=True))
    ):
        wanted = ", ".join(map(str, sizes))
        raise UsageError(f"--input-data: '{name}' has shape {list(array.shape)}, but the model takes [{wanted}]")
    is_text = array.dtype.kind in "OSU"
    if is_text == (dtype.kind == "O") and array.dtype.kind != "c" and array.dtype != np.dtype(f"V{array.itemsize}"):
        with np.errstate(all="ignore"):
            converted = (array.astype(str) if is_text else array).astype(dtype)
        if dtype.kind not in "iub" or np.array_equal(converted, array):
            return converted
    if array.dtype == dtype:
        return array
    raise UsageError(f"--input-data: '{name}' holds {array.dtype} values that are not valid as {dtype}")


def save_feeds(feeds: Feeds, path: Path | None) -> str | None:
    """Write the tensors among `feeds` so that --input-data reads them back. None if that is not possible."""
    import zipfile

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
