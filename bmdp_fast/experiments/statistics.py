"""The statistics of paired comparisons over seeds."""

import numpy as np
import pandas as pd
from scipy import special, stats

from bmdp_fast._kernels.types import Floats


def t_interval(values: Floats, confidence: float = 0.95) -> tuple[float, float]:
    """Return the t interval for a mean."""
    margin = stats.t.ppf((1 + confidence) / 2, len(values) - 1) * stats.sem(values)
    return float(values.mean() - margin), float(values.mean() + margin)


def hedges_g(first: Floats, second: Floats) -> float:
    """Return the difference of means over the pooled deviation, corrected for small samples."""
    freedom = len(first) + len(second) - 2
    pooled = np.sqrt((len(first) * first.var() + len(second) * second.var()) / freedom)
    correction = special.poch((freedom - 1) / 2, 0.5) / np.sqrt(freedom / 2)
    return float(correction * (first.mean() - second.mean()) / pooled) if pooled else 0.0


def paired_comparisons(pairs: list[tuple[Floats, Floats]]) -> pd.DataFrame:
    """Return a row for each pair of samples, on the first less the second.

    The columns are the mean difference, its 95% interval (low, high), Hedges' g, the paired t
    test's p, and q, which is p adjusted over all the rows by Benjamini and Hochberg's rule.
    """
    rows = []
    for first, second in pairs:
        differences = first - second
        mean = float(differences.mean())
        if np.ptp(differences) <= 1e-12 * abs(mean):  # No spread, so the test is undefined.
            interval, p = (mean, mean), float(mean == 0)
        else:
            interval, p = t_interval(differences), stats.ttest_rel(first, second).pvalue
        rows.append((mean, *interval, hedges_g(first, second), p))
    table = pd.DataFrame(rows, columns=["difference", "low", "high", "g", "p"])
    return table.assign(q=stats.false_discovery_control(table["p"]))
