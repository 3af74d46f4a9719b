import numpy as np
import pytest
import scipy.sparse as sp

import bmdp_fast as bf
from bmdp_fast.theory import occupancy, stationary_distribution


def time_average(chain, start):
    """A lazy chain has no period, and the same long-run shares."""
    return start @ np.linalg.matrix_power((chain + np.eye(len(chain))) / 2, 2**20)


@pytest.mark.parametrize("seed", range(20))
def test_sparse_chains_with_periods_and_separate_parts(seed):
    rng = np.random.default_rng(seed)
    kernels = np.eye(15)[rng.integers(15, size=(2, 15))]
    kernels[rng.random((2, 15)) < 0.1 * (seed % 2)] = 0
    initial, fallback = rng.dirichlet(np.ones(15)), np.eye(15)[rng.integers(15, size=2)].mean(0)
    policy = np.eye(2)[rng.integers(2, size=15)]
    policy[:3] = 0.5
    model = bf.TabularMDP(kernels, initial, fallback=fallback)
    kernels[kernels.sum(axis=2) == 0] = fallback
    expected = time_average(np.einsum("xa,axy->xy", policy, kernels), initial)
    assert stationary_distribution(model, policy) == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize("seed", range(10))
def test_block_chains_with_periods_and_separate_parts(seed):
    rng, f = np.random.default_rng(seed), np.arange(12) % 6
    p = np.eye(6)[rng.integers(6, size=(2, 6))]
    model = bf.BlockMDP(p, f, np.repeat([0.3, 0.7], 6), rng.dirichlet(np.ones(12)))
    policy = rng.integers(2, size=12)
    expected = time_average(p[policy, f][:, f] * model.emissions, model.initial)
    assert stationary_distribution(model, policy) == pytest.approx(expected, abs=1e-8)


def test_a_long_cycle_and_a_steep_slope():
    n, nodes = 100_000, np.arange(100_000)
    cycle = bf.TabularMDP(sp.csr_array((np.ones(n), (nodes, (nodes + 1) % n))), nodes == 0)
    np.testing.assert_allclose(stationary_distribution(cycle), 1 / n)
    moves = [sp.eye_array(n, format="csr")[(nodes + d).clip(0, n - 1)] for d in (-1, 1)]
    slope = stationary_distribution(bf.TabularMDP(0.25 * moves[0] + 0.75 * moves[1]))
    assert slope[-3:] == pytest.approx([2 / 27, 2 / 9, 2 / 3])


@pytest.mark.parametrize("form", ["uniform", "codes", "step chances"])
def test_occupancy_matches_simulation(form):
    rng, base = np.random.default_rng(0), bf.generators.dirichlet_mdp(9, 3, 2, random_state=0)
    model = bf.BlockMDP(base.transitions, base.decoding, None, np.eye(9)[1], terminal_contexts=[0])
    policy = {"codes": rng.integers(2, size=9), "step chances": rng.dirichlet([1, 1], (5, 9))}.get(
        form
    )
    log, counts = model.simulate(50_000, 6, policy=policy, random_state=0), np.zeros((9, 2))
    np.add.at(counts, log.transitions()[:2], 1 / log.n_transitions)
    assert occupancy(model, policy, episode_length=6) == pytest.approx(counts, abs=0.004)


def double_well(n, barrier):
    x = np.linspace(-1.5, 1.5, n)
    energy = barrier * (x * x - 1) ** 2 + 0.3 * x
    up, down = (np.exp(sign * np.diff(energy)).clip(max=1) / 2 for sign in (-1, 1))
    stay = 1 - np.r_[up, 0] - np.r_[0, down]
    chain = sp.diags_array([up, down, stay], offsets=[1, -1, 0])
    return bf.TabularMDP(sp.csr_array(chain)), np.exp(-energy) / np.exp(-energy).sum()


@pytest.mark.parametrize("barrier", [5, 20, 40, 900])
def test_a_very_metastable_chain_is_solved_exactly(barrier):
    model, wanted = double_well(1000, barrier)
    assert np.abs(bf.theory.stationary_distribution(model) - wanted).sum() < 1e-6


@pytest.mark.parametrize("barrier", [17, 30])
def test_a_large_chain_with_a_barrier_and_no_weak_move(barrier):
    model, wanted = double_well(3000, barrier)
    assert np.abs(stationary_distribution(model) - wanted).sum() < 1e-5


def linked_parts(size, links):
    """Return well-mixed parts with even shares, whose first nodes exchange with chances `links`."""
    rng, k = np.random.default_rng(0), len(links)
    part = sum(sp.eye_array(size, format="csr")[rng.permutation(size)] for _ in range(3)) / 6
    first = sp.coo_array(([1.0], ([0], [0])), shape=(size, size))
    moves = sp.kron(sp.eye_array(k), part) + sp.kron(sp.coo_array(links), first)
    return sp.csr_array(moves + sp.diags_array(1 - moves.sum(axis=1)))


@pytest.mark.parametrize("link", [1e-4, 1e-6, 1e-9, 1e-40])
def test_weakly_linked_parts_get_their_true_shares(link):
    weights = np.array([1, 2, 3, 4])  # In a ring, a part's share is as one over its way out.
    chain = linked_parts(600, link * np.roll(np.diag(1 / weights), 1, axis=1))
    shares = stationary_distribution(bf.TabularMDP(chain)).reshape(4, -1)
    assert shares.sum(axis=1) == pytest.approx(weights / 10, rel=1e-3 if link > 1e-5 else 1e-5)


def test_links_of_very_different_weakness():
    links = np.array([[0, 1e-8, 0], [2e-8, 0, 1e-30], [0, 1e-30, 0]])
    shares = stationary_distribution(bf.TabularMDP(linked_parts(800, links))).reshape(3, -1)
    assert shares.sum(axis=1) == pytest.approx([0.5, 0.25, 0.25], rel=1e-5)


@pytest.mark.parametrize("size", [5, 2100])
def test_a_part_that_is_left_very_rarely_divides_its_mass_rightly(size):
    chain = linked_parts(size, np.array([[0, 1e-20, 3e-20], [0, 0, 0], [0, 0, 0]]))
    shares = stationary_distribution(bf.TabularMDP(chain, np.arange(3 * size) == 1))
    assert shares.reshape(3, -1).sum(axis=1) == pytest.approx([0, 0.25, 0.75])


def test_shares_that_cannot_be_found_are_refused():
    wells = np.eye(6)[[1, 0, 3, 2, 1, 3]]  # Each is left by two unlikely moves in a row.
    wells[[1, 4, 3, 5], [4, 2, 5, 0]] = 1e-200
    with pytest.raises(ValueError, match="too small for a float"):
        stationary_distribution(bf.TabularMDP(wells))
    pairs = sp.kron(sp.eye_array(2500), [[0, 1], [1, 0]]) + 1e-12 * sp.eye_array(5000, k=2)
    with pytest.raises(ValueError, match="2,500 such parts"):
        stationary_distribution(bf.TabularMDP(pairs + 1e-12 * sp.eye_array(5000, k=-2)))
