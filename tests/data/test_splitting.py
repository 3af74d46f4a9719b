import numpy as np
import pytest

import bmdp_fast as bf
from bmdp_fast.data.episodes import independent_draws
from bmdp_fast.data.splitting import cut, folds, pieces_of


def test_long_episodes_are_cut_and_only_their_last_pieces_terminate():
    rng = np.random.default_rng(0)
    contexts = [rng.integers(9, size=size) for size in (1, 1001, 11, 12)]
    log = bf.Episodes.from_arrays(contexts, terminated=[False, True, False, True])
    pieces = cut(log, 10)
    assert pieces.lengths.tolist() == [1, *[11] * 102, 2]
    assert np.array_equal(pieces.transitions(), log.transitions())
    assert np.flatnonzero(pieces.terminated).tolist() == [100, 103]
    assert sorted(pieces_of(log).lengths) == sorted(pieces.lengths)


def test_identical_episodes_draw_apart_on_request():
    log = bf.Episodes.from_arrays([[0, 1]] * 500)
    assert independent_draws(log, np.random.default_rng(0)).std() > 0.25
    assert len(log.split(random_state=0)[1]) in (0, 500)
    assert 70 < len(log.split(independent=True, random_state=0)[1]) < 130


@pytest.mark.parametrize(
    ("n_rows", "share", "sizes"),
    [
        (10, 0.2, [2] * 5),
        (10, 0.4, [4, 4]),
        (7, 1 / 3, [2, 3, 2]),
        (3, 0.01, [1, 1, 1]),
        (3, 0.99, [2]),
        (1, 0.5, []),
        (0, 0.5, []),
    ],
)
def test_folds_are_disjoint_and_never_empty_or_everything(n_rows, share, sizes):
    masks = list(folds(n_rows, share, np.random.default_rng(0)))
    assert [held.sum() for held in masks] == sizes
    assert np.all(np.sum(masks, axis=0) <= 1)


def test_folds_keep_groups_whole_whatever_the_order_of_the_rows():
    rng = np.random.default_rng(0)
    groups, order = 7 * rng.integers(20, size=300), rng.permutation(300)
    masks = np.array(list(folds(groups, 0.2, np.random.default_rng(1))))
    assert [len(set(groups[held])) for held in masks] == [4] * 5
    assert np.all(masks.sum(axis=0) == 1)
    assert np.array_equal(
        list(folds(groups[order], 0.2, np.random.default_rng(1))), masks[:, order]
    )
    assert not np.array_equal(list(folds(groups, 0.2, np.random.default_rng(2))), masks)
