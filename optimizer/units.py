"""Byte counts as people write them."""

import re

from optimizer.errors import UsageError

_PREFIXES = " kmgt"


def parse_size(text: str) -> int:
    """Read `576KiB`, `64 MB`, `1.5gib` or plain bytes."""
    match = re.fullmatch(r"(\d+(?:_\d+)*\.?\d*|\.\d+)\s*(?:([kmgt])(i?)(b?)|b|bytes?)?", text.strip().lower())
    if not match or len(match[1]) > 30:
        raise UsageError(f"'{text}' is not a size; write it like 576KiB, 64MB, 1.5GiB or 4096")
    number, prefix, binary, unit = match.groups()
    if prefix and not binary and not unit:
        stem = number + prefix.upper()
        raise UsageError(f"'{text}' is ambiguous; write {stem}B (powers of 1000) or {stem}iB (powers of 1024)")
    whole, _, fraction = number.partition(".")
    if not prefix and fraction.strip("0"):
        raise UsageError(f"'{text}' is not a whole number of bytes; add a unit such as MB or MiB")
    scale: int = (1024 if binary else 1000) ** _PREFIXES.index(prefix or " ")
    return int(int(whole + fraction) * scale // 10 ** len(fraction))


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def format_size(size: int) -> str:
    if abs(size) < 1024:
        return f"{size} B"
    power = min((abs(size).bit_length() - 1) // 10, len(_PREFIXES) - 1)
    return f"{size / 1024**power:.1f} {_PREFIXES[power].upper()}iB"
