"""Shapes and dimensions as users type them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from optimizer.errors import UsageError, unknown_name

GivenShape: TypeAlias = tuple[int | str | None, ...]
"""Each dimension is a size, a name, or None for dynamic."""

ShapeSettings: TypeAlias = Mapping[str, Sequence[int | str | None] | str] | Sequence[str] | str
DimSettings: TypeAlias = Mapping[str, int] | Sequence[str] | str

MAX_DIMENSION = 1 << 40


def parse_shapes(settings: ShapeSettings, input_names: Sequence[str], option: str) -> dict[str, GivenShape]:
    """Shapes by input name, from a mapping or from texts such as `x:1,3,224,224`, `x=[1, 3]` and `1x3x224x224`."""
    pairs: Iterable[tuple[str, Sequence[int | str | None] | str]]
    if isinstance(settings, Mapping):
        pairs = settings.items()
    else:
        pairs = [_split_name(text, input_names, option) for text in _texts(settings)]
    shapes: dict[str, GivenShape] = {}
    for name, given in pairs:
        if name not in input_names:
            raise UsageError(f"{option}: {unknown_name('input', name, input_names)}")
        shape = tuple(_dimension(item, given, option) for item in (_items(given) if isinstance(given, str) else given))
        if shapes.setdefault(name, shape) != shape:
            raise UsageError(f"{option} gives input '{name}' two different shapes")
    return shapes


def parse_dims(settings: DimSettings) -> dict[str, int]:
    """Sizes by dimension name, from a mapping or from texts such as `batch=1` and `batch=1,sequence=128`."""
    pairs: list[tuple[str, object]] = list(settings.items()) if isinstance(settings, Mapping) else []
    for text in () if isinstance(settings, Mapping) else _texts(settings):
        for piece in re.sub(r"([=:]\s*[0-9]+)\s*[,;\s]\s*(?=\S)", "\\1\n", text.strip()).splitlines() or [""]:
            if not (match := re.fullmatch(r"(.+)[=:](.*)", piece)):
                raise UsageError(f"--dim: cannot read '{text}'; write it like batch=8")
            pairs.append((match[1].strip(), match[2]))
    sizes: dict[str, int] = {}
    for name, given in pairs:
        size = _dimension(given, f"{name}={given}", "--dim")
        if not isinstance(size, int):
            raise UsageError(f"--dim: the size of '{name}' must be a whole number, not '{given}'")
        if sizes.setdefault(name, size) != size:
            raise UsageError(f"--dim gives '{name}' two different sizes")
    return sizes


def _texts(settings: Sequence[str] | str) -> Sequence[str]:
    return [settings] if isinstance(settings, str) else settings


def _split_name(text: str, input_names: Sequence[str], option: str) -> tuple[str, str]:
    if text.strip() in input_names:
        raise UsageError(f"{option}: '{text}' names an input but no shape; write it like {text}:1,3,224,224")
    if match := re.fullmatch(r"(?s)(.*)[:=](.*)", text):  # the last separator, since names such as `x:0` hold one
        name = match[1] if match[1] in input_names else match[1].strip().strip("'\"")
        if name not in input_names and any(name.startswith(f"{other}:") for other in input_names):
            raise UsageError(f"{option}: '{text}' seems to hold several shapes; repeat the option for each input")
        return name, match[2]
    if len(input_names) != 1:
        raise UsageError(
            f"{option}: say which input '{text}' is for, as in NAME:{text}; there are {', '.join(input_names)}"
        )
    return input_names[0], text


def _items(text: str) -> list[str]:
    text = text.strip().strip("[]()").strip().rstrip(",")
    if "," in text:
        return text.split(",")
    separator = r"\s*[xX*\N{MULTIPLICATION SIGN}]\s*(?=[-?\d])|(?<=[?\d])\s*[xX*\N{MULTIPLICATION SIGN}]\s*|\s+"
    return re.split(separator, text) if text else []


def _dimension(item: object, whole: object, option: str) -> int | str | None:
    text = str(item).strip().strip("'\"")
    if text in ("?", "-1", "None"):
        return None
    if re.fullmatch(r"[0-9]{1,18}", text) and int(text) <= MAX_DIMENSION:
        return int(text)
    if re.fullmatch(r"[^\W\d][\w.]*", text):
        return text
    raise UsageError(f"{option}: '{text}' in '{whole}' is not a size from 0 to 2^40, a name, or ? for dynamic")
