"""Nodes, size, correctness, latency and start-up time of the outputs that `benchmarks.peers` left.

python -m benchmarks.quality CORPUS [MODEL...]. Results are checked with onnxruntime alone, not with opt's verifier.
"""

import argparse
import os
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any, NamedTuple

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime

from benchmarks.corpus.feeds import feeds
from benchmarks.measure import corpus_models, count_nodes, print_table
from benchmarks.peers import RIVALS, output_of
from optimizer import optimize
from optimizer.graph.proto.read import model_from_proto
from optimizer.io.load import load

_TOOLS = ("opt", *RIVALS, "onnxoptimizer")
_TRANSFORMERS = ("distilbert", "distilgpt2", "minilm", "smollm2", "whisper")
_AGREES = 1e-3
"""The largest error, as a share of an output's peak, that counts as agreement."""


class Quality(NamedTuple):
    nodes: int
    growth: float
    error: float
    latency: float
    startup: float


def _session(path: Path, optimized: bool) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = 1 if optimized else 0  # one thread gives far steadier times
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
    return onnxruntime.InferenceSession(str(path), options)


def _error(expected: list[Any], actual: list[Any]) -> float:
    if [each.shape for each in expected] != [each.shape for each in actual]:
        return float("inf")
    pairs = ((a.astype(float), b.astype(float)) for a, b in zip(expected, actual, strict=True))
    return max(float(np.abs(a - b).max(initial=0) / (np.abs(a).max(initial=0) or 1)) for a, b in pairs)


def _latencies(sessions: dict[str, Any], inputs: dict[str, Any], seconds: float) -> dict[str, float]:
    """The median ratio to the input's time in the same round, which cancels the machine's drift."""
    times: dict[str, list[float]] = {name: [] for name in sessions}
    deadline = time.perf_counter() + seconds
    while len(times["input"]) < 6 or time.perf_counter() < deadline:
        for name in list(sessions)[:: 1 if len(times["input"]) % 2 else -1]:
            start = time.perf_counter()
            sessions[name].run(None, inputs)
            times[name].append(time.perf_counter() - start)
    return {
        name: median(a / b for a, b in zip(runs[1:], times["input"][1:], strict=True)) for name, runs in times.items()
    }


def _assess(model: Path, tools: Sequence[str], seconds: float) -> dict[str, Quality]:
    inputs = feeds(model.stem)
    expected = _session(model, optimized=False).run(None, inputs)
    paths = {"input": model} | {tool: output_of(tool, model) for tool in tools if output_of(tool, model).exists()}
    errors, sessions, startups = {}, {}, {}
    for name, path in paths.items():
        try:
            errors[name] = 0.0 if path is model else _error(expected, _session(path, False).run(None, inputs))
            startups[name] = float("inf")
            for _ in range(2):  # the first pays for memory that the process has never touched
                sessions.pop(name, None)
                start = time.perf_counter()
                sessions[name] = _session(path, optimized=True)
                startups[name] = min(startups[name], time.perf_counter() - start)
        except Exception:  # an output that does not load or run has no figures
            continue
    return {
        name: Quality(
            count_nodes(model_from_proto(*load(paths[name]).skeleton)),
            paths[name].stat().st_size / model.stat().st_size - 1,
            errors[name],
            latency,
            startups[name] / startups["input"],
        )
        for name, latency in _latencies(sessions, inputs, seconds).items()
    }


def _nodes_cell(quality: Quality | None) -> str:
    if quality is None:
        return "fails"
    notes = [f"grew {quality.growth:.0%}"] * (quality.growth > 0.01) + ["differs"] * (not quality.error <= _AGREES)
    return f"{quality.nodes}" + f" ({', '.join(notes)})" * bool(notes)


def _best_sound_peer(found: dict[str, Quality]) -> int | None:
    peers = [quality for name, quality in found.items() if name in _TOOLS[1:]]
    return min((each.nodes for each in peers if each.error <= _AGREES and each.growth < 0.1), default=None)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--tools", nargs="+", choices=_TOOLS, default=_TOOLS)
    parser.add_argument("--seconds", type=float, default=3, help="time spent on each model's latencies")
    options = parser.parse_args(arguments)
    tools, results = options.tools, {}

    at_opset_23: dict[str, int] = {}

    def row(model: Path) -> list[object]:
        found = results[model.stem] = _assess(model, tools, options.seconds)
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
    print("\nLatency / session start-up, as ratios to the input's, with all of onnxruntime's optimizations on.")
    print_table(
        ["Model", *tools],
        (
            [
                name,
                *(f"{found[tool].latency:.2f} / {found[tool].startup:.2f}" if tool in found else "-" for tool in tools),
            ]
            for name, found in results.items()
        ),
    )


if __name__ == "__main__":
    main()
