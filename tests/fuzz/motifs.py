"""The library of patterns that graphs grow from, and the pytest plugin that collects it from the rules' own tests.

After adding a rule, refresh the library with `pytest -p tests.fuzz.motifs tests/passes/simplify`.
"""

import json
from collections import defaultdict
from functools import cache
from pathlib import Path
from random import Random

import numpy as np
import onnx
from onnx import numpy_helper

from optimizer import testing
from optimizer.io.load import load_model
from optimizer.ops.traits import RANDOM
from optimizer.pipeline import build_pipeline, load_target

LIBRARY = Path(__file__).with_name("motifs.jsonl")
_PER_RULE = 8
_MAX_TEXT = 6000
_seen = defaultdict(dict)


def default_rules():
    return [rule.name for step in build_pipeline(load_target("cpu"), None).steps for rule in step.definition.rules]


@cache
def motifs_by_rule():
    library = defaultdict(list)
    for line in LIBRARY.read_text().splitlines():
        entry = json.loads(line)
        library[entry["rule"]].append(entry)
    return dict(library)


def build(entry):
    return testing.parse(entry["text"], **{name: tuple(shape) for name, shape in entry["weights"].items()})


def _entry(model):
    """The model as text. Of weights that look random, only the shape is kept."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    weights = {}
    for tensor in list(model.graph.initializer):
        if tensor.data_type == onnx.TensorProto.FLOAT:
            array = numpy_helper.to_array(tensor)
            if len(np.unique(array)) > 8 and array.min() < 0:
                weights[tensor.name] = array.shape
                model.graph.initializer.remove(tensor)
    return {"text": " ".join(onnx.printer.to_text(model).split()), "weights": weights}


def pytest_configure():
    original = testing.rewrite

    def recording(model, *arguments, **settings):
        outcome = original(model, *arguments, **settings)
        if isinstance(model, onnx.ModelProto) and model.ByteSize() < 20_000:
            for rule in outcome.fired:
                _seen[rule][model.SerializeToString()] = len(set(outcome.fired))
        return outcome

    testing.rewrite = recording


def pytest_unconfigure():
    from tests.fuzz.generator import runnable_case

    library = {**motifs_by_rule()} if LIBRARY.exists() else {}
    for rule, models in list(_seen.items()):
        shuffled = Random(0).sample(sorted(models), len(models))
        library[rule] = entries = []
        for serialized in sorted(shuffled, key=models.get):  # those that are about this rule alone come first
            entry = {"rule": rule} | _entry(onnx.ModelProto.FromString(serialized))
            if len(entry["text"]) > _MAX_TEXT or any(op in entry["text"] for op in RANDOM) or entry in entries:
                continue
            try:
                model = build(entry)
            except onnx.parser.ParseError:
                continue
            runs = any(runnable_case(model, Random(seed)) for seed in range(5))
            if runs and rule in testing.rewrite(model, None, opset=load_model(model).opset).fired:
                entries.append(entry)
            if len(entries) == _PER_RULE:
                break
    LIBRARY.write_text("".join(json.dumps(entry) + "\n" for rule in default_rules() for entry in library.get(rule, ())))
