"""Whether results load, agree and are no slower in other runtimes, beside those that `benchmarks.peers` left.

python -m benchmarks.runtimes CORPUS [MODEL...]. Each model runs in a process of its own, on one thread.
"""

import argparse
import filecmp
import json
import os
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median

from benchmarks.corpus.feeds import feeds
from benchmarks.measure import AGREES, corpus_models, largest_error, print_table
from benchmarks.peers import output_of
from optimizer import OptError, optimize
from optimizer.io.load import load
from optimizer.runtime import launch
from optimizer.runtime.child import Runtime
from optimizer.runtime.errors import RunError, brief
from optimizer.runtime.files import as_file
from optimizer.runtime.timing import ratios, take_turns

_TARGETS = tuple(launch.BACKENDS)
_OTHERS = {"mnn": "benchmarks.backends:Mnn", "ncnn": "benchmarks.backends:Ncnn"}
_OURS, _PEERS = ("opt", "target"), ("onnxsim", "onnxslim")
_BEST = "the better of the two"
_RANDOM_WEIGHTS = ("dcgan", "fsrcnn", "inception_dense", "tiny_yolov2", "unet", "vgg16_features")
_CHAOTIC = ("kokoro",)
"""One last digit moves their outputs by half the peak, so only the shape and the range can be compared.
That is done in onnxruntime alone. In MNN, one such file gives that range in one process and garbage in the next."""
_SLOWER = 1.05

Cells = dict[str, float | str]
"""By tool, the ratio of its result's latency to the input's, or why there is none."""


def _result(tool: str, model: Path, runtime: str) -> Path:
    """Ours are made afresh."""
    if tool not in _OURS:
        return output_of(tool, model)
    path = output_of(f"opt-{runtime}" if tool == "target" else tool, model)
    path.parent.mkdir(parents=True, exist_ok=True)
    optimize(model, output=path, target=runtime if tool == "target" else "cpu", verify=False)
    return path


def _outputs(runtime: Runtime, path: Path, inputs: dict) -> list:
    with as_file(load(path).skeleton, path) as file:
        runtime.open(file, threads=1)
    return runtime.run(inputs)


def _measure(name: str, paths: dict[str, Path], inputs: dict, expected: list, seconds: float) -> Cells:
    """An input that the runtime computes to 5% works. A result may be twice as far off as the input."""
    cells: Cells = {}
    with ExitStack() as processes:
        is_chaotic = paths["input"].stem in _CHAOTIC and name == launch.REFERENCE
        loaded, allowed = {}, 1.0 if is_chaotic else 0.05
        for tool, path in paths.items():
            runtime = processes.enter_context(Runtime(name))
            try:
                error = largest_error(expected, _outputs(runtime, path, inputs))
                if error <= allowed:
                    loaded[tool] = runtime
                else:
                    cells[tool] = f"differs: {error:.2g}"
            except (RunError, OptError) as failure:
                cells[tool] = f"fails: {brief(failure)}"
            if tool == "input":
                if cells:
                    return cells
                allowed = allowed if is_chaotic else max(AGREES, 2 * error)
        turns = take_turns([partial(runtime.time, inputs) for runtime in loaded.values()], seconds * len(loaded))
    return cells | {tool: median(ratios(own, turns[0])) for tool, own in zip(loaded, turns, strict=True)}


def _assess(name: str, paths: dict[str, Path], inputs: dict, expected: list, seconds: float) -> Cells:
    """Equal files are measured once.

    Two processes with one model differ by a few percent, so wherever any result looks over 3% slower than the input,
    all are measured three times, in new processes, and the median counts.
    """
    twins = {a: next(b for b in paths if filecmp.cmp(paths[a], paths[b], shallow=False)) for a in paths}
    measure = partial(_measure, name, {tool: paths[tool] for tool in twins.values()}, inputs, expected, seconds)
    cells = measure()
    if any(not isinstance(cell, str) and 1.03 < cell < 1.2 for cell in cells.values()):
        again = [cells, measure(), measure()]
        for tool in cells:
            with suppress(TypeError, KeyError):  # it did not work each time
                cells[tool] = median(1.0 * each[tool] for each in again)
    return {
        tool: cells[twin] for tool, twin in twins.items() if twin in cells and (cells["input"] == 1 or tool == "input")
    }


def _text(cell: float | str | None) -> str:
    return "" if cell is None else cell.partition(":")[0] if isinstance(cell, str) else f"{cell:.2f}"


def _best_peer(cells: Cells) -> Cells:
    timed = [cells[tool] for tool in _PEERS if not isinstance(cells.get(tool, ""), str)]
    return {_BEST: min(timed)} if timed else {}


def _summary(name: str, by_model: dict[str, Cells], tools: list[str]) -> list[list[object]]:
    """In the mean, a result that does not work counts as the input, which its user would keep."""
    working = {model: cells | _best_peer(cells) for model, cells in by_model.items() if cells["input"] == 1}
    rows = []
    for tool in (tool for tool in (*tools, _BEST) if any(tool in cells for cells in working.values())):
        timed = {model: cells[tool] for model, cells in working.items() if not isinstance(cells.get(tool, ""), str)}
        everything = {model: timed.get(model, 1.0) for model in working}
        trained = [ratio for model, ratio in everything.items() if not model.startswith(_RANDOM_WEIGHTS)]
        worst = max(everything, key=everything.__getitem__)
        means = (f"{geometric_mean(each):.3f}" if each else "" for each in (list(everything.values()), trained))
        slower = sum(ratio > _SLOWER for ratio in timed.values())
        rows.append(
            [name, tool, f"{len(timed)} of {len(working)}", slower, *means, f"{everything[worst]:.2f} ({worst})"]
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--runtimes", nargs="+", choices=[*_TARGETS, *_OTHERS], default=[*_TARGETS, *_OTHERS])
    parser.add_argument("--tools", nargs="+", choices=[*_OURS, *_PEERS], default=[*_OURS, *_PEERS])
    parser.add_argument("--seconds", type=float, default=0.5, help="the least time spent on each result")
    options = parser.parse_args()
    launch.BACKENDS.update(_OTHERS)
    os.environ |= {"PYTHONPATH": str(Path(__file__).parent.parent), "OMP_NUM_THREADS": "1"}
    if hasattr(os, "sched_setaffinity"):  # the children inherit it, so all meet the same core and cache
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    results: dict[str, dict[str, Cells]] = {name: {} for name in options.runtimes}

    def row(model: Path) -> list[str]:
        inputs = feeds(model.stem)
        with Runtime() as reference:
            expected = reference.evaluate(load(model).skeleton, inputs)
        shared = {tool: _result(tool, model, "") for tool in options.tools if tool != "target"}
        for name, by_model in results.items():
            own = {"target": _result("target", model, name)} if name in _TARGETS and "target" in options.tools else {}
            os.sync()  # the disk must not be busy while models are timed
            by_model[model.stem] = _assess(name, {"input": model} | shared | own, inputs, expected, options.seconds)
        (options.corpus / "results" / "runtimes.json").write_text(json.dumps(results, indent=1))
        found = [by_model[model.stem] for by_model in results.values()]
        return [
            model.stem,
            *(" ".join(_text(c[tool]) for tool in options.tools if tool in c) or "-" for c in found),
        ]

    print(f"Latency as a ratio to the input's, for {', '.join(options.tools)}. With -, the input does not work there.")
    print_table(["Model", *results], map(row, corpus_models(options.corpus, options.models)))
    header = ["Runtime", "Tool", "Work", "Slower", "Mean", "Mean, trained", "Worst"]
    print_table(
        header, (line for name, by_model in results.items() for line in _summary(name, by_model, options.tools))
    )


if __name__ == "__main__":
    main()
