"""The manual's code runs, its links lead somewhere, and its reference is complete."""

import re
import runpy
from pathlib import Path
from types import ModuleType

import pytest

import bmdp_fast as bf

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
CODE = {
    page: re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)
    for page in PAGES
}


def name(path):
    return path.relative_to(ROOT).as_posix()


@pytest.mark.parametrize("page", [page for page in PAGES if CODE[page]], ids=name)
def test_code_runs_without_warnings(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "manual"}
    for block in CODE[page]:
        if "stable_baselines3" in block:
            pytest.importorskip("stable_baselines3")
        exec(compile(block, page.name, "exec"), namespace)


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=name)
def test_examples_run_and_report(script, tmp_path, monkeypatch, capsys):
    if "stable_baselines3" in script.read_text("utf-8"):
        pytest.importorskip("stable_baselines3")
    monkeypatch.chdir(tmp_path)
    options = ["--logs", "1"] if script.name == "demo.py" else []
    monkeypatch.setattr("sys.argv", [str(script), *options])
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("public", bf.__all__)
def test_every_public_name_is_documented(public):
    reference, value = (ROOT / "docs" / "api.md").read_text("utf-8"), getattr(bf, public)
    members = value.__all__ if isinstance(value, ModuleType) else []
    members = [each for each in members if not isinstance(getattr(value, each, value), ModuleType)]
    for word, item in [(public, value), *((member, getattr(value, member)) for member in members)]:
        assert re.search(rf"`(\w+\.)*{word}\b", reference), word
        assert isinstance(item, ModuleType) or ">>>" in item.__doc__, word
        assert item.__doc__, word
