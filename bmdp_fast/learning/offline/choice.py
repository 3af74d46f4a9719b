"""The one rule by which a policy is chosen, for logs of ids and of features alike.

Every candidate is learned again without each fold, and the judge values it on that fold. The lower
ends of its intervals hold for all the candidates at once, so choosing cannot flatter the chosen.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from bmdp_fast._support.threads import thread_map
from bmdp_fast.evaluation.decisions import Policy
from bmdp_fast.evaluation.judge import Judge
from bmdp_fast.planning.plans import Assessment


class Candidate(NamedTuple):
    """A policy from the whole log, and one from the same method without each fold.

    `risk` is what it stands to lose by leaving the behaviour, if none of that could be checked. A
    `bold` one waives caution that was asked for, so it must beat the floor at its lower end too.
    """

    name: str
    final: Policy
    folds: Sequence[Policy]
    risk: float = 0.0
    bold: bool = False


class Choice(NamedTuple):
    """The winner's name and assessment, and a row of figures for each candidate."""

    name: str
    assessment: Assessment
    table: pd.DataFrame


def choose(judge: Judge, candidates: Sequence[Candidate], n_jobs: int | None) -> Choice:
    """Return the candidate whose gain is best borne out. The floor comes first, and wins ties."""

    def assess(each: Candidate) -> Assessment:
        return judge.assess(each.folds, final=each.final, n_compared=len(candidates))

    judge.prepare()
    found = thread_map(assess, candidates, n_jobs)
    low, high = found[0].gain_interval
    scores = [
        -np.inf if c.bold and a.gain_interval[0] < low else _borne_out(a, c.risk)
        for a, c in zip(found, candidates, strict=True)
    ]
    scores[0] = max(scores[0], min(high, 0))  # The floor copies the log, until shown to be worse.
    best = int(np.argmax(scores))
    table = pd.DataFrame(
        [
            (c.name, a.gain, *a.gain_interval, a.reach)
            for c, a in zip(candidates, found, strict=True)
        ],
        columns=["method", "gain", "low", "high", "reach"],
    )
    return Choice(candidates[best].name, found[best], table.astype({"reach": float}))


def _borne_out(found: Assessment, risk: float) -> float:
    """Average the judge's estimate, its lower end, and its model's estimate, which is steadier.

    Ranking by the lower end alone would seldom leave the floor, and by the estimate alone would
    follow its luck. What importance sampling cannot follow is charged its share of the risk.
    """
    gains = found.gain, found.gain_interval[0], found.model_based - found.logged_value
    return float(np.nan_to_num(sum(gains) / 3 - (1 - found.reach) * risk, nan=-np.inf))
