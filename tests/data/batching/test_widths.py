"""Choosing row widths, and laying a batch into them."""

import itertools
import random

from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrl.data.batching.packing import MicrobatchShape
from jaxrl.data.batching.widths import WidthCosts, choose_widths


def shape_of(widths, rows, overhead=0.0):
    return MicrobatchShape(rows, widths[-1], tuple(range(rows)), 0, tuple(widths[:-1]), overhead)


@settings(derandomize=True)
@given(st.lists(st.integers(1, 20), max_size=30), st.integers(1, 5), st.booleans())
def test_each_example_is_laid_once_in_a_row_that_holds_it(lengths, rows, packs):
    parts = shape_of([4, 12, 20, 32], rows, overhead=3).lay_out(lengths, packs)
    assert sorted(number for _, part in parts for row in part for number in row) == list(range(len(lengths)))
    for width, part in parts:
        assert len(part) == rows
        assert all(sum(lengths[number] for number in row) <= width and (packs or len(row) < 2) for row in part)


def test_a_small_batch_is_spread_over_all_rows_of_a_narrow_width():
    ((width, rows),) = shape_of([8, 64], rows=4).lay_out([5, 3, 4, 4, 8, 7, 1], packs=True)
    assert (width, list(map(len, rows))) == (8, [1, 2, 2, 2])


def test_the_cost_of_a_microbatch_decides_between_two_narrow_ones_and_a_wide_one():
    def widths(overhead):
        return [width for width, _ in shape_of([10, 32], rows=1, overhead=overhead).lay_out([10, 10], packs=True)]

    assert (widths(11), widths(13)) == ([10, 10], [32])


def test_one_width_on_worked_examples():
    for rows, expected in [(1, (304,)), (4, (112,))]:
        assert choose_widths(WidthCosts([[100] * 3], [112, 160, 208, 304, 400], rows, 64), longest=100) == expected


def test_a_rare_long_example_gets_a_width_of_its_own_if_that_is_worth_compiling():
    costs = WidthCosts([[16]] * 3, [16, 32, 256], rows=1, overhead=0)
    assert choose_widths(costs, longest=200) == (16, 256)
    assert choose_widths(costs, longest=200, least_saving=241) == (256,)


def test_the_choice_is_within_a_percent_of_the_best_four_widths():
    rng, candidates = random.Random(0), range(32, 385, 32)
    batches = [[min(int(rng.lognormvariate(4, 0.6)) + 1, 256) for _ in range(6)] for _ in range(12)]

    def cost(widths):
        parts = [part for batch in batches for part in shape_of(widths, 2, overhead=40).lay_out(batch, packs=True)]
        return sum(40 + width for width, _ in parts)

    best = min(cost(widths) for widths in itertools.combinations(candidates, 4) if widths[-1] >= 256)
    chosen = choose_widths(WidthCosts(batches, candidates, 2, 40), longest=256)
    assert len(chosen) <= 4
    assert cost(chosen) <= 1.01 * best
