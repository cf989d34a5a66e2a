"""What a profile says about a device."""

from collections.abc import Mapping
from types import MappingProxyType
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


class WindowLimits(NamedTuple):
    """The Convs or pools that the device has hardware for. None means that there is no such limit."""

    dimensions: int | None = None
    max_kernel: int | None = None
    max_stride: int | None = None
    max_dilation: int | None = None
    equal_strides: bool = False
    max_batch: int | None = None
    filter_multiple: int | None = None
    """What a Conv's number of filters must be a multiple of."""
    max_filter_elements: int | None = None
    myriad_exceptions: bool = False
    """Whether the pools that the Myriad X gets wrong or runs slowly are ruled out."""


class Limits(NamedTuple):
    """What a model must keep to. None means that there is no such limit."""

    allowed_ops: tuple[str, ...] | None = None
    forbidden_ops: tuple[str, ...] = ()
    """Ops, and forms of ops."""
    max_rank: int | None = None
    max_opset: int | None = None
    """The device reads each node as this opset defines it, whichever opset the model names."""
    fixed_shapes: bool = False
    myriad_exceptions: bool = False
    """Whether the types, ranks and settings that the Myriad compiler refuses are ruled out."""
    max_batch: int | None = None
    max_batch_with_state: int | None = None
    max_elements: int | None = None
    """The size of the largest tensor that is not constant."""
    windows: Mapping[str, WindowLimits] = MappingProxyType({})
    """By op."""


class Target(NamedTuple):
    name: str
    runtime: str | None
    """The backend of the runtime that results are deployed on, and have to work in."""
    pipeline: tuple[str, ...]
    """The portable passes, which run together until none has anything left to do."""
    passes: tuple[str, ...]
    """The device's own passes, which follow in this order."""
    options: Mapping[str, Mapping[str, object]]
    """Settings by pass name, which the command line overrides."""
    memory: Memory = Memory()
    state: tuple[tuple[str, str], ...] = ()
    """The pairs of graph output and graph input that are one persistent buffer, from `--state`."""
    limits: Limits = Limits()
    opset: int | None = None
    """The one to convert to."""
    skip: tuple[str, ...] = ()
    """Passes and rules."""
    avoid: tuple[str, ...] = ()
    """Ops and forms that may stay, but that no rule brings in unasked."""
    lower: tuple[str, ...] = ()
    """Ops and forms that are better spelt out, although they break no limit."""

    @property
    def newest_opset(self) -> int | None:
        """The opset by which the result's nodes will be read, if the target says."""
        return min(filter(None, (self.opset, self.limits.max_opset)), default=None)

    @property
    def restricts_ops(self) -> bool:
        limits = self.limits
        on_nodes = limits.allowed_ops, limits.forbidden_ops, limits.max_rank, limits.max_opset, limits.myriad_exceptions
        return any((*on_nodes, self.lower))
