"""The behaviour policy that makes contexts easiest to decode (appendix K).

As q(x) tends to zero, the rate against a rival state is explicit, and concave in the occupancy m:

    I_j(x) = n q(x) (B_i - B_j exp(-E_ij / B_j))

B_t is the chance of arriving in t, and E_ij is linear in m. The policy minimises the sum of
``exp(-I_j(x) T H / n)`` over contexts and rivals by L-BFGS, with the exact occupancy of an episode.
"""

import numpy as np
from scipy.special import softmax

from bmdp_fast._kernels.types import Floats
from bmdp_fast._support.arguments import check_integer
from bmdp_fast._support.threads import single_threaded
from bmdp_fast.models.block_mdp import BlockMDP
from bmdp_fast.models.occupancy import check_block_mdp, power_sum
from bmdp_fast.theory.behaviour import arrival_table, exit_divergences, terminal_states
from bmdp_fast.theory.rates import model_rate, rate_function

FLOOR = 1e-6  # Added to the transitions, so that no rate is infinite.
N_QUANTILES = 16  # Stand for a state's emissions, so that the cost does not grow with n.
STOP = {"maxiter": 300, "ftol": 1e-7}  # The rate is flat near the best policy.
# The smallest exponent in successive solves. The sum nears a maximum as it grows, which is hard to
# minimise from afar, so each solve starts from the last.
EXPONENTS = (3.0, 20.0, 150.0, 1000.0)


@single_threaded()
def exploration_policy(
    model: BlockMDP, n_episodes: int | None = None, *, episode_length: int
) -> Floats:
    """Return the behaviour policy that maximises the rate.

    It is the best stationary policy that acts on the state, for large n. Actions that tell nothing
    get no weight, so mix it with the uniform policy if their effects are to be estimated too.

    Parameters
    ----------
    model : BlockMDP
    n_episodes : int, optional
        Maximise `model_rate` for a log of this size. None maximises the least I(x).
    episode_length : int

    Returns
    -------
    (n_contexts, n_actions) array
        Probabilities.

    Examples
    --------
    >>> telling, blind = [[0.8, 0.2], [0.2, 0.8]], np.full((2, 2), 0.5)
    >>> model = BlockMDP([blind, telling, blind], [0, 1] * 50)
    >>> exploration_policy(model, episode_length=20)[0].round(3)
    array([0., 1., 0.])
    """
    from scipy.optimize import minimize

    check_block_mdp(model)
    n_steps = check_integer("episode_length", episode_length, at_least=2) - 1
    size = np.inf if n_episodes is None else check_integer("n_episodes", n_episodes) * (n_steps + 1)
    problem = _DesignProblem(model, n_steps, rarest_only=n_episodes is None)
    roots = np.ones((model.n_states, model.n_actions))
    if problem.pairs.any():
        for exponent in EXPONENTS:
            scale = min(size, exponent / problem.least(_squares(roots)))
            # Restart off the boundary, where the gradient in a root vanishes.
            start = np.sqrt(_squares(roots) + 1e-4).ravel()
            found = minimize(problem.loss, start, (scale,), "L-BFGS-B", jac=True, options=STOP)
            roots = found.x.reshape(roots.shape)
            if scale == size:
                break
    return _squares(roots)[model.decoding]


def adaptive_rate(model: BlockMDP, n_episodes: int | None = None, *, episode_length: int) -> float:
    """Return the adaptive rate I'(Phi) of appendix K.1: the rate under `exploration_policy`.

    By Theorem 12, no way of choosing actions makes the error fall faster. That holds for long
    episodes, in which stationary policies on the states reach every occupancy.

    Parameters
    ----------
    model : BlockMDP
    n_episodes : int, optional
        Gives `model_rate` for a log of this size. None gives its limit, the least I(x).
    episode_length : int

    Examples
    --------
    >>> telling, blind = [[0.6, 0.4], [0.4, 0.6]], np.full((2, 2), 0.5)
    >>> model = BlockMDP([blind, telling, blind], [0, 1] * 500)
    >>> uniform = rate_function(model, episode_length=20).min()
    >>> round(adaptive_rate(model, episode_length=20) / uniform)
    3
    """
    policy = exploration_policy(model, n_episodes, episode_length=episode_length)
    if n_episodes is None:
        return float(rate_function(model, episode_length=episode_length, policy=policy).min())
    return model_rate(model, n_episodes, episode_length=episode_length, policy=policy)


def _squares(roots: Floats) -> Floats:
    return roots**2 / (roots**2).sum(axis=1, keepdims=True)


class _DesignProblem:
    """The sum that the policy minimises, as a function of the square roots of its chances."""

    def __init__(self, model: BlockMDP, n_steps: int, *, rarest_only: bool) -> None:
        n_states = model.n_states
        self.transitions = (model.transitions + FLOOR) / (1 + n_states * FLOOR)
        self.into, self.exits = arrival_table(self.transitions), exit_divergences(self.transitions)
        self.logs, self.n_steps = np.log(self.into), n_steps
        self.first = np.bincount(model.decoding, model.initial)
        levels = np.zeros(1) if rarest_only else (np.arange(N_QUANTILES) + 0.5) / N_QUANTILES
        groups = (model.emissions[model.decoding == state] for state in range(n_states))
        self.emissions = np.array([np.quantile(group[group > 0], levels) for group in groups])
        self.log_sizes = np.log(np.bincount(model.decoding))[:, None, None]
        # What the uniform policy cannot tell apart, no policy can.
        self.pairs = self.rates(np.full((n_states, model.n_actions), 1 / model.n_actions))[0] > 1e-9
        self.pairs[terminal_states(model)] = self.pairs[:, terminal_states(model)] = False

    def rates(self, policy: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        """Return the rates [i, j] over n q, the best log c, the states' shares and their chain."""
        chain = np.einsum("sa,ast->st", policy, self.transitions)
        visits = self.first @ power_sum(chain, self.n_steps) / self.n_steps
        shares = visits[:, None] * policy
        flows = self.into * shares.ravel()
        arrivals = flows.sum(axis=1)
        costs = (flows * self.logs).sum(axis=1) - self.logs @ flows.T
        log_c = -(costs + np.einsum("ija,ja->ij", self.exits, shares)) / arrivals
        return arrivals[:, None] - np.exp(log_c) * arrivals, log_c, visits, chain

    def least(self, policy: Floats) -> float:
        return float((self.rates(policy)[0] * self.emissions[:, :1])[self.pairs].min())

    def loss(self, roots: Floats, scale: float) -> tuple[float, Floats]:
        roots = roots.reshape(len(self.into), -1)
        policy = _squares(roots)
        rates, log_c, visits, chain = self.rates(policy)
        slopes = -scale * self.emissions[:, None]
        exponents = np.where(
            self.pairs[..., None], self.log_sizes + slopes * rates[..., None], -np.inf
        )
        weights = softmax(exponents)
        value = exponents.max() - np.log(weights.max())

        # At the best c, a rate's gradient in the occupancy is that of equation 28 with c fixed.
        pulls = (weights * slopes).sum(axis=2)
        scaled = pulls * np.exp(log_c)
        arriving = pulls.sum(axis=1) + (scaled * (log_c - 1)).sum(axis=0)
        ratios = scaled.sum(axis=0)[:, None] * self.logs - scaled.T @ self.logs
        gains = (self.into * (arriving[:, None] + ratios)).sum(axis=0).reshape(policy.shape)
        gains += np.einsum("ij,ija->ja", scaled, self.exits)

        # A polynomial of a block triangular matrix holds its derivative in the corner.
        direction = np.outer(self.first, (gains * policy).sum(axis=1))
        blocks = np.block([[chain.T, direction], [np.zeros_like(chain), chain.T]])
        by_chain = power_sum(blocks, self.n_steps)[: len(chain), len(chain) :] / self.n_steps
        gradient = visits[:, None] * gains + np.einsum("st,ast->sa", by_chain, self.transitions)
        gradient -= (gradient * policy).sum(axis=1, keepdims=True)
        return float(value), (2 * roots * gradient / (roots**2).sum(axis=1, keepdims=True)).ravel()
