"""Typed options of passes, and the `NAME:KEY=VALUE` syntax that sets them."""

import dataclasses
import re
import typing
from collections.abc import Iterable, Mapping
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, NewType, TypeVar

from optimizer.errors import UsageError, concerning, unknown_name
from optimizer.units import parse_size

T = TypeVar("T")

Size = NewType("Size", int)
"""A number of bytes, which users may write with a unit."""

_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


class PassRequest(NamedTuple):
    name: str
    options: dict[str, object]


def option(default: T, help: str, minimum: int | None = None) -> T:
    """A field of an options dataclass: bool, int, float, str, Size, a Literal, or a tuple of those."""
    return dataclasses.field(default=default, metadata={"help": help, "minimum": minimum})


def parse_pass_requests(texts: Iterable[str]) -> list[PassRequest]:
    """Read `a,b:key=1:items=2,3`. After an option, a comma continues a list of numbers or starts another option."""
    requests: list[PassRequest] = []
    for text in texts:
        key, first = None, len(requests)
        for separator, piece in re.findall(r"(^|[,:])([^,:]*)", text):
            piece = piece.strip()
            if not piece:
                continue
            if key and separator == "," and piece[0].isdigit():
                requests[-1].options[key] = f"{requests[-1].options[key]},{piece}"
            elif "=" in piece and len(requests) > first:
                name, _, setting = piece.partition("=")
                key = name.strip()
                requests[-1].options[key] = setting.strip()
            elif separator == ":" or "=" in piece:
                raise UsageError(f"cannot read '{piece}' in '{text}'; write a pass as NAME or NAME:KEY=VALUE")
            else:
                key = None
                requests.append(PassRequest(normalized_name(piece), {}))
        if len(requests) == first:
            raise UsageError("a pass name is empty; `opt passes` lists them")
    return requests


def normalized_name(name: str) -> str:
    return name.strip().lower().replace("_", "-")


def build_options(owner: str, declared: type[Any] | None, settings: Mapping[str, object]) -> Any:
    """An instance of `declared`, from text or from values that TOML or Python already typed."""
    fields = {normalized_name(field.name): field for field in dataclasses.fields(declared)} if declared else {}
    hints = typing.get_type_hints(declared) if declared and settings else {}
    converted = {}
    for key, setting in settings.items():
        field = fields.get(normalized_name(key))
        if field is None:
            raise unknown_name(f"option of {owner}", key, fields)
        with concerning(f"option '{key}' of {owner}"):
            converted[field.name] = _convert(setting, hints[field.name], field.metadata.get("minimum"))
    return declared(**converted) if declared else None


def _convert(setting: object, kind: Any, minimum: int | None) -> object:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (UnionType, typing.Union):
        return _convert(setting, next(choice for choice in arguments if choice is not NoneType), minimum)
    text = str(setting).strip()
    if origin is tuple:
        items = setting if isinstance(setting, list | tuple) else re.findall(r"[^\s,/+;|()\[\]]+", text)
        if not items:
            raise UsageError("the list is empty")
        return tuple(_convert(item, arguments[0], minimum) for item in items)
    if origin is Literal:
        if text.lower() not in arguments:
            raise unknown_name("value", text, arguments)
        return text.lower()
    if kind is bool:
        if text.lower() not in _BOOLEANS:
            raise UsageError(f"'{text}' is neither true nor false")
        return _BOOLEANS[text.lower()]
    if kind is str:
        return text
    try:
        number = parse_size(text) if kind is Size else kind(text)
    except ValueError:
        raise UsageError(f"'{text}' is not a {'whole number' if kind is int else 'number'}") from None
    if minimum is not None and not number >= minimum:
        raise UsageError(f"it must be at least {minimum}, not {text}")
    return number
