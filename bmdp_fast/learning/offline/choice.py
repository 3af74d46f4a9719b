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

# The lower end's weight in a score. At zero, noise leads away from the floor in most logs where
# actions do nothing. From a third on, clear gains are passed over because an interval is wide.
WARINESS = 1 / 4
# The say of the judge's estimate beside its model's. A table of ids misses no context, but a model
# of features can be blind to the direction that matters, which only the estimate's weights show.
SAY_ON_FEATURES = 1 / 3


class Candidate(NamedTuple):
    """A policy from the whole log, and one from the same method without each fold.

    `risk` is what it stands to lose by leaving the behaviour, if none of that could be checked.
    """

    name: str
    final: Policy
    folds: Sequence[Policy]
    risk: float = 0.0


class Choice(NamedTuple):
    """The winner's name and assessment, and a row of figures for each candidate."""

    name: str
    assessment: Assessment
    table: pd.DataFrame


def choose(
    judge: Judge, candidates: Sequence[Candidate], n_jobs: int | None, *, on_ids: bool
) -> Choice:
    """Return the candidate whose gain is best borne out. The floor comes first, and wins ties."""

    def assess(each: Candidate) -> Assessment:
        return judge.assess(each.folds, final=each.final, n_compared=len(candidates))

    judge.prepare()
    found = thread_map(assess, candidates, n_jobs)
    say = 0 if on_ids else SAY_ON_FEATURES
    scores = [_borne_out(a, c.risk, say) for a, c in zip(found, candidates, strict=True)]
    # Plans on ids pay no `risk`, so their floor counts as the log until it is shown to be worse.
    if on_ids and found[0].gain_interval[1] >= 0:
        scores[0] = max(scores[0], 0)
    best = int(np.argmax(scores))
    table = pd.DataFrame(
        [
            (c.name, a.gain, *a.gain_interval, a.reach)
            for c, a in zip(candidates, found, strict=True)
        ],
        columns=["method", "gain", "low", "high", "reach"],
    )
    return Choice(candidates[best].name, found[best], table.astype({"reach": float}))


def _borne_out(found: Assessment, risk: float, say: float) -> float:
    """Take the gain in the judge's model, within its interval and some way towards the lower end.

    The model is steadier than the judge's own estimate, whose luck would decide among candidates
    that are close. Unless the interval shows a gain, what importance sampling cannot follow is
    charged its share of the risk.
    """
    low, high = found.gain_interval
    modelled = min(max(found.model_based - found.logged_value, low), high)
    charge = 0 if low > 0 else (1 - found.reach) * risk
    score = (1 - WARINESS) * (modelled + say * (found.gain - modelled)) + WARINESS * low - charge
    return float(np.nan_to_num(score, nan=-np.inf))
