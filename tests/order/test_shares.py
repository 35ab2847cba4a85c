import random
from fractions import Fraction

import numpy as np

from feedline.order.shares import draws_to_reach, lowest_terms, share_counts, shares_of


def random_weights(rng):
    scale = rng.choice([3, 100, 10**6, 10**30])
    weights = [int(rng.random() ** 4 * scale) for _ in range(rng.choice([1, 2, 3, 7, 40, 300]))]
    weights[rng.randrange(len(weights))] += 1
    return tuple(weights)


def test_counts_rise_one_at_a_time_and_stay_within_two_of_their_targets():
    rng = random.Random(0)
    for _ in range(60):
        weights, start = random_weights(rng), rng.choice([0, 10**9, 10**18])
        draws, total = range(start, start + 60), sum(weights)
        counts = share_counts(weights, draws)
        assert counts.sum(axis=1).tolist() == list(draws)
        assert (np.diff(counts, axis=0) >= 0).all()
        for n, row in zip(draws, counts.tolist(), strict=True):
            assert all(
                abs(c * total - n * w) < 2 * total for c, w in zip(row, weights, strict=True)
            )
            assert not any(c for c, w in zip(row, weights, strict=True) if not w)


def test_any_window_as_long_as_the_weights_sum_holds_exactly_the_weights():
    weights = (5, 0, 11, 1, 7, 7)
    counts = share_counts(weights, range(100))
    assert (counts[31:] - counts[:-31] == weights).all()
    assert share_counts(weights, [62]).tolist() == [counts[62].tolist()]


def test_weights_are_brought_to_lowest_terms():
    assert lowest_terms([Fraction(7, 10), Fraction(3, 10), 0]) == (7, 3, 0)
    assert lowest_terms([24, 8]) == (3, 1)


def test_one_count_at_a_time_agrees_with_many_at_once_also_past_63_bits():
    rng = random.Random(2)
    for top in (10, 10**18):
        weights = (0, *(rng.randint(1, top) for _ in range(9)))
        draws = [0, 1, *(rng.randint(0, top) for _ in range(20))]
        assert share_counts(weights, draws).tolist() == [shares_of(weights, n) for n in draws]


def test_the_draws_to_reach_a_count_are_those_that_counting_finds():
    rng = random.Random(0)
    for _ in range(300):
        weights = (rng.randint(1, 9), *rng.choices([0, 1, 2, 7, 50, 10**20], k=rng.randint(0, 6)))
        targets = [rng.randint(-1, 30) for _ in weights]
        draws = 0
        while not any(
            weight and count >= target
            for weight, count, target in zip(
                weights, shares_of(weights, draws), targets, strict=True
            )
        ):
            draws += 1
        for most in (9, 10**4, 2**61):
            assert draws_to_reach(weights, np.array(targets), most) == min(draws, most)
