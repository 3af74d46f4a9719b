"""How results show in a notebook, and in IPython."""

from html import escape
from typing import Any

import pandas as pd

MAX_ROWS = 12  # A report and its table then fit on one screen.

Bundle = dict[str, str]


def bundle(report: str, table: pd.DataFrame | None = None) -> Bundle:
    """Return a report, and the ends of a table under it, as text and as HTML."""
    # Without these classes, Jupyter would read ids between dollar signs as mathematics.
    html = f'<div class="tex2jax_ignore mathjax_ignore"><pre>{escape(report)}</pre>'
    if table is not None:
        options = {"index": False, "max_rows": MAX_ROWS, "float_format": "{:.4g}".format}
        html += table.to_html(**options, border=0, show_dimensions="truncate")
        report += f"\n\n{table.to_string(**options)}"
    return {"text/plain": report, "text/html": f"{html}</div>"}


class ShowsItsFit:
    """An estimator that shows what it found once it is fitted, and its parameters until then."""

    def _findings(self) -> tuple[str, pd.DataFrame | None]:
        raise NotImplementedError

    def _repr_mimebundle_(self, **options: Any) -> Bundle:
        if not any(name.endswith("_") for name in vars(self)):
            return super()._repr_mimebundle_(**options)  # type: ignore[misc]
        report, table = self._findings()
        return bundle(f"{self!r}\n{report}", table)
