"""Finding and replacing tensors in a serialized model, without parsing or copying the rest."""

from collections.abc import Callable, Iterator
from mmap import mmap
from typing import TypeAlias

from google.protobuf.message import DecodeError

from optimizer.graph.blobs import Blob

Buffer: TypeAlias = bytes | mmap
Piece: TypeAlias = bytes | Blob

VARINT, FIXED64, LENGTH_DELIMITED, START_GROUP, END_GROUP, FIXED32 = range(6)
MAX_DEPTH = 100
"""Protobuf's own limit on nested messages."""

# The fields through which each message can reach a tensor.
_ROUTES = {
    "model": {7: "graph", 20: "training", 25: "function"},
    "training": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
}
_SINGLE_TENSORS = {"attribute": (5, 22), "sparse": (1, 2)}


class TruncatedError(DecodeError):
    """A field runs past the end of its message."""


class TooDeepError(DecodeError):
    """Messages are nested beyond `MAX_DEPTH`."""


def fields(buffer: Buffer, position: int, end: int) -> Iterator[tuple[int, int, int, int, int]]:
    """Yield each field's number, wire type, start, start of payload, and end. Unknown groups are passed over."""
    open_groups = 0
    while position < end:
        start = position
        key, payload = _read_varint(buffer, position, end)
        kind = key & 7
        if kind == LENGTH_DELIMITED:
            length, payload = _read_varint(buffer, payload, end)
            position = payload + length
        elif kind == VARINT:
            position = _read_varint(buffer, payload, end)[1]
        elif kind in (FIXED32, FIXED64):
            position = payload + (4 if kind == FIXED32 else 8)
        elif kind == START_GROUP or (kind == END_GROUP and open_groups):
            position = payload
            open_groups += 1 if kind == START_GROUP else -1
        else:
            raise DecodeError("invalid wire type")
        if key < 8 and not open_groups:
            raise DecodeError("invalid field number")
        if position > end:
            raise TruncatedError
        if not open_groups and kind != END_GROUP:
            yield key >> 3, kind, start, payload, position


def _read_varint(buffer: Buffer, position: int, end: int) -> tuple[int, int]:
    if position < end and (first := buffer[position]) < 0x80:
        return first, position + 1
    value = 0
    for shift in range(0, 70, 7):
        if position >= end:
            raise TruncatedError
        byte = buffer[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
    raise DecodeError("varint too long")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def field_header(number: int, length: int) -> bytes:
    return _varint(number << 3 | LENGTH_DELIMITED) + _varint(length)


def total_length(pieces: list[Piece]) -> int:
    return sum(piece.length if isinstance(piece, Blob) else len(piece) for piece in pieces)


def replace_tensors(
    buffer: Buffer,
    worth_visiting: Callable[[int, int], bool],
    replacement: Callable[[int, int], list[Piece] | None],
    but_merged: bool = True,
) -> list[Piece] | None:
    """The model in `buffer`, with each TensorProto swapped for its `replacement` unless that is None. None if all are.

    Both callbacks take the start and end of a message. Only messages that are `worth_visiting` are entered.
    Without `but_merged`, `replacement` also sees the tensors that protobuf would merge, and has to leave them.
    """

    def rewrite(message: str, start: int, end: int, depth: int) -> list[Piece] | None:
        if message == "tensor":
            return replacement(start, end)
        if depth > MAX_DEPTH:
            raise TooDeepError
        routes = _ROUTES[message]
        if but_merged and message in _SINGLE_TENSORS:
            # Protobuf merges repeats of such a field into one tensor, so none of them can be replaced on its own.
            numbers = [field[0] for field in fields(buffer, start, end)]
            routes = {
                n: inner for n, inner in routes.items() if n not in _SINGLE_TENSORS[message] or numbers.count(n) < 2
            }
        pieces: list[Piece] = []
        copied = start
        for number, kind, field_start, payload, field_end in fields(buffer, start, end):
            if kind == LENGTH_DELIMITED and number in routes and worth_visiting(payload, field_end):
                inner = rewrite(routes[number], payload, field_end, depth + 1)
                if inner is not None:
                    pieces += [buffer[copied:field_start] + field_header(number, total_length(inner)), *inner]
                    copied = field_end
        return [*pieces, buffer[copied:end]] if pieces else None

    return rewrite("model", 0, len(buffer), 0)
