"""The docs' examples run as they are printed, in a folder that holds the example model."""

import os
import re
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from examples.conv_pool import build
from optimizer.targets.forms import FORMS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    onnx.save(build(), "conv_pool.onnx")


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "console")], ids=lambda page: page.name)
def test_commands(page):
    """Each `$` line succeeds, and prints the lines that follow it."""
    for settings in blocks(page, "toml"):
        if settings.startswith("[tool.opt]"):
            Path("pyproject.toml").write_text(settings)
    for session in "".join(blocks(page, "console")).split("$ ")[1:]:
        command, *expected = session.splitlines()
        done = subprocess.run(command, shell=True, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert set(expected) <= set(done.stdout.splitlines()), done.stdout


def test_each_form_is_listed():
    page = (ROOT / "docs/targets.md").read_text()
    assert re.findall(r"^\| `([a-z1-]+)` \| ", page.partition("### Forms")[2], re.MULTILINE) == list(FORMS)


def test_the_python_page():
    [example] = blocks(ROOT / "docs/python.md", "python")
    done = subprocess.run([sys.executable, "-c", example], capture_output=True, text=True)
    assert "cannot be met" in done.stdout, done.stderr


def test_the_page_on_passes():
    Path("test_page.py").write_text("".join(blocks(ROOT / "docs/writing-a-pass.md", "python")))
    done = subprocess.run([sys.executable, "-m", "pytest", "-q", "test_page.py"], capture_output=True, text=True)
    assert "2 passed" in done.stdout, done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", lambda match: match[0].replace("](", ""), page.read_text(), flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose):
        linked = page.parent / file if file else page
        assert linked.exists(), file
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE) if anchor else ()
        assert not anchor or anchor in {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}
