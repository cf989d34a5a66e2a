"""Each model, and its result at opset 23, taken down to opsets 13 and 11 with verification.

python -m benchmarks.opsets CORPUS [MODEL...]. Each cell is the number of nodes, or why there is no result.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.measure import corpus_models, print_table
from optimizer import OptError, optimize


def _nodes(model: Path, opset: int, **settings: object) -> object:
    try:
        return optimize(model, opset=opset, **settings).report["after"]["nodes"]
    except OptError as error:
        return f"exit {error.exit_code}: {error}"


def _row(model: Path) -> list[object]:
    with tempfile.TemporaryDirectory() as folder:
        raised = Path(folder, model.name)
        cells = [_nodes(model, 13), _nodes(model, 11), _nodes(model, 23, output=raised, verify=False)]
        return [model.stem, *cells, *(_nodes(raised, opset) if raised.exists() else "" for opset in (13, 11))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("models", nargs="*")
    options = parser.parse_args()
    header = ["Model", "To 13", "To 11", "To 23", "From there to 13", "From there to 11"]
    print_table(header, map(_row, corpus_models(options.corpus, options.models)))


if __name__ == "__main__":
    main()
