"""Three doubly robust estimates of a value, and one interval that covers their disagreement.

Each is a model's value plus a weighted sum of held-out temporal differences, r + V(y) - Q(x, a),
so each is right if either the model's values or its own weights are.

- The *marginal* weights are the model's: how much more often the policy takes each decision than
  the log does. They are steady, but trust that the context is all that matters.
- The *per-decision* weights are products of importance ratios from the start of the episode. They
  need no model, and reach only the steps at which enough episodes still follow the policy.
- The *recent* weights are products of the last few ratios. They reach every logged step, and trust
  only that earlier actions are forgotten.

Two *checks* test what all three may take for granted: that an action has no effect long afterwards
which the contexts fail to show, and that the contexts were known before the action was drawn.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from bmdp_fast._kernels.types import Array, Bools, Floats, Ints
from bmdp_fast.evaluation.decisions import Decisions, running_sums
from bmdp_fast.evaluation.overlap import ENOUGH_EPISODES, importance_weights
from bmdp_fast.evaluation.valuation import SIGNIFICANT, UNSEEN_OUTCOMES, Valuation
from bmdp_fast.planning.rewards import ReturnRange

TAIL = 0.025  # The chance of missing on each side.
MIN_EPISODES = 3  # Fewer have no spread to speak of.
REFUTED = 3.0  # Standard errors beyond which a check fails. Checks are too noisy to count sooner.
FINDINGS = (
    "Actions have later effects that the model misses, so the interval is wider. Try adding what "
    "carries those effects, such as a count of earlier actions.",
    "The logged probabilities do not fit the contexts, so the interval is wider. Check them, and "
    "leave out any column that was filled in after the action.",
)


class Estimates(NamedTuple):
    """Estimates of one quantity, the marginal one first.

    Attributes
    ----------
    values : the estimates.
    terms : [estimate, held-out decision], what each decision adds to each one's error.
    checks : [check, held-out decision], terms whose sum is the bias that each check finds.
    surprises, charges : how far each end reaches for outcomes not seen, and for lack of data.
    """

    values: Floats
    terms: Floats
    checks: Floats
    surprises: Floats
    charges: Floats

    def less(self, other: "Estimates") -> "Estimates":
        """Return the estimates of the difference, paired decision by decision."""
        return Estimates(
            self.values - other.values,
            self.terms - other.terms,
            self.checks - other.checks,
            np.hypot(self.surprises, other.surprises[::-1]),
            self.charges - other.charges[::-1],
        )


def estimate(
    decisions: Decisions, found: Valuation, ratios: Floats, extremes: ReturnRange
) -> tuple[Estimates, float]:
    """Return the estimates, and the share of the policy's decisions that whole products reach."""
    whole = importance_weights(decisions, ratios)
    n_reached = whole.n_reached
    early = whole.weights * (decisions.runs < n_reached)
    # Half as many ratios leave about the square root of the episodes' number, times ten.
    recent = importance_weights(decisions, ratios, max(n_reached // 2, 1)).weights
    gaps, terms, shares = found.rewards + found.later - found.expected, [found.corrections], []
    for weights in (early, recent * _many(decisions)):
        shares.append(min(weights.sum() / (found.decisions or 1), 1))
        terms.append(weights * gaps + (1 - shares[-1]) * found.corrections)
    unreached = _straying(decisions, found, extremes) + _remainder(decisions, found)
    charges = np.clip(found.charges, [-np.inf, 0], [0, np.inf]) + (1 - shares[0]) * unreached
    estimates = Estimates(
        _start_value(decisions, found) + np.sum(terms, axis=1),
        np.array(terms) + _start_terms(decisions, found.values),
        np.array([_carried_over(decisions, ratios, gaps), _foreknown(decisions, found, ratios)]),
        UNSEEN_OUTCOMES * found.leverage * np.abs(found.extreme_gaps),
        charges,
    )
    if failed_checks(decisions, estimates)[0]:
        # That check sees one departure at a time. Many compound, as far as no weights follow them.
        compounded = estimates.checks[0].sum() * (1 / max(shares[0], 1e-9) - 1)
        estimates = estimates._replace(charges=charges + np.sort([compounded, 0]))
    return estimates, shares[0]


def earned(decisions: Decisions, rewards: Floats) -> Estimates | None:
    """Return the mean return of the log's episodes, if none was cut off."""
    whole = decisions.runs == decisions.times[decisions.rows]
    if decisions.cut_off.any() or decisions.start_given or not whole.all():
        return None
    weights = importance_weights(decisions, np.ones(len(rewards))).weights
    terms, first = weights * rewards, decisions.runs == 0
    value = terms.sum()
    terms[first] -= value / first.sum()
    return Estimates(np.array([value]), terms[None], np.zeros((2, len(terms))), *np.zeros((2, 2)))


def importance_sampling(
    decisions: Decisions, found: Valuation, ratios: Floats
) -> tuple[float, float]:
    """Return the weighted per-decision estimate, and the effective episodes at its last step.

    The model values only what follows an episode that was cut off. If no episode follows the
    policy to its end, the estimate is NaN.
    """
    weights, effective = importance_weights(decisions, ratios)
    last = np.append(decisions.runs[1:] == 0, True)
    value = weights @ (found.rewards + last * found.later)
    return float(value) if effective[-1] else np.nan, float(effective[-1])


def combine(decisions: Decisions, found: Estimates, n_compared: int) -> tuple[float, float, Floats]:
    """Return one estimate, its standard error and its interval.

    Each other estimate stretches the marginal one's interval towards itself, by the share of their
    difference that chance does not explain, and a check that fails adds the interval of the
    estimate without that bias. The best of `n_compared` estimates is likelier to be too high, so
    the lower end allows for that (Bonferroni).
    """
    tails = np.array([TAIL / n_compared, TAIL])
    value, boldest = found.values[0], SIGNIFICANT
    error, margins = _margins(decisions, found.terms[0], tails)
    ends = [value + [-1, 1] * np.hypot(margins, found.surprises)]
    for other, terms in zip(found.values[1:], found.terms[1:], strict=True):
        gap, extra = other - found.values[0], terms - found.terms[0]
        noise = _margins(decisions, extra, tails)[0]
        if abs(gap) <= noise:
            continue
        share = np.sqrt(1 - (noise / gap) ** 2)
        spread, margins = _margins(decisions, found.terms[0] + share * extra, tails)
        ends.append(found.values[0] + share * gap + [-1, 1] * np.hypot(margins, found.surprises))
        if abs(gap) > boldest * noise:
            boldest, error = abs(gap) / max(noise, 1e-300), spread
            value = found.values[0] + gap * (1 - (SIGNIFICANT * noise / gap) ** 2)
    for terms in found.checks[failed_checks(decisions, found)]:
        spread, margins = _margins(decisions, found.terms[0] + terms, tails)
        ends.append(found.values[0] + terms.sum() + [-1, 1] * np.hypot(margins, found.surprises))
        if abs(terms.sum()) > abs(value - found.values[0]):
            value, error = found.values[0] + terms.sum(), spread
    hull = np.array([np.min(ends), np.max(ends)])
    return float(value), error, hull + found.charges


def failed_checks(decisions: Decisions, found: Estimates) -> Bools:
    """Tell which checks find a bias beyond chance, and beyond the estimate's own error."""
    own, *errors = (
        _margins(decisions, terms, np.full(2, TAIL))[0] for terms in (found.terms[0], *found.checks)
    )
    return np.abs(found.checks.sum(axis=1)) > np.maximum(REFUTED * np.array(errors), own)


def _carried_over(decisions: Decisions, ratios: Floats, gaps: Floats) -> Floats:
    """Return the terms of what earlier actions add to later rewards, unseen by the model.

    To first order, a product of ratios is one plus the sum of their excesses over one. That sum
    reaches back to the start of any episode, and its variance grows only with the episode's length.
    """
    excess = ratios - ratios.mean()
    earlier = running_sums(excess, decisions.runs) - excess
    return importance_weights(decisions, np.ones(len(ratios))).weights * earlier * gaps


def _foreknown(decisions: Decisions, found: Valuation, ratios: Floats) -> Floats:
    """Return the terms by which plain importance sampling exceeds the doubly robust estimate.

    They average zero if the logged probabilities are true given the contexts. They are not if a
    column was filled in afterwards, and so gives the outcome away.
    """
    centre = found.values.mean()
    terms = ratios * (found.expected - centre) - (found.values - centre)
    return found.visits * terms * ~np.isnan(decisions.held.probabilities)


def _straying(decisions: Decisions, found: Valuation, extremes: ReturnRange) -> Floats:
    """Return what the value changes by if what lies beyond the log is as bad, or good, as can be.

    Each fold shows how often a step leads beyond what the others saw. If the next step comes back,
    that was only a rare context. If it stays out, there is a territory that the model lacks.
    """
    going = ~decisions.held.endings
    before, after = found.strange & going
    if not before.any() or not (going & ~before).any():
        return np.zeros(2)
    rate = after[going & ~before].mean()
    lingering = max(after[before].mean() - rate - SIGNIFICANT * np.sqrt(rate / before.sum()), 0)
    leaving = np.maximum(found.visits[after & ~before], 0)
    if not leaving.sum():
        return np.zeros(2)
    usual = np.average(found.later[after & ~before], weights=leaving)
    worst = extremes.bounds(decisions.discount, decisions.lasting)
    return -np.expm1(-lingering * leaving.sum()) * np.clip(worst - usual, [-np.inf, 0], [0, np.inf])


def _remainder(decisions: Decisions, found: Valuation) -> Floats:
    """Return how far each end reaches for what the marginal correction leaves of a model's error.

    A model that needs correcting is wrong, and so are its weights. The lower end therefore never
    counts on a correction upwards. And where one step's value carries over to the next, errors
    compound, so the truth may lie as far again beyond the correction.
    """
    going, correction = found.later != 0, found.corrections.sum()
    now, later = found.values[going], found.later[going]
    varied = going.any() and np.ptp(now) > 0 and np.ptp(later) > 0
    carried = np.corrcoef(now, later)[0, 1] ** 2 if varied else 0.0
    return correction * np.array([carried, 0] if correction < 0 else [-1, carried])


def _many(decisions: Decisions) -> bool:
    return bool(np.count_nonzero(decisions.times[decisions.rows] == 0) >= ENOUGH_EPISODES)


def _start_value(decisions: Decisions, found: Valuation) -> float:
    """Return the models' value from starts that they have not seen, as the corrections assume."""
    if decisions.start_given or not _many(decisions):
        return found.value
    return decisions.deciding * float(found.values[decisions.times[decisions.rows] == 0].mean())


def _start_terms(decisions: Decisions, values: Floats) -> Floats:
    """Return the error that comes from which first contexts the log happened to draw."""
    first = decisions.times[decisions.rows] == 0
    if decisions.start_given or not first.any():
        return np.zeros(len(values))
    return first * (values - values[first].mean()) / first.sum()


def _margins(decisions: Decisions, terms: Floats, tails: Floats) -> tuple[float, Floats]:
    """Return the standard error of a sum, and how far its interval reaches below and above.

    Whole episodes are the independent units. A handful of them can agree by luck, so the pieces
    of long ones are tried as units too, and the wider answer stands.
    """
    found = [_reach(clusters, terms, tails) for clusters in decisions.clusters]
    widest = np.max([f for f in found if np.isfinite(f[0])] or found, axis=0)
    return float(widest[0]), widest[1:]


def _reach(clusters: Ints, terms: Floats, tails: Floats) -> Floats:
    """Return a standard error, and the margins below and above.

    A few large terms leave few degrees of freedom (Satterthwaite's approximation), and skew moves
    the far end out by the first term of the Cornish-Fisher expansion.
    """
    sums: Array = np.bincount(clusters, terms)
    if len(sums) < MIN_EPISODES:
        return np.full(3, np.inf)
    sums -= sums.mean()
    error = np.sqrt(sums @ sums * len(sums) / (len(sums) - 1))
    if not error:
        return np.zeros(3)
    sums /= error
    freedom = min(2 / max(np.var(sums**2) * len(sums), 1e-12), len(sums) - 1)
    shifts = np.sum(sums**3) * (2 * ndtri(tails) ** 2 + 1) / 6
    return error * np.r_[1, np.maximum([-1, 1] * shifts, 0) - stdtrit(freedom, tails)]
