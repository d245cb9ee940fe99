import threading

from hypothesis import given, settings
from hypothesis import strategies as st

from jaxrl.data.batching.order import Order, prefetched
from jaxrl.data.batching.packing import MicrobatchShape, pack


@settings(derandomize=True)
@given(st.lists(st.integers(1, 20), max_size=30))
def test_packing_places_each_example_once_and_leaves_no_two_rows_that_could_merge(lengths):
    rows = pack(lengths, 20)
    totals = sorted(sum(lengths[number] for number in row) for row in rows)
    assert sorted(number for row in rows for number in row) == list(range(len(lengths)))
    assert all(total <= 20 for total in totals)
    assert len(totals) < 2 or totals[0] + totals[1] > 20


def test_two_hosts_get_each_row_once_and_as_many_microbatches():
    rows = [[number] for number in range(5)]
    assert MicrobatchShape(4, 16, (0, 1)).deal(rows) == [[[0], [1]], [[4], []]]
    assert MicrobatchShape(4, 16, (2, 3)).deal(rows) == [[[2], [3]], [[], []]]


def test_each_epoch_holds_every_example_once_in_a_new_order():
    order = Order(10, 4, seed=0)
    epochs = [[index for step in range(3 * epoch, 3 * epoch + 3) for index in order[step]] for epoch in range(2)]
    assert [len(order[step]) for step in range(4)] == [4, 4, 2, 4]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(10))
    assert epochs[0] != epochs[1]
    assert Order(10, 4, seed=0)[4] == order[4] != Order(10, 4, seed=1)[4]


def test_without_a_seed_the_order_is_the_files():
    assert [Order(3, 2, seed=None)[step] for step in range(3)] == [[0, 1], [2], [0, 1]]


def test_batches_are_built_in_order_off_the_main_thread():
    with prefetched(lambda step: (step, threading.current_thread() is threading.main_thread()), range(2, 5)) as batches:
        assert list(batches) == [(2, False), (3, False), (4, False)]
