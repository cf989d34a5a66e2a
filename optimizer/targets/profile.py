"""Reading target profiles."""

import os
import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from optimizer.errors import UsageError, concerning, unknown_name
from optimizer.targets.settings import PROFILE, WINDOW_OPS, read_settings
from optimizer.targets.target import Limits, Target, WindowLimits

BUILT_IN = ("cpu", "onnxruntime", "openvino", "tract", "opencv", "vpu", "cldnn", "gna")
INHERITED = "..."
"""In a list, stands for the list of the profile that is extended."""

_Check = Callable[[dict[str, Any]], None]
_FOLDER = Path(__file__).parent
_SLICE_BYTES = 128 * 1024


def read_target(name_or_path: str | os.PathLike[str], check: _Check = lambda settings: None) -> Target:
    """`check` sees the settings of each of the user's profiles, and may respell them."""
    target = Target("", None, (), (), {})
    for settings in reversed(_read_layers(name_or_path, check).values()):
        target = _extended(target, settings)
    return target


def profile_files(name_or_path: str | os.PathLike[str]) -> list[Path]:
    """The user's files that a target is read from."""
    if os.fspath(name_or_path) in BUILT_IN:
        return []
    try:
        return list(_read_layers(name_or_path, lambda settings: None))
    except UsageError:  # for whoever loads the target to report
        return [Path(name_or_path)]


def _read_layers(name_or_path: str | os.PathLike[str], check: _Check) -> dict[Path, dict[str, Any]]:
    """A profile, and then those that it extends."""
    path = _locate(os.fspath(name_or_path), Path())
    layers: dict[Path, dict[str, Any]] = {}
    while True:
        with concerning(f"profile '{path}'"):
            settings = layers[path.resolve()] = {"name": path.stem} | read_settings(read_toml(path), PROFILE)
            if path.parent != _FOLDER:  # a run on a built-in target need not import passes that it does not use
                check(settings)
            if path == _FOLDER / "cpu.toml":
                return layers
            with concerning("key 'extends'"):
                path = _locate(settings.get("extends", "cpu"), path.parent)
                if path.resolve() in layers:
                    raise UsageError(f"the profiles extend each other in a circle, through '{path}'")


def _locate(name: str, folder: Path) -> Path:
    if name.strip().lower() in BUILT_IN:
        return _FOLDER / f"{name.strip().lower()}.toml"
    path = folder / os.path.expanduser(name)
    if os.path.exists(path) and name:
        return path
    if path.suffix or os.sep in name:
        raise UsageError(f"the profile '{path}' does not exist")
    if os.path.exists(f"{path}.toml"):
        raise UsageError(f"unknown target '{name}'; did you mean '{name}.toml'?")
    raise unknown_name("target", name.lower(), BUILT_IN)


def read_toml(path: Path) -> dict[str, Any]:
    """Its errors leave it to the caller to name the file."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError("it is not UTF-8 text, which TOML requires; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"it is not valid TOML: {error}") from None


def _extended(base: Target, settings: Mapping[str, Any]) -> Target:
    memory = dict(settings.get("memory", {}))
    implied: dict[str, dict[str, object]] = {}
    if slices := memory.pop("slices", None):
        memory.setdefault("cmx_bytes", slices * _SLICE_BYTES)
        implied["split-conv-pool"] = {"limit": slices // 2 * _SLICE_BYTES + _SLICE_BYTES // 2}
    options: dict[str, dict[str, object]] = {}
    for layer in (base.options, implied, settings.get("options", {})):
        for name, chosen in layer.items():
            options.setdefault(name, {}).update(chosen)

    def passes(key: str, inherited: Sequence[str]) -> tuple[str, ...]:
        kept = [entry for entry in inherited if entry.partition(":")[0] not in settings.get("skip", ())]
        return _spliced(settings.get(key, [INHERITED]), kept)

    return Target(
        name=settings["name"],
        runtime=settings.get("runtime", base.runtime),
        pipeline=passes("pipeline", base.pipeline),
        passes=passes("passes", base.passes),
        options=options,
        memory=base.memory._replace(**memory),
        limits=_extended_limits(base.limits, dict(settings.get("limits", {}))),
        opset=settings.get("opset", base.opset),
        skip=(*base.skip, *settings.get("skip", ())),
        avoid=_spliced(settings.get("avoid", [INHERITED]), base.avoid),
        lower=_spliced(settings.get("lower", [INHERITED]), base.lower),
    )


def _extended_limits(base: Limits, settings: dict[str, Any]) -> Limits:
    windows = dict(base.windows)
    for op in WINDOW_OPS:
        if op in settings:
            windows[op] = windows.get(op, WindowLimits())._replace(**settings.pop(op))
    for key in ("allowed_ops", "forbidden_ops"):
        if settings.get(key):
            settings[key] = _spliced(settings[key], getattr(base, key) or ())
    return base._replace(**settings, windows=windows)


def _spliced(entries: Sequence[str], inherited: Sequence[str]) -> tuple[str, ...]:
    return tuple(item for entry in entries for item in (inherited if entry == INHERITED else [entry]))
