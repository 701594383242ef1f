"""The bootstrap and the knapsack, against oracles."""

from itertools import product

import numpy as np
import pytest
from scipy import stats

from firefly_bridge.auditing.fitting import Contender, Fit, factors_by_unit, with_windows_alike
from firefly_bridge.auditing.ledger import Score
from firefly_bridge.auditing.units import Unit
from firefly_bridge.auditing.verdicts import judge
from firefly_bridge.bootstrap import estimate_mean, estimate_percentile
from orcasaq.planning.knapsack import Item, solve_knapsack


def uneven_windows(count=60):
    """Tokens in a window are alike, and long windows differ from short ones, so wrong weights would show."""
    random = np.random.default_rng(1)
    lengths = random.integers(2, 60, count)
    return [random.normal(random.normal(length / 20), 0.3, length) for length in lengths]


@pytest.mark.parametrize(
    ("estimate", "statistic"),
    [
        (estimate_mean, np.mean),
        (lambda windows: estimate_percentile(windows, 70), lambda tokens: np.percentile(tokens, 70)),
    ],
)
def test_intervals_agree_with_scipy(estimate, statistic):
    windows = uneven_windows()

    def of_windows(numbers):
        return statistic(np.concatenate([windows[number] for number in numbers]))

    numbers = np.arange(len(windows))
    oracle = stats.bootstrap((numbers,), of_windows, n_resamples=4000, method="percentile", random_state=2)
    low, high = oracle.confidence_interval
    found = estimate(windows)
    assert found.value == pytest.approx(of_windows(numbers))
    assert found.interval == pytest.approx([low, high], abs=0.05 * (high - low))


def test_an_interval_is_as_wide_as_the_normal_one_at_95_percent():
    means = np.random.default_rng(3).normal(5, 2, 400)
    low, high = estimate_mean([np.full(10, mean) for mean in means]).interval
    assert high - low == pytest.approx(2 * 1.96 * means.std() / 20, rel=0.06)


def test_differences_are_paired():
    windows = uneven_windows()
    before = estimate_mean(windows)
    after = estimate_mean([0.99 * window for window in windows])
    assert (before - after).interval == pytest.approx((before / 100).interval)
    assert judge(before - after) == "supported"
    assert judge(after - before) == "contradicted"
    assert judge(before - before) == "inconclusive"
    assert judge(estimate_mean([window - before.value for window in windows])) == "inconclusive"


@pytest.mark.parametrize(("fitted_kl", "wins"), [([1, 8, 1, 8, 1, 8], False), ([4, 4.9, 4, 4.9, 4, 4.9], True)])
def test_a_fit_wins_only_beyond_noise(fitted_kl, wins):
    def contender(kind, kl_by_window):
        return Contender(kind, None, Score(estimate_mean([np.full(8, kl) for kl in kl_by_window]), 0.0, 1.0))

    assert Fit([], contender("prior", [5] * 6), contender("fitted", fitted_kl)).wins == wins


def test_too_few_windows_or_identical_ones_give_no_interval():
    assert estimate_mean(uneven_windows(4)).interval is None
    assert estimate_mean(uneven_windows(5)).interval is not None
    assert estimate_mean([np.ones(length) for length in range(2, 20)]).interval is None
    assert estimate_mean([np.full(length, 0.1) for length in range(2, 20)]).interval is None


@pytest.mark.parametrize("seed", range(20))
def test_the_knapsack_agrees_with_brute_force(seed):
    random = np.random.default_rng(seed)
    groups = []
    for count in random.integers(1, 6, 5):
        sizes = 1000 * random.integers(1, 50, count)
        costs = 10 ** random.uniform(-7, -5) * random.uniform(0.5, 1.5, count) / sizes  # As small as a unit's KL.
        groups.append([Item(int(size), cost) for size, cost in zip(sizes, costs)])

    def total(items):
        return Item(sum(item.size for item in items), sum(item.cost for item in items))

    every_choice = [total(items) for items in product(*groups)]
    budget = every_choice[random.integers(len(every_choice))].size + 1
    least_cost = min(choice.cost for choice in every_choice if choice.size <= budget)
    found = total([group[place] for group, place in zip(groups, solve_knapsack(groups, budget))])
    assert found.size <= budget
    assert found.cost == pytest.approx(least_cost, rel=2e-4, abs=0)


def test_the_knapsack_never_overspends_by_a_byte():
    giga = 10**9
    groups = [[Item(50 * giga, 1.0), Item(40 * giga, 2.0)], [Item(7 * giga, 1.0)]]
    assert solve_knapsack(groups, 58 * giga) == [0, 0]
    assert solve_knapsack(groups, 57 * giga - 1) == [1, 0]
    assert solve_knapsack(groups, 47 * giga) == [1, 0]
    assert solve_knapsack(groups, 47 * giga - 1) is None
    assert solve_knapsack(groups, 0) is None


def test_a_unit_is_pulled_a_fifth_of_the_way_to_its_role():
    units = [Unit("down", range(2), ()), Unit("down", range(2, 3), ()), Unit("up", range(1), ())]
    measured = dict(zip(units, (2.0, 5.0, 9.0)))
    expected = dict(zip(units, (2.0, 1.0, 3.0)))
    assert list(factors_by_unit(measured, expected).values()) == pytest.approx([3.8 / 3, 13.4 / 3, 3.0])


def test_one_fragile_window_doesnt_decide_a_fit():
    first, second = Unit("down", range(1), ()), Unit("down", range(1, 2), ())
    alike = with_windows_alike({first: (1, 1, 300), second: (3, 3, 100)})
    assert list(alike.values()) == pytest.approx([5 / 3, 7 / 3])
    overflowed = with_windows_alike({first: (1, 1, float("nan")), second: (3, 3, 0)})
    assert list(overflowed.values()) == pytest.approx([2, 2])
