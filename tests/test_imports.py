import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROJECT = {"benchmarks", "cli", "examples", "optimizer", "passes", "tests"}


def imported_packages(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


@pytest.mark.parametrize("package", ["cli", "optimizer", "passes"])
def test_imports_run_one_way(package):
    imported = {name for file in (ROOT / package).rglob("*.py") for name in imported_packages(file)}
    assert imported & PROJECT == {package, "optimizer"}
