"""Sphinx's settings. The README is the first page, and index.md holds the menu."""

import inspect
import re
import shutil
from pathlib import Path
from typing import Any

import bmdp_fast as bf

DOCS = Path(__file__).parent
INTEGRATIONS = ("gym", "sb3", "minari", "dask")
RESULTS = (
    "learning.offline.learned.LearnedPolicy",
    "learning.offline.explanation.Explanation",
    "learning.online.agent.OnlineResult",
    "planning.plans.Plan",
    "evaluation.estimates.ValueEstimate",
    "decoding.check.ModelCheck",
    "completion.audit.RewardAudit",
)

project, release = "bmdp_fast", bf.__version__
copyright = "2026, the bmdp_fast developers"
extensions = ["myst_parser", "sphinx.ext.autodoc", "numpydoc"]
html_theme, html_title = "furo", f"bmdp_fast {release}"
myst_enable_extensions, myst_heading_anchors = ["dollarmath"], 3
myst_fence_as_directive = ["math"]
default_role = "code"
autodoc_mock_imports = ["stable_baselines3", "torch"]
autodoc_member_order, autodoc_typehints = "bysource", "none"
numpydoc_show_class_members = False  # autodoc lists them, with their docstrings.
numpydoc_attributes_as_param_list = True


def write_reference(_: Any) -> None:
    """Write a page for each public name, which autodoc fills from the docstrings."""
    folder = DOCS / "reference"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    kinds = {name: _kind(getattr(bf, name)) for name in bf.__all__}
    kinds |= {f"integrations.{name}": "module" for name in INTEGRATIONS}
    for name, kind in (kinds | dict.fromkeys(RESULTS, "class")).items():
        title = name.rpartition(".")[2] if name in RESULTS else name
        options = "" if kind == "function" else "   :members:\n"
        options += "   :special-members: __call__\n" * (kind == "class")
        page = f"{title}\n{'=' * len(title)}\n\n.. auto{kind}:: bmdp_fast.{name}\n{options}"
        # Plan and plan would be one file where case does not count.
        (folder / f"{'result.' * (name in RESULTS)}{title}.rst").write_text(page, "utf-8")


def _kind(value: Any) -> str:
    return (
        "module" if inspect.ismodule(value) else "class" if inspect.isclass(value) else "function"
    )


def fill_in(_: Any, page: str, source: list[str]) -> None:
    """Put the README on the first page, and link the API's summary to the reference."""
    if page == "index":
        readme = (DOCS.parent / "README.md").read_text("utf-8")
        source[0] = (
            re.sub(r"\]\((?!http|#)", "](../", readme).replace("](../docs/", "](") + source[0]
        )
    elif page == "gallery":
        source[0] += "\n```{toctree}\n:hidden:\n:glob:\ngallery/*\n```\n"
    elif page == "api":
        names = "|".join(re.escape(path.stem) for path in DOCS.glob("reference/*.rst"))
        source[0] = re.sub(rf"`({names})(\([^`]*)?`", r"[\g<0>](reference/\1.rst)", source[0])
        source[0] += "\n```{toctree}\n:hidden:\n:glob:\nreference/*\n```\n"


def skip_foreign(_: Any, kind: str, name: str, member: Any, skip: bool, options: Any) -> bool:
    """Leave out the methods that scikit-learn adds for routing metadata."""
    return skip or re.fullmatch(r"set_\w+_request", name) is not None


def setup(app: Any) -> None:
    app.connect("builder-inited", write_reference)
    app.connect("source-read", fill_in)
    app.connect("autodoc-skip-member", skip_foreign)
