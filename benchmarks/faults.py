"""How many small faults in real rewrites do our verification and the peers' checks catch?

    python -m benchmarks.faults CORPUS_FOLDER

Needs onnxsim and onnxslim. Whether a fault can change an output is decided apart from the verifier: onnxruntime runs
the faulty and the sound result on the corpus's valid inputs.
"""

import argparse
import contextlib
import io
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest import mock

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from onnx import ModelProto

from benchmarks.corpus.feeds import feeds
from benchmarks.fault_kinds import KINDS
from optimizer import optimize
from optimizer.errors import InconclusiveError, LimitError, MismatchError
from optimizer.io.layout import to_model_proto
from optimizer.rewrite import Patch, driver
from optimizer.rewrite.apply import apply
from optimizer.verify import Verifier

# Each model with the settings of its job and its number of faults. Small ones, since each fault is a whole job.
JOBS: list[tuple[str, dict[str, Any], int]] = [
    ("basic_pitch", {}, 40),
    ("dcgan", {"target": "cldnn"}, 19),
    ("fasterwhisper_vad", {"target": "gna"}, 8),
    ("inception_dense", {"target": "vpu"}, 20),
    ("inception_dense", {"memory_budget": "2MiB"}, 32),
    ("magika", {}, 11),
    ("minilm_int8", {}, 10),
    ("ppocr4_det", {}, 24),
    ("ppocr4_rec", {}, 28),
    ("ppocr_cls", {}, 70),
    ("silero_vad", {}, 70),
]
NOTICEABLE = 1e-6
"""A change in an output beyond this share of its peak counts."""
SILENT = "all that keep shapes and raise no error"
COMPARABLE = "all on models where both peers' checks work"
ROWS = (*(kind.replace("_", " ") for kind in KINDS), "all", SILENT, COMPARABLE)
COLUMNS = ("injected", "can change an output", "opt catches", "opt attributes", "onnxsim", "onnxslim")


class Site(NamedTuple):
    kind: str
    rewrite: int
    choice: int


@contextlib.contextmanager
def intercepting(visit: Callable[[int, Patch], None]) -> Iterator[list[int]]:
    """Show each patch to `visit` before it is applied. Yields the numbers of the rewrites made so far."""
    applied: list[int] = []

    def visiting_apply(patch: Patch, *settings: Any) -> Any:
        visit(len(applied) + 1, patch)
        if (change := apply(patch, *settings)) is not None:
            applied.append(len(applied) + 1)
        return change

    with mock.patch.object(driver, "apply", visiting_apply):
        yield applied


def choose_sites(path: Path, settings: dict[str, Any], count: int, rng: Random) -> tuple[ModelProto, list[Site]]:
    """The sound result, and places for faults, taken from each kind in turn."""
    by_rewrite: dict[int, list[Site]] = {}

    def note(number: int, patch: Patch) -> None:
        by_rewrite[number] = [Site(name, number, i) for name, kind in KINDS.items() for i, _ in enumerate(kind(patch))]

    with intercepting(note) as applied:
        sound = optimize(path, verify=False, **settings).to_proto()
    sites = [site for number in applied for site in by_rewrite[number]]
    rng.shuffle(sites)
    seen: Counter[str] = Counter()
    turns = [(seen.update([site.kind]) or seen[site.kind], site) for site in sites]
    return sound, [site for _, site in sorted(turns)[:count]]


def run_faulty_job(path: Path, settings: dict[str, Any], site: Site) -> tuple[ModelProto | None, bool, bool]:
    """The faulty model unless the job stopped short of one, whether `opt` found a mismatch, and blamed the fault."""
    results = []

    def spoil(number: int, patch: Patch) -> None:
        faults = list(KINDS[site.kind](patch)) if number == site.rewrite else []
        if site.choice < len(faults):
            faults[site.choice](Random(str(site)))

    def check(verifier: Verifier, result: Any, *rest: Any, real: Any = Verifier.check) -> Any:
        results.append(to_model_proto(result))
        return real(verifier, result, *rest)

    with intercepting(spoil), mock.patch.object(Verifier, "check", check), TemporaryDirectory() as folder:
        try:
            optimize(path, failing_inputs=Path(folder, "inputs.npz"), **settings)
        except (MismatchError, InconclusiveError, LimitError) as error:
            culprit = (error.report or {})["verification"].get("culprit") or {}
            return next(iter(results), None), isinstance(error, MismatchError), culprit.get("rewrite") == site.rewrite
    return results[0], False, False


def outputs_on_valid_inputs(model: ModelProto, name: str) -> Iterator[Any]:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    for seed in range(3):
        yield from session.run(None, feeds(name, seed))


def effect(faulty: ModelProto, expected: list[Any], name: str) -> str | None:
    """How the fault shows on valid inputs: "loud" as an error or another shape, "silent" as other numbers."""
    try:
        for wanted, actual in zip(expected, outputs_on_valid_inputs(faulty, name), strict=True):
            if wanted.shape != actual.shape:
                return "loud"
            if not np.allclose(actual, wanted, rtol=0, atol=NOTICEABLE * np.abs(wanted).max()):
                return "silent"
    except Exception:
        return "loud"
    return None


def onnxsim_check(original: ModelProto, shapes: dict[str, list[int]]) -> Callable[[ModelProto], bool]:
    """What `onnxsim MODEL OUT 1` runs."""
    from onnxsim.model_checking import compare

    return lambda result: bool(compare(result, original, 1, shapes, verbose=False))


def onnxslim_check(original: ModelProto, shapes: dict[str, list[int]]) -> Callable[[ModelProto], bool]:
    """What `onnxslim --model-check` runs."""
    from onnxslim.utils import check_result, gen_onnxruntime_input_data, onnxruntime_inference

    given = [f"{name}:{','.join(map(str, shape))}" for name, shape in shapes.items() if shape]
    inputs = gen_onnxruntime_input_data(original, given)
    expected, _ = onnxruntime_inference(original, inputs)
    return lambda result: bool(check_result(expected, onnxruntime_inference(result, inputs)[0]))


def succeeds(action: Callable[..., Any], *arguments: Any) -> Any:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(Exception):
        return action(*arguments)


def peer_checks(path: Path, sound: ModelProto) -> dict[str, Callable[[ModelProto], bool]]:
    """Each peer's check as it comes or, if that rejects the sound result, with valid shapes given to it."""
    original = ModelProto.FromString(path.read_bytes())
    valid = {name: list(array.shape) for name, array in feeds(path).items()}
    checks = {}
    for peer, make in (("onnxsim", onnxsim_check), ("onnxslim", onnxslim_check)):
        candidates = (succeeds(make, original, shapes) for shapes in ({}, valid))
        if check := next((each for each in candidates if each and succeeds(each, sound)), None):
            checks[peer] = check
        else:
            print(f"{path.stem}: {peer}'s check rejects the sound result, so it catches nothing there")
    return checks


def measure(path: Path, settings: dict[str, Any], count: int, table: dict[str, Counter[str]]) -> None:
    sound, sites = choose_sites(path, settings, count, Random(path.stem))
    expected = list(outputs_on_valid_inputs(sound, path.stem))
    checks = peer_checks(path, sound)
    for site in sites:
        faulty, caught, attributed = run_faulty_job(path, settings, site)
        if faulty is None:
            table["stopped before there is a model"].update(["injected", *["opt catches"] * caught])
            continue
        shows = effect(faulty, expected, path.stem)
        hits = {"injected": True, "can change an output": bool(shows)}
        if shows:
            hits |= {"opt catches": caught, "opt attributes": attributed}
            hits |= {peer: not succeeds(check, faulty) for peer, check in checks.items()}
            if not attributed:
                print(f"{path.stem}: {'misattributed' if caught else 'missed'} {site}")
        rows = [site.kind.replace("_", " "), "all"]
        rows += [SILENT] if shows == "silent" else []
        rows += [COMPARABLE] if len(checks) == 2 else []
        for row in rows:
            table[row].update(column for column, hit in hits.items() if hit)
        if not shows:
            table["no effect on the valid inputs"].update(["injected", *["opt catches"] * caught])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("models", nargs="*", help="only these models")
    arguments = parser.parse_args()
    onnxruntime.set_default_logger_severity(4)
    np.random.seed(0)  # the peers draw their inputs from this
    table: dict[str, Counter[str]] = defaultdict(Counter, {row: Counter() for row in ROWS})
    for name, settings, count in JOBS:
        if name in arguments.models or not arguments.models:
            measure(arguments.corpus / f"{name}.onnx", settings, count, table)
    print(f"| Fault | {' | '.join(COLUMNS)} |\n|---|{'--:|' * len(COLUMNS)}")
    for row, counts in table.items():
        total = counts["can change an output"]
        rates = [f"{counts[c]} ({counts[c] / total:.1%})" if total else str(counts[c]) for c in COLUMNS[2:]]
        print(f"| {row} | {counts['injected']} | {total} | {' | '.join(rates)} |")


if __name__ == "__main__":
    main()
