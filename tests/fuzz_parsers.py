"""Fuzzers for the wire-format scanner and the option parsers. The tests run a seeded slice of each.

python -m tests.fuzz_parsers {scanner,options} --seconds 600
"""

import argparse
import contextlib
import itertools
import random
import time

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from optimizer.edits.shape_syntax import parse_dims, parse_shapes
from optimizer.errors import ModelError, UsageError
from optimizer.io import wire
from optimizer.io.layout import to_model_proto
from optimizer.io.load import build_model, load
from optimizer.pipeline import build_pipeline, load_target
from optimizer.settings import Settings
from optimizer.testing import parse
from optimizer.units import parse_size


def _seed_model():
    model = parse("""g (float[N,1100] x, bool c) => (float[N,1100] y) {
        a = Add(x, w)  s = Shape(a)  r = Reshape(a, s)
        y = If(c) <then_branch = t () => (float[N,1100] p) { k = Constant<value_int = 1>() p = Mul(r, k) },
                   else_branch = e () => (float[N,1100] q) { q = Sub(a, f) }> }""")
    zeros = np.zeros(1100, "f")
    model.graph.initializer.extend([numpy_helper.from_array(zeros, "w"), helper.make_tensor("f", 1, [1100], zeros)])
    constant = model.graph.node[3].attribute[0].g.node[0]
    constant.attribute[0].CopyFrom(helper.make_attribute("value", numpy_helper.from_array(zeros)))
    return model.SerializeToString()


SEED = _seed_model()
# Legal encodings that no writer uses: groups, long varints, fixed fields, repeats of tensor fields.
ODD_FIELDS = [
    b"\xfb\x07\x08\x01\xfc\x07",
    b"\xf8\x07\x80\x80\x00",
    b"\x25\0\0\0\0",
    b"\x4a\x00",
    b"\x70\x00",
    b"\x2a\x00",
    b"\x3a\x00",
]


def _restructure(rng, message, depth=0):
    """Repeat, drop, shuffle, split or add fields, at some depth, and keep the lengths right."""
    try:
        fields = list(wire.fields(message, 0, len(message)))
    except DecodeError:
        return message
    parts = [message[start:end] for _, _, start, _, end in fields]
    if not parts:
        return message
    [index] = rng.choices(range(len(parts)), [len(part) ** 0.5 for part in parts])
    number, kind, _, payload, end = fields[index]
    if kind == wire.LENGTH_DELIMITED and depth < 7 and rng.random() < 0.75:
        inner = _restructure(rng, message[payload:end], depth + 1)
        parts[index] = wire.field_header(number, len(inner)) + inner
        return b"".join(parts)
    match rng.randrange(5):
        case 0:
            parts.insert(rng.randint(0, len(parts)), parts[index])
        case 1:
            del parts[index]
        case 2:
            rng.shuffle(parts)
        case 3 if kind == wire.LENGTH_DELIMITED:
            parts.insert(index + 1, wire.field_header(number, len(odd := rng.choice(ODD_FIELDS))) + odd)
        case _:
            parts.insert(rng.randint(0, len(parts)), rng.choice(ODD_FIELDS))
    return b"".join(parts)


def _damage(rng, data):
    position = rng.choice([match for match in rng.sample(range(len(data)), min(len(data), 200)) if data[match]] or [0])
    return rng.choice(
        [
            data[:position] + rng.randbytes(1) + data[position + 1 :],
            data[:position] + rng.randbytes(rng.randint(0, 2)) + data[position + rng.randint(0, 2) :],
        ]
    )


def scanner(rng):
    """What protobuf accepts comes back equal or is refused as an invalid model, never as unreadable."""
    data = SEED
    for _ in range(rng.randint(1, 3)):
        data = (_restructure if rng.random() < 0.7 else _damage)(rng, data)
    try:
        expected = onnx.ModelProto.FromString(data)
    except DecodeError:
        expected = None
    try:
        skeleton = load(data).skeleton
    except ModelError as error:
        assert expected is None or not isinstance(error.__cause__, DecodeError), error
        return "refused"
    assert expected is not None
    assert to_model_proto(skeleton).SerializeToString() == expected.SerializeToString()
    with contextlib.suppress(ModelError):
        build_model(skeleton)
    return "read"


TOKENS = [
    *"0123456789,,,::==xX*?-+._ /[]()'\"\n\0\u00d7\u0663\u00b2",
    *("split-conv-pool", "tile-rows", "limit", "tiles", "x:0", "batch", "KiB", "mb", "1e9", "nan", "9" * 5000),
]
CPU = load_target("cpu")
PARSERS = [
    parse_size,
    parse_dims,
    lambda text: parse_shapes(text, ["x"], "--input-shape"),
    lambda text: parse_shapes(text, ["x", "x:0"], "--input-shape"),
    lambda text: build_pipeline(CPU, [text]),
    lambda text: build_pipeline(CPU, [f"split-conv-pool:limit={text}"]),
    lambda text: build_pipeline(CPU, [f"split-conv-pool:tiles={text}"]),
    lambda text: Settings(state=text).state_pairs(),
]


def options(rng):
    """Any text is read, or refused with a UsageError."""
    try:
        rng.choice(PARSERS)("".join(rng.choices(TOKENS, k=rng.randint(0, 9))))
    except UsageError:
        return "refused"
    return "read"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fuzzer", choices=["scanner", "options"])
    parser.add_argument("--seconds", type=float, default=600)
    arguments = parser.parse_args()
    deadline, slowest = time.monotonic() + arguments.seconds, 0
    for seed in itertools.count():
        start = time.process_time()
        try:
            globals()[arguments.fuzzer](random.Random(seed))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        slowest = max(slowest, time.process_time() - start)
        if time.monotonic() > deadline:
            print(f"{seed + 1} inputs and no fault; the slowest took {slowest:.2f} s")
            break
