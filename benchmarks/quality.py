"""Nodes, size and correctness of the outputs that `benchmarks.peers` left.

python -m benchmarks.quality CORPUS [MODEL...]. Results are checked with onnxruntime alone, not with opt's verifier.
"""

import argparse
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

from benchmarks.corpus.feeds import feeds
from benchmarks.measure import AGREES, corpus_models, count_nodes, largest_error, print_table
from benchmarks.peers import RIVALS, output_of
from optimizer import optimize
from optimizer.graph.proto.read import model_from_proto
from optimizer.io.load import load

_TOOLS = ("opt", *RIVALS, "onnxoptimizer")
_TRANSFORMERS = ("distilbert", "distilgpt2", "minilm", "smollm2", "whisper")


class Quality(NamedTuple):
    nodes: int
    growth: float
    error: float


def _outputs(path: Path, inputs: dict[str, Any]) -> list[Any]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    return onnxruntime.InferenceSession(str(path), options).run(None, inputs)


def _assess(model: Path, tools: Sequence[str]) -> dict[str, Quality]:
    inputs, found = feeds(model.stem), {}
    expected = _outputs(model, inputs)
    for name, path in ({"input": model} | {tool: output_of(tool, model) for tool in tools}).items():
        with suppress(Exception):  # an output that is missing, or does not load or run, has no figures
            error = 0.0 if path is model else largest_error(expected, _outputs(path, inputs))
            nodes = count_nodes(model_from_proto(*load(path).skeleton))
            found[name] = Quality(nodes, path.stat().st_size / model.stat().st_size - 1, error)
    return found


def _nodes_cell(quality: Quality | None) -> str:
    if quality is None:
        return "fails"
    notes = [f"grew {quality.growth:.0%}"] * (quality.growth > 0.01) + ["differs"] * (not quality.error <= AGREES)
    return f"{quality.nodes}" + f" ({', '.join(notes)})" * bool(notes)


def _best_sound_peer(found: dict[str, Quality]) -> int | None:
    peers = [quality for name, quality in found.items() if name in _TOOLS[1:]]
    return min((each.nodes for each in peers if each.error <= AGREES and each.growth < 0.1), default=None)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--tools", nargs="+", choices=_TOOLS, default=_TOOLS)
    options = parser.parse_args(arguments)
    tools, results = options.tools, {}

    at_opset_23: dict[str, int] = {}

    def row(model: Path) -> list[object]:
        found = results[model.stem] = _assess(model, tools)
        if model.stem.startswith(_TRANSFORMERS):
            at_opset_23[model.stem] = optimize(model, opset=23).report["after"]["nodes"]
        cells = [_nodes_cell(found.get(name)) for name in ("input", *tools)]
        return [
            model.stem,
            *cells,
            at_opset_23.get(model.stem, ""),
            f"{found['opt'].growth:+.1%}" if "opt" in found else "-",
        ]

    print("Nodes, with subgraphs and without Constant.")
    header = ["Model", "Input", *tools, "opt, opset 23", "opt's size"]
    print_table(header, map(row, corpus_models(options.corpus, options.models)))
    own_opset = {name: found["opt"].nodes for name, found in results.items() if "opt" in found}
    for label, counts in (("own opset", own_opset), ("opset 23", at_opset_23)):
        if ratios := [nodes / best for name, nodes in counts.items() if (best := _best_sound_peer(results[name]))]:
            print(f"\nOver the best peer, {label}: geometric mean {geometric_mean(ratios):.3f}, most {max(ratios):.3f}")


if __name__ == "__main__":
    main()
