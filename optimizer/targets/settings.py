"""The keys that a profile may have, and the values that each takes."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

from optimizer.errors import UsageError, concerning, unknown_name
from optimizer.units import parse_size

FORMAT = 1
WINDOW_OPS = ("Conv", "MaxPool", "AveragePool")

Reader: TypeAlias = Callable[[Any], Any]
Schema: TypeAlias = Mapping[str, "Reader | Schema"]


def read_settings(table: Any, schema: Schema, prefix: str = "") -> dict[str, Any]:
    """Check a table and convert its values. Keys may be in any letter case, and have hyphens for underscores."""
    names = {name.lower(): name for name in schema}
    settings: dict[str, Any] = {}
    for key, setting in table.items():
        name = names.get(key.strip().lower().replace("-", "_"))
        with concerning(f"key '{prefix}{key}'"):
            if name is None:
                raise _unknown_key(key, schema)
            if name in settings:
                raise UsageError("it is set twice, in different spellings")
            reader = schema[name]
            settings[name] = reader(setting) if callable(reader) else as_table(setting)
        if not callable(reader):
            settings[name] = read_settings(setting, reader, f"{prefix}{key}.")
    return settings


def _unknown_key(key: str, schema: Schema) -> UsageError:
    if key in PROFILE:
        return UsageError(f"'{key}' belongs at the top of the file, above the first [table]")
    for table, inner in PROFILE.items():
        if not callable(inner) and key in inner:
            return UsageError(f"'{key}' belongs under [{table}]")
    return unknown_name("key", key, schema)


def _expected(what: str, setting: object) -> UsageError:
    shown = "a table" if isinstance(setting, dict) else str(setting).lower() if isinstance(setting, bool) else None
    return UsageError(f"expected {what}, not {shown or repr(setting)}")


def as_table(setting: object) -> dict[str, Any]:
    if not isinstance(setting, dict):
        raise _expected("a table", setting)
    return setting


def _text(setting: object) -> str:
    if not isinstance(setting, str) or not setting.strip():
        raise _expected("a name in quotes", setting)
    return setting.strip()


def _names(setting: object) -> tuple[str, ...]:
    if not isinstance(setting, list):
        raise _expected('a list of names such as ["a", "b"]', setting)
    return tuple(map(_text, setting))


def _flag(setting: object) -> bool:
    if not isinstance(setting, bool):
        raise _expected("true or false", setting)
    return setting


def _count(setting: object) -> int:
    if type(setting) is not int or setting < 1:
        raise _expected("a whole number of at least 1", setting)
    return setting


def _size(setting: object) -> int:
    if not isinstance(setting, str) and (type(setting) is not int or setting < 0):
        raise _expected('a number of bytes or a size such as "576KiB"', setting)
    return parse_size(str(setting))


def _alignment(setting: object) -> int:
    size = _size(setting)
    if size.bit_count() != 1:
        raise _expected("a power of two", setting)
    return size


def _or_off(reader: Reader) -> Reader:
    """`false` lifts a setting that was inherited."""
    return lambda setting: None if setting is False else reader(setting)


def _format(setting: object) -> int:
    if _count(setting) != FORMAT:
        raise UsageError(f"this version of opt reads format {FORMAT}, not {setting}")
    return FORMAT


def _policy(setting: object) -> str:
    policies = ("cpu", "vpu", "cldnn", "gna")
    policy = _text(setting).lower()
    if policy not in policies:
        raise unknown_name("policy", policy, policies)
    return policy


def _ops(setting: object, forms: Collection[str] = ()) -> tuple[str, ...]:
    from onnx import defs

    ops = _names(setting)
    for op in ops:
        if op != "..." and "::" not in op and op not in forms and not defs.has(op):
            known = [schema.name for schema in defs.get_all_schemas() if not schema.domain]
            raise unknown_name("op", op, [*known, *forms])
    return ops


def _ops_and_forms(setting: object) -> tuple[str, ...]:
    from optimizer.targets.forms import FORMS

    return _ops(setting, FORMS)


_limit = _or_off(_count)
_WINDOW: Schema = {
    **dict.fromkeys(("dimensions", "max_kernel", "max_stride", "max_dilation", "max_batch"), _limit),
    "equal_strides": _flag,
}
_POOL: Schema = {**_WINDOW, "myriad_exceptions": _flag}

PROFILE: Schema = {
    "format": _format,
    "name": _text,
    "extends": _text,
    "runtime": _or_off(_text),
    "opset": _limit,
    "avoid": _ops_and_forms,
    "lower": _ops_and_forms,
    "pipeline": _names,
    "passes": _names,
    "skip": _names,
    "options": as_table,
    "memory": {
        "policy": _policy,
        "alignment": _alignment,
        "element_bytes": _limit,
        "row_alignment": _alignment,
        "cmx_bytes": _size,
        "slices": _count,
    },
    "limits": {
        "allowed_ops": _or_off(_ops),
        "forbidden_ops": _ops_and_forms,
        "max_rank": _limit,
        "max_opset": _limit,
        "fixed_shapes": _flag,
        "myriad_exceptions": _flag,
        "max_batch": _limit,
        "max_batch_with_state": _limit,
        "max_elements": _limit,
        "Conv": {**_WINDOW, "filter_multiple": _limit, "max_filter_elements": _limit},
        "MaxPool": _POOL,
        "AveragePool": _POOL,
    },
}
