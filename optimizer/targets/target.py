"""What a profile says about a device."""

from collections.abc import Mapping
from typing import Literal, NamedTuple


class Memory(NamedTuple):
    policy: Literal["cpu", "vpu", "cldnn", "gna"] = "cpu"
    """Which tensors may share memory, and which regions there are."""
    alignment: int = 64
    element_bytes: int | None = None
    """The device's size of a floating-point element; None for the model's own."""
    row_alignment: int = 1
    """The multiple of bytes at which the rows that hardware ops read and write must start."""
    cmx_bytes: int = 0
    """The size of the fast memory."""


class Target(NamedTuple):
    name: str
    pipeline: tuple[str, ...]
    """The portable passes, which run together until none has anything left to do."""
    passes: tuple[str, ...]
    """The device's own passes, which follow in this order."""
    options: Mapping[str, Mapping[str, object]]
    """Settings by pass name, which the command line overrides."""
    memory: Memory = Memory()
    state: tuple[tuple[str, str], ...] = ()
    """The pairs of graph output and graph input that are one persistent buffer, from `--state`."""
