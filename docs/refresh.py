"""Run the manual's examples, and put what they print and draw on their pages.

A block of text right after a block of Python is that code's output. A picture in `images` is
renewed if the page that shows it saves a file of the same name. With no arguments, every page that
shows either is run.
"""

import contextlib
import io
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import matplotlib

DOCS = Path(__file__).resolve().parent
EXAMPLE = re.compile(r"^(```python\n((?:(?!```).)*)```\n)(\n```text\n.*?^```\n)?", re.M | re.S)


def refresh(page: Path) -> None:
    namespace: dict[str, Any] = {"__name__": "manual"}

    def run(example: re.Match[str]) -> str:
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(compile(example[2], page.name, "exec"), namespace)
        lines = "".join(f"{line.rstrip()}\n" for line in printed.getvalue().splitlines())
        return f"{example[1]}\n```text\n{lines}```\n" if example[3] else example[1]

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        text = EXAMPLE.sub(run, page.read_text("utf-8"))
        for picture in Path().glob("*.png"):
            if f"images/{picture.name})" in text:
                shutil.copy(picture, DOCS / "images")
    page.write_text(text, "utf-8")


if __name__ == "__main__":
    matplotlib.use("agg")
    pages = [Path(name).resolve() for name in sys.argv[1:]] or [
        page
        for page in (DOCS.parent / "README.md", *DOCS.glob("**/*.md"))
        if re.search(r"^```\n\n(```text|!\[)", page.read_text("utf-8"), re.M)
    ]
    for page in pages:
        refresh(page)
